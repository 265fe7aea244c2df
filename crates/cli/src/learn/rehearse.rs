//! Runs one command under a rehearsal, and gathers its events in memory as they happen. What is
//! learned or reported thus does not depend on the log keeping up with a build.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::sync::Arc;

use agentsh_audit::{Event, EventKind, Log};
use agentsh_base::text::plural;
use agentsh_broker::Interception;
use agentsh_policy::rehearsal::Rehearsal;
use agentsh_session::config::Mode;
use agentsh_shell_shim::{Ending, Inherited, inside_session};
use agentsh_tools::learn::{Activity, MAX_ENTRIES};
use agentsh_tools::report::{Denials, Outcome};
use anyhow::{Result, anyhow, bail};
use parking_lot::Mutex;
use serde_json::json;

use crate::args::RunArgs;
use crate::{exec, run, say};

/// How many would-be refusals are kept for the closing summary. More are counted.
const MAX_WAIVED: usize = 100_000;
const RULES_SHOWN: usize = 10;
const TARGETS_SHOWN: usize = 3;
const TARGET_CHARS: usize = 200;

#[derive(Default)]
struct Seen {
    session_id: String,
    record: Activity,
    /// Keyed at random, so that a session cannot make one event pass for another.
    hasher: RandomState,
    file_events: HashSet<u64>,
    objections: Vec<Event>,
    unlisted: usize,
}

impl Seen {
    /// Whether the log should have it. A build opens one header a thousand times, and once will do.
    fn take_in(&mut self, event: &Event, rehearsal: Rehearsal) -> bool {
        if event.kind == EventKind::SessionCreated {
            self.session_id.clone_from(&event.session_id);
        }
        if rehearsal == Rehearsal::Learn {
            self.record.add(event);
        }
        let is_rehearsed =
            event.is_waived() || (rehearsal == Rehearsal::Learn && Outcome::of(event) == Outcome::Allowed);
        if is_rehearsed
            && !event.path.is_empty()
            && event.argv.is_empty()
            && self.file_events.len() < MAX_ENTRIES
        {
            let key = self.hasher.hash_one((&event.operation, &event.path, event.is_probe()));
            if !self.file_events.insert(key) {
                return false;
            }
        }
        if rehearsal == Rehearsal::Audit && (event.is_waived() || event.is_refusal()) && !event.is_probe() {
            if self.objections.len() < MAX_WAIVED {
                self.objections.push(event.clone());
            } else {
                self.unlisted += 1;
            }
        }
        true
    }
}

#[derive(Clone)]
pub struct RehearsalLog {
    pub rehearsal: Rehearsal,
    seen: Arc<Mutex<Seen>>,
}

impl RehearsalLog {
    pub fn new(rehearsal: Rehearsal) -> Self {
        Self { rehearsal, seen: Arc::default() }
    }

    pub fn follow(&self, log: &Log) {
        let watch = self.clone();
        log.tap(move |event| watch.seen.lock().take_in(event, watch.rehearsal));
    }

    /// Without the brokers nothing would be recorded, and no secret kept.
    pub fn admit(&self, session: &agentsh_session::SessionInfo) -> Result<()> {
        let mode: Mode = session.mode.parse().map_err(|cause| anyhow!("{cause}"))?;
        if !matches!(mode.interception(), Interception::Notify | Interception::Ptrace) {
            bail!("the mode {} cannot record what a command does; see `agentsh detect`", session.mode);
        }
        Ok(())
    }

    /// With `needs_stdout`, what the command prints there goes to stderr.
    pub fn run(&self, args: RunArgs, caller: &Inherited, needs_stdout: bool) -> Result<Ending> {
        // Handing a descriptor to the command gives up our own.
        let ours = rustix::io::fcntl_dupfd_cloexec(std::io::stdout(), 3)?;
        if needs_stdout {
            rustix::stdio::dup2_stdout(std::io::stderr())?;
        }
        let ending = run::govern(args, caller, Some(self));
        rustix::stdio::dup2_stdout(ours)?;
        ending
    }

    pub fn take_record(&self) -> Activity {
        std::mem::take(&mut self.seen.lock().record)
    }
}

/// Says so if this is a session, whose rules a rehearsal would not lift in any case.
pub fn is_barred() -> bool {
    let is_inside = inside_session();
    if is_inside {
        say("a session cannot start another that only records (rule=self-protection)");
    }
    is_inside
}

/// `agentsh run --audit`.
pub fn audit(args: RunArgs, caller: &Inherited) -> Result<i32> {
    if is_barred() {
        return Ok(126);
    }
    let (watch, json, quiet) = (RehearsalLog::new(Rehearsal::Audit), args.json, args.quiet);
    let ending = watch.run(args, caller, json)?;
    let Seen { session_id, objections, unlisted, .. } = std::mem::take(&mut *watch.seen.lock());
    let (waived, denied): (Vec<_>, Vec<_>) = agentsh_tools::report::denials(objections.iter())
        .into_iter()
        .partition(|it| it.outcome == Outcome::WouldDeny);
    if json {
        crate::print_json(&json!({
            "format_version": 1, "session_id": session_id, "exit_code": ending.code,
            "would_deny": waived, "denied": denied, "unlisted": unlisted,
        }))?;
        std::io::stdout().flush()?;
    } else if !quiet {
        summarise(&waived, unlisted, &session_id);
    }
    Ok(exec::status(ending))
}

fn summarise(waived: &[Denials], unlisted: usize, session_id: &str) {
    let total = waived.iter().map(|it| it.targets.len()).sum::<usize>() + unlisted;
    if total == 0 {
        return say("audit: nothing went ahead that the policy would have refused");
    }
    for Denials { rule, source, targets, .. } in waived.iter().take(RULES_SHOWN) {
        for it in targets.iter().take(TARGETS_SHOWN) {
            let target: String = it.target.chars().take(TARGET_CHARS).collect();
            say!("would deny {} {target} (rule={rule}) [{source}]", it.operation);
        }
    }
    let total = plural(total, "operation");
    say!("audit: {total} went ahead that the policy would have refused; see `agentsh report {session_id}`");
}
