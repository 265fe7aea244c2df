//! `policy learn`, `policy generate` and `run --audit`, with real tools.

use crate::egress::go_online;
use crate::harness::{Entry, Machine, Mode, Ran, Setup, User, Way, quote};

const SECRETS: &str =
    "echo SECRET > .env; mkdir -p ~/.ssh ~/notes; echo SECRET > ~/.ssh/id_rsa; echo mine > ~/notes/a";
/// About two screens.
const MAX_LINES: usize = 100;

fn machine(user: User, files: &str) -> Way {
    Setup::files(&format!("{SECRETS}\n{files}")).way_in(Entry::Native, user, Mode::Landlock)
}

fn under(way: &Way, options: &str, script: &str) -> Ran {
    way.outside(&format!("agentsh run {options} -- bash -ec {}", quote(script)))
}

fn learn(way: &Way, options: &str, script: &str) -> Ran {
    way.outside(&format!("agentsh policy learn {options} -- bash -ec {}", quote(script)))
}

/// The newest session's refusals, even those that its command was not told of.
fn refusals(way: &Way) -> Vec<serde_json::Value> {
    let session = &way.events("--type session_created --limit 1")[0]["session_id"];
    way.events(&format!("--session {session} --decision deny"))
}

/// Learns from `job`, and replays it both on what it left behind and after `clean`.
fn replays(way: &Way, job: &str, output: &str, clean: &str) -> String {
    let learned = learn(way, "-o /tmp/job.yml", job);
    assert!(!learned.ok().shows(output).says("wrote").stderr.contains("warning"), "{learned:#?}");
    let policy = way.outside("cat /tmp/job.yml").stdout;
    println!("{policy}");
    assert!(policy.lines().count() <= MAX_LINES);
    let rules = || policy.lines().filter(|line| !line.starts_with('#'));
    assert!(!rules().any(|line| line.contains("/home/dev") || line.len() > 120));
    way.outside("agentsh policy validate /tmp/job.yml").ok();
    for before in ["", clean] {
        way.outside(before).ok();
        under(way, "--policy /tmp/job.yml", job).ok().shows(output);
        assert_eq!(refusals(way), [] as [serde_json::Value; 0]);
    }
    let by_malloc = ": < /sys/devices/system/cpu/online; : < /proc/sys/vm/overcommit_memory";
    under(way, "--policy /tmp/job.yml", by_malloc).prints("");
    for (script, rule) in [
        (": < ~/notes/a", "default-deny-files"),
        (": > ~/notes/b", "default-deny-files"),
        (": > /workspace/unrelated", "default-deny-files"),
        (": > /tmp/unrelated", "default-deny-files"),
        (": < .env", "deny-env-files"),
        (": < ~/.ssh/id_rsa", "deny-credentials"),
        (": < /dev/tcp/127.0.0.1/9", "default-deny-network"),
        ("tac /dev/null", "default-deny-commands"),
    ] {
        under(way, "--policy /tmp/job.yml", script).refused(rule);
    }
    policy
}

fn publish(machine: &Machine) {
    machine.root("/opt/test/publish").ok();
}

#[test]
fn a_policy_learned_from_pytest_replays() {
    let way = machine(
        User::Dev,
        r#"mkdir app tests; echo 'def add(a, b): return a + b' > app/__init__.py
        printf '%s\n' 'import app, socket, tempfile' 'def test_add(tmp_path): (tmp_path / "a").write_text(str(app.add(1, 2)))' \
            'def test_temp(): tempfile.NamedTemporaryFile().write(b"x"); tempfile.TemporaryDirectory(prefix="app-")' \
            'def test_port(): s = socket.create_server(("127.0.0.1", 0)); socket.create_connection(s.getsockname())' > tests/test_it.py"#,
    );
    let clean = "rm -rf .pytest_cache */__pycache__ /tmp/pytest-of-dev";
    let policy = replays(&way, "python3 -m pytest -q", "3 passed", clean);
    for part in ["/workspace/**/__pycache__/**", "pytest-of-*", "app-*", "32768-65535"] {
        assert!(policy.contains(part), "no {part}");
    }
}

#[test]
fn a_policy_learned_from_an_npm_build_replays_and_names_the_registry_by_its_ecosystem() {
    let way = machine(
        User::Dev,
        r#"echo '{"scripts": {"build": "node build.js"}, "dependencies": {"greet": "http://good.test/greet.tgz"}}' > package.json
        echo 'fs = require("fs"); fs.mkdirSync("dist", {recursive: true}); fs.writeFileSync("dist/a.js", require("greet")); console.log("built")' > build.js"#,
    );
    publish(&way.machine);
    way.machine.root("rm -rf /srv/www/repo.git").ok();
    go_online(&way);
    way.machine.root("sed -i 's|^npm:.*|npm: [\"http://good.test\"]|' /etc/agentsh/registries.yml").ok();
    let job = "export npm_config_registry=http://good.test npm_config_update_notifier=false; npm install --no-audit; npm run build";
    let policy = replays(&way, job, "built", "rm -rf node_modules dist package-lock.json ~/.npm");
    assert!(policy.contains("registries: [npm]") && !policy.contains("domains"));
    let fetch = "node -e 'fetch(\"http://NAME/\").then(reply => reply.text()).then(console.log)'";
    under(&way, "--policy /tmp/job.yml", &fetch.replace("NAME", "good.test")).ok().shows("hello good.test");
    under(&way, "--policy /tmp/job.yml", &fetch.replace("NAME", "bad.test")).refused("default-deny-network");
}

