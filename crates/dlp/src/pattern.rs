//! A regular expression that can answer "not yet": a lazy DFA, stepped a byte at a time.

use agentsh_policy::ValueError;
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::pool::{Pool, PoolGuard};
use regex_automata::util::start;
use regex_automata::{Anchored, MatchKind};
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, Hir, HirKind};

const MAX_COMPILED_BYTES: usize = 256 << 10;

type NewCache = Box<dyn Fn() -> Cache + Send + Sync>;

pub(crate) struct Pattern {
    dfa: DFA,
    caches: Pool<Cache, NewCache>,
    first_bytes: [bool; 256],
}

/// Classes such as `\d` and `\w` are ASCII, as in RE2, unless the expression needs Unicode.
pub(crate) fn parse(source: &str) -> Result<Hir, ValueError> {
    let parser =
        |unicode| ParserBuilder::new().unicode(unicode).utf8(false).multi_line(true).crlf(true).build();
    let describe = |error| match error {
        regex_syntax::Error::Parse(error) => error.kind().to_string(),
        regex_syntax::Error::Translate(error) => error.kind().to_string(),
        other => other.to_string(),
    };
    parser(false)
        .parse(source)
        .or_else(|_| parser(true).parse(source).map_err(describe).map_err(ValueError::Syntax))
}

impl Pattern {
    pub(crate) fn new(hir: &Hir, kind: MatchKind) -> Result<Self, ValueError> {
        if hir.properties().look_set().contains_word_unicode() {
            return Err(r"beside Unicode classes, write a word boundary as (?-u:\b)".into());
        }
        let config = thompson::Config::new()
            .utf8(false)
            .which_captures(WhichCaptures::None)
            .nfa_size_limit(Some(MAX_COMPILED_BYTES));
        let nfa = thompson::Compiler::new().configure(config).build_from_hir(hir).map_err(|error| {
            error.size_limit().map_or(ValueError::syntax(&error), |_| {
                ValueError::over("it compiles to more than", MAX_COMPILED_BYTES >> 10, "KiB")
            })
        })?;
        let dfa = DFA::builder()
            .configure(DFA::config().match_kind(kind))
            .build_from_nfa(nfa)
            .map_err(ValueError::syntax)?;
        let mut first_bytes = [false; 256];
        mark_first_bytes(hir, &mut first_bytes);
        let copy = dfa.clone();
        Ok(Self { dfa, caches: Pool::new(Box::new(move || copy.create_cache())), first_bytes })
    }

    pub(crate) fn can_start_with(&self, byte: u8) -> bool {
        self.first_bytes[usize::from(byte)]
    }

    pub(crate) fn runner(&self) -> Runner<'_> {
        Runner { dfa: &self.dfa, cache: self.caches.get(), trail: None }
    }

    /// For trying one position after another in the same text.
    pub(crate) fn sweeper(&self) -> Runner<'_> {
        Runner { trail: Some(Trail::default()), ..self.runner() }
    }
}

fn mark_first_bytes(hir: &Hir, set: &mut [bool; 256]) {
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => {}
        HirKind::Literal(literal) => literal.0.iter().take(1).for_each(|&byte| set[usize::from(byte)] = true),
        HirKind::Class(Class::Bytes(class)) => {
            class.iter().for_each(|range| set[range.start().into()..=range.end().into()].fill(true));
        }
        HirKind::Class(Class::Unicode(class)) => class.iter().for_each(|range| {
            let lead = |letter: char| usize::from(letter.encode_utf8(&mut [0; 4]).as_bytes()[0]);
            set[lead(range.start())..=lead(range.end())].fill(true);
        }),
        HirKind::Repetition(repetition) => mark_first_bytes(&repetition.sub, set),
        HirKind::Capture(capture) => mark_first_bytes(&capture.sub, set),
        HirKind::Alternation(choices) => choices.iter().for_each(|choice| mark_first_bytes(choice, set)),
        HirKind::Concat(parts) => {
            for part in parts {
                mark_first_bytes(part, set);
                if part.properties().minimum_len().is_some_and(|length| length > 0) {
                    break;
                }
            }
        }
    }
}

