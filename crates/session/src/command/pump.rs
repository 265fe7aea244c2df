//! Carries one stream of a command's output to its caller, through the redactor.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use agentsh_broker::Identity;
use agentsh_sys::watch;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::termios::{OutputModes, isatty, tcgetattr};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::masking::{IsData, Masking};
use super::screen::hold_screen;
use super::{CommandOutput, Outputs};
use crate::limits::Allowance;

const CHUNK: usize = 64 << 10;
/// Enough for the error with which a command ends.
const TAIL: usize = 1024;
/// More than a pty holds, whose count of waiting bytes cannot be relied on.
const PTY_CAPACITY: u64 = 128 << 10;

/// An echoed key may be the first letter of a secret. After this long it is shown all the same.
const IDLE: Duration = Duration::from_millis(15);

type WriteJob = (Vec<u8>, oneshot::Sender<Result<Vec<u8>, Errno>>);

/// How one stream has fared.
#[derive(Debug, Clone, Default)]
pub struct PumpTotals {
    pub bytes: u64,
    /// Why output that the command believes written was lost, other than its reader having left.
    pub failure: Option<Errno>,
    /// How many secrets of each kind were masked.
    pub redactions: BTreeMap<String, u64>,
    /// Those of them that went to something other than a terminal.
    pub captured: BTreeMap<String, u64>,
    /// The last bytes of it.
    pub tail: Vec<u8>,
}

pub enum PumpSink {
    /// A descriptor of the caller's. Writing to it may block, and must be done with the session's
    /// rights and not ours, so it gets a thread, though only once there is something to write.
    File { file: Arc<OwnedFd>, owner: Identity, writer: Option<std::sync::mpsc::Sender<WriteJob>> },
    /// `Output` messages, up to `room` bytes. It must not keep the call open after the `Exit`.
    Messages { outputs: mpsc::WeakSender<CommandOutput>, stream: u32, room: u64 },
}

impl PumpSink {
    pub fn file(file: Arc<OwnedFd>, owner: &Identity) -> Self {
        Self::File { file, owner: owner.clone(), writer: None }
    }

    pub fn messages(outputs: &Outputs, stream: u32, cap: u64) -> Self {
        Self::Messages { outputs: outputs.downgrade(), stream, room: if cap == 0 { u64::MAX } else { cap } }
    }

    /// Gives the buffer back for reuse.
    async fn write(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>, Errno> {
        match self {
            Self::File { file, owner, writer } => {
                if writer.is_none() {
                    *writer = start_writer(Arc::clone(file), owner.clone()).ok();
                }
                let (done, written) = oneshot::channel();
                writer.as_ref().ok_or(Errno::NOMEM)?.send((bytes, done)).map_err(|_| Errno::IO)?;
                written.await.unwrap_or(Err(Errno::IO))
            }
            Self::Messages { outputs, stream, room } => {
                let data = bytes[..bytes.len().min(usize::try_from(*room).unwrap_or(usize::MAX))].to_vec();
                *room -= data.len() as u64;
                if let Some(outputs) = outputs.upgrade().filter(|_| !data.is_empty()) {
                    let _ = outputs.send(CommandOutput::Data { stream: *stream, data }).await;
                }
                Ok(bytes)
            }
        }
    }
}

fn start_writer(file: Arc<OwnedFd>, owner: Identity) -> io::Result<std::sync::mpsc::Sender<WriteJob>> {
    let (sender, jobs) = std::sync::mpsc::channel::<WriteJob>();
    let is_terminal = isatty(&file);
    let write_all = move |owner: &Identity, mut rest: &[u8]| {
        if is_terminal {
            hold_screen().follow(rest);
        }
        while !rest.is_empty() {
            drop(hold_screen());
            match owner.write(file.as_fd(), rest) {
                Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None),
                written => rest = &rest[written?..],
            }
        }
        Ok(())
    };
    std::thread::Builder::new().name("output".to_owned()).stack_size(128 << 10).spawn(move || {
        let acting = owner.act_as();
        for (bytes, done) in jobs {
            let _ = done.send(acting.and_then(|()| write_all(&owner, &bytes)).map(|()| bytes));
        }
    })?;
    Ok(sender)
}

/// The copying goes on after this is dropped, for as long as a background process has the stream.
pub struct Pump {
    requests: mpsc::Sender<oneshot::Sender<PumpTotals>>,
    task: tokio::task::JoinHandle<PumpTotals>,
}

impl Pump {
    /// `source` is the reading end of a pipe, or with `is_pty`, a pty's master.
    pub fn start(
        source: OwnedFd,
        sink: PumpSink,
        is_pty: bool,
        masking: Option<Masking>,
        allowance: &Arc<Allowance>,
    ) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&source, true)?;
        let copier = Copier {
            source: watch(source, Interest::READABLE)?,
            sink,
            is_pty,
            masking,
            allowance: Arc::clone(allowance),
            release_at: None,
            taken: 0,
            buffer: Vec::new(),
            masked: Vec::new(),
            delivered: PumpTotals::default(),
        };
        let (requests, inbox) = mpsc::channel(1);
        Ok(Self { requests, task: tokio::spawn(copier.run(inbox)) })
    }

    /// Waits until all that has been written so far is delivered, and returns how much that is.
    pub async fn drain(self) -> PumpTotals {
        match self.flush().await {
            Some(delivered) => delivered,
            None => self.task.await.unwrap_or_default(),
        }
    }

    /// `None` if the stream has ended.
    pub async fn flush(&self) -> Option<PumpTotals> {
        let (reply, flushed) = oneshot::channel();
        self.requests.send(reply).await.ok()?;
        flushed.await.ok()
    }
}

