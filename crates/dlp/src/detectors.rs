//! The built-in detectors, read from `detectors.txt`. Its head describes the format.

use std::sync::{LazyLock, OnceLock};

use memchr::memmem;
use regex_automata::MatchKind;

use crate::checks::Check;
use crate::pattern::{self, Pattern, Runner};
use crate::rule::{Haystack, LOOK_BEHIND, ScanResult};

/// How much of a long candidate that failed is searched for another of its kind.
const REREAD: usize = 64;

/// The kinds that no one vendor issues, or that are made to stand in links.
const GENERIC_KINDS: &str = "api_key authorization aws_session_token azure_sas_signature cookie credit_card email jwt \
    password password_hash phone secret ssn url_password";

#[derive(Default)]
pub(crate) struct Detector {
    pub kind: &'static str,
    pub triggers: Vec<&'static str>,
    body: LazyRegex,
    context: Option<LazyRegex>,
    check: Check,
    pub any_case: bool,
    pub is_for_command_lines: bool,
    in_word: bool,
    in_option: bool,
    /// The body's last byte only proves the match, and stays.
    keep_last: bool,
    after: Vec<&'static str>,
    unless: Vec<&'static str>,
}

/// Compiled when first needed, once in a process.
#[derive(Default)]
struct LazyRegex {
    source: &'static str,
    compiled: OnceLock<Box<Pattern>>,
}

struct DetectorFile {
    fragments: Vec<(&'static str, &'static str)>,
    detectors: Vec<Detector>,
}

// The file is part of the program, and the tests compile every line of it. So a fault in it panics.
static FILE: LazyLock<DetectorFile> = LazyLock::new(|| {
    let mut file = DetectorFile { fragments: Vec::new(), detectors: Vec::new() };
    for line in include_str!("../detectors.txt").lines().filter(|line| !line.starts_with('#')) {
        let mut words = line.split_ascii_whitespace();
        if !line.starts_with(' ') {
            match [words.next(), words.next(), words.next()] {
                [None, ..] => continue,
                [Some("let"), Some(name), Some(source)] => file.fragments.push((name, source)),
                [Some(kind), Some(triggers), Some(body)] => {
                    file.detectors.push(Detector::new(kind, triggers, body))
                }
                _ => panic!("detectors.txt: too few fields in `{line}`"),
            }
        }
        words.for_each(|option| file.detectors.last_mut().expect("an option follows a detector").set(option));
    }
    file
});

pub(crate) fn all() -> &'static [Detector] {
    &FILE.detectors
}

/// The kinds that the built-in detectors report, sorted.
pub fn kinds() -> Vec<&'static str> {
    let mut kinds: Vec<&str> = all().iter().map(|detector| detector.kind).collect();
    kinds.sort_unstable();
    kinds.dedup();
    kinds
}

/// Each detector's kind, and its trigger, context and body as one regular expression. It lacks the
/// detector's checks. For comparing with other matchers, and for generating samples.
pub fn expressions() -> Vec<(&'static str, String)> {
    let whole = |detector: &Detector| {
        let triggers: Vec<String> =
            detector.triggers.iter().map(|trigger| regex_syntax::escape(trigger)).collect();
        let flags = if detector.any_case { "i" } else { "" };
        let context = detector.context.as_ref().map(LazyRegex::expanded).unwrap_or_default();
        (
            detector.kind,
            format!("(?{flags}:{})(?:{context})(?:{})", triggers.join("|"), detector.body.expanded()),
        )
    };
    all().iter().filter(|detector| !detector.is_for_command_lines).map(whole).collect()
}

impl LazyRegex {
    fn new(source: &'static str) -> Self {
        Self { source, compiled: OnceLock::new() }
    }

    fn expanded(&self) -> String {
        let expand =
            |text: String, &(name, source): &(&str, &str)| text.replace(name, &format!("(?:{source})"));
        FILE.fragments.iter().rev().fold(self.source.to_owned(), expand)
    }

    fn pattern(&self) -> &Pattern {
        self.compiled.get_or_init(|| {
            let longest = pattern::parse(&self.expanded()).and_then(|hir| Pattern::new(&hir, MatchKind::All));
            Box::new(longest.unwrap_or_else(|cause| panic!("detectors.txt: `{}`: {cause}", self.source)))
        })
    }
}

impl Detector {
    fn new(kind: &'static str, triggers: &'static str, body: &'static str) -> Self {
        let triggers = triggers.split(',').filter(|&trigger| trigger != "*").map(with_spaces).collect();
        Self { kind, triggers, body: LazyRegex::new(body), ..Self::default() }
    }

    fn set(&mut self, option: &'static str) {
        match option.split_once('=').unwrap_or((option, "")) {
            ("anycase", _) => self.any_case = true,
            ("commandline", _) => self.is_for_command_lines = true,
            ("inword", _) => self.in_word = true,
            ("inoption", _) => (self.in_word, self.in_option) = (true, true),
            ("keeplast", _) => self.keep_last = true,
            ("context", source) => self.context = Some(LazyRegex::new(source)),
            ("after", words) => self.after.extend(words.split(',')),
            ("unless", words) => self.unless.extend(words.split(',')),
            (other, _) => match Check::NAMES.iter().find(|(name, _)| *name == other) {
                Some(&(_, check)) => self.check = check,
                None => panic!("detectors.txt: unknown option `{option}`"),
            },
        }
    }

    pub(crate) fn body(&self) -> &Pattern {
        self.body.pattern()
    }

    /// It goes by a token's own shape, and not by what stands before it.
    pub(crate) fn is_shape(&self) -> bool {
        self.context.is_none()
    }

