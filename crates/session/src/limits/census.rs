//! Which processes a session has, and what they use, as `/proc` tells it.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::DirEntryExt;
use std::sync::{Arc, LazyLock};

use agentsh_broker::Callers;
use agentsh_sys::procfs::{Fields, Stat};
use rustix::process::{Pid, Signal, kill_process};

/// The warden, the launcher and a keeper stand above a command's processes.
const KEEPER_DEPTH: usize = 2;
/// `USER_HZ` is 100 on every architecture that we run on.
pub const SECONDS_PER_TICK: f64 = 0.01;

static PAGE_SIZE: LazyLock<u64> =
    LazyLock::new(|| rustix::fs::statvfs("/proc").map_or(4096, |it| it.f_bsize));

#[derive(Debug, Clone, derive_more::Deref)]
pub struct ProcessUsage {
    pub pid: i32,
    /// The keeper of its command, unless it is one of our helpers.
    pub keeper: Option<i32>,
    #[deref]
    stat: Stat,
}

pub fn is_possible() -> bool {
    ProcessUsage::read(std::process::id().cast_signed()).is_some()
}

impl ProcessUsage {
    pub fn read(pid: i32) -> Option<Self> {
        Some(Self { pid, keeper: None, stat: Stat::of(pid).ok()? })
    }

    pub fn resident_bytes(&self) -> u64 {
        self.resident_pages * *PAGE_SIZE
    }

    /// Does nothing if its id has gone to another process.
    pub fn signal(&self, signal: Signal) {
        let is_same = Self::read(self.pid).is_some_and(|now| now.started == self.started);
        let _ = Pid::from_raw(self.pid).filter(|_| is_same).map(|pid| kill_process(pid, signal));
    }

    /// Between `vfork` and `exec`, when all of its memory is its waiting parent's.
    pub fn borrows_from(&self, parent: &Self) -> bool {
        self.parent == parent.pid
            && (self.virtual_bytes, self.resident_pages) == (parent.virtual_bytes, parent.resident_pages)
            && (parent.state == b'D' || parent.threads > 1)
    }

    /// Its share of the memory that no file backs. This is slow, and never above `resident_bytes`.
    pub fn own_bytes(&self) -> u64 {
        let sum = |file: &str, keys: &[&str]| {
            let fields = Fields::of(self.pid, file).ok()?;
            keys.iter()
                .map(|key| fields.get(key, 10).ok())
                .sum::<Option<u64>>()
                .map(|kilobytes| kilobytes << 10)
        };
        // One that is not dumpable hides the first, and gVisor has neither.
        let exact = sum("smaps_rollup", &["Pss_Anon", "Pss_Shmem"]);
        let unshared = exact.or_else(|| sum("status", &["RssAnon", "RssShmem"]));
        unshared.or_else(|| Self::read(self.pid).map(|now| now.resident_bytes())).unwrap_or(0)
    }
}

pub struct Census {
    ancestor: i32,
    callers: Arc<Callers>,
    /// No process ever joins a session, so these need no second look. A reused id gets a new inode.
    strangers: HashSet<(i32, u64)>,
}

impl Census {
    pub fn below(ancestor: i32, callers: Arc<Callers>) -> Self {
        Self { ancestor, callers, strangers: HashSet::new() }
    }

    /// Parents come before their children.
    pub fn take(&mut self) -> Vec<ProcessUsage> {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let listed: HashMap<i32, u64> = entries
            .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.ino())))
            .collect();
        let roll: HashMap<i32, i32> = self.callers.roll().into_iter().collect();
        self.strangers.retain(|(pid, inode)| listed.get(pid) == Some(inode) && !roll.contains_key(pid));
        let mut children = HashMap::<i32, Vec<ProcessUsage>>::new();
        let unknown = listed.iter().filter(|&(&pid, &inode)| !self.strangers.contains(&(pid, inode)));
        for process in unknown.filter_map(|(&pid, _)| ProcessUsage::read(pid)) {
            children.entry(process.parent).or_default().push(process);
        }

        let mut members = Vec::new();
        let mut generation = children.remove(&self.ancestor).unwrap_or_default();
        for depth in 1.. {
            let mut next = Vec::new();
            for parent in &generation {
                let keeper = if depth == KEEPER_DEPTH { Some(parent.pid) } else { parent.keeper };
                let own = children.remove(&parent.pid).unwrap_or_default();
                next.extend(own.into_iter().map(|it| ProcessUsage { keeper, ..it }));
            }
            members.extend(std::mem::replace(&mut generation, next));
            if generation.is_empty() {
                break;
            }
        }

        // gVisor gives orphans to process 1.
        let strays =
            children.values_mut().flat_map(|all| all.extract_if(.., |it| roll.contains_key(&it.pid)));
        let mut strays: Vec<_> =
            strays.map(|it| ProcessUsage { keeper: roll.get(&it.pid).copied(), ..it }).collect();
        strays.sort_by_key(|it| (it.started, it.pid));
        members.extend(strays);

        // One whose parent has just gone may yet turn out to be ours, so that has to be known first.
        let mut outside: Vec<i32> = self.strangers.iter().map(|&(pid, _)| pid).chain([0]).collect();
        while let Some(parent) = outside.pop() {
            for process in children.remove(&parent).into_iter().flatten().filter(|it| it.pid != self.ancestor)
            {
                self.strangers.extend(listed.get(&process.pid).map(|&inode| (process.pid, inode)));
                outside.push(process.pid);
            }
        }
        members
    }
}
