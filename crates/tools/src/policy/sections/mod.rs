//! What the analyses need to know about each kind of rule.
//!
//! An operation is a subject (a path, a command line, a host) and a manner (reading, a depth, a port).
//! Both are only candidates: the compiled policy says which rules match, and which of them wins.

mod commands;
mod files;
mod git;
mod network;
mod redirects;
mod signals;

use std::cell::Cell;

use agentsh_policy::{Decision, Policy, Rule};

pub use self::commands::CommandSection;
pub use self::files::{FileSection, SampleOp, Sockets};
pub use self::network::{NetSection, SampleHost, SampleTraffic};
pub use self::signals::Signals;
use crate::policy::Opened;
use crate::policy::outline::{Outline, YamlNode};

/// Some seconds' worth, which only a policy of thousands of rules uses up.
const EFFORT: usize = 5_000_000;

pub trait Section {
    /// One pattern of a rule.
    type Shape;
    type Subject;
    type Manner: PartialEq;

    fn title(&self) -> &'static str;

    fn rules<'n>(&self, root: &'n YamlNode) -> &'n [YamlNode] {
        root.items(self.title())
    }

    /// Each entry of the rule's main list, or the rule itself if it has none, with its patterns.
    fn entries<'n>(&self, rule: &'n YamlNode) -> Vec<(&'n YamlNode, Vec<Self::Shape>)>;

    /// What the rule passes over.
    fn holes(&self, _rule: &YamlNode) -> Vec<Self::Shape> {
        Vec::new()
    }

    fn manners(&self, rule: &YamlNode) -> Vec<Self::Manner>;
    fn instances(&self, shape: &Self::Shape) -> Vec<Self::Subject>;
    fn shared(&self, one: &Self::Shape, other: &Self::Shape) -> Vec<Self::Subject>;
    fn matching<'p>(
        &self,
        policy: &'p Policy,
        subject: &Self::Subject,
        manner: &Self::Manner,
    ) -> Vec<&'p Rule>;

    /// `None` if that is not settled by this section alone.
    fn decide<'p>(
        &self,
        policy: &'p Policy,
        subject: &Self::Subject,
        manner: &Self::Manner,
    ) -> Option<&'p Rule> {
        self.matching(policy, subject, manner).first().copied()
    }

    /// The operation, as `policy explain` and a test take it where they can.
    fn show(&self, subject: &Self::Subject, manner: &Self::Manner) -> String;
}

/// One rule as it is written.
pub struct RuleText<'a, S: Section> {
    pub file: &'a Outline,
    pub node: &'a YamlNode,
    /// As a verdict would name it.
    pub name: String,
    pub decision: Option<Decision>,
    pub entries: Vec<(&'a YamlNode, Vec<S::Shape>)>,
    pub holes: Vec<S::Shape>,
}

impl<'a, S: Section> RuleText<'a, S> {
    /// Those of all the policy's files, in the order they are written.
    pub fn all(section: &S, opened: &'a Opened<'_>) -> Vec<Self> {
        let of_file = |file: &'a Outline| {
            section.rules(&file.root).iter().enumerate().map(move |(index, node)| Self {
                file,
                node,
                name: node
                    .word("name")
                    .map_or_else(|| format!("{}[{index}]", section.title()), str::to_owned),
                decision: node.word("decision").and_then(|word| word.parse().ok()),
                entries: section.entries(node),
                holes: section.holes(node),
            })
        };
        opened.files.iter().flat_map(of_file).collect()
    }

    /// Whether `rule` was compiled from this one.
    pub fn became(&self, rule: &Rule) -> bool {
        let is_unnamed =
            || self.name.rsplit_once('[').is_some_and(|(_, index)| rule.name.ends_with(&format!("[{index}")));
        self.node.pairs().iter().any(|(_, value)| Some(value.line) == rule.origin.line)
            && rule.origin.file == self.file.label
            && (rule.name == self.name || self.node.get("name").is_none() && is_unnamed())
    }

    pub fn shapes(&self) -> impl Iterator<Item = &S::Shape> {
        self.entries.iter().flat_map(|(_, shapes)| shapes)
    }
}

/// How many more steps an analysis may take.
pub struct Effort(Cell<usize>);

impl Effort {
    pub fn new() -> Self {
        Self(Cell::new(EFFORT))
    }

    pub fn spend(&self) -> bool {
        self.0.set(self.0.get().saturating_sub(1));
        !self.is_spent()
    }

    pub fn is_spent(&self) -> bool {
        self.0.get() == 0
    }
}

pub trait Analysis {
    fn run<S: Section>(&mut self, section: &S);
}

/// Runs `analysis` on each section, with examples that suit all of these policies.
pub fn each(policies: &[&Opened<'_>], analysis: &mut impl Analysis) {
    let Some(context) = policies.first().map(|opened| opened.context) else { return };
    let roots = || policies.iter().flat_map(|opened| &opened.files).map(|file| &file.root);
    let all = |title| roots().flat_map(|root| root.items(title)).collect::<Vec<_>>();
    analysis.run(&FileSection::new(context, policies));
    analysis.run(&CommandSection::new(context, &all("command_rules")));
    analysis.run(&NetSection::new(&all("network_rules")));
    analysis.run(&git::Pushes::new(&all("git_rules")));
    analysis.run(&Sockets(context));
    analysis.run(&Signals::new(&all("signal_rules")));
    analysis.run(&CommandSection::of_environments(context));
    analysis.run(&redirects::Redirects::Dns);
    analysis.run(&redirects::Redirects::Connect);
    let mut seen = Vec::new();
    for service in policies.iter().flat_map(|opened| opened.policy.network.services()) {
        if !seen.contains(&&service.name) {
            analysis.run(&redirects::Routes::new(service, &all("http_services")));
            seen.push(&service.name);
        }
    }
}

/// Each entry under the rule's `key` with its shapes, or else the rule itself with those of `any`.
fn entries_or<'n, S>(
    rule: &'n YamlNode,
    (key, any): (&str, &str),
    shapes: impl Fn(&str) -> S,
) -> Vec<(&'n YamlNode, S)> {
    let listed: Vec<_> = rule.words(key).map(|(node, text)| (node, shapes(text))).collect();
    if listed.is_empty() { vec![(rule, shapes(any))] } else { listed }
}

/// Without repeats, in the order of their first appearance.
pub fn distinct<T: PartialEq>(all: impl IntoIterator<Item = T>) -> Vec<T> {
    /// The search is linear, and no policy needs more.
    const MOST: usize = 2048;
    let mut kept = Vec::new();
    for item in all {
        if kept.len() < MOST && !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
