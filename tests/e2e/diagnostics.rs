//! The diagnostic log: where it goes, and what stays out of it.

use serde_json::Value;

use crate::harness::Machine;

#[test]
fn the_daemon_logs_at_the_level_and_in_the_format_that_it_is_told() {
    let machine = Machine::new();
    let key = format!("ghp_{}", "a1B2c3D4e".repeat(4));
    let log = |variables: &str| {
        machine.root(&format!(
            "rm -f /var/log/agentsh/server.log; {variables} agentsh server & await agentsh session list >/dev/null 2>&1
            agentsh exec {key} -- sh -c 'echo private-words >&2' 2>/dev/null; kill $!; wait; cat /var/log/agentsh/server.log"
        ))
    };
    let config = "logging: {level: debug, format: json, output: /var/log/agentsh/server.log}";
    machine.write("/etc/agentsh/config.yml", config);
    let ran = log("");
    let lines: Vec<Value> = ran.ok().stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let said: Vec<&str> = lines.iter().map(|line| line["message"].as_str().unwrap()).collect();
    assert_eq!(said, ["session started", "command ended", "session ended"]);
    assert!(lines[0]["session"].as_str().unwrap().starts_with("[REDACTED"), "{ran:#?}");
    assert!(!ran.stdout.contains(&key) && !ran.stdout.contains("private-words"), "{ran:#?}");
    assert_eq!(log("AGENTSH_LOG_LEVEL=warn").ok().stdout, "");
    machine
        .root("AGENTSH_LOG_LEVEL=lowd agentsh server")
        .exits(1)
        .says("AGENTSH_LOG_LEVEL: unknown log level");
}

#[test]
fn run_keeps_its_log_off_the_commands_streams() {
    let machine = Machine::new();
    let ran = machine.root("AGENTSH_LOG_LEVEL=debug agentsh run -- sh -c 'echo out; echo err >&2'");
    assert_eq!((ran.stdout.as_str(), ran.stderr.as_str()), ("out\n", "err\n"));
    machine.root("cat /var/lib/agentsh/agentsh.log").shows("session started").shows("command ended");
    machine
        .root("rm /var/lib/agentsh/agentsh.log; agentsh run -- true; test ! -e /var/lib/agentsh/agentsh.log")
        .ok();
}
