//! The daemon's config file.

mod api;
mod approvals;
mod company;
mod document;
mod expand;
mod logging;
mod packages;
#[cfg(test)]
mod tests;
mod unbuilt;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use agentsh_audit::export::AuditSettings;
use agentsh_broker::Blocklist;
use agentsh_egress::feeds::FeedsConfig;
use agentsh_policy::environment::{self, Variables, check_names};
use agentsh_policy::rehearsal::Rehearsal;
use agentsh_policy::yaml::{self, Count, Span, Word};
use agentsh_policy::{Limits, LoadError, presets};

pub use self::api::{Address, ApiConfig};
use self::document::{ConfigDocument, Seccomp};
pub use self::logging::{LogFormat, LogLevel, LoggingConfig};
pub use crate::mode::{Mode, ModeChoice};
use crate::places;
use crate::signing::{self, Signing};
pub use crate::workspace::FuseConfig;

/// The line, and what is wrong with it.
type Fault = (u64, String);

#[derive(Debug, Clone)]
pub struct Config {
    pub file: Option<PathBuf>,
    pub socket: Option<PathBuf>,
    pub api: ApiConfig,
    pub logging: LoggingConfig,
    pub events: PathBuf,
    /// Where events are copied to. Its store is `events`.
    pub audit: AuditSettings,
    pub policy_dirs: Vec<PathBuf>,
    pub system_policy_dir: Option<PathBuf>,
    /// A user's own `system_dir`, where the company has one too. Its rules come second.
    added_policy_dir: Option<PathBuf>,
    /// The company's config, if it binds this one.
    company_file: Option<PathBuf>,
    /// The company's choice of mode, if it has rules that only the brokers enforce.
    company_mode: Option<ModeChoice>,
    package_section: agentsh_packages::ChecksConfig,
    pub default_policy: String,
    pub(crate) signing: Option<Signing>,
    /// Policies that an SDK wrote are taken as they stand, and not translated.
    pub literal_policies: bool,
    /// Without it, a session's project is its workspace.
    pub(crate) detects_project_root: bool,
    /// No file can set this: it is for `run --audit` and `policy learn`, which serve no socket.
    pub rehearsal: Option<Rehearsal>,
    /// Nor these: they are for `run`, and for questions about what it would do.
    pub agent: Option<std::sync::Arc<crate::agent::AgentRun>>,
    /// Policies are compiled for the agent's own process, and not for its tool calls.
    pub is_for_agent: bool,
    pub default_workspace: Option<PathBuf>,
    pub max_sessions: usize,
    /// For every session, beside those of its policy.
    pub limits: Limits,
    pub uses_cgroups: bool,
    /// Off unless asked for, since no rule would hold for a named pipe.
    pub uses_fanotify: bool,
    pub real_paths: bool,
    pub allow_degraded: bool,
    pub mode: ModeChoice,
    /// A session that cannot have this mode, or a stronger one, does not start.
    pub minimum_mode: Mode,
    pub fuse: FuseConfig,
    pub dlp: agentsh_dlp::DlpConfig,
    pub env_inject: Variables,
    pub blocklist: Blocklist,
    /// Each `sandbox.mcp`, with its file.
    pub(crate) mcp: Vec<(String, agentsh_policy::mcp::McpSection)>,
    pub feeds: FeedsConfig,
    pub packages: std::sync::Arc<agentsh_packages::Checker>,
    pub approvals: approvals::ApprovalsConfig,
    /// One line for each key that is accepted and has no effect.
    pub notices: Vec<String>,
    /// The file as it was read.
    text: Vec<u8>,
}

