//! File rules. Every path given here is absolute and free of symlinks.

mod changes;
mod compile;
mod cover;
mod essentials;
mod grants;
mod moves;
mod ops;
mod ownership;
mod redirect;
mod secrets;

use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use self::changes::Changes;
pub use self::changes::{FileAccess, Guard, MAX_JUDGED_BYTES, Unjudged, git_config};
pub(crate) use self::changes::{NamedChange, WrittenKeys};
pub use self::cover::{Claim, Cover};
pub use self::grants::Grantee;
pub use self::moves::{FileTarget, Kind, Move};
pub use self::ops::Ops;
use self::ownership::Condition;
pub use self::ownership::{Inode, Owner, Ownership, Sight, Whose};
use self::redirect::FileRedirect;
use crate::paths::{PathPattern, Segment};
use crate::rule::{Decision, Rule};
use crate::tree::PathTree;

/// The process that asks. It is consulted only for a rule that has `programs` or `granted_to`.
pub trait Actor {
    fn program(&self) -> Option<&[u8]> {
        None
    }

    /// The name of the grant that this very process holds.
    fn grant(&self) -> Option<&str> {
        None
    }

    /// With no program, whether to assume the one that a rule favours.
    fn is_favoured(&self) -> bool {
        false
    }

    /// Whether a rule with `changes` is to match all of its changes.
    fn is_unjudged(&self) -> bool {
        false
    }
}

/// No process in particular: rules with `programs` refuse it and grant it nothing.
pub struct Anyone;

impl Actor for Anyone {}

/// Whichever process may do the most: rules with `programs` grant it all, and refuse it nothing.
pub struct MostPrivileged;

impl Actor for MostPrivileged {
    fn is_favoured(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct FileRule {
    rule: Rule,
    ops: Ops,
    patterns: Vec<PathPattern>,
    exceptions: Vec<PathPattern>,
    programs: Option<PathTree<()>>,
    /// Only a rule that permits has them.
    grantees: Option<Vec<Grantee>>,
    condition: Option<Condition>,
    stand_in: Option<crate::stand_in::Format>,
    changes: Option<Arc<Changes>>,
    redirect: Option<FileRedirect>,
}

impl FileRule {
    fn covers(&self, op: Ops, vetoes: Ops) -> bool {
        self.ops.intersects(op) || (self.rule.objects() && self.ops.intersects(vetoes))
    }

    /// It is for every process, for anybody's files, and for any change.
    fn is_for_all(&self) -> bool {
        self.programs.is_none()
            && self.grantees.is_none()
            && self.condition.is_none()
            && self.changes.is_none()
    }

    fn binds(&self, actor: &dyn Actor) -> bool {
        if self.changes.is_some() && !actor.is_unjudged() {
            return false;
        }
        let holds = |grantee: &Grantee| actor.is_favoured() || actor.grant() == Some(grantee.0);
        if self.grantees.as_ref().is_some_and(|grantees| !grantees.iter().any(holds)) {
            return false;
        }
        let Some(programs) = &self.programs else { return true };
        actor
            .program()
            .map_or(self.rule.permits() == actor.is_favoured(), |program| programs.contains(program))
    }
}

/// A new file is also written, so a refusal to write it that stands earlier counts too.
fn implied_by(op: Ops) -> Ops {
    match op {
        Ops::MKFILE | Ops::LINK | Ops::SYMLINK | Ops::MKNOD => Ops::MODIFY,
        _ => Ops::empty(),
    }
}

/// A pattern from the `paths` or the `except` of the rule with this index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PatternRef {
    Rule(usize),
    Exception(usize),
}

#[derive(Debug)]
pub struct FileRules {
    rules: Vec<FileRule>,
    index: PathTree<PatternRef>,
    /// For each folder that a refusing rule names on the way to its files: such a path, and where in it
    /// the rest begins.
    above_protected: PathTree<(Arc<[u8]>, usize)>,
    /// The paths at which a granting rule would follow a symlink when it is next compiled.
    granted_roots: PathTree<()>,
    /// What any `soft_delete` rule names.
    kept: PathTree<()>,
    redirected_grant: Rule,
    default_read: Rule,
    default_change: Rule,
    /// In a rehearsal: the rules whose secret denials hold where one of these is waived.
    floor: Option<Box<FileRules>>,
    /// The workspace, and the folders that were added to it.
    workspaces: Vec<Vec<u8>>,
    secret_files: secrets::SecretFiles,
    /// What any rule's `unless` or `only` names.
    asked: Whose,
    ownership: OnceLock<Arc<dyn Ownership>>,
}

/// The part of the file system that one pattern of one rule reaches.
#[derive(Debug)]
pub struct Reach<'a> {
    pub rule: &'a Rule,
    pub ops: Ops,
    /// Everything that matches is this path or lies beneath it.
    pub root: Vec<u8>,
    /// The rule covers `root` and all beneath it, for every program and whosever the files are.
    pub whole: bool,
}

