//! The sessions of one daemon, and who may use which.

mod admin;
mod expiry;
mod folders;
mod generations;
mod lifecycle;
mod pinned;
mod record;
mod resume;
mod selection;
mod shim_watch;
mod store;

use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use agentsh_audit::export::Exporter;
use agentsh_audit::{EventFilter, Log, OnCorruption, StoredEvent};
use agentsh_base::path::path;
use agentsh_broker::{Api, Identity};
use agentsh_policy::{Policy, environment};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::lifecycle::StartKind;
pub use self::pinned::Resumption;
use self::shim_watch::ShimWatch;
use self::store::SessionStore;
pub(crate) use self::store::store_folders;
pub use crate::Peer;
use crate::approvals::ApprovalQueue;
use crate::config::Config;
use crate::network::Network;
use crate::places::{self};
use crate::session::{DaemonContext, Session};
use crate::{Error, events};

/// How long the sinks get to deliver the last events. The caller of `run` is waiting.
const DAEMON_EXPORT_WAIT: Duration = Duration::from_secs(3);
const RUN_EXPORT_WAIT: Duration = Duration::from_millis(500);

/// The daemon under one version of its config.
pub struct Engine {
    pub config: Config,
    pub(crate) log: Arc<Log>,
    pub(crate) network: Arc<Network>,
    pub(crate) shared: Arc<Shared>,
}

/// What lasts when the config changes.
#[derive(Default)]
pub(crate) struct Shared {
    frontend: OnceLock<Weak<dyn Frontend>>,
    sessions_started: AtomicU64,
    pub approval_queue: Arc<ApprovalQueue>,
    pub exporter: Mutex<Exporter>,
    socket: Option<PathBuf>,
    ports: Mutex<Vec<SocketAddr>>,
    /// In the order they started.
    sessions: Mutex<Vec<Running>>,
    /// A daemon's sessions, running or not.
    store: SessionStore,
    shim: ShimWatch,
    turns: Arc<tokio::sync::Mutex<()>>,
    newest: Mutex<Option<Arc<Engine>>>,
}

/// Serves the API. The engine hands it the connections that sessions make to the daemon.
pub trait Frontend: Send + Sync {
    fn serve(self: Arc<Self>, connection: UnixStream, peer: Peer);
    /// Serves the one connection that a broker has made to `listener` from `client`.
    fn serve_tcp(self: Arc<Self>, listener: TcpListener, client: SocketAddr, peer: Peer);
    fn session_ended(&self, session: &Session);
}

/// Sessions start and end one at a time, so that shells which start together end up in the same
/// one. The work holds its turn itself, since its caller may give up.
type LifecycleLock = tokio::sync::OwnedMutexGuard<()>;

/// Runs `work`, which blocks, to its end even if its caller gives up.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(Error::io("finish the work"))?
}

struct Running {
    session: Arc<Session>,
    /// The one that started it.
    engine: Arc<Engine>,
    last_used: Instant,
}

impl Config {
    pub(crate) fn open_log(&self) -> Result<Log, Error> {
        self.events.parent().map_or(Ok(()), |folder| places::make_own_dir(folder, 0o700))?;
        let how = if self.audit.is_signed() { OnCorruption::Fail } else { OnCorruption::SetAside };
        Ok(Log::open(&self.events, rustix::process::geteuid().as_raw(), how)?)
    }
}

