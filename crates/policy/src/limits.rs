//! `resource_limits`. Each is the first that any layer sets, and 0 sets none.

use std::time::Duration;

use crate::document;
use crate::load::Layer;
use crate::yaml::{Count, Span, Word};

/// Each but the output's is for a whole session.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Limits {
    pub memory_mb: Option<u64>,
    /// 100 is one core.
    pub cpu_percent: Option<u64>,
    /// Threads count too.
    pub processes: Option<u64>,
    /// What one command prints.
    pub output_mb: Option<u64>,
    pub session_timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
}

fn lower<T: Ord>(first: Option<T>, second: Option<T>) -> Option<T> {
    first.into_iter().chain(second).min()
}

impl Limits {
    pub(crate) fn of(layers: &[Layer]) -> Self {
        let sections =
            || layers.iter().filter_map(|layer| Some(&layer.document.resource_limits.as_ref()?.value));
        let count = |key: fn(&document::LimitsSection) -> Option<Word<Count>>| {
            sections().filter_map(key).map(|count| u64::from(count.0.0)).find(|&count| count > 0)
        };
        let span = |key: fn(&document::LimitsSection) -> Option<Word<Span>>| {
            sections().filter_map(key).map(|span| span.0.0).find(|span| !span.is_zero())
        };
        Self {
            memory_mb: count(|it| it.max_memory_mb),
            cpu_percent: count(|it| it.cpu_quota_percent),
            processes: count(|it| it.pids_max),
            output_mb: count(|it| it.max_output_mb),
            session_timeout: span(|it| it.session_timeout),
            idle_timeout: span(|it| it.idle_timeout),
        }
    }

    /// The lower of each.
    pub fn within(self, other: Self) -> Self {
        Self {
            memory_mb: lower(self.memory_mb, other.memory_mb),
            cpu_percent: lower(self.cpu_percent, other.cpu_percent),
            processes: lower(self.processes, other.processes),
            output_mb: lower(self.output_mb, other.output_mb),
            session_timeout: lower(self.session_timeout, other.session_timeout),
            idle_timeout: lower(self.idle_timeout, other.idle_timeout),
        }
    }
}
