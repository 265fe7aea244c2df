//! Signed records. The HMAC covers a line's own bytes, so no JSON is ever canonicalised.

use std::io::Read;
use std::path::{Path, PathBuf};

use agentsh_base::digest::hex;
use agentsh_policy::keywords;
use ring::hmac;
use serde::{Deserialize, Serialize};

use super::{Error, FORMAT_VERSION};

const MIN_KEY_BYTES: usize = 32;
const MAX_SECRET_BYTES: u64 = 64 << 10;
const BEFORE_HASH: &str = ",\"entry_hash\":\"";
const AFTER_HASH: &str = "\"}}";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    #[default]
    #[serde(rename = "hmac-sha256")]
    Sha256,
    #[serde(rename = "hmac-sha512")]
    Sha512,
}

keywords!(Algorithm, "algorithm", [("hmac-sha256", Self::Sha256), ("hmac-sha512", Self::Sha512)]);

/// Where a key or token is kept.
#[derive(Debug, Clone, derive_more::Display)]
pub enum Secret {
    #[display("{_0:?}")]
    File(PathBuf),
    #[display("the variable {_0}")]
    Variable(String),
}

impl Secret {
    /// Text loses the white space around it, so that a file and a variable give the same key.
    pub fn read(&self, what: &str) -> Result<Vec<u8>, Error> {
        let bytes = match self {
            Self::File(path) => read_small(path).map_err(|cause| cause.to_string()),
            Self::Variable(name) => std::env::var_os(name)
                .map(|value| value.into_encoded_bytes())
                .ok_or("it is not set".to_owned()),
        };
        let bytes =
            bytes.map_err(|cause| Error::Setup(format!("cannot read {what} from {self}: {cause}")))?;
        Ok(if bytes.is_ascii() { bytes.trim_ascii().to_vec() } else { bytes })
    }
}

fn read_small(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if std::fs::File::open(path)?.take(MAX_SECRET_BYTES + 1).read_to_end(&mut bytes)? as u64
        > MAX_SECRET_BYTES
    {
        return Err(std::io::Error::other("it is larger than 64 KiB"));
    }
    Ok(bytes)
}

/// A record's place in the chain. The default is the place before the first.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChainLink {
    pub sequence: u64,
    pub entry_hash: String,
}

#[derive(Debug, Deserialize)]
pub struct Integrity {
    format_version: u32,
    pub sequence: u64,
    pub prev_hash: String,
    entry_hash: String,
}

impl Integrity {
    /// What a line claims, unchecked. `None` if it is unsigned.
    pub fn of(line: &[u8]) -> Result<Option<Self>, RecordError> {
        #[derive(Deserialize)]
        struct SignedLine {
            integrity: Option<Integrity>,
        }
        let record = serde_json::from_slice::<SignedLine>(line);
        record.map(|record| record.integrity).map_err(|_| RecordError::Incomplete)
    }

    pub fn follows(&self, previous: &ChainLink) -> bool {
        self.sequence.checked_sub(1) == Some(previous.sequence) && self.prev_hash == previous.entry_hash
    }

    pub fn link(self) -> ChainLink {
        ChainLink { sequence: self.sequence, entry_hash: self.entry_hash }
    }
}

#[derive(Clone)]
pub struct ChainKey {
    key: hmac::Key,
    pub algorithm: Algorithm,
}

impl ChainKey {
    pub fn read(secret: &Secret, algorithm: Algorithm) -> Result<Self, Error> {
        let bytes = secret.read("the audit key")?;
        if bytes.len() < MIN_KEY_BYTES {
            return Err(Error::Setup(format!(
                "the audit key in {secret} has {} bytes and needs at least {MIN_KEY_BYTES}; `openssl rand -hex 32` makes one",
                bytes.len()
            )));
        }
        let hash = if algorithm == Algorithm::Sha256 { hmac::HMAC_SHA256 } else { hmac::HMAC_SHA512 };
        Ok(Self { key: hmac::Key::new(hash, &bytes), algorithm })
    }

    /// Tells a wrong key from an edited file.
    pub fn id(&self) -> String {
        hex(&hmac::sign(&self.key, b"key id").as_ref()[..8])
    }

    pub fn sign(&self, bytes: &[u8]) -> String {
        hex(hmac::sign(&self.key, bytes).as_ref())
    }

    pub fn signed(&self, bytes: &[u8], hash: &str) -> bool {
        data_encoding::HEXLOWER
            .decode(hash.as_bytes())
            .is_ok_and(|tag| hmac::verify(&self.key, bytes, &tag).is_ok())
    }

    /// The line for `event`, a JSON object, and its place after `previous`.
    pub fn seal(&self, event: &str, previous: &ChainLink) -> (String, ChainLink) {
        let sequence = previous.sequence + 1;
        let covered = format!(
            r#"{},"integrity":{{"format_version":{FORMAT_VERSION},"sequence":{sequence},"prev_hash":"{}""#,
            event.strip_suffix('}').unwrap_or(event),
            previous.entry_hash
        );
        let entry_hash = self.sign(covered.as_bytes());
        (format!("{covered}{BEFORE_HASH}{entry_hash}{AFTER_HASH}"), ChainLink { sequence, entry_hash })
    }

    pub fn check(&self, line: &[u8], claim: &Integrity) -> Result<(), RecordError> {
        if claim.format_version > FORMAT_VERSION {
            return Err(RecordError::Newer(claim.format_version));
        }
        match line.strip_suffix(format!("{BEFORE_HASH}{}{AFTER_HASH}", claim.entry_hash).as_bytes()) {
            Some(covered) if self.signed(covered, &claim.entry_hash) => Ok(()),
            _ => Err(RecordError::Edited),
        }
    }
}

/// Why a line of the signed log does not verify.
#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("this line is not a whole record")]
    Incomplete,
    #[error("this record has format {0}, which is newer than this build's")]
    Newer(u32),
    #[error("this record was edited, or signed with another key")]
    Edited,
    #[error("this record is not signed")]
    Unsigned,
    #[error("record {found} follows record {last}: records were removed, repeated or reordered")]
    OutOfOrder { found: u64, last: u64 },
    #[error("record {0} is from another chain")]
    OtherChain(u64),
    #[error("the log starts at record {found}, not {first}: records were removed or reordered")]
    LateStart { found: u64, first: u64 },
    #[error("record {0} is not the one that the head file names")]
    NotTheHead(u64),
}
