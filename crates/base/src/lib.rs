//! Small helpers that several crates need, each written once: paths, accounts, mounts, sizes, hashes,
//! terminal text, atomic writes and the HTTP client.
//!
//! This crate knows nothing of sessions or policies, and it trusts none of the text that it is given.
//! The modules are independent, so start with whichever you need.
#![forbid(unsafe_code)]

pub mod accounts;
pub mod digest;
pub mod files;
#[cfg(feature = "http")]
pub mod http;
pub mod mounts;
pub mod path;
pub mod size;
pub mod stamp;
pub mod symlinks;
pub mod text;
