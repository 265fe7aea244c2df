//! From policy text to a [`Policy`]: follows `extends`, orders the layers and compiles each section.

use std::borrow::Cow;

use crate::commands::CommandRules;
use crate::document::{Defaults, Document, Stage, Written};
use crate::environment::EnvPolicy;
use crate::explain::{Explanation, explain};
use crate::files::FileRules;
use crate::network::NetworkRules;
use crate::rule::{Decision, Notice, Origin, Rule};
use crate::signals::SignalRules;
use crate::sockets::SocketRules;
use crate::yaml::{self, List, Word, Words};
use crate::{LoadError, Policy, ValueError, allowance, message, sdk};

const MAX_EXTENDS_DEPTH: usize = 16;
/// How many names one `extends` may list, and how many files one policy may extend in all.
const MAX_EXTENDED: usize = 64;

/// The label of the rules that are added to an SDK's policy.
pub(crate) const BASELINE: &str = "built-in:baseline";

/// How to take a policy that one of the published SDKs wrote.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SdkReading {
    /// As the SDK's documentation describes it.
    Translated,
    Literal,
}

/// The text of one policy.
#[derive(Debug, Clone)]
pub struct Source {
    /// The file's absolute path, or `preset:NAME`.
    pub label: String,
    pub text: Cow<'static, [u8]>,
    pub built_in: bool,
}

/// What compiling needs to know about the machine.
pub trait Platform {
    /// The policy that `from` means by `extends: name`.
    fn find(&self, name: &str, from: &Source) -> Result<Source, ValueError>;
    /// `path` with its symlinks followed as far as it exists, and never into `/proc`.
    fn resolve(&self, path: &[u8]) -> Vec<u8>;
    fn exists(&self, path: &[u8]) -> bool;
    fn variable(&self, name: &str) -> Option<Vec<u8>>;
    /// The paths that one of [`LISTS`](crate::paths::LISTS) stands for.
    fn list(&self, _name: &str) -> Vec<Vec<u8>> {
        Vec::new()
    }
    /// The MCP rules that stand in config files, each with its file.
    fn mcp_sections(&self) -> Vec<(&str, &crate::mcp::McpSection)> {
        Vec::new()
    }
    /// The grant of the process whose connections the policy is to decide.
    fn grant(&self) -> Option<&'static str> {
        None
    }
}

/// The engine's own files, which no policy can open up. Each path covers what lies beneath it.
#[derive(Debug, Clone, Default)]
pub struct Protected {
    pub read_only: Vec<Vec<u8>>,
    pub hidden: Vec<Vec<u8>>,
}

/// The session that a policy is compiled for.
pub struct Context<'a> {
    pub workspace: Vec<u8>,
    /// The session's `HOME` first, then the account's home if that differs. Never empty.
    pub homes: Vec<Vec<u8>>,
    pub protected: Protected,
    /// The operator's policies, whose rules come before the session's.
    pub system: Vec<Source>,
    pub host: &'a dyn Platform,
}

pub(crate) struct Layer {
    pub source: Source,
    pub document: Document,
    pub system: bool,
}

impl Layer {
    pub fn origin(&self, line: u64) -> Origin {
        Origin { file: self.source.label.clone(), line: Some(line), built_in: self.source.built_in }
    }

    pub fn error(&self, line: u64, cause: impl std::fmt::Display) -> LoadError {
        LoadError::new(&self.source.label, Some(line), cause)
    }
}

/// The state that the sections share while they compile.
pub(crate) struct Compiler<'a> {
    pub context: &'a Context<'a>,
    pub layers: &'a [Layer],
    /// The label of the session's own policy.
    pub file: &'a str,
    pub notices: Vec<Notice>,
}

/// The files of one policy, parsed and in order.
struct Stack {
    layers: Vec<Layer>,
    /// The index of the session's own.
    own: usize,
    translated: bool,
    preset_registries: Vec<String>,
    notices: Vec<Notice>,
}

