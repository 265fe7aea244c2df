//! No name that may be private leaves the machine, and such packages are still checked.

use crate::harness::{Entry, User, Way};
use crate::packages::{
    CRITICAL, MALWARE, UNCHECKED, config, default_config, idle_npm, installs, lock_with, online, stopped,
    trouble,
};

/// The requests that a log of the stand-ins has had since this was last asked.
pub fn requests(way: &Way, log: &str) -> String {
    way.machine.root(&format!("cat /tmp/{log}; : > /tmp/{log}")).stdout.replace(" \n", "\n")
}

#[test]
fn what_comes_from_a_mirror_is_checked_against_the_export_and_told_to_no_service() {
    for (entry, user) in [(Entry::Run, User::Dev), (Entry::Exec, User::Root)] {
        let way = online("", &default_config("on_failure: block,"), entry, user);
        stopped(&way, "npm install carrier", MALWARE).says("stealer@1.0.0 is malware (MAL-0000-1)");
        installs(&way, "npm install @corp/payroll", "@corp/payroll greet");
        stopped(&way, "pip install -q --target lib wrapper", CRITICAL).says("TEST-relapse");
        way.outside("cargo init -q --vcs none --name app; echo 'holed = \"1\"' >> Cargo.toml").ok();
        stopped(&way, "cargo build", CRITICAL).says("TEST-hole");
        way.outside("agentsh packages check --config /etc/agentsh/config.yml package-lock.json npm:stealer")
            .exits(3);
        assert_eq!(requests(&way, "asked"), "");
        let archives = "/export/npm/all.zip\n/export/PyPI/all.zip\n/export/crates.io/all.zip\n";
        assert_eq!(requests(&way, "exported"), archives);
    }
}

#[test]
fn only_what_comes_from_the_built_in_registry_is_told() {
    let way = online("", &default_config(""), Entry::Run, User::Dev);
    // Each install has malware in it, so npm never starts to fetch anything.
    let built_in = way
        .outside("rm ~/.npmrc; npm config get registry --no-update-notifier")
        .ok()
        .stdout
        .trim()
        .to_owned();
    let entry = |name: &str, registry: &str| {
        let url = format!("{registry}{name}/-/{}-1.0.0.tgz", name.rsplit('/').next().unwrap());
        format!(r#""node_modules/{name}": {{"version": "1.0.0", "resolved": "{url}"}}"#)
    };
    let entries = [
        entry("stealer", &built_in),
        entry("@corp/payroll", &built_in),
        entry("inner", "http://127.0.0.1:8080/"),
    ];
    way.machine
        .write("/workspace/package-lock.json", &format!(r#"{{"packages": {{{}}}}}"#, entries.join(",")));
    way.machine.write("/etc/agentsh/config.yml", &default_config("cache_ttl: 0s,"));
    for (settings, command, told) in [
        ("", "npm ci", "stealer payroll"),
        ("globalconfig=/etc/npmrc", "npm ci", "stealer payroll"),
        ("globalconfig=/opt/npmrc", "npm ci", ""),
        ("@corp:registry=http://127.0.0.1:8080/corp/", "npm ci", "stealer"),
        ("//127.0.0.1:8080/:_authToken=made-up", "npm ci", "stealer"),
        ("registry=http://127.0.0.1:8080/npm/", "npm ci", ""),
        ("", "npm ci --reg http://127.0.0.1:8080/npm/", ""),
        ("", "NPM_CONFIG_REGISTRY=http://127.0.0.1:8080/npm/ npm ci", ""),
    ] {
        way.outside(&format!("echo '{settings}' > .npmrc")).ok();
        way.inside(&format!("{command} --offline")).refused(MALWARE);
        let asked = requests(&way, "asked");
        let heard: Vec<_> =
            ["stealer", "payroll", "inner"].into_iter().filter(|it| asked.contains(it)).collect();
        assert_eq!(heard.join(" "), told, "{settings} {command}");
    }

    way.outside("echo globalconfig=/etc/npmrc > .npmrc").ok();
    way.machine.write("/etc/npmrc", "registry=http://127.0.0.1:8080/npm/");
    way.inside("npm ci --offline").refused(MALWARE);
    assert_eq!(requests(&way, "asked"), "");
}

#[test]
fn a_mirror_may_be_declared_public_and_a_scope_of_its_own_still_is_not() {
    let way = online("", &config("private: dented,"), Entry::Run, User::Dev);
    way.outside("mv ~/.npmrc .").ok();
    way.inside("npm install @corp/payroll dented").ok().says("dented@1.0.0 has the medium advisory");
    let asked = requests(&way, "asked");
    assert!(asked.contains("greet") && !asked.contains("payroll") && !asked.contains("dented"), "{asked}");

    // A rule of the user's that cannot be applied is not passed over in silence.
    idle_npm(&way);
    let rule = "{match: {reasons: package_too_new}, action: block}";
    way.machine.write(
        "/tmp/p.yml",
        &format!("{{version: 1, name: p, extends: agent-default, package_rules: [{rule}]}}"),
    );
    way.outside("agentsh run --config /etc/agentsh/config.yml --policy /tmp/p.yml -- npm ci")
        .ok()
        .says("1 package not checked by depsdev: the name may be private");
}

#[test]
fn the_export_is_kept_fresh_by_its_changes_and_an_old_copy_still_counts() {
    let way = online("", &default_config("on_failure: block, cache_ttl: 0s,"), Entry::Exec, User::Dev);
    idle_npm(&way);
    lock_with(&way, "shabby", "1.0.0");
    for (kind, cause) in
        [("503", "cannot download its export: HTTP 503"), ("garbled", "cannot read its export")]
    {
        trouble(&way, kind);
        way.inside("npm ci").refused(UNCHECKED).says(cause);
    }
    trouble(&way, "");
    way.inside("npm ci").prints("");
    requests(&way, "exported");

    way.outside("touch /tmp/news").ok();
    way.inside("npm ci").refused(MALWARE).says("MAL-0000-2");
    way.inside("npm ci").refused(MALWARE);
    let list = "/export/npm/modified_id.csv\n";
    assert_eq!(requests(&way, "exported"), format!("{list}/export/npm/MAL-0000-2.json\n{list}"));

    trouble(&way, "503");
    way.inside("npm ci").refused(MALWARE);
    lock_with(&way, "greet", "1.0.0");
    way.inside("npm ci").refused(UNCHECKED).says("HTTP 503");
    // A copy that is damaged is fetched again.
    trouble(&way, "");
    way.machine.root("truncate -s 100 $(find /var/lib /root -name 'export-*.npm.db')").ok();
    way.inside("npm ci").prints("");
}

/// The TypeScript SDK writes a list of providers as its three defaults, and a nameless one for each entry.
#[test]
fn a_list_of_providers_that_lost_its_names_is_read_strictly() {
    let listed = |entries: &str| config("").replace("providers: {", &format!("providers: {{{entries}, "));
    let way = online("", &listed("'0': {enabled: true}"), Entry::Run, User::Dev);
    stopped(&way, "npm install stealer", MALWARE).says("no service is told");
    assert_eq!(requests(&way, "asked"), "");

    let two = listed("'0': {enabled: true}, '1': {enabled: true}");
    way.machine.write("/etc/agentsh/config.yml", &two);
    stopped(&way, "npm install stealer", MALWARE).says("and no other");
    assert!(requests(&way, "asked").contains("stealer"));

    way.machine.write("/etc/agentsh/config.yml", &format!("{two}sandbox: {{allow_degraded: false}}"));
    way.inside("true").exits(1).says("drops the names");
}
