//! Things that a pattern matches, and that two patterns both match.
//!
//! Each wildcard is filled in several unlike ways, so that other patterns cover all of a pattern's
//! examples only when they cover the pattern. The first example is the one to show.

use agentsh_policy::glob::{GlobToken, Wildcard};
use agentsh_policy::paths::{PathPattern, Segment};
use regex_syntax::hir::{Class, Hir, HirKind};

const MAX_EXAMPLES: usize = 128;
const MAX_OVERLAPS: usize = 8;
/// Bounds the search for overlaps, which can take exponential time.
const MAX_STEPS: usize = 4096;
/// Bounds its recursion.
const MAX_LENGTH: usize = 256;
const FILLINGS: [&[u8]; 4] = [b"x", b"", b"some.long-name", b".Z_7"];
const FOLDERS: [&[u8]; 4] = [b"", b"/x", b"/x/x", b"/.Z_7/a/very/long/way/down/the/tree/of/folders"];

/// A pattern for one name.
pub type NameShape = Vec<GlobToken>;
/// A pattern for a path, where `None` is `**`.
pub type Path = Vec<Option<NameShape>>;

pub fn names(pattern: &str) -> Vec<NameShape> {
    Wildcard::parse_all(pattern)
        .unwrap_or_default()
        .iter()
        .map(|wildcard| wildcard.tokens().to_vec())
        .collect()
}

pub fn exactly(name: &[u8]) -> NameShape {
    name.iter().map(|&byte| GlobToken::Byte(byte)).collect()
}

pub fn path(pattern: &PathPattern) -> Path {
    let step = |segment: &Segment| match segment {
        Segment::Literal(name) => Some(exactly(name)),
        Segment::Wild(wildcard) => Some(wildcard.tokens().to_vec()),
        Segment::AnyDepth => None,
    };
    pattern.0.iter().map(step).collect()
}

/// One choice from each list: every way if there are few, and else ways that use every choice.
pub fn choices<T: Clone>(lists: &[Vec<T>]) -> Vec<Vec<T>> {
    let ways = lists.iter().fold(1_usize, |ways, list| ways.saturating_mul(list.len()));
    let way = |mut number: usize| {
        let mut pick = |list: &Vec<T>| {
            let picked = list[number % list.len()].clone();
            if ways <= MAX_EXAMPLES {
                number /= list.len();
            }
            picked
        };
        lists.iter().map(&mut pick).collect()
    };
    let longest = lists.iter().map(Vec::len).max().unwrap_or(1);
    (0..if ways <= MAX_EXAMPLES { ways } else { longest.min(MAX_EXAMPLES) }).map(way).collect()
}

fn joined(lists: &[Vec<Vec<u8>>]) -> Vec<Vec<u8>> {
    choices(lists).iter().map(|parts| parts.concat()).collect()
}

fn printable() -> impl Iterator<Item = u8> {
    (b'x'..=b'z').chain(b'a'..b'x').chain(b'!'..b'a').chain(b'{'..=b'~').filter(|&byte| byte != b'/')
}

pub fn of_name(name: &[GlobToken]) -> Vec<Vec<u8>> {
    let byte = |token: &GlobToken| if let GlobToken::Byte(byte) = token { Some(*byte) } else { None };
    if let Some(only) = name.iter().map(byte).collect() {
        return vec![only];
    }
    let fillings = |token: &GlobToken| match token {
        GlobToken::Byte(byte) => vec![vec![*byte]],
        GlobToken::AnyRun => FILLINGS.map(<[u8]>::to_vec).into(),
        _ => printable().filter(|&byte| token.accepts(byte)).map(|byte| vec![byte]).collect(),
    };
    let mut examples = joined(&name.iter().map(fillings).collect::<Vec<_>>());
    examples.retain(|name| !matches!(name.as_slice(), b"" | b"." | b".."));
    examples
}

pub fn of_path(path: &[Option<NameShape>]) -> Vec<Vec<u8>> {
    let step = |(index, step): (usize, &Option<NameShape>)| match step {
        Some(name) => of_name(name).iter().map(|name| [b"/", name.as_slice()].concat()).collect(),
        None => {
            let mut folders = FOLDERS.map(<[u8]>::to_vec);
            // A tree is better shown by something in it.
            folders.swap(0, usize::from(index + 1 == path.len()));
            Vec::from(folders)
        }
    };
    let examples = joined(&path.iter().enumerate().map(step).collect::<Vec<_>>());
    examples.into_iter().map(|path| if path.is_empty() { b"/".to_vec() } else { path }).collect()
}

/// One place in a pattern.
pub trait Piece: Clone + PartialEq {
    /// It stands for any number of pieces.
    fn is_run(&self) -> bool;
    /// The pieces that match what both of these do. Neither is a run.
    fn and(&self, other: &Self) -> Vec<Self>;
}

impl Piece for GlobToken {
    fn is_run(&self) -> bool {
        *self == Self::AnyRun
    }

