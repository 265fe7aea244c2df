//! File rules as grants of whole trees.
//!
//! A tree with a refused part is divided: what is beside that part is granted piece by piece. Files
//! that appear in a divided folder later get no grant, so a folder that work goes on in is not
//! divided, and the refusal is reported as not holding there.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use agentsh_base::path::as_bytes;
use agentsh_policy::files::{Anyone, Claim, Cover, FileRules, Ops, Sight, Unjudged};
use agentsh_policy::{Decision, Rule};
use landlock::{ABI, AccessFs, BitFlags, PathBeneath, RulesetCreated, RulesetCreatedAttr, make_bitflags};
use rustix::fs::{self, FileType, Mode, OFlags};

use crate::{Error, Shortfall, Version};

const MAX_VISITS: usize = 200_000;
/// Stands for a file that no rule names.
const ANY_NAME: &str = "\u{1}";

type Rights = BitFlags<AccessFs>;

/// What the policy must say for a right to be granted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Permits(Ops),
    /// No rule sends this delete to the trash, which nothing could do.
    Unkept(Ops),
}

const RIGHTS: [(Rights, &[Need]); 11] = [
    (make_bitflags!(AccessFs::{ReadFile | Execute}), &[Need::Permits(Ops::OPEN)]),
    (make_bitflags!(AccessFs::{ReadDir}), &[Need::Permits(Ops::LIST)]),
    (make_bitflags!(AccessFs::{WriteFile}), &[Need::Permits(Ops::MODIFY)]),
    (make_bitflags!(AccessFs::{Truncate}), &[Need::Permits(Ops::TRUNCATE), Need::Unkept(Ops::UNLINK)]),
    (make_bitflags!(AccessFs::{MakeReg}), &[Need::Permits(Ops::MKFILE)]),
    (make_bitflags!(AccessFs::{MakeDir}), &[Need::Permits(Ops::MKDIR)]),
    (make_bitflags!(AccessFs::{MakeSym}), &[Need::Permits(Ops::SYMLINK)]),
    (make_bitflags!(AccessFs::{MakeSock | MakeFifo}), &[Need::Permits(Ops::MKNOD)]),
    (make_bitflags!(AccessFs::{RemoveFile}), &[Need::Permits(Ops::UNLINK), Need::Unkept(Ops::UNLINK)]),
    (make_bitflags!(AccessFs::{RemoveDir}), &[Need::Permits(Ops::RMDIR), Need::Unkept(Ops::RMDIR)]),
    (make_bitflags!(AccessFs::{Refer}), &[Need::Permits(Ops::RENAME)]),
];

impl Need {
    fn op(self) -> Ops {
        let (Self::Permits(op) | Self::Unkept(op)) = self;
        op
    }

