//! The daemon's config file.

mod api;
mod approvals;
mod company;
mod document;
mod expand;
mod logging;
mod read;
#[cfg(test)]
mod tests;
mod unbuilt;

use std::path::{Path, PathBuf};

use agentsh_audit::export::AuditSettings;
use agentsh_broker::Blocklist;
use agentsh_egress::feeds::FeedsConfig;
use agentsh_policy::environment::Variables;
use agentsh_policy::rehearsal::Rehearsal;
use agentsh_policy::yaml::{self};
use agentsh_policy::{Limits, LoadError};

pub use self::api::{Address, ApiConfig};
use self::document::ConfigDocument;
pub use self::logging::{LogFormat, LogLevel, LoggingConfig};
pub use crate::mode::{Mode, ModeChoice};
use crate::places;
use crate::signing::Signing;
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
        Self::read(None, ConfigDocument::default()).unwrap_or_else(|_| unreachable!("no key is at fault"))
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
        let mut unset = Vec::new();
        for (line, name) in expanded.unset {
            if let Some(key) = expand::protective_key(&text, line, &name) {
                return Err(faulty((line, format!("${name} is not set, and `{key}` would be lost with it"))));
            }
            unset.push(format!("{label}:{line}: ${name} is not set, and stands for nothing"));
        }
        let file = std::path::absolute(file).map_err(unreadable)?;
        let config = Self::read(Some(file), document.unwrap_or_default()).map_err(faulty)?;
        Ok(Self { text, notices: [unset, config.notices].concat(), ..config })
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
}
