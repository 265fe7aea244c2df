//! The stored record, which all of a user's sessions share.
//!
//! After a header, each entry is `OWNER NUMBER BORN DEVICE MODIFIED SIZE PATH`, and the last one for a file
//! counts. Entries are framed by NUL bytes, so one that a crash has cut short spoils no other. The file is
//! opened for each use, because some of the threads that ask have a descriptor table of their own.

use std::ffi::OsStr;
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use agentsh_policy::files::Owner;
use rustc_hash::FxHashMap;
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::look::{ContentStamp, FileState, Id};

/// Within the state folder.
pub const FOLDER: &str = "owned";
/// Each version has a file of its own, so that two releases can share a state folder.
const FILE: &str = "v1.log";
/// It is followed by the length that the entries had when the log was last compacted.
const HEADER: &str = "agentsh-owned 1 ";
/// Whether to compact is considered each time the log has grown by this much.
const STEP: u64 = 1 << 20;

const OWNERS: [(&str, Owner); 3] =
    [("made", Owner::Session), ("adopted", Owner::Adopted), ("lost", Owner::User)];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LogEntry {
    pub owner: Owner,
    pub id: Id,
    pub stamp: ContentStamp,
    /// Where it was last seen.
    pub path: Vec<u8>,
}

impl LogEntry {
    pub fn new(owner: Owner, look: &FileState, path: &[u8]) -> Self {
        Self { owner, id: look.id, stamp: look.stamp, path: path.to_vec() }
    }

    fn encode(&self) -> Vec<u8> {
        let Self { owner, id: Id { number, born, device }, stamp: (modified, size), path } = self;
        let owner = OWNERS.iter().find(|(_, known)| known == owner).map_or("lost", |(word, _)| word);
        [format!("\0{owner} {number} {born} {device} {modified} {size} ").as_bytes(), path, b"\0"].concat()
    }

    fn decode(text: &[u8]) -> Option<Self> {
        let mut fields = text.splitn(7, |&byte| byte == b' ');
        let mut word = || str::from_utf8(fields.next()?).ok();
        let owner = word().and_then(|word| OWNERS.iter().find(|(known, _)| *known == word))?.1;
        let id =
            Id { number: word()?.parse().ok()?, born: word()?.parse().ok()?, device: word()?.parse().ok()? };
        let stamp = (word()?.parse().ok()?, word()?.parse().ok()?);
        Some(Self { owner, id, stamp, path: fields.next()?.to_vec() })
    }

    fn is_worth_keeping(&self) -> bool {
        match FileState::at(&self.path) {
            Ok(look) => look.id == self.id,
            Err(errno) => !matches!(errno, Errno::NOENT | Errno::NOTDIR),
        }
    }
}

fn entries(text: &[u8]) -> impl Iterator<Item = LogEntry> {
    text.split(|&byte| byte == 0).filter_map(LogEntry::decode)
}

/// How far a reader has come: in which file, and at which byte.
#[derive(Debug, Default)]
pub struct LogOffset(Option<Id>, u64);

#[derive(Debug)]
pub struct OwnerLog(PathBuf);

impl OwnerLog {
    pub fn in_state(state: &Path) -> Self {
        Self(state.join(FOLDER).join(FILE))
    }

    fn open(path: impl AsRef<OsStr>, writes: bool) -> io::Result<File> {
        let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
        File::options()
            .read(true)
            .append(writes)
            .create(writes)
            .mode(0o600)
            .custom_flags(flags)
            .open(path.as_ref())
    }

    /// Hands `visit` the entries that have been added since `cursor`.
    pub fn read(&self, cursor: &mut LogOffset, visit: impl FnMut(LogEntry)) -> io::Result<()> {
        let mut file = Self::open(&self.0, false)?;
        let (look, mut text) = (FileState::of(&file)?, Vec::new());
        let (id, length) = (Some(look.id), look.stamp.1);
        let start = if cursor.0 == id && cursor.1 <= length { cursor.1 } else { 0 };
        file.seek(SeekFrom::Start(start))?;
        file.take(length - start).read_to_end(&mut text)?;
        let whole = text.iter().rposition(|&byte| byte == 0).unwrap_or(0);
        entries(&text[..whole]).for_each(visit);
        *cursor = LogOffset(id, start + whole as u64);
        Ok(())
    }

