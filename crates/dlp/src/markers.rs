//! The markers that one session has been shown, and the values that they stand for.
//!
//! A marker is `[REDACTED:kind][id]`, or a token in `tokenize` mode. The id is a hash of the value
//! under a key that only this session has, so it is stable and says nothing about the value.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;

use memchr::memmem;
use parking_lot::Mutex;

use crate::config::{DlpMode, MAX_KIND_CHARS};

const OPENING: &[u8] = b"[REDACTED:";
const TOKEN_OPENING: &[u8] = b"TOK_";
const TOKEN_DIGITS: usize = 16;
/// Letters only, so that no detector takes an id for a key or a card number.
const ID_LETTERS: usize = 10;
const MAX_KIND_BYTES: usize = 4 * MAX_KIND_CHARS;
const MAX_MARKER_BYTES: usize = OPENING.len() + MAX_KIND_BYTES + ID_LETTERS + 3;

/// The most recently used entries are kept, at least this many bytes of them and at most twice as many.
const GENERATION_BYTES: usize = 4 << 20;
const ENTRY_OVERHEAD: usize = 128;

/// Why a marker cannot be replaced by its value. The text that holds it must not be saved or run.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unrestorable {
    #[error(
        "{0} stands for a secret that this session does not remember; read the text again, and use its markers"
    )]
    Unknown(String),
    #[error(
        "{0} stands for a secret that is kept from this session; edit the file in place, and leave that part alone"
    )]
    Withheld(String),
    #[error("{0} lacks its id, so its secret cannot be put back; copy each marker whole")]
    WithoutId(String),
    #[error(
        "the secret of {0} cannot be quoted safely where it stands; put the marker in single quotes or in a file"
    )]
    Unquotable(String),
}

#[derive(Clone)]
pub(crate) enum MarkerValue {
    Value(Arc<[u8]>),
    /// A known value. It is not kept here at all.
    Withheld,
    /// A command printed this very text, so it stands for itself.
    Literal,
    /// The beginning of a marker that was issued, without the id.
    Beginning,
}

pub(crate) struct Markers {
    mode: DlpMode,
    key: RandomState,
    generations: Mutex<Generations>,
}

#[derive(Default)]
struct Generations {
    young: HashMap<Box<[u8]>, MarkerValue>,
    old: HashMap<Box<[u8]>, MarkerValue>,
    young_bytes: usize,
}

impl Generations {
    fn get(&self, marker: &[u8]) -> Option<&MarkerValue> {
        self.young.get(marker).or_else(|| self.old.get(marker))
    }

    /// Keeps what `update` makes of the entry, as the most recently used.
    fn set(&mut self, marker: &[u8], update: impl FnOnce(Option<MarkerValue>) -> MarkerValue) {
        if let Some(entry) = self.young.get_mut(marker) {
            *entry = update(Some(entry.clone()));
            return;
        }
        let entry = update(self.old.remove(marker));
        let size = ENTRY_OVERHEAD
            + marker.len()
            + if let MarkerValue::Value(value) = &entry { value.len() } else { 0 };
        if self.young_bytes >= GENERATION_BYTES {
            (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
        }
        self.young_bytes += size;
        self.young.insert(marker.into(), entry);
    }
}

/// A marker in a text.
pub(crate) struct MarkerMatch {
    pub at: Range<usize>,
    pub has_id: bool,
}

/// The kind that a marker names. A token names none.
pub(crate) fn kind_of(marker: &[u8]) -> &str {
    let kind = marker.strip_prefix(OPENING).and_then(|rest| rest.split(|&byte| byte == b']').next());
    kind.and_then(|kind| str::from_utf8(kind).ok()).unwrap_or("secret")
}

enum Shape {
    None,
    /// The text ends within what may become a marker, after one of this length without an id.
    Unfinished(Option<usize>),
    WithoutId(usize),
    Whole(usize),
}

impl Markers {
    pub(crate) fn new(mode: DlpMode) -> Self {
        Self { mode, key: RandomState::new(), generations: Mutex::default() }
    }

