//! A policy either loads, and then decides, or is refused with a cause.
#![no_main]

use agentsh_policy::commands::Invocation;
use agentsh_policy::files::{Anyone, Ops};
use agentsh_policy::network::{Query, RegistryHosts};
use agentsh_policy::packages::{Ecosystem, Fact, PackageRef};
use agentsh_policy::signals::Recipient;
use agentsh_policy::sockets::{SocketName, SocketOps};
use agentsh_policy::{Policy, check_syntax};

struct Mirror;

impl RegistryHosts for Mirror {
    fn ports(&self, _: &'static str, host: &str) -> Vec<u16> {
        if host == "mirror.test" { vec![443] } else { Vec::new() }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(text) = str::from_utf8(bytes) else {
        let _ = check_syntax("fuzz.yml", bytes);
        return;
    };
    match Policy::imagined(text) {
        // The last line, which a comment leaves free, is one more thing to ask about.
        Ok(policy) => decide(&policy, text.lines().last().unwrap_or_default().trim_start_matches('#')),
        Err(error) => assert!(!error.cause.is_empty()),
    }
});

fn decide(policy: &Policy, word: &str) {
    for path in ["/", "/srv/app/src/.env", "/home/u/.ssh/id_rsa", &format!("/{word}")].map(str::as_bytes) {
        for op in policy.files.open_to_all(path, Ops::all()) {
            assert!(policy.files.decide(path, op, &Anyone).permits(), "the quick answer allows more");
        }
        policy.files.claims(path);
        policy.sockets.decide(SocketName::Path(path), SocketOps::CONNECT, false);
    }
    assert!(policy.files.decide(b"/proc/sys/kernel/core_pattern", Ops::MODIFY, &Anyone).refuses());

    for name in ["mirror.test", "a.example.com", word] {
        let query =
            Query { name: Some(name), address: Some([192, 0, 2, 1].into()), port: 443, vouched: false };
        policy.network.judge(&query, &Mirror);
        policy.network.judge_lookup(name, &Mirror);
        policy.network.dns_redirect(name);
    }

    let args: Vec<Vec<u8>> = word.split(' ').map(Vec::from).collect();
    for program in [b"/usr/bin/git", args[0].as_slice()] {
        policy
            .commands
            .decide(&Invocation { typed: program, resolved: program, args: &args, depth: 1 }, true);
    }
    policy.environment.passes(word.as_bytes());
    policy.signals.decide(15, &Recipient::default());
    let subject = PackageRef { ecosystem: Ecosystem::Npm, name: word, version: Some("1.0.0") };
    policy.packages.decide(subject, &Fact::Licence(word.to_owned()));
}
