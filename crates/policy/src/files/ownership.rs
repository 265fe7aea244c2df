//! `unless` and `only`: rules that ask whose a file is.
//!
//! The facts come from an [`Ownership`]. Without one, as in a policy's tests, whatever exists is the user's.

use std::sync::{Arc, OnceLock};

use agentsh_base::path::parent;

use super::{Anyone, FileRule, FileRules, Ops, PatternRef};
use crate::paths::{PathPattern, Segment};
use crate::rule::Rule;
use crate::tree::PathTree;
use crate::{ValueError, keywords, stand_in};

/// A device and an inode number.
pub type Inode = (u64, u64);

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Whose: u8 {
        const OWN = 1 << 0;
        const OWN_FOLDER = 1 << 1;
        const TRACKED = 1 << 2;
        const HARMLESS = 1 << 3;
        const FOLDER = 1 << 4;
    }
}

keywords!(
    Whose,
    "kind of file",
    [
        ("own", Self::OWN),
        ("own_folder", Self::OWN_FOLDER),
        ("tracked", Self::TRACKED),
        ("harmless", Self::HARMLESS),
        ("folder", Self::FOLDER),
    ]
);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// Nothing has this name.
    Nobody,
    User,
    /// A session moved it here from a place where it could read and change it.
    Adopted,
    /// A session made it.
    Session,
}

/// What is known of the files on the machine. With `pinned`, an answer is about that inode or is negative.
pub trait Ownership: Send + Sync + std::fmt::Debug {
    fn owner(&self, path: &[u8], pinned: Option<Inode>) -> Owner;
    /// The index of the git repository around this file, if it lists the file's content.
    fn index_with(&self, path: &[u8], pinned: Option<Inode>) -> Option<Vec<u8>>;
    /// `None` unless it is a regular file of no more than `limit` bytes.
    fn content(&self, path: &[u8], pinned: Option<Inode>, limit: u64) -> Option<Vec<u8>>;
    fn is_folder(&self, path: &[u8], pinned: Option<Inode>) -> bool;
}

/// Which file a question about a path is about.
#[derive(Debug, Clone, Copy)]
pub enum Sight<'a> {
    /// Whichever has that name now.
    Named,
    /// This one, which had that name a moment ago.
    Pinned(Inode),
    /// One that the session is about to make.
    New,
    /// One that is about to come along with a folder, from this path.
    Carried(&'a [u8]),
    /// Any that may ever have that name, the user's included.
    Blind,
}

impl Sight<'_> {
    fn pinned(self) -> Option<Inode> {
        if let Self::Pinned(inode) = self { Some(inode) } else { None }
    }
}

/// A rule's `unless` if it refuses, and its `only` if it permits.
#[derive(Debug)]
pub(super) struct Condition {
    whose: Whose,
    /// For `own_folder`: each pattern, cut after its first `**`. Few sessions need them.
    halves: OnceLock<Vec<Halves>>,
}

#[derive(Debug)]
struct Halves {
    head: PathTree<()>,
    /// `None` if the pattern names a fixed place, and is all in `head`.
    tail: Option<PathTree<()>>,
}

impl Halves {
    fn of(PathPattern(segments): &PathPattern) -> Self {
        let tree = |segments: &[Segment]| PathTree::from_iter([PathPattern(segments.to_vec())]);
        match segments.iter().position(|it| *it == Segment::AnyDepth).filter(|at| at + 1 < segments.len()) {
            Some(at) => Self { head: tree(&segments[..=at]), tail: Some(tree(&segments[at + 1..])) },
            None => Self { head: tree(segments), tail: None },
        }
    }
}

impl Condition {
    pub fn compile(unless: Whose, only: Option<Whose>, rule: &Rule) -> Result<Option<Self>, ValueError> {
        if only.is_some() && !rule.permits() {
            return Err("`only` needs a decision that permits, and a rule that refuses takes `unless`".into());
        }
        if !unless.is_empty() && !rule.refuses() {
            return Err("`unless` needs a decision that refuses, and a rule that permits takes `only`".into());
        }
        let whose = only.or((!unless.is_empty()).then_some(unless));
        Ok(whose.map(|whose| Self { whose, halves: OnceLock::new() }))
    }
}

impl FileRules {
    /// From now on, verdicts depend on whose the files are.
    pub fn consult(&self, ownership: Arc<dyn Ownership>) {
        self.floor.iter().for_each(|floor| floor.consult(Arc::clone(&ownership)));
        let _ = self.ownership.set(ownership);
    }

    /// Whether any rule asks whose a file is.
    pub fn asks_whose(&self) -> bool {
        !self.asked.is_empty() || self.grants_to_clients()
    }

    /// Whether any rule asks who made a folder.
    pub fn asks_about_folders(&self) -> bool {
        self.asked.contains(Whose::OWN_FOLDER)
    }

    /// Whether some verdict on this path depends on whose the file is, so that this must be recorded.
    pub fn hangs_on_owner(&self, path: &[u8]) -> bool {
        self.asks_whose() && self.hangs_on_owner_by(path, &self.matches(path))
    }

