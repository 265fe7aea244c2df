//! A session that exists for one trial.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use agentsh_broker::{
    Api, Blocklist, BrokerSpec, Callers, CommandSpec, Egress, Identity, Interception, Observer, Outgoing,
    Record, Routing,
};
use agentsh_policy::{Context, Platform, Policy, Protected, Source, ValueError};
use agentsh_quarantine::{Batches, Label, Settings, Trash};
use agentsh_supervisor::launch::{Exit, KeeperEvent, Spawn};
use agentsh_supervisor::{Helpers, Sandbox, SandboxSpec};
use parking_lot::Mutex;

use super::TRIAL_ARGUMENT;

pub type TrialError = Box<dyn std::error::Error + Send + Sync>;

const POLICY: &str = "
version: 1
name: trial
file_rules: [{name: file, paths: [/dev/zero, /etc/passwd], decision: deny}]
command_rules: [{name: command, args_patterns: refused, decision: deny}]
network_rules: [{name: network, decision: deny}]
";

/// Stands in for all that a real session has around it, and notes the rules that refuse.
#[derive(Default)]
pub struct TrialHost(pub Mutex<Vec<String>>);

impl Observer for TrialHost {
    fn record(&self, record: Record<'_>) {
        self.0.lock().extend(record.rule.refuses().then(|| record.rule.name.clone()));
    }
}

impl Api for TrialHost {
    fn listens_at(&self, _: &[u8]) -> bool {
        false
    }

    fn serve(&self, _: std::os::unix::net::UnixStream) {}
}

impl Egress for TrialHost {
    fn route(&self, _: SocketAddr, _: bool) -> Routing {
        Routing::Direct
    }

    fn divert(&self, _: Outgoing) -> std::io::Result<SocketAddr> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

impl Platform for TrialHost {
    fn find(&self, name: &str, _: &Source) -> Result<Source, ValueError> {
        Err(ValueError::unknown("policy", name, &[]))
    }

    fn resolve(&self, path: &[u8]) -> Vec<u8> {
        path.to_vec()
    }

    fn exists(&self, path: &[u8]) -> bool {
        agentsh_base::path::path(path).exists()
    }

    fn variable(&self, _: &str) -> Option<Vec<u8>> {
        None
    }
}

pub fn policy() -> Result<Arc<Policy>, ValueError> {
    let source = Source { label: "trial".to_owned(), text: POLICY.as_bytes().into(), built_in: true };
    let root = || b"/".to_vec();
    let context = Context {
        workspace: root(),
        homes: vec![root()],
        protected: Protected::default(),
        system: Vec::new(),
        host: &TrialHost::default(),
    };
    Policy::compile(source, &context).map(Arc::new).map_err(Into::into)
}

/// The trial's policy keeps nothing.
pub fn no_trash() -> Settings {
    Settings::in_state(Path::new("/nonexistent"))
}

/// It has the production filter and brokers.
pub struct TrialSession {
    pub sandbox: Sandbox,
    pub host: Arc<TrialHost>,
    pub callers: Arc<Callers>,
}

impl TrialSession {
    pub async fn start(
        interception: Interception,
        blocklist: Blocklist,
        cgroups: Vec<OwnedFd>,
    ) -> Result<Self, TrialError> {
        let host = Arc::new(TrialHost::default());
        let callers = Callers::new(host.clone(), Label::default());
        let spec = SandboxSpec {
            interception,
            scoped: false,
            ruleset: None,
            cgroups,
            broker: BrokerSpec {
                vetter: None,
                policy: Arc::new(policy()?.into()),
                egress: host.clone(),
                owner: Identity::current()?,
                has_setuid: false,
                blocklist,
                callers: Arc::clone(&callers),
                mount: None,
                batches: Arc::new(Batches::new(Trash::new(no_trash()))),
                shows_trash: None,
                api: host.clone(),
            },
        };
        let sandbox = tokio::task::spawn_blocking(|| Sandbox::start(Helpers::start(None)?.0, spec)).await??;
        Ok(Self { sandbox, host, callers })
    }

    /// Runs [`super::attempt`] on `act`.
    pub async fn run(&self, act: &str) -> Result<Exit, TrialError> {
        let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
        let spawn = Spawn {
            program: b"/proc/self/exe".to_vec(),
            argv: vec![b"agentsh".to_vec(), TRIAL_ARGUMENT.into(), act.into()],
            directory: b"/".to_vec(),
            descriptors: vec![0, 1, 2],
            ..Spawn::default()
        };
        let observer = self.host.clone();
        let command = CommandSpec::new(observer, Arc::default());
        let mut running = self.sandbox.spawn(spawn, &[null.as_fd(); 3], command).await?;
        loop {
            match running.next().await? {
                KeeperEvent::Exited(exit) => return Ok(exit),
                KeeperEvent::NotStarted { errno, .. } => {
                    return Err(format!(
                        "the trial did not start: {}",
                        std::io::Error::from_raw_os_error(errno)
                    )
                    .into());
                }
                _ => {}
            }
        }
    }
}
