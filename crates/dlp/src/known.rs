//! Values known to be secret, whatever their shape, and the encodings they may be printed in.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use rustc_hash::FxHashSet;

use crate::config::kind_from;
use crate::index::GRAM;
use crate::rule::{Haystack, ScanResult};

/// Anything shorter turns up in ordinary text by chance.
const MIN_BYTES: usize = 8;
/// A longer value is learned in pieces, so that each spelling fits in what a rule may read.
const PIECE: usize = 2048;
const MAX_PIECES: usize = 1024;
const MAX_RESTORED: usize = 1024;

const SECRET_NAMES: [&str; 8] = ["TOKEN", "SECRET", "PASS", "KEY", "CREDENTIAL", "AUTH", "COOKIE", "WEBHOOK"];
/// Last words of the names of variables that hold settings. An allow list hides these too.
const SETTING_NAMES: &str = "ALL ARCH BRANCH COLORS COLORTERM CTYPE DIR EDITOR EMAIL ENCODING ENV FILE FLAGS \
    FRONTEND HOME HOST HOSTNAME LANG LANGUAGE LOGNAME MODEL NAME OPTIONS OPTS PAGER PATH PRELOAD PROGRAM PS1 REF \
    REGION REPOSITORY SHA SHA256 SHELL TERM TZ USER USERNAME VERSION";
const ORDINARY_VALUES: [&str; 9] = [
    "changeme",
    "disabled",
    "localhost",
    "password",
    "placeholder",
    "postgres",
    "required",
    "undefined",
    "username",
];

#[derive(Default)]
pub(crate) struct KnownValues {
    pieces: FxHashSet<Box<[u8]>>,
    restored: FxHashSet<Box<[u8]>>,
    /// It only grows.
    spellings: Vec<Arc<Spelling>>,
}

impl KnownValues {
    pub(crate) fn add(&mut self, name: &str, value: &[u8], is_credential: bool) {
        let value = value.trim_ascii();
        if value.len() < MIN_BYTES || self.pieces.contains(value) {
            return;
        }
        let upper = name.to_ascii_uppercase().replace("AUTHOR_", "");
        let named_secret = is_credential || SECRET_NAMES.iter().any(|word| upper.contains(word));
        if !is_credential && is_ordinary(value) || !named_secret && is_setting(name, value) {
            return;
        }
        // Variables that are merely hidden cannot crowd out those that are named as secrets.
        let room = if named_secret { MAX_PIECES } else { MAX_PIECES / 2 };
        let name = kind_from(name);
        // The last piece reaches back into the one before it, so that it is never short.
        for start in (0..value.len()).step_by(PIECE).map(|start| start.min(value.len().saturating_sub(PIECE)))
        {
            let piece = &value[start..value.len().min(start + PIECE)];
            if self.pieces.len() < room && !self.pieces.contains(piece) {
                self.pieces.insert(piece.into());
                self.spellings.extend(spellings(&name, piece));
            }
        }
    }

    /// Keeps masking a value that was put back for its marker, also away from the name that gave it away.
    pub(crate) fn add_restored(&mut self, kind: &str, value: &[u8]) {
        if (MIN_BYTES..=PIECE).contains(&value.len())
            && !is_ordinary(value)
            && self.restored.len() < MAX_RESTORED
            && self.restored.insert(value.into())
        {
            let spelling =
                Spelling { name: kind.into(), bytes: value.to_vec(), wraps: false, is_withheld: false };
            self.spellings.push(Arc::new(spelling));
        }
    }

    pub(crate) fn spellings(&self) -> &[Arc<Spelling>] {
        &self.spellings
    }

    pub(crate) fn containing(&self, part: &[u8]) -> impl Iterator<Item = &[u8]> {
        self.pieces.iter().map(|piece| &**piece).filter(|piece| memchr::memmem::find(piece, part).is_some())
    }
}

/// Would be in the way if masked, whatever its variable is called.
fn is_ordinary(value: &[u8]) -> bool {
    // One base64 key in 64 begins with a slash.
    let is_base64 = value.len() >= 20
        && value.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(byte))
        && value.iter().filter(|byte| byte.is_ascii_uppercase()).count() * 6 >= value.len();
    let is_path = [&b"/"[..], b"~/", b"./"].iter().any(|start| value.starts_with(start))
        && value
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"/._-:~@+ ".contains(byte));
    is_path && !is_base64
        || value.iter().all(|&byte| byte == value[0])
        || ORDINARY_VALUES.iter().any(|word| value.eq_ignore_ascii_case(word.as_bytes()))
}

