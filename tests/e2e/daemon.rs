//! Sessions, `exec` and the daemon's life.

use serde_json::json;

use crate::harness::{Entry, Machine, Setup, User};

#[test]
fn sessions_are_created_listed_and_destroyed_by_their_owner_alone() {
    let way = Setup::default().way(Entry::Exec, User::Dev);
    let roots = way.machine.root("agentsh session create --json --policy ci-strict").json();
    assert_eq!([&roots["policy"], &roots["state"], &roots["cwd"]], ["ci-strict", "ready", "/workspace"]);
    assert_eq!(roots["layers"], json!(["seccomp", "proxy", "landlock", "fuse", "dlp"]));
    let id = roots["id"].as_str().unwrap();
    for command in ["info", "destroy"] {
        way.outside(&format!("agentsh session {command} {id}")).exits(1).says("session not found");
    }
    way.outside(&format!("agentsh exec {id} -- id -u")).exits(1);
    let own = way.outside("agentsh session list").json();
    assert_eq!(own.as_array().unwrap().len(), 1);

    way.outside("agentsh exec taken -- true").ok();
    way.machine.root("agentsh exec taken -- true").exits(1).says("exists already");

    way.inside("sleep 771 >/dev/null 2>&1 &").ok();
    way.outside(&format!(
        "await pgrep -x sleep >/dev/null; agentsh session destroy {}; ! pgrep -fx 'sleep 771'",
        own[0]["id"]
    ))
    .prints("ok");
    way.machine.root(&format!("agentsh exec {id} -- id -u")).prints("0");
}

