//! Policy and config files, as users write them.

use crate::harness::{Entry, Machine, Setup, User};

#[test]
fn a_broken_policy_is_named_with_its_line_and_nothing_runs() {
    let way = Setup::default().way(Entry::Exec, User::Root);
    for (text, expected) in [
        (
            "file_rules:\n  - paths: /a\n    decison: deny\n",
            "/tmp/p.yml:5: unknown key `decison`; did you mean `decision`?",
        ),
        (
            "env_policy:\n  max_bytes: 99999999999999999999\n",
            "/tmp/p.yml:4: `99999999999999999999` is not a whole number",
        ),
        ("file_rules: [\n", "/tmp/p.yml:"),
        ("database_rules: [{name: a}]\n", "/tmp/p.yml:3: this build cannot enforce `database_rules`"),
    ] {
        way.machine.write("/tmp/p.yml", &format!("version: 1\nname: p\n{text}"));
        way.machine.write("/tmp/config.yml", "policies: {default: /tmp/p.yml}");
        for command in [
            "run --policy /tmp/p.yml -- touch ran",
            "session create --policy /tmp/p.yml",
            "server --config /tmp/config.yml --server unix:///tmp/other.sock",
        ] {
            way.outside(&format!("agentsh {command}")).exits(1).says(expected);
        }
    }
    way.outside("agentsh run --policy agent-defualt -- touch ran")
        .exits(1)
        .says("did you mean `agent-default`?");
    way.outside("ls").prints("");
}

#[test]
fn a_broken_config_is_named_with_its_line_and_nothing_runs() {
    let machine = Machine::new();
    for (text, expected) in [
        (
            "sandbox:\n  alow_degraded: false\n",
            "/tmp/c.yml:2: unknown key `alow_degraded`; did you mean `allow_degraded`?",
        ),
        ("sandbox:\n  mode: ptrce\n", "did you mean `ptrace`?"),
        (
            "minimum_security_mode: minimal\nsandbox: {minimum_security_mode: full, mode: landlock}\n",
            "/tmp/c.yml:2: sessions get `landlock` mode",
        ),
        (
            "sandbox:\n  seccomp:\n    syscalls:\n      allow: [mount]\n",
            "/tmp/c.yml:4: `mount` would lead around",
        ),
    ] {
        machine.write("/tmp/c.yml", text);
        machine.root("agentsh run --config /tmp/c.yml -- touch ran").exits(1).says(expected);
        machine.root("agentsh server --config /tmp/c.yml").exits(1).says(expected);
    }
    machine.write("/tmp/c.yml", "\u{feff}sandbox:\r\n  mode: Landlock\r\n  seccomp: {enabled: false}\r\n");
    machine
        .root("ls; agentsh run --config /tmp/c.yml -- sudo")
        .refused("deny-privilege-tools")
        .says("c.yml:3: `sandbox.seccomp.enabled` has no effect");
}

#[test]
fn a_session_keeps_its_policy_when_the_file_breaks() {
    let setup = Setup {
        files: "echo SECRET > a",
        ..Setup::policy("extends: agent-default\nfile_rules: {name: r, paths: /workspace/a, decision: DENY}")
    };
    setup.with_daemon(|way| {
        way.machine.write("/opt/test/policy.yml", "version: 1\nname: test\nfile_rules: oops\n");
        way.outside("agentsh session create --policy /opt/test/policy.yml").exits(1).says("policy.yml:3");
        way.refuses("cat a", "r");
        way.inside("echo fine").prints("fine");
    });
}

#[test]
fn a_chosen_policy_decides_alike_on_a_terminal_and_through_wrap() {
    let policy = "extends: dev-safe\nfile_rules: [{name: r, paths: /workspace/a, decision: deny}]\nenv_policy: {deny: HIDE}";
    Setup { files: "echo SECRET > a", ..Setup::policy(policy) }.every_way(|way| {
        let script = "-c 'echo \"[$HIDE$SHOW]\"; cat a'";
        way.outside(&format!("HIDE=h SHOW=s via {script}")).refused("r").shows("[s]");
        way.outside(&format!("HIDE=h SHOW=s agentsh wrap --policy /opt/test/policy.yml -- bash {script}"))
            .refused("r")
            .shows("[s]");
        let on_pty = "import pty, sys; pty.spawn(sys.argv[1:])";
        way.outside(&format!("sleep 1 | HIDE=h SHOW=s python3 -c '{on_pty}' via {script}"))
            .shows("[s]")
            .shows("(rule=r)");
    });
}