    pub fn append(&self, entry: &LogEntry) -> io::Result<()> {
        let (mut file, length) = loop {
            let file = Self::open(&self.0, true).or_else(|_| {
                DirBuilder::new().recursive(true).mode(0o700).create(self.0.parent().unwrap_or(&self.0))?;
                Self::open(&self.0, true)
            })?;
            file.lock()?;
            // Another session may have compacted it meanwhile.
            match file.metadata()? {
                found if found.nlink() > 0 => break (file, found.len()),
                _ => {}
            }
        };
        let header = if length == 0 { format!("{HEADER}0\n") } else { String::new() };
        let text = [header.as_bytes(), &entry.encode()].concat();
        file.write_all(&text)?;
        let grown = length + text.len() as u64;
        if grown / STEP > length / STEP && grown / 2 > compacted_length(&file) {
            self.compact(file)
        } else {
            Ok(())
        }
    }

    /// Leaves one entry for each file that is still there. `file` is locked.
    fn compact(&self, mut file: File) -> io::Result<()> {
        let mut text = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut text))?;
        let latest: FxHashMap<Id, LogEntry> = entries(&text).map(|entry| (entry.id, entry)).collect();
        let kept: Vec<u8> =
            latest.values().filter(|it| it.is_worth_keeping()).flat_map(LogEntry::encode).collect();
        let staged = self.0.with_extension("new");
        let mut new = Self::open(&staged, true)?;
        new.set_len(0)?;
        new.write_all(&[format!("{HEADER}{}\n", kept.len()).as_bytes(), &kept].concat())?;
        std::fs::rename(staged, &self.0)
    }
}

fn compacted_length(file: &File) -> u64 {
    let mut head = [0; 64];
    let read = file.read_at(&mut head, 0).unwrap_or(0);
    let head = String::from_utf8_lossy(&head[..read]);
    head.lines().next().and_then(|line| line.strip_prefix(HEADER)?.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    fn all(log: &OwnerLog, cursor: &mut LogOffset) -> Vec<LogEntry> {
        let mut found = Vec::new();
        log.read(cursor, |entry| found.push(entry)).unwrap();
        found
    }

    #[test]
    fn version_1_is_read_and_an_entry_that_was_cut_short_spoils_no_other() {
        let state = tempfile::tempdir().unwrap();
        let log = OwnerLog::in_state(state.path());
        std::fs::create_dir(state.path().join(FOLDER)).unwrap();
        std::fs::write(&log.0, b"agentsh-owned 1 0\n\0made 7 8 0 -9 10 /a b\n\xff\0\0made 11 1").unwrap();
        let id = Id { number: 7, born: 8, device: 0 };
        let first = LogEntry { owner: Owner::Session, id, stamp: (-9, 10), path: b"/a b\n\xff".to_vec() };
        let mut cursor = LogOffset::default();
        assert_eq!(all(&log, &mut cursor), std::slice::from_ref(&first));
        let second = LogEntry { owner: Owner::User, ..first };
        log.append(&second).unwrap();
        assert_eq!(all(&log, &mut cursor), [second]);
        assert_eq!(all(&log, &mut cursor), []);
    }

    #[test]
    fn the_log_keeps_what_is_still_there_and_does_not_grow_with_the_rest() {
        let state = tempfile::tempdir().unwrap();
        let (log, path) = (OwnerLog::in_state(state.path()), state.path().as_os_str().as_bytes());
        let lasting = LogEntry::new(Owner::Session, &FileState::at(path).unwrap(), path);
        log.append(&lasting).unwrap();
        for number in 0..3000 {
            let (id, path) = (Id { number, born: 1, device: 0 }, [path, &b"/gone".repeat(200)].concat());
            log.append(&LogEntry { id, path, ..lasting.clone() }).unwrap();
        }
        assert!(log.0.metadata().unwrap().len() <= STEP);
        assert_eq!(all(&log, &mut LogOffset::default())[0], lasting);
    }
}
