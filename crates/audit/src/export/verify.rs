//! Checks a signed log. It trusts the key, and nothing in the files.

use std::fs::File;
use std::io::{BufReader, Read, Take};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::IgnoredAny;

use super::chain::{Algorithm, ChainKey, ChainLink, Integrity, RecordError};
use super::head::{Chain, HEAD, Head, LOCK, next_line, numbered, numbers};
use super::{Error, FileSettings};
use crate::files::{FileLock, suffixed};

#[derive(Debug, Clone, Copy, Default)]
pub struct Tolerance {
    /// Records with no signature are counted and passed over.
    pub unsigned: bool,
    /// The newest records, or the head file, may be missing.
    pub truncation: bool,
    /// What comes before this record is not looked at.
    pub from_sequence: Option<u64>,
}

#[derive(Debug, Clone, Default)]
pub struct Verified {
    pub files: usize,
    pub records: u64,
    pub last_sequence: u64,
    pub last_hash: String,
    /// What was tolerated, each with its file and line.
    pub notes: Vec<String>,
}

/// What the head file says, once its signature has been checked.
#[derive(Debug, Clone, Serialize)]
pub struct ChainStatus {
    pub file: PathBuf,
    algorithm: Algorithm,
    pub key_id: String,
    pub first_sequence: u64,
    pub sequence: u64,
    pub entry_hash: String,
}

pub fn status(settings: &FileSettings) -> Result<ChainStatus, Error> {
    let file = settings.path.clone();
    let chain = chain_of(&file, &key_of(settings)?)?;
    let chain = chain
        .ok_or_else(|| Error::Setup(format!("there is no chain: {:?} is missing", suffixed(&file, HEAD))))?;
    Ok(ChainStatus {
        file,
        algorithm: chain.algorithm,
        first_sequence: chain.first(),
        key_id: chain.key_id,
        sequence: chain.last.sequence,
        entry_hash: chain.last.entry_hash,
    })
}

fn key_of(settings: &FileSettings) -> Result<ChainKey, Error> {
    settings
        .key()?
        .ok_or_else(|| Error::Setup("`audit.integrity` is not enabled, so there is no key".to_owned()))
}

fn chain_of(log: &Path, key: &ChainKey) -> Result<Option<Chain>, Error> {
    let broken = |cause| Error::Broken {
        file: suffixed(log, HEAD),
        line: 1,
        cause: format!("the log cannot be trusted: {cause}"),
    };
    Ok(Head::load(log, Some(key))?.transpose().map_err(broken)?.and_then(|head| head.chain))
}

/// Checks `log` and its rotated files, with the key of `settings`. A writer may be at work.
pub fn verify(log: &Path, settings: &FileSettings, tolerance: Tolerance) -> Result<Verified, Error> {
    let key = key_of(settings)?;
    // The writer is held up only while the files are opened. A copy of the log has no writer or lock.
    let turn = File::open(suffixed(log, LOCK)).and_then(|lock| FileLock::take(lock, Duration::from_secs(10)));
    let chain = chain_of(log, &key)?;
    let open = |path: PathBuf| {
        let file = File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (length, file) = file.map_err(Error::io("read", &path))?;
        Ok((path, file.take(length)))
    };
    let files = numbers(log)?.into_iter().map(|number| open(numbered(log, number)));
    let files = files.collect::<Result<Vec<_>, Error>>()?;
    drop(turn);
    if files.is_empty() && chain.is_none() {
        return Err(Error::io("read", log)(rustix::io::Errno::NOENT.into()));
    }
    let verified = Verified { files: files.len(), ..Verified::default() };
    let mut walk =
        ChainWalk { key, chain, tolerance, last: None, unsigned: 0, file: log.to_owned(), line: 0, verified };
    for (path, file) in files {
        let is_current = path == log;
        (walk.file, walk.line) = (path, 0);
        walk.read(file, is_current)?;
    }
    walk.finish(log)
}