    pub(crate) fn is_generic(&self, before: &[u8]) -> bool {
        // A signed link or form for any S3-compatible store names the key that signed it.
        let names_signer = || {
            let before = before[before.len().saturating_sub(LOOK_BEHIND)..].to_ascii_lowercase();
            ["x-amz-credential", "awsaccesskeyid"]
                .iter()
                .any(|name| memmem::find(&before, name.as_bytes()).is_some())
        };
        GENERIC_KINDS.split_ascii_whitespace().any(|kind| kind == self.kind)
            || self.kind == "aws_access_key" && names_signer()
    }

    pub(crate) fn may_start(&self, haystack: Haystack) -> bool {
        let before = &haystack.text[haystack.at.saturating_sub(LOOK_BEHIND)..haystack.at];
        let name = if let [name @ .., b'_' | b'-' | b'.'] = before { name } else { before };
        let ends_with =
            |word: &&str| name[name.len().saturating_sub(word.len())..].eq_ignore_ascii_case(word.as_bytes());
        (self.in_word || self.check == Check::Crc32 || starts_word(haystack))
            && (!self.in_option || is_in_option(before, haystack.text[haystack.at]))
            && (self.after.is_empty() || self.after.iter().any(ends_with))
            && !self.unless.iter().any(ends_with)
    }

    pub(crate) fn at_trigger(&self, number: usize, haystack: Haystack) -> ScanResult {
        let (text, trigger) = (haystack.text, self.triggers[number].as_bytes());
        let same =
            |(seen, wanted): (&u8, &u8)| seen == wanted || self.any_case && seen.eq_ignore_ascii_case(wanted);
        if !text[haystack.at..].iter().zip(trigger).all(same) || !self.may_start(haystack) {
            return ScanResult::Clean;
        }
        let next = haystack.at + trigger.len();
        if next >= text.len() {
            let start = if self.context.is_some() { text.len() } else { haystack.at };
            return if haystack.complete { ScanResult::Clean } else { haystack.undecided(start, next) };
        }
        let Some(context) = &self.context else {
            return self.judge(&mut self.body().runner(), haystack, haystack.at, next);
        };
        let run = context.pattern().runner().run(text, next, haystack.complete);
        match (run.open, run.end) {
            (true, end) => haystack.undecided(end.unwrap_or(text.len()), end.unwrap_or(text.len())),
            (false, Some(start)) => self.judge(&mut self.body().runner(), haystack, start, start),
            (false, None) => ScanResult::Clean,
        }
    }

    /// Judges a secret that would begin at `start`, and whose body would begin at `body`.
    pub(crate) fn judge(
        &self,
        runner: &mut Runner,
        haystack: Haystack,
        start: usize,
        body: usize,
    ) -> ScanResult {
        let run = runner.run(haystack.text, body, haystack.complete);
        if run.open {
            return haystack.undecided(start, body + self.public_part(&haystack.text[body..]));
        }
        // Reading a long word again from each trigger inside it would take quadratic time.
        let clean = if run.read > body + 2 * REREAD {
            ScanResult::CleanUntil(run.read - REREAD)
        } else {
            ScanResult::Clean
        };
        let Some(end) = run.end.map(|end| end - usize::from(self.keep_last)) else { return clean };
        runner.clear_trail();
        // After a name, `(` makes the value a call.
        let goes_on = |&byte: &u8| byte.is_ascii_alphanumeric() || byte == b'(' && self.context.is_some();
        let delimited =
            (self.in_word || starts_word(haystack)) && !haystack.text.get(end).is_some_and(goes_on);
        if self.check.accepts(&haystack.text[body..end], delimited) {
            ScanResult::Secret(start..end)
        } else {
            clean
        }
    }

    /// How much of an unfinished body gives nothing away.
    fn public_part(&self, body: &[u8]) -> usize {
        if self.check == Check::Armour {
            // The rest of the BEGIN line, and the line break.
            let label = body.iter().take_while(|&&byte| byte != b'-').count();
            label
                + body[label..].iter().take_while(|&&byte| byte == b'-' || byte.is_ascii_whitespace()).count()
        } else {
            // What may be a URL's password is far more often its port, which has up to five digits.
            usize::from(self.kind == "url_password" && body.iter().all(u8::is_ascii_digit))
        }
    }
}

/// Whether the word that `next` continues begins with a dash.
fn is_in_option(before: &[u8], next: u8) -> bool {
    let word = before.rsplit(|&byte| !byte.is_ascii_alphanumeric() && !b"-_.".contains(&byte)).next();
    word.and_then(|word| word.first().copied()).unwrap_or(next) == b'-'
}

/// A trigger lasts as long as the program, so the few that need a copy are never freed.
fn with_spaces(trigger: &'static str) -> &'static str {
    if trigger.contains(r"\x20") { trigger.replace(r"\x20", " ").leak() } else { trigger }
}

/// A letter that ends an escape (`\n`, `%3D`, `\u003d`, a terminal's `[0m` or `[K`) is not part of a word.
fn starts_word(haystack: Haystack) -> bool {
    match haystack.text[..haystack.at] {
        [.., b'\\', b'n' | b'r' | b't'] | [.., 0x1b, b'[', _] | [.., b'\\', b'u', b'0', b'0', _, _] => true,
        [.., b'%', high, low] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => true,
        [.., b'[' | b';', b'0'..=b'9', b'm'] | [.., b'[' | b';', b'0'..=b'9', b'0'..=b'9', b'm'] => true,
        [.., last] => !last.is_ascii_alphanumeric(),
        [] => true,
    }
}