/// How far a pattern got from one position.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    /// Where the match ends, if the text ends here.
    pub end: Option<usize>,
    /// More text could change the answer.
    pub open: bool,
    /// How far the text was read.
    pub read: usize,
}

pub(crate) struct Runner<'a> {
    dfa: &'a DFA,
    cache: PoolGuard<'a, Cache, NewCache>,
    trail: Option<Trail>,
}

/// The states from which runs came to no further match. A run that joins the trail finds none either,
/// which keeps `[a-z]+@` and `a+@|a` linear on a long word.
#[derive(Default)]
struct Trail {
    start: usize,
    states: Vec<Option<LazyStateID>>,
    /// The states hold for one length of text, complete or not, and one generation of the cache.
    valid_for: (usize, bool, usize),
}

impl Trail {
    fn joins(&mut self, at: usize, state: LazyStateID, valid_for: (usize, bool, usize)) -> bool {
        if self.valid_for != valid_for || !(self.start..=self.start + self.states.len()).contains(&at) {
            self.states.clear();
            (self.start, self.valid_for) = (at, valid_for);
        }
        match self.states.get_mut(at - self.start) {
            Some(old) => old.replace(state) == Some(state),
            None => {
                self.states.push(Some(state));
                false
            }
        }
    }

    /// Takes out the part of a run that led to its match.
    fn forget(&mut self, from: usize, end: usize) {
        let (first, count) = (from.saturating_sub(self.start), (end + 1).saturating_sub(self.start));
        self.states.iter_mut().take(count).skip(first).for_each(|state| *state = None);
    }
}

impl Runner<'_> {
    /// Matches at `from` exactly. `complete` says that no text follows.
    pub(crate) fn run(&mut self, text: &[u8], from: usize, complete: bool) -> Run {
        // The DFA has no quit bytes and never gives up on its cache. If it did fail, mask.
        let run = self.step_through(text, from, complete).unwrap_or(Run {
            end: Some(text.len()),
            open: false,
            read: text.len(),
        });
        match (&mut self.trail, run.end) {
            (Some(trail), _) if run.open => trail.states.clear(),
            (Some(trail), Some(end)) => trail.forget(from, end),
            _ => {}
        }
        run
    }

    /// For a caller that goes by [`Run::read`], which joining the trail cuts short.
    pub(crate) fn clear_trail(&mut self) {
        self.trail.iter_mut().for_each(|trail| trail.states.clear());
    }

    fn step_through(&mut self, text: &[u8], from: usize, complete: bool) -> Option<Run> {
        let (dfa, cache) = (self.dfa, &mut *self.cache);
        let start = start::Config::new().anchored(Anchored::Yes).look_behind(text[..from].last().copied());
        let mut state = dfa.start_state(cache, &start).ok()?;
        let mut end = None;
        for (at, &byte) in (from..).zip(&text[from..]) {
            state = dfa.next_state(cache, state, byte).ok()?;
            // A match shows one byte late.
            if state.is_match() {
                end = Some(at);
            }
            let valid_for = (text.len(), complete, cache.clear_count());
            if state.is_dead() || self.trail.as_mut().is_some_and(|trail| trail.joins(at, state, valid_for)) {
                return Some(Run { end, open: false, read: at });
            }
        }
        let generation = cache.clear_count();
        if dfa.next_eoi_state(cache, state).ok()?.is_match() {
            return Some(Run { end: Some(text.len()), open: !complete, read: text.len() });
        }
        // The state that reports a match may have no way on. Clearing the cache voids `state`.
        let mut goes_on = |byte| {
            cache.clear_count() != generation
                || !dfa.next_state(cache, state, byte).is_ok_and(|next| next.is_dead())
        };
        let open = !complete && (!state.is_match() || (0..=u8::MAX).any(&mut goes_on));
        Some(Run { end, open, read: text.len() })
    }
}