/// For a variable whose name does not say that it is secret.
fn is_setting(name: &str, value: &[u8]) -> bool {
    let last_word = name.rsplit('_').next().unwrap_or(name);
    let made_of = |extra: &[u8]| value.iter().all(|byte| byte.is_ascii_lowercase() || extra.contains(byte));
    let is_plain_url = (value.starts_with(b"http://") || value.starts_with(b"https://"))
        && value.len() < 64
        && made_of(b"0123456789:/.-");
    SETTING_NAMES.split_ascii_whitespace().any(|word| word == last_word)
        || value.starts_with(b"--")
        || value.len() < 16 && made_of(b"")
        || value.len() < 16 && value.iter().all(|byte| byte.is_ascii_digit() || b".:".contains(byte))
        || is_plain_url
}

/// One way to write a known value.
pub(crate) struct Spelling {
    pub name: Arc<str>,
    pub bytes: Vec<u8>,
    /// Encoders such as `base64` and `xxd -p` break their lines.
    pub wraps: bool,
    /// False for a value that the session printed itself.
    pub is_withheld: bool,
}

impl Spelling {
    pub(crate) fn judge(&self, haystack: Haystack) -> ScanResult {
        let mut matched = 0;
        for (at, &byte) in (haystack.at..).zip(&haystack.text[haystack.at..]) {
            if byte == self.bytes[matched] {
                matched += 1;
            } else if !(self.wraps && matched >= GRAM && matches!(byte, b'\r' | b'\n')) {
                return ScanResult::Clean;
            }
            if matched == self.bytes.len() {
                return ScanResult::Secret(haystack.at..at + 1);
            }
        }
        if haystack.complete { ScanResult::Clean } else { haystack.undecided(haystack.at, haystack.at) }
    }
}

fn spellings(name: &Arc<str>, value: &[u8]) -> impl Iterator<Item = Arc<Spelling>> {
    let mut all: Vec<(Vec<u8>, bool)> = escaped(value).into_iter().map(|bytes| (bytes, false)).collect();
    for bytes in encoded(value) {
        // The second is for a line that breaks within the trigger.
        all.extend([(bytes[GRAM - 1..].to_vec(), true), (bytes, true)]);
    }
    all.sort();
    all.dedup();
    all.into_iter()
        .map(|(bytes, wraps)| Arc::new(Spelling { name: Arc::clone(name), bytes, wraps, is_withheld: true }))
}

fn push_hex(output: &mut Vec<u8>, byte: u8, upper: bool) {
    let digits = if upper { b"0123456789ABCDEF" } else { b"0123456789abcdef" };
    output.extend([digits[usize::from(byte >> 4)], digits[usize::from(byte & 15)]]);
}

fn encoded(value: &[u8]) -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    for upper in [false, true] {
        let mut hex = Vec::with_capacity(2 * value.len());
        value.iter().for_each(|&byte| push_hex(&mut hex, byte, upper));
        all.push(hex);
    }
    for engine in [STANDARD, URL_SAFE] {
        all.push(engine.encode(value).into_bytes());
        // Within a longer text, only the letters that owe nothing to the neighbouring bytes are fixed.
        for shift in 0..3 {
            let text = engine.encode([&[0, 0][..shift], value].concat());
            all.push(text.as_bytes()[(8 * shift).div_ceil(6)..8 * (shift + value.len()) / 6].to_vec());
        }
    }
    all
}

/// The value itself, and as terminals, URL encoders and JSON writers pass it on.
fn escaped(value: &[u8]) -> Vec<Vec<u8>> {
    let mut all = vec![value.to_vec()];
    if value.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte)) {
        return all;
    }
    all.push(value.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\r\n"[..]));
    // What RFC 3986, Python's `quote`, `encodeURIComponent` and HTML forms leave alone.
    for spared in ["~", "~/", "~!*'()", "*"] {
        for (upper, plus) in [(true, false), (true, true), (false, false), (false, true)] {
            all.push(percent_encoded(value, spared.as_bytes(), upper, plus));
        }
    }
    // Writers differ: Python's escapes all but ASCII, PHP's also the slash, and Go's `<`, `>` and `&`.
    let text = String::from_utf8_lossy(value);
    for (ascii, also) in [(false, ""), (true, ""), (true, "/"), (false, "<>&")] {
        all.push(json_escaped(&text, ascii, also).into_bytes());
    }
    all
}

fn percent_encoded(value: &[u8], spared: &[u8], upper: bool, plus: bool) -> Vec<u8> {
    let mut output = Vec::new();
    for &byte in value {
        if byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) || spared.contains(&byte) {
            output.push(byte);
        } else if byte == b' ' && plus {
            output.push(b'+');
        } else {
            output.push(b'%');
            push_hex(&mut output, byte, upper);
        }
    }
    output
}

fn json_escaped(text: &str, ascii: bool, also: &str) -> String {
    let mut output = String::new();
    for letter in text.chars() {
        match letter {
            '"' | '\\' | '\n' | '\r' | '\t' => output.extend(letter.escape_default()),
            '/' if also.contains('/') => output.push_str("\\/"),
            _ if letter < ' ' || also.contains(letter) || ascii && !letter.is_ascii() => {
                output.extend(letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
            _ => output.push(letter),
        }
    }
    output
}
