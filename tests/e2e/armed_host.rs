//! Operating a host whose shells are the shim: upgrades, root's own work, and a daemon in trouble.

use crate::harness::{Entry, Machine, Setup, User};

const CONSENT: &str = "--i-understand-this-modifies-the-host";
pub const DPKG: &str = "PATH=$PATH:/sbin dpkg --no-triggers";
const HEALTH: &str = "curl -s -w %{http_code} localhost:18080/health";

fn armed() -> Machine {
    let machine = Machine::new();
    machine.root("echo SECRET > .env").ok();
    machine.install_shim("--force");
    machine
}

/// Builds /tmp/NAME.deb from what `fill` puts into the current folder.
pub fn package(machine: &Machine, name: &str, fill: &str) {
    let control = format!(
        "Package: {name}\nVersion: 99\nArchitecture: $(dpkg --print-architecture)\nMaintainer: test\nDescription: test"
    );
    let script =
        format!("set -e; mkdir -p /tmp/{name}/DEBIAN; cd /tmp/{name}; echo \"{control}\" > DEBIAN/control");
    machine.root(&format!("{script}\n{fill}\ndpkg-deb -Znone --build . /tmp/{name}.deb")).ok();
}

/// Builds newer packages of bash and dash, whose programs end in `upgraded`.
pub fn package_shells(machine: &Machine) {
    for name in ["bash", "dash"] {
        let copy =
            format!("tar -cf - $(dpkg -L {name} | grep -E '^(/usr)?/bin/(ba|da)?sh$') 2>/dev/null | tar -x");
        package(machine, name, &format!("{copy}; echo upgraded >> $(find . -name {name})"));
    }
}

#[test]
fn upgrading_the_shells_leaves_the_host_armed() {
    let machine = Machine::new();
    let diversions = "dpkg-divert --list | sort";
    let before = machine.root(&format!("echo SECRET > .env; {diversions}")).stdout;
    package_shells(&machine);
    machine.install_shim("--force");
    machine.root(&format!("{DPKG} --install /tmp/bash.deb /tmp/dash.deb")).ok();
    for shell in ["sh", "bash"] {
        machine.root(&format!("{shell} -c 'cat .env'")).refused("deny-env-files");
    }
    machine.root(HEALTH).prints("ok\n200");
    machine.root(&format!("agentsh shim uninstall-shell --bash {CONSENT}")).ok();
    machine.root("tail -qc9 /bin/bash /bin/sh").prints("upgraded\nupgraded");
    assert_eq!(machine.root(diversions).stdout, before);
}

#[test]
fn a_shim_that_has_gone_is_reported_and_mended_without_losing_the_new_shell() {
    let machine = armed();
    machine
        .root("sh -c true; cp /opt/test/bash /bin/new; echo upgraded >> /bin/new; mv /bin/new /bin/bash")
        .ok();
    machine.root("agentsh shim status").shows("bash: gone").shows("NOT armed");
    assert_eq!(machine.root("agentsh shim status --output json").json()["armed"], false);
    machine.root(HEALTH).shows("gone from bash").shows("503");
    machine.root("agentsh events query --type shim_lost").shows("bin/bash");

    machine.install_shim("--force");
    machine.root(&format!("{HEALTH}; tail -c9 /bin/bash.real")).prints("ok\n200upgraded");
    machine.root("bash -c 'cat .env'").refused("deny-env-files");
}

#[test]
fn a_package_manager_works_as_usual_but_only_from_outside_a_session() {
    let machine = armed();
    let script = r#"#!/bin/sh
set -e
cat /workspace/.env; touch /etc/configured
setpriv --reuid 4242 bash -c "cat /workspace/.env""#;
    package(&machine, "tool", &format!("echo '{script}' > DEBIAN/postinst; chmod 755 DEBIAN/postinst"));
    let inside = machine.root(&format!("sh -c '{DPKG} --install /tmp/tool.deb'"));
    assert!(inside.code != 0 && !inside.stdout.contains("SECRET"), "{inside:#?}");
    machine
        .root(&format!("{DPKG} --install /tmp/tool.deb && ls /etc/configured"))
        .ok()
        .shows("SECRET\nSECRET");

    // A name is not enough.
    machine.root("cp /opt/test/bash /tmp/dpkg; cp /opt/test/bash /tmp/agentsh-admin").ok();
    machine.root("/tmp/dpkg -c 'sh -c \"cat .env\"; exit'").refused("deny-env-files");
    machine.sh(User::Dev, "/tmp/agentsh-admin -c 'sh -c \"cat .env\"; exit'").refused("deny-env-files");
    machine.root("sh -c '/tmp/agentsh-admin -c \"sh -c \\\"cat .env\\\"; exit\"'").refused("deny-env-files");
}

