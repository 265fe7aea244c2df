//! What the command line offers besides running things: checking a policy, learning one, and reports.
//!
//! Nothing here enforces anything, and nothing does I/O. Audit events are not trusted, since a session chose the
//! names in them. Start at [`policy::check`], [`learn::write`] or [`report::Report`].
#![forbid(unsafe_code)]

pub mod learn;
pub mod policy;
pub mod report;