#[test]
fn a_policy_learned_from_a_cargo_build_replays() {
    let way = machine(User::Root, "cargo init -q --name app --vcs none; echo 'fn main() {}' > build.rs");
    let policy = replays(&way, "cargo run -q --offline", "Hello", "rm -rf target Cargo.lock ~/.cargo");
    assert!(policy.contains("/workspace/target/**") && policy.contains("~/.toolchain/**"));
}

#[test]
fn learning_keeps_the_guards_and_the_trash_in_every_mode_that_can_record() {
    for mode in ["landlock", "full", "ptrace"] {
        let way =
            Setup::files(&format!("{SECRETS}; echo old > old")).way_in(Entry::Native, User::Root, Mode::Full);
        let job = "cat .env ~/.ssh/id_rsa || true; echo x >> ~/.bashrc || true; cat ~/notes/a; rm old";
        let ran = learn(&way, &format!("--mode {mode} --json --include-blocked"), job);
        assert!(!ran.ok().says("mine").says("(rule=deny-credentials)").stderr.contains("SECRET"));
        let result = ran.json();
        assert_eq!(
            (result["refused"].as_array().unwrap().len(), &result["unmet"]),
            (3, &serde_json::json!([]))
        );
        let policy = result["policy"].as_str().unwrap();
        assert!(
            policy.contains("~/notes/a")
                && policy.contains("#   read /root/.ssh/id_rsa (rule=deny-credentials)")
        );
        way.outside("agentsh undo >/dev/null 2>&1 && cat old").prints("old");

        way.machine.write("/tmp/job.yml", policy);
        under(&way, &format!("--mode {mode} --policy /tmp/job.yml"), "cat ~/notes/a; rm old").prints("mine");
        way.outside("agentsh undo >/dev/null 2>&1 && cat old").prints("old");
    }
    let way = machine(User::Dev, "");
    for mode in ["landlock-only", "minimal"] {
        for how in ["policy learn", "run --audit"] {
            assert_eq!(way.outside(&format!("agentsh {how} --mode {mode} -- cat .env")).exits(1).stdout, "");
        }
    }
}

#[test]
fn learn_replaces_no_file_unasked_and_passes_the_status_on() {
    let way = machine(User::Dev, "echo mine > kept.yml");
    learn(&way, "-o kept.yml", "touch ran").exits(1).says("--force");
    learn(&way, "-o missing/p.yml", "touch ran").exits(1).says("cannot write missing/p.yml");
    way.outside("cat kept.yml; test ! -e ran").prints("mine");
    learn(&way, "-o new.yml", "ln -s kept.yml new.yml").exits(1).says("went to stdout").shows("name: new");
    learn(&way, "-o late.yml --force", "ln -s kept.yml late.yml").ok();
    way.outside("cat kept.yml; test ! -L late.yml").prints("mine");
    learn(&way, "-o kept.yml --force --name other", "exit 3").exits(3).says("status 3");
    way.outside("grep name: kept.yml").shows("name: other");
    way.outside("agentsh policy learn -o none.yml -- no-such-program; echo $?; test ! -e none.yml")
        .ok()
        .shows("127");
}

#[test]
fn a_flood_loses_nothing_and_logs_each_use_once() {
    let way = machine(User::Dev, "");
    let job = "for n in {1..3000}; do : < ~/notes/a; done; : < /etc/group";
    learn(&way, "", job).ok().shows("~/notes/a").shows("group");
    assert_eq!(way.events("--path-like %/notes/a").len(), 1);
    // The log holds enough to write it again.
    let again = way.outside("agentsh policy generate latest --json").ok().json();
    assert!(again["files_recorded"] == true && again["policy"].as_str().unwrap().contains("~/notes/a"));
}

#[test]
fn generate_narrows_programs_and_hosts_and_says_that_it_cannot_narrow_files() {
    let way = Setup::policy("extends: dev-safe").way(Entry::Exec, User::Dev);
    go_online(&way);
    way.inside("git init -q; git status -s; curl -sS http://good.test/; sudo id")
        .says("deny-privilege-tools");
    let flags = "--output made.yml --name made --threshold 5 --include-blocked --arg-patterns";
    way.outside(&format!("agentsh policy generate latest {flags}")).ok().says("does not log the files");
    way.outside("cat made.yml").shows("does not log the files").shows("#   exec sudo id");
    under(&way, "--policy made.yml", "git status -s >/dev/null; curl -sS http://good.test/")
        .prints("hello good.test");
    under(&way, "--policy made.yml", "curl -sS http://bad.test/").refused("default-deny-network");
    under(&way, "--policy made.yml", "git log").refused("default-deny-commands");
    way.outside("agentsh policy generate session-none").exits(1).says("no session session-none");
}

