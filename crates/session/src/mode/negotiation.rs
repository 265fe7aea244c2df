//! Starts a session's sandbox in the fastest mode that keeps every rule, or else the strongest that the
//! config allows and the host really has.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use agentsh_broker::{Api, BrokerSpec, LivePolicy, Vetter};
use agentsh_landlock::{Ruleset, SessionPaths, Version};
use agentsh_policy::Notice;
use agentsh_supervisor::{Helpers, Sandbox, SandboxSpec};

use super::{Mode, gaps, sudo};
use crate::Error;
use crate::config::Config;
use crate::limits::Limiter;
use crate::network::SessionEgress;
use crate::workspace::{Mounting, Prepared, SessionFiles, WorkspaceSpec, may_mount, start_with_view};

/// `ptrace` ranks above `landlock`, but enforces the same and is slower.
const PREFERENCE: [Mode; 5] = [Mode::Full, Mode::Landlock, Mode::Ptrace, Mode::LandlockOnly, Mode::Minimal];

/// A host does not lose its brokers while we run, so a later failure is no reason to go without.
static HAS_HAD_BROKERS: AtomicBool = AtomicBool::new(false);

/// What a sandbox is started with, whatever its mode.
pub struct SandboxInputs<'a> {
    pub config: &'a Config,
    pub spec: &'a WorkspaceSpec,
    pub live: &'a LivePolicy,
    pub egress: &'a Arc<SessionEgress>,
    pub limiter: &'a Limiter,
    pub api: Arc<dyn Api>,
    pub vetter: Option<Arc<dyn Vetter>>,
}

pub struct Negotiated {
    pub mode: Mode,
    pub layers: Vec<&'static str>,
    pub notices: Vec<Notice>,
    // It ends its processes before their overlay goes.
    pub sandbox: Sandbox,
    pub files: SessionFiles,
}

enum StartFailure {
    NoOverlay(String),
    /// The host lacks something else that the mode needs.
    Lacks(String),
    /// No other mode is tried: a fault of ours must not make a session laxer.
    Failed(Error),
}

impl<E: Into<Error>> From<E> for StartFailure {
    fn from(error: E) -> Self {
        match error.into() {
            Error::Sandbox(agentsh_supervisor::Error::Unavailable(cause)) => Self::Lacks(cause),
            other => Self::Failed(other),
        }
    }
}

pub fn require_whole(notices: &[Notice], config: &Config) -> Result<(), Error> {
    match notices.iter().find(|notice| notice.degrades && !config.allow_degraded) {
        Some(gap) => Err(Error::Unsupported(format!("{}, and sandbox.allow_degraded is false", gap.text))),
        None => Ok(()),
    }
}

