//! One session: a policy, an owner, and the sandbox that its commands share.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use agentsh_audit::{Event, EventKind, Log};
use agentsh_base::path::{bytes, path};
use agentsh_broker::{Api, Callers, DEFAULT_PATH, Identity, LivePolicy};
use agentsh_policy::environment::{self, Variables};
use agentsh_policy::{Notice, Policy};
use agentsh_quarantine::Label;
use agentsh_supervisor::Sandbox;
use parking_lot::Mutex;
use tokio::sync::Notify;
use uuid::Uuid;

use crate::approvals::{ApprovalQueue, Approvals};
use crate::command::CommandRequest;
use crate::config::Config;
use crate::engine::Resumption;
use crate::events::Recorder;
use crate::limits::{Census, Limiter};
use crate::mode::{Mode, Negotiated, SandboxInputs, require_whole};
use crate::network::{Network, SessionEgress};
use crate::packages::Packages;
use crate::{Error, Reloaded, SessionInfo, SessionRequest, project};

use crate::policies::{self, PolicySubject};
use crate::workspace::{SessionFiles, WorkspaceSpec};

/// What the API calls the workspace, wherever it is.
pub const VIRTUAL_ROOT: &str = "/workspace";

const MAX_ADDED_FOLDERS: usize = 32;

pub struct Session {
    pub id: String,
    /// Tells it from an earlier session with the same id.
    pub instance: Uuid,
    pub owner: Identity,
    /// As it was at the start.
    pub policy: Arc<Policy>,
    pub live: LivePolicy,
    pub egress: Arc<SessionEgress>,
    pub sandbox: Sandbox,
    pub recorder: Recorder,
    pub workspace: PathBuf,
    pub(crate) files: SessionFiles,
    pub limits: Limiter,
    pub packages: Packages,
    pub(crate) approvals: Arc<Approvals>,
    /// For commands whose caller sends no environment.
    pub base_environment: Variables,
    pub state: Mutex<SessionState>,
    pub created: SystemTime,
    command_gone: Notify,
    pub chosen_policy: String,
    pub subject: PolicySubject,
    real_paths: bool,
    pub mode: Mode,
    layers: Vec<&'static str>,
    pub notices: Vec<Notice>,
    /// Set once a command has shown the notices that an SDK would otherwise hide from its user.
    has_named_idle_rules: std::sync::atomic::AtomicBool,
}

#[derive(Default)]
pub struct SessionState {
    pub directory: PathBuf,
    /// What `export` has set, or with `None`, what `unset` has removed.
    pub exported: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    pub commands: BTreeMap<String, CommandHandle>,
}

impl SessionState {
    pub fn apply_exports(&self, variables: &mut Variables) {
        for (name, value) in &self.exported {
            variables.retain(|entry| environment::name_of(entry) != name);
            variables.extend(value.iter().map(|value| [name, &b"="[..], value].concat()));
        }
    }
}

/// A command that still has a process.
pub struct CommandHandle {
    pub kill: Arc<Notify>,
    /// Only what it left in the background is running.
    pub has_exited: bool,
}

/// What a session takes from the daemon.
pub struct DaemonContext<'a> {
    pub config: &'a Config,
    pub socket: Option<&'a Path>,
    pub log: &'a Arc<Log>,
    pub network: &'a Network,
    pub approval_queue: &'a Arc<ApprovalQueue>,
    /// Set while a stored session is being started again.
    pub resumption: Option<&'a Resumption>,
}

impl DaemonContext<'_> {
    pub fn has_approver(&self) -> bool {
        self.approval_queue.is_attended()
            || (self.socket.is_some() && self.config.approvals.enabled == Some(true))
    }

    /// Also learns the registries that the policy names, while no command of it can interfere.
    fn compile(&self, name: &str, subject: &PolicySubject) -> Result<(Arc<Policy>, Vec<Notice>), Error> {
        let policy = policies::compile(name, subject, self.config, self.socket, self.resumption)?;
        require_whole(&policy.notices, self.config)?;
        let mut notices = policy.notices.clone();
        notices.retain(|notice| !(notice.presumes_no_approver() && self.has_approver()));
        let unlearnt = self.network.learn_registries(&policy.network.ecosystems())?.into_iter();
        notices.extend(unlearnt.map(|text| Notice { routine: true, ..Notice::warning(text) }));
        notices.extend(self.network.problem.clone().map(Notice::warning));
        Ok((Arc::new(policy), notices))
    }
}