impl Default for Config {
    fn default() -> Self {
        let events = places::data_dir().join(places::EVENTS_FILE);
        Self {
            file: None,
            socket: None,
            api: ApiConfig::default(),
            logging: LoggingConfig::default(),
            audit: AuditSettings::new(events.clone()),
            packages: packages::checker(Default::default(), &events),
            events,
            policy_dirs: places::config_dirs().iter().map(|folder| folder.join("policies")).collect(),
            system_policy_dir: None,
            added_policy_dir: None,
            company_file: None,
            company_mode: None,
            package_section: Default::default(),
            default_policy: std::env::var("AGENTSH_POLICY_NAME")
                .unwrap_or_else(|_| presets::DEFAULT.to_owned()),
            signing: None,
            literal_policies: false,
            detects_project_root: true,
            rehearsal: None,
            agent: None,
            is_for_agent: false,
            default_workspace: None,
            max_sessions: 100,
            limits: Limits::default(),
            uses_cgroups: true,
            uses_fanotify: false,
            real_paths: false,
            allow_degraded: true,
            mode: ModeChoice::default(),
            minimum_mode: Mode::Minimal,
            fuse: FuseConfig::default(),
            dlp: agentsh_dlp::DlpConfig::default(),
            env_inject: Vec::new(),
            mcp: Vec::new(),
            blocklist: Blocklist::default(),
            feeds: FeedsConfig::default(),
            approvals: approvals::ApprovalsConfig::default(),
            notices: Vec::new(),
            text: Vec::new(),
        }
    }
}

impl Config {
    /// The file that the daemon reads when none is named.
    pub fn discover() -> Option<PathBuf> {
        let within = |folder: PathBuf| ["config.yaml", "config.yml"].map(|name| folder.join(name));
        places::config_dirs().into_iter().flat_map(within).find(|file| file.exists())
    }

    /// With no file, the defaults.
    pub fn load(file: Option<&Path>) -> Result<Self, LoadError> {
        let Some(file) = file else { return Ok(Self::default()) };
        let label = file.to_string_lossy();
        let unreadable = |cause| LoadError::new(&label, None, format!("cannot read the config: {cause}"));
        let faulty = |(line, cause): Fault| LoadError::new(&label, Some(line), cause);
        let text = crate::policies::read_text(file).map_err(unreadable)?;
        // A file that was read only in part must not shrink to fit.
        yaml::check_size(&label, &text)?;
        let expanded = expand::expand(&text, |name| std::env::var(name).ok()).map_err(faulty)?;
        let document: Option<ConfigDocument> = yaml::parse(&label, &expanded.text)?;
        let mut config =
            Self { file: Some(std::path::absolute(file).map_err(unreadable)?), text, ..Self::default() };
        for (line, name) in expanded.unset {
            if let Some(key) = expand::protective_key(&config.text, line, &name) {
                return Err(faulty((line, format!("${name} is not set, and `{key}` would be lost with it"))));
            }
            config.note(line, format_args!("${name} is not set, and stands for nothing"));
        }
        config.apply(document.unwrap_or_default()).map_err(faulty)?;
        Ok(config)
    }

    /// Whether `text` has the keys and the kinds of value of a config.
    pub fn check_syntax(label: &str, text: &[u8]) -> Result<(), LoadError> {
        yaml::parse::<Option<ConfigDocument>>(label, text).map(drop)
    }

    pub fn schema() -> serde_json::Value {
        agentsh_policy::schema::of::<ConfigDocument>("agentsh config", true)
    }

    /// The text of a config file with its `$VAR`s filled in, for a reader that wants only one section.
    pub fn expanded(label: &str, text: &[u8]) -> Result<Vec<u8>, LoadError> {
        yaml::check_size(label, text)?;
        let expanded = expand::expand(text, |name| std::env::var(name).ok());
        expanded.map(|it| it.text).map_err(|(line, cause)| LoadError::new(label, Some(line), cause))
    }

    /// The files that no session may read or change: keys, the audit log and its copies.
    pub fn private_files(&self) -> Vec<PathBuf> {
        self.audit.protected().into_iter().chain(self.api.keys_file.clone()).collect()
    }

    /// The config as its file has it now, if that has changed. What a running daemon has opened stays.
    pub(crate) fn reread(&self) -> Result<Option<Self>, LoadError> {
        let Some(file) = &self.file else { return Ok(None) };
        match crate::policies::read_text(file) {
            Ok(text) if text == self.text => return Ok(None),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            _ => {}
        }
        let load = if self.company_file.is_some() { Self::under_company } else { Self::load };
        let mut new = load(Some(file))?;
        let fixed = [
            ("server.unix_socket", new.socket != self.socket),
            ("server, auth, health or metrics", new.api != self.api),
            ("audit.storage.sqlite_path", new.events != self.events),
        ];
        for (keys, _) in fixed.iter().filter(|(_, has_changed)| *has_changed) {
            new.notices.push(format!("{}: the change to {keys} needs a restart", file.display()));
        }
        new.audit.store.clone_from(&self.events);
        new.feeds.cache_dir.clone_from(&self.feeds.cache_dir);
        Ok(Some(Self {
            socket: self.socket.clone(),
            api: self.api.clone(),
            events: self.events.clone(),
            ..new
        }))
    }