#[test]
fn the_json_envelope_tells_outcomes_apart() {
    let machine = Machine::new();
    let exec = |arguments: &str, code: i32| {
        machine.root(&format!("agentsh exec --output json s {arguments}")).exits(code).json()
    };

    let failed = exec("-- sh -c 'echo out; echo err >&2; exit 3'", 3);
    assert_eq!(
        [&failed["result"]["stdout"], &failed["result"]["stderr"], &failed["guidance"]["status"]],
        ["out\n", "err\n", "failed"]
    );
    assert_eq!((&failed["result"]["exit_code"], &failed["result"]["error"]), (&json!(3), &json!(null)));

    let denied = exec("-- sudo id", 126);
    assert_eq!(
        [&denied["result"]["error"]["code"], &denied["result"]["error"]["policy_rule"]],
        ["E_POLICY_DENIED", "deny-privilege-tools"]
    );
    assert_eq!(denied["events"]["blocked_operations"][0]["argv"], json!(["sudo", "id"]));
    assert_eq!(exec("--events none -- sudo id", 126)["events"]["blocked_operations"], json!([]));

    assert_eq!(exec("-- absent", 127)["result"]["error"]["code"], "E_COMMAND_FAILED");
    assert!(
        exec("--timeout 100ms -- sleep 100", 124)["result"]["stderr"]
            .as_str()
            .unwrap()
            .contains("command timed out")
    );
    exec(r#"--json '{"command": "pwd", "working_dir": "/etc"}'"#, 2);
    let given = exec(
        r#"--json '{"command": "sh", "args": ["-c", "cat; echo $A"], "stdin": "in ", "env": {"A": "b"}}'"#,
        0,
    );
    assert_eq!(given["result"]["stdout"], "in b\n");

    let long = exec("-- head -c 3000000 /dev/zero", 0);
    assert_eq!(long["result"]["stdout"].as_str().unwrap().len(), 3_000_000);
    assert!(long["result"]["stdout_truncated"].is_null());
}

#[test]
fn cd_and_export_last_for_the_session() {
    let machine = Machine::new();
    machine.root("mkdir sub; for line in 'cd sub' 'export A=1 B=2' 'unset B'; do agentsh exec s -- $line; done; agentsh exec s -- sh -c 'echo $PWD $A$B'").prints("/workspace/sub 1");
    machine.root("AGENTSH_NO_AUTO=1 agentsh exec t -- true").exits(1).says("session not found");
}

#[test]
fn kill_ends_a_running_command() {
    let machine = Machine::new();
    let ran = machine.root(
        "agentsh exec s -- sh -c 'sleep 771 & touch up; wait' & await test -e up
        agentsh kill s $(agentsh session info s | grep -o 'cmd-[0-9a-f-]*'); wait $!; echo $?; ! pgrep -fx 'sleep 771'",
    );
    assert_eq!(ran.ok().says("command killed").stdout, "ok\n143\n");
}

#[test]
fn shells_that_start_together_share_one_daemon_and_one_session() {
    let machine = Machine::new();
    machine.install_shim("--force");
    machine
        .root("{ for n in 1 2 3 4 5 6; do sh -c 'echo up' 5>&1 & done; } | cat")
        .prints(&["up"; 6].join("\n"));
    machine.root("await eval '[ $(pgrep -cx agentsh) = 1 ]'; pgrep -cx agentsh-warden").prints("1");
}

#[test]
fn with_the_daemon_down_nothing_runs_unsupervised() {
    let way = Setup::default().way(Entry::Shim, User::Dev);
    let id = way.outside("agentsh session list").json()[0]["id"].to_string();
    way.machine.root("kill $(ps -o ppid= -C agentsh-warden); await eval '! pgrep agentsh >/dev/null'").ok();
    way.inside("touch ran").exits(126).says("is not running");
    way.machine.root("sh -c 'echo root starts it'").prints("root starts it");
    way.outside("AGENTSH_SESSION_ID=absent sh -c 'touch ran'").exits(126).says("session not found");
    way.outside(&format!("AGENTSH_SESSION_ID={id} sh -c ls")).prints("");
}

#[test]
fn an_ordinary_user_can_run_a_daemon_of_their_own() {
    let way = Setup::files("echo SECRET > .env").way(Entry::Native, User::Dev);
    way.outside("agentsh exec s -- id -un").prints("dev");
    way.outside("agentsh exec s -- cat .env").refused("deny-env-files");
}

#[test]
fn commands_leave_no_descriptors_or_processes_behind() {
    let way = Setup::default().way(Entry::Shim, User::Root);
    let held = "echo $(ls /proc/$(pgrep -ox agentsh)/fd | wc -l) $(pgrep -c agentsh)";
    let ran = way.outside(&format!(
        "batch() {{ for n in $(seq 100); do sh -c 'echo x; cat /etc/shadow' >/tmp/out 2>&1; done; sleep 0.3; {held}; }}; batch; batch"
    ));
    let counts: Vec<i32> = ran.stdout.split_whitespace().map(|word| word.parse().unwrap()).collect();
    assert!(counts[2] <= counts[0] + 2 && counts[3] <= counts[1] + 1, "{counts:?}");
}

#[test]
fn detect_proves_the_layers_and_keeps_stderr_empty() {
    let machine = Machine::new();
    for user in [User::Root, User::Dev] {
        let ran = machine.sh(user, "agentsh detect --output json");
        assert_eq!((ran.ok().stderr.as_str(), &ran.json()["security_mode"]), ("", &json!("full")));
        assert_eq!(ran.json()["capabilities"]["landlock"], true);
    }
    // In a session the listener is taken, so no trial can pass.
    machine.root("agentsh run --quiet -- agentsh detect -o yaml").ok().shows("security_mode: minimal");
}

#[test]
fn a_daemon_does_without_the_default_port_but_not_without_its_own() {
    let machine = Machine::new();
    machine.root("python3 -m http.server -b 127.0.0.1 18080 >/dev/null 2>&1 & await curl -so /dev/null localhost:18080").ok();
    for (address, cause) in [
        ("127.0.0.1:18080", "cannot listen at 127.0.0.1:18080"),
        ("0.0.0.0:18081", "needs `auth.type: api_key`"),
    ] {
        machine.write("/tmp/config.yml", &format!("server: {{http: {{addr: '{address}'}}}}"));
        machine.root("agentsh server --config /tmp/config.yml").exits(1).says(cause);
    }
    machine.root("agentsh exec s -- echo up").prints("up");
}

#[test]
fn a_daemon_started_from_a_stub_follows_the_config_that_comes_later() {
    let machine = Machine::new();
    let stub = "policies: {dir: /etc/agentsh, default: agent_default}\nworkspace: $PLACE";
    machine.write("/etc/agentsh/config.yml", stub);
    machine
        .root("PLACE=/srv agentsh server --detach; curl -sf localhost:18080/health")
        .shows("ok")
        .says("the preset `agent-default`");
    machine.root("curl -sX POST localhost:18080/api/v1/sessions").shows(r#""workspace":"/srv""#);

    machine.write("/etc/agentsh/policy.yml", "version: 1\nname: later\nextends: agent-default");
    machine.write("/etc/agentsh/config.yml", "sandbox: {env_injetc: {A: b}}");
    machine.root("agentsh session create").exits(1).says("did you mean `env_inject`");
    machine.write(
        "/etc/agentsh/config.yml",
        "policies: {dir: /etc/agentsh, default: policy}\nsandbox: {env_inject: {A: b}}\naudit: {output: /var/log/events.jsonl}",
    );
    assert_eq!(machine.root("agentsh session create --json").json()["policy"], "later");
    machine
        .root("agentsh exec -- sh -c 'echo $A'; await grep -q command_finished /var/log/events.jsonl")
        .prints("b");
    machine.root("curl -s localhost:18080/metrics").shows("agentsh_audit_sink_sent_total");
}

#[test]
fn a_session_resumes_under_its_own_policy_after_a_timeout_and_not_at_all_once_it_is_destroyed() {
    let machine = Machine::new();
    machine.write("/etc/agentsh/config.yml", "sessions: {idle_timeout: 1s}");
    machine.root("agentsh exec busy -- sh -c 'sleep 771 >/dev/null 2>&1 &'").ok();
    let id = machine.root("agentsh session create --json --policy ci-strict").json()["id"].to_string();
    let ended = |id: &str| format!("await eval '! agentsh session info {id} >/dev/null 2>&1'");
    machine
        .root(&format!("{}; agentsh events query --type session_expired", ended(&id)))
        .shows("idle timeout");
    machine.root("agentsh session info busy").ok();

    machine.write("/etc/agentsh/config.yml", "sessions: {default_timeout: 3s}");
    machine.root(&format!("agentsh exec {id} -- sleep 772")).exits(137);
    let created = machine.root(&format!("agentsh events query --session {id} --type session_created")).json();
    assert_eq!([&created[0]["fields"]["policy"], &created[1]["fields"]["policy"]], ["ci-strict"; 2]);

    machine.root(&format!("agentsh session destroy {id}")).ok();
    machine.root(&format!("agentsh exec {id} -- touch ran")).exits(1).says("session not found");
    machine.root("ls").prints("");
}

#[test]
fn the_audit_key_signs_the_log_and_stays_out_of_commands() {
    let machine = Machine::new();
    machine.write("/tmp/config.yml", "audit: {output: /var/log/signed.jsonl, integrity: {key_env: SIGNING}}");
    machine
        .root(
            "export SIGNING=$(cat /proc/sys/kernel/random/uuid) OTHER=seen AGENTSH_CONFIG=/tmp/config.yml
            agentsh run -- sh -c 'echo $SIGNING$OTHER'; await agentsh audit verify /var/log/signed.jsonl | cut -c-3",
        )
        .prints("seen\nok:");
}
