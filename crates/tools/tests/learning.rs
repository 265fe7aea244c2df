//! Learned and rehearsed policies, put to the real policy engine on an imagined host.
#![allow(clippy::unwrap_used)]

use agentsh_audit::Event;
use agentsh_policy::files::{Anyone, Ops};
use agentsh_policy::network::Query;
use agentsh_policy::rehearsal::Rehearsal;
use agentsh_policy::{Context, Plain, Policy, Protected, Rule, SdkReading, Source};
use agentsh_tools::learn::{Activity, HostFacts, LearnOptions, RegistryHost};

fn compile(text: &str, workspace: &str, rehearsal: Option<Rehearsal>) -> Policy {
    let source =
        Source { label: "/p.yml".to_owned(), text: text.as_bytes().to_vec().into(), built_in: false };
    let (workspace, homes) = (workspace.into(), vec![b"/home/u".to_vec()]);
    let context =
        Context { workspace, homes, protected: Protected::default(), system: Vec::new(), host: &Plain };
    let compiled = rehearsal.map_or(Policy::compile_as as fn(_, &Context<'_>, _) -> _, Rehearsal::compiler);
    compiled(source, &context, SdkReading::Translated).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

fn facts() -> HostFacts<'static> {
    let registries = vec![RegistryHost { ecosystem: "pypi", host: "mirror.test".to_owned(), port: 443 }];
    HostFacts { temporary: None, registries, locate: &|_| None }
}

/// Each step is an operation and its target, or `connect NAME ADDRESS:PORT`.
fn learn(workspace: &str, steps: &[&str]) -> (String, Policy) {
    let mut record = Activity::default();
    let created = Event::new("session_created", "s").with("workspace", workspace).with("home", "/home/u");
    record.add(&created.with("rehearsal", "learn"));
    record.add(&Event::new("command_started", "s").with("command", "job\nextends: dev-safe\u{1b}"));
    for step in steps {
        let (operation, target) = step.split_once(' ').map(|(a, b)| (a.to_owned(), b.to_owned())).unwrap();
        record.add(&match (operation.as_str(), target.split_once(' ')) {
            ("connect", Some((name, remote))) => {
                Event { domain: name.to_owned(), remote: remote.to_owned(), ..Event::new("net_connect", "s") }
            }
            ("resolve", _) => Event { domain: target, ..Event::new("dns_query", "s") },
            ("exec", _) => Event { path: target, ..Event::new("execve", "s") },
            _ => Event { path: target, operation, ..Event::new("file_any", "s") },
        });
    }
    let options =
        LearnOptions { name: "a: b".to_owned(), threshold: 5, include_blocked: false, arg_patterns: false };
    let text = agentsh_tools::learn::write(&record, &facts(), &options).unwrap();
    let policy = compile(&text, workspace, None);
    assert_eq!(agentsh_tools::learn::unmet(&policy, &record, &facts()), [] as [String; 0], "{text}");
    (text, policy)
}

fn may(policy: &Policy, op: Ops, path: &str) -> bool {
    policy.files.decide(path.as_bytes(), op, &Anyone).permits()
}

fn reach<'a>(policy: &'a Policy, name: Option<&str>, peer: &str) -> &'a Rule {
    let peer: std::net::SocketAddr = peer.parse().unwrap();
    policy
        .network
        .judge(&Query { name, address: Some(peer.ip()), port: peer.port(), vouched: false }, &facts())
        .rule
}

#[test]
fn a_random_name_covers_the_next_runs_and_not_an_unrelated_one() {
    for (seen, next) in [
        ("/tmp/tmpabcdefgh", "/tmp/tmp_1x2y3z4"),
        ("/tmp/abcdefgh", "/tmp/_1x2y3z4"),
        ("/tmp/ccAbCdEf.s", "/tmp/cczzzzzz.o"),
        ("/tmp/tmp.Ab3dEf6hIj", "/tmp/tmp.zzzzzzzzzz"),
        ("/tmp/pip-build-abcdefgh", "/tmp/pip-build-12345678"),
        ("/tmp/go-build123456789", "/tmp/go-build42"),
        ("/srv/app/out.json.12345", "/srv/app/out.json.7"),
        ("/srv/app/sedAb3dEf", "/srv/app/sedzzzzzz"),
        ("/srv/app/targetabcdef", "/srv/app/targetZZ9999"),
    ] {
        let (text, policy) = learn("/srv/app", &[&format!("create {seen}"), &format!("delete {seen}")]);
        assert!(may(&policy, Ops::MKFILE, next), "{next}\n{text}");
        assert!(
            !may(&policy, Ops::MKFILE, "/tmp/unrelated") && !may(&policy, Ops::MODIFY, "/srv/app/main.c"),
            "{text}"
        );
    }
    let (text, _) = learn("/srv/app", &["create /srv/app/CMakeCache.txt", "create /tmp/myoutput"]);
    assert!(text.contains("/workspace/CMakeCache.txt") && text.contains("/tmp/myoutput"), "{text}");
}

