//! `policy diff`: operations that two policies decide differently, found among the examples of both.

use agentsh_base::text::lossy;
use agentsh_policy::glob::Wildcard;
use agentsh_policy::mcp::{Definition, ToolName};
use agentsh_policy::{Decision, Rule};
use serde::Serialize;

use crate::policy::Opened;
use crate::policy::outline::{NodeValue, YamlNode};
use crate::policy::risks::SECRET_VARIABLES;
use crate::policy::sections::{self, Analysis, Effort, RuleText, Section, distinct};

const MAX_EXAMPLES: usize = 5;
/// What is compared as it is written, since it is not, or not only, a matter of allowing and denying.
const SETTINGS: [&str; 11] = [
    "mcp_rules",
    "sudo",
    "resource_limits",
    "env_policy",
    "env_inject",
    "env_rules",
    "dns_redirects",
    "connect_redirects",
    "http_services",
    "providers",
    "package_rules",
];

#[derive(Debug, PartialEq, Serialize)]
pub struct DiffSide {
    pub decision: &'static str,
    pub rule: String,
    pub source: String,
}

/// What used to go to one rule, and now goes to another that decides otherwise.
#[derive(Debug, Serialize)]
pub struct RuleChange {
    pub section: &'static str,
    /// `allowed`, `denied`, or `changed` from one way of allowing or refusing to another.
    pub effect: &'static str,
    pub before: DiffSide,
    pub after: DiffSide,
    pub examples: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Differences {
    pub changes: Vec<RuleChange>,
    /// Other top-level keys that say something else.
    pub settings: Vec<&'static str>,
    /// False if there were too many rules to try them all.
    pub complete: bool,
}

struct PolicyPair<'a> {
    old: &'a Opened<'a>,
    new: &'a Opened<'a>,
    effort: Effort,
    changes: Vec<RuleChange>,
}

impl PolicyPair<'_> {
    /// The example is kept if the change has fewer than `most`.
    fn note(
        &mut self,
        section: &'static str,
        (old, new): (&Rule, &Rule),
        most: usize,
        example: impl FnOnce() -> String,
    ) {
        let side = |rule: &Rule| DiffSide {
            decision: rule.decision.as_str(),
            rule: rule.name.clone(),
            source: rule.origin.to_string(),
        };
        let (before, after) = (side(old), side(new));
        let effect = match (old.refuses(), new.refuses()) {
            (true, false) => "allowed",
            (false, true) => "denied",
            _ => "changed",
        };
        let known = self
            .changes
            .iter()
            .position(|it| (it.section, &it.before, &it.after) == (section, &before, &after));
        let at = known.unwrap_or_else(|| {
            self.changes.push(RuleChange { section, effect, before, after, examples: Vec::new() });
            self.changes.len() - 1
        });
        let examples = &mut self.changes[at].examples;
        let example = (examples.len() < most).then(example).filter(|it| !examples.contains(it));
        examples.extend(example);
    }

    fn compare_tools(&mut self) {
        let (old, new) = (&self.old.policy.mcp, &self.new.policy.mcp);
        let listed = distinct(old.examples().chain(new.examples()));
        let others =
            listed.iter().map(|it| ToolName::new(&it.server, "other")).chain([ToolName::new("other", "x")]);
        for name in distinct(listed.iter().cloned().chain(others)) {
            let [was, is] = [old, new].map(|rules| rules.decide(&name, Definition::Later));
            if was.decision != is.decision {
                self.note("mcp_rules", (was, is), MAX_EXAMPLES, || format!("mcp {name}"));
            }
        }
    }

    fn compare_variables(&mut self) {
        let sections =
            self.old.files.iter().chain(&self.new.files).filter_map(|file| file.root.get("env_policy"));
        let listed =
            sections.flat_map(|section| ["allow", "deny", "except"].map(|key| section.words(key))).flatten();
        let names =
            listed.flat_map(|(_, text)| Wildcard::parse_all(text).unwrap_or_default()).map(|it| it.example());
        let usual = SECRET_VARIABLES.into_iter().chain(["PATH", "LD_PRELOAD"]).map(Vec::from);
        for name in distinct(usual.chain(names)) {
            let [old, new] = [self.old, self.new].map(|opened| {
                let decision =
                    if opened.policy.environment.passes(&name) { Decision::Allow } else { Decision::Deny };
                let mut rule = Rule::built_in("env_policy", decision, "");
                rule.origin.file.clone_from(&opened.policy.source().label);
                rule
            });
            if old.decision != new.decision {
                self.note("env_policy", (&old, &new), MAX_EXAMPLES, || format!("variable {}", lossy(&name)));
            }
        }
    }
}

