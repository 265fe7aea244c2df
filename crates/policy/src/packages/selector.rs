//! A package rule's `match`.

use super::facts::{Ecosystem, Fact, FactKind, REASONS, Severity};
use super::{PackageRef, licences};
use crate::ValueError;
use crate::environment::NamePattern;
use crate::yaml::{Count, Restriction, Word, Words};

const RECENT_DAYS: u32 = 7;
const LOW_SCORE: f32 = 4.0;

crate::yaml::mappings! {
    #[derive(Clone, Default)]
    pub(super) struct Selector {
        packages: Restriction<Words<String>>,
        name_patterns: Restriction<Words<NamePattern>>,
        ecosystem: Option<Word<Ecosystem>>,
        finding_type: Option<Word<FactKind>>,
        severity: Words<Severity>,
        reasons: Restriction<Words<String>>,
        license_spdx: Option<Licences>,
        #[serde(default)]
        options: MatchOptions,
    }

    #[derive(Clone)]
    struct Licences {
        allow: Restriction<Words<String>>,
        deny: Words<String>,
    }

    #[derive(Clone, Default)]
    struct MatchOptions {
        /// A version is too new while it is younger than this.
        days: Option<Word<Count>>,
        /// A scorecard is low below this.
        score: Option<Word<f32>>,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fit {
    No,
    /// The rule is for a lower severity.
    Exceeds,
    Exact,
}

impl Licences {
    fn accept(&self, expression: &str) -> bool {
        licences::can_be_met(expression, &|identifier| {
            let lists = |list: &Words<String>| list.values().any(|entry| licences::covers(entry, identifier));
            !lists(&self.deny) && self.allow.as_ref().is_none_or(lists)
        })
    }
}

impl Selector {
    pub fn of(kind: FactKind, severity: Option<Severity>) -> Self {
        let mut selector = Self { finding_type: Some(Word(kind)), ..Self::default() };
        selector.severity.0.extend(severity.map(Word));
        selector
    }

    /// Why each of its reasons that nothing reports is wrong. One with a dash is an advisory's id.
    pub fn unknown_reasons(&self) -> impl Iterator<Item = String> {
        let reasons = self.reasons.iter().flat_map(Words::values);
        let odd = reasons.filter(|reason| !reason.contains('-') && !REASONS.contains(&reason.as_str()));
        odd.map(|reason| ValueError::unknown("reason", reason, &REASONS).to_string())
    }

    pub fn fit(&self, subject: PackageRef<'_>, fact: &Fact, allows: bool) -> Fit {
        if !self.covers_fact(fact, allows) || !self.covers_package(subject) {
            return Fit::No;
        }
        match &self.severity.0[..] {
            [] => Fit::Exact,
            listed if listed.iter().any(|it| it.0 == fact.severity()) => Fit::Exact,
            [least] if least.0 < fact.severity() && !allows => Fit::Exceeds,
            [most] if most.0 > fact.severity() && allows => Fit::Exact,
            _ => Fit::No,
        }
    }

    fn names_packages(&self) -> bool {
        self.packages.is_some() || self.name_patterns.is_some() || self.ecosystem.is_some()
    }

    fn covers_package(&self, PackageRef { ecosystem, name, version }: PackageRef<'_>) -> bool {
        let is_entry = |entry: &String| {
            let (listed, wanted) = match entry.rsplit_once('@') {
                Some((listed, wanted)) if !listed.is_empty() => (listed, Some(wanted)),
                _ => (entry.as_str(), None),
            };
            ecosystem.normalize(listed) == ecosystem.normalize(name)
                && wanted.is_none_or(|it| Some(it) == version)
        };
        let is_matched = |pattern: &NamePattern| {
            pattern.matches(name.as_bytes()) || pattern.matches(ecosystem.normalize(name).as_bytes())
        };
        self.ecosystem.is_none_or(|it| it.0 == ecosystem)
            && self.packages.as_ref().is_none_or(|list| list.values().any(is_entry))
            && self.name_patterns.as_ref().is_none_or(|list| list.values().any(is_matched))
    }

    pub fn may_object_to(&self, fact: &Fact) -> bool {
        self.covers_fact(fact, false) || (self.license_spdx.is_some() && matches!(fact, Fact::Licence(_)))
    }

    /// Whatever the package and the severity.
    fn covers_fact(&self, fact: &Fact, allows: bool) -> bool {
        let kind = self.finding_type.map(|it| it.0);
        let is_kind = |kind: FactKind| {
            Some(kind) == fact.kind()
                || (kind == FactKind::Typosquat && matches!(fact, Fact::Typosquat { .. }))
        };
        let is_reason = |reason: &String| {
            reason == fact.reason() || matches!(fact, Fact::Advisory(it) if it.aliases.contains(reason))
        };
        if !kind.is_none_or(is_kind) || !self.reasons.as_ref().is_none_or(|list| list.values().any(is_reason))
        {
            return false;
        }
        if let Some(licences) = &self.license_spdx {
            return matches!(fact, Fact::Licence(expression) if licences.accept(expression) == allows);
        }
        // What is true of most packages counts only for a rule that asks for it, or that allows.
        let by_name_alone = kind.is_none() && self.severity.0.is_empty() && self.names_packages();
        match fact {
            Fact::Wanted => by_name_alone,
            Fact::Advisory(_) | Fact::Typosquat { .. } => true,
            _ if allows && self.options.days.is_none() && self.options.score.is_none() => true,
            Fact::New => self.reasons.is_some(),
            Fact::NoProvenance => self.reasons.is_some() || kind.is_some(),
            _ if by_name_alone && self.reasons.is_none() => false,
            Fact::Licence(expression) => !licences::is_known(expression),
            Fact::Age { days } => *days < self.options.days.map_or(RECENT_DAYS, |it| it.0.0),
            Fact::Scorecard(score) => *score < self.options.score.map_or(LOW_SCORE, |it| it.0),
        }
    }
}
