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
        policy.environment.filter(words("A=1 B=1")).unwrap_err().to_string(),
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

#[test]
fn a_secret_is_told_by_its_name_in_any_case() {
    let secret = "STRIPE_KEY openai_api_key dbPassword PGPASSWORD DB_PASS SSHPASS npm_config__authToken GITHUB_PAT \
        JWT_SECRET_2 SIGNING_KEY_BASE64 SECRET_KEY_BASE Django_Secret_Key APIKEY TF_VAR_db_password SESSION_COOKIE \
        TF_TOKEN_app_example_test REDISCLI_AUTH SLACK_WEBHOOK_URL SENTRY_DSN OP_CREDENTIALS AZURE_CONNECTION_STRING";
    let harmless = "TOKENIZERS_PARALLELISM=false MAX_TOKENS=4096 KEYMAP=de-latin1 KEYTIMEOUT=1000 PWD=/a OLDPWD=/b \
        GIT_AUTHOR_NAME=Ada GIT_CONFIG_KEY_0=user.name GPG_KEY=A035C8C19219BA821ECEA86B64E628F8D684696D USE_AUTH=true \
        SSH_KEY=/home/me/id1 TOKEN_FILE=token.txt GIT_ASKPASS=helper XAUTHORITY=cookies AUTH_MODE=oauth BYPASS=local \
        NEXT_PUBLIC_MAPS_KEY=a1b2c3d4e5f6g7h8i9 KMS_KEY_ID=a1b2c3d4e5f6g7h8i9 SONAR_PROJECT_KEY=shop PAD_TOKEN=<pad> \
        PYTHON_KEYRING_BACKEND=keyring.backends.null.Keyring PDO_DSN=sqlite:/a.db WEBHOOK_URL=http://localhost:3000/in";
    let policy = policy("");
    for name in secret.split_whitespace() {
        let filtered = policy.environment.filter(words(&format!("{name}=a1b2c3d4e5f6g7h8i9"))).unwrap();
        assert_eq!((filtered.visible.len(), filtered.secrets), (0, vec![name.to_owned()]));
    }
    for name in ["BW_SESSION", "OP_SESSION_work", "REDISCLI_AUTH", "npm_config__auth"] {
        assert_eq!(
            visible(&policy, &format!("{name}=sunshine XDG_SESSION=plasma")),
            words("XDG_SESSION=plasma")
        );
    }
    for entry in harmless.split_whitespace() {
        assert_eq!(visible(&policy, entry), words(entry), "{entry}");
    }
}

#[test]
fn a_policy_that_lists_a_secret_variable_lets_it_pass() {
    for list in ["allow", "except"] {
        let policy = policy(&format!("env_policy: {{{list}: [STRIPE_KEY, SSH_AUTH_SOCK]}}"));
        let passed = "STRIPE_KEY=sunshine SSH_AUTH_SOCK=/tmp/agent";
        assert_eq!(visible(&policy, &format!("{passed} OTHER_KEY=sunshine")), words(passed));
    }
}