impl FileRules {
    /// The first rule that covers `op` on `path`.
    pub fn decide(&self, path: &[u8], op: Ops, actor: &dyn Actor) -> &Rule {
        self.decide_on(path, op, actor, Sight::Named)
    }

    /// The same, for a caller that knows more of the file than its name.
    pub fn decide_on(&self, path: &[u8], op: Ops, actor: &dyn Actor, sight: Sight<'_>) -> &Rule {
        self.first((path, sight), op, implied_by(op), actor)
    }

    /// Those of `ops` for which [`Self::decide`] gives a plain allow whoever asks and whosever the file is.
    /// It costs one look-up.
    pub fn open_to_all(&self, path: &[u8], ops: Ops) -> Ops {
        let matches = self.matches(path);
        let is_open = |&op: &Ops| self.is_open_by(&matches, op);
        // The making of such a file has to be recorded.
        let is_recorded = ops.intersects(Ops::CREATE) && self.hangs_on_owner_by(path, &matches);
        ops.difference(if is_recorded { Ops::CREATE } else { Ops::empty() }).iter().filter(is_open).collect()
    }

    fn is_open_by(&self, matches: &[PatternRef], op: Ops) -> bool {
        // Leaving out what allows only some programs can only make the answer stricter.
        let counts = |it: &&FileRule| {
            it.covers(op, implied_by(op)) && (it.is_for_all() || it.rule.decision != Decision::Allow)
        };
        let first = matches.iter().find_map(|&found| self.named_by(found, matches).filter(counts));
        first.map_or(self.default_for(op), |it| &it.rule).decision == Decision::Allow
    }