    pub(super) fn hangs_on_owner_by(&self, path: &[u8], matches: &[PatternRef]) -> bool {
        let mut undecided = Ops::all();
        for rule in matches.iter().filter_map(|&found| self.named_by(found, matches)) {
            if rule.condition.is_some() && rule.ops.intersects(undecided) {
                return true;
            }
            if rule.is_for_all() {
                undecided -= rule.ops;
            }
        }
        self.may_pass_for_client(path)
    }

    /// Whether every process may read and change this file, so that a new name for it gives away nothing.
    pub fn is_at_hand(&self, path: &[u8], inode: Inode) -> bool {
        let verdict = |op| self.decide_on(path, op, &Anyone, Sight::Pinned(inode));
        [Ops::OPEN, Ops::MODIFY].map(verdict).iter().all(|rule| rule.permits() && !rule.objects())
    }

    /// Whether the file's content is in a git index that the session can read.
    pub fn is_tracked(&self, path: &[u8], pinned: Option<Inode>) -> bool {
        let ownership = self.ownership.get().filter(|_| self.asked.contains(Whose::TRACKED));
        let index = ownership.and_then(|it| it.index_with(path, pinned));
        index.is_some_and(|index| {
            self.decide_on(&index, Ops::OPEN, &Anyone, Sight::Blind).permits()
                || self.owner(&index, None) == Owner::Session
        })
    }

    /// Whether a session made this folder, and it neither is the workspace nor holds it.
    pub fn is_own_folder(&self, folder: &[u8]) -> bool {
        !self.workspaces.iter().any(|it| agentsh_base::path::is_within(it, folder))
            && self.owner(folder, None) == Owner::Session
    }

    /// Whether this verdict's rule would pass over some files.
    pub fn is_conditional(&self, verdict: &Rule) -> bool {
        self.rules.iter().any(|it| it.condition.is_some() && std::ptr::eq(&it.rule, verdict))
    }

    fn owner(&self, path: &[u8], pinned: Option<Inode>) -> Owner {
        self.ownership.get().map_or(Owner::User, |it| it.owner(path, pinned))
    }

    /// Whether the rule's `unless` or `only` lets it apply to this file.
    pub(super) fn concerns(&self, rule: &FileRule, path: &[u8], sight: Sight<'_>) -> bool {
        let Some(Condition { whose, halves }) = &rule.condition else { return true };
        let is_sessions = |path, pinned| matches!(self.owner(path, pinned), Owner::Session | Owner::Adopted);
        let exists = matches!(sight, Sight::Named | Sight::Pinned(_));
        let is_own = || match sight {
            // A new file in a folder of the user's would be read along with the user's own.
            Sight::New => !self.names(rule, parent(path)) || is_sessions(parent(path), None),
            Sight::Carried(_) => true,
            _ => is_sessions(path, sight.pinned()),
        };
        let in_own_folder = || {
            self.is_in_own_folder(
                halves.get_or_init(|| rule.patterns.iter().map(Halves::of).collect()),
                path,
                sight,
            ) && !(exists && self.owner(path, sight.pinned()) == Owner::User)
        };
        let facts = self.ownership.get().filter(|_| exists);
        let is_harmless = |facts: &Arc<dyn Ownership>| {
            let content = facts.content(path, sight.pinned(), stand_in::MAX_BYTES);
            content.and_then(|content| stand_in::settings(&content)).is_some_and(|it| it.is_whole)
        };
        let holds = !matches!(sight, Sight::Blind)
            && (whose.contains(Whose::FOLDER) && facts.is_some_and(|it| it.is_folder(path, sight.pinned()))
                || whose.contains(Whose::HARMLESS) && facts.is_some_and(is_harmless)
                || whose.contains(Whose::OWN) && is_own()
                || whose.contains(Whose::OWN_FOLDER) && in_own_folder()
                || whose.contains(Whose::TRACKED) && exists && self.is_tracked(path, sight.pinned()));
        holds != rule.rule.objects()
    }

    fn names(&self, rule: &FileRule, path: &[u8]) -> bool {
        let matches = self.matches(path);
        matches.iter().any(|&found| self.named_by(found, &matches).is_some_and(|it| std::ptr::eq(it, rule)))
    }

    /// Whether a session made every folder at which a pattern's first `**` can end.
    fn is_in_own_folder(&self, halves: &[Halves], path: &[u8], sight: Sight<'_>) -> bool {
        if halves.iter().any(|it| it.tail.is_none() && it.head.contains(path)) {
            return false;
        }
        let is_cut = |(folder, rest): &(&[u8], &[u8])| {
            halves.iter().any(|it| {
                it.tail.as_ref().is_some_and(|tail| tail.contains(rest)) && it.head.contains(folder)
            })
        };
        let mut cuts =
            (0..path.len()).filter(|&at| path[at] == b'/').map(|at| path.split_at(at)).filter(is_cut);
        let is_own = |(folder, rest): (&[u8], &[u8])| match sight {
            // That folder is on the move too.
            Sight::Carried(from) if self.owner(folder, None) == Owner::Nobody => {
                from.strip_suffix(rest).is_some_and(|folder| self.is_own_folder(folder))
            }
            _ => self.is_own_folder(folder),
        };
        cuts.next().is_some_and(is_own) && cuts.all(is_own)
    }

    pub(super) fn note_condition(&mut self, rule: &FileRule) {
        self.secret_files.note(rule);
        self.asked |= rule.condition.as_ref().map_or(Whose::empty(), |it| it.whose);
    }
}