    fn is_met_by(self, rule: &Rule) -> bool {
        match self {
            Self::Permits(_) => rule.permits(),
            // The presets keep files outside the workspace only where there is a trash.
            Self::Unkept(_) if rule.origin.built_in && rule.name.starts_with("keep-") => true,
            Self::Unkept(_) => rule.decision != Decision::SoftDelete,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TreeAction {
    Withhold,
    Divide,
    Grant,
}

struct TreeNode<'a> {
    path: &'a Path,
    claims: Vec<Claim<'a>>,
    /// Its entries come and go, and must have its rights.
    is_busy: bool,
}

struct Walk<'a> {
    ruleset: &'a mut RulesetCreated,
    rules: &'a FileRules,
    workspace: &'a Path,
    /// Where the rules' patterns begin.
    roots: BTreeSet<PathBuf>,
    shortfall: &'a mut Shortfall,
    visits: usize,
}

fn pin(folder: impl AsFd, name: &OsStr) -> Option<OwnedFd> {
    fs::openat(folder, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).ok()
}

pub fn grant(
    ruleset: &mut RulesetCreated,
    version: Version,
    rules: &FileRules,
    workspace: &Path,
    shortfall: &mut Shortfall,
) -> Result<(), Error> {
    let mut governed = Ops::OPEN | Ops::MODIFY | Ops::CREATE.difference(Ops::LINK) | Ops::DELETE;
    governed.set(Ops::TRUNCATE, version.governs_truncation());
    for reach in rules.reaches().filter(|reach| !reach.ops.is_empty()) {
        let is_unseen = !reach.rule.permits() && !reach.ops.intersects(governed);
        if is_unseen || matches!(reach.rule.decision, Decision::Audit | Decision::Redirect) {
            shortfall.files.entry(reach.rule.name.clone()).or_default();
        }
    }
    let roots = rules.reaches().map(|reach| OsStr::from_bytes(&reach.root).into()).collect();
    let mut walk = Walk { ruleset, rules, workspace, roots, shortfall, visits: 0 };
    let root = pin(fs::CWD, "/".as_ref()).ok_or(Error::Missing)?;
    walk.visit(Path::new("/"), &root, version.file_rights())
}

impl Walk<'_> {
    /// Settles `wanted`, the rights that no folder above has granted or withheld.
    fn visit(&mut self, path: &Path, handle: &OwnedFd, wanted: Rights) -> Result<(), Error> {
        self.visits += 1;
        if self.visits > MAX_VISITS {
            return Err(Error::TooLarge(MAX_VISITS));
        }
        let Ok(stat) = fs::fstat(handle) else { return Ok(()) };
        let open =
            RIGHTS.into_iter().map(|(rights, needs)| (rights & wanted, needs)).filter(|it| !it.0.is_empty());
        let (mut granted, mut divided) = (Rights::empty(), Rights::empty());
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => {}
            FileType::Directory => {
                let is_for_work = path.starts_with(self.workspace) || stat.st_mode & libc::S_ISVTX != 0;
                let fills = self.meets(&path.join(ANY_NAME), Need::Permits(Ops::MKFILE));
                let is_busy = (is_for_work && fills) || path == "/dev/pts";
                let folder = TreeNode { path, claims: self.rules.claims(as_bytes(path)), is_busy };
                for (rights, needs) in open {
                    let mut unheld = Vec::new();
                    match needs.iter().map(|&need| self.step(&folder, need, &mut unheld)).min() {
                        Some(TreeAction::Grant) => {
                            granted |= rights;
                            for (name, place) in unheld {
                                self.shortfall.files.entry(name).or_default().extend(place);
                            }
                        }
                        Some(TreeAction::Divide) => divided |= rights,
                        _ => {}
                    }
                }
            }
            _ => {
                // The right to read goes to this very file, so it can depend on what the file is.
                let is_met = |&need: &Need| match need {
                    Need::Permits(Ops::OPEN) => {
                        self.rules.decide(as_bytes(path), Ops::OPEN, &Anyone).permits()
                    }
                    _ => self.meets(path, need),
                };
                let met = open.filter(|(_, needs)| needs.iter().all(is_met));
                granted = met.fold(granted, |all, (rights, _)| all | rights) & AccessFs::from_file(ABI::V3);
            }
        }
        if !granted.is_empty() {
            self.ruleset.add_rule(PathBeneath::new(handle, granted))?;
        }
        for name in if divided.is_empty() { BTreeSet::new() } else { self.entries(path, handle) } {
            if let Some(entry) = pin(handle, &name) {
                self.visit(&path.join(name), &entry, divided)?;
            }
        }
        Ok(())
    }

    /// A folder that we may not list can still lead to what a rule names.
    fn entries(&self, path: &Path, handle: &OwnedFd) -> BTreeSet<OsString> {
        let listed = std::fs::read_dir(agentsh_base::files::pin_path(&handle)).into_iter().flatten();
        let named = self.roots.iter().filter_map(|root| root.strip_prefix(path).ok()?.iter().next());
        listed.flatten().map(|entry| entry.file_name()).chain(named.map(ToOwned::to_owned)).collect()
    }

    fn meets(&self, path: &Path, need: Need) -> bool {
        need.is_met_by(self.rules.decide_on(as_bytes(path), need.op(), &Unjudged(&Anyone), Sight::Blind))
    }

    /// `unheld` gets the rules that a grant would break, and the folder if it is only here.
    fn step(
        &mut self,
        folder: &TreeNode<'_>,
        need: Need,
        unheld: &mut Vec<(String, Option<PathBuf>)>,
    ) -> TreeAction {
        let (op, path) = (need.op(), folder.path);
        let makes_files = op.intersects(Ops::MKFILE | Ops::SYMLINK | Ops::MKNOD);
        let default = self.rules.default_for(op);
        let default =
            Claim { rule: default, ops: op, cover: Cover::Whole, except: Cover::Nothing, is_favour: false };
        let mut heard: Vec<Claim<'_>> = Vec::new();
        for claim in folder.claims.iter().chain([&default]) {
            let vetoes = makes_files && claim.rule.refuses() && claim.ops.contains(Ops::MODIFY);
            if claim.ops.intersects(op) || vetoes {
                heard.push(*claim);
                if (claim.cover, claim.except, claim.is_favour) == (Cover::Whole, Cover::Nothing, false) {
                    break;
                }
            }
        }
        let (grants, objections): (Vec<Claim<'_>>, Vec<_>) =
            heard.iter().partition(|claim| need.is_met_by(claim.rule));
        let objections: Vec<_> = objections.into_iter().filter(|claim| !claim.is_favour).collect();
        let has_parts = heard.iter().any(|claim| claim.cover == Cover::Part || claim.except == Cover::Part);
        let divide_or_withhold = if has_parts { TreeAction::Divide } else { TreeAction::Withhold };

        if let Need::Unkept(_) = need {
            self.shortfall.unkept.extend(objections.iter().map(|claim| claim.rule.name.clone()));
            let is_beneath = objections.iter().any(|it| it.cover == Cover::Part || it.except == Cover::Part);
            return match objections.is_empty() {
                true => TreeAction::Grant,
                false if is_beneath || self.meets(&path.join(ANY_NAME), need) => divide_or_withhold,
                false => TreeAction::Withhold,
            };
        }
        // A process's own part of /proc has no lasting name, and programs need to read it.
        let is_own_process = path == "/proc" && op == Ops::OPEN && !grants.is_empty();
        if !is_own_process && !self.meets(&path.join(ANY_NAME), need) {
            let lost =
                grants.iter().filter(|it| it.is_favour || it.cover == Cover::Scattered || path == "/proc");
            let lost = lost.filter(|claim| !claim.rule.origin.built_in);
            self.shortfall.narrowed.extend(lost.map(|claim| claim.rule.name.clone()));
            let leads_on = grants.iter().any(|claim| claim.cover >= Cover::Part && !claim.is_favour);
            return if leads_on && path != "/proc" { divide_or_withhold } else { TreeAction::Withhold };
        }
        // Names are not secret, and a divided folder could not be listed.
        if op == Ops::LIST {
            return TreeAction::Grant;
        }
        if !folder.is_busy
            && !is_own_process
            && has_parts
            && objections.iter().any(|claim| claim.cover >= Cover::Part)
        {
            return TreeAction::Divide;
        }
        let place = |claim: &Claim<'_>| (claim.cover >= Cover::Part).then(|| path.to_owned());
        // Nothing lies deeper there than `/dev/pts/*`.
        let broken = objections.iter().filter(|claim| path != "/dev/pts" || claim.cover != Cover::Whole);
        unheld.extend(broken.map(|claim| (claim.rule.name.clone(), place(claim))));
        TreeAction::Grant
    }
}