    fn note(&mut self, line: u64, text: impl Display) {
        self.notices
            .push(format!("{}:{line}: {text}", self.file.as_deref().unwrap_or(Path::new("")).display()));
    }

    fn note_inert(&mut self, line: u64, key: &str, why: &str) {
        self.note(line, format_args!("`{key}` has no effect: {why}"));
    }

    fn apply(&mut self, document: ConfigDocument) -> Result<(), Fault> {
        document.refuse_missing_protections()?;
        for (line, key, why) in document.without_effect() {
            self.note_inert(line, key, why);
        }
        // A relative path means the same wherever the daemon is started from.
        let folder = self.file.as_deref().and_then(Path::parent).unwrap_or(Path::new("/")).to_owned();
        let place = |path: Option<PathBuf>| path.map(|path| folder.join(path));
        self.api = ApiConfig::read(&document, &folder)?;
        if let Some((line, at)) = document::line(&document.server.grpc.addr).zip(self.api.narrow_grpc()) {
            self.note(line, format_args!("without `auth.type: api_key`, gRPC is served only at {at}"));
        }
        self.approvals = (&document.approvals).into();
        let ConfigDocument { server, policies, sessions, audit, sandbox, .. } = document;

        self.socket = place(server.unix_socket.path);
        let is_stream = |output: &PathBuf| output == "stderr" || output == "stdout";
        let output = document.logging.output.map(|it| if is_stream(&it) { it } else { folder.join(it) });
        self.logging =
            LoggingConfig { level: document.logging.level.0, format: document.logging.format.0, output };
        let (audit, inert) = audit.settle(document.watchtower, &folder, &self.events)?;
        inert.into_iter().for_each(|(line, key, why)| self.note_inert(line, key, why));
        (self.events, self.audit) = (audit.store.clone(), audit);
        self.apply_packages(document.package_checks, &folder)?;
        self.feeds = document.threat_feeds;
        self.feeds.anchor(&folder);
        self.feeds.cache_dir = self.events.with_file_name("feeds");
        self.policy_dirs = place(policies.dir).map_or(self.policy_dirs.clone(), |folder| vec![folder]);
        self.system_policy_dir = place(policies.system_dir);
        if let Some(name) = policies.default.filter(|_| std::env::var_os("AGENTSH_POLICY_NAME").is_none()) {
            self.choose_default_policy(name.line, name.value);
        }
        self.literal_policies = policies.literal.0.0;
        self.detects_project_root = document::set_to(false, &policies.detect_project_root).is_none();
        if let Some(mode) = policies.signing.mode.filter(|mode| mode.value.0 != signing::SigningMode::Off) {
            let (line, is_enforced) = (mode.line, mode.value.0 == signing::SigningMode::Enforce);
            let cause = "`policies.signing` needs a `trust_store`, or no policy can be verified";
            match place(policies.signing.trust_store) {
                Some(trust_store) => {
                    self.signing = Some(Signing { is_enforced, trust_store, profile_warning: None })
                }
                None if is_enforced => return Err((line, cause.to_owned())),
                None => self.note(line, cause),
            }
        }

        let limit = |span: Option<Word<Span>>| span.map(|span| span.0.0).filter(|limit| !limit.is_zero());
        self.default_workspace = place(sessions.default_workspace.or(document.workspace));
        self.max_sessions = sessions.max_sessions.map_or(self.max_sessions, |count| count.0.0 as usize);
        let count =
            |count: Option<Word<Count>>| count.map(|count| u64::from(count.0.0)).filter(|&count| count > 0);
        self.limits = Limits {
            memory_mb: count(sandbox.limits.max_memory_mb),
            cpu_percent: count(sandbox.limits.max_cpu_percent),
            processes: count(sandbox.limits.max_processes),
            output_mb: count(sandbox.limits.max_output_mb),
            session_timeout: limit(sessions.default_timeout),
            idle_timeout: limit(sessions.idle_timeout.or(sessions.default_idle_timeout)),
        };
        self.uses_fanotify = sandbox.fanotify.enabled.is_some_and(|flag| flag.0.0);
        self.uses_cgroups = sandbox.cgroups.enabled.is_none_or(|flag| flag.0.0);
        self.real_paths = sessions.real_paths.0.0 || sandbox.real_paths.0.0;

        self.allow_degraded = sandbox.allow_degraded.is_none_or(|flag| flag.0.0);
        if let Some(inject) = sandbox.env_inject {
            let line = inject.line;
            self.env_inject = check_names(&inject.value).map_err(|cause| (line, cause.to_string()))?;
            let is_missing = |file: &[u8]| file.starts_with(b"/") && !agentsh_base::path::path(file).exists();
            if environment::get(&self.env_inject, "BASH_ENV").is_some_and(is_missing) {
                self.note_inert(line, "sandbox.env_inject.BASH_ENV", "there is no such file");
            }
        }
        self.dlp = document.dlp;
        self.mode = sandbox.mode.0;
        let minimums = [document.minimum_security_mode, sandbox.minimum_security_mode].into_iter().flatten();
        self.fuse = sandbox.fuse;
        let is_off = self.fuse.enabled.is_some_and(|flag| !flag.0.0);
        let best = self.mode.0.unwrap_or(if is_off { Mode::Ptrace } else { Mode::Full });
        for minimum in minimums {
            if minimum.value.0 > best {
                let cause = format!(
                    "sessions get `{}` mode, which is below `{}`",
                    best.name(),
                    minimum.value.0.name()
                );
                return Err((minimum.line, cause));
            }
            self.minimum_mode = self.minimum_mode.max(minimum.value.0);
        }
        for (line, key, why) in self.fuse.settle() {
            self.note_inert(line, key, why);
        }
        if let Some((key, line)) = sandbox.mcp.as_ref().and_then(|section| section.unenforced()) {
            return Err((line, format!("`sandbox.mcp.{key}` asks for a check that this build lacks")));
        }
        let label = self.file.as_deref().unwrap_or(Path::new("config")).to_string_lossy().into_owned();
        self.mcp.extend(sandbox.mcp.map(|section| (label, section)));
        self.apply_blocklist(sandbox.seccomp)
    }

