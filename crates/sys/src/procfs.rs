//! What `/proc` says about a process. A process chooses its own name, so that is parsed with care.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::str::FromStr;

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::{Pid, signals};

pub fn open_file(folder: impl AsFd, path: &str) -> Result<OwnedFd> {
    rustix::fs::openat(folder, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

/// Reads a whole file of `/proc`, which reports no sizes.
pub fn read_at(folder: impl AsFd, path: &str) -> Result<Vec<u8>> {
    let file = open_file(folder, path)?;
    let mut content = Vec::with_capacity(2048);
    loop {
        content.reserve(1024);
        if rustix::io::retry_on_intr(|| {
            rustix::io::read(&file, rustix::buffer::spare_capacity(&mut content))
        })? == 0
        {
            return Ok(content);
        }
    }
}

/// A handle that goes stale when the process ends, even if its id is used again.
pub fn open(pid: Pid) -> Result<OwnedFd> {
    rustix::fs::open(
        format!("/proc/{pid}"),
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

/// The process whose folder this is. Another mount of `/proc` may number them differently.
pub fn process_at(folder: &OwnedFd) -> Option<Pid> {
    let is_ours = rustix::fs::fstat(folder).ok()?.st_dev == rustix::fs::stat("/proc/self").ok()?.st_dev;
    Fields(is_ours.then(|| read_at(folder, "status"))?.ok()?).pid("Tgid").ok()
}

pub fn is_alive(handle: &OwnedFd) -> bool {
    rustix::fs::statat(handle, "stat", rustix::fs::AtFlags::empty()).is_ok()
}

/// Signals the process behind a handle from [`open`].
pub fn signal(pid: Pid, handle: &OwnedFd, signal: i32) {
    // Without that call, the id would have to change hands between the next two.
    if matches!(signals::send_by_handle(handle.as_fd(), signal), Err(Errno::NOSYS | Errno::PERM))
        && is_alive(handle)
    {
        let _ = signals::send(pid, signal);
    }
}

/// The id of a thread's process.
pub fn process_of(thread: Pid) -> Result<Pid> {
    if signals::is_first_thread(thread) { Ok(thread) } else { Fields::status(thread)?.pid("Tgid") }
}

pub fn program(thread: Pid) -> Option<Vec<u8>> {
    rustix::fs::readlink(format!("/proc/{thread}/exe"), Vec::new()).ok().map(Into::into)
}

/// That of the file behind one of a thread's descriptors.
pub fn descriptor_stat(thread: Pid, number: i32) -> Result<rustix::fs::Stat> {
    rustix::fs::stat(format!("/proc/{thread}/fd/{number}"))
}

/// Whether the number is sure to be free. Unlike `stat`, this asks no file system that the file is on.
pub fn lacks_descriptor(thread: Pid, number: i32) -> bool {
    rustix::fs::lstat(format!("/proc/{thread}/fd/{number}")).is_err_and(|errno| errno == Errno::NOENT)
}

/// Whether its process has no other thread. Each counts as a link of that folder.
pub fn is_sole_thread(thread: Pid) -> bool {
    rustix::fs::stat(format!("/proc/{thread}/task")).is_ok_and(|folder| folder.st_nlink == 3)
}

/// The flags of a thread's descriptor, if that is one for `file`. Linux 5.14 and later say both at once.
pub fn flags_of(thread: Pid, number: i32, file: &OwnedFd) -> Option<OFlags> {
    let theirs = Fields::descriptor(thread, number).ok()?;
    let ours = Fields::descriptor(std::process::id().cast_signed(), file.as_raw_fd()).ok()?;
    let identity = |fields: &Fields| fields.get("mnt_id", 10).ok().zip(fields.get("ino", 10).ok());
    let flags = OFlags::from_bits_retain(theirs.get("flags", 8).ok()? as u32);
    (identity(&theirs)? == identity(&ours)?).then_some(flags)
}

/// The flags of a thread's descriptor, through whichever mount it was opened.
pub fn descriptor_flags(thread: Pid, number: i32) -> Option<OFlags> {
    Some(OFlags::from_bits_retain(Fields::descriptor(thread, number).ok()?.get("flags", 8).ok()? as u32))
}

pub fn number<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

pub fn numbered_entries(folder: &str) -> Vec<Pid> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| number(entry.file_name().as_encoded_bytes())).collect()
}

#[derive(Debug, Clone)]
pub struct Stat {
    pub name: Vec<u8>,
    /// The letter that `ps` shows.
    pub state: u8,
    pub parent: Pid,
    pub group: Pid,
    /// The controlling terminal's device number, or 0.
    pub terminal: u32,
    pub is_kernel_thread: bool,
    /// It has started no program of its own.
    pub is_mere_fork: bool,
    /// With the id, this tells one process from any other.
    pub started: u64,
    pub threads: u64,
    /// Its own CPU time, and that of the children that it has reaped.
    pub ticks: u64,
    pub virtual_bytes: u64,
    pub resident_pages: u64,
}

impl Stat {
    pub fn of(pid: Pid) -> Result<Self> {
        // The fields that we need come early, and one read gives them.
        let mut line = [0; 512];
        let length = rustix::io::read(open_file(CWD, &format!("/proc/{pid}/stat"))?, &mut line)?;
        Self::parse(&line[..length]).ok_or(Errno::SRCH)
    }

    pub fn is_zombie(&self) -> bool {
        matches!(self.state, b'Z' | b'X')
    }

    /// By job control.
    pub fn is_stopped(&self) -> bool {
        self.state == b'T'
    }

    fn parse(line: &[u8]) -> Option<Self> {
        const PF_FORKNOEXEC: u32 = 0x40;
        const PF_KTHREAD: u32 = 0x0020_0000;
        let (open, close) =
            (line.iter().position(|&byte| byte == b'(')?, line.iter().rposition(|&byte| byte == b')')?);
        let fields: Vec<&[u8]> = line.get(close + 2..)?.split(|&byte| byte == b' ').take(22).collect();
        let flags: u32 = number(fields.get(6)?)?;
        Some(Self {
            name: line.get(open + 1..close)?.to_vec(),
            state: *fields.first()?.first()?,
            parent: number(fields.get(1)?)?,
            group: number(fields.get(2)?)?,
            terminal: number::<i32>(fields.get(4)?)?.cast_unsigned(),
            is_kernel_thread: flags & PF_KTHREAD != 0,
            is_mere_fork: flags & PF_FORKNOEXEC != 0,
            started: number(fields.get(19)?)?,
            threads: number::<u64>(fields.get(17)?)?.max(1),
            ticks: fields.get(11..=14)?.iter().map(|field| number::<u64>(field)).sum::<Option<u64>>()?,
            virtual_bytes: number(fields.get(20)?)?,
            resident_pages: number(fields.get(21)?)?,
        })
    }
}

/// A file of `Key: value` lines.
pub struct Fields(pub Vec<u8>);

impl Fields {
    pub fn of(thread: Pid, file: &str) -> Result<Self> {
        read_at(CWD, &format!("/proc/{thread}/{file}")).map(Self)
    }

    pub fn status(thread: Pid) -> Result<Self> {
        Self::of(thread, "status")
    }

    /// The first lines of an open `status`, as they are now.
    pub fn head(status: &OwnedFd) -> Result<Self> {
        let mut head = Vec::with_capacity(256);
        rustix::io::pread(status, rustix::buffer::spare_capacity(&mut head), 0).map(|_| Self(head))
    }

    pub fn descriptor(pid: Pid, number: i32) -> Result<Self> {
        Self::of(pid, &format!("fdinfo/{number}"))
    }

    pub fn words(&self, key: &str) -> Option<std::str::SplitWhitespace<'_>> {
        let mut lines = self.0.split(|&byte| byte == b'\n');
        let value = lines.find_map(|line| line.strip_prefix(key.as_bytes())?.strip_prefix(b":"))?;
        Some(str::from_utf8(value).ok()?.split_whitespace())
    }

    /// The first word of a value.
    pub fn get(&self, key: &str, radix: u32) -> Result<u64> {
        let word = self.words(key).and_then(|mut words| words.next());
        word.and_then(|word| u64::from_str_radix(word, radix).ok()).ok_or(Errno::SRCH)
    }

    pub fn pid(&self, key: &str) -> Result<Pid> {
        self.get(key, 10).map(|pid| pid as Pid)
    }
}

/// Those of a process with one thread. `None` if this kernel does not list them.
pub fn children(pid: Pid) -> Option<Vec<Pid>> {
    let listed = read_at(CWD, &format!("/proc/{pid}/task/{pid}/children")).ok()?;
    Some(listed.split(|&byte| byte == b' ').filter_map(number).collect())
}

/// Every process below `ancestor`, with a handle that is known to be that very process.
pub fn descendants(ancestor: Pid) -> impl Iterator<Item = (Pid, Stat, OwnedFd)> {
    let mut children = rustc_hash::FxHashMap::<Pid, Vec<(Pid, Stat)>>::default();
    for (pid, stat) in
        numbered_entries("/proc").into_iter().filter_map(|pid| Some((pid, Stat::of(pid).ok()?)))
    {
        children.entry(stat.parent).or_default().push((pid, stat));
    }
    let mut found = children.remove(&ancestor).unwrap_or_default();
    let mut next = 0;
    while let Some((pid, _)) = found.get(next) {
        let below = children.remove(pid).unwrap_or_default();
        found.extend(below);
        next += 1;
    }
    found.into_iter().filter_map(|(pid, stat)| hold(pid, stat.started))
}

/// The process that has this id, if it is the one that started then.
pub fn hold(pid: Pid, started: u64) -> Option<(Pid, Stat, OwnedFd)> {
    let handle = open(pid).ok()?;
    let now = Stat::parse(&read_at(&handle, "stat").ok()?)?;
    (now.started == started).then_some((pid, now, handle))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_other_fields() {
        let stat = Stat::parse(b"7 (a) S 1 (b) R 5 6 7 34816 0 0 0 0 0 0 0 0 0 0 20 0 1 0 99 0 0").unwrap();
        assert_eq!(
            (stat.name.as_slice(), stat.parent, stat.group, stat.started),
            (&b"a) S 1 (b"[..], 5, 6, 99)
        );
    }
}
