//! Renames and links: a new name must not lift the protection of an old one, nor take the place
//! of a protected file.

use rustix::fs::FileType;

use super::grants::Ungranted;
use super::{Actor, FileRules, Ops, Sight, Unjudged};
use crate::rule::Rule;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Symlink,
}

impl From<FileType> for Kind {
    fn from(file_type: FileType) -> Self {
        match file_type {
            FileType::Directory => Self::Directory,
            FileType::Symlink => Self::Symlink,
            _ => Self::File,
        }
    }
}

/// One object getting a new name.
#[derive(Debug, Clone, Copy)]
pub struct Move<'a> {
    pub from: &'a [u8],
    pub to: &'a [u8],
    pub kind: Kind,
}

/// What a file operation acts on: a path, and for a rename, a link or a redirect, the other one.
#[derive(Debug, Clone, Copy)]
pub struct FileTarget<'a> {
    pub path: &'a [u8],
    pub to: Option<&'a [u8]>,
}

impl FileTarget<'_> {
    /// As a message has it.
    pub fn shown(&self) -> Vec<u8> {
        self.to.map_or_else(|| self.path.to_vec(), |to| [self.path, b" -> ", to].concat())
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for FileTarget<'a> {
    fn from(path: &'a T) -> Self {
        Self { path: path.as_ref(), to: None }
    }
}

impl<'a> From<Move<'a>> for FileTarget<'a> {
    fn from(object: Move<'a>) -> Self {
        Self { path: object.from, to: Some(object.to) }
    }
}

impl FileRules {
    /// Judges the rename of the object itself. What lies beneath a folder goes to [`Self::carry`].
    pub fn rename(&self, object: Move<'_>, replaces: bool, actor: &dyn Actor) -> &Rule {
        let arrival = match (replaces, object.kind) {
            (true, _) => Ops::MODIFY,
            (false, Kind::Directory) => Ops::MKDIR,
            (false, Kind::Symlink) => Ops::SYMLINK,
            (false, Kind::File) => Ops::MKFILE,
        };
        let ends = self.decide(object.from, Ops::RENAME, actor).and(self.first(
            (object.to, Sight::Named),
            Ops::RENAME,
            arrival,
            actor,
        ));
        // A new name that would expose the content is the first thing to be told of.
        let exposed = self.lifted(object, Ops::OPEN, actor).filter(|_| object.kind == Kind::File);
        strictest([exposed, Some(ends), self.loosened(object, actor)]).unwrap_or(ends)
    }

    /// The rule, if any, that stops `object` from moving along with a folder above it.
    /// A protection that holds under both names does not.
    pub fn carry(&self, object: Move<'_>, actor: &dyn Actor) -> Option<&Rule> {
        let backwards = Move { from: object.to, to: object.from, ..object };
        let arriving = [Sight::Carried(object.from), Sight::Named];
        strictest([
            self.loosened(object, actor),
            self.lifted(object, Ops::RENAME, actor),
            self.lifted(object, Ops::MODIFY, actor),
            self.lifted_on(backwards, Ops::RENAME, actor, arriving),
            self.lifted_on(backwards, Ops::MKFILE, actor, arriving),
        ])
    }

    /// Judges a hard link, through which the file could be read and changed under its new name.
    pub fn link(&self, object: Move<'_>, actor: &dyn Actor) -> &Rule {
        self.link_on(object, actor, Sight::Named)
    }

    /// The same, for a caller that knows more of the file than its old name.
    pub fn link_on(&self, object: Move<'_>, actor: &dyn Actor, sight: Sight<'_>) -> &Rule {
        let made = self.decide(object.to, Ops::LINK, actor);
        // The link outlasts the session's ownership: the user may yet put a secret in the file.
        let lasting = if matches!(sight, Sight::New) { sight } else { Sight::Blind };
        let exposed = self.lifted_on(object, Ops::OPEN, actor, [lasting; 2]);
        let lifted = [Ops::MODIFY, Ops::TRUNCATE, Ops::CHMOD, Ops::CHOWN]
            .map(|op| self.lifted_on(object, op, actor, [sight, Sight::New]));
        strictest([Some(made), exposed, strictest(lifted), self.diverted_by(object, actor)]).unwrap_or(made)
    }

    pub fn symlink(&self, path: &[u8], actor: &dyn Actor) -> &Rule {
        let made = self.decide(path, Ops::SYMLINK, actor);
        self.diverted(path, actor).map_or(made, |refusal| made.and(refusal))
    }

    fn loosened(&self, object: Move<'_>, actor: &dyn Actor) -> Option<&Rule> {
        let (read, delete) =
            if object.kind == Kind::Directory { (Ops::LIST, Ops::RMDIR) } else { (Ops::OPEN, Ops::UNLINK) };
        strictest([
            self.lifted(object, read, actor),
            self.lifted(object, delete, actor).filter(|rule| !rule.is_default()),
            self.diverted_by(object, actor),
        ])
    }

    fn diverted_by(&self, object: Move<'_>, actor: &dyn Actor) -> Option<&Rule> {
        (object.kind == Kind::Symlink).then(|| self.diverted(object.to, actor))?
    }

    /// The rule that refuses `op` under the old name, if the new name escapes it.
    fn lifted(&self, object: Move<'_>, op: Ops, actor: &dyn Actor) -> Option<&Rule> {
        self.lifted_on(object, op, actor, [Sight::Named; 2])
    }

    fn lifted_on(
        &self,
        object: Move<'_>,
        op: Ops,
        actor: &dyn Actor,
        [old, new]: [Sight<'_>; 2],
    ) -> Option<&Rule> {
        // What only one process may read must not get a name under which all may.
        let actor = if op == Ops::OPEN { &Ungranted(actor) } else { actor };
        let before = self.decide_on(object.from, op, actor, old);
        let escapes = |after: &Rule| after.permits() || (after.asks() && !before.asks());
        (!before.permits() && escapes(self.decide_on(object.to, op, actor, new))).then_some(before)
    }

    /// The rule that a symlink at `path` would get around: by standing in for a folder of
    /// protected files, or by pointing a later session's grant somewhere else.
    fn diverted(&self, path: &[u8], actor: &dyn Actor) -> Option<&Rule> {
        let beneath = self.above_protected.matches(path).map(|(file, rest)| [path, &file[*rest..]].concat());
        let protected = strictest(beneath.map(|file| {
            Some(self.decide(&file, Ops::MKFILE, &Unjudged(actor)))
                .filter(|rule| rule.refuses() && !rule.is_default())
        }));
        strictest([protected, self.granted_roots.contains(path).then_some(&self.redirected_grant)])
    }
}

/// The first of the strictest verdicts.
fn strictest<'a>(verdicts: impl IntoIterator<Item = Option<&'a Rule>>) -> Option<&'a Rule> {
    verdicts.into_iter().flatten().reduce(Rule::and)
}
