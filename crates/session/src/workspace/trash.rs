//! The trash, as the daemon tends it and as a session may use it. All of it is done with the rights
//! of the session's user.

use std::sync::Arc;

use agentsh_audit::{Event, EventKind};
use agentsh_base::path::path;
use agentsh_base::text::{lossy, printable_name};
use agentsh_policy::files::{Anyone, Ops};
use agentsh_quarantine::{Entry, Eviction, Filter, Missed, NodeKind, Reason, Restore, Summary, short_id};

use crate::Error;
use crate::events::verdict;
use crate::policies::as_user;
use crate::session::Session;

/// A command hears of this many files, or evicted steps. The log has more.
const TOLD: usize = 3;
const LOGGED: usize = 1000;

impl Session {
    fn in_trash<T: Send>(
        &self,
        work: impl FnOnce() -> agentsh_quarantine::Result<T> + Send,
    ) -> Result<T, Error> {
        let outcome = as_user(&self.owner, || Ok(work())).map_err(Error::io("act as the session's user"))?;
        outcome.map_err(|error| Error::Invalid(error.to_string()))
    }

    /// Closes a command's share of the trash: when its first process ends, and `for_good` when its
    /// last does. Returns the lines that tell what is lost for good, if anything is.
    pub async fn finish_batch(self: &Arc<Self>, command: &str, for_good: bool) -> String {
        let overlay = self.files.overlay.clone().filter(|overlay| overlay.has_batch(command));
        let in_broker = self.files.batches.has(command);
        if overlay.is_none() && !in_broker {
            return String::new();
        }
        let (session, command) = (Arc::clone(self), command.to_owned());
        let finishing = tokio::task::spawn_blocking(move || {
            let brokers = || session.in_trash(|| Ok(session.files.batches.finish(&command, for_good))).ok();
            let shares = [
                overlay.map(|overlay| overlay.finish(&command, for_good)),
                in_broker.then(brokers).flatten(),
            ];
            let mut whole = Summary::default();
            for share in shares.into_iter().flatten() {
                whole.cost += share.cost;
                whole.missed.extend(share.missed);
                whole.evictions.extend(share.evictions);
            }
            for Missed { path, why } in whole.missed.iter().take(LOGGED) {
                let event =
                    session.recorder.event(EventKind::TrashMissed).with("reason", serde_json::json!(why));
                session.recorder.record(Event { path: lossy(path), command_id: command.clone(), ..event });
            }
            session.record_evictions(&whole.evictions);
            whole.evictions.extend(session.sweep_trash());
            tell(&whole, session.files.trash.settings().quota)
        });
        finishing.await.unwrap_or_default()
    }

    /// Evicts what is past the TTL or the quota, or fills a disk, and records that.
    pub fn sweep_trash(&self) -> Vec<Eviction> {
        let evictions = self.in_trash(|| self.files.trash.sweep()).unwrap_or_else(|error| {
            self.recorder.record(self.recorder.event(EventKind::TrashError).with("error", error.to_string()));
            Vec::new()
        });
        self.record_evictions(&evictions);
        evictions
    }

    fn record_evictions(&self, evictions: &[Eviction]) {
        for it in evictions {
            let event = self.recorder.event(EventKind::TrashEvicted).with("reason", it.reason.to_string());
            let event = event.with("session", it.session.as_str()).with("command", it.command.as_str());
            self.recorder.record(event.with("entries", it.entries).with("bytes", it.bytes));
        }
    }

    /// An earlier session may have had the same id.
    fn has_deleted(&self, entry: &Entry) -> bool {
        entry.session == self.id && entry.workspace == self.workspace && entry.kept_at >= self.created
    }