impl Engine {
    /// `socket` is the resolved path at which it will be served, if any.
    pub fn new(mut config: Config, socket: Option<&Path>) -> Result<Arc<Self>, Error> {
        config.check_company_mode()?;
        config.feeds.is_on_demand = socket.is_none();
        let log = Arc::new(config.open_log()?);
        // Each session, command and blocked call holds a few descriptors.
        let limits = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limits.maximum, ..limits });
        let exporter = Mutex::new(Exporter::start(&config.audit, &log)?);
        let store =
            socket.map(|socket| SessionStore::open(socket, &config.events)).transpose()?.unwrap_or_default();
        let socket = socket.map(Path::to_owned);
        let shared = Arc::new(Shared { exporter, socket, store, ..Shared::default() });
        Ok(Arc::new(Self { network: Arc::new(Network::new(&config)?), config, log, shared }))
    }

    /// Without one, sessions cannot call the API.
    pub fn set_frontend(&self, frontend: Weak<dyn Frontend>) {
        let _ = self.shared.frontend.set(frontend);
    }

    fn frontend(&self) -> Option<Arc<dyn Frontend>> {
        self.shared.frontend.get()?.upgrade()
    }

    pub fn sessions_started(&self) -> u64 {
        self.shared.sessions_started.load(Ordering::Relaxed)
    }

    pub fn feeds(&self) -> Vec<agentsh_egress::feeds::FeedStatus> {
        self.network.egress.feeds().map(|feeds| feeds.status()).unwrap_or_default()
    }

    /// The sinks' figures, as Prometheus reads them.
    pub fn sink_metrics(&self) -> String {
        self.shared.exporter.lock().prometheus()
    }

    pub fn default_workspace(&self) -> &Path {
        self.config.default_workspace.as_deref().unwrap_or(Path::new(crate::session::VIRTUAL_ROOT))
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// What is amiss with the sinks, and did not stop the start.
    pub fn warnings(&self) -> Vec<String> {
        self.shared.exporter.lock().warnings.clone()
    }

    pub fn is_anothers(&self, uid: u32, session: &str) -> bool {
        self.shared.store.get(session).is_some_and(|stored| stored.owner != uid)
    }

    pub fn approval_queue(&self) -> Arc<ApprovalQueue> {
        Arc::clone(&self.shared.approval_queue)
    }

    /// Whether more commands than one can be expected.
    pub fn is_daemon(&self) -> bool {
        self.shared.socket.is_some()
    }

    /// Keeps the proxy from dialling this listener of ours.
    pub fn shield(&self, address: SocketAddr) {
        self.shared.ports.lock().push(address);
        self.network.egress.shield(address);
    }

    /// The audit key and the sinks' tokens may be in the environment of whoever starts a command.
    pub fn withhold_secrets(&self, variables: &mut Vec<Vec<u8>>) {
        let mut names = self.config.audit.secret_variables();
        names.extend(self.config.feeds.secret_variables().map(str::to_owned));
        variables.retain(|entry| names.iter().all(|name| environment::name_of(entry) != name.as_bytes()));
    }

    /// Compiles the default policy, so that a broken one stops the daemon and not its first user.
    /// Returns the warnings about its signatures.
    pub fn check_default_policy(&self, user: &Identity) -> Result<Vec<agentsh_policy::Notice>, Error> {
        let policy = self.default_policy(user, Path::new("/nonexistent"), Path::new("/nonexistent"))?;
        Ok(self.config.signature_warnings(&policy, None))
    }

    pub(crate) fn default_policy(
        &self,
        user: &Identity,
        workspace: &Path,
        home: &Path,
    ) -> Result<Policy, Error> {
        let subject = crate::policies::PolicySubject {
            owner: user.clone(),
            workspace: workspace.to_owned(),
            added_folders: Vec::new(),
            is_reviewed: false,
            project_root: workspace.to_owned(),
            home: home.to_owned(),
            temporary_dir: None,
            variables: Vec::new(),
        };
        crate::policies::compile("", &subject, &self.config, self.shared.socket.as_deref(), None)
    }

    fn surroundings(&self) -> DaemonContext<'_> {
        DaemonContext {
            config: &self.config,
            socket: self.shared.socket.as_deref(),
            log: &self.log,
            network: &self.network,
            approval_queue: &self.shared.approval_queue,
            resumption: None,
        }
    }

    async fn turn(&self) -> LifecycleLock {
        Arc::clone(&self.shared.turns).lock_owned().await
    }

    fn with_running<T>(&self, session: &Session, look: impl FnOnce(&mut Running) -> T) -> Option<T> {
        self.shared.sessions.lock().iter_mut().find(|it| std::ptr::eq(&*it.session, session)).map(look)
    }

    /// Those that are running.
    pub fn sessions(&self, wanted: impl Fn(&Session) -> bool) -> Vec<Arc<Session>> {
        let listed = self.shared.sessions.lock();
        listed.iter().map(|it| &it.session).filter(|session| wanted(session)).cloned().collect()
    }

    /// A session that is running.
    pub fn find(&self, peer: &Peer, id: &str) -> Result<Arc<Session>, Error> {
        let found = self.sessions(|session| session.id == id && peer.may_use(session)).pop();
        found.ok_or_else(|| Error::NoSession(id.to_owned()))
    }

    /// Gives commands up to `patience` to finish, suspends every session, and writes out the log.
    pub async fn shut_down(&self, patience: Duration) -> Result<(), Error> {
        let deadline = tokio::time::Instant::now() + patience;
        for session in self.sessions(|_| true) {
            let _ = tokio::time::timeout_at(deadline, session.until_idle()).await;
            self.suspend(session, "the server stopped", false).await;
        }
        let flushed = self.flush().await;
        let exporter = std::mem::take(&mut *self.shared.exporter.lock());
        exporter.stop(if self.is_daemon() { DAEMON_EXPORT_WAIT } else { RUN_EXPORT_WAIT });
        flushed
    }

    pub fn kill(&self, peer: &Peer, session_id: &str, command_id: &str) -> Result<(), Error> {
        peer.user()?;
        let session = self.find(peer, session_id)?;
        let killed = session.state.lock().commands.get(command_id).map(|command| command.kill.notify_one());
        killed.ok_or_else(|| Error::NotFound(format!("command not running: {command_id}")))
    }

    /// As much of what `query` selects as `peer` may see.
    pub async fn events(&self, peer: &Peer, mut query: EventFilter) -> Result<Vec<StoredEvent>, Error> {
        let owner = match peer {
            Peer::Session(own, _) => {
                if query.session_id.as_ref().is_some_and(|id| id != own)
                    || query.decision.as_ref().is_some_and(|it| it != "deny")
                {
                    peer.reader()?;
                }
                (query.session_id, query.decision) = (Some(own.clone()), Some("deny".to_owned()));
                Some(self.find(peer, own)?.owner.uid)
            }
            _ => Some(peer.reader()?.uid).filter(|_| !peer.sees_all()),
        };
        // What is already stored can be read even when nothing more can be written.
        let _ = self.flush().await;
        let file = self.log.path().to_owned();
        blocking(move || events::read_events(&file, EventFilter { owner, ..query })).await
    }

    pub async fn flush(&self) -> Result<(), Error> {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.log.flush(move |outcome| drop(sender.send(outcome)));
        events::flushed(receiver.await.ok())
    }
}

struct SessionApi {
    engine: Weak<Engine>,
    id: String,
    instance: uuid::Uuid,
    runtime: tokio::runtime::Handle,
}

impl Api for SessionApi {
    fn listens_at(&self, resolved: &[u8]) -> bool {
        self.engine.upgrade().is_some_and(|engine| engine.shared.socket.as_deref() == Some(path(resolved)))
    }

    fn serve(&self, connection: UnixStream) {
        self.with_frontend(|frontend, peer| frontend.serve(connection, peer));
    }

    fn serve_tcp(&self, listener: TcpListener, client: SocketAddr) {
        self.with_frontend(|frontend, peer| frontend.serve_tcp(listener, client, peer));
    }
}

impl SessionApi {
    fn with_frontend(&self, serve: impl FnOnce(Arc<dyn Frontend>, Peer)) {
        if let Some(frontend) = self.engine.upgrade().and_then(|engine| engine.frontend()) {
            let _context = self.runtime.enter();
            serve(frontend, Peer::Session(self.id.clone(), self.instance));
        }
    }
}
