//! Puts a value into a shell script, so that the shell reads it as that text and never as code.
//!
//! Whoever wrote the script saw only a marker, and could not know what needed quoting. This follows
//! the script's quotes, substitutions and here-documents as far as each marker. It knows one level
//! only: not what `eval`, or a program such as `sed`, then makes of the text.

use std::collections::VecDeque;

#[derive(Clone, PartialEq)]
enum Quoting {
    /// Between `$(` or `(` and its `)`. The top level is the same.
    Words,
    Single,
    Double,
    /// `$'...'`
    Escapes,
    /// Between backquotes or in `${...}`, where quoting has rules of its own. It ends at this byte.
    Expansion(u8),
    Comment,
    Document(HereDoc),
}

#[derive(Clone, PartialEq)]
struct HereDoc {
    delimiter: Vec<u8>,
    expands: bool,
    strips_tabs: bool,
}

pub(crate) struct Script<'a> {
    text: &'a [u8],
    at: usize,
    /// Innermost last.
    open: Vec<Quoting>,
    /// Here-documents that begin after the current line.
    announced: VecDeque<HereDoc>,
}

impl<'a> Script<'a> {
    pub(crate) fn new(text: &'a [u8]) -> Self {
        Self { text, at: 0, open: Vec::new(), announced: VecDeque::new() }
    }

    /// `value` as it must be written at `position`, which is no earlier than the last one asked for.
    pub(crate) fn quote(&mut self, position: usize, value: &[u8]) -> Option<Vec<u8>> {
        while self.at < position {
            self.at += self.step();
        }
        // A `$` or a backslash before the marker would act on the value's first byte.
        let is_joined = self.at > position || self.text[..position].ends_with(b"$");
        let escaped = |special: &[u8]| -> Vec<u8> {
            let escape = |byte: &u8| special.contains(byte).then_some(b'\\').into_iter().chain([*byte]);
            value.iter().flat_map(escape).collect()
        };
        let in_single = || value.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&br"'\''"[..]);
        let is_plain = value.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+,-./:=@_%".contains(byte));
        let leaves_document = self.open.iter().any(|context| {
            matches!(context, Quoting::Document(document)
                if value.split(|&byte| byte == b'\n').any(|line| document.ends_at(line)))
        });
        let in_expansion = self.open.iter().any(|context| matches!(context, Quoting::Expansion(_)));
        Some(match self.open.last().unwrap_or(&Quoting::Words) {
            _ if leaves_document || value.contains(&0) || in_expansion && !is_plain => return None,
            Quoting::Single => in_single(),
            Quoting::Document(HereDoc { expands: false, .. }) => value.to_vec(),
            _ if is_joined => return None,
            Quoting::Comment => (!value.contains(&b'\n')).then(|| value.to_vec())?,
            _ if is_plain => value.to_vec(),
            Quoting::Words => [b"'", &in_single()[..], b"'"].concat(),
            Quoting::Double => escaped(b"\\$`\""),
            Quoting::Escapes => escaped(b"\\'"),
            Quoting::Document(_) => escaped(b"\\$`"),
            Quoting::Expansion(_) => return None,
        })
    }

    /// Reads one piece of syntax, and returns its length.
    fn step(&mut self) -> usize {
        let (before, rest) = self.text.split_at(self.at);
        let context = self.open.last().unwrap_or(&Quoting::Words);
        if let (Quoting::Document(document), Some(b'\n')) = (context, before.last())
            && let Some(line) = rest.split(|&byte| byte == b'\n').next().filter(|line| document.ends_at(line))
        {
            self.open.pop();
            self.open.extend(self.announced.pop_front().map(Quoting::Document));
            return line.len() + 1;
        }
        let starts_word = before.last().is_none_or(|byte| b" \t\n;&|(".contains(byte));
        let (opened, length) = match (context, rest) {
            (Quoting::Comment, [b'\n', ..]) => (None, 0),
            (Quoting::Single | Quoting::Escapes, [b'\'', ..]) | (Quoting::Double, [b'"', ..]) => (None, 1),
            (Quoting::Single | Quoting::Comment | Quoting::Document(HereDoc { expands: false, .. }), _) => {
                return 1;
            }
            (_, [b'\\', ..]) => return 2,
            (Quoting::Escapes, _) => return 1,
            (Quoting::Expansion(end), [byte, ..]) if byte == end => (None, 1),
            (Quoting::Expansion(b'`'), _) => return 1,
            (_, [b'`', ..]) => (Some(Quoting::Expansion(b'`')), 1),
            (_, [b'$', b'{', ..]) => (Some(Quoting::Expansion(b'}')), 2),
            (_, [b'$', b'(', ..]) => (Some(Quoting::Words), 2),
            (Quoting::Double | Quoting::Document(_) | Quoting::Expansion(_), _) => return 1,
            (_, [b'$', b'\'', ..]) => (Some(Quoting::Escapes), 2),
            (_, [b'\'', ..]) => (Some(Quoting::Single), 1),
            (_, [b'"', ..]) => (Some(Quoting::Double), 1),
            (_, [b'(', ..]) => (Some(Quoting::Words), 1),
            (_, [b')', ..]) => (None, 1),
            (_, [b'#', ..]) if starts_word => (Some(Quoting::Comment), 1),
            (_, [b'<', b'<', b'<', ..]) => return 3,
            (_, [b'<', b'<', word @ ..]) => {
                self.announced.extend(HereDoc::announced_by(word));
                return 2;
            }
            (_, [b'\n', ..]) => {
                self.open.extend(self.announced.pop_front().map(Quoting::Document));
                return 1;
            }
            _ => return 1,
        };
        match opened {
            Some(context) => self.open.push(context),
            None => drop(self.open.pop()),
        }
        length
    }
}

impl HereDoc {
    /// `text` follows `<<`. A number there is a shift in arithmetic.
    fn announced_by(text: &[u8]) -> Option<Self> {
        let word = text.strip_prefix(b"-").unwrap_or(text).trim_ascii_start();
        let word = match word {
            [quote @ (b'\'' | b'"'), rest @ ..] => &word[..memchr::memchr(*quote, rest)? + 2],
            _ => word.split(|byte| b" \t\n;&|()<>".contains(byte)).next()?,
        };
        let delimiter: Vec<u8> = word.iter().copied().filter(|byte| !b"'\"\\".contains(byte)).collect();
        (!word.first()?.is_ascii_digit()).then(|| Self {
            expands: delimiter.len() == word.len(),
            strips_tabs: text.starts_with(b"-"),
            delimiter,
        })
    }

    fn ends_at(&self, line: &[u8]) -> bool {
        let tabs = line.iter().take_while(|&&byte| self.strips_tabs && byte == b'\t').count();
        line[tabs..] == self.delimiter
    }
}
