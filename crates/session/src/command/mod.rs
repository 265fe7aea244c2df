//! One `Exec` call, from its `Start` to its `Exit`. Every way into a session comes through here.

mod agent;
mod apt;
mod background;
mod explanation;
mod journal;
mod masking;
mod messages;
mod probes;
mod pump;
mod reader;
mod request;
mod screen;
mod steps;
mod streams;
mod variables;
mod watch;

use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentsh_audit::{Event, EventKind};
use agentsh_base::text::lossy;
use agentsh_broker::CommandSpec;
use agentsh_quarantine::Label;
use agentsh_supervisor::launch::KeeperEvent;
use tokio::sync::mpsc;
use tokio_stream::Stream;

use self::agent::LiveAgent;
use self::journal::{Journal, printable};
pub use self::messages::*;
pub use self::screen::{Screen, hold_screen};
use self::steps::StepLog;
use self::streams::Streams;
pub use self::streams::open_pty;
use self::watch::Watch;
use crate::engine::{Engine, Peer};
use crate::limits::{self, Allowance, Mark};
use crate::session::{CommandHandle, Session};

const BAD_REQUEST: u32 = 2;
const TIMED_OUT: u32 = 124;
const REFUSED: u32 = 126;
const NOT_STARTED: u32 = 127;
/// How long the output of a command that we ended may wait for its reader.
const LAST_OUTPUT_WAIT: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_secs(300);

pub type Inputs = Pin<Box<dyn Stream<Item = CommandInput> + Send>>;
pub type Outputs = mpsc::Sender<CommandOutput>;

pub struct CommandClient {
    pub peer: Peer,
    /// Its process, if that is on this machine.
    pub pid: Option<u32>,
    pub inputs: Inputs,
    pub outputs: Outputs,
}

impl CommandClient {
    async fn send(&mut self, output: CommandOutput) {
        let _ = self.outputs.send(output).await;
    }
}

fn failure(outcome: CommandOutcome, code: u32, error: impl std::fmt::Display) -> CommandResult {
    CommandResult { outcome, code, error: format!("agentsh: {error}\n"), ..CommandResult::default() }
}

pub async fn run(engine: Arc<Engine>, mut client: CommandClient, start: CommandRequest, files: Vec<OwnedFd>) {
    let (session, is_new) = match engine.session_for(&client.peer, &start).await {
        Ok(found) => found,
        Err(error) => {
            return client
                .send(CommandOutput::Exit(failure(CommandOutcome::NoSession, REFUSED, error).into()))
                .await;
        }
    };
    if is_new {
        for notice in session.describe().notices.into_iter().filter(|notice| !notice.routine) {
            client.send(CommandOutput::Note(format!("agentsh: warning: {}\n", notice.text))).await;
        }
    }
    let journal = Arc::new(Journal::new(
        session.recorder.for_new_command(&start.traceparent),
        Arc::clone(&session.approvals),
        Arc::clone(&session.live),
        start.include_events,
    ));
    let (_active, mark) = (session.limits.attend(), session.limits.mark());
    let notices = if is_new { String::new() } else { session.idle_rules(&start) };
    let (engine, session, began) = (&*engine, &session, Instant::now());
    let (watch, steps, said) = Default::default();
    let mut command = Execution { engine, session, journal, start, began, mark, watch, steps, notices, said };
    let exit = command.execute(&mut client, files).await.unwrap_or_else(|exit| *exit);
    let exit = command.conclude(exit).await;

    // What it left in the background is still its own, and must be watched whether or not the
    // client ever reads the CommandResult.
    let report = async move { client.send(CommandOutput::Exit(exit.into())).await };
    let linger = async {
        if let Some(watch) = &mut command.watch {
            watch.until_empty().await;
        }
        if let Some(steps) = &command.steps {
            steps.close().await;
        }
        command.journal.recorder.record_changes();
        session.finish_batch(&command.journal.recorder.command_id, true).await;
        session.forget_command(&command.journal.recorder.command_id);
        if engine.is_daemon() {
            session.sandbox.prepare();
        }
    };
    tokio::join!(report, linger);
}

