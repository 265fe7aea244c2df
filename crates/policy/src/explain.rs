//! The effective policy, for people: each rule as it applies, in order, with where it came from.

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::document::{Document, Stage, Written};
use crate::files::Ops;
use crate::load::{Layer, in_order};
use crate::rule::Rule;
use crate::yaml::{self, List};
use crate::{LoadError, Policy};

/// The keys that [`Explanation`] has fields for, or that decide nothing.
const COVERED: [&str; 14] = [
    "version",
    "name",
    "description",
    "metadata",
    "extends",
    "guarded_by",
    "defaults",
    "file_rules",
    "network_rules",
    "git_rules",
    "command_rules",
    "unix_socket_rules",
    "signal_rules",
    "tests",
];

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub name: String,
    pub sources: Vec<String>,
    /// An SDK wrote it, and it was not taken literally.
    pub translated: bool,
    pub file_rules: Vec<ShownRule>,
    pub network_rules: Vec<ShownRule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub git_rules: Vec<ShownRule>,
    pub command_rules: Vec<ShownRule>,
    pub unix_socket_rules: Vec<ShownRule>,
    pub signal_rules: Vec<ShownRule>,
    pub defaults: Value,
    /// For each other top-level key, what each file that has it says.
    #[serde(flatten)]
    pub settings: Map<String, Value>,
    pub notices: Vec<ShownNotice>,
}

#[derive(Debug, Serialize)]
pub struct ShownRule {
    pub name: String,
    pub origin: String,
    /// What the translation did to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub translation: Option<&'static str>,
    pub decision: &'static str,
    #[serde(flatten)]
    pub keys: Map<String, Value>,
    #[serde(skip)]
    is_default: bool,
}

#[derive(Debug, Serialize)]
pub struct ShownNotice {
    pub text: String,
    pub degrades: bool,
    pub routine: bool,
}

/// The layers, each beside its file as plain data.
struct Texts<'a> {
    layers: &'a [Layer],
    plain: Vec<Value>,
}

impl Texts<'_> {
    fn section<W: Written>(&self, title: &str, select: fn(&Document) -> &List<W>) -> Vec<ShownRule> {
        let show = |(layer, index, written): (&Layer, usize, &W)| {
            let (header, placement) = (written.header(), written.placement());
            let at = self.layers.iter().position(|known| std::ptr::eq(known, layer))?;
            let rules = self.plain[at].get(title)?;
            // A lone rule may stand for a list of one.
            let mut keys = rules.get(index).unwrap_or(rules).as_object()?.clone();
            keys.extend(placement.changed.clone());
            keys.retain(|key, value| !value.is_null() && !matches!(key.as_str(), "name" | "decision"));
            header.enabled.then(|| ShownRule {
                name: header.name_in(title, index),
                origin: layer.origin(header.line()).to_string(),
                translation: placement.reason,
                decision: header.decision.value.0.as_str(),
                keys,
                is_default: placement.stage == Stage::Default,
            })
        };
        in_order(self.layers, select).into_iter().filter_map(show).collect()
    }

    fn settings(&self) -> Map<String, Value> {
        let mut settings = Map::new();
        for (layer, plain) in self.layers.iter().zip(&self.plain) {
            let keys = plain.as_object().into_iter().flatten();
            for (key, value) in keys.filter(|(key, _)| !COVERED.contains(&key.as_str())) {
                if let Value::Array(list) = settings.entry(key).or_insert_with(|| json!([])) {
                    list.push(json!({ "origin": layer.source.label, "value": value }));
                }
            }
        }
        settings
    }
}

pub(crate) fn explain(policy: &Policy, layers: &[Layer], translated: bool) -> Result<Explanation, LoadError> {
    let plain = layers.iter().map(|layer| yaml::parse(&layer.source.label, &layer.source.text));
    let texts = Texts { layers, plain: plain.collect::<Result<_, _>>()? };
    let file_rules = texts.section("file_rules", |document| &document.file_rules);
    let network_rules = texts.section("network_rules", |document| &document.network_rules);
    let command_rules = texts.section("command_rules", |document| &document.command_rules);
    let default = |rules: &[ShownRule], implied: &Rule| {
        rules.iter().find(|rule| rule.is_default).map_or(implied.decision.as_str(), |rule| rule.decision)
    };
    let notices = policy.notices.iter().cloned();
    Ok(Explanation {
        name: policy.name.clone(),
        sources: layers.iter().map(|layer| layer.source.label.clone()).collect(),
        translated,
        defaults: json!({
            "file_read": default(&file_rules, policy.files.default_for(Ops::OPEN)),
            "file_change": default(&file_rules, policy.files.default_for(Ops::MODIFY)),
            "network": default(&network_rules, &policy.network.default),
            "command": default(&command_rules, policy.commands.default()),
        }),
        file_rules,
        network_rules,
        git_rules: texts.section("git_rules", |document| &document.git_rules),
        command_rules,
        unix_socket_rules: texts.section("unix_socket_rules", |document| &document.unix_socket_rules),
        signal_rules: texts.section("signal_rules", |document| &document.signal_rules),
        settings: texts.settings(),
        notices: notices
            .map(|it| ShownNotice { text: it.text, degrades: it.degrades, routine: it.routine })
            .collect(),
    })
}