fn folder(owner: &Identity, what: &str, given: &Path) -> Result<PathBuf, Error> {
    let resolved = policies::as_user(owner, || match given.canonicalize()? {
        found if given.is_absolute() && found.is_dir() => Ok(found),
        _ => Err(std::io::Error::other("it is not the absolute path of a folder")),
    });
    resolved.map_err(|cause| Error::Invalid(format!("cannot use {} as the {what}: {cause}", given.display())))
}

/// Resolves the folders that a caller has added to a workspace.
pub fn added_folders(owner: &Identity, given: &[Vec<u8>], is_reviewed: bool) -> Result<Vec<PathBuf>, Error> {
    if given.len() > MAX_ADDED_FOLDERS {
        return Err(Error::Invalid(format!("a session can have {MAX_ADDED_FOLDERS} added folders")));
    }
    if is_reviewed && !given.is_empty() {
        return Err(Error::Unsupported(
            "review holds the changes to one folder, so no other can be added".to_owned(),
        ));
    }
    given.iter().map(|given| folder(owner, "added folder", path(given))).collect()
}

/// The request for a session that nobody asked for by name, on behalf of a caller in `directory`.
/// Its caller's environment must not be able to widen it.
pub fn implicit_request(
    owner: &Identity,
    config: &Config,
    directory: &[u8],
    variables: &[Vec<u8>],
) -> SessionRequest {
    let mut environment = variables.to_vec();
    let is_shared =
        |folder: &[u8]| path(folder).metadata().is_ok_and(|it| it.permissions().mode() & libc::S_ISVTX != 0);
    environment.retain(|entry| entry.strip_prefix(b"TMPDIR=").is_none_or(is_shared));
    let home = agentsh_base::accounts::account_home(owner.uid);
    let is_own =
        |folder: &[u8]| folder != b"/" && rustix::fs::stat(folder).is_ok_and(|stat| stat.st_uid == owner.uid);
    environment
        .retain(|entry| entry.strip_prefix(b"HOME=").is_none_or(|claimed| home.is_none() || is_own(claimed)));

    let request = SessionRequest { environment, ..Default::default() };
    let (directory, usual) = (path(directory), Path::new(VIRTUAL_ROOT));
    let claimed = environment::get(&request.environment, "HOME").map(path);
    let own_home = claimed.or(home.as_deref()).unwrap_or(Path::new("/"));
    if config.default_workspace.is_some() {
        request
    } else if usual.is_dir() {
        let repository = project::repository(directory, own_home);
        match repository.filter(|top| !top.starts_with(usual) && !project::is_hidden(top)) {
            // The usual folder keeps its own files, and does not become a second name of the repository.
            Some(top) => SessionRequest {
                workspace: bytes(top),
                added_folders: vec![bytes(usual)],
                real_paths: true,
                ..request
            },
            None => request,
        }
    } else {
        let root = Some(project::root(directory, own_home)).filter(|root| root.parent().is_some());
        SessionRequest { workspace: root.or(home.as_deref()).map(bytes).unwrap_or_default(), ..request }
    }
}

