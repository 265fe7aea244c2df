use agentsh_policy::commands::Invocation;

use super::*;

fn rule_for(policy: &Policy, typed: &str, resolved: &str, args: &str, depth: u32) -> String {
    let invocation =
        Invocation { typed: typed.as_bytes(), resolved: resolved.as_bytes(), args: &words(args), depth };
    policy.commands.decide(&invocation, true).rule.name.clone()
}

#[test]
fn an_allow_rule_makes_the_default_deny() {
    let lists = policy("command_rules: [{commands: git, decision: allow}]");
    let blocks = policy("command_rules: [{commands: git, decision: deny}]");
    assert_eq!(rule_for(&lists, "ls", "/usr/bin/ls", "", 0), "default-deny-commands");
    assert_eq!(rule_for(&blocks, "ls", "/usr/bin/ls", "", 0), "default-allow-commands");
}

#[test]
fn a_refusal_of_either_name_wins_and_an_allow_of_either_is_enough() {
    let policy = policy(
        "command_rules:\n- {name: ok, commands: [python3, bash], decision: allow}\n\
         - {name: no, commands: [/bin/sudo], decision: deny}\n- {name: rest, commands: '*', decision: deny}\n",
    );
    assert_eq!(rule_for(&policy, "/usr/bin/python3", "/usr/bin/python3.11", "", 0), "ok");
    assert_eq!(rule_for(&policy, "/w/py", "/usr/bin/PYTHON3", "", 0), "ok");
    assert_eq!(rule_for(&policy, "/bin/bash.real", "/usr/bin/bash.real", "", 0), "ok");
    assert_eq!(rule_for(&policy, "/w/python3", "/usr/bin/sudo", "", 0), "no");
    assert_eq!(rule_for(&policy, "/usr/bin/ls", "/usr/bin/ls", "", 0), "rest");
}

#[test]
fn words_match_in_order_among_the_arguments() {
    let policy = policy("command_rules: [{name: no, commands: git push --force, decision: deny}]");
    let of = |args| rule_for(&policy, "git", "/usr/bin/git", args, 1) == "no";
    assert!(of("-C . push origin --force"));
    assert!(!of("--force push") && !of("push --force-with-lease"));
}

#[test]
fn a_pattern_sees_past_newlines_and_bad_bytes() {
    let policy = policy("command_rules: [{name: no, args_patterns: ['^a.*z$'], decision: deny}]");
    let of = |arg: &[u8]| {
        let invocation = Invocation { typed: b"x", resolved: b"/x", args: &[arg.to_vec()], depth: 0 };
        policy.commands.decide(&invocation, true).rule.refuses()
    };
    assert!(of(b"a\nz") && of(b"a\xffz") && !of(b"az."));
}

#[test]
fn context_selects_depths() {
    let policy = policy(
        "command_rules:\n- {name: top, context: direct, decision: audit}\n\
         - {name: deep, context: {min_depth: 3}, decision: deny}\n",
    );
    assert_eq!(
        [0, 2, 3].map(|depth| rule_for(&policy, "x", "/x", "", depth)),
        ["top", "default-allow-commands", "deep"]
    );
}

#[test]
fn an_empty_list_never_opens_anything() {
    for list in ["[]", ""] {
        let allow = policy(&format!("command_rules:\n- decision: allow\n  commands: {list}\n"));
        let deny = policy(&format!("command_rules:\n- decision: deny\n  name: no\n  commands: {list}\n"));
        assert_eq!(rule_for(&allow, "x", "/x", "", 0), "default-deny-commands");
        assert_eq!(rule_for(&deny, "x", "/x", "", 0), "no");
    }
}
