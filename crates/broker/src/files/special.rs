//! Files that mean something else to the daemon than to the caller, or that lead around file
//! rules: process folders, terminals and disks.
//!
//! Landlock is no floor under an open that we perform, so what it would refuse is refused here.

use std::os::fd::OwnedFd;

use agentsh_base::path::is_within;
use agentsh_sys::Pid;
use agentsh_sys::procfs::{self, Fields};
use rustix::fs::{self, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};

use super::FileBroker;
use super::resolve::{Node, Place};
use crate::caller::Act;
use crate::interfaces::record::Subject;

/// What `ps` and the like read about any process. The kernel masks the private parts itself.
const PUBLIC_ENTRIES: [&[u8]; 14] = [
    b"",
    b"task",
    b"stat",
    b"statm",
    b"status",
    b"cmdline",
    b"comm",
    b"cgroup",
    b"limits",
    b"loginuid",
    b"oom_score",
    b"wchan",
    b"mounts",
    b"mountinfo",
];

const CURRENT_TERMINAL: (u32, u32) = (5, 0);
const PTY_MULTIPLEXER: (u32, u32) = (5, 2);
const MISC_MAJOR: u32 = 10;
const PTY_MAJOR: u32 = 136;

/// A path in a process's folder of `/proc`.
pub struct ProcessEntry<'a> {
    path: &'a [u8],
    pub pid: Pid,
    /// What follows the process id, slash included.
    tail: &'a [u8],
    /// What follows the process id and any `task/ID`, slash excluded.
    entry: &'a [u8],
}

fn split_pid(text: &[u8]) -> Option<(Pid, &[u8])> {
    let (id, tail) = text.split_at(text.iter().position(|&byte| byte == b'/').unwrap_or(text.len()));
    Some((procfs::number(id)?, tail))
}

/// Whether a character device belongs to one of these. A host may hide either `/sys` or the tables in `/proc`.
fn is_driven_by((major, minor): (u32, u32), drivers: &[&str]) -> bool {
    let (table, number) = if major == MISC_MAJOR { ("/proc/misc", minor) } else { ("/proc/devices", major) };
    let is_listed = match procfs::read_at(fs::CWD, table) {
        Ok(text) => String::from_utf8_lossy(&text)
            .lines()
            .take_while(|line| !line.starts_with("Block"))
            .filter_map(|line| line.trim().split_once(' '))
            .any(|(listed, name)| listed.parse() == Ok(number) && drivers.contains(&name)),
        Err(errno) => errno != Errno::NOENT,
    };
    is_listed
        || std::fs::read_link(format!("/sys/dev/char/{major}:{minor}"))
            .is_ok_and(|device| device.iter().any(|name| drivers.iter().any(|it| name == *it)))
}

impl<'a> ProcessEntry<'a> {
    pub fn parse(path: &'a [u8]) -> Option<Self> {
        let (pid, tail) = split_pid(path.strip_prefix(b"/proc/")?)?;
        let entry = tail.strip_prefix(b"/task/").and_then(split_pid).map_or(tail, |(_, rest)| rest);
        Some(Self { path, pid, tail, entry: entry.strip_prefix(b"/").unwrap_or(entry) })
    }

    pub fn descriptor(&self) -> Option<i32> {
        procfs::number(self.entry.strip_prefix(b"fd/")?)
    }
}

