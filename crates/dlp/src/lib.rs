//! Finds secrets in a stream of bytes, and masks them.
//!
//! A *rule* is a detector from `detectors.txt`, a custom pattern, or one spelling of a known value. One pass
//! over the input looks for the rules' literal triggers, and only there does a rule run. The input is
//! untrusted: no input may cause a panic, or make memory grow without bound. Start at [`Redactor`].
#![forbid(unsafe_code)]

mod archive;
mod checks;
mod colours;
mod command_line;
mod config;
mod detectors;
mod finding;
mod index;
mod known;
mod markers;
mod pattern;
mod redactor;
mod rule;
mod secrets;
mod shell;
mod stream;

pub use archive::{ARCHIVE_HEAD, is_archive};
pub use config::{CustomPattern, DlpConfig, DlpMode, Outbound};
pub use detectors::{expressions, kinds};
pub use finding::{Detection, vendors};
pub use markers::Unrestorable;
pub use redactor::{Redactor, Scope};
pub use rule::MAX_RELEASED;
pub use secrets::{Masked, Secrets};
pub use stream::{MAX_HELD, Stream};
