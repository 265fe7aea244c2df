//! The JSON-lines file. Records are synced first and the head after them, so whatever moment a crash
//! picks, the next writer finds in the file itself how far its predecessor got.

use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::chain::{ChainKey, Integrity};
use super::follow::{Cursor, Delivered, Follower, Sink};
use super::head::{HEAD, Head, LOCK, RETIRED, next_line, numbered, numbers};
use super::{AuditSettings, Error, FileSettings};
use crate::files::{FileLock, folder_of, if_present, make_folder, open_own, suffixed, sync_folder_of};
use crate::{Event, EventKind, EventStore, StoredEvent};

pub struct FileSink {
    settings: FileSettings,
    key: Option<ChainKey>,
    lock: PathBuf,
    store: String,
    head: Head,
}

impl FileSink {
    /// Fails now on whatever would keep every record from being written.
    pub fn open(settings: &FileSettings, store: &Path) -> Result<Self, Error> {
        let sink = Self::new(settings, store)?;
        sink.current()?;
        sink.load()?;
        Ok(sink)
    }

    fn new(settings: &FileSettings, store: &Path) -> Result<Self, Error> {
        let key = settings.key()?;
        let folder = folder_of(&settings.path);
        make_folder(folder).map_err(Error::io("create", folder))?;
        Ok(Self {
            lock: suffixed(&settings.path, LOCK),
            store: store.canonicalize().map_err(Error::io("find", store))?.to_string_lossy().into_owned(),
            head: Head::new(key.as_ref()),
            settings: settings.clone(),
            key,
        })
    }

    fn current(&self) -> Result<File, Error> {
        let path = &self.settings.path;
        open_own(path, File::options().read(true).append(true))
            .map_err(Error::io("open the audit file", path))
    }

    fn load(&self) -> Result<Head, Error> {
        let path = &self.settings.path;
        let stuck = |cause: &str| Error::Stuck { path: path.clone(), cause: cause.to_owned() };
        if let Some(head) = Head::load(path, self.key.as_ref())? {
            return head.map_err(stuck);
        }
        let has_records = |&number: &u32| numbered(path, number).metadata().is_ok_and(|file| file.len() > 0);
        // Without the lock, another process may have begun the chain since we looked.
        if self.key.is_some() && numbers(path)?.iter().any(has_records) && !suffixed(path, HEAD).exists() {
            return Err(stuck("it has records and no head file"));
        }
        Ok(Head::new(self.key.as_ref()))
    }

    fn changed(&self, reason: &str) -> Event {
        let path = self.settings.path.to_string_lossy().into_owned();
        Event { path, ..Event::new(EventKind::AuditFileChanged, "").with("reason", reason) }
    }

    fn save(&mut self) -> Result<(), Error> {
        self.head.save(&self.settings.path, self.key.as_ref())
    }

    /// Takes over the whole records beyond the head, and drops a torn one, which is then written
    /// again. Says whether the file is as one of us left it. What is not ours stays, as evidence.
    fn recover(&mut self, file: &File, length: u64, store: &EventStore) -> Result<bool, Error> {
        let path = self.settings.path.clone();
        let failed = || Error::io("recover", &path);
        let mut end = self.head.length;
        if length < end || !ends_line(file, end).map_err(failed())? {
            return Ok(false);
        }
        let (mut reader, mut line, mut is_ours) = (BufReader::new(file), Vec::new(), true);
        reader.seek(SeekFrom::Start(end)).map_err(failed())?;
        while next_line(&mut reader, &mut line).map_err(failed())? {
            match line.strip_suffix(b"\n") {
                Some(record) => is_ours &= self.adopt(record, store)?,
                None if end + line.len() as u64 == length => file.set_len(end).map_err(failed())?,
                None => is_ours = false,
            }
            end += line.len() as u64;
        }
        Ok(is_ours)
    }

    fn adopt(&mut self, record: &[u8], store: &EventStore) -> Result<bool, Error> {
        match (Integrity::of(record), self.key.as_ref().zip(self.head.chain.as_mut())) {
            (Ok(_), None) => {}
            (Ok(Some(claim)), Some((key, chain)))
                if claim.follows(&chain.last) && key.check(record, &claim).is_ok() =>
            {
                chain.last = claim.link();
            }
            _ => return Ok(false),
        }
        let after = self.head.cursors.get(&self.store).map_or(0, |cursor| cursor.sequence);
        let next = store.after(after, 1)?.first().map(Cursor::of);
        if let Some(next) = next.filter(|next| next.id == Cursor::at(0, record).id) {
            self.head.cursors.insert(self.store.clone(), next);
        }
        Ok(true)
    }

    fn rotate(&mut self) -> Result<(), Error> {
        if let Some(chain) = &mut self.head.chain {
            chain.starts.push(chain.last.sequence + 1);
            let dropped = chain.starts.len().saturating_sub(self.settings.max_backups as usize + 1);
            chain.starts.drain(..dropped);
        }
        self.head.rotating = true;
        self.save()?;
        self.finish_rotation()
    }

    /// Can be cut short and run again: files move up only as far as the first free number.
    fn finish_rotation(&mut self) -> Result<(), Error> {
        let (path, backups) = (&self.settings.path, self.settings.max_backups);
        let present = numbers(path)?;
        let shift = || {
            sync_folder_of(path)?;
            for &number in present.iter().filter(|&&number| number > backups) {
                std::fs::remove_file(numbered(path, number))?;
            }
            if if_present(path.metadata())?.is_some_and(|file| file.len() > 0) {
                let free = (1..backups).find(|number| !present.contains(number)).unwrap_or(backups);
                for number in (0..free).rev() {
                    std::fs::rename(numbered(path, number), numbered(path, number + 1))?;
                }
            }
            sync_folder_of(path)
        };
        shift().map_err(Error::io("rotate", path))?;
        (self.head.rotating, self.head.length) = (false, 0);
        self.save()
    }
}

