//! However an install is spelt, and whatever becomes of its dry run, malware does not install.

use crate::harness::{Entry, User};
use crate::packages::{CRITICAL, MALWARE, UNCHECKED, config, installs, online, scripts_run, stopped};

#[test]
fn npm_is_checked_under_its_aliases_and_abbreviations() {
    let way = online("", &config(""), Entry::Exec, User::Dev);
    way.machine.root("echo prefix=/home/dev/.npm-global >> /home/dev/.npmrc").ok();
    way.outside("mkdir inner").ok();
    for command in [
        "npm link carrier",
        "npm installTest carrier",
        "npm exe --yes true carrier",
        "npm -loglevel warn i carrier --prefi inner",
        "npx --unheard-of value -y carrier",
        "npm_config_package=carrier npx -y greet",
    ] {
        stopped(&way, command, MALWARE);
    }
    way.outside(r#"echo '{"dependencies": {"carrier": "1"}, "scripts": {"test": "true"}}' > package.json"#)
        .ok();
    for command in ["npm upd", "npm dedu", "npm unheard-of"] {
        stopped(&way, command, MALWARE);
    }
    // Older versions have no such alias, and their dry run fails.
    let is_known = way.outside("npm u --help").stdout.contains("Update packages");
    stopped(&way, "npm u", if is_known { MALWARE } else { UNCHECKED });
    way.inside("npm -s tes && npm -s rum test").prints("");

    way.outside("echo {} > package.json; npm install -g relapsed@1").ok();
    scripts_run(&way);
    stopped(&way, "npm update -g", CRITICAL);
    installs(&way, "npm link greet", "greet");
}

#[test]
fn a_client_that_is_allowed_only_under_its_links_name_can_make_its_dry_run() {
    let policy = r#"extends: agent-default
command_rules:
  - {name: listed, commands: [npm, node, env, sh, bash], decision: allow}
  - {name: unlisted, commands: ["*"], decision: deny}"#;
    let way = online(policy, &config(""), Entry::Run, User::Dev);
    way.inside("id").refused("unlisted");
    stopped(&way, "npm install carrier", MALWARE);
    installs(&way, "/usr/bin/npm install greet", "greet");
}

#[test]
fn an_install_whose_dry_run_fails_is_refused_with_what_the_client_said() {
    for user in [User::Root, User::Dev] {
        let way = online("", &config(""), Entry::Run, user);
        let broken = "case $* in *--package-lock-only*) echo no such option >&2; exit 2;; esac";
        way.machine.write("/opt/test/bin/npm", &format!("#!/bin/sh\n{broken}\nexec /usr/bin/npm \"$@\""));
        way.machine.root("chmod +x /opt/test/bin/npm").ok();
        stopped(&way, "npm install carrier", UNCHECKED).says("no such option\n").says("on_unresolved");
        way.machine.write("/etc/agentsh/config.yml", &config("on_unresolved: warn,"));
        stopped(&way, "npm install stealer", MALWARE);
        way.inside("npm install greet").ok().says("warning: the install is not fully checked");
    }
}

#[test]
fn cargo_is_checked_through_aliases_and_says_itself_what_is_wrong_with_a_manifest() {
    let way = online("", &config(""), Entry::Exec, User::Root);
    way.outside(
        r#"cargo init -q --vcs none --name app; echo 'carrier = "1' >> Cargo.toml
        mkdir .cargo; echo 'alias = {get = "fetch-tool", fetch-tool = ["install", "-q"], v = "version"}' > .cargo/config.toml"#,
    )
    .ok();
    assert!(!way.inside("cargo build").exits(101).stderr.contains("agentsh"));
    way.outside(r#"sed -i 's/"1$/"1"/' Cargo.toml"#).ok();
    stopped(&way, "cargo build", MALWARE);
    stopped(&way, "cargo get holed@1.0.0", CRITICAL);
    way.inside("cargo v").ok();
    way.outside("cp -r . /tmp/app; cd /tmp/app; git init -q; git add .; git -c user.name=a -c user.email=a@a.test commit -qm a").ok();
    stopped(&way, "cargo install --git file:///tmp/app", MALWARE);
}

#[test]
fn pip_makes_no_dry_run_if_all_that_it_could_install_passes() {
    let way = online("", &config(""), Entry::Exec, User::Dev);
    let dry_runs =
        || way.events("--type execve").iter().filter(|it| it.to_string().contains("--dry-run")).count();
    way.outside("pip download -q -d /tmp/wheels greet holed; printf 'greet\\rholed\\r' > r.txt").ok();
    let install = "pip install -q --no-index -f /tmp/wheels --upgrade --target lib";
    installs(&way, &format!("{install} -r r.txt && test -e lib/holed.py"), "");
    assert_eq!(dry_runs(), 0);

    way.outside("pip download -q -d /tmp/wheels holed==1.0.0").ok();
    stopped(&way, &format!("{install} 'holed<2'"), CRITICAL);
    installs(&way, &format!("{install} holed"), "");
    assert_eq!(dry_runs(), 2);
    // Its settings may give it another folder.
    way.outside("mkdir /tmp/more; mv /tmp/wheels/holed-1* /tmp/more").ok();
    stopped(&way, &format!("PIP_FIND_LINKS=/tmp/more {install} 'holed<2'"), CRITICAL);
    stopped(
        &way,
        "printf 'greet\\rstealer\\r' > /tmp/r.txt; pip install --target lib --requirem /tmp/r.txt",
        MALWARE,
    );
}
