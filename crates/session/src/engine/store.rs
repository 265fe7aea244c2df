//! The sessions that outlast the daemon: one file each, in a folder that no session can reach.
//!
//! A file's name gives the owner and the id, so that one whose content is damaged still keeps its id,
//! and its owner's shells, from the default policy.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use agentsh_base::path::{bytes, path};
use agentsh_policy::Notice;
use agentsh_policy::environment::Variables;
use parking_lot::{Mutex, MutexGuard};
use serde::Deserialize;

use super::record::{Creation, Exported, FORMAT_VERSION, SessionFile};
use crate::places::{self, lock_path};
use crate::{Error, SessionInfo};

/// Not `sessions`, which the SDKs make readable to all.
const FOLDER: &str = "stored-sessions";
/// A file's time is coarser than the clock.
const FILE_TIME_SLACK: Duration = Duration::from_secs(1);

/// Why a stored session cannot be read.
#[derive(Debug, thiserror::Error)]
pub(super) enum Damage {
    #[error("its record {path:?} cannot be read ({cause})")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("its record {path:?} is damaged ({cause})")]
    Malformed { path: PathBuf, cause: serde_json::Error },
    #[error("its record {path:?} is another session's")]
    Misplaced { path: PathBuf },
    #[error("its record {path:?} has format {found}, newer than this build's {FORMAT_VERSION}")]
    Newer { path: PathBuf, found: u32 },
}

#[derive(Clone)]
pub(super) enum StoredState {
    Whole(Arc<SessionFile>),
    /// With the latest time at which it can have been selected.
    Damaged(Arc<Damage>, SystemTime),
}

#[derive(Clone)]
pub(super) struct Stored {
    pub id: String,
    pub owner: u32,
    pub content: StoredState,
    /// All of its variables, which last only as long as this daemon.
    pub variables: Option<Arc<(Variables, Exported)>>,
}

impl Stored {
    pub fn new(record: SessionFile) -> Self {
        Self {
            id: record.id.clone(),
            owner: record.owner,
            content: StoredState::Whole(Arc::new(record)),
            variables: None,
        }
    }

    pub fn record(&self) -> Option<&SessionFile> {
        match &self.content {
            StoredState::Whole(record) => Some(record),
            StoredState::Damaged(..) => None,
        }
    }

    pub fn selected(&self) -> Option<SystemTime> {
        match &self.content {
            StoredState::Whole(record) => record.selected,
            StoredState::Damaged(_, written) => Some(*written),
        }
    }

    /// When its owner last created or selected it.
    pub fn chosen(&self) -> Option<SystemTime> {
        self.selected().max(self.record().map(|record| record.created))
    }

    pub fn is_on_demand(&self) -> bool {
        self.selected().is_none() && self.record().is_some_and(|it| it.creation == Creation::OnDemand)
    }

    pub fn is_expired(&self) -> bool {
        self.record().is_some_and(|record| record.expired)
    }

    pub fn describe(&self) -> SessionInfo {
        match &self.content {
            StoredState::Whole(record) => record.describe(),
            StoredState::Damaged(damage, _) => SessionInfo {
                id: self.id.clone(),
                owner: self.owner,
                state: "damaged".to_owned(),
                notices: vec![Notice::warning(damage.to_string())],
                ..SessionInfo::default()
            },
        }
    }
}

/// The default one, which `run` has, stores nothing.
#[derive(Default)]
pub(super) struct SessionStore {
    folder: Option<PathBuf>,
    /// As on disk. It is never held while the disk is waited for.
    sessions: Mutex<BTreeMap<String, Stored>>,
    writing: Mutex<()>,
}

fn usual_folder(uid: u32) -> PathBuf {
    agentsh_quarantine::state_dir(uid, None).join(FOLDER)
}

/// The daemon that the shim starts has neither the environment nor the flags of the one that died.
/// So each daemon writes into its socket's lock file where the sessions are.
fn noted_folder(socket: &Path) -> Option<PathBuf> {
    let noted = fs::read(lock_path(socket)).ok()?;
    Some(path(&noted).to_owned()).filter(|folder| folder.is_absolute() && folder.is_dir())
}

/// Where the stored sessions are that a session of this user's, served at `socket`, must not reach.
pub(crate) fn store_folders(uid: u32, socket: Option<&Path>) -> impl Iterator<Item = PathBuf> {
    [usual_folder(uid)].into_iter().chain(socket.and_then(noted_folder))
}

fn read(path: &Path, owner: u32, id: &str) -> Result<SessionFile, Damage> {
    #[derive(Deserialize)]
    struct Versioned {
        format_version: u32,
    }
    let text = fs::read(path).map_err(|cause| Damage::Unreadable { path: path.to_owned(), cause })?;
    if let Ok(Versioned { format_version: found }) = serde_json::from_slice(&text)
        && found > FORMAT_VERSION
    {
        return Err(Damage::Newer { path: path.to_owned(), found });
    }
    match serde_json::from_slice::<SessionFile>(&text) {
        Ok(record) if record.owner == owner && record.id == id => Ok(record),
        Ok(_) => Err(Damage::Misplaced { path: path.to_owned() }),
        Err(cause) => Err(Damage::Malformed { path: path.to_owned(), cause }),
    }
}