    /// The SDKs spell presets with underscores, and one starts the daemon before it writes any policy.
    fn choose_default_policy(&mut self, line: u64, name: String) {
        let is_in = |folder: &PathBuf| {
            [".yaml", ".yml", ""].iter().any(|ending| folder.join(format!("{name}{ending}")).is_file())
        };
        let preset = name.replace('_', "-");
        if preset != name && presets::NAMES.contains(&preset.as_str()) && !self.policy_dirs.iter().any(is_in)
        {
            self.note(
                line,
                format_args!("there is no policy `{name}`, so the default is the preset `{preset}`"),
            );
            self.default_policy = preset;
        } else {
            self.default_policy = name;
        }
    }

    fn apply_blocklist(
        &mut self,
        Seccomp { syscalls, blocked_socket_families, .. }: Seccomp,
    ) -> Result<(), Fault> {
        let list = &mut self.blocklist;
        if let Some(action) =
            syscalls.default_action.filter(|action| !action.value.eq_ignore_ascii_case("allow"))
        {
            return Err((action.line, "`default_action` can only be `allow`".to_owned()));
        }
        if let Some(blocked) = syscalls.block {
            list.syscalls = blocked.values().copied().collect();
            list.unless_confined.clear();
        }
        if let Some(allowed) = syscalls.allow {
            if let Some(fixed) = allowed.value.values().find(|call| !call.can_be_allowed()) {
                return Err((
                    allowed.line,
                    format!("`{}` would lead around the policy and cannot be allowed", fixed.name()),
                ));
            }
            for calls in [&mut list.syscalls, &mut list.unless_confined] {
                calls.retain(|call| !allowed.value.values().any(|listed| listed == call));
            }
        }
        list.on_block = syscalls.on_block.0;
        if let Some(families) = blocked_socket_families {
            list.families = families.0.iter().map(|entry| (entry.family.0, entry.action.0)).collect();
        }
        Ok(())
    }
}
