//! Signed policies: Ed25519 over a file's bytes as they are, with the signature in `FILE.sig`.
//!
//! The trust store is the operator's and is trusted. A signature file is not, and no error quotes one. Start at
//! [`TrustStore`].
#![forbid(unsafe_code)]

mod files;
mod keys;
mod signature;
mod store;

pub use files::FileError;
pub use keys::PrivateKey;
pub use signature::{Signature, signature_file};
pub use store::{Rejection, TrustStore};
