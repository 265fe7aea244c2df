//! Colour codes are taken out of a text before it is searched, and put back as it is written. Otherwise
//! `grep password` on a terminal would show every password, since its codes part the name from the value.

use crate::redactor::{Emitted, Scanned};

const ESCAPE: u8 = 0x1b;
const MAX_CODE_BYTES: usize = 64;
/// While this many bytes of codes wait behind an undecided secret, further ones stay in the text.
const MAX_WAITING: usize = 16 << 10;

#[derive(Default)]
pub struct Colours {
    /// The codes, one after the other.
    codes: Vec<u8>,
    /// Where in the text each belongs, and its length.
    places: Vec<(usize, usize)>,
    /// The end of the input, where that may be the beginning of a code.
    unfinished: Vec<u8>,
}

impl Colours {
    pub fn may_be_in(input: &[u8]) -> bool {
        memchr::memchr(ESCAPE, input).is_some()
    }

    /// Appends `input` to `text`, but for each `ESC [ NUMBERS m`, and the `ESC [ K` that goes with it.
    pub fn take_out(&mut self, mut input: &[u8], text: &mut Vec<u8>) {
        if self.codes.len() > MAX_WAITING {
            self.settle(text);
            return text.extend_from_slice(input);
        }
        loop {
            if self.unfinished.is_empty() {
                let (plain, rest) = input.split_at(memchr::memchr(ESCAPE, input).unwrap_or(input.len()));
                text.extend_from_slice(plain);
                input = rest;
            }
            let Some((&byte, rest)) = input.split_first() else { return };
            match (self.unfinished.len(), byte) {
                (0, _) | (1, b'[') | (2..MAX_CODE_BYTES, b'0'..=b';') => self.unfinished.push(byte),
                (2.., b'm' | b'K') => {
                    self.unfinished.push(byte);
                    self.places.push((text.len(), self.unfinished.len()));
                    self.codes.append(&mut self.unfinished);
                }
                _ => {
                    self.settle(text);
                    continue;
                }
            }
            input = rest;
        }
    }

    /// Takes an unfinished code for text. Says whether there was one.
    pub fn settle(&mut self, text: &mut Vec<u8>) -> bool {
        let before = text.len();
        text.append(&mut self.unfinished);
        text.len() > before
    }

    /// Has `write` write the text as far as `until`, in pieces with the codes between them. Those from
    /// within a secret come after its marker.
    pub(crate) fn put_back(
        &mut self,
        Scanned { text, mut matches }: Scanned,
        until: usize,
        progress: &mut Emitted,
        output: &mut Vec<u8>,
        mut write: impl FnMut(Scanned, usize, &mut Emitted, &mut Vec<u8>),
    ) {
        let due = self.places.partition_point(|&(position, _)| position <= until);
        let mut done = 0;
        for (position, length) in self.places.drain(..due).chain([(until, 0)]) {
            let passed = matches.iter().take_while(|found| found.secret.end <= progress.written).count();
            matches = &matches[passed..];
            write(Scanned { text, matches }, position, progress, output);
            output.extend_from_slice(&self.codes[done..done + length]);
            done += length;
        }
        self.codes.drain(..done);
    }

    /// `text` from `start` on, as it came in.
    pub fn original(&self, text: &[u8], mut start: usize) -> Vec<u8> {
        let (mut whole, mut codes) = (Vec::new(), self.codes.as_slice());
        for &(position, length) in &self.places {
            whole.extend_from_slice(&text[start..position.max(start)]);
            whole.extend_from_slice(&codes[..length]);
            (start, codes) = (position.max(start), &codes[length..]);
        }
        [&whole, &text[start..], &self.unfinished].concat()
    }

    /// How many bytes of input are in here.
    pub fn held(&self) -> usize {
        self.codes.len() + self.unfinished.len()
    }

    /// For when the text has lost its first bytes.
    pub fn slide(&mut self, by: usize) {
        self.places.iter_mut().for_each(|(position, _)| *position = position.saturating_sub(by));
    }
}
