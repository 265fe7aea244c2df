//! What an agent's calls to its model came to.

use std::collections::BTreeSet;

use agentsh_audit::{Event, EventKind};
use agentsh_base::text::{plural, printable};
use serde::Serialize;

use crate::report::row::{number, times};
use crate::report::words::grouped;

#[derive(Debug, Default, Serialize)]
pub struct UsageRow {
    pub calls: usize,
    pub models: BTreeSet<String>,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

pub(crate) fn is_model_call(event: &Event) -> bool {
    event.kind == EventKind::ModelCall
}

impl UsageRow {
    pub(crate) fn of<'a>(events: impl IntoIterator<Item = &'a Event>) -> Self {
        let mut usage = Self::default();
        events.into_iter().filter(|event| is_model_call(event)).for_each(|event| usage.add(event));
        usage
    }

    /// The counts come from a server, which may say anything.
    pub(crate) fn add(&mut self, event: &Event) {
        let tokens = |field| number(event, field).unwrap_or(0).saturating_mul(event.times());
        self.calls += times(event);
        self.models.extend(Some(printable(event.field("model"))).filter(|name| !name.is_empty()));
        self.input_tokens = self.input_tokens.saturating_add(tokens("input_tokens"));
        self.output_tokens = self.output_tokens.saturating_add(tokens("output_tokens"));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.calls == 0
    }

    /// Without the models' names, which are the session's text.
    pub(crate) fn describe(&self) -> String {
        let [input, output] = [self.input_tokens, self.output_tokens].map(grouped);
        format!("{}: {input} tokens in, {output} out", plural(self.calls, "model call"))
    }
}
