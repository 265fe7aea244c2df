//! What a caller is told: nothing of harmless probes, and last of all what explains a failure.

use crate::harness::{Entry, Ran, Setup, User};

fn last_line(ran: &Ran) -> &str {
    ran.stderr.lines().last().unwrap_or_default()
}

#[test]
fn a_harmless_probe_is_only_logged() {
    Setup::default().every_way(|way| {
        let probes = "ps aux > /dev/null; perl -e '@entry = getpwuid(0)'; python3 -c 'open(\"/_tmp_12_ab\", \"w\")' 2> /dev/null";
        way.inside(&format!("{probes}; test -w /etc; echo done")).prints("done");
        let failed = way.inside(&format!("{probes}; test -w /etc; ls nothing"));
        assert_eq!(failed.exits(2).stderr.lines().count(), 1, "{failed:#?}");
        if way.user == User::Root {
            assert!(way.events("--decision deny").iter().any(|event| event["path"] == "/etc/shadow"));
            way.refuses("cat /etc/shadow", "deny-shadow");
        }
    });
}

#[test]
fn the_latest_refusal_comes_last_and_says_what_is_allowed() {
    Setup::default().every_way(|way| {
        way.machine.root("mkdir -m 777 /srv/open").ok();
        let ran = way.inside("for n in $(seq 30); do : > /srv/open/$n; done 2> /dev/null");
        assert!(last_line(&ran).contains("denied create /srv/open/30 "), "{ran:#?}");
        ran.says("The session may write in ").says("/workspace").says("/tmp").says("agentsh why");
        let ran = way.inside("touch /srv/open/a; printenv; touch /srv/open/a");
        assert!(last_line(&ran).contains("/srv/open/a"), "{ran:#?}");
    });
    let policy = "network_rules: [{domains: [good.test, '*.good.test'], decision: allow}]";
    let way = Setup::policy(policy).way(Entry::Run, User::Dev);
    way.inside("curl -sS http://bad.test").says("The session may connect to good.test, *.good.test");
}

#[test]
fn a_failure_that_no_refused_call_explains_gets_a_line() {
    let files = "mkdir -p d/DEBIAN; printf 'Package: x\\nVersion: 1\\nArchitecture: all\\nMaintainer: a\\nDescription: b\\n' > d/DEBIAN/control
        dpkg-deb -b d x.deb";
    for entry in [Entry::Run, Entry::Exec] {
        let way = Setup::files(files).way(entry, User::Root);
        way.inside("PATH=$PATH:/sbin dpkg -i x.deb")
            .refused("default-deny-files")
            .says("denied create /var/lib/dpkg");
        for call in
            ["socket.sethostname(socket.gethostname())", "socket.socket(socket.AF_PACKET, socket.SOCK_RAW)"]
        {
            way.python(&format!("import os, socket; {call}")).refused("no-capabilities");
        }
        assert_eq!(way.inside("echo Operation not permitted; exit 1").stderr, "");
    }
}

#[test]
fn run_names_what_it_ends_in_the_background() {
    for user in [User::Root, User::Dev] {
        let way = Setup::default().way(Entry::Run, user);
        let ran = way.inside("sleep 100 & until grep -q sleep /proc/$!/comm; do :; done");
        assert!(
            last_line(ran.ok()).starts_with("agentsh: still running in the background")
                && ran.stderr.contains("sleep")
        );
        way.inside("sleep 0.1 & wait").prints("");
    }
}

#[test]
fn why_works_inside_a_session() {
    Setup::default().every_way(|way| {
        way.machine.root("mkdir -m 777 /srv/open").ok();
        let ran = way.inside("touch /srv/open/a; agentsh why");
        ran.ok().shows("denied create /srv/open/a").shows("extends: agent-default");
        assert_eq!(ran.stderr.matches("agentsh:").count(), 1, "{ran:#?}");
    });
}

#[test]
fn a_name_in_a_denial_cannot_turn_the_line_around() {
    let way = Setup::default().way(Entry::Run, User::Dev);
    way.machine.root("mkdir -m 777 /srv/open").ok();
    let ran = way.python("open('/srv/open/é\\u202egpj.\\x1b[2J', 'w')");
    let line = last_line(&ran);
    assert!(line.contains("denied create /srv/open/é") && !line.contains(['\u{202e}', '\x1b']), "{ran:#?}");
}

#[test]
fn a_refused_rename_is_logged_with_both_of_its_paths() {
    let way = Setup::files("mkdir 'a -> '; touch 'a -> /b'").way(Entry::Run, User::Dev);
    way.machine.root("echo KEY=1 > /workspace/.env; chown dev /workspace/.env").ok();
    way.inside("mv 'a -> /b' 'a -> /c'").ok();
    way.inside("mv .env 'a -> /d'").exits(1).says("denied rename /workspace/.env -> /workspace/a -> /d");
    let refused = &way.events("--type file_rename")[0];
    assert_eq!(refused["path"], "/workspace/.env -> /workspace/a -> /d");
    assert_eq!(
        [&refused["fields"]["from"], &refused["fields"]["to"]],
        ["/workspace/.env", "/workspace/a -> /d"]
    );
    let changed = way.events("--type files_changed")[0]["fields"]["files"].clone();
    assert_eq!([&changed[0]["path"], &changed[1]["path"]], ["/workspace/a -> /b", "/workspace/a -> /c"]);
}
