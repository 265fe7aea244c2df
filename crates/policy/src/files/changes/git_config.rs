//! Reads a git config as git does.
//!
//! Git gives up at the first bad line, and we go on with the next. So this finds every key that git
//! would, and a file of another kind that happens to be called `config` has none that matter.

use crate::ValueError;

const MAX_BYTES: usize = 4 << 20;
/// Each entry holds a copy of its section's name.
const MAX_KEY_BYTES: usize = 32 << 20;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct GitSetting {
    /// All but a subsection is in lower case.
    pub key: Vec<u8>,
    /// `None` for a key that stands alone, which means true.
    pub value: Option<Vec<u8>>,
}

impl GitSetting {
    /// The section, the subsection and the name.
    pub fn parts(&self) -> (&[u8], Option<&[u8]>, &[u8]) {
        let is_dot = |byte: &u8| *byte == b'.';
        match self.key.iter().position(is_dot).zip(self.key.iter().rposition(is_dot)) {
            None => (b"", None, &self.key),
            Some((first, last)) => (&self.key[..first], self.key.get(first + 1..last), &self.key[last + 1..]),
        }
    }
}

struct GitLexer<'a> {
    rest: &'a [u8],
    last: u8,
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

/// Git keeps keys and values as C strings.
fn until_nul(mut text: Vec<u8>) -> Vec<u8> {
    text.truncate(text.iter().position(|&byte| byte == 0).unwrap_or(text.len()));
    text
}

impl GitLexer<'_> {
    /// The end of the file reads as the end of a line.
    fn next(&mut self) -> u8 {
        (self.last, self.rest) = match self.rest {
            [] => (b'\n', self.rest),
            [b'\r', b'\n', rest @ ..] => (b'\n', rest),
            [first, rest @ ..] => (*first, rest),
        };
        self.last
    }

    fn next_in_line(&mut self) -> Option<u8> {
        Some(self.next()).filter(|&byte| byte != b'\n')
    }

    fn skip_line(&mut self) {
        while self.last != b'\n' {
            self.next();
        }
    }

    /// What follows a `[`, as the start of its keys.
    fn section(&mut self) -> Option<Vec<u8>> {
        let mut name = Vec::new();
        while is_in_name(self.next()) || self.last == b'.' {
            name.push(self.last.to_ascii_lowercase());
        }
        if is_space(self.last) && self.last != b'\n' {
            while is_space(self.next_in_line()?) {}
            (self.last == b'"').then(|| name.push(b'.'))?;
            loop {
                match self.next_in_line()? {
                    b'"' => break,
                    b'\\' => name.push(self.next_in_line()?),
                    byte => name.push(byte),
                }
            }
            self.next();
        }
        name.push(b'.');
        (self.last == b']').then_some(name)
    }

    /// The entry whose first letter has just been read.
    fn entry(&mut self, section: &[u8]) -> Option<GitSetting> {
        let mut name = Vec::new();
        while is_in_name(self.last) {
            name.push(self.last.to_ascii_lowercase());
            self.next();
        }
        while matches!(self.last, b' ' | b'\t') {
            self.next();
        }
        let value = match self.last {
            b'\n' => None,
            b'=' => Some(until_nul(self.value()?)),
            _ => return None,
        };
        Some(GitSetting { key: until_nul([section, &name].concat()), value })
    }

    fn value(&mut self) -> Option<Vec<u8>> {
        let (mut value, mut length, mut is_quoted) = (Vec::new(), 0, false);
        loop {
            match self.next() {
                b'\n' if is_quoted => return None,
                b'\n' | b';' | b'#' if !is_quoted => {
                    self.skip_line();
                    value.truncate(length);
                    return Some(value);
                }
                byte if is_space(byte) && !is_quoted => {
                    value.extend((!value.is_empty()).then_some(byte));
                    continue;
                }
                b'\\' => match self.next() {
                    b'\n' => {}
                    b't' => value.push(b'\t'),
                    b'b' => value.push(8),
                    b'n' => value.push(b'\n'),
                    byte @ (b'\\' | b'"') => value.push(byte),
                    _ => return None,
                },
                b'"' => is_quoted = !is_quoted,
                byte => value.push(byte),
            }
            length = value.len();
        }
    }
}

pub fn entries(text: &[u8]) -> Result<Vec<GitSetting>, ValueError> {
    let too_large = || ValueError::Constraint("it is too large for a git config");
    if text.len() > MAX_BYTES {
        return Err(too_large());
    }
    let mut reader = GitLexer { rest: text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text), last: b'\n' };
    let (mut entries, mut section, mut room) = (Vec::new(), Vec::new(), MAX_KEY_BYTES);
    while !reader.rest.is_empty() {
        let read = match reader.next() {
            byte if is_space(byte) => Some(()),
            b'[' => reader.section().map(|name| section = name),
            byte if byte.is_ascii_alphabetic() => {
                room = room.checked_sub(section.len() + size_of::<GitSetting>()).ok_or_else(too_large)?;
                reader.entry(&section).map(|entry| entries.push(entry))
            }
            _ => None,
        };
        if read.is_none() {
            reader.skip_line();
        }
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// What git lists, which for a bad file is what precedes the bad line.
    fn listed_by_git(text: &str) -> Vec<u8> {
        let mut git = Command::new("git");
        git.args(["config", "--file", "-", "--list", "--null"]).current_dir("/");
        let mut git = git.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        git.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
        git.wait_with_output().unwrap().stdout
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn finds_all_that_git_does(
            text in r#"\u{feff}?(\[[aB](\.[cD]|[ \t]"([eF.\]\x00]|\\.){0,3}")?\][ \r]?\n?([gH]-?( ?= ?([i#;"\x00]|j k|\\[nt"\\]|\\\r?\n|"l; "){0,4})? ?\r?\n|[#;].{0,3}\n){0,3}){1,3}"#,
        ) {
            let spell = |entry: super::GitSetting| {
                let value = entry.value.map(|value| [b"\n", &value[..]].concat());
                [entry.key, value.unwrap_or_default(), vec![0]].concat()
            };
            let ours: Vec<u8> = super::entries(text.as_bytes()).unwrap().into_iter().flat_map(spell).collect();
            let theirs = listed_by_git(&text);
            prop_assert!(ours.starts_with(&theirs), "{} and {}", ours.escape_ascii(), theirs.escape_ascii());
        }
    }
}
