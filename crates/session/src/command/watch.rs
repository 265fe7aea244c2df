//! Follows a running command: passes signals on, and ends it when it should end.

use std::sync::Arc;
use std::time::Duration;

use agentsh_supervisor::launch::{Exit, KeeperEvent};
use agentsh_supervisor::{Recipients, Running};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tokio_stream::StreamExt;

use super::journal::{self, Journal};
use super::streams::Streams;
use super::{CommandClient, CommandInput, CommandOutcome, CommandOutput};

/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
/// A process may fork between our look and our signal, so SIGKILL repeats until none is left.
const KILL_INTERVAL: Duration = Duration::from_millis(20);
/// Lets the refused program print its own error first.
const NOTE_DELAY: Duration = Duration::from_millis(30);
const FLUSH_WAIT: Duration = Duration::from_millis(500);
const CANCELS: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT];

pub struct Watch {
    running: Running,
    pub kill: Arc<Notify>,
    /// Why we ended it, if we did.
    pub cause: Option<CommandOutcome>,
    /// When to signal all that is left.
    next_kill: Option<Instant>,
    is_empty: bool,
    /// A SIGSTOP is taken to be the CPU limit's.
    is_throttled: bool,
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

impl Watch {
    pub fn new(running: Running, is_throttled: bool) -> Self {
        Self { running, kill: Arc::default(), cause: None, next_kill: None, is_empty: false, is_throttled }
    }

    /// The keeper's next news, or `None` once the session is gone. Cancel-safe.
    pub async fn next(&mut self) -> Option<KeeperEvent> {
        loop {
            tokio::select! {
                report = self.running.next() => {
                    self.is_empty |= matches!(report, Ok(KeeperEvent::Empty) | Err(_));
                    return report.ok();
                }
                () = self.kill.notified() => self.end(Some(CommandOutcome::Killed)),
                () = until(self.next_kill) => {
                    self.running.signal(libc::SIGKILL, Recipients::Tree);
                    self.next_kill = Some(Instant::now() + KILL_INTERVAL);
                }
            }
        }
    }

    fn end(&mut self, cause: Option<CommandOutcome>) {
        if self.next_kill.is_none() {
            (self.cause, self.next_kill) = (cause, Some(Instant::now() + GRACE));
            self.running.signal(libc::SIGTERM, Recipients::Tree);
            self.running.signal(libc::SIGCONT, Recipients::Tree);
        }
    }

    /// Returns when the first process has ended; if we ended it, when all have.
    pub async fn until_exit(
        &mut self,
        client: &mut CommandClient,
        streams: &Streams,
        notes: Option<(&Journal, &str)>,
        timeout: Option<Duration>,
    ) -> Option<Exit> {
        let mut deadline = timeout.map(|timeout| Instant::now() + timeout);
        let (mut listening, mut connected, mut note_at, mut cancelled) = (true, true, None, None);
        let exit = loop {
            tokio::select! {
                report = self.next() => match report? {
                    KeeperEvent::Exited(exit) => break exit,
                    KeeperEvent::Stopped { signal: libc::SIGSTOP } if self.is_throttled => {}
                    KeeperEvent::Stopped { signal } => {
                        // The caller is about to change its terminal's mode, or hand it to a shell.
                        let _ = tokio::time::timeout(FLUSH_WAIT, streams.flush()).await;
                        try_send(client, CommandOutput::Stopped { signal: signal.cast_unsigned() });
                    }
                    KeeperEvent::Foregrounded => self.running.signal(libc::SIGCONT, Recipients::Group),
                    _ => {}
                },
                input = client.inputs.next(), if listening => match input {
                    Some(input) => cancelled = self.obey(input, streams).await.or(cancelled),
                    None => listening = false,
                },
                () = client.outputs.closed(), if connected => {
                    connected = false;
                    self.end(Some(CommandOutcome::Killed));
                }
                () = streams.allowance.exceeded() => self.end(Some(CommandOutcome::Killed)),
                () = until(deadline) => {
                    deadline = None;
                    self.end(Some(CommandOutcome::TimedOut));
                }
                Some(()) = async { notes?.0.refused.notified().await; Some(()) } => note_at = note_at.or(Some(Instant::now() + NOTE_DELAY)),
                () = until(note_at) => {
                    note_at = None;
                    if let Some((journal, session_id)) = notes {
                        try_send(client, CommandOutput::Note(journal::note(&journal.take_denials(), session_id)));
                    }
                }
            }
        };
        // A command that its caller cancelled takes its descendants with it.
        if cancelled.is_some_and(|signal| exit.code == 128 + signal)
            || (streams.has_terminal() && exit.signal == Some(libc::SIGINT))
        {
            self.end(None);
        }
        if self.next_kill.is_some() {
            self.until_empty().await;
        }
        Some(exit)
    }

    /// Returns the signal if it was one that asks the command to end.
    async fn obey(&mut self, input: CommandInput, streams: &Streams) -> Option<i32> {
        match input {
            CommandInput::Signal { number, group } => match number.cast_signed() {
                libc::SIGWINCH if streams.has_terminal() => streams.resize(),
                signal => {
                    self.running.signal(signal, if group { Recipients::Group } else { Recipients::Process });
                    return CANCELS.contains(&signal).then_some(signal);
                }
            },
            CommandInput::Resume { foreground } if streams.has_terminal() => {
                self.running.set_foreground(foreground).await.ok()?
            }
            CommandInput::Resume { .. } => self.running.signal(libc::SIGCONT, Recipients::Group),
        }
        None
    }

    pub async fn until_empty(&mut self) {
        while !self.is_empty {
            self.next().await;
        }
    }
}

/// A client that has stopped reading must not keep us from the command's timeout.
fn try_send(client: &CommandClient, output: CommandOutput) {
    let _ = client.outputs.try_send(output);
}