impl Stack {
    fn load(source: Source, context: &Context<'_>, reading: SdkReading) -> Result<Self, LoadError> {
        let mut layers = Vec::new();
        for system in &context.system {
            gather(system.clone(), (true, false), context, &mut Vec::new(), &mut layers)?;
        }
        let own = layers.len();
        gather(source, (false, false), context, &mut Vec::new(), &mut layers)?;

        let (mut notices, mut preset_registries) = (Vec::new(), Vec::new());
        let from_sdk = (own..layers.len()).find(|&at| layers[at].document.name == sdk::NAME);
        let from_sdk = from_sdk.filter(|_| reading == SdkReading::Translated);
        if let Some(at) = from_sdk {
            let mut parts = Vec::new();
            for part in sdk::PARTS.into_iter().filter_map(crate::presets::find) {
                gather(part, (false, false), context, &mut Vec::new(), &mut parts)?;
            }
            let baseline = sdk::translate(&mut layers[at], &mut parts, context, &mut notices)?;
            preset_registries = sdk::registries(&layers[at].document.network_rules.0);
            layers.extend(parts.into_iter().chain([baseline]));
        }
        Ok(Self { layers, own, translated: from_sdk.is_some(), preset_registries, notices })
    }
}

/// The rules of one section in the order they apply, each with its index in its own file.
pub(crate) fn in_order<W: Written>(
    layers: &[Layer],
    select: fn(&Document) -> &List<W>,
) -> Vec<(&Layer, usize, &W)> {
    let mut rules = Vec::new();
    for layer in layers {
        let own = select(&layer.document).0.iter().enumerate();
        rules.extend(own.map(|(index, rule)| (layer, rule.placement().index.unwrap_or(index), rule)));
    }
    rules.sort_by_key(|(layer, _, rule)| (!layer.system, rule.placement().stage));
    rules
}

impl Policy {
    pub fn compile(source: Source, context: &Context<'_>) -> Result<Self, LoadError> {
        Self::compile_as(source, context, SdkReading::Translated)
    }

    pub fn compile_as(source: Source, context: &Context<'_>, reading: SdkReading) -> Result<Self, LoadError> {
        allowance::within(&source.label.clone(), || {
            Self::from_stack(&Stack::load(source, context, reading)?, context)
        })
    }

    /// Compiles a policy, and returns its rules as they would apply.
    pub fn explain(
        source: Source,
        context: &Context<'_>,
        reading: SdkReading,
    ) -> Result<Explanation, LoadError> {
        let (policy, stack) = allowance::within(&source.label.clone(), || {
            let stack = Stack::load(source, context, reading)?;
            Ok((Self::from_stack(&stack, context)?, stack))
        })?;
        explain(&policy, &stack.layers, stack.translated)
    }

    fn from_stack(stack: &Stack, context: &Context<'_>) -> Result<Self, LoadError> {
        let (layers, own) = (&stack.layers, stack.own);
        let mut compiler =
            Compiler { context, layers, file: &layers[own].source.label, notices: stack.notices.clone() };
        compiler.note_unapplied();
        let timeouts =
            layers.iter().filter_map(|layer| layer.document.resource_limits.as_ref()?.value.command_timeout);
        Ok(Self {
            name: layers[own].document.name.clone(),
            grant: context.host.grant(),
            files: FileRules::compile(&mut compiler)?,
            commands: CommandRules::compile(&mut compiler)?,
            network: NetworkRules::compile(&mut compiler)?,
            git: crate::git::GitRules::compile(&mut compiler)?,
            mcp: crate::mcp::McpRules::compile(&mut compiler)?,
            own_listeners: stack
                .translated
                .then(|| Rule::built_in("baseline-own-listeners", Decision::Allow, "")),
            preset_registries: stack.preset_registries.clone(),
            sockets: SocketRules::compile(&mut compiler)?,
            signals: SignalRules::compile(&mut compiler)?,
            environment: EnvPolicy::compile(&mut compiler)?,
            packages: crate::packages::PackageRules::compile(&mut compiler),
            command_timeout: timeouts.map(|span| span.0.0).find(|limit| !limit.is_zero()),
            limits: crate::Limits::of(layers),
            sudo: layers.iter().find_map(|layer| layer.document.sudo).is_some_and(|flag| flag.0.0),
            notices: if stack.translated { sdk::quieten(compiler.notices) } else { compiler.notices },
            sources: layers.iter().map(|layer| layer.source.clone()).collect(),
            own,
        })
    }

