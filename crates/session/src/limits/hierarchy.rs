//! Where sessions' cgroups can be made: beneath the group that the daemon was started in.

use std::io;
use std::path::{Path, PathBuf};

use agentsh_base::path::path;
use agentsh_base::text::lossy;

use super::census::ProcessUsage;

/// With cgroup v2, where the daemon goes to leave its group free for children.
const OWN_LEAF: &str = "agentsh-daemon";
/// Our helpers may fork while we move them.
const MOVES: usize = 5;
const MAX_GENERATIONS: usize = 4096;

pub fn naming<T>(path: &Path, outcome: io::Result<T>) -> io::Result<T> {
    outcome.map_err(|cause| io::Error::new(cause.kind(), format!("{}: {cause}", path.display())))
}

/// Never creates the file, as it might in a folder that is no cgroup.
pub fn open(file: &Path) -> io::Result<std::fs::File> {
    naming(file, std::fs::File::options().write(true).open(file))
}

pub fn set(file: &Path, value: &str) -> io::Result<()> {
    naming(file, io::Write::write_all(&mut open(file)?, value.as_bytes()))
}

/// A group whose children get this controller, and whether it is in the unified hierarchy.
pub fn parent_for(controller: &str) -> io::Result<(PathBuf, bool)> {
    let (group, is_unified) = starting_group(controller)?;
    if is_unified {
        delegate(&group, controller)?;
    }
    Ok((group, is_unified))
}

/// The same group, without making it ready.
pub fn starting_group(controller: &str) -> io::Result<(PathBuf, bool)> {
    let (mut group, is_unified) = own_group(controller)?;
    if is_unified && group.ends_with(OWN_LEAF) {
        group.pop();
    }
    Ok((group, is_unified))
}

fn own_group(controller: &str) -> io::Result<(PathBuf, bool)> {
    let has_us = |list: &str| list.split(',').any(|name| name == controller);
    let groups = std::fs::read_to_string("/proc/self/cgroup")?;
    let groups: Vec<_> = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).collect();
    let named = groups.iter().find(|(controllers, _)| has_us(controllers));
    let own = named.or_else(|| groups.iter().find(|(controllers, _)| controllers.is_empty()));
    let mounts = std::fs::read("/proc/self/mountinfo")?;
    let found = agentsh_base::mounts::lines(&mounts).flatten().rev().find_map(|mount| {
        let is_ours = if named.is_some() {
            mount.kind == b"cgroup" && has_us(&lossy(&mount.options))
        } else {
            mount.kind == b"cgroup2"
        };
        Some(
            path(&mount.point)
                .join(Path::new(own?.1).strip_prefix(path(&mount.root)).ok().filter(|_| is_ours)?),
        )
    });
    Ok((found.ok_or_else(|| io::Error::other("no hierarchy has it"))?, named.is_none()))
}

fn words(file: &Path) -> io::Result<Vec<String>> {
    Ok(naming(file, std::fs::read_to_string(file))?.split_whitespace().map(str::to_owned).collect())
}

fn delegate(group: &Path, controller: &str) -> io::Result<()> {
    if !words(&group.join("cgroup.controllers"))?.iter().any(|name| name == controller) {
        return Err(io::Error::other(format!("{} has not been given it", group.display())));
    }
    let control = group.join("cgroup.subtree_control");
    open(&control)?;
    // Only the root, which has no type, may have both processes and controlled children. The kernel
    // would let `pids` and `cpu` through, and then let no process into any child.
    if group.join("cgroup.type").exists() {
        vacate(group)?;
    }
    set(&control, &format!("+{controller}"))
}

/// Moves our own processes to a leaf. Anyone else's are not ours to move.
fn vacate(group: &Path) -> io::Result<()> {
    let leaf = group.join(OWN_LEAF);
    for _ in 0..MOVES {
        let inhabitants = words(&group.join("cgroup.procs"))?;
        if inhabitants.is_empty() {
            return Ok(());
        }
        if inhabitants.iter().any(|pid| pid.parse().is_ok_and(is_stranger)) {
            break;
        }
        if !leaf.exists() {
            naming(group, std::fs::create_dir(&leaf))?;
            let _ = rustix::fs::chmod(&leaf, 0o755.into());
        }
        // One may have ended. If another stays, the next round sees it.
        inhabitants.iter().for_each(|pid| drop(set(&leaf.join("cgroup.procs"), pid)));
    }
    Err(io::Error::other(format!(
        "other processes share {} with the daemon, which needs a cgroup of its own",
        group.display()
    )))
}

/// Not this process, a descendant of it, or the init that it left behind as process 1.
fn is_stranger(pid: i32) -> bool {
    let own = std::process::id().cast_signed();
    let program = |pid: i32| std::fs::read(format!("/proc/{pid}/cmdline")).ok();
    if pid == 1 && rustix::process::getppid().is_some_and(|it| it.is_init()) && program(1) == program(own) {
        return false;
    }
    let has_ended = || pid != 0 && !Path::new(&format!("/proc/{pid}")).exists();
    let forebears = std::iter::successors(Some(pid), |&pid| ProcessUsage::read(pid).map(|it| it.parent));
    !forebears.take(MAX_GENERATIONS).any(|pid| pid == own) && !has_ended()
}