/// One of `rule`'s keys, as it is written.
fn written<'a, S: Section>(rules: &[RuleText<'a, S>], rule: &Rule, key: &str) -> Option<&'a YamlNode> {
    rules.iter().find(|it| it.became(rule))?.node.get(key)
}

impl Analysis for PolicyPair<'_> {
    fn run<S: Section>(&mut self, section: &S) {
        let (old, new) = (self.old, self.new);
        let (before, after) = (RuleText::all(section, old), RuleText::all(section, new));
        if before.iter().chain(&after).any(|rule| rule.decision.is_none()) {
            return;
        }
        // Rules that are the same and in the same place can only differ through one that is not.
        let is_same = |(one, other): &(&RuleText<'_, S>, &RuleText<'_, S>)| one.node == other.node;
        let head = before.iter().zip(&after).take_while(is_same).count();
        let tail = before[head..].iter().rev().zip(after[head..].iter().rev()).take_while(is_same).count();
        let changed = || before[head..before.len() - tail].iter().chain(&after[head..after.len() - tail]);
        let all = || before.iter().chain(&after[head..after.len() - tail]);

        // A rule with no selector has examples of everything, and so tries the defaults.
        let everything = |key: &str| {
            (key.to_owned(), YamlNode { line: 0, column: 0, content: NodeValue::Text("**".to_owned()) })
        };
        let open = YamlNode { line: 0, column: 0, content: NodeValue::Map(vec![everything("paths")]) };
        let open_entries = section.entries(&open);
        let manners = distinct(
            section.manners(&open).into_iter().chain(changed().flat_map(|rule| section.manners(rule.node))),
        );
        let shapes = || all().flat_map(|rule| rule.shapes().chain(&rule.holes));
        let own = || changed().flat_map(|rule| rule.shapes().chain(&rule.holes));
        // The presets have many patterns, and those matter only where they cross a changed rule.
        let of_users =
            || all().filter(|rule| !rule.file.built_in).flat_map(|rule| rule.shapes().chain(&rule.holes));
        let plain = || own().chain(open_entries.iter().flat_map(|(_, shapes)| shapes)).chain(of_users());
        // The first example of each pattern is the one worth showing.
        let firsts = plain().map(|shape| section.instances(shape).into_iter().take(1).collect());
        let crossed = own().flat_map(|one| shapes().map(move |other| section.shared(one, other)));
        let others = plain().map(|shape| section.instances(shape)).chain(crossed);
        for (subjects, most) in firsts.map(|it| (it, MAX_EXAMPLES)).chain(others.map(|it| (it, 1))) {
            if !self.effort.spend() {
                return;
            }
            for subject in subjects {
                let mut seen: Vec<(&Rule, &Rule)> = Vec::new();
                for manner in manners.iter().take_while(|_| self.effort.spend()).collect::<Vec<_>>() {
                    let verdicts = section.decide(&old.policy, &subject, manner).zip(section.decide(
                        &new.policy,
                        &subject,
                        manner,
                    ));
                    let Some((was, is)) = verdicts else { continue };
                    let differs = was.decision != is.decision
                        || (is.decision == Decision::Redirect
                            && written(&before, was, "redirect_to") != written(&after, is, "redirect_to"))
                        || (is.decision != Decision::Allow
                            && written(&before, was, "changes")
                                .zip(written(&after, is, "changes"))
                                .is_some_and(|(old, new)| old != new));
                    // Each policy protects its own file.
                    let is_ours = [was, is]
                        .iter()
                        .any(|rule| rule.name == "self-protection" && rule.origin.line.is_none());
                    if differs
                        && !is_ours
                        && !seen.iter().any(|it| std::ptr::eq(it.0, was) && std::ptr::eq(it.1, is))
                    {
                        seen.push((was, is));
                        self.note(section.title(), (was, is), most, || section.show(&subject, manner));
                    }
                }
            }
        }
    }
}

pub fn compare(old: &Opened<'_>, new: &Opened<'_>) -> Differences {
    let mut comparison = PolicyPair { old, new, effort: Effort::new(), changes: Vec::new() };
    sections::each(&[old, new], &mut comparison);
    comparison.compare_variables();
    comparison.compare_tools();
    comparison
        .changes
        .sort_by_key(|change| ["allowed", "denied"].iter().position(|it| *it == change.effect).unwrap_or(2));
    Differences {
        complete: !comparison.effort.is_spent(),
        changes: comparison.changes,
        settings: old.policy.differences(&new.policy, &SETTINGS),
    }
}
