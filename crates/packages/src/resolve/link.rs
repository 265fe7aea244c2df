//! The resolver's end of its connection to the daemon.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use super::{DaemonMessage, Job, ResolverMessage, python};
use crate::package::{Package, Supply};

#[derive(Default)]
struct Work {
    client: Option<Pid>,
    /// Where pip says what it downloads, and where that comes from.
    log: Option<(PathBuf, Supply)>,
}

pub struct Link {
    writer: Arc<Mutex<UnixStream>>,
    permits: mpsc::Receiver<()>,
    work: Arc<Mutex<Work>>,
}

fn send(writer: &Mutex<UnixStream>, news: &ResolverMessage) -> io::Result<()> {
    let mut line = serde_json::to_vec(news)?;
    line.push(b'\n');
    // SIGPIPE would leave the scratch folder behind.
    let (stream, mut rest) = (writer.lock(), line.as_slice());
    while !rest.is_empty() {
        rest = &rest[rustix::net::send(&*stream, rest, rustix::net::SendFlags::NOSIGNAL)?..];
    }
    Ok(())
}

impl Link {
    pub fn open() -> io::Result<(Self, Job)> {
        let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let lines = BufReader::new(stream.try_clone()?).lines();
        let mut orders = lines.map_while(|line| serde_json::from_str::<DaemonMessage>(&line.ok()?).ok());
        let Some(DaemonMessage::Start(job)) = orders.next() else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let (permit, permits) = mpsc::channel();
        let link = Self { writer: Arc::new(Mutex::new(stream)), permits, work: Arc::default() };
        let (writer, work) = (Arc::clone(&link.writer), Arc::clone(&link.work));
        std::thread::Builder::new().spawn(move || {
            for order in orders {
                if let DaemonMessage::Identify(folder) = order {
                    let log = work.lock().log.clone();
                    let building = python::being_built(Path::new(OsStr::from_bytes(&folder)), log);
                    let _ = send(&writer, &ResolverMessage::Building(building));
                } else {
                    let _ = permit.send(());
                }
            }
            work.lock().client.map(|client| kill_process(client, Signal::KILL))
        })?;
        Ok((link, job))
    }

    pub fn tell(&self, news: &ResolverMessage) -> io::Result<()> {
        send(&self.writer, news)
    }

    /// Returns only if the daemon has to know which of these would be installed.
    pub fn offer(&self, packages: Vec<Package>) -> io::Result<()> {
        self.tell(&ResolverMessage::AtMost(packages))?;
        self.permits.recv().map_err(io::Error::other)
    }

    pub fn follow_log(&self, log: &Path, source: Supply) {
        self.work.lock().log = Some((log.to_owned(), source));
    }

    /// Runs the client once the daemon knows that these `arguments` of it are ours.
    pub fn run(&self, command: &mut Command, arguments: &[String]) -> io::Result<ExitStatus> {
        self.tell(&ResolverMessage::Running(arguments.to_vec()))?;
        self.permits.recv().map_err(io::Error::other)?;
        let mut client = command.args(arguments).spawn()?;
        self.work.lock().client = Some(Pid::from_child(&client));
        let status = client.wait();
        self.work.lock().client = None;
        status
    }
}