    /// A restore makes a file, so it needs what making that file would need.
    fn judge_restore(&self, entry: &Entry) -> Result<(), Error> {
        let (files, target) = (&self.policy.files, entry.path.as_slice());
        let mut rule = match entry.kind {
            NodeKind::Folder => files.decide(target, Ops::MKDIR, &Anyone),
            NodeKind::Symlink => files.symlink(target, &Anyone),
            _ => files.decide(target, Ops::MKFILE, &Anyone),
        };
        if path(target).symlink_metadata().is_ok_and(|there| !there.is_dir()) {
            rule = rule.and(files.decide(target, Ops::MODIFY, &Anyone));
        }
        // No broker sees what comes back, so it must not put a config and a repository together.
        if let Some(config) = crate::autorun::config_completed_by(path(target)) {
            rule = rule.and(files.decide(&config, Ops::MKFILE, &agentsh_policy::files::Unjudged(&Anyone)));
        }
        if rule.permits() {
            return Ok(());
        }
        let event = Event {
            path: lossy(target),
            policy: Some(verdict(&rule.unredirected())),
            ..self.recorder.event(EventKind::FileRestored)
        };
        self.recorder.record(event);
        Err(Error::Invalid(format!(
            "denied restore {} (rule={}) [{}]",
            printable_name(target),
            rule.name,
            rule.origin
        )))
    }
}

/// What a command is told of the trash. An entry that has reached its TTL is no news.
fn tell(Summary { cost, missed, evictions, .. }: &Summary, quota: u64) -> String {
    let evicted: Vec<_> = evictions.iter().filter(|it| it.matters && it.reason != Reason::Ttl).collect();
    let mut lines = Vec::new();
    for Missed { path, why } in missed.iter().take(TOLD) {
        lines.push(format!("undo cannot bring back {}: {why}", printable_name(path)));
    }
    lines.extend(
        (missed.len() > TOLD).then(|| format!("nor {} more; see `agentsh changes`", missed.len() - TOLD)),
    );
    for Eviction { command, entries, bytes, reason, .. } in evicted.iter().take(TOLD) {
        let cause = if *reason == Reason::Space { "the disk is full" } else { "the trash is over its quota" };
        let (step, files) =
            (printable_name(short_id(command).as_bytes()), if *entries == 1 { "entry" } else { "entries" });
        lines.push(format!(
            "{cause}, so {entries} {files} ({bytes} bytes) of step {step} can no longer be brought back"
        ));
    }
    lines.extend(
        (evicted.len() > TOLD).then(|| format!("nor can some of {} more steps", evicted.len() - TOLD)),
    );
    if *cost > quota {
        lines.push(format!(
            "what this command lost ({cost} bytes) is over the trash's quota, and is kept only until the next loss"
        ));
    }
    lines.iter().map(|line| format!("agentsh: {line}\n")).collect()
}

pub fn list_trash(session: &Session) -> Result<Vec<Entry>, Error> {
    let filter = Filter {
        session: Some(session.id.clone()),
        workspace: Some(session.workspace.clone()),
        command: None,
    };
    let mut entries = session.in_trash(|| session.files.trash.list(filter))?;
    entries.retain(|entry| session.has_deleted(entry));
    Ok(entries)
}

pub fn restore(session: &Session, token: &str, force: bool) -> Result<Vec<Entry>, Error> {
    let trash = &session.files.trash;
    let entry = session.in_trash(|| trash.entry(token))?;
    if !session.has_deleted(&entry) {
        return Err(Error::Forbidden("a session may restore only what it has deleted itself"));
    }
    session
        .in_trash(|| trash.plan_restore(&entry))?
        .iter()
        .try_for_each(|entry| session.judge_restore(entry))?;
    let restored = session.in_trash(|| trash.restore(&entry, Restore { dest: None, force }))?;
    session.files.overlay.iter().for_each(|overlay| overlay.refresh());
    let event = session.recorder.event(EventKind::FileRestored).with("token", entry.token.to_string());
    session.recorder.record(Event { path: lossy(&entry.path), ..event.with("entries", restored.len()) });
    Ok(restored)
}
