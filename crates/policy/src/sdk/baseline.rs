//! `policy/baseline.yml`, cut down to the rules that one policy calls for.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;

use super::number;
use crate::LoadError;
use crate::document::{Stage, Written};
use crate::load::{BASELINE, Layer, Source};
use crate::yaml::{self, List};

const TEXT: &[u8] = include_bytes!("../../../../policy/baseline.yml");

#[derive(Deserialize)]
struct BaselineHead {
    metadata: Conditions,
}

/// When and where each rule applies, by its name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Conditions {
    ahead: Vec<String>,
    with_guards: Vec<String>,
    with_network: Vec<String>,
    helpers_of: BTreeMap<String, Vec<String>>,
    installed_packages: Vec<String>,
}

impl Conditions {
    fn apply<W: Written>(&self, rules: &mut List<W>, has_network: bool, allows: &impl Fn(&str) -> bool) {
        number(rules);
        rules.0.retain_mut(|rule| {
            let name = rule.header().name.map(|name| name.value.clone()).unwrap_or_default();
            if self.ahead.contains(&name) {
                rule.placement_mut().stage = Stage::Ahead;
            } else if self.with_guards.contains(&name) {
                rule.placement_mut().stage = Stage::Guard;
            }
            (has_network || !self.with_network.contains(&name))
                && self.helpers_of.get(&name).is_none_or(|tools| tools.iter().any(|tool| allows(tool)))
        });
    }
}

pub struct Baseline {
    layer: Layer,
    conditions: Conditions,
}

impl Baseline {
    pub fn load() -> Result<Self, LoadError> {
        let source = Source { label: BASELINE.to_owned(), text: Cow::Borrowed(TEXT), built_in: true };
        Ok(Self {
            layer: Layer { source, document: yaml::parse(BASELINE, TEXT)?, system: false },
            conditions: yaml::parse::<BaselineHead>(BASELINE, TEXT)?.metadata,
        })
    }

    pub fn installed_packages(&self) -> &[String] {
        &self.conditions.installed_packages
    }

    /// `allows` says whether the policy lets a tool run.
    pub fn select(mut self, has_network: bool, allows: impl Fn(&str) -> bool) -> Layer {
        self.conditions.apply(&mut self.layer.document.file_rules, has_network, &allows);
        self.conditions.apply(&mut self.layer.document.command_rules, has_network, &allows);
        self.layer
    }
}
