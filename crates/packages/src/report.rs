//! What a check found, and how that is put to the agent.

use agentsh_policy::packages::{Action, Fact};
use agentsh_policy::{Decision, Rule};
use serde_json::{Value, json};

use crate::package::{Package, tidy};

/// The rule behind `on_failure`.
const UNCHECKED_RULE: &str = "packages-unchecked";
const FINDINGS_IN_A_REFUSAL: usize = 5;
const FINDINGS_IN_A_WARNING: usize = 2;

#[derive(Debug, Clone)]
pub struct Finding {
    pub package: Package,
    pub fact: Fact,
    pub action: Action,
    pub rule: Rule,
}

#[derive(Debug, Clone)]
pub struct Unchecked {
    /// How many packages, if that is known.
    pub count: Option<usize>,
    /// The provider, or `resolver` if what would be installed is not known.
    pub by: &'static str,
    pub cause: String,
    pub action: Action,
}

#[derive(Debug, Clone, Default)]
pub struct CheckReport {
    pub packages: usize,
    pub findings: Vec<Finding>,
    pub unchecked: Vec<Unchecked>,
}

/// All that one rule has against an install.
#[derive(Debug, Clone)]
pub struct Objection {
    pub action: Action,
    /// Its message has the findings, and then the rule's own reason.
    pub rule: Rule,
    /// It is about what could not be checked.
    pub is_failure: bool,
    /// The findings alone, in one line.
    pub summary: String,
    /// Each package that it is about, in full.
    pub packages: Vec<String>,
    pub details: Vec<Value>,
}

impl Finding {
    pub fn describe(&self) -> String {
        format!("{} {}", self.package, tidy(&self.fact.to_string(), 200))
    }

    pub fn to_json(&self) -> Value {
        json!({
            "ecosystem": self.package.ecosystem,
            "name": self.package.name,
            "version": self.package.version,
            "finding_type": self.fact.finding_type(),
            "reason": self.fact.reason(),
            "severity": self.fact.severity(),
            "text": self.describe(),
            "action": self.action,
            "rule": self.rule.name,
        })
    }
}

impl Unchecked {
    pub fn lacks_versions(&self) -> bool {
        self.cause == crate::ProviderError::NoVersion.to_string()
    }

    pub fn describe(&self) -> String {
        let what = match self.count {
            None => return format!("the install is not fully checked: {}", tidy(&self.cause, 200)),
            Some(1) => "1 package".to_owned(),
            Some(count) => format!("{count} packages"),
        };
        format!("{what} not checked by {}: {}", self.by, tidy(&self.cause, 200))
    }

    pub fn to_json(&self) -> Value {
        json!({ "by": self.by, "count": self.count, "cause": tidy(&self.cause, 200), "action": self.action })
    }
}

impl CheckReport {
    pub fn action(&self) -> Action {
        let actions =
            self.findings.iter().map(|it| it.action).chain(self.unchecked.iter().map(|it| it.action));
        actions.max().unwrap_or(Action::Allow)
    }

    /// Strictest first.
    pub fn objections(&self) -> Vec<Objection> {
        let mut findings: Vec<&Finding> =
            self.findings.iter().filter(|it| it.action != Action::Allow).collect();
        findings.sort_by_key(|it| std::cmp::Reverse((it.fact.severity(), it.package.is_new)));
        let mut objections = Vec::new();
        while let Some(first) = findings.first().copied() {
            let is_same =
                |it: &mut &Finding| it.rule.name == first.rule.name && it.rule.origin == first.rule.origin;
            objections.push(by_rule(&findings.extract_if(.., is_same).collect::<Vec<_>>()));
        }
        objections.extend(
            [Action::Block, Action::Approve, Action::Warn]
                .map(|it| self.for_failures(it))
                .into_iter()
                .flatten(),
        );
        objections.sort_by_key(|objection| std::cmp::Reverse(objection.action));
        objections
    }

    fn for_failures(&self, action: Action) -> Option<Objection> {
        let failures: Vec<_> = self.unchecked.iter().filter(|it| it.action == action).collect();
        let mut parts: Vec<String> = Vec::new();
        for alike in failures.chunk_by(|one, other| (one.count, &one.cause) == (other.count, &other.cause)) {
            let by = alike.iter().map(|it| it.by).collect::<Vec<_>>().join(" or ");
            parts.push(alike[0].describe().replacen(&format!("by {}", alike[0].by), &format!("by {by}"), 1));
        }
        let summary = Some(parts.join("; ")).filter(|it| !it.is_empty())?;
        let why = if action.decision() == Decision::Audit || crate::error::is_excess(&summary) {
            ""
        } else if failures.iter().any(|it| it.count.is_none()) {
            ". Mend that and try again, or the user can set package_checks.on_unresolved to warn."
        } else {
            ". That is what package_checks.on_failure asks."
        };
        Some(Objection {
            action,
            rule: Rule::built_in(UNCHECKED_RULE, action.decision(), &format!("{summary}{why}")),
            is_failure: true,
            packages: parts,
            details: failures.iter().map(|it| it.to_json()).collect(),
            summary,
        })
    }
}

fn by_rule(findings: &[&Finding]) -> Objection {
    let (action, mut rule) = (findings[0].action, findings[0].rule.clone());
    let limit = if action == Action::Warn { FINDINGS_IN_A_WARNING } else { FINDINGS_IN_A_REFUSAL };
    let mut parts: Vec<String> = findings.iter().take(limit).map(|it| it.describe()).collect();
    parts.extend((findings.len() > limit).then(|| format!("and {} more", findings.len() - limit)));
    let summary = parts.join("; ");
    rule.message = format!("{summary}. {}", rule.message).trim_end().to_owned();
    let mut packages: Vec<String> = findings.iter().map(|it| it.package.to_string()).collect();
    packages.sort();
    packages.dedup();
    Objection {
        action,
        rule,
        is_failure: false,
        summary,
        packages,
        details: findings.iter().map(|it| it.to_json()).collect(),
    }
}
