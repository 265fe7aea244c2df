//! The hosts that `registries:` in a network rule stands for.
//!
//! They come from `registries.yml`, or else from this machine's own package clients. The operator's
//! file and the daemon user's client settings are trusted; no workspace has a say. A session
//! may be able to write a client, so none is ever run at a session's prompting, or twice.

mod cargo;
mod clients;
mod downloads;
mod file;
mod machine;
mod maven;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use agentsh_base::stamp::FileStamp;
use agentsh_policy::network::{ECOSYSTEMS, Endpoint, RegistryHosts, RegistryRecord};
use agentsh_policy::{LoadError, ValueError};
use file::RegistryMap;
pub use machine::Machine;
use parking_lot::Mutex;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", ValueError::unknown("registry", .0, &ECOSYSTEMS))]
    Unknown(String),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error("cannot learn the {ecosystem} registries: {cause}")]
    Ask { ecosystem: &'static str, cause: io::Error },
    #[error("cannot record the {ecosystem} registries in {file:?}: {cause}")]
    Record { ecosystem: &'static str, file: PathBuf, cause: io::Error },
}

pub struct Registries {
    file: PathBuf,
    machine: Machine,
    /// Never held across I/O.
    state: Mutex<RegistryState>,
    /// Held while an ecosystem's client is asked, so that racing callers share one answer.
    asking: [Mutex<()>; ECOSYSTEMS.len()],
    /// For [`Registries::settle`] to hand on.
    problems: Mutex<Vec<String>>,
}

#[derive(Default)]
struct RegistryState {
    /// The file as it was last read, and whether it loaded then.
    read: Option<(FileStamp, bool)>,
    /// What it held when it last loaded.
    entries: RegistryMap,
    /// Answers that are not in the file.
    unrecorded: BTreeMap<&'static str, Arc<[Endpoint]>>,
}

impl RegistryState {
    fn hosts(&self, ecosystem: &str) -> Option<Arc<[Endpoint]>> {
        let (_, loads) = self.read?;
        let hosts = self.entries.get(ecosystem).or(self.unrecorded.get(ecosystem)).cloned();
        // What a broken file lacks is not known, so no client is asked for it.
        hosts.or_else(|| (!loads).then(Arc::default))
    }
}

impl Registries {
    /// Does no I/O. Clients are found and run with the daemon's environment.
    pub fn new(file: PathBuf) -> Self {
        Self::with_environment(file, std::env::vars_os())
    }

    pub fn with_environment(
        file: PathBuf,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Self {
        Self {
            file,
            machine: Machine::new(variables),
            state: Mutex::default(),
            asking: Default::default(),
            problems: Mutex::default(),
        }
    }

    /// Asks the client if the file lacks this ecosystem, which may take seconds. Whatever
    /// was found is recorded, even if that is nothing.
    pub fn hosts(&self, ecosystem: &str) -> Arc<[Endpoint]> {
        let Some(index) = position(ecosystem) else { return Arc::default() };
        let ecosystem = ECOSYSTEMS[index];
        let _turn = self.asking[index].lock();
        self.follow_file();
        if let Some(hosts) = self.state.lock().hosts(ecosystem) {
            return hosts;
        }
        let (hosts, asked) = self.ask(ecosystem);
        if let Err(error) = asked {
            self.problems
                .lock()
                .push(format!("{error}; run `agentsh registries --refresh` once that is mended"));
        }
        if let Err(error) = self.record(ecosystem, &hosts) {
            self.problems.lock().push(error.to_string());
        }
        hosts
    }

    /// Has [`Self::hosts`] settle all of these, side by side, and returns what went wrong.
    pub fn settle(&self, ecosystems: &[&str]) -> Vec<String> {
        std::thread::scope(|scope| {
            for ecosystem in ecosystems.iter().filter(|ecosystem| !self.is_settled(ecosystem)) {
                scope.spawn(|| self.hosts(ecosystem));
            }
        });
        std::mem::take(&mut self.problems.lock())
    }

    /// Whether there is nothing to ask about this ecosystem.
    pub fn is_settled(&self, ecosystem: &str) -> bool {
        self.follow_file();
        self.state.lock().hosts(ecosystem).is_some()
    }

    /// Whether the file loads. A missing one does.
    pub fn check(&self) -> Result<(), LoadError> {
        file::load(&self.file).map(drop)
    }

    /// Asks the client again and replaces the entry. Without a client, the entry stays as it is.
    pub fn refresh(&self, ecosystem: &str) -> Result<Arc<[Endpoint]>, Error> {
        let index = position(ecosystem).ok_or_else(|| Error::Unknown(ecosystem.to_owned()))?;
        let _turn = self.asking[index].lock();
        self.check()?;
        let (hosts, asked) = self.ask(ECOSYSTEMS[index]);
        if matches!(asked?, clients::ClientStatus::Answered) {
            self.record(ECOSYSTEMS[index], &hosts)?;
        }
        Ok(self.recorded(ECOSYSTEMS[index]))
    }

    fn has_read(&self, stamp: FileStamp) -> bool {
        self.state.lock().read.as_ref().is_some_and(|(read, _)| *read == stamp)
    }

    fn follow_file(&self) {
        // Taken before the read, so that an edit in between is read on the next call.
        let stamp = FileStamp::of(&self.file);
        if !self.has_read(stamp) {
            let entries = file::load(&self.file);
            if let Err(error) = &entries {
                tracing::warn!("{error}; `registries:` keeps its hosts until this is fixed");
            }
            let mut state = self.state.lock();
            state.read = Some((stamp, entries.is_ok()));
            if let Ok(entries) = entries {
                state.entries = entries;
            }
        }
    }

    fn ask(&self, ecosystem: &'static str) -> (Arc<[Endpoint]>, Result<clients::ClientStatus, Error>) {
        let mut found = Vec::new();
        let asked = clients::ask(&self.machine, ecosystem, &mut found);
        (Endpoint::from_urls(&found).into(), asked.map_err(|cause| Error::Ask { ecosystem, cause }))
    }

    fn record(&self, ecosystem: &'static str, hosts: &Arc<[Endpoint]>) -> Result<(), Error> {
        if let Err(cause) = file::record(&self.file, ecosystem, hosts) {
            self.state.lock().unrecorded.insert(ecosystem, Arc::clone(hosts));
            return Err(Error::Record { ecosystem, file: self.file.clone(), cause });
        }
        self.state.lock().unrecorded.remove(ecosystem);
        self.follow_file();
        Ok(())
    }
}

fn position(ecosystem: &str) -> Option<usize> {
    ECOSYSTEMS.iter().position(|name| name.eq_ignore_ascii_case(ecosystem))
}

impl RegistryRecord for Registries {
    fn recorded(&self, ecosystem: &str) -> Arc<[Endpoint]> {
        self.follow_file();
        self.state.lock().hosts(ecosystem).unwrap_or_default()
    }

    fn known(&self, ecosystem: &str) -> Option<Arc<[Endpoint]>> {
        self.has_read(FileStamp::of(&self.file))
            .then(|| self.state.lock().hosts(ecosystem).unwrap_or_default())
    }
}

impl RegistryHosts for Registries {
    fn ports(&self, ecosystem: &'static str, host: &str) -> Vec<u16> {
        Endpoint::ports_at(&self.recorded(ecosystem), host)
    }
}
