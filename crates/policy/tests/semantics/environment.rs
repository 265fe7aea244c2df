use agentsh_policy::commands::Invocation;

use super::*;

fn visible(policy: &Policy, variables: &str) -> Vec<Vec<u8>> {
    policy.environment.filter(words(variables)).unwrap().visible
}

#[test]
fn deny_beats_allow_and_inject_comes_last() {
    let policy = policy("env_policy: {allow: ['A*'], deny: [AB]}\nenv_inject: {AC: 2, Z: z}\n");
    assert_eq!(visible(&policy, "AA=1 AB=1 AC=1 B=1"), words("AA=1 AC=2 Z=z"));
}

#[test]
fn credentials_are_hidden_unless_excepted() {
    assert_eq!(visible(&policy(""), "GITHUB_TOKEN=x A=1"), words("A=1"));
    let excepted = policy("extends: agent-default\nenv_policy: {except: [GITHUB_TOKEN]}\n");
    assert_eq!(visible(&excepted, "GITHUB_TOKEN=x NPM_TOKEN=x"), words("GITHUB_TOKEN=x"));
}

#[test]
fn a_session_cannot_except_what_the_system_hides() {
    let policy =
        compile(source("main", "env_policy: {except: [A]}"), &[], &["env_policy: {deny: [A]}"]).unwrap();
    assert_eq!(visible(&policy, "A=1 B=1"), words("B=1"));
}

#[test]
fn an_oversized_environment_is_an_error() {
    let policy = policy("env_policy: {max_keys: 1}");
    assert!(policy.environment.filter(words("A=1")).is_ok());
    assert_eq!(
        policy.environment.filter(words("A=1 B=1")).unwrap_err(),
        "the environment has 2 variables, and the policy allows 1"
    );
}

#[test]
fn only_the_real_program_gets_a_hidden_variable_back() {
    let policy =
        policy("command_rules: [{commands: /usr/bin/gh, env_allow: [GH_TOKEN, 'P*'], decision: audit}]");
    let seen_by = |typed: &str, resolved: &str| {
        let call = Invocation { typed: typed.as_bytes(), resolved: resolved.as_bytes(), args: &[], depth: 1 };
        let rules = policy.environment.for_program(policy.commands.decide(&call, true), &call).unwrap();
        rules.apply(&words("PATH=/ OTHER=1"), &words("GH_TOKEN=x PASSWORD=x")).unwrap()
    };
    assert_eq!(seen_by("/usr/bin/gh", "/usr/bin/gh"), words("PATH=/ GH_TOKEN=x"));
    assert_eq!(seen_by("/usr/bin/gh", "/usr/bin/env"), words("PATH=/"));
}
