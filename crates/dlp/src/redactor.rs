//! A set of rules, and the scan that applies them to a text.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, LazyLock, OnceLock};

use rustc_hash::FxHashMap;

use crate::colours::Colours;
use crate::config::{DlpConfig, DlpMode};
use crate::detectors;
use crate::finding::Detection;
use crate::index::Index;
use crate::known::Spelling;
use crate::markers::Markers;
use crate::rule::{DlpRule, Haystack, ScanResult};

/// A rule reads to the end of the block after the one it starts in. Blocks are counted from the
/// start of the stream, so the limit is the same however the stream is cut up.
pub(crate) const BLOCK: usize = 16 << 10;

/// Where the bytes are going.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// To the caller, or into the audit log.
    Output,
    /// To the network.
    Outbound,
    /// Only the detectors that go by an option's or a variable's name, whatever the value. They are for
    /// command lines in the audit log, on top of `Output`.
    CommandLine,
}

#[derive(derive_more::Debug)]
#[debug("Redactor({scope:?})")] // Leaves out the known values.
pub struct Redactor {
    config: DlpConfig,
    scope: Scope,
    known: Vec<Arc<Spelling>>,
    compiled: OnceLock<Compiled>,
}

struct Compiled {
    /// Of two secrets that start together, the earlier rule names the marker.
    rules: Vec<DlpRule>,
    index: Index,
}

pub(crate) struct Match {
    pub rule: usize,
    /// Where the rule was triggered.
    pub at: usize,
    /// If empty, it only says where the rule goes on.
    pub secret: Range<usize>,
}

/// What a scan could not decide. Each position is the text's length if there was nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Frontier {
    /// Where the next scan must begin.
    pub resume: usize,
    /// The first byte that may yet turn out to be secret.
    pub doubtful: usize,
    /// The same, leaving out what is harmless to show.
    pub sensitive: usize,
}

/// A text, and its matches in order.
#[derive(Clone, Copy)]
pub(crate) struct Scanned<'a> {
    pub text: &'a [u8],
    pub matches: &'a [Match],
}

/// How far a text has been written out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Emitted {
    pub written: usize,
    /// The end of the last secret.
    pub masked: usize,
}

impl Redactor {
    /// Builds nothing until there is text to look at.
    pub fn new(config: &DlpConfig, scope: Scope) -> Self {
        Self { config: config.clone(), scope, known: Vec::new(), compiled: OnceLock::new() }
    }

    pub(crate) fn knowing(&self, known: Vec<Arc<Spelling>>) -> Self {
        Self { known, ..Self::new(&self.config, self.scope) }
    }

    /// For a stream whose writer can watch what comes out. What is held back, and what is not, would
    /// spell a known value out byte by byte.
    pub fn without_known(&self) -> Self {
        self.knowing(Vec::new())
    }

    pub(crate) fn known_count(&self) -> usize {
        self.known.len()
    }

    pub(crate) fn config(&self) -> &DlpConfig {
        &self.config
    }

    pub fn has_known(&self) -> bool {
        !self.known.is_empty()
    }

    pub fn is_off(&self) -> bool {
        self.config.mode == DlpMode::Disabled
    }

