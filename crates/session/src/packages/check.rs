//! The check of one held command, from its first names to its verdict.

use std::collections::{HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::sync::Arc;

use agentsh_audit::{Event, EventKind};
use agentsh_base::text::lossy;
use agentsh_broker::{Candidate, Record, Subject, Vetted};
use agentsh_packages::resolve::{DaemonMessage, Resolution, ResolverMessage};
use agentsh_packages::{CheckReport, CheckScope, Depth, Install, Objection, Package};
use agentsh_policy::packages::Action;
use agentsh_policy::{Decision, Policy, Rule};
use serde_json::Value;
use tokio::time::Instant;

use super::resolver::{Pass, ResolverEvent, ResolverProcess};
use super::{Gate, broken};
use crate::events::{Recorder, verdict};
use crate::session::Session;

/// A build's requirements may need building in turn, but not without end.
const MAX_DEPTH: usize = 8;
const MAX_RESOLVERS: usize = 128;
const DETAILS_IN_AN_EVENT: usize = 200;
const PACKAGES_IN_A_QUESTION: usize = 30;

#[derive(Clone, Copy, PartialEq, Eq)]
enum CheckStage {
    /// Only a block counts, since all else will come up again.
    Named,
    /// A package's code is about to run. Warnings can wait.
    Building,
    Resolved,
}

pub struct InstallCheck {
    gate: Arc<Gate>,
    session: Arc<Session>,
    policy: Arc<Policy>,
    candidate: Candidate,
    install: Install,
    recorder: Recorder,
    depth: usize,
    /// Each rule with a package that a person has let past it.
    approved: HashSet<(String, String)>,
    warnings: String,
}

impl InstallCheck {
    /// `within` is the resolver that the candidate belongs to, if any.
    pub fn new(
        gate: Arc<Gate>,
        session: Arc<Session>,
        candidate: Candidate,
        install: Install,
        within: Option<&Pass>,
    ) -> Self {
        let mut recorder = session.recorder.clone();
        recorder.command_id.clone_from(within.map_or(&candidate.command, |pass| &pass.command));
        let (policy, depth) = (Arc::clone(&gate.live.read()), within.map_or(1, |pass| pass.depth + 1));
        Self {
            gate,
            session,
            policy,
            candidate,
            install,
            recorder,
            depth,
            approved: HashSet::new(),
            warnings: String::new(),
        }
    }

    /// `known` is what the same command was last found to install.
    pub async fn hold(mut self, known: Option<Arc<Resolution>>) -> Vetted {
        if self.depth > MAX_DEPTH || self.gate.resolvers.lock().len() >= MAX_RESOLVERS {
            return broken("Too many installs are being checked at once.");
        }
        let (resolution, refusal) = match known {
            Some(known) => (known, None),
            None => match self.resolve().await {
                Ok(resolution) => (Arc::new(resolution), None),
                Err(refusal) => (Arc::default(), Some(*refusal)),
            },
        };
        let refusal = match refusal {
            None => self
                .judge(&resolution.packages, resolution.failure.as_deref(), CheckStage::Resolved)
                .await
                .err()
                .map(|it| *it),
            refusal => refusal,
        };
        if refusal.is_some() {
            // The client will not start, and so cannot say it itself.
            self.warnings += &self.recorder.redactor().redact_str(&resolution.complaint);
        }
        self.gate.memory.lock().note(&self.candidate, &self.install, resolution, refusal.clone());
        Vetted { refusal, warnings: self.warnings }
    }

    async fn resolve(&mut self) -> Result<Resolution, Box<Rule>> {
        let around = (&self.gate, &self.session);
        let started =
            ResolverProcess::start(around, (&self.candidate, &self.install), &self.recorder, self.depth)
                .await;
        let mut named = Vec::new();
        let outcome = match started {
            Ok(mut resolver) => {
                let outcome = self.follow(&mut resolver, &mut named).await;
                resolver.dismiss().await;
                outcome
            }
            Err(cause) => Err(cause),
        };
        outcome.unwrap_or_else(|cause| {
            let failure = Some(format!("the resolver failed ({cause})"));
            Ok(Resolution { packages: named, failure, ..Resolution::default() })
        })
    }

    async fn follow(
        &mut self,
        resolver: &mut ResolverProcess,
        named: &mut Vec<Package>,
    ) -> io::Result<Result<Resolution, Box<Rule>>> {
        let limit = self.gate.checker.config.resolve_timeout();
        let (mut left, mut held, mut built) = (limit, VecDeque::new(), Vec::new());
        loop {
            // The time that a service or a person takes is not the resolver's.
            let began = Instant::now();
            let late =
                |_| io::Error::other(format!("no answer within {}", humantime::format_duration(limit)));
            let heard = tokio::time::timeout(left, resolver.next()).await.map_err(late)??;
            left = left.saturating_sub(began.elapsed());
            let judged = match heard {
                ResolverEvent::Build((folder, release)) => {
                    held.push_back(release);
                    resolver.tell(&DaemonMessage::Identify(folder)).await.map(Ok)?
                }
                ResolverEvent::News(ResolverMessage::Running(arguments)) => {
                    resolver.permit(arguments).await.map(Ok)?
                }
                ResolverEvent::News(ResolverMessage::AtMost(packages)) if self.all_pass(&packages).await => {
                    return Ok(Ok(Resolution { packages, ..Resolution::default() }));
                }
                ResolverEvent::News(ResolverMessage::AtMost(_)) => {
                    resolver.tell(&DaemonMessage::Proceed).await.map(Ok)?
                }
                ResolverEvent::News(ResolverMessage::Named(packages)) => {
                    named.extend_from_slice(&packages);
                    self.judge(&packages, None, CheckStage::Named).await
                }
                ResolverEvent::News(ResolverMessage::Building(mut packages)) => {
                    packages.retain(|package| !built.contains(package));
                    built.extend_from_slice(&packages);
                    let judged = self.judge(&packages, None, CheckStage::Building).await;
                    held.pop_front().filter(|_| judged.is_ok()).map(|release| release.send(()));
                    judged
                }
                ResolverEvent::News(ResolverMessage::Done(resolution)) => {
                    let inner = resolver.pass.refusal.lock().take().filter(|_| resolution.failure.is_some());
                    return Ok(inner.map_or(Ok(resolution), |rule| Err(Box::new(rule))));
                }
            };
            if let Err(refusal) = judged {
                return Ok(Err(refusal));
            }
        }
    }

    /// Whether no rule has anything to say of any of them.
    async fn all_pass(&self, packages: &[Package]) -> bool {
        let (checker, policy, packages) =
            (Arc::clone(&self.gate.checker), Arc::clone(&self.policy), packages.to_vec());
        let checking =
            tokio::task::spawn_blocking(move || checker.check(&policy.packages, &packages, Depth::Full));
        checking.await.is_ok_and(|report| {
            report.action() <= Action::Warn && report.findings.iter().all(|it| it.action == Action::Allow)
        })
    }

    async fn judge(
        &mut self,
        packages: &[Package],
        failure: Option<&str>,
        stage: CheckStage,
    ) -> Result<(), Box<Rule>> {
        let (checker, policy) = (Arc::clone(&self.gate.checker), Arc::clone(&self.policy));
        let is_in_scope = |package: &&Package| package.is_new || checker.config.scope() == CheckScope::All;
        let packages: Vec<Package> = packages.iter().filter(is_in_scope).cloned().collect();
        if packages.is_empty() && failure.is_none() {
            return Ok(());
        }
        let incomplete = failure.map(|cause| checker.incomplete(cause));
        // No service can change the verdict on an install that is blocked for being unknown.
        let is_settled = incomplete.as_ref().is_some_and(|it| it.action == Action::Block);
        let depth = if stage == CheckStage::Named || is_settled { Depth::Names } else { Depth::Full };
        let checking = tokio::task::spawn_blocking(move || checker.check(&policy.packages, &packages, depth));
        let mut report = checking
            .await
            .map_err(|_| Rule::built_in("package-checks", Decision::Deny, "The check was cut short."))?;
        if let Some(incomplete) = incomplete {
            // Versions are missing for that one reason.
            report.unchecked.retain(|other| !other.lacks_versions());
            report.unchecked.insert(0, incomplete);
        }

        let mut outcome = Ok(());
        for mut objection in report.objections() {
            objection.rule.message =
                self.recorder.redactor().redact_str(&objection.rule.message).into_owned();
            let is_waived = self.policy.packages.approval_is_optional
                && !objection.is_failure
                && !self.candidate.observer.has_approver();
            match objection.action {
                Action::Block => {
                    self.record(EventKind::PackageBlocked, &objection, &objection.rule);
                    outcome = outcome.and(Err(Box::new(objection.rule)));
                }
                _ if outcome.is_err() || stage == CheckStage::Named => {}
                Action::Approve if !is_waived => outcome = self.ask(&objection).await,
                _ if stage == CheckStage::Resolved => self.warn(&objection),
                _ => {}
            }
        }
        if stage == CheckStage::Resolved || outcome.is_err() {
            self.conclude(&report, outcome.is_ok());
        }
        outcome
    }

    async fn ask(&mut self, objection: &Objection) -> Result<(), Box<Rule>> {
        let entry = |package: &String| (objection.rule.name.clone(), package.clone());
        let open: Vec<&String> =
            objection.packages.iter().filter(|it| !self.approved.contains(&entry(it))).collect();
        if open.is_empty() {
            return Ok(());
        }
        let (shown, rest) = open.split_at(open.len().min(PACKAGES_IN_A_QUESTION));
        let mut target =
            shown.iter().fold(format!("{}:", self.install.ecosystem().as_str()), |text, it| text + " " + it);
        if !rest.is_empty() {
            // An answer for the session must not hold for another list that starts the same.
            let mut hasher = DefaultHasher::new();
            rest.hash(&mut hasher);
            target += &format!(" and {} more ({:x})", rest.len(), hasher.finish());
        }
        let asking = self.candidate.observer.ask(Record {
            pid: Some(self.candidate.pid),
            program: &self.candidate.program,
            ..Record::new(Subject::Command, "install", target.as_bytes(), &objection.rule)
        });
        let answered = asking.await;
        self.record(
            if answered.permits() { EventKind::PackageApproved } else { EventKind::PackageBlocked },
            objection,
            &answered,
        );
        self.approved.extend(open.into_iter().map(entry));
        if answered.permits() { Ok(()) } else { Err(Box::new(answered)) }
    }

    fn warn(&mut self, objection: &Objection) {
        let line = format!("agentsh: warning: {} (rule={})\n", objection.summary, objection.rule.name);
        // Each build would repeat it.
        if self.install.routine().is_none() || self.gate.memory.lock().is_news(&line) {
            self.warnings += &self.recorder.redactor().redact_str(&line);
            let mut rule = objection.rule.clone();
            rule.decision = Decision::Audit;
            self.record(EventKind::PackageWarning, objection, &rule);
        }
    }

    fn event(&self, kind: EventKind) -> Event {
        let event = self.recorder.event(kind).with("client", self.install.client());
        let (pid, filename) = (Some(self.candidate.pid), lossy(&self.candidate.program));
        Event {
            pid,
            filename,
            operation: "install".to_owned(),
            ..event.with("ecosystem", self.install.ecosystem().as_str())
        }
    }

    /// The recorder masks no text inside a list.
    fn masked(&self, details: impl Iterator<Item = Value>) -> Value {
        let text = Value::from_iter(details.take(DETAILS_IN_AN_EVENT)).to_string();
        serde_json::from_str(&self.recorder.redactor().redact_str(&text)).unwrap_or_default()
    }

    fn record(&self, kind: EventKind, objection: &Objection, rule: &Rule) {
        let event = self.event(kind).with("findings", self.masked(objection.details.iter().cloned()));
        self.recorder
            .record(Event { policy: Some(verdict(rule)), ..event.with("count", objection.details.len()) });
    }

    fn conclude(&self, report: &CheckReport, has_passed: bool) {
        let event = self.event(EventKind::PackageCheckCompleted).with("packages", report.packages);
        let event = event.with("findings", report.findings.len()).with("action", report.action().as_str());
        let unchecked = self.masked(report.unchecked.iter().map(|it| it.to_json()));
        self.recorder.record(event.with("unchecked", unchecked).with("passed", has_passed));
    }
}
