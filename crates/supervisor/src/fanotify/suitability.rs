//! Whether a session's rules would all hold with its walks off the broker.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use agentsh_base::path::is_within;
use agentsh_broker::Identity;
use agentsh_policy::Decision;
use agentsh_policy::files::{Cover, FileRules, MostPrivileged, Ops};

const READS: Ops = Ops::OPEN.union(Ops::LIST);
/// The kernel mounts this folder at its first use, with no mark.
const SELF_MOUNTING: &[u8] = b"/sys/kernel/debug/tracing/#any";
/// The bounds of the search for named pipes, and the folders that it passes over.
const MAX_FOLDERS: usize = 64;
const MAX_ENTRIES: usize = 1000;
const UNSEARCHED: [&str; 4] = [".git", ".venv", "node_modules", "target"];

pub fn suits_fanotify(rules: &FileRules, workspace: &Path, owner: &Identity) -> bool {
    only_allows_or_denies(rules)
        && floor_passes_reads(rules)
        && lists_all_of_proc(rules)
        && rules.open_to_all(SELF_MOUNTING, READS) == READS
        && keeps_the_top_level(rules)
        && !has_denied_pipe(rules, workspace)
        && agentsh_broker::takes_descriptors(owner)
}

/// An event cannot be sent elsewhere, nor its wait be interrupted, and an exec would be audited twice.
fn only_allows_or_denies(rules: &FileRules) -> bool {
    let mut reads = rules.reaches().filter(|reach| reach.ops.intersects(READS));
    reads.all(|reach| matches!(reach.rule.decision, Decision::Allow | Decision::Deny))
}

/// Landlock is asked first, and what it refuses names no rule.
fn floor_passes_reads(rules: &FileRules) -> bool {
    rules.default_for(Ops::OPEN).decision == Decision::Allow && rules.open_to_all(b"/#any", READS) == READS
}

/// Its folders raise no events. A pattern for a name at any depth is not taken to be about them.
fn lists_all_of_proc(rules: &FileRules) -> bool {
    let is_open = |path: &&str| rules.open_to_all(path.as_bytes(), Ops::LIST) == Ops::LIST;
    let names_it = rules.reaches().any(|it| {
        it.rule.refuses()
            && !it.rule.origin.built_in
            && it.ops.contains(Ops::LIST)
            && is_within(&it.root, b"/proc")
    });
    let reaches_it = rules.claims(b"/proc").iter().any(|it| {
        it.rule.refuses()
            && !it.rule.origin.built_in
            && it.ops.contains(Ops::LIST)
            && it.cover != Cover::Scattered
    });
    ["/proc", "/proc/self", "/proc/1/fd", "/proc/sys"].iter().all(is_open) && !names_it && !reaches_it
}

/// A command can run nothing from an entry of `/` that is newer than itself.
fn keeps_the_top_level(rules: &FileRules) -> bool {
    let may_make = |path: &[u8]| {
        [Ops::MKDIR, Ops::MKFILE].into_iter().any(|op| !rules.decide(path, op, &MostPrivileged).refuses())
    };
    let mut tops: Vec<Vec<u8>> = vec![b"/#any".to_vec()];
    for reach in rules.reaches().filter(|it| !it.rule.refuses() && it.ops.intersects(Ops::CREATE)) {
        let end = reach.root.iter().skip(1).position(|&byte| byte == b'/');
        if end.is_none() && !tops.contains(&reach.root) {
            tops.push(reach.root);
        }
    }
    !tops.iter().any(|top| rustix::fs::lstat(top.as_slice()).is_err() && may_make(top))
}

/// A named pipe raises no event, and some secret managers serve `.env` through one. The search starts at the
/// top, and is kept short, since every session pays for it.
fn has_denied_pipe(rules: &FileRules, workspace: &Path) -> bool {
    let (mut folders, mut entries_left) = (VecDeque::from([workspace.to_owned()]), MAX_ENTRIES);
    for _ in 0..MAX_FOLDERS {
        let Some(folder) = folders.pop_front() else { break };
        let allowed = if folder == workspace { usize::MAX } else { entries_left };
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten().take(allowed) {
            entries_left = entries_left.saturating_sub(1);
            let Ok(kind) = entry.file_type() else { continue };
            if kind.is_fifo() && rules.open_to_all(entry.path().as_os_str().as_bytes(), Ops::OPEN).is_empty()
            {
                return true;
            }
            if kind.is_dir()
                && folders.len() < MAX_FOLDERS
                && !UNSEARCHED.iter().any(|it| entry.file_name() == *it)
            {
                folders.push_back(entry.path());
            }
        }
    }
    false
}