    /// The operator's policies, the session's own, then what that extends.
    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// Whether the session's clients have to trust a certificate authority of ours.
    pub fn opens_tls(&self) -> bool {
        self.network.opens_tls() || !self.git.is_empty()
    }

    /// The session's own policy.
    pub fn source(&self) -> &Source {
        &self.sources[self.own]
    }

    pub fn files_used(&self) -> impl Iterator<Item = &str> {
        self.sources.iter().filter(|source| !source.built_in).map(|source| source.label.as_str())
    }

    /// Which of these top-level keys say something else in `other`, layout and comments aside.
    pub fn differences<'k>(&self, other: &Self, keys: &[&'k str]) -> Vec<&'k str> {
        let documents = |policy: &Self| -> Vec<serde_json::Value> {
            policy.sources.iter().filter_map(|source| yaml::parse(&source.label, &source.text).ok()).collect()
        };
        let (ours, theirs) = (documents(self), documents(other));
        let values = |documents: &[serde_json::Value], pointer: &str| -> Vec<serde_json::Value> {
            documents.iter().filter_map(|document| document.pointer(pointer).cloned()).collect()
        };
        let differs = |key: &&str| {
            let pointer = format!("/{}", key.replace('.', "/"));
            values(&ours, &pointer) != values(&theirs, &pointer)
        };
        keys.iter().copied().filter(differs).collect()
    }
}

/// Appends `source`, then whatever it extends. `trail` holds the policies that led here. The file rules of
/// a guard, which a `guarded_by` has led to, come ahead of the others.
fn gather(
    source: Source,
    (system, is_guard): (bool, bool),
    context: &Context<'_>,
    trail: &mut Vec<String>,
    layers: &mut Vec<Layer>,
) -> Result<(), LoadError> {
    let mut document: Document = yaml::parse(&source.label, &source.text)?;
    let parents =
        [("guarded_by", document.guarded_by.take(), true), ("extends", document.extends.take(), is_guard)];
    if is_guard {
        document.file_rules.0.iter_mut().for_each(|rule| rule.placement_mut().stage = Stage::Ahead);
    }
    let layer = Layer { source: source.clone(), document, system };
    check(&layer)?;
    layers.push(layer);

    trail.push(source.label.clone());
    for (key, names, is_guard) in parents {
        let Some(names) = names else { continue };
        let error = |cause| LoadError::new(&source.label, Some(names.line), cause);
        if names.value.0.len() > MAX_EXTENDED {
            return Err(error(format!("`{key}` lists more than {MAX_EXTENDED} policies")));
        }
        for name in names.value.values() {
            let parent = context.host.find(name, &source).map_err(|cause| error(cause.to_string()))?;
            if trail.contains(&parent.label) {
                return Err(error(format!(
                    "`{key}` goes in a circle: {} -> {}",
                    trail.join(" -> "),
                    parent.label
                )));
            }
            if trail.len() > MAX_EXTENDS_DEPTH {
                return Err(error(format!("`{key}` goes more than {MAX_EXTENDS_DEPTH} deep")));
            }
            if is_guard
                || !layers.iter().any(|layer| layer.system == system && layer.source.label == parent.label)
            {
                let first =
                    layers.iter().rposition(|layer| layer.source.label == trail[0]).unwrap_or_default();
                if layers.len() - first > MAX_EXTENDED {
                    return Err(error(format!("`{key}` leads to more than {MAX_EXTENDED} files in all")));
                }
                gather(parent, (system, is_guard), context, trail, layers)?;
            }
        }
    }
    trail.pop();
    Ok(())
}

/// Whether `text` is a policy, as far as that shows without a host or the files that it extends.
pub fn check_syntax(label: &str, text: &[u8]) -> Result<(), LoadError> {
    let source = Source { label: label.to_owned(), text: Cow::Borrowed(&[]), built_in: false };
    check(&Layer { source, document: allowance::within(label, || yaml::parse(label, text))?, system: false })
}

