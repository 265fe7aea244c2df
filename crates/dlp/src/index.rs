//! The pass over every byte: finds where the first three bytes of some trigger stand.
//!
//! A hashed table of trigrams is built in microseconds, where a multi-string automaton would take a
//! good part of a command's start-up time, and its look-ups do not depend on one another.

use crate::rule::DlpRule;

pub(crate) const GRAM: usize = 3;
const TABLE_BITS: u32 = 15;

/// Set in a byte, it folds case (and some symbols too).
const FOLD: u8 = 0x20;

#[derive(Clone, Copy)]
pub(crate) struct Posting {
    gram: u32,
    pub rule: usize,
    pub trigger: usize,
}

pub(crate) struct Index {
    /// For each slot, the fourth bytes that its triggers allow, as [`class_of`] bits.
    table: Box<[u8; 1 << TABLE_BITS]>,
    /// Sorted by gram.
    entries: Vec<Posting>,
    pub untriggered: Vec<usize>,
}

/// The first three bytes, folded, in an order that sorts as they do. Missing ones are zero.
fn gram_of(bytes: &[u8]) -> u32 {
    (0..GRAM).fold(0, |gram, at| gram << 8 | bytes.get(at).map_or(0, |byte| u32::from(byte | FOLD)))
}

/// The multiplier's low byte is zero, so the fourth byte drops out.
fn slot(word: [u8; 4]) -> usize {
    (u32::from_le_bytes(word).wrapping_mul(0x9e37_7b00) >> (32 - TABLE_BITS)) as usize
}

fn class_of(byte: u8) -> u8 {
    1 << (byte % 8)
}

impl Index {
    pub(crate) fn new(rules: &[DlpRule]) -> Self {
        let mut index = Self { table: Box::new([0; _]), entries: Vec::new(), untriggered: Vec::new() };
        for (number, rule) in rules.iter().enumerate() {
            let breaks = if rule.spans_lines() { class_of(b'\r') | class_of(b'\n') } else { 0 };
            for (trigger, bytes) in (0..).map_while(|trigger| Some((trigger, rule.trigger(trigger)?))) {
                index.entries.push(Posting { gram: gram_of(bytes), rule: number, trigger });
                // Each bit of `flips` changes one letter's case.
                for flips in 0..if rule.ignores_case() { 1 << GRAM } else { 1 } {
                    let letter = |at: usize| {
                        bytes[at] ^ (FOLD * (flips >> at & u8::from(bytes[at].is_ascii_alphabetic())))
                    };
                    index.table[slot([letter(0), letter(1), letter(2), 0])] |=
                        bytes.get(GRAM).map_or(!0, |&byte| class_of(byte) | breaks);
                }
            }
            index.untriggered.extend(rule.trigger(0).is_none().then_some(number));
        }
        index.entries.sort_by_key(|entry| entry.gram);
        index
    }

    /// Visits, in order of position, each trigger that may stand at `from` or later. Unless the text
    /// is `complete`, that includes the triggers that its last bytes may begin.
    pub(crate) fn search(
        &self,
        text: &[u8],
        from: usize,
        complete: bool,
        mut visit: impl FnMut(usize, Posting),
    ) {
        let mut probe = |at: usize| {
            let low = gram_of(&text[at..]);
            let high = low | ((1 << (8 * GRAM.saturating_sub(text.len() - at))) - 1);
            let from_low = &self.entries[self.entries.partition_point(|entry| entry.gram < low)..];
            from_low.iter().take_while(|entry| entry.gram <= high).for_each(|&entry| visit(at, entry));
        };
        let mut at = from;
        while let Some(skipped) = self.first_hit(&text[at..]) {
            probe(at + skipped);
            at += skipped + 1;
        }
        let end = if complete { text.len().saturating_sub(GRAM - 1) } else { text.len() };
        (at.max(text.len().saturating_sub(GRAM))..end).for_each(probe);
    }

    /// The hot loop. It reads four bytes at a time, so it leaves out the last trigram.
    #[inline(never)]
    fn first_hit(&self, text: &[u8]) -> Option<usize> {
        let table = &*self.table;
        let is_hit = |word: &[u8; 4]| table[slot(*word)] & class_of(word[3]) != 0;
        let mut rest = text;
        while let Some(block) = rest.first_chunk::<11>() {
            if block.array_windows().fold(0, |any, &word| any | table[slot(word)]) != 0
                && let Some(at) = block.array_windows().position(is_hit)
            {
                return Some(text.len() - rest.len() + at);
            }
            rest = &rest[8..];
        }
        Some(text.len() - rest.len() + rest.array_windows().position(is_hit)?)
    }
}
