use agentsh_policy::signals::Target;
use agentsh_policy::sockets::{SocketName, SocketOps};

use super::*;

#[test]
fn selectors_are_anded_and_other_spellings_of_an_address_follow_its_rule() {
    let policy =
        policy("network_rules: [{name: r, cidrs: 127.0.0.0/8, ports: [80, 8000-8001], decision: allow}]");
    let rule = |peer: &str| policy.network.decide(peer.parse().unwrap()).name.clone();
    for peer in ["127.0.0.2:80", "[::ffff:127.0.0.1]:8001", "0.0.0.0:80"] {
        assert_eq!(rule(peer), "r", "{peer}");
    }
    for peer in ["127.0.0.1:81", "192.0.2.1:80", "[::1]:80"] {
        assert_eq!(rule(peer), "default-deny-network", "{peer}");
    }
}

#[test]
fn a_name_grants_no_address_but_a_lone_star_covers_everything() {
    let peer = "192.0.2.1:443".parse().unwrap();
    assert!(policy("network_rules: [{domains: '*.x.test', decision: allow}]").network.decide(peer).refuses());
    assert!(policy("network_rules: [{domains: '*', decision: allow}]").network.decide(peer).permits());
}

#[test]
fn sockets_and_signals_default_to_the_session() {
    let policy = policy("");
    for in_session in [true, false] {
        assert_eq!(
            policy.sockets.decide(SocketName::Path(b"/s"), SocketOps::CONNECT, in_session).permits(),
            in_session
        );
        assert_eq!(
            policy.signals.decide(15, &Target { in_session, ..Target::default() }).rule.permits(),
            in_session
        );
    }
}

#[test]
fn a_signal_rule_selects_by_signal_and_target() {
    let policy = policy(
        "signal_rules: [{signals: '@fatal', target: {type: children}, decision: redirect, redirect_to: sighup}]",
    );
    let child = Target { descent: Some(1), in_session: true, ..Target::default() };
    assert_eq!(policy.signals.decide(9, &child).replacement, Some(1));
    assert_eq!(policy.signals.decide(10, &child).replacement, None);
    assert_eq!(policy.signals.decide(9, &Target { descent: Some(2), ..child }).replacement, None);
}