impl FileBroker<'_> {
    /// Whether this is in a `/proc`. Only a file system with no disk behind it needs asking.
    pub(super) fn is_in_procfs(&self, file: &OwnedFd, stat: &Stat) -> Result<bool> {
        let is_mounted = self.session.mount.as_ref().is_some_and(|mount| mount.holds(stat));
        Ok(fs::major(stat.st_dev) == 0 && !is_mounted && fs::fstatfs(file)?.f_type == fs::PROC_SUPER_MAGIC)
    }

    /// The last step of every resolution.
    pub(super) fn guard(&self, mut place: Place) -> Result<Place> {
        place.path = self.session.unalias(place.path);
        place.links = place.links.into_iter().map(|link| self.session.unalias(link)).collect();
        // A descriptor from outside the session leads to the folder that the overlay covers.
        if let Some(mount) =
            self.session.mount.as_ref().filter(|it| it.holds_changes && it.covers(&place.path))
        {
            let stat = place
                .node
                .as_ref()
                .map_or_else(|| fs::fstat(self.folder_of(&place)), |node| Ok(node.stat))?;
            place.is_beneath_review = !mount.holds(&stat);
            if place.is_beneath_review && !place.name.is_empty() {
                return Err(self.shield(&place.path, "In review the real workspace is out of reach."));
            }
        }
        let Some(node) = &place.node else { return Ok(place) };
        if let Some(entry) = ProcessEntry::parse(&place.path) {
            self.check_process_entry(&entry)?;
            if entry.pid == self.process()? {
                place.path = [b"/proc/self", entry.tail].concat();
            }
        } else if !is_within(&place.path, "/proc") && self.is_in_procfs(&node.pin, &node.stat)? {
            return Err(self.shield(&place.path, "A session reaches processes only through /proc."));
        }
        Ok(place)
    }

    pub(super) fn check_process_entry(&self, entry: &ProcessEntry<'_>) -> Result<()> {
        let in_session = || self.session.lineage.trace(entry.pid).is_some();
        if entry.pid == self.process()? {
            return Ok(());
        }
        if !PUBLIC_ENTRIES.contains(&entry.entry) && in_session() {
            if !matches!(entry.entry, b"exe" | b"cwd") && self.processes.is_shielded(entry.pid) {
                return Err(self.processes.refuse_shielded(Act::new(Subject::File, "read", entry.path)));
            }
            // It would give what ptrace gives, such as variables that are hidden from the caller.
            let is_own_thread = || procfs::process_of(entry.pid) == self.process();
            if entry.entry == b"mem" && !is_own_thread() {
                if self.session.blocks(libc::SYS_ptrace) {
                    let message = "A process cannot read another's memory while ptrace is blocked.";
                    return Err(self.shield(entry.path, message));
                }
                return self.processes.look_into(entry.pid).map_err(|_| Errno::ACCESS);
            }
            return Ok(());
        }
        // A /proc mounted with `hidepid` shows more to us than to the caller.
        self.session.owner.without_inspection(|| procfs::open(entry.pid))?;
        if PUBLIC_ENTRIES.contains(&entry.entry) {
            return Ok(());
        }
        // The policy's own word is the more useful one, where it has any.
        let rule =
            self.session.policy.files.decide(entry.path, agentsh_policy::files::Ops::OPEN, self.caller);
        if rule.refuses() {
            return self.enforce(Act::new(Subject::File, "read", entry.path), rule);
        }
        Err(self.shield(entry.path, "A session cannot look into a process outside it."))
    }

    /// An `O_PATH` open is not trapped, so such a descriptor may be for a pipe or a memory file of a process
    /// with a grant. Nothing tells whose it is.
    pub(super) fn require_not_borrowed(&self, entry: &ProcessEntry<'_>, place: &Place) -> Result<()> {
        let Some((number, node)) = entry.descriptor().zip(place.node.as_ref()) else { return Ok(()) };
        if place.is_anonymous
            && place.held.is_none()
            && !self.session.lineage.grants.is_empty()
            && procfs::flags_of(entry.pid, number, &node.pin).is_none_or(|flags| flags.contains(OFlags::PATH))
        {
            return Err(self.processes.refuse_shielded(Act::new(Subject::File, "read", entry.path)));
        }
        Ok(())
    }

    /// That file writes to read-only pages too, and a tracer keeps one in its processes.
    pub(super) fn require_not_memory(&self, place: &Place) -> Result<()> {
        if self.session.wiring.has_tracer()
            && is_within(&place.path, "/proc")
            && place.path.ends_with(b"/mem")
        {
            return Err(self.shield(&place.path, "A traced process cannot write to memory through /proc."));
        }
        self.processes.require_changeable_memory(place)
    }

    /// A deleted file's folder may have moved since, out from under the rule that protected it.
    pub(super) fn still_named(&self, place: &Place) -> Result<()> {
        if place.is_deleted {
            return Err(self.shield(
                &place.path,
                "A deleted file is readable only through a descriptor that could read it.",
            ));
        }
        Ok(())
    }

    fn shield(&self, path: &[u8], message: &str) -> Errno {
        self.refuse(Act::new(Subject::File, "open", path), "self-protection", message)
    }

    /// Checks a device, and returns the one to open in its place if it depends on who asks.
    pub(crate) fn device(&self, place: &Place, node: &Node) -> Result<Option<OwnedFd>> {
        let number = (fs::major(node.stat.st_rdev), fs::minor(node.stat.st_rdev));
        match node.file_type() {
            fs::FileType::BlockDevice => {
                Err(self.shield(&place.path, "A raw disk would lead around every file rule."))
            }
            fs::FileType::CharacterDevice if number == CURRENT_TERMINAL => {
                let index = self.terminal_index()?.ok_or(Errno::NXIO)?;
                fs::open(format!("/dev/pts/{index}"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(Some)
            }
            fs::FileType::CharacterDevice if number.0 == PTY_MAJOR && place.held.is_none() => {
                if self.terminal_index()? == Some(number.1) || self.holds_master(number.1) {
                    return Ok(None);
                }
                Err(self.shield(&place.path, "This terminal belongs to something outside the session."))
            }
            fs::FileType::CharacterDevice if place.held.is_none() && self.leads_past_rules(number) => {
                Err(self.shield(
                    &place.path,
                    "This device would lead around the rules, even opened only to read.",
                ))
            }
            _ => Ok(None),
        }
    }

    /// Disks, consoles, keyboards and watchdogs all take orders through a read-only descriptor.
    fn leads_past_rules(&self, (major, minor): (u32, u32)) -> bool {
        match (major, minor) {
            (1, _) | PTY_MULTIPLEXER | (PTY_MAJOR, _) => false,
            // Virtual consoles, the console, their screens, the watchdog, input, SCSI and flash.
            (4, ..64) | (5, 1) | (7 | 13 | 21 | 90, _) | (MISC_MAJOR, 130) => true,
            // The others get their numbers when the kernel starts.
            (MISC_MAJOR, _) if !self.session.blocks(libc::SYS_userfaultfd) => false,
            _ => is_driven_by(
                (major, minor),
                &["bsg", "nvme", "nvme-generic", "nvme-subsystem", "userfaultfd", "watchdog"],
            ),
        }
    }

    /// The number in `/dev/pts` of the caller's controlling terminal.
    fn terminal_index(&self) -> Result<Option<u32>> {
        let device = procfs::Stat::of(self.call.thread())?.terminal.into();
        Ok((fs::major(device) == PTY_MAJOR).then(|| fs::minor(device)))
    }

    /// Whether the caller, or a process above it in the session, has the other end of this pty.
    fn holds_master(&self, index: u32) -> bool {
        self.shows_master(index) || self.has_master(index)
    }

    /// gVisor's `/proc` does not say which pty a descriptor is for, so the caller's own are asked.
    fn has_master(&self, index: u32) -> bool {
        let is_multiplexer =
            |stat: &Stat| (fs::major(stat.st_rdev), fs::minor(stat.st_rdev)) == PTY_MULTIPLEXER;
        procfs::numbered_entries(&format!("/proc/{}/fd", self.call.thread()))
            .into_iter()
            .filter_map(|number| {
                rustix::pty::ptsname(self.descriptor_if(number, is_multiplexer)?, Vec::new()).ok()
            })
            .any(|name| name.to_bytes() == format!("/dev/pts/{index}").as_bytes())
    }

    fn shows_master(&self, index: u32) -> bool {
        self.ancestry().into_iter().flat_map(|ancestry| &ancestry.chain).any(|&(pid, _)| {
            let is_master = |number: i32| {
                Fields::descriptor(pid, number).and_then(|info| info.get("tty-index", 10)) == Ok(index.into())
            };
            procfs::numbered_entries(&format!("/proc/{pid}/fdinfo")).into_iter().any(is_master)
        })
    }
}
