#![allow(clippy::unwrap_used)]

mod config;
mod file;
mod network;
mod retention;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use agentsh_audit::export::{AuditConfig, AuditSettings, Error, Exporter, InertKey, Watchtower};
use agentsh_audit::{Event, EventFilter, EventStore, Log};
use agentsh_policy::yaml;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

fn settle(text: &str, folder: &Path) -> Result<(AuditSettings, Vec<InertKey>), String> {
    #[derive(Default, serde::Deserialize)]
    #[serde(default)]
    struct Document {
        audit: AuditConfig,
        watchtower: Watchtower,
    }
    let document: Document = yaml::parse("config", text.as_bytes()).map_err(|error| error.to_string())?;
    let settled = document.audit.settle(document.watchtower, folder, &folder.join("events.db"));
    settled.map_err(|(line, cause)| format!("config:{line}: {cause}"))
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A store, a key and a config in a folder of their own.
struct Host {
    folder: tempfile::TempDir,
    settings: AuditSettings,
    log: Log,
}

impl Host {
    fn new(config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let settings = settle(config, folder.path()).unwrap().0;
        let host = Self {
            log: Log::open(&settings.store, 0, agentsh_audit::OnCorruption::Fail).unwrap(),
            folder,
            settings,
        };
        host.new_key();
        host
    }

    fn new_key(&self) {
        self.write("key", format!("{}\n", uuid::Uuid::new_v4()));
    }

    fn configure(&mut self, config: &str) {
        self.settings = settle(config, self.folder.path()).unwrap().0;
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), text).unwrap();
    }

    fn start(&self) -> Result<Exporter, Error> {
        Exporter::start(&self.settings, &self.log)
    }

    /// One life of a process.
    fn export(&self) -> Exporter {
        let exporter = self.start().unwrap();
        exporter.stop(PATIENCE);
        exporter
    }

    fn record_all(&self, events: impl IntoIterator<Item = Event>) {
        events.into_iter().for_each(|event| self.log.record(0, event));
        let (sender, receiver) = std::sync::mpsc::channel();
        self.log.flush(move |outcome| sender.send(outcome).unwrap());
        receiver.recv().unwrap().unwrap();
    }

    fn record(&self, count: usize) {
        self.record_all((0..count).map(|_| Event::new("test", "s").with("padding", "x".repeat(300))));
    }

    fn stored(&self) -> Vec<Event> {
        let query = EventFilter { limit: u32::MAX, ascending: true, ..EventFilter::default() };
        let found = EventStore::open(&self.settings.store).unwrap().query(&query).unwrap();
        found.iter().map(|stored| serde_json::from_str(&stored.json).unwrap()).collect()
    }

    fn stored_of(&self, kind: &str) -> Vec<Event> {
        self.stored().into_iter().filter(|event| event.kind == kind.into()).collect()
    }
}
