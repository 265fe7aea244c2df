//! Rules that an earlier rule keeps from doing their job.
//!
//! The first match wins, so a narrow rule ahead of a wide one is how exceptions are written, and a
//! strict rule ahead of a lax one is how things are kept safe. Neither is reported. What is: an entry
//! that never decides anything, and a refusal that a wider or crossing grant cuts into.

use agentsh_policy::{Decision, Policy, Rule};

use crate::policy::Opened;
use crate::policy::diagnostic::{Annotation, Diagnostic, Gravity};
use crate::policy::outline::YamlNode;
use crate::policy::sections::{Analysis, Effort, RuleText, Section, distinct};

/// More would bury the first.
const MAX_LABELLED: usize = 6;
const EXPRESSION_KEYS: [&str; 3] = ["args_patterns", "args_match", "match"];

pub struct Shadows<'a> {
    pub opened: &'a Opened<'a>,
    /// Operations that the policy's tests expect to be allowed.
    pub intended: &'a [String],
    pub effort: Effort,
    pub found: Vec<Diagnostic>,
}

/// An operation that one entry of a rule matches, and another rule decides.
struct Shadowed<'a> {
    rule: usize,
    entry: &'a YamlNode,
    example: String,
    winner: &'a Rule,
    /// The winner as it is written, unless it is one of agentsh's own, and its entry if that is known.
    by: Option<(usize, &'a YamlNode)>,
}

fn strictness(decision: Decision) -> u8 {
    match decision {
        Decision::Allow => 0,
        Decision::Audit | Decision::SoftDelete => 1,
        _ => 2,
    }
}

fn does(decision: Decision) -> &'static str {
    match decision {
        Decision::Allow => "allows",
        Decision::Deny => "denies",
        Decision::Audit => "audits",
        Decision::Approve => "asks about",
        Decision::Redirect => "redirects",
        Decision::SoftDelete => "softens",
        Decision::Absorb => "absorbs",
    }
}

struct Survey<'a, S: Section> {
    section: &'a S,
    policy: &'a Policy,
    rules: &'a [RuleText<'a, S>],
    effort: &'a Effort,
}

impl<'a, S: Section> Survey<'a, S> {
    fn matches(&self, rule: usize, subject: &S::Subject, manner: &S::Manner) -> bool {
        self.effort.spend()
            && self
                .section
                .matching(self.policy, subject, manner)
                .iter()
                .any(|it| self.rules[rule].became(it))
    }

    /// One loss for each rule that takes some of this entry, if together they take it all.
    fn eclipse(
        &self,
        index: usize,
        (entry, shapes): &(&'a YamlNode, Vec<S::Shape>),
        manners: &[S::Manner],
    ) -> Option<Vec<Shadowed<'a>>> {
        let (section, rule) = (self.section, &self.rules[index]);
        let holes =
            self.rules[..index].iter().flat_map(|earlier| &earlier.holes).take_while(|_| self.effort.spend());
        let in_holes =
            holes.flat_map(|hole| shapes.iter().flat_map(move |shape| section.shared(shape, hole)));
        let mut losses: Vec<Shadowed<'a>> = Vec::new();
        for subject in shapes.iter().flat_map(|shape| section.instances(shape)).chain(in_holes) {
            for manner in manners.iter().filter(|manner| self.matches(index, &subject, manner)) {
                let winner =
                    section.decide(self.policy, &subject, manner).filter(|winner| !rule.became(winner))?;
                // A rule with `only` leaves the files that it is not for to later rules.
                if rule.node.get("only").is_some() && !self.rules[..index].iter().any(|it| it.became(winner))
                {
                    return None;
                }
                if !losses.iter().any(|loss| std::ptr::eq(loss.winner, winner)) {
                    let by = self
                        .rules
                        .iter()
                        .position(|it| it.became(winner))
                        .map(|at| (at, self.rules[at].node));
                    losses.push(Shadowed {
                        rule: index,
                        entry,
                        example: section.show(&subject, manner),
                        winner,
                        by,
                    });
                }
            }
        }
        Some(losses).filter(|losses| !losses.is_empty() && !self.effort.is_spent())
    }

