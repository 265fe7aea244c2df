//! A preset's closing catch-all becomes its section's default, so that appended rules apply.
//!
//! The file does not say where a preset starts or ends, so that is told from the shape of the rules.

use super::Remarks;
use crate::document::{Stage, Written};

pub(super) const TAKEN_LITERALLY: &str = "so it is taken literally: no later rule applies";

pub trait SdkSection: Written + Sized {
    /// Programs cannot start without the baseline's rules for this section.
    const NEEDS_BASELINE: bool = false;

    fn is_catch_all(&self) -> bool;
    /// Whether a preset's catch-all could follow these rules.
    fn could_be_preset(ahead: &[Self]) -> bool;
    /// Whether these rules hold a whole preset, and not just additions to one.
    fn hold_preset(behind: &[Self]) -> bool;
}

/// Returns where the first catch-all was written.
pub(super) fn lift<W: SdkSection>(rules: &mut Vec<W>, remarks: &mut Remarks) -> Option<usize> {
    let at = rules.iter().position(W::is_catch_all)?;
    let (ahead, behind) = (&rules[..at], &rules[at + 1..]);
    let doubt = if ahead.is_empty() {
        Some("stands first")
    } else if W::hold_preset(behind) {
        Some("seems to have a preset behind it")
    } else if !behind.is_empty() && !W::could_be_preset(ahead) {
        Some("does not seem to close a preset")
    } else {
        None
    };
    if let Some(doubt) = doubt {
        let lost = if W::NEEDS_BASELINE {
            ", nor do the baseline's, which programs need in order to start"
        } else {
            ""
        };
        if W::NEEDS_BASELINE || !behind.is_empty() {
            let text = format!("this catch-all {doubt}, {TAKEN_LITERALLY}{lost}");
            remarks.warn(&rules[at], &text);
        }
        return Some(at);
    }
    // Additions that close with a catch-all of their own leave nothing to the preset's.
    let closing = if behind.last().is_some_and(W::is_catch_all) {
        rules.remove(at);
        rules.len() - 1
    } else {
        at
    };
    let placement = rules[closing].placement_mut();
    placement.stage = Stage::Default;
    placement.reason = Some("a closing catch-all, made the section's default");
    Some(at)
}
