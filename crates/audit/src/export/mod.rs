//! The way out for events: a JSON-lines file with an HMAC chain, a webhook, and OTLP.
//!
//! Each sink follows the store on its own thread, by a cursor kept on disk. Nothing that records an
//! event waits for a sink, and a sink that was down catches up. Processes that share a store take
//! turns, one batch at a time.
//!
//! # Wiring
//!
//! 1. Give the config document the fields `audit: `[`AuditConfig`] and `watchtower: `[`Watchtower`].
//! 2. Call [`AuditConfig::settle`], and keep the [`AuditSettings`]. With no config, use [`AuditSettings::new`].
//! 3. Keep sessions from reading or changing [`AuditSettings::protected`], and keep
//!    [`AuditSettings::secret_variables`] out of their environment: under `run`, ours is the command's.
//! 4. Open the [`Log`] at [`AuditSettings::store`], and call [`Exporter::start`] before recording anything.
//!    Its error must stop the start.
//! 5. Serve [`Exporter::prometheus`] in `/metrics`.
//! 6. At shutdown, flush the log and then call [`Exporter::stop`], which blocks. Half a second suits
//!    `run`, whose caller is waiting; a daemon can give a few seconds.

mod chain;
mod config;
mod file;
mod follow;
mod head;
mod http;
mod otlp;
mod provenance;
mod relay;
mod settings;
mod verify;
mod webhook;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use config::{AuditConfig, InertKey, Watchtower};
pub use file::reset;
pub use follow::SinkMetrics;
use parking_lot::Mutex;
pub use relay::REPORTED_BY;
pub use settings::{AuditSettings, Company, FileSettings};
pub use verify::{ChainStatus, Tolerance, Verified, status, verify};

use self::follow::{Control, Follower, Sink};
use self::provenance::Trailer;
use crate::{EventStore, Log, Retention};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] crate::Error),
    #[error("cannot {step} {path:?}: {cause}")]
    Io { step: &'static str, path: PathBuf, cause: std::io::Error },
    #[error("{0}")]
    Setup(String),
    #[error("{path:?} has format {found}, which is newer than this build's; upgrade agentsh")]
    Newer { path: PathBuf, found: u32 },
    #[error(
        "cannot continue the audit file {path:?}: {cause}; `agentsh audit chain reset` sets it aside and starts anew"
    )]
    Stuck { path: PathBuf, cause: String },
    /// The log does not verify.
    #[error("{}:{line}: {cause}", file.display())]
    Broken { file: PathBuf, line: u64, cause: String },
    /// A receiver did not take a batch.
    #[error("{0}")]
    Undelivered(String),
}

impl Error {
    fn io(step: &'static str, path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { step, path: path.to_owned(), cause }
    }
}

/// The running sinks. With none configured it has no thread, file or connection.
#[derive(Default)]
pub struct Exporter {
    control: Arc<Control>,
    sinks: Vec<Arc<Mutex<follow::SinkProgress>>>,
    /// For the lag, which a sink that is stuck in a request cannot report.
    store: Option<Mutex<EventStore>>,
    /// What is amiss, and did not stop the start.
    pub warnings: Vec<String>,
}

type OpenedSink = Result<(Box<dyn Sink>, Trailer), Error>;

/// Each sink of `settings` for the store at `store`, or why it cannot start.
fn open(settings: &AuditSettings, store: &Path, warnings: &mut Vec<String>) -> Vec<OpenedSink> {
    fn boxed(sink: impl Sink + 'static) -> Box<dyn Sink> {
        Box::new(sink)
    }
    let file = settings.file.iter().map(|file| file::FileSink::open(file, store).map(boxed));
    let webhook =
        settings.watchtower.iter().map(|it| http::HttpSink::open(webhook::Webhook, it, store).map(boxed));
    let otlp =
        settings.otlp.as_ref().and_then(|it| otlp::Otlp::new(it, &settings.provenance, warnings).transpose());
    let otlp = otlp
        .map(|made| made.and_then(|(protocol, it)| http::HttpSink::open(protocol, &it, store)).map(boxed));
    file.chain(webhook).chain(otlp).map(|sink| Ok((sink?, settings.provenance.stamp()))).collect()
}

