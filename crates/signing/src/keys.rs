//! `private.key.json` and `public.key.json`.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use agentsh_base::digest::sha256;
use ring::rand::SystemRandom;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde::{Deserialize, Serialize};

use crate::files::{self, ALGORITHM, FileError};
use crate::signature::Signature;

#[derive(Serialize, Deserialize)]
struct PrivateFile {
    key_id: String,
    algorithm: String,
    /// The seed, then the public key.
    private_key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<String>,
    created_at: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct PublicFile {
    pub key_id: String,
    pub algorithm: String,
    pub public_key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<String>,
    trusted_since: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<String>,
}

/// Checks the two fields that both kinds of key file start with.
pub fn check_head(file: &Path, algorithm: &str, key_id: &str, public_key: &[u8]) -> Result<(), FileError> {
    if algorithm != ALGORITHM {
        return Err(FileError::field(file, "algorithm", ALGORITHM));
    }
    if key_id != sha256(public_key) {
        return Err(FileError::field(file, "key_id", "the SHA-256 of the public key, in lower-case hex"));
    }
    Ok(())
}

/// A key that is replaced is lost, so no file ever is.
fn create(file: &Path, mode: u32, text: &str) -> Result<(), FileError> {
    let created = File::options().write(true).create_new(true).mode(mode).open(file);
    let written = created.and_then(|mut it| it.write_all(text.as_bytes()).and_then(|()| it.sync_all()));
    written.map_err(|cause| FileError::Write { file: file.to_owned(), cause })
}

pub struct PrivateKey(Ed25519KeyPair);

impl PrivateKey {
    /// Makes a key, and writes both of its files in `folder`.
    pub fn generate(folder: &Path, label: Option<String>) -> Result<Self, FileError> {
        let seed: [u8; 32] =
            ring::rand::generate(&SystemRandom::new()).map_err(|_| FileError::NoRandomness)?.expose();
        let key = Self(Ed25519KeyPair::from_seed_unchecked(&seed).map_err(|_| FileError::NoRandomness)?);
        let (public_key, now) = (key.0.public_key().as_ref(), Some(files::now()));
        let private = PrivateFile {
            key_id: key.id(),
            algorithm: ALGORITHM.to_owned(),
            private_key: files::encode(&[&seed, public_key].concat()),
            label: label.clone(),
            created_at: now.clone(),
        };
        let public = PublicFile {
            key_id: key.id(),
            algorithm: ALGORITHM.to_owned(),
            public_key: files::encode(public_key),
            label,
            trusted_since: now,
            expires_at: None,
        };
        std::fs::create_dir_all(folder)
            .map_err(|cause| FileError::Write { file: folder.to_owned(), cause })?;
        let private_file = folder.join("private.key.json");
        create(&private_file, 0o600, &files::to_text(&private))?;
        create(&folder.join("public.key.json"), 0o644, &files::to_text(&public))
            .inspect_err(|_| drop(std::fs::remove_file(&private_file)))?;
        Ok(key)
    }

    pub fn load(file: &Path) -> Result<Self, FileError> {
        let (written, metadata): (serde_json::Value, _) = files::read(file)?;
        let invalid = || FileError::field(file, "private_key", "a seed and its public key, in base64");
        let written = PrivateFile::deserialize(written).map_err(|_| invalid())?;
        if metadata.mode() & 0o077 != 0 {
            return Err(FileError::Exposed(file.to_owned()));
        }
        let both: [u8; 64] = files::decode(&written.private_key).ok_or_else(invalid)?;
        let (seed, public_key) = both.split_at(32);
        check_head(file, &written.algorithm, &written.key_id, public_key)?;
        Ed25519KeyPair::from_seed_and_public_key(seed, public_key).map(Self).map_err(|_| invalid())
    }

    pub fn id(&self) -> String {
        sha256(self.0.public_key().as_ref())
    }

    pub fn sign(&self, text: &[u8], signer: Option<String>) -> Signature {
        Signature::new(self.id(), self.0.sign(text).as_ref(), signer)
    }
}