    /// Masks the secrets in a whole value. The result is borrowed exactly when there were none.
    pub fn redact<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        self.mask(text, None, |_| {})
    }

    /// Every match in a whole value, in order. They may overlap.
    pub fn findings(&self, text: &[u8]) -> Vec<Detection> {
        self.findings_among(Scanned { text, matches: &self.matches(text) }, 0..text.len())
    }

    /// The matches that begin within `range`.
    pub(crate) fn findings_among(
        &self,
        Scanned { text, matches }: Scanned,
        range: Range<usize>,
    ) -> Vec<Detection> {
        let rules = || &self.compiled().rules;
        let mut findings = Vec::new();
        for together in matches.chunk_by(|one, other| one.secret.start == other.secret.start) {
            for found in
                together.iter().filter(|it| !it.secret.is_empty() && range.contains(&it.secret.start))
            {
                let rule = &rules()[found.rule];
                let detector = match rule {
                    DlpRule::BuiltIn(detector) => Some(*detector),
                    DlpRule::Known(_) => None,
                    // The SDKs' configs have patterns of their own for JWTs and for vendors' tokens.
                    DlpRule::Custom(_) => together.iter().find_map(|other| match rules()[other.rule] {
                        DlpRule::BuiltIn(it) if it.is_shape() && other.secret == found.secret => Some(it),
                        _ => None,
                    }),
                };
                findings.push(Detection {
                    kind: rule.kind().to_owned(),
                    at: found.secret.clone(),
                    is_known: self.is_known(found),
                    is_generic: matches!(rule, DlpRule::Known(spelling) if !spelling.is_withheld)
                        || detector.is_some_and(|it| it.is_generic(&text[..found.secret.start])),
                    built_in: detector.map(|it| it.kind),
                });
            }
        }
        findings
    }

    fn is_known(&self, found: &Match) -> bool {
        self.known.get(found.rule).is_some_and(|spelling| spelling.is_withheld)
    }

    fn matches(&self, text: &[u8]) -> Vec<Match> {
        let mut matches = Vec::new();
        if !self.is_off() {
            self.scan(text, 0, 0, true, &mut matches);
        }
        matches.retain(|found| !found.secret.is_empty());
        matches
    }

    pub(crate) fn mask<'a>(
        &self,
        text: &'a [u8],
        markers: Option<&Markers>,
        mut count: impl FnMut(&str),
    ) -> Cow<'a, [u8]> {
        let (mut colours, mut plain) = (Colours::default(), Cow::Borrowed(text));
        if Colours::may_be_in(text) {
            plain = Cow::Owned(Vec::with_capacity(text.len()));
            colours.take_out(text, plain.to_mut());
            colours.settle(plain.to_mut());
        }
        let matches = self.matches(&plain);
        if matches.is_empty() {
            return Cow::Borrowed(text);
        }
        let mut output = Vec::with_capacity(text.len());
        colours.put_back(
            Scanned { text: &plain, matches: &matches },
            plain.len(),
            &mut Emitted::default(),
            &mut output,
            |scanned, until, progress, output| {
                self.write(scanned, until, markers, progress, output, &mut count)
            },
        );
        Cow::Owned(output)
    }

    pub fn redact_str<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.redact(text.as_bytes()) {
            Cow::Borrowed(_) => Cow::Borrowed(text),
            // A custom pattern may have matched half a character.
            Cow::Owned(bytes) => Cow::Owned(String::from_utf8_lossy(&bytes).into_owned()),
        }
    }

    fn compiled(&self) -> &Compiled {
        self.compiled.get_or_init(|| {
            let known = self.known.iter().cloned().map(DlpRule::Known);
            let custom = self.config.custom_patterns.iter().cloned().map(DlpRule::Custom);
            let built_in = detectors::all().iter().filter(|detector| self.config.wants(detector, self.scope));
            let rules: Vec<DlpRule> = known.chain(custom).chain(built_in.map(DlpRule::BuiltIn)).collect();
            Compiled { index: Index::new(&rules), rules }
        })
    }

    /// Adds the matches triggered at `from` or later to those triggered before, and sorts them.
    /// `phase` is how far into its block the text begins.
    ///
    /// Rules do not affect one another. Each goes on after its last match, and stops at the first
    /// site that it cannot decide.
    pub(crate) fn scan(
        &self,
        text: &[u8],
        from: usize,
        phase: usize,
        complete: bool,
        matches: &mut Vec<Match>,
    ) -> Frontier {
        let Compiled { rules, index } = self.compiled();
        let mut frontier = Frontier { resume: text.len(), doubtful: text.len(), sensitive: text.len() };
        let mut next: FxHashMap<usize, usize> =
            matches.iter().map(|old| (old.rule, old.secret.end)).collect();
        let haystack = |at: usize| {
            let limit = ((at + phase) / BLOCK + 2) * BLOCK - phase;
            Haystack { text: &text[..limit.min(text.len())], at, complete: complete || limit <= text.len() }
        };
        // Returns where the rule goes on, if it does not at the next byte.
        let mut record = |rule, at: usize, verdict| match verdict {
            ScanResult::Clean => None,
            ScanResult::CleanUntil(end) => {
                matches.push(Match { rule, at, secret: end..end });
                Some(end)
            }
            ScanResult::Secret(secret) => {
                let end = secret.end;
                matches.push(Match { rule, at, secret });
                Some(end)
            }
            ScanResult::Undecided { start, harmless } => {
                frontier.resume = frontier.resume.min(at);
                frontier.doubtful = frontier.doubtful.min(start);
                if !harmless {
                    frontier.sensitive = frontier.sensitive.min(start);
                }
                Some(text.len())
            }
        };
        let mut sweepers = FxHashMap::default();
        index.search(text, from, complete, |at, entry| {
            if next.get(&entry.rule).is_none_or(|&next| next <= at)
                && let Some(end) =
                    record(entry.rule, at, rules[entry.rule].at_trigger(entry, haystack(at), &mut sweepers))
            {
                next.insert(entry.rule, end);
            }
        });
        for &rule in &index.untriggered {
            let Some(pattern) = rules[rule].pattern() else { continue };
            let mut runner = pattern.sweeper();
            let mut at = next.get(&rule).map_or(from, |&next| next.max(from));
            while let Some(skipped) = text[at..].iter().position(|&byte| pattern.can_start_with(byte)) {
                at += skipped;
                at = record(rule, at, rules[rule].anywhere(&mut runner, haystack(at)))
                    .unwrap_or(at)
                    .max(at + 1);
            }
        }
        matches.sort_by_key(|found| (found.secret.start, found.rule));
        frontier
    }

    /// Writes the text as far as `until`, and any secret that begins before that. Secrets that
    /// overlap share one marker, unless it goes into `markers`. Each of those stands for exactly the
    /// bytes that it replaces, so a secret that reaches further gets a marker for its rest.
    pub(crate) fn write(
        &self,
        Scanned { text, matches }: Scanned,
        until: usize,
        markers: Option<&Markers>,
        progress: &mut Emitted,
        output: &mut Vec<u8>,
        mut count: impl FnMut(&str),
    ) {
        let begun = matches.iter().take_while(|found| found.secret.start < until);
        for (index, Match { rule, secret, .. }) in begun.enumerate() {
            if secret.is_empty() || secret.end <= progress.written {
                continue;
            }
            let beginning_before = |end| matches[index..].iter().take_while(move |it| it.secret.start < end);
            let end = beginning_before(secret.start + 1).fold(secret.end, |end, it| end.max(it.secret.end));
            let (kind, start) = (self.compiled().rules[*rule].kind(), secret.start.max(progress.written));
            let is_new = secret.start >= progress.masked;
            output.extend_from_slice(&text[progress.written..start]);
            if let Some(markers) = markers {
                let is_known = beginning_before(end).any(|it| self.is_known(it));
                let value = &text[start..end];
                output.extend_from_slice(markers.issue(self.marker(kind, value), value, is_known).as_bytes());
            } else if is_new {
                output.extend_from_slice(self.marker(kind, &text[secret.clone()]).as_bytes());
            }
            if is_new {
                count(kind);
            }
            *progress = Emitted { written: end, masked: end };
        }
        if progress.written < until {
            output.extend_from_slice(&text[progress.written..until]);
            progress.written = until;
        }
    }

    pub(crate) fn marker(&self, kind: &str, secret: &[u8]) -> String {
        // A random key, so that a token cannot be used to check guesses elsewhere.
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        match self.config.mode {
            DlpMode::Tokenize => format!("TOK_{:016x}", KEY.hash_one(secret)),
            DlpMode::Redact | DlpMode::Disabled => format!("[REDACTED:{kind}]"),
        }
    }
}