fn check(layer: &Layer) -> Result<(), LoadError> {
    let document = &layer.document;
    if document.version.value.0.0 == 0 {
        return Err(layer.error(document.version.line, "`version` must be 1 or more"));
    }
    if let Some((section, line)) = document.unenforced() {
        return Err(layer.error(line, format!("this build cannot enforce `{section}`; remove the section")));
    }
    if let Some(idle) = document.tests.0.iter().find(|test| test.operations().next().is_none()) {
        return Err(layer.error(idle.line(), "this test names no operation, such as `read` or `exec`"));
    }
    let Some(defaults) = &document.defaults else { return Ok(()) };
    let line = defaults.line;
    if layer.system {
        return Err(layer.error(line, "a system policy cannot set `defaults`; write a rule instead"));
    }
    let Defaults { file, network, command } = defaults.value;
    let odd = [file, network, command].into_iter().flatten().find(|default| !PLAIN.contains(&default.0));
    odd.map_or(Ok(()), |odd| Err(layer.error(line, format!("`{}` cannot be a default", odd.0.as_str()))))
}

/// The decisions that every section takes.
const PLAIN: [Decision; 4] = [Decision::Allow, Decision::Deny, Decision::Audit, Decision::Approve];

impl<'a> Compiler<'a> {
    /// Compiles the enabled rules of one section, across all layers, in the order they apply.
    pub fn section<W: Written + 'a, T>(
        &mut self,
        (title, extra_decisions): (&str, &[Decision]),
        select: fn(&Document) -> &List<W>,
        mut compile: impl FnMut(&mut Self, &W, Rule) -> Result<T, ValueError>,
    ) -> Result<Vec<T>, LoadError> {
        let mut compiled = Vec::new();
        for (layer, index, written) in in_order(self.layers, select) {
            let header = written.header();
            let (line, name) = (header.line(), header.name_in(title, index));
            let decision = header.decision.value.0;
            if !PLAIN.contains(&decision) && !extra_decisions.contains(&decision) {
                let cause = format!("rule {name}: this build has no `{}` for {title}", decision.as_str());
                return Err(layer.error(header.decision.line, cause));
            }
            if !header.enabled {
                continue;
            }
            let message = message::plain(header.message.unwrap_or_default());
            let rank =
                if written.placement().stage == Stage::Default { usize::MAX } else { compiled.len() + 1 };
            let approval = crate::Approval { timeout: header.timeout, answer: None };
            let rule = Rule {
                origin: layer.origin(line),
                approval,
                rank,
                ..Rule::built_in(&name, decision, &message)
            };
            if decision == Decision::Approve {
                self.notices.push(Notice::no_approver(&rule));
            }
            let outcome = compile(self, written, rule);
            compiled.push(outcome.map_err(|cause| layer.error(line, format!("rule {name}: {cause}")))?);
        }
        Ok(compiled)
    }

    /// What a selector selects: `None` is everything. An empty list grants nothing, and in a rule
    /// that refuses it refuses everything, so that neither reading opens a hole.
    pub fn selector<T: Clone>(&mut self, rule: &Rule, key: &str, list: &Option<Words<T>>) -> Option<Vec<T>> {
        let values: Vec<T> = list.as_ref()?.values().cloned().collect();
        if values.is_empty() && rule.refuses() {
            return None;
        }
        if values.is_empty() {
            self.notices.push(Notice::about(rule, format!("`{key}` is empty, so it allows nothing")));
        }
        Some(values)
    }

    /// The nearest layer's choice of a default.
    pub fn default(&self, select: fn(&Defaults) -> Option<Word<Decision>>) -> Option<Decision> {
        self.layers
            .iter()
            .find_map(|layer| select(&layer.document.defaults.as_ref()?.value))
            .map(|word| word.0)
    }

    fn note_unapplied(&mut self) {
        for layer in self.layers {
            if let Some(limits) = &layer.document.resource_limits
                && let names @ [_, ..] = limits.value.unapplied().as_slice()
            {
                let origin = layer.origin(limits.line);
                self.notices
                    .push(Notice::gap(format!("{origin}: this build does not apply {}", names.join(", "))));
            }
            if let Some(audit) = &layer.document.audit {
                self.notices.push(Notice::warning(format!(
                    "{}: `audit` has no effect: commands and all decisions but a plain allow are always logged",
                    layer.origin(audit.line)
                )));
            }
        }
    }
}
