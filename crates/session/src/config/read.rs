//! From the config as it is written to the config as it is used. The defaults are here.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentsh_broker::Blocklist;
use agentsh_packages::{Checker, ChecksConfig};
use agentsh_policy::environment::{self, check_names};
use agentsh_policy::yaml::{self, Count, Span, Spanned, Word};
use agentsh_policy::{Limits, presets};

use super::document::{ConfigDocument, Seccomp, SigningKeys, set_to};
use super::{ApiConfig, Config, Fault, LoggingConfig, Mode};
use crate::places;
use crate::signing::{Signing, SigningMode};

/// Each with its line.
type Notes = Vec<(u64, String)>;

fn inert((line, key, why): (u64, impl AsRef<str>, &str)) -> (u64, String) {
    (line, format!("`{}` has no effect: {why}", key.as_ref()))
}

/// Does no I/O. Its cache lies beside the audit log at `events`.
pub fn checker(section: ChecksConfig, events: &Path) -> Arc<Checker> {
    let records = places::config_dirs().iter().map(|folder| folder.join("osv")).collect();
    let cache = events.with_file_name("package-cache");
    Arc::new(Checker::new(section, cache, records))
}

impl Config {
    pub(super) fn read(file: Option<PathBuf>, document: ConfigDocument) -> Result<Self, Fault> {
        document.refuse_missing_protections()?;
        let mut notes: Notes = document.without_effect().into_iter().map(inert).collect();
        // A relative path means the same wherever the daemon is started from.
        let folder = file.as_deref().and_then(Path::parent).unwrap_or(Path::new("/"));
        let place = |path: Option<PathBuf>| path.map(|path| folder.join(path));
        let mut api = ApiConfig::read(&document, folder)?;
        if let Some((line, at)) = yaml::line(&document.server.grpc.addr).zip(api.narrow_grpc()) {
            notes.push((line, format!("without `auth.type: api_key`, gRPC is served only at {at}")));
        }
        let ConfigDocument { policies, sessions, mut sandbox, logging, mut package_checks, .. } = document;
        let usual_store = places::data_dir().join(places::EVENTS_FILE);
        let (audit, idle) = document.audit.settle(document.watchtower, folder, &usual_store)?;
        notes.extend(idle.into_iter().map(inert));
        notes.extend(package_checks.settle(folder)?.into_iter().map(inert));
        let mut feeds = document.threat_feeds;
        feeds.anchor(folder);
        feeds.cache_dir = audit.store.with_file_name("feeds");
        let usual_dirs = || places::config_dirs().iter().map(|folder| folder.join("policies")).collect();
        let policy_dirs: Vec<_> = place(policies.dir).map_or_else(usual_dirs, |folder| vec![folder]);
        let default_policy = default_policy(policies.default, &policy_dirs, &mut notes);
        let signing = signing(policies.signing, folder, &mut notes)?;
        let env_inject = sandbox.env_inject.map(|it| env_inject(&it, &mut notes)).transpose()?;
        let is_fuse_off = sandbox.fuse.enabled.is_some_and(|flag| !flag.0.0);
        let best = sandbox.mode.0.0.unwrap_or(if is_fuse_off { Mode::Ptrace } else { Mode::Full });
        let minimums = [document.minimum_security_mode, sandbox.minimum_security_mode];
        let minimum = minimums.into_iter().flatten().max_by_key(|it| it.value.0);
        if let Some(Spanned { value: Word(least), line, .. }) = minimum.filter(|it| it.value.0 > best) {
            return Err((
                line,
                format!("sessions get `{}` mode, which is below `{}`", best.name(), least.name()),
            ));
        }
        notes.extend(sandbox.fuse.settle().into_iter().map(inert));
        if let Some((key, line)) = sandbox.mcp.as_ref().and_then(|section| section.unenforced()) {
            return Err((line, format!("`sandbox.mcp.{key}` asks for a check that this build lacks")));
        }
        let label = file.as_deref().unwrap_or(Path::new("config")).to_string_lossy();
        let is_stream = |output: &PathBuf| output == "stderr" || output == "stdout";
        let output = logging.output.map(|it| if is_stream(&it) { it } else { folder.join(it) });
        let span = |span: Option<Word<Span>>| span.map(|span| span.0.0).filter(|limit| !limit.is_zero());
        let count = |count: Option<Word<Count>>| count.map(|it| u64::from(it.0.0)).filter(|&it| it > 0);
        Ok(Self {
            socket: place(document.server.unix_socket.path),
            api,
            logging: LoggingConfig { level: logging.level.0, format: logging.format.0, output },
            events: audit.store.clone(),
            packages: checker(package_checks.clone(), &audit.store),
            package_section: package_checks,
            audit,
            policy_dirs,
            system_policy_dir: place(policies.system_dir),
            added_policy_dir: None,
            company_file: None,
            company_mode: None,
            default_policy,
            signing,
            literal_policies: policies.literal.0.0,
            detects_project_root: set_to(false, &policies.detect_project_root).is_none(),
            rehearsal: None,
            agent: None,
            is_for_agent: false,
            default_workspace: place(sessions.default_workspace.or(document.workspace)),
            max_sessions: sessions.max_sessions.map_or(100, |count| count.0.0 as usize),
            limits: Limits {
                memory_mb: count(sandbox.limits.max_memory_mb),
                cpu_percent: count(sandbox.limits.max_cpu_percent),
                processes: count(sandbox.limits.max_processes),
                output_mb: count(sandbox.limits.max_output_mb),
                session_timeout: span(sessions.default_timeout),
                idle_timeout: span(sessions.idle_timeout.or(sessions.default_idle_timeout)),
            },
            uses_cgroups: sandbox.cgroups.enabled.is_none_or(|flag| flag.0.0),
            uses_fanotify: sandbox.fanotify.enabled.is_some_and(|flag| flag.0.0),
            real_paths: sessions.real_paths.0.0 || sandbox.real_paths.0.0,
            allow_degraded: sandbox.allow_degraded.is_none_or(|flag| flag.0.0),
            mode: sandbox.mode.0,
            minimum_mode: minimum.map_or(Mode::Minimal, |it| it.value.0),
            fuse: sandbox.fuse,
            dlp: document.dlp,
            env_inject: env_inject.unwrap_or_default(),
            blocklist: blocklist(sandbox.seccomp)?,
            mcp: Vec::from_iter(sandbox.mcp.map(|section| (label.to_string(), section))),
            feeds,
            approvals: (&document.approvals).into(),
            notices: notes.iter().map(|(line, text)| format!("{label}:{line}: {text}")).collect(),
            text: Vec::new(),
            file,
        })
    }
}