    fn and(&self, other: &Self) -> Vec<Self> {
        match (self, other) {
            (Self::Byte(byte), token) | (token, Self::Byte(byte)) => {
                Vec::from_iter(token.accepts(*byte).then_some(Self::Byte(*byte)))
            }
            _ => {
                let both = printable().filter(|&byte| self.accepts(byte) && other.accepts(byte));
                vec![Self::Class { negated: false, ranges: both.map(|byte| (byte, byte)).collect() }]
            }
        }
    }
}

impl Piece for Option<NameShape> {
    fn is_run(&self) -> bool {
        self.is_none()
    }

    fn and(&self, other: &Self) -> Vec<Self> {
        self.iter().zip(other).flat_map(|(one, other)| overlaps(one, other)).map(Some).collect()
    }
}

/// Patterns for what both of these match.
pub fn overlaps<P: Piece>(one: &[P], other: &[P]) -> Vec<Vec<P>> {
    let mut search = Search { head: Vec::new(), found: Vec::new(), steps: 0 };
    search.align(one, other);
    search.found
}

struct Search<P> {
    head: Vec<P>,
    found: Vec<Vec<P>>,
    steps: usize,
}

impl<P: Piece> Search<P> {
    fn align(&mut self, one: &[P], other: &[P]) {
        self.steps += 1;
        if self.steps > MAX_STEPS || self.head.len() > MAX_LENGTH || self.found.len() == MAX_OVERLAPS {
            return;
        }
        match (one, other) {
            ([], []) if !self.found.contains(&self.head) => self.found.push(self.head.clone()),
            ([run, rest @ ..], [piece, others @ ..]) if run.is_run() && piece.is_run() => {
                self.take(run.clone(), rest, other);
                self.take(run.clone(), one, others);
            }
            ([run, rest @ ..], _) if run.is_run() => {
                self.align(rest, other);
                if let [piece, others @ ..] = other {
                    self.take(piece.clone(), one, others);
                }
            }
            (_, [run, ..]) if run.is_run() => self.align(other, one),
            ([first, rest @ ..], [second, others @ ..]) => {
                first.and(second).into_iter().for_each(|both| self.take(both, rest, others));
            }
            _ => {}
        }
    }

    fn take(&mut self, piece: P, one: &[P], other: &[P]) {
        self.head.push(piece);
        self.align(one, other);
        self.head.pop();
    }
}

/// Texts in which a regular expression should be found, by themselves and within others.
pub fn of_expression(expression: &str) -> Vec<Vec<u8>> {
    let bare = regex_syntax::parse(expression).map(|parsed| of_hir(&parsed)).unwrap_or_default();
    let within = |(before, after): (&'static [u8], &'static [u8])| {
        bare.iter().map(move |text| [before, text, after].concat())
    };
    let surroundings: [(&[u8], &[u8]); 4] = [(b"", b""), (b"x", b""), (b"", b"x"), (b"x", b"x")];
    surroundings.into_iter().flat_map(within).collect()
}

fn of_hir(hir: &Hir) -> Vec<Vec<u8>> {
    const MAX_REPEATS: u32 = 64;
    const MAX_BYTES: usize = 4096;
    let members = |holds: &dyn Fn(u8) -> bool| {
        let held: Vec<u8> = printable().chain(*b" /").filter(|&byte| holds(byte)).collect();
        // A dot in a host's name is seldom meant as a wildcard.
        let dot = held.iter().find(|&&byte| byte == b'.');
        dot.into_iter().chain(held.first()).chain(held.last()).map(|&byte| vec![byte]).collect()
    };
    let mut examples: Vec<Vec<u8>> = match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => vec![Vec::new()],
        HirKind::Literal(literal) => vec![literal.0.to_vec()],
        HirKind::Class(Class::Unicode(class)) => members(&|byte| {
            class.iter().any(|range| (range.start()..=range.end()).contains(&char::from(byte)))
        }),
        HirKind::Class(Class::Bytes(class)) => {
            members(&|byte| class.iter().any(|range| (range.start()..=range.end()).contains(&byte)))
        }
        HirKind::Capture(capture) => of_hir(&capture.sub),
        HirKind::Concat(parts) => joined(&parts.iter().map(of_hir).collect::<Vec<_>>()),
        HirKind::Alternation(parts) => parts.iter().flat_map(of_hir).collect(),
        HirKind::Repetition(repeat) => {
            let (least, once) = (repeat.min.min(MAX_REPEATS), of_hir(&repeat.sub));
            let counts = [least, repeat.max.unwrap_or(u32::MAX).min(least + 2)];
            counts
                .iter()
                .flat_map(|&count| once.iter().map(move |text| text.repeat(count as usize)))
                .collect()
        }
    };
    examples.dedup();
    examples.retain(|text| text.len() <= MAX_BYTES);
    examples.truncate(MAX_EXAMPLES);
    examples
}
