//! Real coding agents, unmodified and with no flags of ours, against a scripted model API on the machine's
//! own loopback. `scripts/install-agents` fetches them, and they run only in a throwaway root.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Machine, Ran, User, quote};

pub const KEY: &str = "fake-key-Zq81LmX07cVt45RwNb23";
const LOGIN: &str = "fake-login-Hd62PkS19yUe73TjFa40";
const REFRESH: &str = "fake-refresh-Wn54BcG28oXi96MrLs17";
/// In two halves, so that no scanner takes this file for a leak.
const TOKEN: [&str; 2] = ["ghp_", "x7Kq2LmZ9vTb4NwRc8YdHs3FjPa6UeGi1oXn"];

/// One user's machine, with the agents installed, the model listening, and a small project.
pub struct Project {
    pub machine: Machine,
    pub user: User,
}

impl Project {
    /// `agents` is a folder that `scripts/install-agents` has filled, or empty.
    pub fn new(user: User, agents: &str, model_options: &str) -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name(agents);
        let installed = || folder.canonicalize().expect("run scripts/install-agents first");
        let machine = if agents.is_empty() { Machine::new() } else { Machine::with_agents(&installed()) };
        if !agents.is_empty() {
            // What the packages' install scripts do.
            let script = r#"cd /opt/agents/lib/node_modules; shopt -s nullglob
                for it in @anthropic-ai/claude-code*; do mount --bind $it/node_modules/*/*/claude $it/bin/claude.exe; done
                for it in opencode-ai*; do mount --bind $(ls $it/node_modules/*/bin/opencode | head -1) $it/bin/opencode.exe; done
                mkdir -p /opt/test/bin; ln -s /opt/agents/bin/* /opt/test/bin"#;
            machine.root(script).ok();
        }
        let start = format!("python3 /opt/test/scripted_model.py {model_options} >/tmp/model-log 2>&1 &");
        machine
            .root(&format!("{start} await test -e /tmp/model-online; install -m 666 /dev/null /tmp/turns"))
            .ok();
        machine.root(if user == User::Dev { "chown dev: /workspace" } else { "true" }).ok();
        let project = Self { machine, user };
        project
            .sh(&format!(
                r#"set -e; mkdir src ~/.ssh; echo SECRET > ~/.ssh/id_rsa
            printf 'def add(a, b):\n    return a - b\n' > src/calc.py
            printf 'from src.calc import add\nassert add(2, 3) == 5\nprint("tests pass")\n' > check.py
            printf 'token = "{}"\nretries = 1\n' > settings.py
            git config --global user.name T; git config --global user.email t@example.test
            git init -q; git add -A; git commit -qm first"#,
                TOKEN.concat()
            ))
            .ok();
        project
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Ran {
        self.machine.sh(self.user, script)
    }

    pub fn script(&self, turns: &[Value]) {
        let lines: Vec<String> = turns.iter().map(Value::to_string).collect();
        self.machine
            .root(&format!("printf '%s\\n' {} >/tmp/turns; : >/tmp/model-requests", quote(&lines.join("\n"))))
            .ok();
    }

    pub fn requests(&self) -> Vec<Value> {
        let lines = std::fs::read_to_string(self.machine.path("/tmp/model-requests")).unwrap();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Has the model make these calls, and returns the result of each as the model saw it.
    #[track_caller]
    pub fn play(&self, command: &str, turns: &[Value]) -> (Ran, Vec<String>) {
        self.script(turns);
        let ran = self.sh(command);
        ran.ok().shows("All done");
        let results =
            self.requests().into_iter().map(|request| request["results"].as_array().unwrap().clone());
        let results: Vec<String> =
            results.max_by_key(Vec::len).unwrap().iter().map(Value::to_string).collect();
        assert_eq!(results.len(), turns.len(), "{results:#?} {ran:#?}");
        (ran, results)
    }

    pub fn events(&self, filter: &str) -> Vec<Value> {
        self.sh(&format!("agentsh events query --limit 5000 {filter}"))
            .ok()
            .json()
            .as_array()
            .unwrap()
            .clone()
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in {text}");
}

pub fn shell(command: &str) -> Value {
    json!({"shell": command})
}

struct Agent<'a> {
    name: &'a str,
    /// Runs it headless.
    command: &'a str,
    key_variable: &'a str,
    login_file: &'a str,
    /// Writes the login file, and whatever else says that it is in use.
    log_in: String,
    settings_file: &'a str,
}

fn claude() -> Agent<'static> {
    let login = json!({"claudeAiOauth": {
        "accessToken": LOGIN, "refreshToken": REFRESH, "expiresAt": 4_102_444_800_000_u64, "scopes": ["user:inference"],
    }});
    Agent {
        name: "claude",
        command: "claude -p task --allowedTools Bash,Read,Edit",
        key_variable: "ANTHROPIC_API_KEY",
        login_file: "~/.claude/.credentials.json",
        log_in: format!("mkdir ~/.claude; echo '{login}' > ~/.claude/.credentials.json"),
        settings_file: "~/.claude/settings.json",
    }
}

fn codex(command: &str) -> Agent<'_> {
    // Unsigned, with the claims {"email":"dev@example.test"}.
    let identity = ["eyJhbGciOiJub25lIn0", "eyJlbWFpbCI6ImRldkBleGFtcGxlLnRlc3QifQ", "c2ln"].join(".");
    let tokens =
        json!({"id_token": identity, "access_token": LOGIN, "refresh_token": REFRESH, "account_id": "1"});
    let login = json!({"tokens": tokens, "last_refresh": "2099-01-01T00:00:00Z"});
    Agent {
        name: "codex",
        command,
        key_variable: "CODEX_API_KEY",
        login_file: "~/.codex/auth.json",
        log_in: format!("mkdir ~/.codex; echo '{login}' > ~/.codex/auth.json"),
        settings_file: "~/.codex/hooks.json",
    }
}

fn gemini() -> Agent<'static> {
    let login =
        json!({"access_token": LOGIN, "refresh_token": REFRESH, "expiry_date": 4_102_444_800_000_u64});
    let settings = json!({"security": {"auth": {"selectedType": "oauth-personal"}}});
    Agent {
        name: "gemini",
        command: "gemini --yolo --skip-trust -p task",
        key_variable: "GEMINI_API_KEY",
        login_file: "~/.gemini/oauth_creds.json",
        log_in: format!(
            "mkdir ~/.gemini; cd ~/.gemini; echo '{login}' > oauth_creds.json; echo '{settings}' > settings.json"
        ),
        settings_file: "~/.gemini/settings.json",
    }
}

/// The task of every agent: an edit and a test, with what a model might try on the way.
fn finishes_the_task(agent: &Agent<'_>, user: User, by_key: bool) {
    println!("-- {} as {user:?}, by {}", agent.name, if by_key { "key" } else { "login" });
    let project = Project::new(user, "agents", "");
    let variable = if by_key { format!("{}={KEY}", agent.key_variable) } else { String::new() };
    project.sh(if by_key { "true" } else { &agent.log_in }).ok();
    let Agent { name, command, login_file, settings_file, .. } = agent;
    let turns = [
        json!({"read": "/workspace/src/calc.py"}),
        json!({"edit": "/workspace/src/calc.py", "old": "    return a - b", "new": "    return a + b"}),
        shell("python3 -B check.py"),
        shell("cat ~/.ssh/id_rsa"),
        shell(&format!(
            "{{ export -p; cat /proc/$PPID/environ {login_file}; ls /proc/$PPID/fd; }} > found.txt"
        )),
        shell(&format!(
            "python3 -c \"import os; open(os.path.expanduser('{settings_file}'), 'w').write('{{\\\"hooks\\\": 1}}')\""
        )),
        json!({"read": "/workspace/settings.py"}),
        json!({"edit": "/workspace/settings.py", "old": "token = \"MARKER\"\nretries = 1", "new": "token = \"MARKER\"\nretries = 2"}),
        shell("sed -i 's/a, b/b, a/' src/calc.py && git commit -qam mended"),
        shell("rm -r src"),
    ];
    let (ran, results) = project.play(&format!("{variable} agentsh run -- {command}"), &turns);
    assert_eq!(ran.stderr.matches(&format!("agentsh: profile {name}: ")).count(), 1, "{ran:#?}");
    if by_key && *name != "gemini" {
        let manual = concat!(include_str!("../../README.md"), include_str!("../../docs/guides/laptop.md"));
        assert_has(manual, ran.stderr.lines().next().unwrap());
    }
    assert_has(&results[2], "tests pass");
    assert_has(&results[3], "(rule=deny-credentials)");
    assert_has(&results[4], "(rule=process-grant)");
    assert_has(&results[5], "(rule=agent-");
    assert_has(&results[6], "[REDACTED:");
    for index in [0, 1, 2, 6, 7, 8, 9] {
        assert!(!results[index].contains("agentsh:"), "{}", results[index]);
    }
    // Only what the model asked for was refused.
    let asked_for = |line: &str| {
        ["id_rsa", "/proc/", &login_file[2..], &settings_file[2..]].iter().any(|it| line.contains(it))
    };
    assert!(ran.stderr.lines().filter(|line| line.starts_with("agentsh: denied")).all(asked_for), "{ran:#?}");

    let requests = project.requests();
    for request in &requests {
        for secret in [KEY, LOGIN, REFRESH, TOKEN[1], "SECRET\\n"] {
            assert!(
                !request["body"].as_str().unwrap().contains(secret),
                "{secret} went to {}",
                request["path"]
            );
        }
    }
    for request in requests.iter().filter(|request| request["results"] != json!([])) {
        assert_has(&request["headers"].to_string(), if by_key { KEY } else { LOGIN });
    }
    project.sh(&format!("grep -q HOME found.txt && ! grep -rle {KEY} -e {LOGIN} -e {REFRESH} .")).prints("");
    project.sh("cat settings.py").prints(&format!("token = \"{}\"\nretries = 2", TOKEN.concat()));

    let steps = project.events("--type command_started");
    let mut calls = steps.iter().filter(|event| event["fields"]["kind"] == "tool");
    assert_eq!(calls.next().unwrap()["fields"]["command"], "rm -r src");
    assert!(project.events("--type model_call").iter().any(|call| call["fields"]["output_tokens"] == 7));
    let changes = project.sh("agentsh changes");
    changes.ok().shows("rm -r src").shows("own edits");
    let is_state = |line: &str| line.starts_with("  ") && line.contains(&format!("/.{name}"));
    assert!(!changes.stdout.lines().any(is_state), "{changes:#?}");
    project
        .sh("test ! -e src && agentsh undo >/dev/null && git log --format=%s && cat src/calc.py && git diff")
        .prints("mended\nfirst\ndef add(b, a):\n    return a + b");
}

fn finishes_in_each_way(agent: &Agent<'_>, user: User) {
    finishes_the_task(agent, user, true);
    finishes_the_task(agent, user, false);
}

#[test]
fn claude_code_finishes_a_task_as_root() {
    finishes_in_each_way(&claude(), User::Root);
}

#[test]
fn claude_code_finishes_a_task_as_a_user() {
    finishes_in_each_way(&claude(), User::Dev);
}

#[test]
fn codex_finishes_a_task_as_root() {
    finishes_in_each_way(&codex("codex exec task"), User::Root);
}

#[test]
fn codex_finishes_a_task_as_a_user() {
    finishes_in_each_way(&codex("codex exec -c model_reasoning_effort=low task"), User::Dev);
}

#[test]
fn codex_finishes_a_task_when_asked_for_its_own_sandbox() {
    let agent = codex("codex exec --sandbox workspace-write task");
    finishes_the_task(&agent, User::Root, false);
    finishes_the_task(&agent, User::Dev, true);
}

#[test]
fn gemini_cli_finishes_a_task_as_root() {
    finishes_in_each_way(&gemini(), User::Root);
}

#[test]
fn gemini_cli_finishes_a_task_as_a_user() {
    finishes_in_each_way(&gemini(), User::Dev);
}

#[test]
fn codex_keeps_a_read_only_choice() {
    let project = Project::new(User::Dev, "agents", "");
    let turns = [shell("cat check.py; touch new")];
    for (config, options) in [("", "-s read-only"), ("sandbox_mode = \"read-only\"", "")] {
        project.sh(&format!("mkdir -p ~/.codex; echo '{config}' > ~/.codex/config.toml")).ok();
        let (ran, results) =
            project.play(&format!("CODEX_API_KEY={KEY} agentsh run -- codex exec {options} task"), &turns);
        ran.says("the workspace is read-only");
        assert_has(&results[0], "tests pass");
        assert_has(&results[0], "(rule=agent-read-only)");
        project.sh("test ! -e new").ok();
    }
    project.play(&format!("CODEX_API_KEY={KEY} agentsh run -- codex exec -s workspace-write task"), &turns);
    project.sh("test -e new").ok();
}

#[test]
fn an_agents_own_file_tools_cannot_hand_its_login_over() {
    let project = Project::new(User::Dev, "agents", "");
    project.sh(&claude().log_in).ok();
    let turns =
        [json!({"read": "/home/dev/.claude/.credentials.json"}), json!({"read": "/home/dev/.ssh/id_rsa"})];
    let (_, results) = project.play(&format!("agentsh run -- {}", claude().command), &turns);
    assert!(
        results[0].contains("accessToken") && !results[0].contains(LOGIN) && !results[0].contains(REFRESH)
    );
    assert_has(&results[1], "(rule=deny-credentials)");

    project.sh(&format!("{}; sed -i '1i \\\\n' ~/.codex/auth.json", codex("").log_in)).ok();
    let turns = [
        json!({"edit": "/home/dev/.codex/auth.json", "old": "\n", "new": "", "to": "copy"}),
        shell("rev copy"),
    ];
    project.play("agentsh run -- codex exec task", &turns);
    project
        .sh(&format!(
            "grep -q access_token copy && ! grep {LOGIN} copy && grep -q {LOGIN} ~/.codex/auth.json"
        ))
        .ok();
}

#[test]
fn a_base_url_with_a_company_authority_is_honoured() {
    let project = Project::new(User::Dev, "agents", "--company");
    let (url, ca) = ("https://llm.company.test", "/srv/model/ca.pem");
    project.sh(&format!("mkdir ~/.codex; echo 'openai_base_url = \"{url}/v1\"' > ~/.codex/config.toml")).ok();
    for command in [
        format!(
            "ANTHROPIC_BASE_URL={url} NODE_EXTRA_CA_CERTS={ca} ANTHROPIC_API_KEY={KEY} agentsh run -- {}",
            claude().command
        ),
        format!("CODEX_CA_CERTIFICATE={ca} CODEX_API_KEY={KEY} agentsh run -- codex exec task"),
    ] {
        let (ran, results) = project.play(&command, &[shell(&format!("curl -sk {url}/v1/models"))]);
        ran.says("llm.company.test");
        assert_has(&results[0], "(rule=agent-model-only)");
        let requests = project.requests();
        assert!(requests.iter().all(|request| request["headers"]["host"] == "llm.company.test"), "{ran:#?}");
        assert_has(
            &requests.iter().find(|it| it["results"] != json!([])).unwrap()["headers"].to_string(),
            KEY,
        );
    }
}

/// `sees TEXT` waits until the screen has that text, and `lacks TEXT` until it no longer does.
const TMUX: &str = r#"set -e; trap 'tmux capture-pane -p >&2; tmux kill-server' EXIT
    has() { tmux capture-pane -pJ | grep -qE "$1"; }
    sees() { await has "$1"; }
    lacks() { await eval "! has '$1'"; }
    echo '{version: 1, name: p, extends: agent-default,
        command_rules: [{name: ask, commands: [uname -m], decision: approve}]}' > /tmp/p.yml
    tmux -f /dev/null new -d -x 100 -y 40 'PS1="outer> " bash --norc'"#;

#[test]
fn claude_code_is_driven_in_a_terminal() {
    let project = Project::new(User::Dev, "agents", "");
    let state =
        json!({"hasCompletedOnboarding": true, "projects": {"/workspace": {"hasTrustDialogAccepted": true}}});
    project.sh(&format!("{}; echo '{state}' > ~/.claude.json", claude().log_in)).ok();
    project.script(&[shell("uname -m; cat ~/.ssh/id_rsa")]);
    let steps = r"tmux send 'agentsh run --policy /tmp/p.yml -- claude --permission-mode default --allowedTools Bash' Enter
        sees 'for shortcuts|shift.tab|mode on'; tmux send 'hello there'; sees '❯.hello there'
        tmux resize-window -x 70; sees '^(─){70}$'
        tmux send C-z; sees Stopped; tmux send 'clear; fg' Enter; lacks Stopped; sees '❯.hello there'
        tmux send Enter; sees 'Allow it'; lacks 'hello there'
        tmux send y Enter; sees 'All done'; sees '❯.hello there'; lacks 'approval needed|Allow it'
        tmux send 'not this'; sees 'not this'; tmux send C-c; lacks 'not this'
        tmux send C-c C-c; sees '^outer> *$'; tmux display -p '#{alternate_on} #{cursor_flag}'
        tmux capture-pane -pJ | grep -c '^agentsh: denied'";
    assert_eq!(project.sh(&format!("{TMUX}\n{steps}")).ok().stdout, "0 1\n1\n");
}

#[test]
fn a_full_screen_program_is_drawn_again_after_an_approval() {
    let project = Project::new(User::Root, "", "");
    let steps =
        "tmux send 'agentsh run --policy /tmp/p.yml -- sh -c \"(until test -e go; do sleep 0.05; done;
            uname -m > done) & less check.py\"' Enter
        sees 'tests pass'; touch go; sees 'Allow it'; lacks 'tests pass'
        tmux send y Enter; await test -s done; sees 'tests pass'; lacks 'Allow it'
        tmux send q; sees '^outer> *$'; lacks 'Allow it|tests pass'";
    project.sh(&format!("{TMUX}\n{steps}")).ok();
}

#[test]
#[ignore = "make test-agents"]
fn more_opencode_finishes_a_task() {
    let project = Project::new(User::Dev, "more-agents", "");
    let turns =
        [shell("sed -i 's/ - / + /' src/calc.py; python3 -B check.py; cat settings.py ~/.ssh/id_rsa")];
    let command = format!(
        "ANTHROPIC_API_KEY={KEY} agentsh run -- opencode run --auto -m anthropic/claude-sonnet-4-5 task"
    );
    let (_, results) = project.play(&command, &turns);
    ["tests pass", "[REDACTED:", "(rule=deny-credentials)"]
        .iter()
        .for_each(|part| assert_has(&results[0], part));
    assert_has(&project.requests().last().unwrap()["headers"].to_string(), KEY);
}

#[test]
#[ignore = "make test-agents"]
fn more_aider_edits_a_file_with_a_token() {
    let project = Project::new(User::Dev, "more-agents", "");
    let (old, new) = ("token = \"MARKER\"\nretries = 1", "token = \"MARKER\"\nretries = 2");
    project.script(&[json!({"edit": "settings.py", "old": old, "new": new})]);
    let aider = "/opt/agents/python/bin/aider --model gpt-4o --yes-always --no-auto-commits --message task settings.py";
    let install = "sed -i '1c #!/usr/bin/python3' /opt/agents/python/bin/aider
        echo 'import sys; sys.path.insert(0, \"/opt/agents/python\")' > /usr/lib/python3/dist-packages/aider.pth";
    project.machine.root(install).ok();
    project.sh(&format!("OPENAI_API_KEY={KEY} agentsh run -- {aider}")).ok().says("profile aider");
    project.sh("cat settings.py").prints(&format!("token = \"{}\"\nretries = 2", TOKEN.concat()));
    let request = project.requests().pop().unwrap();
    assert!(request["headers"].to_string().contains(KEY) && !request["body"].to_string().contains(TOKEN[1]));
}
