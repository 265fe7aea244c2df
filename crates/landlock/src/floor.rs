//! The floor under the brokers: the smallest set of trees that holds everything the policy allows.

use std::ffi::OsStr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agentsh_base::path::way_to;
use agentsh_policy::Rule;
use agentsh_policy::files::{FileRules, Ops};
use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, RulesetAttr, RulesetCreatedAttr, Scope, make_bitflags,
};
use rustix::fs::{FileType, Mode, OFlags};

use crate::{Error, Ruleset, Version};

/// `overlay` is the root of a mount that enforces `rules` itself, and is granted whole.
///
/// The first ABI will do, although it lets no file move between folders: the brokers move them.
pub fn floor(version: Version, rules: &FileRules, overlay: Option<BorrowedFd<'_>>) -> Result<Ruleset, Error> {
    let handled = version.file_rights();
    let mut ruleset =
        landlock::Ruleset::default().handle_access(handled)?.scope(Scope::from_all(ABI::V6))?.create()?;
    if let Some(root) = overlay {
        ruleset = ruleset.add_rule(PathBeneath::new(root, rights(Ops::all()) & handled))?;
    }
    for (root, ops) in grants(rules) {
        let open = |path: &Path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
        let root = Path::new(OsStr::from_bytes(&root));
        // The kernel itself opens a program to run it, so a tree that is yet to be made must be
        // readable through its nearest existing folder. Every other open is the broker's.
        let found = open(root)
            .map(|tree| (tree, ops))
            .or_else(|| Some((root.ancestors().find_map(open)?, ops & Ops::READ)));
        if let Some((tree, ops)) = found.filter(|(tree, ops)| has_rights(tree, *ops)) {
            ruleset = ruleset.add_rule(PathBeneath::new(tree, rights(ops) & handled))?;
        }
    }
    Ruleset::new(version, ruleset)
}

/// The trees that hold what `rules` allow or ask about, less those that an earlier rule refuses whole.
fn grants(rules: &FileRules) -> Vec<(Vec<u8>, Ops)> {
    let (mut granted, mut settled) = (Vec::new(), rustc_hash::FxHashMap::<Vec<u8>, Ops>::default());
    let may_permit = |rule: &Rule| rule.permits() || rule.asks();
    let by_default = Ops::all().iter().filter(|&op| may_permit(rules.default_for(op))).collect();
    let reaches = rules.reaches().map(|reach| (reach.root, reach.ops, may_permit(reach.rule), reach.whole));
    for (root, ops, permits, whole) in reaches.chain([(b"/".to_vec(), by_default, true, true)]) {
        if permits {
            let left = way_to(&root).filter_map(|tree| settled.get(tree)).fold(ops, |left, &it| left - it);
            granted.extend((!left.is_empty()).then(|| (root.clone(), left)));
        }
        if permits || whole {
            *settled.entry(root).or_insert(Ops::empty()) |= ops;
        }
    }
    granted
}

/// The right to list or delete belongs to folders, and a rule that is left with none is an error.
fn has_rights(tree: &OwnedFd, ops: Ops) -> bool {
    let is_file = rustix::fs::fstat(tree).is_ok_and(|it| !FileType::from_raw_mode(it.st_mode).is_dir());
    rights(ops).intersects(if is_file { AccessFs::from_file(ABI::V3) } else { BitFlags::all() })
}

fn rights(ops: Ops) -> BitFlags<AccessFs> {
    let makes = make_bitflags!(AccessFs::{MakeReg | MakeDir | MakeSym | MakeSock | MakeFifo | Refer});
    let removes = make_bitflags!(AccessFs::{RemoveFile | RemoveDir});
    let table = [
        (Ops::OPEN, make_bitflags!(AccessFs::{ReadFile | Execute})),
        (Ops::LIST, AccessFs::ReadDir.into()),
        (Ops::MODIFY | Ops::TRUNCATE | Ops::MKFILE, make_bitflags!(AccessFs::{WriteFile | Truncate})),
        (Ops::CREATE | Ops::RENAME, makes),
        (Ops::DELETE | Ops::RENAME, removes),
    ];
    table
        .into_iter()
        .filter(|&(needs, _)| ops.intersects(needs))
        .fold(BitFlags::empty(), |all, (_, rights)| all | rights)
}