/// The company's daemon takes the events if it is running: it has the keys and tokens, and its
/// environment is not the user's. Otherwise they go to the sinks that this process can open, and wait
/// for the daemon to get them to the others.
fn open_companys(company: &Company, store: &Path, warnings: &mut Vec<String>) -> Vec<OpenedSink> {
    let relay = || -> OpenedSink {
        let sink = http::HttpSink::open(relay::Relay, &relay::endpoint(&company.socket), store)?;
        Ok((Box::new(sink), company.settings.provenance.stamp()))
    };
    let (is_running, is_shared) = (is_served(&company.socket), company.store == store);
    if is_running && !is_shared {
        return vec![relay()];
    }
    let (mut sinks, closed): (Vec<_>, Vec<_>) =
        open(&company.settings, store, warnings).into_iter().partition(Result::is_ok);
    if let Some(Err(cause)) = closed.first() {
        sinks.extend((!is_shared).then(relay));
        warnings.extend(
            (!is_running)
                .then(|| format!("a sink of the company's gets no events until its daemon runs: {cause}")),
        );
    }
    sinks
}

/// It does not wait, as a connect would for a daemon that is stopped.
fn is_served(socket: &Path) -> bool {
    use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let client = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    client.and_then(|client| connect(client, &SocketAddrUnix::new(socket)?)).is_ok()
}

impl Exporter {
    /// Sets the store's retention, reads keys and tokens, and starts the sinks. It connects to nothing.
    pub fn start(settings: &AuditSettings, log: &Log) -> Result<Self, Error> {
        let path = log.path();
        if settings.retention != Retention::default() {
            EventStore::open(path)?.retain(settings.retention)?;
        }
        let mut exporter = Self::default();
        let mut sinks = open(settings, path, &mut exporter.warnings);
        if let Some(company) = settings.company.as_ref().filter(|company| company.settings.has_sinks()) {
            sinks.extend(open_companys(company, path, &mut exporter.warnings));
        }
        let sinks = sinks.into_iter().collect::<Result<Vec<_>, _>>()?;
        if !sinks.is_empty() {
            exporter.store = Some(Mutex::new(EventStore::open(path)?));
        }
        for (sink, stamp) in sinks {
            let follower = Follower::new(sink, EventStore::open(path)?, log.keeper, stamp);
            exporter.sinks.push(follower.spawn(&exporter.control).map_err(Error::io("export from", path))?);
        }
        Ok(exporter)
    }

    /// Gives the sinks up to `patience` to deliver what is in the store. One that fails is not waited
    /// for. Whatever is left goes out after the next start.
    pub fn stop(&self, patience: Duration) {
        self.control.stop(patience);
    }

    pub fn metrics(&self) -> Vec<SinkMetrics> {
        let newest = self.store.as_ref().and_then(|store| store.lock().newest().ok());
        self.sinks.iter().map(|sink| sink.lock().metrics(newest)).collect()
    }

    /// [`Self::metrics`] in Prometheus's text format. Empty if there is no sink.
    pub fn prometheus(&self) -> String {
        type Series = (&'static str, &'static str, &'static str, fn(&SinkMetrics) -> u64);
        const SERIES: [Series; 4] = [
            ("sent_total", "counter", "Events that this process delivered.", |sink| sink.sent),
            ("failed_total", "counter", "Attempts to deliver that failed.", |sink| sink.failed),
            ("dropped_total", "counter", "Events that the sink will never get.", |sink| sink.dropped),
            ("lag_events", "gauge", "Events that wait for the sink.", |sink| sink.lag),
        ];
        let (sinks, mut text) = (self.metrics(), String::new());
        for (name, kind, help, value) in SERIES.into_iter().filter(|_| !sinks.is_empty()) {
            let name = format!("agentsh_audit_sink_{name}");
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
            for sink in &sinks {
                let _ = writeln!(text, "{name}{{sink=\"{}\"}} {}", sink.name, value(sink));
            }
        }
        text
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.stop(Duration::ZERO);
    }
}

/// Of the state files and the signed records.
const FORMAT_VERSION: u32 = 1;

/// Reads a state file. The inner error is for one that is damaged.
fn load<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Option<serde_json::Result<T>>, Error> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format_version: u32,
    }
    let Some(bytes) = crate::files::if_present(std::fs::read(path)).map_err(Error::io("read", path))? else {
        return Ok(None);
    };
    match serde_json::from_slice(&bytes) {
        Ok(Versioned { format_version: found }) if found > FORMAT_VERSION => {
            Err(Error::Newer { path: path.to_owned(), found })
        }
        _ => Ok(Some(serde_json::from_slice(&bytes))),
    }
}

fn save(path: &Path, state: &impl serde::Serialize) -> Result<(), Error> {
    let bytes = serde_json::to_vec(state).map_err(std::io::Error::from);
    bytes.and_then(|bytes| crate::files::replace(path, &bytes)).map_err(Error::io("write", path))
}
