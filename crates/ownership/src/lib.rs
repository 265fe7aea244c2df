//! Whose file is it? A file that a session made is the session's own until somebody else changes it.
//!
//! The record is a log that no session can reach, of inodes and of how each looked when a session last
//! left it. Nothing is stored on the files. Whatever cannot be recorded or looked up is the user's.
//! Start at [`Tracker`].
#![forbid(unsafe_code)]

mod git;
mod ledger;
mod log;
mod look;
mod tracker;
mod writers;

pub use ledger::{HeldChanges, Ledger};
pub use log::FOLDER;
pub use tracker::{ChangeGuard, Tracker};