    /// Tells whether a name in `folder` is [open to all](Self::open_to_all) for `read`, and is not
    /// [guarded](Self::is_guarded). The folder is looked up once.
    pub fn plain_reads_in(&self, folder: &[u8], read: Ops) -> impl Fn(&[u8]) -> bool + use<'_> {
        let folder = self.index.after(folder);
        move |name| {
            let mut matches: SmallVec<[PatternRef; 16]> =
                self.index.matches_beneath(folder.clone(), name).copied().collect();
            matches.sort_unstable();
            let guards = |it: &PatternRef| matches!(it, &PatternRef::Rule(index) if self.rules[index].changes.is_some());
            self.is_open_by(&matches, read) && (read == Ops::LIST || !matches.iter().any(guards))
        }
    }

    /// What `access(2)` should answer when it asks about `op`.
    pub fn probe(&self, path: &[u8], op: Ops, actor: &dyn Actor) -> &Rule {
        let verdict = self.decide(path, op, actor);
        if Ops::READ.contains(op) {
            verdict.unless_preceded_by(self.decide(path, Ops::ACCESS, actor))
        } else {
            verdict
        }
    }

    /// The first rule that covers `op`, or that refuses one of `vetoes`.
    fn first(&self, (path, sight): (&[u8], Sight<'_>), op: Ops, vetoes: Ops, actor: &dyn Actor) -> &Rule {
        let sight = match sight {
            Sight::Named | Sight::Pinned(_) if Ops::CREATE.intersects(op | vetoes) => Sight::New,
            other => other,
        };
        let first = |covers: &dyn Fn(&FileRule) -> bool| {
            self.find_on((path, sight), actor, covers)
                .map_or_else(|| self.default_for(op), |found| &found.rule)
        };
        let rule = first(&|it| it.covers(op, vetoes));
        if rule.asks() {
            // A grant of one of `vetoes` would not be a grant of `op`.
            return rule.and(first(&|it| it.covers(op, if it.rule.asks() { Ops::empty() } else { vetoes })));
        }
        let Some(floor) = self.floor.as_ref().filter(|_| rule.objects() && rule.permits()) else {
            return rule;
        };
        let refusal = |op, vetoes| {
            Some(&floor.find_on((path, sight), actor, &|it| it.covers(op, vetoes))?.rule)
                .filter(|it| it.refuses())
        };
        // A secret is what the floor does not let be read.
        refusal(Ops::OPEN, Ops::empty()).and_then(|_| refusal(op, vetoes)).unwrap_or(rule)
    }

    fn find(&self, path: &[u8], actor: &dyn Actor, covers: &dyn Fn(&FileRule) -> bool) -> Option<&FileRule> {
        self.find_on((path, Sight::Named), actor, covers)
    }

    fn find_on(
        &self,
        (path, sight): (&[u8], Sight<'_>),
        actor: &dyn Actor,
        covers: &dyn Fn(&FileRule) -> bool,
    ) -> Option<&FileRule> {
        let matches = self.matches(path);
        let applies = |it: &&FileRule| covers(it) && it.binds(actor) && self.concerns(it, path, sight);
        matches.iter().find_map(|&found| self.named_by(found, &matches).filter(applies))
    }

    /// In the order of their rules.
    fn matches(&self, path: &[u8]) -> SmallVec<[PatternRef; 8]> {
        let mut matches: SmallVec<_> = self.index.matches(path).copied().collect();
        matches.sort_unstable();
        matches
    }

    /// The rule behind one of a path's `matches`, unless another is its exception.
    fn named_by(&self, found: PatternRef, matches: &[PatternRef]) -> Option<&FileRule> {
        let PatternRef::Rule(index) = found else { return None };
        matches.binary_search(&PatternRef::Exception(index)).is_err().then(|| &self.rules[index])
    }

    /// Every rule that covers `op` on `path`, whether or not an earlier one wins.
    pub fn matching(&self, path: &[u8], op: Ops, actor: &dyn Actor) -> Vec<&Rule> {
        let matches = self.matches(path);
        let named = matches.iter().filter_map(|&found| self.named_by(found, &matches));
        named.filter(|it| it.ops.intersects(op) && it.binds(actor)).map(|it| &it.rule).collect()
    }

    /// The rule, if any, by which this goes to the trash when it is deleted, cut short or replaced.
    pub fn keeper(&self, path: &[u8], kind: Kind, actor: &dyn Actor) -> Option<&Rule> {
        let op = if kind == Kind::Directory { Ops::RMDIR } else { Ops::UNLINK };
        if !self.may_keep(path) {
            return None;
        }
        // A delete that was approved is as easily regretted as any other, and a file that may not be
        // deleted may still be overwritten.
        let found =
            self.find(path, actor, &|it| it.ops.intersects(op) && !it.rule.asks() && !it.rule.refuses());
        let rule = found.map_or_else(|| self.default_for(op), |found| &found.rule);
        if rule.objects() && rule.permits() {
            // The one that `stand_on` added.
            return self.rules.last().map(|last| &last.rule);
        }
        (rule.decision == Decision::SoftDelete).then_some(rule)
    }

    /// False if [`Self::keeper`] is `None` whoever asks.
    pub fn may_keep(&self, path: &[u8]) -> bool {
        let keeps = |matches: &[PatternRef]| {
            let mut named = matches.iter().filter_map(|&found| self.named_by(found, matches));
            let deletes = |it: &FileRule| it.ops.contains(Ops::UNLINK | Ops::RMDIR) && it.is_for_all();
            let keeps = |it: &FileRule| it.rule.decision == Decision::SoftDelete;
            named
                .find(|it| keeps(it) || (it.rule.decision == Decision::Allow && deletes(it)))
                .is_some_and(keeps)
        };
        self.kept.contains(path) && keeps(&self.matches(path))
    }

    pub fn has(&self, decision: Decision) -> bool {
        self.rules.iter().any(|rule| rule.rule.decision == decision)
    }

    /// Whether a rule grants something by a path that leads through `folder`.
    pub fn grants_beneath(&self, folder: &[u8]) -> bool {
        self.granted_roots.contains(folder)
    }

    pub fn default_for(&self, op: Ops) -> &Rule {
        if Ops::READ.contains(op) { &self.default_read } else { &self.default_change }
    }

    /// Every pattern of every rule, in the order they apply.
    pub fn reaches(&self) -> impl Iterator<Item = Reach<'_>> {
        self.rules.iter().flat_map(|it @ FileRule { rule, ops, patterns, exceptions, .. }| {
            patterns.iter().map(move |pattern| {
                let (root, rest) = pattern.split();
                let whole = rest == [Segment::AnyDepth] && exceptions.is_empty() && it.is_for_all();
                Reach { rule, ops: *ops, root, whole }
            })
        })
    }
}
