//! What a rule says about one position in the text.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::config::CustomPattern;
use crate::detectors::Detector;
use crate::index::Posting;
use crate::known::Spelling;
use crate::pattern::{Pattern, Runner};

/// How many bytes of a possible secret, past its public prefix, an idle stream may show.
pub const MAX_RELEASED: usize = 4;

/// How far before its trigger a rule may look.
pub(crate) const LOOK_BEHIND: usize = 32;

#[derive(Clone)]
pub(crate) enum DlpRule {
    Known(Arc<Spelling>),
    Custom(CustomPattern),
    BuiltIn(&'static Detector),
}

/// The text that a rule may read, and the position to judge.
#[derive(Clone, Copy)]
pub(crate) struct Haystack<'a> {
    pub text: &'a [u8],
    pub at: usize,
    /// No text follows.
    pub complete: bool,
}

pub(crate) enum ScanResult {
    Clean,
    /// The rule need not be tried again before this position.
    CleanUntil(usize),
    Secret(Range<usize>),
    /// More text is needed. A secret would begin at `start`; `harmless` if showing it so far is.
    Undecided {
        start: usize,
        harmless: bool,
    },
}

impl Haystack<'_> {
    /// A secret may begin at `start`, and what comes before `public_end` gives nothing away.
    pub(crate) fn undecided(&self, start: usize, public_end: usize) -> ScanResult {
        ScanResult::Undecided { start, harmless: self.text.len() <= public_end + MAX_RELEASED }
    }
}

impl DlpRule {
    pub(crate) fn kind(&self) -> &str {
        match self {
            Self::Known(spelling) => &spelling.name,
            Self::Custom(custom) => custom.kind(),
            Self::BuiltIn(detector) => detector.kind,
        }
    }

    /// A match begins with one of the rule's triggers, each of three bytes or more.
    pub(crate) fn trigger(&self, number: usize) -> Option<&[u8]> {
        match self {
            Self::Known(spelling) => (number == 0).then_some(&spelling.bytes),
            Self::Custom(custom) => custom.triggers().get(number).map(|literal| literal.as_bytes()),
            Self::BuiltIn(detector) => detector.triggers.get(number).map(|trigger| trigger.as_bytes()),
        }
    }

    /// Whether a line may break anywhere after the trigger's third byte.
    pub(crate) fn spans_lines(&self) -> bool {
        matches!(self, Self::Known(spelling) if spelling.wraps)
    }

    pub(crate) fn ignores_case(&self) -> bool {
        matches!(self, Self::BuiltIn(detector) if detector.any_case)
    }

    /// For a rule without triggers, the pattern to try everywhere.
    pub(crate) fn pattern(&self) -> Option<&Pattern> {
        match self {
            Self::Known(_) => None,
            Self::Custom(custom) => Some(custom.pattern()),
            Self::BuiltIn(detector) => Some(detector.body()),
        }
    }

    /// Judges a site that may hold this trigger, or the first part of it.
    pub(crate) fn at_trigger<'a>(
        &'a self,
        entry: Posting,
        haystack: Haystack,
        sweepers: &mut FxHashMap<usize, Runner<'a>>,
    ) -> ScanResult {
        match self {
            Self::Known(spelling) => spelling.judge(haystack),
            Self::Custom(custom) => custom.at_trigger(entry.trigger, haystack, || {
                sweepers.entry(entry.rule).or_insert_with(|| custom.pattern().sweeper())
            }),
            Self::BuiltIn(detector) => detector.at_trigger(entry.trigger, haystack),
        }
    }

    pub(crate) fn anywhere(&self, runner: &mut Runner, haystack: Haystack) -> ScanResult {
        match self {
            Self::Known(_) => ScanResult::Clean,
            Self::Custom(_) => CustomPattern::judge(runner, haystack, 0),
            Self::BuiltIn(detector) if detector.may_start(haystack) => {
                detector.judge(runner, haystack, haystack.at, haystack.at)
            }
            Self::BuiltIn(_) => ScanResult::Clean,
        }
    }
}
