//! What spares a session from working out the same install again.

use std::collections::{HashSet, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentsh_base::stamp::FileStamp;
use agentsh_broker::Candidate;
use agentsh_packages::Install;
use agentsh_packages::resolve::Resolution;
use agentsh_policy::Rule;
use parking_lot::Mutex;

const MAX_ENTRIES: usize = 32;
const MAX_WARNINGS: usize = 1000;
const LIFETIME: Duration = Duration::from_secs(600);
/// The variables that can change what a client installs start with one of these.
const SETTINGS: [&str; 6] =
    ["PIP_", "UV_", "CARGO_REGISTR", "VIRTUAL_ENV=", "npm_config_registry=", "NPM_CONFIG_"];

struct PastCheck {
    install: Install,
    directory: Vec<u8>,
    settings: Vec<Vec<u8>>,
    process: Option<(i32, u64)>,
    resolution: Arc<Resolution>,
    refusal: Option<Rule>,
    made: Instant,
}

#[derive(Default)]
pub struct CheckCache {
    /// Newest first.
    entries: VecDeque<Arc<PastCheck>>,
    warnings: HashSet<String>,
}

pub enum Recalled {
    /// The same command is starting again on its way through a launcher, such as `env` or rustup.
    Verdict(Option<Rule>),
    /// What it installs, if that is known. It has yet to be judged.
    Packages(Option<Arc<Resolution>>),
}

fn settings(candidate: &Candidate) -> Vec<Vec<u8>> {
    let counts = |entry: &&Vec<u8>| SETTINGS.iter().any(|start| entry.starts_with(start.as_bytes()));
    let mut settings: Vec<_> = candidate.environment.iter().filter(counts).cloned().collect();
    settings.sort();
    settings
}

impl CheckCache {
    /// Looks at files as the candidate sees them, which may take long, so the lock is not held meanwhile.
    pub fn recall(memory: &Mutex<Self>, candidate: &Candidate, install: &Install) -> Recalled {
        let (settings, routine) = (settings(candidate), install.routine());
        let is_alike = |it: &&Arc<PastCheck>| {
            it.directory == candidate.directory
                && it.settings == settings
                && it.install.client() == install.client()
                && it.made.elapsed() < LIFETIME
        };
        let entries: Vec<_> = memory.lock().entries.iter().filter(is_alike).cloned().collect();
        let root = format!("/proc/{}/root", candidate.pid);
        let is_current = |entry: &&Arc<PastCheck>| {
            let seen = |file: &Path| Path::new(&root).join(file.strip_prefix("/").unwrap_or(file));
            entry.resolution.stamps.iter().all(|(file, stamp)| FileStamp::of(&seen(file)) == *stamp)
        };
        let is_same = |it: &&Arc<PastCheck>| {
            it.install == *install && it.process.is_some_and(|it| candidate.ancestry.contains(&it))
        };
        if let Some(entry) = entries.iter().find(is_same).filter(is_current) {
            return Recalled::Verdict(entry.refusal.clone());
        }
        let is_reusable = |it: &&Arc<PastCheck>| {
            routine.is_some()
                && it.refusal.is_none()
                && it.resolution.failure.is_none()
                && !it.resolution.is_unrepeatable
                && it.install.routine() == routine
        };
        Recalled::Packages(
            entries.iter().find(is_reusable).filter(is_current).map(|it| Arc::clone(&it.resolution)),
        )
    }

    pub fn note(
        &mut self,
        candidate: &Candidate,
        install: &Install,
        resolution: Arc<Resolution>,
        refusal: Option<Rule>,
    ) {
        // To be used again does not make it any fresher.
        let earlier = self.entries.iter().find(|entry| Arc::ptr_eq(&entry.resolution, &resolution));
        let made = earlier.map_or_else(Instant::now, |entry| entry.made);
        self.entries.truncate(MAX_ENTRIES - 1);
        self.entries.push_front(Arc::new(PastCheck {
            install: install.clone(),
            directory: candidate.directory.clone(),
            settings: settings(candidate),
            process: candidate.ancestry.first().copied(),
            resolution,
            refusal,
            made,
        }));
    }

    /// Whether the session has yet to hear this.
    pub fn is_news(&mut self, warning: &str) -> bool {
        if self.warnings.len() == MAX_WARNINGS {
            self.warnings.clear();
        }
        self.warnings.insert(warning.to_owned())
    }
}
