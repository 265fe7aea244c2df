//! Whether a command's standard output is text on its way to a reader, which is masked, or data.
//!
//! A pipe does not say who reads it, so `/proc` is asked. Only a sure sign of a pipeline makes it data.
//! The caller is outside the session and could send its output to a file, so nothing here is a guard.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use agentsh_base::files::pin_path;
use agentsh_broker::Identity;
use rustix::fs::{FileType, Stat};

use crate::policies::as_user;

const SHELLS: [&str; 8] = ["ash", "bash", "busybox", "dash", "fish", "ksh", "sh", "zsh"];
/// These start a shell for a filter or a helper, and take what it prints as data.
const DATA_READERS: [&str; 14] = [
    "apt",
    "apt-get",
    "docker",
    "dpkg",
    "git",
    "git-lfs",
    "git-remote-http",
    "helm",
    "kubectl",
    "make",
    "rsync",
    "ssh",
    "tar",
    "terraform",
];
/// How long a shell gets to start the rest of its pipeline.
const PATIENCE: Duration = Duration::from_secs(2);
pub const MAX_ANCESTORS: usize = 64;

pub enum Consumer {
    Reader,
    Data,
    /// It may be either. Finding out costs time, so that waits until there is something to mask.
    Pipe(Pipe),
}

impl Consumer {
    /// `stdout` is apart from stderr. `caller` is the process that sent it, if that is known.
    pub fn of(stdout: &OwnedFd, stat: &Stat, caller: Option<u32>, owner: &Identity) -> Self {
        match FileType::from_raw_mode(stat.st_mode) {
            // A file with no name is how some programs capture output.
            FileType::RegularFile if stat.st_nlink > 0 => Self::Data,
            FileType::BlockDevice => Self::Data,
            FileType::Fifo => fs::read_link(pin_path(&stdout))
                .map_or(Self::Reader, |name| Self::Pipe(Pipe { name, caller, owner: owner.clone() })),
            _ => Self::Reader,
        }
    }
}

pub struct Pipe {
    /// What `/proc` calls it.
    name: PathBuf,
    caller: Option<u32>,
    owner: Identity,
}

/// What one process has of the pipe.
#[derive(Default)]
struct Ends {
    reading: Option<String>,
    is_writing: bool,
}

impl Pipe {
    /// Whether it leads to the next command of a pipeline, and not back to whoever started the caller.
    pub async fn carries_data(self) -> bool {
        let began = Instant::now();
        let ask = move || loop {
            // Without CAP_SYS_PTRACE, as in Docker, even root sees only its own processes' descriptors.
            let answer = match self.look() {
                Some(false) => as_user(&self.owner, || Ok(self.look())).unwrap_or(Some(false)),
                answer => answer,
            };
            match answer {
                None if began.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(2)),
                answer => return answer == Some(true),
            }
        };
        tokio::task::spawn_blocking(ask).await.unwrap_or(false)
    }

    /// `None` if it is too early to tell.
    fn look(&self) -> Option<bool> {
        let by_ancestors = self.ask_ancestors();
        if by_ancestors != Some(true) && self.is_some_stdin() { Some(true) } else { by_ancestors }
    }

    /// The nearest ancestor that did not merely inherit the pipe is the one that made it.
    fn ask_ancestors(&self) -> Option<bool> {
        let ancestors = std::iter::successors(self.caller.and_then(parent), |&pid| parent(pid));
        let mut is_data = None;
        for pid in ancestors.take(MAX_ANCESTORS) {
            // A shell that sleeps has started all of its pipeline, so that is asked first.
            let was_asleep = status(pid).is_some_and(|(state, _)| state == 'S');
            let Some((ends, program)) = self.ends(pid).zip(program(pid)) else { break };
            let is_shell = SHELLS.contains(&program.as_str());
            match ends.reading {
                Some(number) if is_substitution(pid, &number, is_shell) => return Some(true),
                Some(_) if is_shell && !was_asleep => return None,
                // git lets its children inherit both ends.
                Some(_) if ends.is_writing => is_data = Some(false),
                Some(_) => return Some(DATA_READERS.contains(&program.as_str())),
                None if ends.is_writing => {}
                // A shell that has kept neither end has given the other to a command.
                None => is_data = is_data.or(Some(is_shell)),
            }
        }
        Some(is_data == Some(true))
    }

    fn is_some_stdin(&self) -> bool {
        let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        processes.any(|process| self.access(&process.path().join("fd/0")) == Some(true))
    }

    fn ends(&self, pid: u32) -> Option<Ends> {
        let mut ends = Ends::default();
        for entry in fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten() {
            match self.access(&entry.path()) {
                Some(true) => ends.reading = entry.file_name().into_string().ok(),
                Some(false) => ends.is_writing = true,
                None => {}
            }
        }
        Some(ends)
    }

    /// If this link in `/proc` is to the pipe, whether it is open for reading. The link's own mode says.
    fn access(&self, link: &Path) -> Option<bool> {
        fs::read_link(link).ok().filter(|name| *name == self.name)?;
        Some(fs::symlink_metadata(link).ok()?.permissions().mode() & 0o400 != 0)
    }
}

/// For `<(...)`, bash keeps the pipe at 63 or just below, and the command gets its path.
fn is_substitution(pid: u32, number: &str, is_shell: bool) -> bool {
    let names_it = |line: Vec<u8>| {
        line.split(|&byte| byte == 0).any(|word| word.ends_with(format!("/fd/{number}").as_bytes()))
    };
    is_shell && matches!(number.parse(), Ok(56..=63))
        || fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(names_it)
}

fn program(pid: u32) -> Option<String> {
    let path = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    let name = path.file_name().and_then(OsStr::to_str)?;
    Some(name.trim_end_matches(" (deleted)").trim_end_matches(".real").to_owned())
}

pub fn parent(pid: u32) -> Option<u32> {
    status(pid).map(|(_, parent)| parent).filter(|&parent| parent > 0)
}

/// A process's state and its parent.
pub fn status(pid: u32) -> Option<(char, u32)> {
    let stat = agentsh_sys::procfs::Stat::of(pid.cast_signed()).ok()?;
    Some((stat.state.into(), stat.parent.cast_unsigned()))
}