struct Execution<'a> {
    engine: &'a Engine,
    session: &'a Arc<Session>,
    journal: Arc<Journal>,
    start: CommandRequest,
    began: Instant,
    mark: Mark,
    watch: Option<Watch>,
    steps: Option<Arc<StepLog>>,
    /// Lines for the caller that are not about refusals.
    notices: String,
    /// The end of its stderr.
    said: String,
}

impl Execution<'_> {
    fn id(&self) -> &str {
        &self.journal.recorder.command_id
    }

    /// Returns the name under which the trash will know the command.
    fn record_start(&self) -> Label {
        let recorder = &self.journal.recorder;
        let event =
            Event { filename: lossy(&self.start.program), ..recorder.event(EventKind::CommandStarted) };
        Label {
            session: self.session.id.clone(),
            command: self.id().to_owned(),
            summary: recorder.record_command(event, &self.start.argv),
            workspace: self.session.workspace.clone(),
            added_folders: self.session.subject.added_folders.clone(),
        }
    }

    /// Either way the result says how the command ended; an error says that it never ran.
    async fn execute(
        &mut self,
        client: &mut CommandClient,
        files: Vec<OwnedFd>,
    ) -> Result<CommandResult, Box<CommandResult>> {
        let (session, start) = (self.session, &self.start);
        let bad_request = |error| failure(CommandOutcome::NotStarted, BAD_REQUEST, error);
        // What a session starts for itself writes back into the session.
        let nested = client.peer.user().is_err();
        let agent = self.engine.config.agent.as_ref().filter(|_| !nested).map(|run| {
            let variables = start.caller.as_ref().map_or(&session.base_environment, |it| &it.environment);
            LiveAgent::attach(run, session, &self.engine.config, variables, &self.journal.recorder)
                .map(Arc::new)
        });
        // This learns which values are hidden, and so must come before any event.
        let prepared = request::prepare(session, &self.engine.config, &client.peer, start);
        let label = Arc::new(self.record_start());
        if let Some(outcome) = client.peer.user().ok().and_then(|_| request::builtin(session, start)) {
            outcome.map_err(bad_request)?;
            self.engine.store_state(session).await.map_err(bad_request)?;
            return Ok(CommandResult::default());
        }
        let request::ReadySpawn { mut spawn, hidden, secrets } = prepared.map_err(bad_request)?;
        let is_attached = start.caller.as_ref().is_some_and(|caller| caller.descriptors.is_some());
        match variables::notice(&session.egress.unannounced(secrets)) {
            notice if is_attached && !notice.is_empty() => client.send(CommandOutput::Note(notice)).await,
            notice => self.notices += &notice,
        }
        let agent = agent.transpose().map_err(|error| failure(CommandOutcome::NotStarted, REFUSED, error))?;
        let denied =
            || CommandResult { outcome: CommandOutcome::Denied, code: REFUSED, ..CommandResult::default() };
        let masked = Some(session.egress.output_secrets()).filter(|it| !nested && !it.current().is_off());
        let mut stdin = start.stdin.clone();
        if let Some(secrets) = masked {
            self.notices +=
                &masking::restore(secrets, &mut spawn, &mut stdin, &self.journal).ok_or_else(denied)?;
        }
        if !request::judge_if_missing(session, &mut spawn, &self.journal) {
            return Err(denied().into());
        }

        let broken = |cause| {
            failure(CommandOutcome::NotStarted, REFUSED, format!("cannot start the command: {cause}"))
        };
        let output_limit = session.limits.values.output_mb.filter(|_| !nested);
        let streams = Streams::new(masked.cloned(), Allowance::new(output_limit));
        let allowance = Arc::clone(&streams.allowance);
        let streams = match start.caller.as_ref().and_then(|caller| caller.descriptors.as_ref()) {
            Some(described) => {
                streams.over_descriptors(described, files, client.pid, &session.owner, &mut spawn)
            }
            None => streams.over_messages(start, &stdin, &session.owner, &client.outputs, &mut spawn),
        };
        let mut streams = streams.map_err(broken)?;
        let (program, directory) = (printable(&lossy(&spawn.program)), printable(&lossy(&spawn.directory)));
        let mut spec =
            CommandSpec { hidden, nested, ..CommandSpec::new(self.journal.clone(), Arc::clone(&label)) };
        if agent.is_some() || request::is_open_ended(start) {
            spec.agent = agent.as_ref().map(|agent| agent.run.spec());
            let steps =
                self.steps.insert(Arc::new(StepLog::new(session, Arc::clone(&self.journal), label, agent)));
            spec.observer = steps.clone();
            spec.steps = Some(steps.clone());
        }
        session.files.refresh().await;
        let files = std::mem::take(&mut streams.files);
        let running =
            session.sandbox.spawn(spawn, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>(), spec).await;
        drop(files);
        let id = self.id().to_owned();
        let watch = self.watch.insert(Watch::new(running.map_err(broken)?, session.limits.pauses()));
        session
            .state
            .lock()
            .commands
            .insert(id.clone(), CommandHandle { kill: Arc::clone(&watch.kill), has_exited: false });

        let pid = match watch.next().await {
            Some(KeeperEvent::Started { pid }) => pid,
            Some(KeeperEvent::NotStarted { bad_directory, errno }) => {
                let cause = std::io::Error::from_raw_os_error(errno);
                return Err(Box::new(match errno {
                    _ if bad_directory => {
                        bad_request(crate::Error::Io { step: format!("enter {directory}"), cause })
                    }
                    _ if self.journal.has_denials() => denied(),
                    // Provisioners take our name beside this status for a broken installation.
                    libc::ENOENT => not_started(format!("{program}: command not found\n")),
                    _ => not_started(format!("{program}: {cause}\n")),
                }));
            }
            _ => return Err(session_ended().into()),
        };
        let (session_id, pid) = (session.id.clone(), pid.cast_unsigned());
        client.send(CommandOutput::Started { command_id: id, session_id, pid }).await;

        let timeout = request::timeout(session, start);
        let notes = (is_attached && self.engine.config.agent.is_none() && request::is_open_ended(start))
            .then_some((&*self.journal, session.id.as_str()));
        let ended = tokio::select! {
            ended = watch.until_exit(client, &streams, notes, timeout.map(|(limit, _)| limit)) => ended,
            () = tend_trash(session) => None,
        };
        session.sandbox.settle_ownership();
        self.steps.iter().for_each(|steps| steps.end());
        self.notices += &session.finish_batch(&self.journal.recorder.command_id, false).await;
        let [stdout, stderr] = tokio::select! {
            totals = streams.finish() => totals,
            () = client.outputs.closed() => Default::default(),
            () = tokio::time::sleep(LAST_OUTPUT_WAIT), if watch.cause.is_some() => Default::default(),
        };
        for (stream, found) in [("stdout", &stdout.redactions), ("stderr", &stderr.redactions)] {
            for (kind, &count) in found {
                let event = self.journal.recorder.event(EventKind::DlpRedacted).with("stream", stream);
                self.journal.recorder.record(event.with("kind", kind.as_str()).with("count", count));
            }
        }
        self.said = lossy(&stderr.tail);
        if !stdout.captured.is_empty() {
            self.notices += &masking::notice(&stdout.captured);
        }
        let Some(ended) = ended else { return Ok(session_ended()) };
        let own = CommandResult {
            code: ended.code.cast_unsigned(),
            signal: ended.signal.unwrap_or(0).cast_unsigned(),
            ..CommandResult::default()
        };
        // It may have handled the signal and exited with 0, but it did not finish.
        let ended_by_us = |cause, error: &str| CommandResult {
            signal: own.signal,
            ..failure(cause, if own.code == 0 { 128 + 15 } else { own.code }, error)
        };
        let exit = match (watch.cause, timeout, output_limit.filter(|_| allowance.is_exceeded())) {
            (Some(CommandOutcome::TimedOut), Some((limit, key)), _) => {
                let limit = limits::spell(limit);
                limits::record(&self.journal.recorder, key, limit.as_str());
                let error = format!("command timed out after {limit} (limit={key})");
                failure(CommandOutcome::TimedOut, TIMED_OUT, error)
            }
            (_, _, Some(limit)) => {
                limits::record(&self.journal.recorder, "max_output_mb", limit);
                ended_by_us(
                    CommandOutcome::Killed,
                    &format!("the command reached its limit max_output_mb: {limit}"),
                )
            }
            (Some(cause), ..) => ended_by_us(cause, "command killed"),
            (None, ..) => match stdout.failure.or(stderr.failure) {
                // The command's own write went into our pipe, so it could not know.
                Some(cause) => failure(
                    CommandOutcome::Finished,
                    own.code.max(1),
                    format!("cannot write the command's output: {cause}"),
                ),
                None => own,
            },
        };
        Ok(CommandResult {
            stdout_total_bytes: stdout.bytes,
            stderr_total_bytes: stderr.bytes,
            cpu_user_ms: ended.user_ms,
            cpu_system_ms: ended.system_ms,
            memory_peak_kb: ended.peak_kb,
            ..exit
        })
    }

    /// Records how the command ended, and adds what the journal knows.
    async fn conclude(&self, mut exit: CommandResult) -> CommandResult {
        let recorder = &self.journal.recorder;
        if let Some(handle) = self.session.state.lock().commands.get_mut(self.id()) {
            handle.has_exited = true;
        }
        exit.duration_ms = self.began.elapsed().as_millis() as u64;
        if matches!(exit.outcome, CommandOutcome::TimedOut | CommandOutcome::Killed) {
            recorder.record(recorder.event(EventKind::CommandKilled).with("reason", exit.cause()));
        }
        recorder.record_changes();
        let finished = recorder
            .event(EventKind::CommandFinished)
            .with("exit_code", exit.code)
            .with("duration_ms", exit.duration_ms);
        let finished =
            finished.with("cpu_user_ms", exit.cpu_user_ms).with("cpu_system_ms", exit.cpu_system_ms);
        recorder.record(finished.with("memory_peak_kb", exit.memory_peak_kb));

        tracing::debug!(session = self.session.id, command = self.id(), code = exit.code, "command ended");
        exit.error += &self.session.limits.reached_since(self.mark, recorder);

        let mut entries = self.journal.take();
        // A refusal that the caller has been told of is in the log, even if we are killed next.
        if entries.counts.blocked > 0
            && let Err(error) = self.engine.flush().await
        {
            exit.error += &format!("agentsh: warning: {error}\n");
        }
        exit.error = recorder.redactor().redact_str(&exit.error).into_owned();
        // What explains a failure comes last.
        let said = if exit.code == 0 { "" } else { &self.said };
        entries.denials.extend(probes::fatal(entries.probes, said));
        let mut note =
            self.notices.clone() + &entries.notes + &journal::note(&entries.denials, &self.session.id);
        let can_change_user = self.session.owner.uid == 0 || self.session.sandbox.has_setuid();
        if let Some(name) = entries.powerless.filter(|_| exit.code != 0 && !can_change_user) {
            note += &format!(
                "agentsh: {name} is allowed, but no_new_privs keeps every program in this session from gaining privileges \
                 (rule=no-capabilities); it works in a session of root's daemon under the policy agent-disposable, \
                 for a user who may run any command without a password\n"
            );
        } else if self.session.owner.uid == 0 && entries.denials.is_empty() {
            note.extend(explanation::missing_capability(said));
        }
        CommandResult {
            command_id: self.id().to_owned(),
            session_id: self.session.id.clone(),
            note,
            denials: entries.denials,
            events: entries.events,
            counts: Some(entries.counts),
            ..exit
        }
    }
}

/// Keeps the trash within its quota while a command goes on for long. It never returns.
async fn tend_trash(session: &Arc<Session>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let session = Arc::clone(session);
        let _ = tokio::task::spawn_blocking(move || session.sweep_trash()).await;
    }
}

fn not_started(error: String) -> CommandResult {
    CommandResult {
        outcome: CommandOutcome::NotStarted,
        code: NOT_STARTED,
        error,
        ..CommandResult::default()
    }
}

fn session_ended() -> CommandResult {
    failure(CommandOutcome::Killed, 128 + 9, "the session has ended, and this command with it")
}
