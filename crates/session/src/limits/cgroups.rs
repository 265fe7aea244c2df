//! A session's memory, process and CPU limits, as control groups beneath the daemon's own. So no
//! session escapes a limit that the daemon is under.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

use super::hierarchy::{self, naming, open, set};

const PREFIX: &str = "agentsh-";
/// A group is empty only before its launcher has entered it, and after its daemon was killed.
const STALE_AFTER: Duration = Duration::from_secs(60);
const CPU_PERIOD_MICROS: u64 = 100_000;
/// The launcher, the running command's keeper, and the next one's.
const HELPERS: u64 = 3;
/// The kernel refuses a higher `pids.max`.
const MOST_PROCESSES: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Controller {
    Memory,
    Pids,
    Cpu,
}

/// A limit that is in force.
struct Applied {
    controller: Controller,
    value: u64,
    folder: PathBuf,
    is_unified: bool,
    /// How often it had been hit when we last looked.
    hits: Mutex<u64>,
}

/// Dropping it removes the groups, once they are empty.
#[derive(Default)]
pub struct Cgroups(Vec<Applied>);

impl Controller {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Pids => "pids",
            Self::Cpu => "cpu",
        }
    }

    pub fn key(self) -> &'static str {
        match self {
            Self::Memory => "max_memory_mb",
            Self::Pids => "pids_max",
            Self::Cpu => "cpu_quota_percent",
        }
    }

    fn settings(self, value: u64, is_unified: bool) -> Vec<(&'static str, String)> {
        let (bytes, quota) = (value.saturating_mul(1 << 20), value.saturating_mul(CPU_PERIOD_MICROS / 100));
        match (self, is_unified) {
            (Self::Memory, true) => vec![("memory.max", bytes.to_string())],
            (Self::Memory, false) => vec![("memory.limit_in_bytes", bytes.to_string())],
            (Self::Pids, _) => {
                vec![("pids.max", value.saturating_add(HELPERS).min(MOST_PROCESSES).to_string())]
            }
            (Self::Cpu, true) => vec![("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"))],
            (Self::Cpu, false) => {
                vec![
                    ("cpu.cfs_period_us", CPU_PERIOD_MICROS.to_string()),
                    ("cpu.cfs_quota_us", quota.to_string()),
                ]
            }
        }
    }
}

impl Applied {
    fn write(&self) -> io::Result<()> {
        let settings = self.controller.settings(self.value, self.is_unified);
        settings.iter().try_for_each(|(file, value)| set(&self.folder.join(file), value))?;
        // Or a runaway would go on into swap. A kernel that does not count swap lacks these files.
        let _ = match (self.controller, self.is_unified) {
            (Controller::Memory, true) => set(&self.folder.join("memory.swap.max"), "0"),
            (Controller::Memory, false) => {
                set(&self.folder.join("memory.memsw.limit_in_bytes"), &settings[0].1)
            }
            _ => Ok(()),
        };
        self.entry_file().map(drop)
    }

    fn entry_file(&self) -> io::Result<OwnedFd> {
        open(&self.folder.join(if self.is_unified { "cgroup.procs" } else { "tasks" })).map(Into::into)
    }
}

fn seconds_now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// The kernel refuses to remove a group that has a process.
fn remove_stale(parent: &Path) {
    for entry in parent.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        let made =
            name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split_once('-')?.0.parse::<u64>().ok());
        if made.is_some_and(|made| seconds_now().saturating_sub(made) > STALE_AFTER.as_secs()) {
            let _ = std::fs::remove_dir(entry.path());
        }
    }
}

impl Cgroups {
    /// Removes the groups that a killed daemon left: now, and again once the youngest count as stale.
    pub async fn clear_stale() {
        for pause in [Duration::ZERO, STALE_AFTER + Duration::from_secs(2)] {
            tokio::time::sleep(pause).await;
            let controllers = [Controller::Memory, Controller::Pids, Controller::Cpu];
            for (parent, _) in controllers.into_iter().flat_map(|it| hierarchy::starting_group(it.name())) {
                remove_stale(&parent);
            }
        }
    }

    pub fn add(&mut self, controller: Controller, value: u64) -> io::Result<()> {
        let (parent, is_unified) = hierarchy::parent_for(controller.name())?;
        let name = self.0.first().and_then(|other| other.folder.file_name()).map_or_else(
            || format!("{PREFIX}{}-{}", seconds_now(), uuid::Uuid::new_v4().simple()).into(),
            ToOwned::to_owned,
        );
        let folder = parent.join(name);
        if !folder.exists() {
            remove_stale(&parent);
            naming(&parent, std::fs::create_dir(&folder))?;
        }
        // Runtimes size their heaps and pools by what they read there, whatever our umask.
        let _ = rustix::fs::chmod(&folder, 0o755.into());
        let applied = Applied { controller, value, folder, is_unified, hits: Mutex::default() };
        let outcome = applied.write();
        match &outcome {
            Ok(()) => self.0.push(applied),
            Err(_) if self.0.iter().any(|other| other.folder == applied.folder) => {}
            Err(_) => _ = std::fs::remove_dir(&applied.folder),
        }
        outcome
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_unified(&self) -> bool {
        self.0.iter().any(|applied| applied.is_unified)
    }

    /// The files to which a process writes `0` to come under the limits.
    pub fn entry_files(&self) -> io::Result<Vec<OwnedFd>> {
        let mut groups: Vec<&Applied> = self.0.iter().collect();
        groups.dedup_by_key(|applied| &applied.folder);
        groups.into_iter().map(Applied::entry_file).collect()
    }

    /// The key and value of each limit that has killed a process, or refused one, since the last call.
    pub fn newly_hit(&self) -> Vec<(&'static str, u64)> {
        let is_hit = |applied: &&Applied| {
            let (file, counter) = match (applied.controller, applied.is_unified) {
                (Controller::Memory, true) => ("memory.events", "oom_kill "),
                (Controller::Memory, false) => ("memory.oom_control", "oom_kill "),
                (Controller::Pids, _) => ("pids.events", "max "),
                (Controller::Cpu, _) => return false,
            };
            let text = std::fs::read_to_string(applied.folder.join(file)).unwrap_or_default();
            let hits = text.lines().find_map(|line| line.strip_prefix(counter)?.parse().ok());
            hits.is_some_and(|hits| std::mem::replace(&mut *applied.hits.lock(), hits) < hits)
        };
        self.0.iter().filter(is_hit).map(|applied| (applied.controller.key(), applied.value)).collect()
    }

    pub fn remove(&self) {
        self.0.iter().for_each(|applied| drop(std::fs::remove_dir(&applied.folder)));
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        self.remove();
    }
}