struct Copier {
    source: AsyncFd<OwnedFd>,
    sink: PumpSink,
    is_pty: bool,
    /// `None` where nothing is to be masked.
    masking: Option<Masking>,
    allowance: Arc<Allowance>,
    /// When to show what the redactor holds back, if nothing more has come.
    release_at: Option<Instant>,
    taken: u64,
    buffer: Vec<u8>,
    masked: Vec<u8>,
    delivered: PumpTotals,
}

impl Copier {
    /// When the reader goes, so does `source`, and the command gets its SIGPIPE.
    async fn run(mut self, mut inbox: mpsc::Receiver<oneshot::Sender<PumpTotals>>) -> PumpTotals {
        loop {
            let outcome = tokio::select! {
                biased;
                Some(reply) = inbox.recv() => self.catch_up().await.map(|()| reply.send(self.report()).unwrap_or_default()),
                ready = self.source.readable() => match ready.map(|ready| (read(&self.source, &mut self.buffer), ready)) {
                    Ok((Err(Errno::AGAIN), mut ready)) => {
                        ready.clear_ready();
                        Ok(())
                    }
                    Ok((Ok(()), _)) => self.pass_on().await,
                    _ => self.end().await,
                },
                Some(()) = async { sleep_until(self.release_at?).await; Some(()) } => self.release().await,
            };
            if outcome.is_err() {
                return self.report();
            }
        }
    }

    fn report(&self) -> PumpTotals {
        let redactions: BTreeMap<_, _> =
            self.masking.as_ref().map(|it| it.found().clone()).unwrap_or_default();
        let captured = if self.is_pty { BTreeMap::new() } else { redactions.clone() };
        PumpTotals { redactions, captured, tail: self.delivered.tail.clone(), ..self.delivered }
    }

    /// Bounded, since a background process may never stop writing.
    async fn catch_up(&mut self) -> Result<(), Errno> {
        let goal =
            self.taken + if self.is_pty { PTY_CAPACITY } else { rustix::io::ioctl_fionread(&self.source)? };
        // One read more than that shows whether the stream has ended.
        while self.taken <= goal {
            match read(&self.source, &mut self.buffer) {
                Ok(()) => self.pass_on().await?,
                Err(Errno::AGAIN) => break,
                Err(_) => return self.end().await,
            }
        }
        self.release().await
    }

    async fn end(&mut self) -> Result<(), Errno> {
        self.buffer.clear();
        self.pass_on().await.and(Err(Errno::PIPE))
    }

    /// Delivers what the redactor may let go of before more comes.
    async fn release(&mut self) -> Result<(), Errno> {
        self.release_at = None;
        self.masked.clear();
        self.masking.iter_mut().for_each(|masking| masking.release(&mut self.masked));
        self.deliver().await
    }

    /// Delivers what has just been read. At the end of the stream that is nothing.
    async fn pass_on(&mut self) -> Result<(), Errno> {
        self.taken += self.buffer.len() as u64;
        match &mut self.masking {
            Some(masking) => {
                self.masked.clear();
                let input = Some(self.buffer.as_slice()).filter(|input| !input.is_empty());
                if let Err(IsData) = masking.pass(input, &mut self.masked).await {
                    self.masking = None;
                }
                self.release_at =
                    self.masking.as_ref().is_some_and(Masking::is_holding).then(|| Instant::now() + IDLE);
            }
            None => std::mem::swap(&mut self.buffer, &mut self.masked),
        }
        self.deliver().await
    }

    async fn deliver(&mut self) -> Result<(), Errno> {
        self.allowance.spend(&mut self.masked);
        if self.masked.is_empty() {
            return Ok(());
        }
        let mut bytes = std::mem::take(&mut self.masked);
        self.delivered.bytes += bytes.len() as u64;
        let tail = &mut self.delivered.tail;
        tail.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL)..]);
        tail.drain(..tail.len().saturating_sub(TAIL));
        if let (true, PumpSink::File { file, .. }) = (self.is_pty, &self.sink)
            && adds_returns(file)
            && adds_returns(&self.source)
        {
            bytes = (0..bytes.len())
                .filter(|&at| !bytes[at..].starts_with(b"\r\n"))
                .map(|at| bytes[at])
                .collect();
        }
        let written = self.sink.write(bytes).await;
        let has_left = |errno: &Errno| matches!(*errno, Errno::PIPE | Errno::CONNRESET) || self.is_pty;
        self.delivered.failure = written.as_ref().err().copied().filter(|errno| !has_left(errno));
        self.masked = written?;
        Ok(())
    }
}

/// The end of the stream counts as an error.
fn read(source: impl AsFd, buffer: &mut Vec<u8>) -> Result<(), Errno> {
    buffer.clear();
    buffer.reserve(CHUNK);
    if rustix::io::read(source, rustix::buffer::spare_capacity(buffer))? == 0 {
        Err(Errno::PIPE)
    } else {
        Ok(())
    }
}

/// Whether this terminal turns each newline into two characters. That should happen only once.
fn adds_returns(terminal: impl AsFd) -> bool {
    tcgetattr(terminal)
        .is_ok_and(|settings| settings.output_modes.contains(OutputModes::OPOST | OutputModes::ONLCR))
}