struct ChainWalk {
    key: ChainKey,
    chain: Option<Chain>,
    tolerance: Tolerance,
    last: Option<ChainLink>,
    unsigned: u64,
    file: PathBuf,
    line: u64,
    verified: Verified,
}

impl ChainWalk {
    fn broken(&self, cause: String) -> Error {
        Error::Broken { file: self.file.clone(), line: self.line, cause }
    }

    fn note(&mut self, text: String) {
        self.verified.notes.push(self.broken(text).to_string());
    }

    fn read(&mut self, file: Take<File>, is_current: bool) -> Result<(), Error> {
        let (mut left, mut reader, mut line) = (file.limit(), BufReader::new(file), Vec::new());
        while next_line(&mut reader, &mut line).map_err(Error::io("read", &self.file))? {
            left -= line.len() as u64;
            // Anything that a reader of the log could take for a record is judged as one.
            let has_value = || {
                matches!(serde_json::Deserializer::from_slice(&line).into_iter().next(), Some(Ok(IgnoredAny)))
            };
            let is_torn = is_current && left == 0 && !line.ends_with(b"\n") && !has_value();
            self.line += 1;
            if is_torn {
                self.note("the last line is unfinished, as after a crash, and was left out".to_owned());
                self.line -= 1;
            } else {
                self.record(line.strip_suffix(b"\n").unwrap_or(&line))
                    .map_err(|cause| self.broken(cause.to_string()))?;
            }
        }
        Ok(())
    }

    fn record(&mut self, line: &[u8]) -> Result<(), RecordError> {
        let claim = Integrity::of(line);
        if let (None, Some(from)) = (&self.last, self.tolerance.from_sequence)
            && !matches!(&claim, Ok(Some(claim)) if claim.sequence >= from)
        {
            return Ok(());
        }
        let Some(claim) = claim? else {
            self.unsigned += 1;
            return if self.tolerance.unsigned { Ok(()) } else { Err(RecordError::Unsigned) };
        };
        self.key.check(line, &claim)?;
        let found = claim.sequence;
        let first = self.tolerance.from_sequence.or(self.chain.as_ref().map(Chain::first));
        match (&self.last, first) {
            (Some(last), _) if last.sequence + 1 != found => {
                return Err(RecordError::OutOfOrder { found, last: last.sequence });
            }
            (Some(last), _) if !claim.follows(last) => {
                return Err(RecordError::OtherChain(found));
            }
            (None, Some(first)) if found > first.max(1) => {
                return Err(RecordError::LateStart { found, first });
            }
            _ => {}
        }
        let link = claim.link();
        if self.chain.as_ref().is_some_and(|chain| chain.last.sequence == found && chain.last != link) {
            return Err(RecordError::NotTheHead(found));
        }
        self.last = Some(link);
        self.verified.records += 1;
        Ok(())
    }

    fn finish(mut self, log: &Path) -> Result<Verified, Error> {
        self.line += 1;
        if let (None, Some(from)) = (&self.last, self.tolerance.from_sequence) {
            return Err(self.broken(format!("the log has no record {from}")));
        }
        let last = self.last.take().unwrap_or_default();
        let cut = match &self.chain {
            None => Some(format!(
                "{:?} is missing, so records may have been cut from either end",
                suffixed(log, HEAD)
            )),
            Some(chain) if last.sequence < chain.last.sequence => Some(format!(
                "the log ends after record {}, and {} were written: its end was cut",
                last.sequence, chain.last.sequence
            )),
            Some(_) => None,
        };
        match cut {
            Some(cause) if self.tolerance.truncation => self.note(cause),
            Some(cause) => return Err(self.broken(cause)),
            None => {}
        }
        if self.unsigned > 0 {
            self.verified.notes.push(format!(
                "{}: unsigned records passed over: {}",
                log.display(),
                self.unsigned
            ));
        }
        Ok(Verified { last_sequence: last.sequence, last_hash: last.entry_hash, ..self.verified })
    }
}
