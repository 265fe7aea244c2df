//! Files of JSON records, one to a line, that several processes append to.
//!
//! Each record starts with its newline. One that a kill or a full disk cuts short is then a line
//! of its own, which readers pass over.

use std::fmt::Write;
use std::os::fd::AsFd;

use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Result};

pub(crate) fn encode<T: Serialize>(records: &[T]) -> rustix::io::Result<Vec<u8>> {
    let mut text = Vec::with_capacity(512);
    for record in records {
        text.push(b'\n');
        serde_json::to_writer(&mut text, record).map_err(|_| Errno::INVAL)?;
    }
    Ok(text)
}

/// Returns how many bytes it wrote.
pub(crate) fn append<T: Serialize>(file: impl AsFd, records: &[T]) -> rustix::io::Result<u64> {
    let text = encode(records)?;
    // The rest of a short write could land after another writer's record.
    match rustix::io::retry_on_intr(|| rustix::io::write(&file, &text))? {
        written if written == text.len() => Ok(written as u64),
        _ => Err(Errno::NOSPC),
    }
}

pub(crate) fn split(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty())
}

pub(crate) fn parse<T: DeserializeOwned>(text: &[u8]) -> impl Iterator<Item = T> {
    split(text).filter_map(|line| serde_json::from_slice(line).ok())
}

/// The first record, or `None` if it was never written whole. A newer version is refused.
pub(crate) fn header<T: DeserializeOwned>(text: &[u8], known: u32, path: &[u8]) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let line = split(text).next().unwrap_or_default();
    match serde_json::from_slice(line) {
        Ok(Versioned { version: found }) if found > known => {
            Err(Error::Newer { path: path.to_vec(), found, known })
        }
        _ => Ok(serde_json::from_slice(line).ok()),
    }
}

/// Bytes as a string, with `%XX` for `%` and for what is not UTF-8.
pub(crate) mod escaped {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        let mut text = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            text += &chunk.valid().replace('%', "%25");
            for byte in chunk.invalid() {
                let _ = write!(text, "%{byte:02X}");
            }
        }
        serializer.serialize_str(&text)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        Ok(percent_encoding::percent_decode_str(&String::deserialize(deserializer)?).collect())
    }
}