#[test]
fn a_name_that_looks_like_a_pattern_or_like_yaml_grants_only_itself() {
    let names =
        ["*", "**", "{a,b}", "[a-z]", "${HOME}", "a\\", "x\"]\n  - /**", "\u{202e}y", "[REDACTED:key]z"];
    for name in names {
        let (text, policy) =
            learn("/srv/app", &[&format!("write /srv/data/{name}"), &format!("exec /srv/app/{name}")]);
        assert!(
            !may(&policy, Ops::MODIFY, "/srv/data/a") && !may(&policy, Ops::OPEN, "/srv/other"),
            "{text}"
        );
        assert!(!text.contains(['\x1b', '\u{202e}']) && !text.contains("\nextends: dev-safe"), "{text}");
    }
    let (_, policy) = learn("/srv/app", &["read /workspace/a", "symlink /srv/app/current"]);
    assert!(may(&policy, Ops::OPEN, "/workspace/a") && !may(&policy, Ops::OPEN, "/srv/app/a"));
}

#[test]
fn crowded_folders_collapse_but_shared_ones_do_not() {
    let reads =
        |folder: &str, count: usize| (0..count).map(|n| format!("read {folder}/f{n}")).collect::<Vec<_>>();
    let steps = [reads("/srv/many", 5), reads("/srv/few", 4), reads("/etc", 9), reads("/home/u", 9)].concat();
    let (_, policy) = learn("/srv/app", &steps.iter().map(String::as_str).collect::<Vec<_>>());
    let others = ["/srv/many", "/srv/few", "/etc", "/home/u"]
        .map(|folder| may(&policy, Ops::OPEN, &format!("{folder}/other")));
    assert_eq!(others, [true, false, false, false]);
}

#[test]
fn the_files_that_malloc_reads_do_not_crowd_their_folder() {
    let steps = ["a", "b", "c", "d"].map(|name| format!("read /proc/sys/vm/{name}"));
    let (_, policy) = learn("/srv/app", &steps.each_ref().map(String::as_str));
    assert!(may(&policy, Ops::OPEN, "/proc/sys/vm/overcommit_memory"));
    assert!(!may(&policy, Ops::OPEN, "/proc/sys/vm/other"));
}

#[test]
fn no_grant_shadows_a_guard() {
    let (_, policy) =
        learn("/srv/app", &["read /home/u/.ivy2/plugin", "write /home/u/.nvm/log", "read /srv/app/a"]);
    assert!(
        may(&policy, Ops::OPEN, "/home/u/.ivy2/other") && may(&policy, Ops::MODIFY, "/home/u/.nvm/other")
    );
    for secret in ["/home/u/.ivy2/.credentials", "/home/u/.nvm/token", "/srv/app/api/.env"] {
        assert!(!may(&policy, Ops::OPEN, secret), "{secret}");
    }
    assert!(!may(&policy, Ops::MODIFY, "/home/u/.nvm/nvm.sh"));
    let (_, policy) = learn("/home/u", &["read /home/u/a"]);
    assert!(may(&policy, Ops::OPEN, "/home/u/b") && !may(&policy, Ops::OPEN, "/home/u/.ssh/id_rsa"));
}

#[test]
fn hosts_keep_their_ports_and_a_private_address_stays_tied_to_its_name() {
    let steps = [
        "connect mirror.test 198.51.100.1:443",
        "connect api.test 198.51.100.2:443",
        "connect db.test 10.0.0.5:5432",
        "resolve api.test.corp.test",
        "resolve only.test",
    ];
    let (text, policy) = learn("/srv/app", &steps);
    assert!(
        text.contains("registries: [pypi]") && !text.contains("mirror.test") && !text.contains("corp"),
        "{text}"
    );
    assert!(policy.network.judge_lookup("only.test", &facts()).rule.permits());
    for (name, peer) in [
        (Some("api.test"), "198.51.100.2:22"),
        (Some("api.test"), "10.0.0.5:443"),
        (Some("x.api.test"), "198.51.100.2:443"),
        (Some("only.test"), "198.51.100.3:443"),
        (None, "10.0.0.5:5432"),
    ] {
        assert!(reach(&policy, name, peer).refuses(), "{name:?} {peer}");
    }
}

#[test]
fn a_rehearsal_opens_private_addresses_but_never_cloud_metadata() {
    let hides_it = "version: 1\nname: p\nnetwork_rules: [{domains: ok.test, decision: allow}, {cidrs: 0.0.0.0/0, decision: deny}]";
    let extends = |name: &str| format!("version: 1\nname: p\nextends: {name}");
    for text in [hides_it.to_owned(), extends("agent-default"), extends("agent-sandbox"), extends("[]")] {
        for rehearsal in [Rehearsal::Audit, Rehearsal::Learn] {
            let policy = compile(&text, "/srv/app", Some(rehearsal));
            for name in [None, Some("ok.test"), Some("other.test")] {
                assert!(
                    reach(&policy, name, "169.254.169.254:80").refuses(),
                    "{rehearsal:?} {name:?} {text}"
                );
                assert!(reach(&policy, name, "[fd00:ec2::254]:80").refuses());
                let private = reach(&policy, name, "10.0.0.5:80");
                assert!(private.permits() && private.objects() == (rehearsal == Rehearsal::Audit));
            }
        }
    }
}

#[test]
fn an_audit_is_never_stricter_about_files_than_its_policy() {
    let text = "version: 1\nname: p\nextends: agent-default\nfile_rules: [{paths: /workspace/.env, decision: allow}]";
    let policy = compile(text, "/srv/app", Some(Rehearsal::Audit));
    assert!(may(&policy, Ops::OPEN, "/srv/app/.env") && !may(&policy, Ops::OPEN, "/srv/app/api/.env"));
}