/// The SDKs spell presets with underscores, and one starts the daemon before it writes any policy.
fn default_policy(written: Option<Spanned<String>>, folders: &[PathBuf], notes: &mut Notes) -> String {
    let chosen = std::env::var("AGENTSH_POLICY_NAME").ok();
    let Some(Spanned { value: name, line, .. }) = written.filter(|_| chosen.is_none()) else {
        return chosen.unwrap_or_else(|| presets::DEFAULT.to_owned());
    };
    let is_in = |at: &PathBuf| [".yaml", ".yml", ""].iter().any(|end| at.join(name.clone() + end).is_file());
    let preset = name.replace('_', "-");
    if preset == name || !presets::NAMES.contains(&preset.as_str()) || folders.iter().any(is_in) {
        return name;
    }
    notes.push((line, format!("there is no policy `{name}`, so the default is the preset `{preset}`")));
    preset
}

fn signing(keys: SigningKeys, folder: &Path, notes: &mut Notes) -> Result<Option<Signing>, Fault> {
    let Some(mode) = keys.mode.filter(|mode| mode.value.0 != SigningMode::Off) else { return Ok(None) };
    let is_enforced = mode.value.0 == SigningMode::Enforce;
    let cause = (mode.line, "`policies.signing` needs a `trust_store`, or no policy can be verified".into());
    match keys.trust_store {
        None if is_enforced => return Err(cause),
        None => notes.push(cause),
        Some(_) => {}
    }
    Ok(keys.trust_store.map(|it| Signing {
        is_enforced,
        trust_store: folder.join(it),
        profile_warning: None,
    }))
}

fn env_inject(
    written: &Spanned<std::collections::BTreeMap<String, String>>,
    notes: &mut Notes,
) -> Result<Vec<Vec<u8>>, Fault> {
    let variables = check_names(&written.value).map_err(|cause| (written.line, cause.to_string()))?;
    let is_missing = |file: &[u8]| file.starts_with(b"/") && !agentsh_base::path::path(file).exists();
    if environment::get(&variables, "BASH_ENV").is_some_and(is_missing) {
        notes.push(inert((written.line, "sandbox.env_inject.BASH_ENV", "there is no such file")));
    }
    Ok(variables)
}

fn blocklist(Seccomp { syscalls, blocked_socket_families, .. }: Seccomp) -> Result<Blocklist, Fault> {
    let mut list = Blocklist { on_block: syscalls.on_block.0, ..Blocklist::default() };
    if let Some(action) = syscalls.default_action.filter(|it| !it.value.eq_ignore_ascii_case("allow")) {
        return Err((action.line, "`default_action` can only be `allow`".to_owned()));
    }
    if let Some(blocked) = syscalls.block {
        (list.syscalls, list.unless_confined) = (blocked.values().copied().collect(), Vec::new());
    }
    if let Some(Spanned { value: allowed, line, .. }) = syscalls.allow {
        if let Some(call) = allowed.values().find(|call| !call.can_be_allowed()) {
            return Err((
                line,
                format!("`{}` would lead around the policy and cannot be allowed", call.name()),
            ));
        }
        for calls in [&mut list.syscalls, &mut list.unless_confined] {
            calls.retain(|call| !allowed.values().any(|listed| listed == call));
        }
    }
    if let Some(families) = blocked_socket_families {
        list.families = families.0.iter().map(|entry| (entry.family.0, entry.action.0)).collect();
    }
    Ok(list)
}
