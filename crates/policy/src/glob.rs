//! Glob syntax: braces, and wildcards within one name.
//!
//! Names are bytes, so `?` and a class each match one byte.

use crate::ValueError;
use crate::allowance::{self, NAME_BYTES};

/// Bounds what nested braces can multiply into.
const MAX_ALTERNATIVES: usize = 4096;
const MAX_PATTERN_BYTES: usize = 4096;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum GlobToken {
    Byte(u8),
    AnyByte,
    AnyRun,
    Class { negated: bool, ranges: Vec<(u8, u8)> },
}

impl GlobToken {
    pub fn accepts(&self, byte: u8) -> bool {
        match self {
            Self::Byte(expected) => *expected == byte,
            Self::AnyByte | Self::AnyRun => true,
            Self::Class { negated, ranges } => {
                ranges.iter().any(|&(low, high)| (low..=high).contains(&byte)) != *negated
            }
        }
    }
}

/// A pattern for one name, with `*`, `?`, `[…]` and backslash escapes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wildcard(Vec<GlobToken>);

impl Wildcard {
    pub fn parse(pattern: &[u8]) -> Result<Self, ValueError> {
        allowance::spend_on_globs(pattern.len() + NAME_BYTES)?;
        let mut tokens = Vec::with_capacity(pattern.len());
        let mut rest = pattern;
        while let [byte, tail @ ..] = rest {
            rest = tail;
            tokens.push(match byte {
                b'*' => GlobToken::AnyRun,
                b'?' => GlobToken::AnyByte,
                b'[' => parse_class(&mut rest)?,
                b'\\' => GlobToken::Byte(*rest.split_off_first().ok_or("it ends in a lone backslash")?),
                _ => GlobToken::Byte(*byte),
            });
        }
        Ok(Self(tokens))
    }

    /// One wildcard for each alternative of a pattern that may hold braces.
    pub fn parse_all(pattern: &str) -> Result<Vec<Self>, ValueError> {
        let parsed = expand_braces(pattern)
            .and_then(|alternatives| alternatives.iter().map(|text| Self::parse(text.as_bytes())).collect());
        parsed.map_err(ValueError::within("pattern", pattern))
    }

    pub fn tokens(&self) -> &[GlobToken] {
        &self.0
    }

    /// The only name that matches, if there is just one.
    pub fn literal(&self) -> Option<Vec<u8>> {
        self.0
            .iter()
            .map(|token| if let GlobToken::Byte(byte) = token { Some(*byte) } else { None })
            .collect()
    }

    pub fn matches_everything(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|token| *token == GlobToken::AnyRun)
    }

    /// Some name that matches.
    pub fn example(&self) -> Vec<u8> {
        let pick = |token: &GlobToken| match token {
            GlobToken::Byte(byte) => *byte,
            _ => (b'x'..=u8::MAX).chain(b'!'..b'x').find(|&byte| token.accepts(byte)).unwrap_or(b'x'),
        };
        self.0.iter().map(pick).collect()
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        if self.0.last().zip(name.last()).is_some_and(|(token, &byte)| !token.accepts(byte)) {
            return false;
        }
        let (mut token, mut byte) = (0, 0);
        // Only the latest `*` is ever retried, so the work is at most pattern times name.
        let mut retry = None;
        while byte < name.len() {
            match self.0.get(token) {
                Some(GlobToken::AnyRun) => {
                    token += 1;
                    retry = Some((token, byte));
                }
                Some(next) if next.accepts(name[byte]) => (token, byte) = (token + 1, byte + 1),
                _ => {
                    let Some((after_run, taken)) = retry else { return false };
                    (token, byte) = (after_run, taken + 1);
                    retry = Some((token, byte));
                }
            }
        }
        self.0[token..].iter().all(|token| *token == GlobToken::AnyRun)
    }
}

fn parse_class(rest: &mut &[u8]) -> Result<GlobToken, ValueError> {
    let negated = matches!(rest.first(), Some(b'!' | b'^'));
    *rest = &rest[usize::from(negated)..];
    let mut ranges = Vec::new();
    loop {
        let (range, tail) = match *rest {
            [b']', tail @ ..] if !ranges.is_empty() => {
                *rest = tail;
                return Ok(GlobToken::Class { negated, ranges });
            }
            [low, b'-', high, tail @ ..] if *high != b']' => ((*low, *high), tail),
            [only, tail @ ..] => ((*only, *only), tail),
            [] => return Err("a `[` is never closed".into()),
        };
        if range.0 > range.1 || !range.1.is_ascii() {
            return Err("a `[…]` takes ASCII characters, and ranges in ascending order".into());
        }
        ranges.push(range);
        *rest = tail;
    }
}

/// Writes out each choice of every `{a,b}`. A `${variable}` is left as it is.
pub fn expand_braces(pattern: &str) -> Result<Vec<String>, ValueError> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(ValueError::over("it is longer than", MAX_PATTERN_BYTES, "bytes"));
    }
    let mut done = Vec::new();
    let mut pending = vec![pattern.to_owned()];
    while let Some(text) = pending.pop() {
        allowance::spend_on_globs(text.len())?;
        match first_group(text.as_bytes())?.as_deref() {
            Some(marks @ [open, .., close]) => pending.extend(
                marks
                    .windows(2)
                    .rev()
                    .map(|pair| [&text[..*open], &text[pair[0] + 1..pair[1]], &text[close + 1..]].concat()),
            ),
            _ => done.push(text),
        }
        if done.len() + pending.len() > MAX_ALTERNATIVES {
            return Err(ValueError::over("its braces make more than", MAX_ALTERNATIVES, "alternatives"));
        }
    }
    Ok(done)
}

/// The positions of the first group's opening brace, own commas and closing brace.
fn first_group(text: &[u8]) -> Result<Option<Vec<usize>>, ValueError> {
    if !text.contains(&b'{') {
        return Ok(None);
    }
    let mut marks = Vec::new();
    let mut depth = 0_usize;
    let mut at = 0;
    while at < text.len() {
        match &text[at..] {
            [b'\\', ..] => at += 1,
            [b'$', b'{', rest @ ..] => {
                at += 2 + rest.iter().position(|&byte| byte == b'}').ok_or("a `${` is never closed")?;
            }
            [b'{', ..] => {
                marks.extend((depth == 0).then_some(at));
                depth += 1;
            }
            [b',', ..] if depth == 1 => marks.push(at),
            [b'}', ..] if depth == 1 => {
                marks.push(at);
                return Ok(Some(marks));
            }
            [b'}', ..] => depth = depth.saturating_sub(1),
            _ => {}
        }
        at += 1;
    }
    if depth > 0 { Err("a `{` is never closed".into()) } else { Ok(None) }
}

/// Whether a name with this byte in it may stand for more than itself.
pub fn is_special(byte: u8) -> bool {
    matches!(byte, b'*' | b'?' | b'[' | b'\\')
}

/// Makes `text` stand for itself in a pattern.
pub fn escape(text: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(text.len());
    for &byte in text {
        if is_special(byte) {
            escaped.push(b'\\');
        }
        escaped.push(byte);
    }
    escaped
}
