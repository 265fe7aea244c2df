//! Redaction of bytes that arrive in pieces.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::colours::Colours;
use crate::finding::Detection;
use crate::markers::Markers;
use crate::redactor::{BLOCK, Emitted, Frontier, Match, Redactor, Scanned};
use crate::rule::LOOK_BEHIND;

/// A stream never holds back more than this, besides colour codes.
pub const MAX_HELD: usize = 2 * BLOCK;

/// A large input is taken in parts of this size, which bounds the window.
const PART: usize = 64 << 10;

/// Gives the same output however the input is cut up, as long as [`Stream::release`] is not called.
#[derive(derive_more::Debug)]
#[debug("Stream({} held)", self.held())] // Leaves out the held bytes.
pub struct Stream {
    redactor: Arc<Redactor>,
    markers: Option<Arc<Markers>>,
    /// The end of the input, where that may be the beginning of a marker that a command prints.
    literal: Vec<u8>,
    /// The input from a little before the first undecided site. All positions are within it.
    window: Vec<u8>,
    colours: Colours,
    /// How far into its block the window begins.
    phase: usize,
    matches: Vec<Match>,
    frontier: Frontier,
    progress: Emitted,
    found: BTreeMap<String, u64>,
}

impl Stream {
    pub fn new(redactor: Arc<Redactor>) -> Self {
        Self {
            redactor,
            markers: None,
            literal: Vec::new(),
            window: Vec::new(),
            colours: Colours::default(),
            phase: 0,
            matches: Vec::new(),
            frontier: Frontier::default(),
            progress: Emitted::default(),
            found: BTreeMap::new(),
        }
    }

    pub(crate) fn with_markers(redactor: Arc<Redactor>, markers: Arc<Markers>) -> Self {
        Self { markers: Some(markers), ..Self::new(redactor) }
    }

    /// Goes on with `redactor`, which knows more values, unless a secret may be under way.
    pub fn renew(&mut self, redactor: Arc<Redactor>) {
        if self.held() == 0 && !Arc::ptr_eq(&self.redactor, &redactor) {
            // They name their rules by number.
            self.matches.clear();
            self.redactor = redactor;
        }
    }

    /// Appends to `output` all that is settled, and holds back what may be the start of a secret.
    pub fn push(&mut self, input: &[u8], output: &mut Vec<u8>) {
        if self.redactor.is_off() {
            return output.extend_from_slice(input);
        }
        for part in input.chunks(PART) {
            self.note_literals(part);
            self.slide();
            self.colours.take_out(part, &mut self.window);
            self.scan(false);
            self.write(self.frontier.doubtful, output);
        }
    }

    /// Like [`Self::push`], or with `None` like [`Self::finish`], but it changes nothing. `visit` is shown
    /// each secret before its first byte is added to `output`.
    pub fn inspect(
        &mut self,
        input: Option<&[u8]>,
        output: &mut Vec<u8>,
        mut visit: impl FnMut(Detection, &[u8]),
    ) {
        let parts =
            input.iter().flat_map(|input| input.chunks(PART)).chain(input.is_none().then_some(&[][..]));
        for part in parts {
            self.slide();
            self.window.extend_from_slice(part);
            self.scan(input.is_none());
            let settled = self.progress.written..self.frontier.doubtful.max(self.progress.written);
            let scanned = Scanned { text: &self.window, matches: &self.matches };
            for finding in self.redactor.findings_among(scanned, settled.clone()) {
                let value = &self.window[finding.at.clone()];
                visit(finding, value);
            }
            self.progress.written = settled.end;
            output.extend_from_slice(&self.window[settled]);
        }
    }

    /// For a stream gone idle: shows the held bytes, unless they are more than a public prefix and
    /// [`MAX_RELEASED`](crate::MAX_RELEASED) bytes of a possible secret. If the secret is completed
    /// later, the marker takes the place of its rest.
    pub fn release(&mut self, output: &mut Vec<u8>) {
        if self.colours.settle(&mut self.window) {
            self.scan(false);
        }
        self.write(self.frontier.sensitive, output);
    }

    /// Ends the stream. What is pushed next begins a new one, and the counts carry on.
    pub fn finish(&mut self, output: &mut Vec<u8>) {
        self.colours.settle(&mut self.window);
        if !self.window.is_empty() {
            self.scan(true);
            self.write(self.window.len(), output);
        }
        self.markers.iter().for_each(|markers| markers.note_literals(&self.literal));
        let (found, markers) = (std::mem::take(&mut self.found), self.markers.take());
        *self = Self { found, markers, ..Self::new(Arc::clone(&self.redactor)) };
    }

    /// How many bytes of input are neither written nor masked yet.
    pub fn held(&self) -> usize {
        self.window.len() - self.progress.written + self.colours.held()
    }

    /// Whether [`Self::release`] would write a marker, or keep some bytes back.
    pub fn holds_secret(&self) -> bool {
        self.frontier.sensitive < self.window.len()
            || self.matches.iter().any(|it| !it.secret.is_empty() && it.secret.end > self.progress.written)
    }

    pub fn held_bytes(&self) -> Vec<u8> {
        self.colours.original(&self.window, self.progress.written)
    }

    /// How many markers of each kind have been written.
    pub fn found(&self) -> &BTreeMap<String, u64> {
        &self.found
    }

    fn note_literals(&mut self, part: &[u8]) {
        let Some(markers) = &self.markers else { return };
        let joined = (!self.literal.is_empty()).then(|| [&self.literal, part].concat());
        let text = joined.as_deref().unwrap_or(part);
        let (settled, unfinished) = text.split_at(markers.unfinished(text));
        markers.note_literals(settled);
        self.literal = unfinished.to_vec();
    }

    fn scan(&mut self, complete: bool) {
        // The scan finds the later ones again.
        let from = self.frontier.resume;
        self.matches.retain(|old| old.at < from && old.secret.end > from);
        self.frontier = self.redactor.scan(&self.window, from, self.phase, complete, &mut self.matches);
    }

    fn write(&mut self, until: usize, output: &mut Vec<u8>) {
        let mut count = |kind: &str| *self.found.entry(kind.to_owned()).or_default() += 1;
        let scanned = Scanned { text: &self.window, matches: &self.matches };
        self.colours.put_back(
            scanned,
            until,
            &mut self.progress,
            output,
            |scanned, until, progress, output| {
                self.redactor.write(scanned, until, self.markers.as_deref(), progress, output, &mut count);
            },
        );
    }

    /// Drops the part of the window that no rule will read again.
    fn slide(&mut self) {
        let by = self.frontier.resume.saturating_sub(LOOK_BEHIND);
        self.window.drain(..by);
        self.colours.slide(by);
        self.phase = (self.phase + by) % BLOCK;
        let (Frontier { resume, .. }, Emitted { written, masked }) = (&mut self.frontier, &mut self.progress);
        let of_matches = self
            .matches
            .iter_mut()
            .flat_map(|Match { at, secret, .. }| [at, &mut secret.start, &mut secret.end]);
        for position in of_matches.chain([resume, written, masked]) {
            *position = position.saturating_sub(by);
        }
    }
}