impl Session {
    /// Blocks for some milliseconds.
    pub fn start(
        (id, instance): (String, Uuid),
        owner: Identity,
        request: &SessionRequest,
        api: Arc<dyn Api>,
        around: &DaemonContext<'_>,
    ) -> Result<Self, Error> {
        let config = around.config;
        let given = |bytes| Some(path(bytes)).filter(|path| !path.as_os_str().is_empty());
        let workspace = given(&request.workspace)
            .or(config.default_workspace.as_deref())
            .unwrap_or(Path::new(VIRTUAL_ROOT));
        let workspace = folder(&owner, "workspace", workspace)?;
        let project_root = match given(&request.project_root) {
            Some(root) => folder(&owner, "project root", root)?,
            None if !config.detects_project_root => workspace.clone(),
            None => project::nearest_package(&workspace).to_owned(),
        };
        let variable =
            |name| environment::get(&request.environment, name).filter(|value| value.starts_with(b"/"));
        let home = variable("HOME")
            .map(|home| path(home).to_owned())
            .or_else(|| agentsh_base::accounts::account_home(owner.uid));
        let home = home.unwrap_or_else(|| "/nonexistent".into());
        let subject = PolicySubject {
            owner: owner.clone(),
            workspace: workspace.clone(),
            added_folders: added_folders(&owner, &request.added_folders, request.review)?,
            is_reviewed: request.review,
            project_root,
            home: home.canonicalize().unwrap_or(home.clone()),
            temporary_dir: variable("TMPDIR").map(<[u8]>::to_vec),
            variables: PolicySubject::variables(|name| {
                environment::get(&request.environment, name).map(<[u8]>::to_vec)
            }),
        };
        let (policy, mut notices) = around.compile(&request.policy, &subject)?;
        let live: LivePolicy = Arc::new(Arc::clone(&policy).into());
        let egress = Arc::new(SessionEgress::new(around.network, &owner, &live)?);
        notices.extend(egress.notices());
        let recorder =
            Recorder::new(Arc::clone(around.log), owner.uid, &id, Arc::clone(egress.output_secrets()));
        let label = Label { session: id.clone(), workspace: workspace.clone(), ..Label::default() };
        let callers = Callers::new(Arc::new(recorder.clone()), label);
        let real_paths = request.real_paths || config.real_paths;
        let spec = WorkspaceSpec {
            id: id.clone(),
            owner: owner.clone(),
            folder: workspace.clone(),
            policy: Arc::clone(&policy),
            callers,
            real_paths,
            review: request.review,
        };
        let packages = Packages::new(around, &live, &mut notices);
        let mut limits = Limiter::new(policy.limits.within(config.limits), config.uses_cgroups, &mut notices);
        require_whole(&notices, config)?;
        let terms = SandboxInputs {
            config,
            spec: &spec,
            live: &live,
            egress: &egress,
            limiter: &limits,
            api,
            vetter: packages.vetter(),
        };
        let Negotiated { mode, layers, notices: of_mode, sandbox, files } = terms.settle()?;
        notices.splice(..0, of_mode);
        if mode.has_brokers() && policy.files.asks_whose() {
            sandbox.track_ownership(files.tracker(&spec));
        }
        let (secrets, registries) = (egress.output_secrets().clone(), around.network.registries.clone());
        let known = crate::home::HomeSecrets { secrets, registries, policy: Arc::clone(&live) };
        known.learn_ahead(&subject);
        sandbox.share_secrets(Box::new(known));
        limits.watch(Census::below(sandbox.warden(), spec.callers), &recorder)?;
        sandbox.prepare();

        let mut base_environment =
            vec![format!("PATH={DEFAULT_PATH}").into_bytes(), [b"HOME=", bytes(&home).as_slice()].concat()];
        request.environment.iter().for_each(|entry| environment::set(&mut base_environment, entry.clone()));
        let created = recorder
            .event(EventKind::SessionCreated)
            .with("policy", policy.name.as_str())
            .with("policy_file", policy.source().label.as_str())
            .with("rehearsal", config.rehearsal.map(|it| it.name()))
            .with("resumed", around.resumption.map(|_| true))
            .with("home", subject.home.to_string_lossy())
            .with(
                "added_folders",
                Some(Vec::from_iter(subject.added_folders.iter().map(|it| it.to_string_lossy())))
                    .filter(|it| !it.is_empty()),
            )
            .with("mode", mode.name())
            .with("layers", layers.clone())
            .with("gaps", Vec::from_iter(notices.iter().filter(|it| it.degrades).map(|it| it.text.clone())));
        recorder.record(created.with("workspace", workspace.to_string_lossy()).with("owner", owner.uid));
        Ok(Self {
            state: Mutex::new(SessionState { directory: workspace.clone(), ..SessionState::default() }),
            created: SystemTime::now(),
            command_gone: Notify::new(),
            real_paths,
            files,
            limits,
            packages,
            approvals: Approvals::new(around, owner.uid),
            id,
            instance,
            owner,
            policy,
            sandbox,
            recorder,
            workspace,
            base_environment,
            chosen_policy: request.policy.clone(),
            subject,
            live,
            egress,
            mode,
            layers,
            notices,
            has_named_idle_rules: false.into(),
        })
    }

    /// Reads the policy again, and puts its command and network rules in force. If it does not load,
    /// nothing changes.
    pub fn reload(&self, around: &DaemonContext<'_>) -> Result<Reloaded, Error> {
        const LIVE: [&str; 10] = [
            "package_rules",
            "command_rules",
            "network_rules",
            "git_rules",
            "dns_redirects",
            "connect_redirects",
            "http_services",
            "providers",
            "defaults.command",
            "defaults.network",
        ];
        const FIXED: [&str; 10] = [
            "mcp_rules",
            "sudo",
            "file_rules",
            "defaults.file",
            "unix_socket_rules",
            "signal_rules",
            "env_policy",
            "env_inject",
            "env_rules",
            "resource_limits",
        ];
        if !self.mode.has_brokers() {
            let mode = self.mode.name();
            return Err(Error::Unsupported(format!("in `{mode}` mode a changed policy needs a new session")));
        }
        let (policy, mut notices) = around.compile(&self.chosen_policy, &self.subject)?;
        let (current, owned) = (Arc::clone(&self.live.read()), |keys: Vec<&str>| {
            keys.into_iter().map(str::to_owned).collect::<Vec<_>>()
        });
        // Only the files that it started with are out of the session's reach.
        if let Some(file) =
            policy.files_used().find(|file| !self.policy.files_used().any(|known| known == *file))
        {
            return Err(Error::Invalid(format!(
                "{file} was not part of the policy when the session started; that needs a new session"
            )));
        }
        self.egress.adopt(&policy)?;
        notices.extend(self.egress.notices());
        let reloaded = Reloaded {
            applied: owned(policy.differences(&current, &LIVE)),
            needs_new_session: owned(policy.differences(&self.policy, &FIXED)),
            notices,
        };
        *self.live.write() = policy;
        let event = self.recorder.event(EventKind::SessionUpdated).with("applied", reloaded.applied.clone());
        self.recorder.record(event.with("needs_new_session", reloaded.needs_new_session.clone()));
        Ok(reloaded)
    }

