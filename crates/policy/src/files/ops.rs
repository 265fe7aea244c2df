//! File operations, and the words that rules use for them.

use crate::keywords;

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct Ops: u16 {
        /// Open a file for reading, or execute it.
        const OPEN = 1 << 0;
        const LIST = 1 << 1;
        const ACCESS = 1 << 2;
        /// Open an existing file for writing.
        const MODIFY = 1 << 3;
        const TRUNCATE = 1 << 4;
        /// Change the mode or extended attributes.
        const CHMOD = 1 << 5;
        const CHOWN = 1 << 6;
        const TIMES = 1 << 7;
        const RENAME = 1 << 8;
        /// Make a regular file.
        const MKFILE = 1 << 9;
        const MKDIR = 1 << 10;
        const LINK = 1 << 11;
        const SYMLINK = 1 << 12;
        const MKNOD = 1 << 13;
        const UNLINK = 1 << 14;
        const RMDIR = 1 << 15;
    }
}

impl Ops {
    pub const READ: Self = Self::OPEN.union(Self::LIST).union(Self::ACCESS);
    pub const WRITE: Self = Self::MODIFY
        .union(Self::TRUNCATE)
        .union(Self::CHMOD)
        .union(Self::CHOWN)
        .union(Self::TIMES)
        .union(Self::RENAME);
    pub const CREATE: Self =
        Self::MKFILE.union(Self::MKDIR).union(Self::LINK).union(Self::SYMLINK).union(Self::MKNOD);
    pub const DELETE: Self = Self::UNLINK.union(Self::RMDIR);

    /// The word that a rule would use for this one operation.
    pub fn name(self) -> &'static str {
        match self {
            Self::OPEN => "read",
            Self::MODIFY => "write",
            Self::MKFILE => "create",
            Self::UNLINK => "delete",
            _ => WORDS.iter().find(|&&(_, ops)| ops == self).map_or("access", |&(word, _)| word),
        }
    }
}

const WORDS: [(&str, Ops); 20] = [
    ("read", Ops::READ),
    ("write", Ops::WRITE),
    ("create", Ops::CREATE),
    ("delete", Ops::DELETE),
    ("*", Ops::all()),
    ("open", Ops::OPEN),
    ("list", Ops::LIST),
    ("access", Ops::ACCESS),
    ("truncate", Ops::TRUNCATE),
    ("chmod", Ops::CHMOD),
    ("chown", Ops::CHOWN),
    ("times", Ops::TIMES),
    ("rename", Ops::RENAME),
    ("mkdir", Ops::MKDIR),
    ("link", Ops::LINK),
    ("symlink", Ops::SYMLINK),
    ("mknod", Ops::MKNOD),
    ("rmdir", Ops::RMDIR),
    // Metadata is never hidden, so these two select nothing.
    ("stat", Ops::empty()),
    ("readlink", Ops::empty()),
];

keywords!(Ops, "file operation", WORDS);