    /// Where the grant `wide` of an earlier rule cuts into `shapes`, unless it is an exception to their rule.
    fn cut(
        &self,
        (index, shapes): (usize, &[S::Shape]),
        (earlier, wide): (usize, &S::Shape),
        manners: &[S::Manner],
    ) -> Option<(String, &'a Rule)> {
        let (section, wanted) = (self.section, strictness(self.rules[index].decision?));
        let mut shared = shapes
            .iter()
            .take_while(|_| self.effort.spend())
            .flat_map(|shape| section.shared(shape, wide))
            .peekable();
        shared.peek()?;
        let granted = section.instances(wide);
        let manners: Vec<_> = manners
            .iter()
            .filter(|manner| granted.iter().any(|it| self.matches(earlier, it, manner)))
            .collect();
        for subject in shared.take_while(|_| !manners.is_empty()) {
            for manner in manners.iter().filter(|manner| self.matches(index, &subject, manner)) {
                let is_laxer = |winner: &&Rule| {
                    self.rules[earlier].became(winner) && strictness(winner.decision) < wanted
                };
                let Some(winner) = section.decide(self.policy, &subject, manner).filter(is_laxer) else {
                    continue;
                };
                let reaches_beyond =
                    |it: &S::Subject| self.matches(earlier, it, manner) && !self.matches(index, it, manner);
                let is_wider = granted.iter().any(reaches_beyond) && !self.effort.is_spent();
                return is_wider.then(|| (section.show(&subject, manner), winner));
            }
        }
        None
    }

    /// For each earlier grant, the first place where it cuts into this entry.
    fn cuts(
        &self,
        index: usize,
        (entry, shapes): &(&'a YamlNode, Vec<S::Shape>),
        manners: &[S::Manner],
        is_users: &dyn Fn(usize) -> bool,
    ) -> Vec<Shadowed<'a>> {
        let wanted = self.rules[index].decision.map_or(0, strictness);
        let grants = self.rules[..index].iter().enumerate().take_while(|_| wanted > 0 && self.effort.spend());
        let grants =
            grants.filter(|(_, it)| it.decision.is_some_and(|decision| strictness(decision) < wanted));
        let grants = grants.filter(|&(earlier, _)| is_users(index) || is_users(earlier));
        let first_cut = |(earlier, grant): (usize, &'a RuleText<'a, S>)| {
            let mut wides =
                grant.entries.iter().flat_map(|(node, wides)| wides.iter().map(move |wide| (*node, wide)));
            wides.find_map(|(node, wide)| {
                let (example, winner) = self.cut((index, shapes), (earlier, wide), manners)?;
                Some(Shadowed { rule: index, entry, example, winner, by: Some((earlier, node)) })
            })
        };
        grants.filter_map(first_cut).collect()
    }