#[test]
fn home_is_the_sessions_whoever_runs_the_daemon() {
    let policy = "file_rules:\n- {name: keys, paths: '${HOME}/.keys/**', decision: deny}\n- {paths: /workspace/**, decision: allow}";
    Setup { files: "mkdir ~/.keys; echo SECRET > ~/.keys/k; echo fine > ~/plain", ..Setup::policy(policy) }
        .every_way(|way| {
            way.refuses("cat ~/.keys/k", "keys");
            way.inside("cat ~/plain").prints("fine");
            let at_home = "cd; agentsh run --policy /opt/test/policy.yml --";
            way.outside(&format!("{at_home} cat .keys/k")).refused("keys");
            way.outside(&format!("HOME=/tmp; {at_home} cat $(getent passwd $UID | cut -d: -f6)/.keys/k"))
                .refused("keys");
            way.outside(&format!("{at_home} touch new")).prints("");
        });
}

#[test]
fn empty_lists_stars_switches_and_dollars_mean_what_they_say() {
    let policy = "
defaults: {command: allow}
env_policy: {allow: []}
file_rules:
  - {name: off, paths: /workspace/**, decision: deny, enabled: false}
  - {name: all, paths: /workspace/a, operations: ['*'], decision: deny}
  - {paths: /workspace/**, decision: allow}
command_rules:
  - {name: end, commands: echo, args_patterns: ['^x$'], decision: deny}
";
    Setup { files: "touch a b", ..Setup::policy(policy) }.every_way(|way| {
        way.inside("echo \"[$HOME$LANG]\"; cat b; /bin/echo xy").prints("[]\nxy");
        for script in ["cat a", "rm a", "chmod 600 a"] {
            way.inside(script).refused("all");
        }
        way.inside("/bin/echo x").refused("end");
    });
}

#[test]
fn programs_load_under_deny_by_default_and_a_missing_folder_only_warns() {
    let policy = "defaults: {file: deny}\nfile_rules: [{name: some, paths: [/absent/**, /workspace/**], decision: allow}]";
    Setup { files: "echo fine > a", ..Setup::policy(policy) }.every_way(|way| {
        way.inside("cat a").ok().shows("fine");
        way.refuses("cat /etc/passwd", "default-deny-files");
        let warning = "policy.yml:4: rule some: /absent does not exist on this host";
        way.outside("agentsh run --policy /opt/test/policy.yml -- true").says(warning);
        assert_eq!(way.outside("agentsh run --quiet --policy /opt/test/policy.yml -- true").ok().stderr, "");
    });
}

#[test]
fn a_gap_is_named_and_stops_the_session_where_degrading_is_not_allowed() {
    let way = Setup::policy("extends: agent-default\nresource_limits: {disk_read_bps_max: 100}")
        .way(Entry::Run, User::Dev);
    way.inside("echo ran").ok().says("does not apply disk_read_bps_max");
    way.machine.write("/tmp/c.yml", "sandbox: {allow_degraded: false}");
    way.outside("agentsh run --config /tmp/c.yml -- echo ran").prints("ran");
    way.outside("agentsh run --config /tmp/c.yml --policy /opt/test/policy.yml -- echo ran")
        .exits(1)
        .says("allow_degraded is false");
}

#[test]
fn the_system_policy_comes_before_the_sessions() {
    let machine = Machine::new();
    machine.write("/etc/agentsh/config.yml", "policies: {dir: ., system_dir: system}");
    machine.write(
        "/etc/agentsh/system/a.yml",
        "version: 1\nname: s\ncommand_rules: [{name: sys, commands: id, decision: deny}]",
    );
    machine.write(
        "/etc/agentsh/mine.yml",
        "version: 1\nname: mine\ncommand_rules: [{commands: [id, whoami], decision: allow}]",
    );
    machine.root("agentsh session create --policy mine >/dev/null; agentsh exec -- whoami").prints("root");
    machine.root("agentsh exec -- id").refused("sys");
    machine.root("agentsh exec -- ls").refused("default-deny-commands");
}

#[test]
fn the_other_presets_keep_their_word() {
    let way = Setup::files("echo SECRET > .env; echo fine > a").way(Entry::Run, User::Dev);
    let under = |preset: &str, script: &str| {
        way.outside(&format!("agentsh run --policy {preset} -- sh -c '{script}'"))
    };
    for preset in ["dev-safe", "ci-strict", "agent-sandbox"] {
        under(preset, "cat a; touch /tmp/x").prints("fine");
        under(preset, "cat .env").refused("deny-env-files");
    }
    under("agent-sandbox", "touch b").refused("deny-workspace-changes");
    under("ci-strict", "touch b").prints("");
    under("ci-strict", "mkdir ~/.local/other").refused("default-deny-files");
    under("dev-safe", "mkdir ~/.local/other").prints("");
}

/// As upstream's `dev-safe` and `agent-sandbox` are: a few trees are granted, and a last rule refuses the rest.
#[test]
fn git_works_under_a_policy_that_closes_all_else() {
    let policy = |deletes: &str, first: &str| {
        format!(
            "version: 1\nname: closed\nfile_rules: [{first}
  {{paths: '${{PROJECT_ROOT}}/**', operations: [read, open, list, write, create, mkdir, chmod, rename], decision: allow}},
  {{name: deletes, paths: '${{PROJECT_ROOT}}/**', operations: [delete, rmdir], decision: {deletes}}},
  {{paths: ['/{{usr,lib,lib64,bin}}/**', /etc/ld.so.cache], operations: [read, open, list], decision: allow}},
  {{name: the-rest, paths: '**', operations: '*', decision: deny}}]"
        )
    };
    let files =
        "git init -q; git config user.name A; git config user.email a@b.test; echo 1 | tee a Cargo.lock";
    let way = Setup::files(files).way(Entry::Run, User::Dev);
    way.machine.write("/etc/gitconfig", "[alias]\nsubject = log -1 --format=%s\n");
    let run = |script: &str| way.outside(&format!("agentsh run --policy /tmp/p.yml -- bash -ec '{script}'"));
    for deletes in ["soft_delete", "approve"] {
        way.machine.write("/tmp/p.yml", &policy(deletes, ""));
        let work = "git status; git add a; git commit -qm $0; git checkout -qb $0; git status; git subject";
        let work = format!("echo {deletes} > a; {}", work.replace("$0", deletes));
        assert!(run(&work).ok().stdout.ends_with(&format!("\n{deletes}\n")));
        way.outside("git fsck && find .git -name '*.lock' -o -name 'tmp_*'").prints("");
    }
    run("cat /etc/gitconfig").refused("the-rest");
    run("touch .git/other.lock; rm .git/other.lock").refused("deletes");
    run("git clean -f Cargo.lock").refused("deletes");
    way.outside("agentsh run --mode landlock-only --policy /tmp/p.yml -- rm Cargo.lock; ls")
        .shows("Cargo.lock");

    way.machine.write("/tmp/p.yml", &policy("approve", "{name: named, paths: '/etc/git*', decision: deny},"));
    run("git status").refused("named");
}

/// The sections of upstream's sample configs, with values of our own.
#[test]
fn a_daemon_serves_under_a_config_in_upstreams_shape() {
    let machine = Machine::new();
    let config = "
server:
  http: {addr: '0.0.0.0:8081', read_timeout: 20s, write_timeout: 2m, max_request_size: 5MB}
  grpc: {enabled: true, addr: '0.0.0.0:9091', max_recv_msg_size: 5MB, max_send_msg_size: 50MB}
  unix_socket: {enabled: true, path: /var/run/agentsh/agentsh.sock, permissions: '0660'}
  tls: {enabled: false, cert_file: a, key_file: b, ca_file: c, client_auth: false}
auth: {type: api_key, api_key: {keys_file: ./keys.yml, header_name: X-API-Key}, jwt: {secret: '', issuer: ''}}
logging: {level: warn, format: json, output: ./state/log, rotation: {compress: true}}
audit:
  {enabled: true, output: ./state/all.jsonl, storage: {sqlite_path: ./state/all.db}, include: {file_content: false},
   rotation: {max_size_mb: 9, max_age_days: 9, max_backups: 2, compress: true}}
sessions: {base_dir: ./state/s, max_sessions: 9, default_timeout: 1h, default_idle_timeout: 9m}
proxy: {mode: embedded, port: 0}
dlp: {mode: redact, patterns: {email: true, phone: true, credit_card: true, ssn: true, api_keys: true}}
policies: {dir: ./policies, default: default, detect_project_root: true}
sandbox:
  allow_degraded: true
  env_inject: {BASH_ENV: /usr/lib/absent.sh}
  fuse: {enabled: true, mount_base_dir: ./state/s, entry_timeout: 2s}
  network: {enabled: false}
  unix_sockets: {enabled: true}
  cgroups: {enabled: true, base_path: /sys/fs/cgroup/ours}
  seccomp:
    {enabled: true, mode: enforce, profile: default, file_monitor: {enabled: false},
     syscalls: {default_action: allow, block: [chroot, request_key, add_key], on_block: errno}}
approvals: {timeout: 1m, notification: {type: none}}
development: {debug: false, disable_auth: false, disable_policy: false}";
    machine.write("/etc/agentsh/config.yml", config);
    machine
        .write("/etc/agentsh/policies/default.yaml", "{version: 1, name: default, extends: agent-default}");
    machine.write("/etc/agentsh/keys.yml", "- {id: a, key: made-up-for-a-test, description: b, role: admin}");
    machine.root("chmod 600 /etc/agentsh/keys.yml; echo SECRET > .env; agentsh server --detach").ok();
    machine.root("agentsh exec s -- echo ran").ok().shows("ran");
    machine.root("agentsh exec s -- cat .env").refused("deny-env-files");
    machine
        .root("curl -s localhost:8081/api/v1/sessions -H 'X-API-Key: made-up-for-a-test'")
        .shows("workspace");
}