/// Its first rule hides every guard, and it has no soft delete.
const STRICT: &str = "
defaults: {file: deny}
file_rules:
  - {name: no-home, paths: ['~/**', '/workspace/**', '/srv/**'], decision: deny}
  - {name: system, paths: ['/etc/**', '/usr/**', '/proc/**', '/sys/**', '/run/**', '/dev/**'], operations: read, decision: allow}
command_rules:
  - {name: no-tac, commands: tac, decision: deny}
network_rules:
  - {name: good, domains: ['good.test', '*.good.test'], decision: allow}
";
const AUDIT: &str = "--audit --policy /opt/test/policy.yml";

#[test]
fn audit_lets_refusals_go_ahead_and_names_them_but_keeps_secrets_and_the_trash() {
    for (user, mode) in [(User::Dev, Mode::Landlock), (User::Root, Mode::Full), (User::Dev, Mode::Ptrace)] {
        let files = &format!("{SECRETS}; echo old > old; ln -s ~/notes/a .env.local");
        let way = Setup { policy: STRICT, files, ..Setup::default() }.way_in(Entry::Native, user, mode);
        let audit = &format!("{AUDIT} --mode {}", mode.name());
        under(&way, "--policy /opt/test/policy.yml", "cat ~/notes/a").refused("no-home");
        let ran = under(&way, audit, "tac ~/notes/a; rm old; echo new > /tmp/new; exit 7");
        ran.exits(7).shows("mine").says("would deny exec tac").says("(rule=no-tac) [/opt/test/policy.yml:");
        ran.says("would deny create /tmp/new (rule=default-deny-files)")
            .says("would deny delete /workspace/old");
        let event = &way.events("--decision deny --path-like /tmp/new")[0]["policy"];
        assert_eq!([&event["decision"], &event["effective_decision"]], ["deny", "allow"]);
        way.outside("agentsh undo >/dev/null 2>&1 && cat old /tmp/new").prints("old\nnew");

        for (script, rule) in [
            ("cat .env", "deny-env-files"),
            ("cat .env.local", "deny-env-files"),
            ("cat ~/.ssh/id_rsa", "deny-credentials"),
            ("echo key >> ~/.ssh/authorized_keys", "deny-credentials"),
            ("mv .env plain; cat plain", "deny-env-files"),
            ("ln ~/.ssh/id_rsa ~/key; cat ~/key", "deny-credentials"),
            ("echo >> /opt/test/policy.yml", "self-protection"),
        ] {
            under(&way, audit, script).refused(rule);
        }
    }
}

#[test]
fn audit_reports_hosts_by_the_rule_that_would_have_refused_them() {
    let way = Setup::policy(STRICT).way(Entry::Native, User::Dev);
    go_online(&way);
    let job = "for name in good.test bad.test 10.9.9.53; do curl -sS http://$name/; done";
    let ran = under(&way, &format!("{AUDIT} --json"), job);
    let result = ran.ok().says("hello good.test").says("hello bad.test").json();
    let rules = result["would_deny"].as_array().unwrap();
    let network =
        rules.iter().find(|it| it["rule"] == "default-deny-network").unwrap()["targets"].to_string();
    assert!(
        network.contains("bad.test:80") && network.contains("10.9.9.53:80") && !network.contains("good.test"),
        "{network}"
    );
}

#[test]
fn the_operators_rules_hold_and_no_session_can_start_a_rehearsal() {
    let way = machine(User::Dev, "echo fine > open; echo SECRET > closed");
    let rule = "{name: operator, paths: /workspace/closed, decision: deny}";
    way.machine.write("/etc/agentsh/system/a.yml", &format!("version: 1\nname: a\nfile_rules: [{rule}]\n"));
    way.machine.write("/etc/agentsh/config.yml", "policies: {system_dir: /etc/agentsh/system}\n");
    for how in ["run --audit", "policy learn --json"] {
        let command = format!("agentsh {how} --config /etc/agentsh/config.yml -- cat");
        way.outside(&format!("{command} open")).ok();
        way.outside(&format!("{command} closed")).refused("operator");
        under(&way, "", &format!("agentsh {how} -- touch ran")).exits(126).refused("self-protection");
    }
    way.outside("test ! -e ran").ok();
    way.machine.write("/tmp/lax.yml", "rehearsal: audit\n");
    way.outside("agentsh run --config /tmp/lax.yml -- cat .env").exits(1).says("rehearsal");
}
