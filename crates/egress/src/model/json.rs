//! JSON with the position of every value, so that one string can change and all other bytes stay.
//! `serde_json` checks the syntax and decodes the strings.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::Deserializer as _;
use serde::de::{Error as _, IgnoredAny, Visitor};

/// Code that walks a document may recurse this far.
const MAX_DEPTH: usize = 256;

/// New text for a range of the document.
pub type Edit = (Range<usize>, String);

pub struct Json<'a> {
    text: &'a [u8],
    /// Every key and value, in the order in which they begin.
    tokens: Vec<JsonToken>,
}

struct JsonToken {
    start: u32,
    end: u32,
    /// The first token that is not inside this one.
    next: u32,
}

/// A value, or the absence of one, which has no text and no children.
#[derive(Clone, Copy)]
pub struct JsonNode<'a> {
    json: &'a Json<'a>,
    index: usize,
}

impl<'a> Json<'a> {
    pub fn parse(text: &'a [u8]) -> serde_json::Result<Self> {
        u32::try_from(text.len()).map_err(serde_json::Error::custom)?;
        serde_json::from_slice::<IgnoredAny>(text)?;
        let (mut tokens, mut open, mut at) = (Vec::<JsonToken>::new(), Vec::new(), 0);
        while let Some(&byte) = text.get(at) {
            let start = at;
            at += 1;
            match byte {
                b' ' | b'\t' | b'\r' | b'\n' | b',' | b':' => continue,
                b'}' | b']' => {
                    let next = tokens.len() as u32;
                    if let Some(token) = open.pop().and_then(|index: usize| tokens.get_mut(index)) {
                        (token.end, token.next) = (at as u32, next);
                    }
                    continue;
                }
                b'{' | b'[' if open.len() == MAX_DEPTH => {
                    return Err(serde_json::Error::custom(format!("it has more than {MAX_DEPTH} levels")));
                }
                b'{' | b'[' => open.push(tokens.len()),
                b'"' => at = end_of_string(text, at),
                _ => at += text[at..].iter().take_while(|byte| !b" \t\r\n,]}".contains(byte)).count(),
            }
            tokens.push(JsonToken { start: start as u32, end: at as u32, next: tokens.len() as u32 + 1 });
        }
        Ok(Self { text, tokens })
    }

    pub fn root(&self) -> JsonNode<'_> {
        JsonNode { json: self, index: 0 }
    }
}

fn end_of_string(text: &[u8], from: usize) -> usize {
    let is_escaped =
        |quote: usize| text[..quote].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1;
    let mut quotes = memchr::memchr_iter(b'"', &text[from..]).map(|at| from + at);
    quotes.find(|&quote| !is_escaped(quote)).map_or(text.len(), |quote| quote + 1)
}

impl<'a> JsonNode<'a> {
    pub fn exists(self) -> bool {
        !matches!(self.raw(), b"" | b"null")
    }

    pub fn span(self) -> Range<usize> {
        self.json.tokens.get(self.index).map_or(0..0, |token| token.start as usize..token.end as usize)
    }

    /// What lies between its quotes or brackets.
    pub fn inside(self) -> Range<usize> {
        let Range { start, end } = self.span();
        if self.is_string() || self.is_array() || self.is_object() { start + 1..end - 1 } else { end..end }
    }

    pub fn raw(self) -> &'a [u8] {
        &self.json.text[self.span()]
    }

    pub fn is_string(self) -> bool {
        self.raw().starts_with(b"\"")
    }

    pub fn is_array(self) -> bool {
        self.raw().starts_with(b"[")
    }

    pub fn is_object(self) -> bool {
        self.raw().starts_with(b"{")
    }

    /// Empty unless it is a string. Half a surrogate pair, which JavaScript can write, is replaced.
    pub fn text(self) -> Cow<'a, str> {
        let inside = if self.is_string() { &self.json.text[self.inside()] } else { &[] };
        match str::from_utf8(inside) {
            Ok(plain) if memchr::memchr(b'\\', inside).is_none() => Cow::Borrowed(plain),
            _ => serde_json::Deserializer::from_slice(self.raw())
                .deserialize_bytes(Lossy)
                .map_or_else(|_| String::from_utf8_lossy(inside), Cow::Owned),
        }
    }

    pub fn number(self) -> Option<u64> {
        str::from_utf8(self.raw()).ok()?.parse().ok()
    }

    /// An array's values, or an object's keys and values in turn.
    pub fn children(self) -> impl Iterator<Item = Self> + 'a {
        let tokens = &self.json.tokens;
        let end = tokens.get(self.index).map_or(0, |token| token.next as usize);
        let within = move |index: usize| (index < end).then_some(index);
        std::iter::successors(within(self.index.saturating_add(1)), move |&it| {
            within(tokens[it].next as usize)
        })
        .map(move |index| Self { index, ..self })
    }

    pub fn members(self) -> impl Iterator<Item = (Self, Self)> + 'a {
        let mut children = self.children().take_while(move |_| self.is_object());
        std::iter::from_fn(move || children.next().zip(children.next()))
    }

    pub fn get(self, key: &str) -> Self {
        let found = self.members().find(|(name, _)| self.json.text[name.inside()] == *key.as_bytes());
        found.map_or(Self { index: usize::MAX, ..self }, |(_, value)| value)
    }

    pub fn or(self, other: Self) -> Self {
        if self.exists() { self } else { other }
    }

    /// Makes this string say `text`.
    pub fn set(self, text: &str) -> Edit {
        (self.inside(), escape(text))
    }

    /// Adds to the end of a string what is escaped already, or to an array or an object one more child.
    pub fn append(self, json: &str) -> Edit {
        let (end, comma) = (self.inside().end, if self.children().next().is_some() { "," } else { "" });
        (end..end, format!("{comma}{json}"))
    }
}

struct Lossy;

impl Visitor<'_> for Lossy {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        // The first is much the faster.
        Ok(str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes).into_owned(), str::to_owned))
    }
}

/// `text` as it stands between the quotes of a JSON string.
pub fn escape(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// An edit within the range of an earlier one is left out.
pub fn apply(text: &[u8], mut edits: Vec<Edit>) -> Vec<u8> {
    edits.sort_by_key(|(range, _)| range.start);
    let (mut output, mut done) = (Vec::with_capacity(text.len()), 0);
    for (range, new) in edits {
        if range.start >= done {
            output.extend_from_slice(&text[done..range.start]);
            output.extend_from_slice(new.as_bytes());
            done = range.end;
        }
    }
    output.extend_from_slice(&text[done..]);
    output
}
