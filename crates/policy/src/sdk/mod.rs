//! Translates a policy that one of the published SDKs wrote into what their documentation promises.
//!
//! Taken literally such a file leaves `.env` readable, runs no program, or ignores what its user
//! appended. Rules are moved and split here, but each keeps its name and its line.

mod baseline;
mod closing;
mod commands;
mod files;
mod guards;
mod idle;
mod network;

use self::baseline::Baseline;
pub use self::guards::PARTS;
pub use self::network::registries;
use crate::LoadError;
use crate::document::{Document, Stage, Written};
use crate::load::{Context, Layer};
use crate::message::abridged;
use crate::rule::{Decision, Notice};
use crate::yaml::{List, Word, Words};

/// The name that both SDKs give to every policy.
pub const NAME: &str = "secure-sandbox-policy";

/// Each rule, path and command is held against the others, so their number bounds the work.
const MAX_ENTRIES: usize = 5000;

/// Rewrites `layer` and the guards in `parts`, and returns the baseline that goes with them.
pub fn translate(
    layer: &mut Layer,
    parts: &mut [Layer],
    context: &Context<'_>,
    notices: &mut Vec<Notice>,
) -> Result<Layer, LoadError> {
    if entries(&layer.document) > MAX_ENTRIES {
        let cause = format!("an SDK's policy has more than {MAX_ENTRIES} rules, paths and commands");
        return Err(LoadError::new(&layer.source.label, None, cause));
    }
    let baseline = Baseline::load()?;
    let mut remarks = Remarks::default();
    let document = &mut layer.document;
    number(&mut document.file_rules);
    number(&mut document.network_rules);
    number(&mut document.command_rules);

    let files_end = closing::lift(&mut document.file_rules.0, &mut remarks);
    let network_end = closing::lift(&mut document.network_rules.0, &mut remarks);
    closing::lift(&mut document.command_rules.0, &mut remarks);

    files::raise_refusals(&mut document.file_rules.0, baseline.installed_packages(), context, &mut remarks);
    commands::raise_refusals(&mut document.command_rules.0, context, &mut remarks);

    idle::in_files(&document.file_rules.0, files_end, context, &mut remarks);
    idle::in_network(&document.network_rules.0, network_end, &mut remarks);

    files::soften_deletes(&mut document.file_rules.0, context);
    commands::keep_fetch_arguments(&mut document.command_rules.0);
    network::match_addresses(&mut document.network_rules.0, &layer.source)?;

    let tools = commands::NamedPrograms::new(&document.command_rules.0, context);
    tools.check_shell(&mut remarks);
    let has_network = network::allows_any(&document.network_rules.0);
    let baseline = baseline.select(has_network, |tool| tools.allows(tool));
    guards::weave(&mut document.file_rules.0, files_end, parts, has_network, context);
    notices.extend(remarks.0.into_iter().map(|Remark { line, text, routine }| Notice {
        routine,
        ..Notice::warning(format!("{}: {text}", layer.origin(line)))
    }));
    Ok(baseline)
}

fn entries(document: &Document) -> usize {
    let files = document.file_rules.0.iter().map(|rule| 1 + rule.paths.0.len());
    let commands =
        document.command_rules.0.iter().map(|rule| 1 + rule.commands.as_ref().map_or(0, |it| it.0.len()));
    files.chain(commands).sum::<usize>() + document.network_rules.0.len()
}

/// The presets grant many paths that any one host lacks, which is nothing for their user to mend.
pub fn quieten(mut notices: Vec<Notice>) -> Vec<Notice> {
    for notice in notices.iter_mut().filter(|notice| notice.text.ends_with("does not exist on this host")) {
        notice.routine = true;
    }
    notices
}

impl Notice {
    /// It says that a rule in an SDK's policy does not do what its author meant.
    pub fn names_idle_rule(&self) -> bool {
        self.text.ends_with(idle::ADVICE)
            || self.text.contains(closing::TAKEN_LITERALLY)
            || self.text.starts_with("the SDK ")
    }
}

struct Remark {
    line: u64,
    text: String,
    routine: bool,
}

/// What the translation left as it was written, and its user should know about.
#[derive(Default)]
struct Remarks(Vec<Remark>);

impl Remarks {
    fn warn(&mut self, rule: &impl Written, text: &str) {
        self.add(rule, text, false);
    }

    fn mentions(&self, rule: &impl Written, text: &str) -> bool {
        let line = rule.header().line();
        self.0.iter().any(|remark| remark.line == line && remark.text.contains(text))
    }

    fn add(&mut self, rule: &impl Written, text: &str, routine: bool) {
        let header = rule.header();
        let name =
            header.name.map(|name| format!("rule {}: ", abridged(&name.value, 256))).unwrap_or_default();
        self.0.push(Remark { line: header.line(), text: format!("{name}{text}"), routine });
    }
}

/// Notes where each rule was written, before any moves.
fn number<W: Written>(rules: &mut List<W>) {
    for (index, rule) in rules.0.iter_mut().enumerate() {
        rule.placement_mut().index = Some(index);
    }
}

/// Whether `rule` may be an addition to a preset, whose catch-all was written at `closing` if it has one.
fn is_appended(rule: &impl Written, closing: Option<usize>) -> bool {
    rule.placement().stage == Stage::Listed && rule.placement().index > closing
}

/// A rule that is switched off decides nothing.
fn decision(rule: &impl Written) -> Option<Decision> {
    let header = rule.header();
    header.enabled.then_some(header.decision.value.0)
}

fn allows(rule: &impl Written) -> bool {
    matches!(decision(rule), Some(Decision::Allow | Decision::Audit))
}

fn denies(rule: &impl Written) -> bool {
    decision(rule) == Some(Decision::Deny)
}

fn words(texts: &[String]) -> Words<String> {
    List(texts.iter().cloned().map(Word).collect())
}
