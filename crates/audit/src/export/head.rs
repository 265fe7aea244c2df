//! The files of a JSON-lines log, and the head that says where it begins and ends.
//!
//! A chain alone cannot show that its newest or oldest records are gone. The signed head does.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::chain::{Algorithm, ChainKey, ChainLink};
use super::follow::Cursor;
use super::{Error, FORMAT_VERSION};
use crate::files::{folder_of, if_present, suffixed};

pub const HEAD: &str = ".head";
pub const LOCK: &str = ".lock";
pub const RETIRED: &str = ".retired";
/// A higher number, such as a date, is on somebody's own copy.
pub const MAX_BACKUPS: u32 = 100;

/// Several times the largest event, whose arguments the kernel limits.
const MAX_LINE_BYTES: u64 = 64 << 20;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Head {
    format_version: u32,
    /// By the path of the store, because processes with different stores may name one output.
    pub cursors: BTreeMap<String, Cursor>,
    /// Of the current file. What lies beyond was written by a process that then died.
    pub length: u64,
    /// The current file is being renamed.
    pub rotating: bool,
    pub chain: Option<Chain>,
    mac: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Chain {
    pub algorithm: Algorithm,
    pub key_id: String,
    /// The first record of each file that is kept, oldest first. Reading these from the files would
    /// let a rotation bless a cut.
    pub starts: Vec<u64>,
    pub last: ChainLink,
}

impl Chain {
    pub fn first(&self) -> u64 {
        self.starts.first().copied().unwrap_or(1)
    }
}

impl Head {
    pub fn new(key: Option<&ChainKey>) -> Self {
        let chain = key.map(|key| Chain {
            algorithm: key.algorithm,
            key_id: key.id(),
            starts: vec![1],
            last: ChainLink::default(),
        });
        Self { format_version: FORMAT_VERSION, chain, ..Self::default() }
    }

    /// The inner error says why this head is not one that `key` goes on from.
    pub fn load(log: &Path, key: Option<&ChainKey>) -> Result<Option<Result<Self, &'static str>>, Error> {
        let check = |head: Self| match (&head.chain, key) {
            (None, None) => Ok(head),
            (None, Some(_)) => Err("it was written unsigned"),
            (Some(_), None) => Err("it is signed, and `audit.integrity` is off"),
            (Some(chain), Some(key)) if chain.key_id != key.id() => {
                Err("it is signed with another key or algorithm")
            }
            (Some(_), Some(key)) if !key.signed(&head.covered(), &head.mac) => {
                Err("its head file was edited")
            }
            (Some(_), Some(_)) => Ok(head),
        };
        let head = super::load(&suffixed(log, HEAD))?;
        Ok(head.map(|head| head.map_err(|_| "its head file is damaged").and_then(check)))
    }

    pub fn save(&mut self, log: &Path, key: Option<&ChainKey>) -> Result<(), Error> {
        self.mac = key.map(|key| key.sign(&self.covered())).unwrap_or_default();
        super::save(&suffixed(log, HEAD), self)
    }

    /// The prefix keeps a head from passing for a record.
    fn covered(&self) -> Vec<u8> {
        let json = serde_json::to_vec(&Self { mac: String::new(), ..self.clone() }).unwrap_or_default();
        [b"head", json.as_slice()].concat()
    }
}

/// The log itself for 0, else its backup of that age.
pub fn numbered(log: &Path, number: u32) -> PathBuf {
    if number == 0 { log.to_owned() } else { suffixed(log, &format!(".{number}")) }
}

/// The numbers of the files that exist, oldest first.
pub fn numbers(log: &Path) -> Result<Vec<u32>, Error> {
    let list = || {
        let mut numbers = Vec::new();
        for entry in if_present(folder_of(log).read_dir())?.into_iter().flatten() {
            let name = entry?.file_name();
            let suffix = Path::new(&name).extension().and_then(|suffix| suffix.to_str()?.parse().ok());
            let is_ours =
                |&number: &u32| number <= MAX_BACKUPS && numbered(log, number).file_name() == Some(&name);
            numbers.extend([0].into_iter().chain(suffix).find(is_ours));
        }
        numbers.sort_unstable_by(|a, b| b.cmp(a));
        Ok(numbers)
    };
    list().map_err(Error::io("list", folder_of(log)))
}

/// Reads the next line, with its newline if it has one. False at the end.
pub fn next_line(reader: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    Ok(reader.take(MAX_LINE_BYTES).read_until(b'\n', line)? > 0)
}
