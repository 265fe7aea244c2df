//! The real binaries on the real kernel, each test in throwaway roots of its own. They need root.
#![allow(clippy::unwrap_used)]

mod audit;
mod commands;
mod daemon;
mod egress;
mod files;
mod harness;
mod install;
mod network;
mod policies;
mod protection;
mod shell;
mod signals;
mod terminal;
mod workloads;