    fn labelled(
        &self,
        mut diagnostic: Diagnostic,
        losses: &[&Shadowed<'a>],
        grant_first: bool,
    ) -> Diagnostic {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for Shadowed { rule, entry, example, winner, by } in losses.iter().take(MAX_LABELLED) {
            let verb = if self.rules[*rule].decision.is_some() { does(winner.decision) } else { "takes" };
            ours.push(Annotation::at(
                self.rules[*rule].file,
                entry,
                format!("`{}` {verb}: {example}", winner.name),
            ));
            theirs.extend(by.map(|(at, node)| {
                Annotation::at(self.rules[at].file, node, format!("`{}` comes first", winner.name))
            }));
        }
        diagnostic.examples = distinct(losses.iter().map(|loss| loss.example.clone()));
        let ordered = if grant_first { [theirs, ours] } else { [ours, theirs] };
        ordered.into_iter().flatten().fold(diagnostic, Diagnostic::at)
    }

    /// The entries of one rule that never decide, each with its losses.
    fn report_dead(&self, index: usize, dead: &[Vec<Shadowed<'a>>]) -> Option<Diagnostic> {
        let rule = &self.rules[index];
        let differs = |loss: &&Shadowed<'_>| {
            Some(loss.winner.decision) != rule.decision || rule.node.get("redirect_to").is_some()
        };
        let differing: Vec<&Shadowed<'a>> =
            dead.iter().filter_map(|losses| losses.iter().find(differs)).collect();
        let is_whole = dead.len() == rule.entries.len();
        // Examples can show that one regular expression covers another, but cannot prove it.
        let is_proven = |(at, _): (usize, &YamlNode)| {
            let winner = self.rules[at].node;
            EXPRESSION_KEYS.iter().all(|key| winner.get(key).is_none_or(|it| Some(it) == rule.node.get(key)))
        };
        let never = if dead.iter().flatten().filter_map(|loss| loss.by).all(is_proven) {
            "never applies"
        } else {
            "seems never to apply"
        };
        let name = &rule.name;
        if differing.is_empty() {
            let message = format!("rule `{name}` {never}: earlier rules decide the same");
            let first = dead.first().filter(|_| is_whole)?.first()?;
            return Some(self.labelled(
                Diagnostic::new(Gravity::Note, "redundant", message),
                &[first],
                false,
            ));
        }
        let message = if is_whole {
            format!("rule `{name}` {never}")
        } else {
            format!("part of rule `{name}` {never}")
        };
        let help = match differing[0].by {
            Some((at, _)) if std::ptr::eq(self.rules[at].file, rule.file) => {
                format!("the first matching rule wins; move it above `{}`, or remove it", self.rules[at].name)
            }
            _ => "agentsh's own protection and the operator's policies come before any rule of yours"
                .to_owned(),
        };
        Some(self.labelled(
            Diagnostic::new(Gravity::Warning, "dead-rule", message).helped(help),
            &differing,
            false,
        ))
    }

    fn report_cuts(&self, losses: &[&Shadowed<'a>], at_grant: bool) -> Option<Diagnostic> {
        let first = losses.first()?;
        let (name, grant) = (&self.rules[first.rule].name, &first.winner.name);
        let (message, mend) = if at_grant {
            (
                format!("rule `{grant}` opens what `{name}`, in a policy that this one extends, guards"),
                "narrow this rule",
            )
        } else {
            (format!("rule `{name}` is shadowed in part by `{grant}`"), "move this rule above that one")
        };
        let help = format!(
            "the first matching rule wins; {mend}, or say in `tests:` that the example is to be allowed"
        );
        Some(self.labelled(
            Diagnostic::new(Gravity::Warning, "shadowed", message).helped(help),
            losses,
            at_grant,
        ))
    }
}

impl Analysis for Shadows<'_> {
    fn run<S: Section>(&mut self, section: &S) {
        let (policy, rules) = (&*self.opened.policy, RuleText::all(section, self.opened));
        let survey = Survey { section, policy, rules: &rules, effort: &self.effort };
        let is_extended = |label: &str| self.opened.own_files().skip(1).any(|file| file.label == label);
        // What a preset does to itself is nothing that the user can mend.
        let is_users =
            |index: usize| !rules[index].file.built_in || rules[index].file.label == policy.source().label;
        let mut opened_up: Vec<Shadowed<'_>> = Vec::new();
        for (index, rule) in rules.iter().enumerate().take_while(|_| !self.effort.is_spent()) {
            let manners = section.manners(rule.node);
            let is_elsewhere = |loss: &Shadowed<'_>| {
                loss.winner.origin.file != rule.file.label && is_extended(&rule.file.label)
            };
            let (mut dead, mut cut) = (Vec::new(), Vec::new());
            for entry in &rule.entries {
                let eclipse = is_users(index).then(|| survey.eclipse(index, entry, &manners)).flatten();
                // Overriding a rule is what `extends` is for.
                if let Some(losses) = eclipse.filter(|losses| !losses.iter().any(is_elsewhere)) {
                    dead.push(losses);
                    continue;
                }
                let mut losses = survey.cuts(index, entry, &manners, &is_users);
                losses.retain(|loss| !self.intended.contains(&loss.example));
                opened_up.extend(losses.extract_if(.., |loss| is_elsewhere(loss)));
                cut.extend(losses.into_iter().next().filter(|_| is_users(index)));
            }
            self.found.extend(survey.report_dead(index, &dead));
            self.found.extend(survey.report_cuts(&cut.iter().collect::<Vec<_>>(), false));
        }
        let grant_of = |loss: &Shadowed<'_>| loss.by.map(|(grant, _)| grant);
        for grant in
            distinct(opened_up.iter().filter_map(grant_of)).into_iter().filter(|&grant| is_users(grant))
        {
            let mut losses: Vec<&Shadowed<'_>> =
                opened_up.iter().filter(|loss| grant_of(loss) == Some(grant)).collect();
            losses.dedup_by_key(|loss| loss.rule);
            self.found.extend(survey.report_cuts(&losses, true));
        }
    }
}
