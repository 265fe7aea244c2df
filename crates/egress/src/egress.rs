//! What all sessions share: the runtime, the machine's resolver, feeds, registries and our own ports.

use std::collections::HashMap;
use std::net::{SocketAddr, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, mpsc};
use std::{io, thread};

use agentsh_policy::network::{RegistryRecord, destination};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::dns::resolver::Resolver;
use crate::feeds::{Feeds, FeedsConfig};
use crate::gateway::{Gateway, PolicySource, Transport};
use crate::proxy::scan::Scanner;
use crate::proxy::upstream::Upstream;
use crate::tls::Roots;

const MAX_WORKERS: usize = 4;

pub struct EgressConfig {
    pub feeds: FeedsConfig,
    pub registries: Arc<dyn RegistryRecord>,
    pub upstream: Upstream,
    /// A `nameserver` line may carry a port, as in `127.0.0.1:5353`.
    pub resolv_conf: PathBuf,
    pub hosts_file: PathBuf,
}

impl EgressConfig {
    pub fn of_this_machine(
        feeds: FeedsConfig,
        registries: Arc<dyn RegistryRecord>,
        upstream: Upstream,
    ) -> Self {
        Self {
            feeds,
            registries,
            upstream,
            resolv_conf: "/etc/resolv.conf".into(),
            hosts_file: "/etc/hosts".into(),
        }
    }
}

type RuntimeJob = Box<dyn FnOnce() + Send>;

pub struct Egress {
    jobs: UnboundedSender<RuntimeJob>,
    pub(crate) registries: Arc<dyn RegistryRecord>,
    pub(crate) feeds: Option<Arc<Feeds>>,
    pub(crate) upstream: Upstream,
    pub(crate) resolver: Resolver,
    /// Every gateway's listeners, with the number of the session that each belongs to.
    pub(crate) listeners: Mutex<HashMap<(SocketAddr, Transport), u64>>,
    shielded: Mutex<Vec<SocketAddr>>,
    roots: OnceLock<Roots>,
}

impl Egress {
    /// Call this from a thread with the daemon's own credentials and signal mask: all of this
    /// crate's threads inherit them.
    pub fn new(config: EgressConfig) -> Arc<Self> {
        Self::for_dry_run(config, None)
    }

    /// One that consults the threat feeds of `running`, and shares nothing else with it.
    pub fn for_dry_run(config: EgressConfig, running: Option<&Self>) -> Arc<Self> {
        let (jobs, inbox) = unbounded_channel::<RuntimeJob>();
        // Without the thread no listener can start, so everything that needs one is refused.
        let _ = thread::Builder::new().name("egress".to_owned()).spawn(move || run_jobs(inbox));
        Arc::new(Self {
            feeds: if config.feeds.is_empty() {
                running.and_then(|it| it.feeds.clone())
            } else {
                start_feeds(&jobs, config.feeds)
            },
            jobs,
            registries: config.registries,
            upstream: config.upstream,
            resolver: Resolver::new(config.resolv_conf, config.hosts_file),
            listeners: Mutex::default(),
            shielded: Mutex::default(),
            roots: OnceLock::new(),
        })
    }

    /// `None` if none are configured.
    pub fn feeds(&self) -> Option<&Arc<Feeds>> {
        self.feeds.as_ref()
    }

    /// What servers are verified against. The first call reads them from disk.
    pub fn roots(&self) -> &Roots {
        self.roots.get_or_init(Roots::of_this_machine)
    }

    /// `rules` is called for every decision, so that a session's policy can change while it runs.
    pub fn gateway(self: &Arc<Self>, rules: PolicySource, scanner: Option<Scanner>) -> Gateway {
        Gateway::new(Arc::clone(self), rules, scanner)
    }

    /// Keeps the proxy from dialling another TCP listener of the daemon, such as its API, to which
    /// the connection would seem to come from the daemon itself.
    pub fn shield(&self, listener: SocketAddr) {
        self.shielded.lock().push(listener);
    }

    pub(crate) fn owner(&self, peer: SocketAddr, transport: Transport) -> Option<u64> {
        self.listeners.lock().get(&(SocketAddr::new(destination(peer.ip()), peer.port()), transport)).copied()
    }

    pub(crate) fn is_own_listener(&self, peer: SocketAddr) -> bool {
        let address = destination(peer.ip());
        // Only this machine's own addresses can be bound.
        let is_local = || {
            !UdpSocket::bind((address, 0)).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
        };
        let reaches = |own: &SocketAddr| {
            own.port() == peer.port()
                && (own.ip().to_canonical() == address || (own.ip().is_unspecified() && is_local()))
        };
        self.owner(peer, Transport::Tcp).is_some()
            || self.shielded.lock().iter().any(reaches)
            || (has_port_marker(peer.port()) && is_local())
    }

    /// Runs `job` within the runtime, which the first job starts.
    pub(crate) fn submit(&self, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
        self.jobs.send(Box::new(job)).map_err(|_| io::Error::other("the egress runtime could not start"))
    }
}

/// Whether some daemon serves its API on this port. The name is that of `agentsh_broker::Beacon`.
fn has_port_marker(port: u16) -> bool {
    static PROBE: OnceLock<UnixDatagram> = OnceLock::new();
    let socket =
        PROBE.get().map_or_else(|| UnixDatagram::unbound().map(|made| PROBE.get_or_init(|| made)), Ok);
    let probe = net::SocketAddr::from_abstract_name(format!("agentsh-api:{port}"))
        .and_then(|name| socket?.connect_addr(&name));
    !probe.is_err_and(|cause| cause.kind() == io::ErrorKind::ConnectionRefused)
}

fn start_feeds(jobs: &UnboundedSender<RuntimeJob>, config: FeedsConfig) -> Option<Arc<Feeds>> {
    let (reply, started) = mpsc::channel();
    jobs.send(Box::new(move || drop(reply.send(Feeds::start(config, &Handle::current()))))).ok()?;
    started.recv().ok()
}

/// Broker threads run with a caller's credentials and with signals blocked. A thread inherits both,
/// so the runtime's are started from this one, which waits until there is work.
fn run_jobs(mut inbox: UnboundedReceiver<RuntimeJob>) {
    let Some(first) = inbox.blocking_recv() else { return };
    // The clients need cores too, and a worker that wakes another costs more than a short request.
    let workers = (thread::available_parallelism().map_or(1, usize::from) / 2).clamp(1, MAX_WORKERS);
    let mut builder = if workers == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let Ok(runtime) = builder.worker_threads(workers).thread_name("egress").enable_all().build() else {
        return;
    };
    runtime.block_on(async {
        first();
        while let Some(job) = inbox.recv().await {
            job();
        }
    });
    runtime.shutdown_background();
}
