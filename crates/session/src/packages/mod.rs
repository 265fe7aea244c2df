//! Joins a session's exec broker to the package checks.
//!
//! The broker's thread only waits here. The work is done on the runtime, with the daemon's own rights.

mod cache;
mod check;
mod resolver;

use std::collections::HashMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use agentsh_broker::{Candidate, LivePolicy, Vetted, Vetter};
use agentsh_packages::{CheckScope, Checker, Install};
use agentsh_policy::{Decision, Notice, Rule};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use self::cache::CheckCache;
use self::check::InstallCheck;
use self::resolver::Pass;
use crate::session::{DaemonContext, Session};

/// How soon a check notices that its process has gone.
const PATIENCE: Duration = Duration::from_millis(50);

pub struct Packages(Arc<Gate>);

struct Gate {
    checker: Arc<Checker>,
    live: LivePolicy,
    session: OnceLock<(Weak<Session>, Handle)>,
    /// The resolvers that are running, by the id of their command. Only the daemon gives out ids, and
    /// a process cannot leave its command, so none can pass for a resolver's.
    resolvers: Mutex<HashMap<String, Arc<Pass>>>,
    memory: Mutex<CheckCache>,
}

/// For when the check itself breaks down, which no setting makes a reason to go on.
fn broken(why: &str) -> Vetted {
    Vetted { refusal: Some(Rule::built_in("package-checks", Decision::Deny, why)), ..Vetted::default() }
}

impl Packages {
    pub fn new(around: &DaemonContext<'_>, live: &LivePolicy, notices: &mut Vec<Notice>) -> Self {
        let (checker, policy) = (Arc::clone(&around.config.packages), Arc::clone(&live.read()));
        let mut idle = |rule: &Rule, why: &str| {
            let text = format!("{}: rule {}: {why}", rule.origin, rule.name);
            let is_preset = rule.origin.built_in || policy.packages.approval_is_optional;
            notices.push(Notice { routine: is_preset, ..Notice::warning(text) });
        };
        match policy.packages.written().first() {
            Some(first) if checker.config.scope() == CheckScope::None => {
                idle(&first.rule, "the config turns package checks off, so no package rule applies");
            }
            Some(_) => checker.idle_rules(&policy.packages).into_iter().for_each(|(rule, provider)| {
                let unchecked = format!("what only the provider {provider} reports");
                idle(rule, &format!("{unchecked} is not checked, since that is not in use"));
            }),
            None => {}
        }
        notices.extend(checker.config.lost_list().map(Notice::gap));
        let (session, resolvers, memory) = Default::default();
        Self(Arc::new(Gate { checker, live: Arc::clone(live), session, resolvers, memory }))
    }

    pub fn vetter(&self) -> Option<Arc<dyn Vetter>> {
        (self.0.checker.config.scope() != CheckScope::None).then(|| Arc::new(Self(Arc::clone(&self.0))) as _)
    }

    /// Called in the runtime's context, before the session's first command.
    pub fn attach(&self, session: &Arc<Session>) {
        self.0.session.get_or_init(|| (Arc::downgrade(session), Handle::current()));
    }
}

impl Gate {
    fn is_on(&self) -> bool {
        self.checker.config.is_demanded() || !self.live.read().packages.written().is_empty()
    }

    fn wait(
        &self,
        work: impl Future<Output = Vetted> + Send + 'static,
        is_wanted: &dyn Fn() -> bool,
    ) -> Vetted {
        let Some((_, runtime)) = self.session.get() else { return broken("The session has not started.") };
        let (sender, outcome) = mpsc::channel();
        let task = runtime.spawn(async move { sender.send(work.await).is_ok() });
        loop {
            match outcome.recv_timeout(PATIENCE) {
                Ok(vetted) => return vetted,
                Err(RecvTimeoutError::Timeout) if is_wanted() => {}
                Err(_) => {
                    task.abort();
                    return broken("The check was cut short.");
                }
            }
        }
    }
}

impl Vetter for Packages {
    fn concerns(&self, program: &[u8], argv: &[Vec<u8>]) -> bool {
        (Install::is_python(program) && !self.0.resolvers.lock().is_empty())
            || (Install::recognise(program, argv).is_some() && self.0.is_on())
    }

    fn vet(&self, candidate: Candidate, is_wanted: &dyn Fn() -> bool) -> Vetted {
        let gate = &self.0;
        let pass = gate.resolvers.lock().get(&candidate.command).cloned();
        let install = Install::recognise(&candidate.program, &candidate.argv);
        let install = match (install.and_then(|it| it.given(&candidate.environment)), &pass) {
            (Some(install), Some(pass)) if !install.is_environment() && pass.covers(&install) => {
                return Vetted::default();
            }
            (Some(install), Some(pass)) if install.is_environment() => {
                let admitted =
                    gate.wait(Arc::clone(pass).admit_build(candidate.directory.clone()), is_wanted);
                if admitted.refusal.is_some() {
                    return admitted;
                }
                install
            }
            (Some(install), _) if gate.is_on() => install,
            (None, Some(pass)) => {
                return gate.wait(Arc::clone(pass).admit_build(candidate.directory), is_wanted);
            }
            _ => return Vetted::default(),
        };
        let known = match CheckCache::recall(&gate.memory, &candidate, &install) {
            cache::Recalled::Verdict(refusal) => return Vetted { refusal, ..Vetted::default() },
            cache::Recalled::Packages(known) => known,
        };
        let Some(session) = gate.session.get().and_then(|(session, _)| session.upgrade()) else {
            return broken("The session has ended.");
        };
        let install_check = InstallCheck::new(Arc::clone(gate), session, candidate, install, pass.as_deref());
        let vetted = gate.wait(install_check.hold(known), is_wanted);
        if let Some((pass, rule)) = pass.zip(vetted.refusal.clone()) {
            *pass.refusal.lock() = Some(rule);
        }
        vetted
    }
}
