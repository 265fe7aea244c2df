//! A command's descriptors. Input and extra descriptors are the caller's own files; output goes
//! through us; a terminal is replaced by a pty.

use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use agentsh_broker::Identity;
use agentsh_dlp::Secrets;
use agentsh_supervisor::launch::{Spawn, TerminalSpec};
use agentsh_sys::watch;
use rustix::fs::{self, FileType, Gid, MemfdFlags, OFlags, Uid};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{OptionalActions, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};
use tokio::io::{AsyncReadExt, Interest};

use super::masking::Masking;
use super::pump::{Pump, PumpSink, PumpTotals};
use super::reader::Consumer;
use super::screen::hold_screen;
use super::{CommandRequest, Outputs, PassedDescriptors};
use crate::limits::Allowance;
use crate::policies::as_user;

const MAX_DESCRIPTOR_NUMBER: u32 = 65_535;
const NULL_DEVICE: (u32, u32) = (1, 3);

pub struct Streams {
    /// For the command, in the order of `Spawn::descriptors`, then its terminal.
    pub files: Vec<OwnedFd>,
    /// Each with the number of the stream that it carries.
    pumps: Vec<(u32, Pump)>,
    terminal: Option<Pty>,
    secrets: Option<Arc<Secrets>>,
    pub allowance: Arc<Allowance>,
}

struct Pty {
    master: Arc<OwnedFd>,
    outer: Arc<OwnedFd>,
    keys: tokio::task::AbortHandle,
}

impl Drop for Pty {
    fn drop(&mut self) {
        self.keys.abort();
    }
}

impl Streams {
    /// With no `secrets`, output passes as it is.
    pub fn new(secrets: Option<Arc<Secrets>>, allowance: Allowance) -> Self {
        Self { files: Vec::new(), pumps: Vec::new(), terminal: None, secrets, allowance: Arc::new(allowance) }
    }

    /// For a caller that sent no descriptors.
    pub fn over_messages(
        self,
        start: &CommandRequest,
        stdin: &[u8],
        owner: &Identity,
        outputs: &Outputs,
        spawn: &mut Spawn,
    ) -> io::Result<Self> {
        let mut streams = self;
        let input = if stdin.is_empty() {
            std::fs::File::open("/dev/null")?
        } else {
            let mut file = std::fs::File::from(fs::memfd_create("stdin", MemfdFlags::CLOEXEC)?);
            file.write_all(stdin).and_then(|()| file.rewind()).map(|()| file)?
        };
        streams.files.push(input.into());
        for stream in [1, 2] {
            let sink = PumpSink::messages(outputs, stream, start.max_output_bytes);
            let end = streams.pipe_to(sink, stream, Consumer::Reader, owner)?;
            streams.files.push(end);
        }
        spawn.descriptors = vec![0, 1, 2];
        Ok(streams)
    }

    /// `caller` is the process that sent them, if that is known.
    pub fn over_descriptors(
        self,
        described: &PassedDescriptors,
        mut sent: Vec<OwnedFd>,
        caller: Option<u32>,
        owner: &Identity,
        spawn: &mut Spawn,
    ) -> io::Result<Self> {
        let on_terminal = described.terminal.iter().flat_map(|terminal| &terminal.numbers);
        let numbers: Vec<u32> = described.numbers.iter().chain(on_terminal).copied().collect();
        if sent.len() != described.numbers.len() + 2 * usize::from(described.terminal.is_some())
            || numbers.len() > agentsh_sys::sockets::MAX_DESCRIPTORS
            || numbers.iter().any(|&number| number > MAX_DESCRIPTOR_NUMBER)
        {
            return Err(io::Error::other("the descriptors sent are not those described"));
        }
        spawn.descriptors = numbers.iter().map(|number| number.cast_signed()).collect();
        let for_terminal = <[OwnedFd; 2]>::try_from(sent.split_off(described.numbers.len()));

        let mut streams = self;
        let stderr = sent.iter().zip(&described.numbers).find(|&(_, &number)| number == 2);
        let stderr =
            stderr.map(|(file, _)| fs::fstat(file)).transpose()?.map(|stat| (stat.st_dev, stat.st_ino));
        let mut piped: Option<((u64, u64), usize)> = None;
        for (file, &number) in sent.into_iter().zip(&described.numbers) {
            let stat = fs::fstat(&file)?;
            let is_null = FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice
                && (fs::major(stat.st_rdev), fs::minor(stat.st_rdev)) == NULL_DEVICE;
            let identity = (stat.st_dev, stat.st_ino);
            let end = match piped {
                _ if !matches!(number, 1 | 2)
                    || is_null
                    || !fs::fcntl_getfl(&file)?.intersects(OFlags::ACCMODE) =>
                {
                    file
                }
                // After `2>&1` the two must stay in order, so they share one pipe.
                Some((first, index)) if first == identity => streams.files[index].try_clone()?,
                _ => {
                    piped = Some((identity, streams.files.len()));
                    // Stderr is always for a reader, and so is a transcript of both.
                    let is_text = stderr == Some(identity);
                    let destination =
                        if is_text { Consumer::Reader } else { Consumer::of(&file, &stat, caller, owner) };
                    streams.pipe_to(PumpSink::file(Arc::new(file), owner), number, destination, owner)?
                }
            };
            streams.files.push(end);
        }
        if let (Some(terminal), Ok([outer, keys])) = (&described.terminal, for_terminal) {
            let slave = streams.open_pty(outer, keys, owner)?;
            for _ in &terminal.numbers {
                streams.files.push(slave.try_clone()?);
            }
            streams.files.push(slave);
            spawn.terminal = Some(TerminalSpec { foreground: terminal.foreground });
        }
        Ok(streams)
    }