fn load(path: &Path) -> Option<Stored> {
    let (owner, id) = path.file_name()?.to_str()?.strip_suffix(".json")?.split_once('.')?;
    let owner = owner.parse().ok()?;
    Some(read(path, owner, id).map_or_else(
        |damage| {
            let written = path.symlink_metadata().and_then(|file| file.modified());
            let written = written.unwrap_or_else(|_| SystemTime::now()) + FILE_TIME_SLACK;
            let content = StoredState::Damaged(Arc::new(damage), written);
            Stored { id: id.to_owned(), owner, content, variables: None }
        },
        Stored::new,
    ))
}

impl SessionStore {
    /// The sessions of the daemons that have served `socket`, which the caller has claimed. Where the
    /// usual folder cannot be made, they are kept beside `audit_log`.
    pub fn open(socket: &Path, audit_log: &Path) -> Result<Self, Error> {
        let name: Vec<u8> =
            bytes(socket).iter().map(|&byte| if byte == b'/' { b'%' } else { byte }).collect();
        let make = |base: PathBuf| {
            let folder = base.join(OsStr::from_bytes(&name));
            places::make_own_dir(&folder, 0o700).map(|()| folder)
        };
        let folder = match noted_folder(socket) {
            Some(folder) => folder,
            None => make(usual_folder(rustix::process::geteuid().as_raw()))
                .or_else(|_| make(audit_log.with_file_name(FOLDER)))?,
        };
        if noted_folder(socket).is_none() {
            fs::write(lock_path(socket), bytes(&folder))
                .map_err(Error::io(format!("write {:?}", lock_path(socket))))?;
        }
        let list = || folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
        let files = list().map_err(Error::io(format!("read the stored sessions in {folder:?}")))?;
        let sessions = files.iter().filter_map(|file| load(file)).map(|it| (it.id.clone(), it)).collect();
        Ok(Self { folder: Some(folder), sessions: Mutex::new(sessions), writing: Mutex::default() })
    }

    pub fn get(&self, id: &str) -> Option<Stored> {
        self.sessions.lock().get(id).cloned()
    }

    pub fn all(&self, wanted: impl Fn(&Stored) -> bool) -> Vec<Stored> {
        self.sessions.lock().values().filter(|stored| wanted(stored)).cloned().collect()
    }

    /// Of one user's sessions, the one that ranks highest. Those with no rank are passed over.
    pub fn best<K: Ord>(&self, owner: u32, rank: impl Fn(&Stored) -> Option<K>) -> Option<Stored> {
        let sessions = self.sessions.lock();
        let ranked = sessions.values().filter(|it| it.owner == owner).filter_map(|it| Some((rank(it)?, it)));
        ranked.max_by(|a, b| a.0.cmp(&b.0)).map(|(_, stored)| stored.clone())
    }

    /// The session that this user's shells go to.
    pub fn selected(&self, owner: u32) -> Option<Stored> {
        self.best(owner, Stored::selected)
    }

    /// A time of selection that outranks all others, also if the clock has gone back.
    pub fn next_selection(&self, owner: u32) -> SystemTime {
        let latest = self.selected(owner).and_then(|stored| stored.selected());
        SystemTime::now().max(latest.unwrap_or(SystemTime::UNIX_EPOCH) + Duration::from_micros(1))
    }

    /// Waits for other writers. `None` if nothing is stored.
    pub fn writer(&self) -> Option<StoreWriter<'_>> {
        Some(StoreWriter { store: self, folder: self.folder.as_deref()?, _turn: self.writing.lock() })
    }
}

/// Each change is on disk when its call returns.
pub(super) struct StoreWriter<'a> {
    store: &'a SessionStore,
    folder: &'a Path,
    _turn: MutexGuard<'a, ()>,
}

impl StoreWriter<'_> {
    fn file(&self, owner: u32, id: &str) -> PathBuf {
        self.folder.join(format!("{owner}.{id}.json"))
    }

    /// After a crash the file holds the old record or the new.
    pub fn write(&self, record: &SessionFile) -> Result<(), Error> {
        let file = self.file(record.owner, &record.id);
        let write = || {
            agentsh_base::files::replace(&file, &serde_json::to_vec_pretty(record)?, 0o600)?;
            File::open(self.folder)?.sync_all()
        };
        places::make_own_dir(self.folder, 0o700)?;
        write().map_err(Error::io(format!("store session {} in {:?}", record.id, self.folder)))
    }

    /// Makes this daemon go by `stored`.
    pub fn list(&self, stored: Stored) {
        self.store.sessions.lock().insert(stored.id.clone(), stored);
    }

    /// Changes a record that is whole, on disk and then here.
    pub fn update(&self, id: &str, change: impl FnOnce(&mut SessionFile)) -> Result<(), Error> {
        let Some(stored) = self.store.get(id) else { return Ok(()) };
        let Some(mut record) = stored.record().cloned() else { return Ok(()) };
        change(&mut record);
        self.write(&record)?;
        self.list(Stored { variables: stored.variables, ..Stored::new(record) });
        Ok(())
    }

    pub fn remove(&self, id: &str) -> Result<(), Error> {
        let Some(stored) = self.store.get(id) else { return Ok(()) };
        let file = self.file(stored.owner, id);
        match fs::remove_file(&file).and_then(|()| File::open(self.folder)?.sync_all()) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                return Err(Error::io(format!("remove {file:?}"))(cause));
            }
            _ => self.store.sessions.lock().remove(id),
        };
        Ok(())
    }
}
