//! Users and their groups, read from `/etc/passwd` and `/etc/group` because a static binary cannot ask NSS.

use std::path::PathBuf;

use crate::path;

pub struct Account {
    pub name: Vec<u8>,
    pub uid: u32,
    pub gid: u32,
    /// `None` unless the entry has an absolute path.
    pub home: Option<PathBuf>,
}

/// Calls `read` with the fields of each line. A file that cannot be read has no lines.
fn rows<T>(file: &str, read: impl Fn(&[&[u8]]) -> Option<T>) -> Vec<T> {
    let text = std::fs::read(file).unwrap_or_default();
    let fields = |line| <[u8]>::split(line, |&byte| byte == b':').collect::<Vec<_>>();
    text.split(|&byte| byte == b'\n').filter_map(|line| read(&fields(line.trim_ascii_end()))).collect()
}

/// To the kernel the highest id means "no change", so no account can have it.
pub fn parse_id(text: &[u8]) -> Option<u32> {
    str::from_utf8(text).ok()?.parse().ok().filter(|&id| id != u32::MAX)
}

impl Account {
    fn find(is_wanted: impl FnMut(&Self) -> bool) -> Option<Self> {
        let parse = |fields: &[&[u8]]| {
            let [name, _, uid, gid, rest @ ..] = fields else { return None };
            let home = rest.get(1).filter(|home| home.starts_with(b"/")).map(|home| path::owned(home));
            Some(Self { name: name.to_vec(), uid: parse_id(uid)?, gid: parse_id(gid)?, home })
        };
        rows("/etc/passwd", parse).into_iter().find(is_wanted)
    }

    pub fn by_id(uid: u32) -> Option<Self> {
        Self::find(|account| account.uid == uid)
    }

    pub fn by_name(name: &str) -> Option<Self> {
        Self::find(|account| account.name == name.as_bytes())
    }

    /// The groups that list this user as a member. Its own group is not always among them.
    pub fn groups(&self) -> Vec<u32> {
        rows("/etc/group", |fields| {
            let [_, _, gid, members, ..] = fields else { return None };
            parse_id(gid).filter(|_| members.split(|&byte| byte == b',').any(|member| member == self.name))
        })
    }
}

pub fn account_home(uid: u32) -> Option<PathBuf> {
    Account::by_id(uid)?.home
}
