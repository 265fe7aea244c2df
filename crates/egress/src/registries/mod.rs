//! The hosts that `registries:` in a network rule stands for.
//!
//! They come from `registries.yml`, or else from this machine's own package clients. The operator's
//! file and the daemon user's client settings are trusted; no workspace has a say.
#![forbid(unsafe_code)]

mod cargo;
mod clients;
mod endpoint;
mod file;
mod machine;
mod maven;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentsh_policy::{LoadError, yaml};
use parking_lot::Mutex;

pub use endpoint::Endpoint;
use file::{Entries, Stamp};
use machine::Machine;

pub const ECOSYSTEMS: [&str; 7] = ["npm", "pypi", "cargo", "go", "maven", "rubygems", "apt"];

/// How long a missing client or a partial answer is believed.
const ASK_AGAIN: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", yaml::unknown("registry", .0, &ECOSYSTEMS))]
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
    state: Mutex<State>,
    /// Held while an ecosystem's client is asked, so that racing callers share one answer.
    asking: [Mutex<()>; ECOSYSTEMS.len()],
}

#[derive(Default)]
struct State {
    /// The file as it was last read.
    read: Option<(Stamp, Result<Entries, LoadError>)>,
    /// Answers that are not in the file.
    unrecorded: BTreeMap<&'static str, Remembered>,
}

struct Remembered {
    hosts: Arc<[Endpoint]>,
    until: Option<Instant>,
}

impl State {
    fn hosts(&self, ecosystem: &str) -> Option<Arc<[Endpoint]>> {
        let Ok(entries) = &self.read.as_ref()?.1 else { return Some(Arc::default()) };
        let current = |answer: &&Remembered| answer.until.is_none_or(|until| Instant::now() < until);
        let remembered = || self.unrecorded.get(ecosystem).filter(current).map(|answer| &answer.hosts);
        entries.get(ecosystem).or_else(remembered).cloned()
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
        Self { file, machine: Machine::new(variables), state: Mutex::default(), asking: Default::default() }
    }

    /// May wait for a client. A failure is reported on stderr, and grants no more than is known.
    pub fn hosts(&self, ecosystem: &str) -> Arc<[Endpoint]> {
        let Some(index) = position(ecosystem) else { return Arc::default() };
        let ecosystem = ECOSYSTEMS[index];
        let _turn = self.asking[index].lock();
        self.follow_file();
        if let Some(hosts) = self.state.lock().hosts(ecosystem) {
            return hosts;
        }
        if let Err(error) = self.learn(ecosystem) {
            report(&error);
        }
        self.state.lock().hosts(ecosystem).unwrap_or_default()
    }

    /// What [`Self::hosts`] would return, if that takes no more than a `stat` of the file.
    pub fn known(&self, ecosystem: &str) -> Option<Arc<[Endpoint]>> {
        let Some(index) = position(ecosystem) else { return Some(Arc::default()) };
        if self.has_read(Stamp::of(&self.file)) { self.state.lock().hosts(ECOSYSTEMS[index]) } else { None }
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
        self.learn(ECOSYSTEMS[index])?;
        self.follow_file();
        Ok(self.state.lock().hosts(ECOSYSTEMS[index]).unwrap_or_default())
    }

    fn has_read(&self, stamp: Stamp) -> bool {
        self.state.lock().read.as_ref().is_some_and(|(read, _)| *read == stamp)
    }

    fn follow_file(&self) {
        // Taken before the read, so that an edit in between is read on the next call.
        let stamp = Stamp::of(&self.file);
        if !self.has_read(stamp) {
            let entries = file::load(&self.file);
            if let Err(error) = &entries {
                report(&format_args!("{error}; `registries:` matches no host until this is fixed"));
            }
            self.state.lock().read = Some((stamp, entries));
        }
    }

    fn learn(&self, ecosystem: &'static str) -> Result<(), Error> {
        let mut found = Vec::new();
        let asked = clients::ask(&self.machine, ecosystem, &mut found);
        let hosts: Arc<[Endpoint]> = endpoint::from_urls(&found).into();
        let remember = |until| {
            self.state.lock().unrecorded.insert(ecosystem, Remembered { hosts: hosts.clone(), until });
        };
        if !matches!(asked, Ok(clients::Client::Answered)) {
            remember(Some(Instant::now() + ASK_AGAIN));
            return asked.map(drop).map_err(|cause| Error::Ask { ecosystem, cause });
        }
        if let Err(cause) = file::record(&self.file, ecosystem, &hosts) {
            remember(None);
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

fn report(problem: &dyn std::fmt::Display) {
    // `eprintln!` would panic once nobody reads the daemon's stderr.
    let _ = writeln!(io::stderr(), "agentsh: {problem}");
}