impl SandboxInputs<'_> {
    pub fn settle(&self) -> Result<Negotiated, Error> {
        let config = self.config;
        let (needs_overlay, enabled) = (self.needs_overlay(), config.fuse.enabled.map(|flag| flag.0.0));
        let no_overlay =
            |why, cause| Error::Unsupported(format!("{why} needs the FUSE overlay, and {cause}"));
        let candidates = match (config.mode.0, needs_overlay) {
            (Some(mode), Some(why)) if mode != Mode::Full => {
                return Err(no_overlay(why, format!("the mode is `{}`", mode.name())));
            }
            (Some(mode), _) => &[mode][..],
            (None, Some(why)) if enabled == Some(false) => {
                return Err(no_overlay(why, "sandbox.fuse.enabled is false".to_owned()));
            }
            (None, Some(_)) => &PREFERENCE[..1],
            (None, None) => {
                // Of the two modes that this minimum leaves, `full` is the faster.
                let is_fastest = || config.minimum_mode == Mode::Ptrace && may_mount();
                &PREFERENCE[usize::from(!enabled.unwrap_or_else(is_fastest))..]
            }
        };

        let mut unmounted = None;
        let mut misses: Vec<(Mode, String)> = Vec::new();
        let mut barred = None;
        for &mode in candidates {
            if misses.iter().any(|(tried, _)| tried.interception() == mode.interception()) {
                continue;
            }
            if let Some(why) = self.bar(mode) {
                barred = Some(why);
                continue;
            }
            match (self.attempt(mode, &explain(&misses)), needs_overlay) {
                (Ok(mut settled), _) => {
                    HAS_HAD_BROKERS.fetch_or(mode.has_brokers(), Ordering::Relaxed);
                    settled.notices.extend(unmounted.map(|cause| {
                        let name = mode.name();
                        let text =
                            format!("this session has no FUSE overlay, so it runs in `{name}` mode: {cause}");
                        Notice { routine: enabled.is_none(), ..Notice::warning(text) }
                    }));
                    return Ok(settled);
                }
                (Err(StartFailure::NoOverlay(cause)), Some(why)) => return Err(no_overlay(why, cause)),
                (Err(StartFailure::NoOverlay(cause)), None) => unmounted = Some(cause),
                (Err(StartFailure::Lacks(cause)), _) => misses.push((mode, cause)),
                (Err(StartFailure::Failed(error)), _) => return Err(error),
            }
        }
        let reasons =
            barred.into_iter().chain(unmounted).chain((!misses.is_empty()).then(|| explain(&misses)));
        Err(Error::Unsupported(format!("no session can start: {}", reasons.collect::<Vec<_>>().join("; "))))
    }

    /// Why the session must have the overlay, if it must.
    fn needs_overlay(&self) -> Option<&'static str> {
        let config = self.config;
        let is_asked_for = config.fuse.enabled.is_some_and(|flag| flag.0.0) && !config.fuse.deferred.0.0;
        [
            (self.spec.review, "--review"),
            (config.mode.0 == Some(Mode::Full), "`full` mode"),
            (config.minimum_mode == Mode::Full, "minimum_security_mode"),
            (is_asked_for && !config.allow_degraded, "sandbox.fuse.enabled, without allow_degraded,"),
        ]
        .into_iter()
        .find_map(|(applies, why)| applies.then_some(why))
    }

    /// Why `mode` would not do, if it would not.
    fn bar(&self, mode: Mode) -> Option<String> {
        let config = self.config;
        if mode < config.minimum_mode {
            return Some(format!("minimum_security_mode is `{}`", config.minimum_mode.name()));
        }
        let has_fallen = config.mode.0.is_none() && HAS_HAD_BROKERS.load(Ordering::Relaxed);
        [
            (config.rehearsal.is_some(), "an audit needs a mode that sees system calls"),
            (has_fallen, "earlier sessions had a stronger mode"),
            (
                mode == Mode::Minimal && config.fuse.expects_soft_delete(),
                "`minimal` mode cannot keep deletes",
            ),
        ]
        .into_iter()
        .find_map(|(applies, why)| (applies && !mode.has_brokers()).then(|| why.to_owned()))
    }

    /// `misses` says why no stronger mode was had.
    fn attempt(&self, mode: Mode, misses: &str) -> Result<Negotiated, StartFailure> {
        let (config, spec) = (self.config, self.spec);
        let trash = config.fuse.trash(spec.owner.uid);
        let has_setuid = spec.policy.sudo && sudo::can_work(&spec.owner, mode);
        // Only Landlock keeps `/proc` from the opens that fanotify takes over, and only under `no_new_privs`
        // can a launcher enter that layer.
        let wants_fanotify =
            !has_setuid && config.uses_fanotify && config.rehearsal.is_none() && Version::proved()?.is_ok();
        let (files, Prepared { helpers, mount, top, shows_trash }) = if mode == Mode::Full {
            let mounting = Mounting::begin(spec, &trash, wants_fanotify)
                .map_err(|cause| StartFailure::NoOverlay(cause.to_string()))?;
            let (overlay, prepared) =
                mounting.finish().map_err(|cause| StartFailure::NoOverlay(cause.to_string()))?;
            (SessionFiles::new(config, spec, Some(overlay))?, prepared)
        } else {
            let files = SessionFiles::new(config, spec, None)?;
            let helpers = if mode == Mode::Landlock {
                start_with_view(spec, wants_fanotify)?
            } else {
                Helpers::start(None)?.0
            };
            let prepared = files.prepare_plain(spec, helpers)?;
            (files, prepared)
        };

        let mut notices = Vec::from_iter(gaps::headline(mode, misses));
        let ruleset = match (mode, Version::proved()?) {
            (Mode::Minimal, _) => {
                notices.extend(gaps::of_minimal(&spec.policy, self.vetter.is_some()));
                None
            }
            (Mode::LandlockOnly, Ok(version)) => Some(self.stand_alone(version, &mut notices)?),
            (Mode::LandlockOnly, Err(cause)) => return Err(StartFailure::Lacks(cause.to_owned())),
            (_, Ok(version)) => {
                Some(agentsh_landlock::floor(version, &spec.policy.files, top.as_ref().map(AsFd::as_fd))?)
            }
            (_, Err(cause)) => {
                let text = format!("the brokers enforce every rule, but have no floor under them: {cause}");
                notices.push(Notice { routine: true, ..Notice::warning(text) });
                None
            }
        };
        drop(top);
        require_whole(&notices, config)?;
        let layers = [
            ("seccomp", matches!(mode, Mode::Full | Mode::Landlock)),
            ("ptrace", mode == Mode::Ptrace),
            ("static-filter", mode == Mode::LandlockOnly),
            ("proxy", mode.has_brokers()),
            ("landlock", ruleset.is_some()),
            ("fanotify", helpers.has_fanotify()),
            ("fuse", mount.is_some()),
            ("dlp", !self.egress.output_secrets().current().is_off()),
        ];
        let layers = layers.into_iter().filter_map(|(name, is_on)| is_on.then_some(name));
        let spec = SandboxSpec {
            interception: mode.interception(),
            scoped: ruleset.as_ref().is_some_and(|ruleset| ruleset.scoped),
            ruleset: ruleset.map(|ruleset| ruleset.descriptor),
            cgroups: self.limiter.entry_files()?,
            broker: BrokerSpec {
                vetter: self.vetter.clone(),
                policy: Arc::clone(self.live),
                egress: self.egress.clone(),
                owner: spec.owner.clone(),
                has_setuid,
                blocklist: config.blocklist.clone(),
                batches: Arc::clone(&files.batches),
                callers: Arc::clone(&spec.callers),
                mount,
                shows_trash,
                api: Arc::clone(&self.api),
            },
        };
        let sandbox = Sandbox::start(helpers, spec)?;
        Ok(Negotiated {
            mode,
            layers: layers.chain(self.limiter.layers()).collect(),
            notices,
            sandbox,
            files,
        })
    }

    fn stand_alone(&self, version: Version, notices: &mut Vec<Notice>) -> Result<Ruleset, Error> {
        let policy = &self.spec.policy;
        let session_paths = SessionPaths {
            workspace: &self.spec.folder,
            proxy_port: self.egress.proxy_port().map_err(Error::io("start the session's proxy"))?,
            api_ports: &api_ports().map_err(Error::io("learn which ports agentsh listens on"))?,
        };
        crate::home::consult_ledger(policy, self.spec.owner.uid);
        let (ruleset, shortfall) = agentsh_landlock::alone(version, policy, &session_paths)?;
        notices.extend(gaps::of_landlock_only(policy, self.vetter.is_some(), version, &shortfall));
        Ok(ruleset)
    }
}

fn explain(misses: &[(Mode, String)]) -> String {
    let reasons =
        misses.iter().map(|(mode, cause)| format!("`{}` mode is unavailable ({cause})", mode.name()));
    reasons.collect::<Vec<_>>().join("; ")
}

/// Those of every daemon in this network namespace, each of which marks its port with a socket.
fn api_ports() -> std::io::Result<Vec<u16>> {
    let sockets = std::fs::read("/proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    Ok(sockets.lines().filter_map(|line| line.rsplit_once(" @agentsh-api:")?.1.parse().ok()).collect())
}