    fn pipe_to(
        &mut self,
        sink: PumpSink,
        stream: u32,
        to: Consumer,
        owner: &Identity,
    ) -> io::Result<OwnedFd> {
        let pipe = || Ok(pipe_with(PipeFlags::CLOEXEC)?);
        let (source, end) = pipe()?;
        // gVisor keeps a pipe its maker's.
        let (source, end) = give(&end, owner).map(|()| (source, end)).or_else(|_| as_user(owner, pipe))?;
        self.pumps.push((stream, Pump::start(source, sink, false, self.masking(to), &self.allowance)?));
        Ok(end)
    }

    fn masking(&self, destination: Consumer) -> Option<Masking> {
        Masking::new(self.secrets.as_ref()?, destination)
    }

    fn open_pty(&mut self, outer: OwnedFd, keys: OwnedFd, owner: &Identity) -> io::Result<OwnedFd> {
        let (master, slave) = open_pty()?;
        give(&slave, owner)?;
        tcsetattr(&slave, OptionalActions::Now, &tcgetattr(&outer)?)?;

        let outer = Arc::new(outer);
        let (sink, masking) = (PumpSink::file(Arc::clone(&outer), owner), self.masking(Consumer::Reader));
        self.pumps.push((1, Pump::start(master.try_clone()?, sink, true, masking, &self.allowance)?));
        let keys = tokio::net::unix::pipe::Receiver::from_owned_fd(keys)?;
        let keys = tokio::spawn(relay_keys(keys, master.try_clone()?)).abort_handle();
        let master = Arc::new(master);
        hold_screen().attach(&master);
        self.terminal = Some(Pty { master, outer, keys });
        self.resize();
        Ok(slave)
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    /// The kernel tells the pty's foreground job if this changes anything.
    pub fn resize(&self) {
        if let Some(Pty { master, outer, .. }) = &self.terminal {
            let _ = tcgetwinsize(outer).and_then(|size| tcsetwinsize(master, size));
        }
    }

    pub async fn flush(&self) {
        for (_, pump) in &self.pumps {
            pump.flush().await;
        }
    }

    /// Delivers what the command has written, and says how stdout and stderr have fared. Where
    /// they are one stream, stderr has its tail.
    pub async fn finish(self) -> [PumpTotals; 2] {
        let mut totals = <[PumpTotals; 2]>::default();
        // With no pump of its own, stderr shares the last one, if it goes anywhere.
        let errors =
            self.pumps.iter().position(|&(stream, _)| stream == 2).or(self.pumps.len().checked_sub(1));
        let mut said = Vec::new();
        for (index, (stream, pump)) in self.pumps.into_iter().enumerate() {
            let (delivered, total) = (pump.drain().await, &mut totals[usize::from(stream == 2)]);
            total.bytes += delivered.bytes;
            total.failure = total.failure.or(delivered.failure);
            if errors == Some(index) {
                said = delivered.tail;
            }
            total.captured.extend(delivered.captured);
            for (kind, count) in delivered.redactions {
                *total.redactions.entry(kind).or_default() += count;
            }
        }
        totals[1].tail = said;
        totals
    }
}

/// The master and the slave.
pub fn open_pty() -> rustix::io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = match pty::ioctl_tiocgptpeer(&master, flags) {
        // gVisor has only the name.
        Err(rustix::io::Errno::NOTTY) => fs::open(pty::ptsname(&master, vec![])?, flags.into(), 0.into()),
        outcome => outcome,
    };
    Ok((master, slave?))
}

/// Without this the command could not reopen it as `/dev/stdout`.
fn give(file: impl AsFd, owner: &Identity) -> io::Result<()> {
    if owner.uid != rustix::process::geteuid().as_raw() {
        fs::fchown(file, Some(Uid::from_raw(owner.uid)), Some(Gid::from_raw(owner.gid)))?;
    }
    Ok(())
}

async fn relay_keys(mut keys: tokio::net::unix::pipe::Receiver, master: OwnedFd) -> io::Result<()> {
    let master = watch(master, Interest::WRITABLE)?;
    let mut buffer = [0; 1024];
    while let count @ 1.. = keys.read(&mut buffer).await? {
        let mut rest = &buffer[..count];
        while !rest.is_empty() {
            let mut ready = master.writable().await?;
            if ready.ready().is_write_closed() {
                return Ok(());
            }
            if let Ok(written) = ready.try_io(|master| Ok(rustix::io::write(master, rest)?)) {
                rest = &rest[written?..];
            }
        }
    }
    Ok(())
}