fn ends_line(file: &File, offset: u64) -> io::Result<bool> {
    let mut last = *b"\n";
    offset.checked_sub(1).map_or(Ok(()), |at| file.read_exact_at(&mut last, at))?;
    Ok(last == *b"\n")
}

impl Sink for FileSink {
    fn name(&self) -> &'static str {
        "file"
    }

    fn lock_path(&self) -> &Path {
        &self.lock
    }

    fn resume(&mut self, store: &EventStore, notes: &mut Vec<Event>) -> Result<Option<Cursor>, Error> {
        let head = self.load()?;
        let known = std::mem::replace(&mut self.head, head);
        if known.length > 0 && !suffixed(&self.settings.path, HEAD).exists() {
            notes.push(self.changed("it was removed, and starts again from the oldest stored event"));
        }
        if self.head.rotating {
            self.finish_rotation()?;
        }
        let (mut file, path) = (self.current()?, self.settings.path.clone());
        let length = file.metadata().map_err(Error::io("read", &path))?.len();
        if length != self.head.length {
            if !self.recover(&file, length, store)? {
                notes.push(
                    self.changed(&format!("it has {length} bytes, and {} were written", self.head.length)),
                );
            }
            let mut settle = || {
                if !ends_line(&file, file.metadata()?.len())? {
                    file.write_all(b"\n")?;
                }
                file.sync_data()?;
                Ok(file.metadata()?.len())
            };
            self.head.length = settle().map_err(Error::io("recover", &path))?;
            self.save()?;
        }
        Ok(self.head.cursors.get(&self.store).cloned())
    }

    fn deliver(&mut self, events: &[StoredEvent]) -> Result<Delivered, Error> {
        let (mut text, mut count) = (String::new(), 0);
        for stored in events {
            let (line, link) = match self.key.as_ref().zip(self.head.chain.as_ref()) {
                Some((key, chain)) => {
                    let (line, link) = key.seal(&stored.json, &chain.last);
                    (line, Some(link))
                }
                None => (stored.json.clone(), None),
            };
            if self.head.length + (text.len() + line.len()) as u64 >= self.settings.max_bytes {
                if count > 0 {
                    break;
                } else if self.head.length > 0 {
                    self.rotate()?;
                }
            }
            if let Some((chain, link)) = self.head.chain.as_mut().zip(link) {
                chain.last = link;
            }
            text.extend([&line, "\n"]);
            count += 1;
        }
        let (mut file, path) = (self.current()?, &self.settings.path);
        let mut write = || {
            file.write_all(text.as_bytes())?;
            file.sync_data()?;
            if self.head.length == 0 { sync_folder_of(path) } else { Ok(()) }
        };
        write().map_err(Error::io("write", path))?;
        self.head.length += text.len() as u64;
        Ok(Delivered { count, refused: None })
    }

    fn commit(&mut self, cursor: &Cursor) -> Result<(), Error> {
        if self.head.cursors.insert(self.store.clone(), cursor.clone()).is_none() {
            self.head
                .cursors
                .retain(|store, _| *store == self.store || !matches!(std::fs::exists(store), Ok(false)));
        }
        self.save()
    }
}

/// Moves the log into a new folder, which it returns, and starts another that goes on from the same
/// event. Every sink gets a record of that. A daemon may be running.
pub fn reset(settings: &AuditSettings, reason: &str) -> Result<PathBuf, Error> {
    let file =
        settings.file.as_ref().ok_or_else(|| Error::Setup("the config has no `audit.output`".to_owned()))?;
    let (path, mut store) = (&file.path, EventStore::open(&settings.store)?);
    let mut sink = FileSink::new(file, &settings.store)?;
    let turn = FileLock::at(&sink.lock, Duration::from_secs(10))
        .and_then(|turn| turn.ok_or_else(|| io::Error::other("another process holds it")))
        .map_err(Error::io("lock", &sink.lock))?;
    // Read without the key, which may be what was lost.
    let old: Head = super::load(&suffixed(path, HEAD))?.and_then(Result::ok).unwrap_or_default();
    let folder = suffixed(path, RETIRED).join(Event::time(SystemTime::now()).replace(':', ""));
    let user = rustix::process::geteuid().as_raw();
    let mut record = Event::new(EventKind::AuditChainReset, "").with("reason", reason).with("uid", user);
    if let Some(chain) = old.chain {
        record = record.with("last_sequence", chain.last.sequence).with("last_hash", chain.last.entry_hash);
    }
    make_folder(&folder).map_err(Error::io("create", &folder))?;
    store.append(&[(user, Event { path: folder.to_string_lossy().into_owned(), ..record })])?;
    for from in numbers(path)?.into_iter().map(|number| numbered(path, number)).chain([suffixed(path, HEAD)])
    {
        let to = folder.join(from.file_name().unwrap_or_default());
        if_present(std::fs::rename(&from, to)).map_err(Error::io("move", &from))?;
    }
    sink.head.cursors = old.cursors;
    sink.save()?;
    drop(turn);
    let mut follower = Follower::new(Box::new(sink), store, user, settings.provenance.stamp());
    while follower.round()? {}
    Ok(folder)
}