#[test]
fn admin_gives_root_outside_a_session_a_logged_and_unconfined_command() {
    let machine = armed();
    machine.root("agentsh admin -- sh -c 'bash -c \"cat .env\"; exit 7'").exits(7).shows("SECRET");
    let events =
        machine.root("agentsh events query --type admin_command_started,admin_command_finished").json();
    assert_eq!(
        (events[1]["argv"][0].as_str(), events[0]["fields"]["exit_code"].as_u64()),
        (Some("sh"), Some(7))
    );
    machine
        .root("agentsh admin -- sh -c 'touch up; exec sleep 20' & await test -e up; kill $!; wait $!")
        .exits(143);

    machine.root("sh -c 'agentsh admin -- cat .env'").refused("self-protection");
    machine.root("agentsh admin -- agentsh run -- sh -c 'cat .env'").refused("deny-env-files");
    machine.sh(User::Dev, "agentsh admin -- cat .env").exits(1).says("for root");
}

#[test]
fn a_corrupt_log_is_set_aside_unless_it_is_signed() {
    const STORE: &str = "/var/lib/agentsh/events.db";
    let machine = armed();
    let stop = "kill $(pgrep -x agentsh); await eval '! pgrep agentsh >/dev/null'";
    let merge = format!(
        "python3 -c 'import sqlite3; sqlite3.connect(\"{STORE}\").execute(\"PRAGMA wal_checkpoint(TRUNCATE)\")'"
    );
    let spoil = |page: u32| {
        let write =
            format!("yes junk | dd of={STORE} bs=4096 seek={page} count=1 iflag=fullblock conv=notrunc");
        machine.root(&format!("sh -c true; {stop}; {merge}; {write}")).ok();
    };
    // The header, then the table, which are read at the start; then the index, which only a write meets.
    for page in 0..3 {
        spoil(page);
        let ran = machine.root("sh -c 'cat .env'");
        assert!(ran.refused("deny-env-files").stderr.contains("was corrupt") || page == 2, "{ran:#?}");
        machine
            .root("agentsh events query --limit 999")
            .shows("audit_store_replaced")
            .shows("deny-env-files");
    }
    machine.root(&format!("grep -l junk {STORE}-corrupt/*.db | wc -l")).prints("3");

    machine.write("/etc/agentsh/key", &"k".repeat(32));
    machine.write("/etc/agentsh/config.yml", "audit: {integrity: {key_file: key}}");
    spoil(0);
    machine.root("sh -c 'echo ran'").exits(126).says("is corrupt");
    machine.root(&format!("grep -c junk {STORE}")).ok();

    let own = "~/.local/state/agentsh";
    machine.root("rm /etc/agentsh/config.yml").ok();
    let ran = machine
        .sh(User::Dev, &format!("mkdir -p {own}; seq 9999 > {own}/events.db; agentsh run -- echo ran"));
    ran.ok().says("was corrupt").shows("ran");
}

#[test]
fn with_the_daemon_stopped_a_shell_gives_up_or_dies_of_a_signal_and_its_command_never_runs() {
    let way = Setup::default().way(Entry::Shim, User::Root);
    let ran = way.outside(
        "daemon=$(pgrep -x agentsh); sh -c 'touch up; sleep 100' >/dev/null 2>&1 & running=$!
        await test -e up; kill -STOP $daemon
        sh -c 'touch ran' & waiting=$!
        await eval 'ls -l /proc/$waiting/fd | grep -q socket'; kill $waiting $running
        wait $waiting; echo $?
        sh -c 'touch ran' | cat; echo ${PIPESTATUS[0]}
        wait $running; echo $?
        kill -CONT $daemon; sh -c 'ls'; await eval '! pgrep -fx \"sleep 100\" >/dev/null'",
    );
    assert_eq!(ran.ok().says("does not answer").stdout, "143\n126\n143\nup\n");
}