    pub fn forget_command(&self, id: &str) {
        self.state.lock().commands.remove(id);
        self.command_gone.notify_one();
        crate::heap::trim_soon();
    }

    /// Resolves when no command has a process. It takes one waiter.
    pub async fn until_idle(&self) {
        while !self.state.lock().commands.is_empty() {
            self.command_gone.notified().await;
        }
    }

    /// Ends its processes, and blocks until they are gone.
    pub fn end(&self) {
        self.sandbox.end();
        self.limits.close(&self.recorder);
        self.egress.close();
        self.files.close();
        self.sweep_trash();
    }

    /// The real folder that the API means by `given`.
    pub fn directory(&self, given: &[u8]) -> Result<PathBuf, Error> {
        let joined = self.state.lock().directory.join(path(given));
        let is_virtual = !self.real_paths && !self.subject.folders().any(|folder| joined.starts_with(folder));
        let real = joined
            .strip_prefix(VIRTUAL_ROOT)
            .ok()
            .filter(|_| is_virtual)
            .map_or(joined.clone(), |rest| self.workspace.join(rest));
        // A folder that is held for review is not there to be looked at. Entering it will tell.
        let may_be_held = self.files.holds_changes && !real.iter().any(|name| name == "..");
        let real = folder(&self.owner, "working folder", &real)
            .or_else(|error| may_be_held.then_some(real).ok_or(error))?;
        if !self.real_paths && !self.subject.folders().any(|folder| real.starts_with(folder)) {
            return Err(Error::Invalid(format!(
                "the working folder {} is outside the workspace",
                real.display()
            )));
        }
        Ok(real)
    }

    /// The warnings about rules that never apply, for the first command whose stderr an SDK hands on. The
    /// SDKs drop that of `session create`, and that of the commands by which they read and write files.
    pub fn idle_rules(&self, start: &CommandRequest) -> String {
        let is_shown = matches!(start.argv.as_slice(), [shell, _, script] if shell == b"bash" && !script.starts_with(b"cat "));
        if !is_shown
            || start.in_place
            || self.has_named_idle_rules.swap(true, std::sync::atomic::Ordering::Relaxed)
        {
            return String::new();
        }
        let notices = self.notices.iter().filter(|notice| notice.names_idle_rule() && !notice.routine);
        notices.map(|notice| format!("agentsh: warning: {}\n", notice.text)).collect()
    }

    pub fn describe(&self) -> SessionInfo {
        let state = self.state.lock();
        let inside = state.directory.strip_prefix(&self.workspace).ok().filter(|_| !self.real_paths);
        let cwd = inside
            .map_or(state.directory.clone(), |rest| Path::new(VIRTUAL_ROOT).iter().chain(rest).collect());
        SessionInfo {
            id: self.id.clone(),
            state: if state.commands.values().all(|command| command.has_exited) { "ready" } else { "busy" }
                .to_owned(),
            created_at: Event::time(self.created),
            workspace: self.workspace.to_string_lossy().into_owned(),
            policy: self.policy.name.clone(),
            cwd: cwd.to_string_lossy().into_owned(),
            owner: self.owner.uid,
            mode: self.mode.name().to_owned(),
            layers: self.layers.iter().map(|&name| name.to_owned()).collect(),
            notices: self.notices.clone(),
            proxy_url: String::new(),
            selected: false,
            commands: state.commands.keys().cloned().collect(),
            added_folders: self
                .subject
                .added_folders
                .iter()
                .map(|it| it.to_string_lossy().into_owned())
                .collect(),
            project_root: self.subject.project_root.to_string_lossy().into_owned(),
        }
    }
}
