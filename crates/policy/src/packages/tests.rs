use super::*;

fn rules(text: &str) -> PackageRules {
    let written: Vec<PackageRule> = crate::yaml::parse("test", text.as_bytes()).unwrap();
    let verdict = |it: PackageRule| PackageVerdict {
        action: it.action.value.0,
        rule: Rule::built_in("written", Decision::Deny, ""),
        selector: it.selector.unwrap_or_default(),
    };
    PackageRules::closed(written.into_iter().map(verdict).collect(), false)
}

fn action(text: &str, fact: &Fact) -> Action {
    let subject = PackageRef { ecosystem: Ecosystem::Pypi, name: "a-b", version: Some("1.0") };
    rules(text).decide(subject, fact).map_or(Action::Allow, |verdict| verdict.action)
}

#[test]
fn a_severity_covers_those_above_it_and_never_weakens_their_verdict() {
    use Action::{Allow, Approve, Block, Warn};
    for (text, expected) in [
        ("[]", [Allow, Allow, Warn, Block]),
        ("[{match: {severity: medium}, action: block}]", [Allow, Block, Block, Block]),
        (
            "[{match: {severity: low}, action: warn}, {match: {severity: high}, action: approve}]",
            [Warn, Warn, Approve, Block],
        ),
        ("[{match: {severity: high}, action: allow}, {action: block}]", [Allow, Allow, Allow, Block]),
        ("[{match: {severity: [low, critical]}, action: warn}]", [Warn, Allow, Warn, Warn]),
    ] {
        let severities = [Severity::Low, Severity::Medium, Severity::High, Severity::Critical];
        let advisory = |severity| Fact::Advisory(Advisory { severity, ..Advisory::default() });
        assert_eq!(severities.map(|it| action(text, &advisory(it))), expected, "{text}");
    }
}

#[test]
fn a_licence_passes_if_some_choice_of_its_terms_does() {
    for (lists, passing, failing) in [
        (
            "{deny: GPL-3.0-only}",
            "MIT OR GPL-3.0|LGPL-3.0|MIT/GPL-3.0|",
            "GPL-3.0+|(MIT OR ISC) AND gpl-3.0-or-later",
        ),
        ("{deny: copyleft}", "BSD-3-Clause|Apache-2.0 WITH LLVM-exception", "MPL-2.0|SSPL-1.0"),
        (
            "{allow: permissive, deny: WTFPL}",
            "Unlicense|MIT AND (WTFPL OR ISC)",
            "UNLICENSED|WTFPL|see the file|(MIT|",
        ),
    ] {
        let text = format!("[{{match: {{license_spdx: {lists}}}, action: block}}]");
        for (licences, expected) in [(passing, Action::Allow), (failing, Action::Block)] {
            licences
                .split('|')
                .for_each(|it| assert_eq!(action(&text, &Fact::Licence(it.into())), expected, "{it}"));
        }
    }
}

#[test]
fn what_is_true_of_most_packages_counts_only_when_a_rule_asks() {
    for (selector, fact, matches) in [
        ("{}", Fact::Wanted, false),
        ("{packages: A_B@1.0}", Fact::Wanted, true),
        ("{packages: a-b@2.0}", Fact::Wanted, false),
        ("{name_patterns: 'a-*', ecosystem: npm}", Fact::Wanted, false),
        ("{finding_type: reputation}", Fact::New, false),
        ("{reasons: new_package}", Fact::New, true),
        ("{finding_type: reputation}", Fact::Age { days: 6 }, true),
        ("{finding_type: reputation}", Fact::Age { days: 7 }, false),
        ("{reasons: low_scorecard, options: {score: 6.5}}", Fact::Scorecard(6.0), true),
        ("{finding_type: license}", Fact::Licence("MIT".into()), false),
        ("{finding_type: license}", Fact::Licence(String::new()), true),
        ("{finding_type: provenance}", Fact::NoProvenance, true),
    ] {
        let action = action(&format!("[{{match: {selector}, action: block}}]"), &fact);
        assert_eq!(action == Action::Block, matches, "{selector} {fact:?}");
    }
}