    /// Completes `marker`, which stands for exactly `value`, and remembers it.
    pub(crate) fn issue(&self, mut marker: String, value: &[u8], is_known: bool) -> String {
        let mut generations = self.generations.lock();
        if self.mode != DlpMode::Tokenize {
            generations.set(marker.as_bytes(), |old| old.unwrap_or(MarkerValue::Beginning));
            let hash = self.key.hash_one((is_known, value));
            let letter = |place| char::from(b'a' + (hash / 26u64.pow(place) % 26) as u8);
            marker.push('[');
            marker.extend((0..ID_LETTERS as u32).map(letter));
            marker.push(']');
        }
        generations.set(marker.as_bytes(), |old| match old {
            None if !is_known => MarkerValue::Value(value.into()),
            Some(MarkerValue::Value(same)) if !is_known && *same == *value => MarkerValue::Value(same),
            // That includes two values with one id: neither may come back in place of the other.
            _ => MarkerValue::Withheld,
        });
        marker
    }

    /// Notes the markers in a command's own output, such as a saved log or a page about redaction.
    pub(crate) fn note_literals(&self, text: &[u8]) {
        for found in self.find(text) {
            self.generations.lock().set(&text[found.at], |old| match old {
                None | Some(MarkerValue::Beginning) => MarkerValue::Literal,
                Some(issued) => issued,
            });
        }
    }

    pub(crate) fn entry(&self, marker: &[u8]) -> Option<MarkerValue> {
        self.generations.lock().get(marker).cloned()
    }

    pub(crate) fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = MarkerMatch> + 'a {
        let text = if self.mode == DlpMode::Disabled { &[] } else { text };
        memmem::find_iter(text, self.opening()).filter_map(move |at| match self.shape(&text[at..]) {
            Shape::Whole(length) => Some(MarkerMatch { at: at..at + length, has_id: true }),
            Shape::WithoutId(length) | Shape::Unfinished(Some(length)) => {
                Some(MarkerMatch { at: at..at + length, has_id: false })
            }
            Shape::None | Shape::Unfinished(None) => None,
        })
    }

    /// Where the end of `text` may be the beginning of a marker, or else its length.
    pub(crate) fn unfinished(&self, text: &[u8]) -> usize {
        let from = text.len().saturating_sub(MAX_MARKER_BYTES);
        memchr::memchr_iter(self.opening()[0], &text[from..])
            .map(|at| from + at)
            .find(|&at| {
                self.mode != DlpMode::Disabled && matches!(self.shape(&text[at..]), Shape::Unfinished(_))
            })
            .unwrap_or(text.len())
    }

    fn opening(&self) -> &'static [u8] {
        if self.mode == DlpMode::Tokenize { TOKEN_OPENING } else { OPENING }
    }

    /// What `text` begins with.
    fn shape(&self, text: &[u8]) -> Shape {
        let run = |text: &[u8], most: usize, test: fn(&u8) -> bool| {
            text.iter().take(most).take_while(|byte| test(byte)).count()
        };
        let Some(rest) = text.strip_prefix(self.opening()) else {
            return if self.opening().starts_with(text) { Shape::Unfinished(None) } else { Shape::None };
        };
        if self.mode == DlpMode::Tokenize {
            return match run(rest, TOKEN_DIGITS, |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
                TOKEN_DIGITS => Shape::Whole(TOKEN_OPENING.len() + TOKEN_DIGITS),
                digits if digits == rest.len() => Shape::Unfinished(None),
                _ => Shape::None,
            };
        }
        let kind = run(rest, MAX_KIND_BYTES, |byte| {
            byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"-. _".contains(byte)
        });
        let beginning = OPENING.len() + kind + 1;
        match &rest[kind..] {
            [] => Shape::Unfinished(None),
            [b']'] => Shape::Unfinished(Some(beginning)),
            [b']', b'[', id @ ..] => match id.split_at(run(id, ID_LETTERS, u8::is_ascii_lowercase)) {
                (_, []) => Shape::Unfinished(Some(beginning)),
                (id, [b']', ..]) if id.len() == ID_LETTERS => Shape::Whole(beginning + ID_LETTERS + 2),
                _ => Shape::WithoutId(beginning),
            },
            [b']', ..] => Shape::WithoutId(beginning),
            _ => Shape::None,
        }
    }
}
