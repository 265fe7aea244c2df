//! OSV's export, for names that must not leave the machine.
//!
//! Each ecosystem has an `all.zip` of its records, the same records as `ID.json`, and a `modified_id.csv`
//! that lists them newest first. What is fetched never depends on the packages that are asked about.
//! npm's archive has over 200,000 records, so they are kept in SQLite, by name.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use agentsh_policy::packages::{Ecosystem, Fact};
use rusqlite::{Connection, OpenFlags, params};

use super::Answers;
use super::cache::{is_within, now};
use super::record::{OsvRecord, ecosystem_name, seconds};
use super::service::{JsonService, ServiceCalls, escape, in_parallel};
use crate::package::Package;
use crate::{ProviderError, archive};

const SCHEMA: &str = "PRAGMA user_version = 1;
    CREATE TABLE records (name TEXT, id TEXT, modified INTEGER, record TEXT);
    CREATE TABLE state (downloaded INTEGER, checked INTEGER, newest INTEGER, unread INTEGER);";
const MAX_ARCHIVE_BYTES: u64 = 2 << 30;
const MAX_UNPACKED_BYTES: usize = 8 << 30;
const MAX_LIST_BYTES: u64 = 64 << 20;
/// With more changes than this, the archive is the quicker way.
const MAX_CHANGES: usize = 2000;
const CHANGES_AT_ONCE: usize = 64;
/// A record may be listed some time after the change that it is dated by.
const OVERLAP_SECONDS: i64 = 86_400;
/// OSV rewrites some records without dating them anew.
const LIFETIME: std::time::Duration = std::time::Duration::from_secs(7 * 86_400);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot download its export: {0}")]
    Download(ProviderError),
    #[error("cannot read its export: {0}")]
    Read(#[from] io::Error),
    #[error("cannot keep its export in {0:?}: {1}")]
    Keep(PathBuf, io::Error),
    #[error("cannot use the copy of its export: {0}")]
    Copy(#[from] rusqlite::Error),
    #[error("its export holds no record")]
    Empty,
    #[error("{0} of its export's records are not valid")]
    Unread(i64),
}

pub struct Export(pub JsonService);

/// One ecosystem's records. Times are in seconds since 1970.
struct Copy {
    database: Connection,
    downloaded: i64,
    /// When changes were last asked for.
    checked: i64,
    /// The date of its newest record.
    newest: i64,
    unread: i64,
}

fn insert(database: &Connection, ecosystem: Ecosystem, record: &OsvRecord) -> io::Result<()> {
    let text = serde_json::to_string(record)?;
    let mut names: Vec<_> = record.subjects().filter(|it| it.0 == ecosystem).map(|it| it.1).collect();
    names.sort();
    names.dedup();
    let add = |name| {
        let mut statement = database.prepare_cached("INSERT INTO records VALUES (?, ?, ?, ?)")?;
        statement.execute(params![name, record.id, record.modified(), text]).map(drop)
    };
    names.into_iter().try_for_each(add).map_err(io::Error::other)
}

impl Copy {
    fn open(file: &Path) -> rusqlite::Result<Self> {
        let database = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        let query = "SELECT state.* FROM state, pragma_user_version WHERE user_version = 1";
        let (downloaded, checked, newest, unread) = database.query_row(query, [], |row| row.try_into())?;
        Ok(Self { database, downloaded, checked, newest, unread })
    }

    fn download(calls: &ServiceCalls<'_>, ecosystem: Ecosystem, file: &Path) -> Result<Self, Error> {
        let (began, fresh) = (now().cast_signed(), file.with_extension("new"));
        let keeping = |cause| Error::Keep(file.to_owned(), cause);
        let mut archive = tempfile::tempfile_in(file.parent().unwrap_or(file)).map_err(keeping)?;
        let path = format!("/{}/all.zip", ecosystem_name(ecosystem));
        let mut body = calls.open(&path, MAX_ARCHIVE_BYTES).map_err(Error::Download)?;
        io::copy(&mut body, &mut archive)
            .map_err(|cause| Error::Download(ProviderError::Transport(cause.to_string())))?;

        File::create(&fresh).map_err(keeping)?;
        let filled = Self::fill(&fresh, archive, (ecosystem, began), calls);
        if filled.is_err() {
            let _ = std::fs::remove_file(&fresh);
        }
        filled?;
        std::fs::rename(&fresh, file).map_err(keeping)?;
        Ok(Self::open(file)?)
    }

    fn fill(
        file: &Path,
        archive: File,
        (ecosystem, began): (Ecosystem, i64),
        calls: &ServiceCalls<'_>,
    ) -> Result<(), Error> {
        let database = Connection::open(file)?;
        database.execute_batch(&format!("PRAGMA journal_mode = OFF; BEGIN; {SCHEMA}"))?;
        let (mut bytes, mut newest, mut unread) = (0, None, 0);
        archive::read_each(
            archive,
            |name| name.ends_with(b".json"),
            |content| {
                bytes += content.len();
                if bytes > MAX_UNPACKED_BYTES || calls.is_late() {
                    return Err(io::Error::other("it is larger than 8 GiB unpacked, or takes too long"));
                }
                let Ok(record) = serde_json::from_slice::<OsvRecord>(content) else {
                    unread += 1;
                    return Ok(());
                };
                newest = newest.max(Some(record.modified().min(began)));
                insert(&database, ecosystem, &record)
            },
        )?;
        let state = params![began, began, newest.ok_or(Error::Empty)?, unread];
        database.execute("INSERT INTO state VALUES (?, ?, ?, ?)", state)?;
        Ok(database.execute_batch("CREATE INDEX by_name ON records (name); COMMIT")?)
    }

    /// The ids of the records that have changed, unless they are too many.
    fn changes(&self, calls: &ServiceCalls<'_>, folder: &str) -> Result<Option<Vec<String>>, Error> {
        let since = self.newest - OVERLAP_SECONDS;
        let mut recent = self.database.prepare("SELECT id, modified FROM records WHERE modified >= ?")?;
        let known: HashMap<String, i64> =
            recent.query_map([since], |row| row.try_into())?.collect::<Result<_, _>>()?;
        let list =
            calls.open(&format!("/{folder}/modified_id.csv"), MAX_LIST_BYTES).map_err(Error::Download)?;
        let (mut list, mut changed, mut line) = (BufReader::new(list), Vec::new(), String::new());
        while changed.len() <= MAX_CHANGES {
            line.clear();
            if list.by_ref().take(1024).read_line(&mut line)? == 0 {
                return Ok(Some(changed));
            }
            match line.trim().split_once(',').and_then(|(time, id)| Some((seconds(time)?, id))) {
                Some((time, _)) if time < since => return Ok(Some(changed)),
                Some((time, id)) if known.get(id) < Some(&time) => changed.push(id.to_owned()),
                Some(_) => {}
                None => break,
            }
        }
        Ok(None)
    }

    /// Says whether the changes could be had one by one.
    fn update(&mut self, calls: &ServiceCalls<'_>, ecosystem: Ecosystem) -> Result<bool, Error> {
        let (began, folder) = (now().cast_signed(), ecosystem_name(ecosystem));
        let Some(changed) = self.changes(calls, folder)? else { return Ok(false) };
        // The rows wait in a table of this connection's own, so that readers are not locked out meanwhile.
        self.database.execute_batch("CREATE TEMP TABLE records AS SELECT * FROM main.records LIMIT 0")?;
        let mut newest = self.newest;
        for ids in changed.chunks(CHANGES_AT_ONCE) {
            let fetch =
                |id: &String| calls.call::<OsvRecord>(&format!("/{folder}/{}.json", escape(id)), None);
            for record in in_parallel(ids, fetch) {
                let record = record.map_err(Error::Download)?;
                newest = newest.max(record.modified().min(began));
                insert(&self.database, ecosystem, &record)?;
            }
        }
        let all = self.database.transaction()?;
        let ids = serde_json::Value::from(changed).to_string();
        all.execute("DELETE FROM main.records WHERE id IN (SELECT value FROM json_each(?))", [ids])?;
        all.execute("INSERT INTO main.records SELECT * FROM temp.records", [])?;
        all.execute("UPDATE state SET checked = ?, newest = ?", [began, newest])?;
        all.commit()?;
        Ok(true)
    }

    fn advisories(&self, package: &Package) -> Result<Vec<Fact>, Error> {
        let mut query = self.database.prepare_cached("SELECT record FROM main.records WHERE name = ?")?;
        let mut facts = Vec::new();
        for text in query.query_map([package.ecosystem.normalize(&package.name)], |row| row.get(0))? {
            let text: String = text?;
            let record: OsvRecord = serde_json::from_str(&text).map_err(io::Error::from)?;
            facts.extend(record.advisory(package).filter(|_| record.affects(package)).map(Fact::Advisory));
        }
        Ok(facts)
    }
}

impl Export {
    fn file(&self, ecosystem: Ecosystem) -> PathBuf {
        self.0.cache.beside(&format!("{}.db", ecosystem.as_str()))
    }

    fn current(&self, ecosystem: Ecosystem) -> Result<Copy, Error> {
        let file = self.file(ecosystem);
        let is_fresh = |copy: &Copy| is_within(copy.checked.cast_unsigned(), self.0.cache.ttl);
        if let Some(copy) = Copy::open(&file).ok().filter(is_fresh) {
            return Ok(copy);
        }
        // Checks that start together, in any process, share one download.
        let lock = self.0.cache.make_folder().and_then(|()| File::create(file.with_extension("lock")));
        let _turn =
            lock.and_then(|it| it.lock().map(|()| it)).map_err(|cause| Error::Keep(file.clone(), cause))?;
        let calls = self.0.calls();
        if let Ok(mut copy) = Copy::open(&file)
            && (is_fresh(&copy)
                || (is_within(copy.downloaded.cast_unsigned(), LIFETIME)
                    && copy.update(&calls, ecosystem).unwrap_or(false)))
        {
            return Ok(copy);
        }
        Copy::download(&calls, ecosystem, &file)
    }

    pub fn ask(&self, packages: &[&Package]) -> Answers {
        let mut answers = Answers::none_yet(packages.len());
        for ecosystem in
            Ecosystem::ALL.into_iter().filter(|&it| packages.iter().any(|one| one.ecosystem == it))
        {
            // A copy that is out of date still knows most of what there is to know.
            let (copy, problem) = match self.current(ecosystem) {
                Ok(copy) => {
                    let problem = (copy.unread > 0).then_some(Error::Unread(copy.unread));
                    (Some(copy), problem)
                }
                Err(problem) => (Copy::open(&self.file(ecosystem)).ok(), Some(problem)),
            };
            for (at, package) in packages.iter().enumerate().filter(|(_, it)| it.ecosystem == ecosystem) {
                let found = copy.as_ref().map(|copy| copy.advisories(package)).transpose();
                let failure = found.as_ref().err().or(problem.as_ref()).map(Error::to_string);
                answers.found[at] = found.ok().flatten().unwrap_or_default();
                if let Some(cause) = failure
                    .clone()
                    .or(package.version.is_none().then(|| ProviderError::NoVersion.to_string()))
                {
                    answers.fail(cause);
                }
            }
        }
        answers
    }
}
