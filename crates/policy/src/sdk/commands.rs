//! The command section of an SDK's policy.

use super::closing::SdkSection;
use super::idle::{ADVICE, defeats};
use super::{Remarks, allows, decision, denies, words};
use crate::commands::{FETCH, Matcher};
use crate::document::{CommandRule, RedirectCommand, Stage, Written};
use crate::load::Context;
use crate::rule::Decision;
use crate::yaml::{Either, Flag, Word};

const WGET: &str = "wget";

fn entries(rule: &CommandRule) -> impl Iterator<Item = &String> {
    rule.commands.iter().flat_map(|list| list.values())
}

/// `rule` for some of its commands.
fn part(rule: &CommandRule, texts: Vec<String>) -> CommandRule {
    let mut part = rule.clone();
    part.commands = Some(words(&texts));
    part.placement_mut().change("commands", texts);
    part
}

/// It looks at nothing but its `commands`.
fn is_plain(rule: &CommandRule) -> bool {
    rule.except.0.is_empty()
        && rule.args_patterns.0.is_empty()
        && rule.args_match.0.is_empty()
        && rule.context.is_none()
}

impl SdkSection for CommandRule {
    fn is_catch_all(&self) -> bool {
        (allows(self) || denies(self))
            && is_plain(self)
            && (self.commands.is_none() || entries(self).any(|entry| entry == "*"))
    }

    fn could_be_preset(ahead: &[Self]) -> bool {
        Self::hold_preset(ahead)
    }

    /// Every preset refuses these two in one rule.
    fn hold_preset(behind: &[Self]) -> bool {
        let lists = |rule: &Self, name: &str| entries(rule).any(|entry| entry == name);
        behind.iter().any(|rule| denies(rule) && lists(rule, "shutdown") && lists(rule, "reboot"))
    }
}

/// The programs that each rule names whatever their arguments, compiled once.
pub(super) struct NamedPrograms<'a> {
    rules: &'a [CommandRule],
    named: Vec<Vec<Matcher>>,
}

impl<'a> NamedPrograms<'a> {
    pub fn new(rules: &'a [CommandRule], context: &Context<'_>) -> Self {
        // An entry that does not compile is reported when its rule is compiled.
        let compile = |rule: &CommandRule| {
            let applies =
                decision(rule).is_some() && is_plain(rule) && rule.placement().stage != Stage::Default;
            entries(rule)
                .filter(|_| applies)
                .filter_map(|text| Matcher::compile(text, false, context).ok())
                .collect()
        };
        Self { rules, named: rules.iter().map(compile).collect() }
    }

    /// The first rule for `program`.
    fn position(&self, program: &str) -> Option<usize> {
        let path = if program.contains('/') { program.to_owned() } else { format!("/usr/bin/{program}") };
        self.named.iter().position(|entries| entries.iter().any(|entry| entry.matches(path.as_bytes(), &[])))
    }

    pub fn allows(&self, program: &str) -> bool {
        self.position(program).is_some_and(|at| allows(&self.rules[at]))
            || self.rules.iter().any(|rule| redirect_target(rule) == Some(program))
    }

    /// One `allow` added to a preset that only refuses turns the section into a list of what may run.
    pub fn check_shell(&self, remarks: &mut Remarks) {
        let is_open = self.rules.iter().any(|rule| rule.is_catch_all() && allows(rule));
        let first_allow = self.rules.iter().find(|rule| decision(*rule) == Some(Decision::Allow));
        if let Some(rule) = first_allow.filter(|_| !is_open && self.position("bash").is_none()) {
            remarks.warn(
                rule,
                "with an `allow` in this section only listed commands run, and bash, which the SDKs run \
                 everything with, is not listed; list it, or append an allow for `*`",
            );
        }
    }
}

/// Moves each refusal of a program's arguments above the rule that allows the program.
pub(super) fn raise_refusals(rules: &mut Vec<CommandRule>, context: &Context<'_>, remarks: &mut Remarks) {
    let tools = NamedPrograms::new(rules, context);
    // For each entry that moves: the rule that it goes above, the rule that it leaves, and its text.
    let mut moves: Vec<(usize, usize, String)> = Vec::new();
    for (from, rule) in rules.iter().enumerate().filter(|(_, rule)| !allows(*rule)) {
        for entry in entries(rule) {
            let mut parts = entry.split_whitespace();
            let first = parts.next().and_then(|program| tools.position(program));
            let Some(to) =
                first.filter(|&to| to < from && defeats(&rules[to], rule) && !rules[to].is_catch_all())
            else {
                continue;
            };
            if denies(rule) && (parts.next().is_some() || !is_plain(rule)) {
                moves.push((to, from, entry.clone()));
            } else {
                let does = if allows(&rules[to]) { "allows" } else { "decides" };
                remarks.warn(rule, &format!("an earlier rule {does} {entry}; {ADVICE}"));
            }
        }
    }
    let mut arranged = Vec::new();
    for (at, rule) in rules.iter().enumerate() {
        let arriving: Vec<_> = moves.iter().filter(|(to, ..)| *to == at).collect();
        for group in arriving.chunk_by(|one, other| one.1 == other.1) {
            let mut moved = part(&rules[group[0].1], group.iter().map(|(.., text)| text.clone()).collect());
            moved.placement_mut().reason = Some("moved above the rule that allows the program");
            arranged.push(moved);
        }
        let leaves = |entry: &&String| moves.iter().any(|(_, from, text)| *from == at && text == *entry);
        let (gone, kept): (Vec<_>, Vec<_>) = entries(rule).partition(leaves);
        if gone.is_empty() {
            arranged.push(rule.clone());
        } else if !kept.is_empty() {
            arranged.push(part(rule, kept.into_iter().cloned().collect()));
        }
    }
    *rules = arranged;
}

fn redirect_target(rule: &CommandRule) -> Option<&str> {
    match rule.redirect_to.as_ref().filter(|_| decision(rule) == Some(Decision::Redirect))? {
        Either::Short(line) => line.split_whitespace().next(),
        Either::Long(target) => Some(&target.command),
    }
}

/// The SDKs cannot write `keep_args`, and a download without its URL is of no use.
pub fn keep_fetch_arguments(rules: &mut Vec<CommandRule>) {
    // `fetch` has to be told when it stands in for wget, which therefore gets a rule of its own.
    for at in (0..rules.len()).rev() {
        let rule = &rules[at];
        if redirect_target(rule) == Some(FETCH)
            && entries(rule).count() > 1
            && entries(rule).any(|it| it == WGET)
        {
            let others = part(rule, entries(rule).filter(|it| *it != WGET).cloned().collect());
            let wget = part(rule, vec![WGET.to_owned()]);
            rules.splice(at..=at, [others, wget]);
        }
    }
    for rule in rules.iter_mut().filter(|rule| redirect_target(rule) == Some(FETCH)) {
        let mut target = match rule.redirect_to.take() {
            Some(Either::Long(target)) => target,
            Some(Either::Short(line)) => RedirectCommand::from_line(&line),
            None => continue,
        };
        target.keep_args = Word(Flag(true));
        target.args.0.extend(entries(rule).eq([WGET]).then(|| Word("--wget".to_owned())));
        let args: Vec<&String> = target.args.values().collect();
        let placement = rule.placement_mut();
        placement
            .change("redirect_to", serde_json::json!({ "command": FETCH, "args": args, "keep_args": true }));
        placement.reason = Some("the original arguments are passed on");
        rule.redirect_to = Some(Either::Long(target));
    }
}
