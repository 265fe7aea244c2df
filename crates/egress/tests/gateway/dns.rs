use hickory_proto::op::ResponseCode::{NXDomain, NoError};

use super::*;

const RULES: &str = "network_rules: [{name: r, domains: ['*.ok.test', good.test, db], decision: allow}]\n";

fn address(reply: &Message) -> String {
    reply.answers.iter().find_map(|record| record.data.ip_addr()).unwrap().to_string()
}

#[test]
fn an_allowed_name_resolves_and_a_denied_one_never_leaves() {
    let world = World::new(RULES);
    assert_eq!(address(&world.resolve("A.ok.test.")), "127.0.0.2");
    assert_eq!(address(&world.resolve("good.test.")), "127.0.0.1");
    assert_eq!(world.resolve("secret.test.").metadata.response_code, NXDomain);
    assert_eq!(*world.asked.lock(), ["a.ok.test."]);
    assert_eq!(
        world.decisions(),
        ["Dns a.ok.test r", "Dns good.test r", "Dns secret.test default-deny-network"]
    );
}

#[test]
fn a_long_answer_is_cut_over_udp_and_whole_over_tcp() {
    let world = World::new(RULES);
    assert!(world.resolve("big.ok.test.").metadata.truncation);
    let nameserver = ([127, 0, 0, 1], 53).into();
    assert_eq!(exchange(world.connect(nameserver), &servers::prefixed(b"junk")), b"");
    let reply = exchange(world.connect(nameserver), &servers::prefixed(&question("big.ok.test.")));
    assert_eq!(Message::from_vec(&reply[2..]).unwrap().answers.len(), 101);
}

#[test]
fn a_search_domain_neither_spoils_an_allowed_name_nor_leaks_a_denied_one() {
    let world = World::new(RULES);
    assert_eq!(world.resolve("a.ok.test.corp.test.").metadata.response_code, NXDomain);
    assert_eq!(address(&world.resolve("db.corp.test.")), "127.0.0.2");
    assert_eq!(world.decisions(), ["Dns a.ok.test.corp.test r", "Dns db r"]);

    *world.policy.lock() =
        policy("defaults: {network: allow}\nnetwork_rules: {domains: no.test, decision: deny}");
    assert_eq!(world.resolve("no.test.corp.test.").metadata.response_code, NXDomain);
    assert_eq!(world.resolve("yes.test.corp.test.").metadata.response_code, NoError);
    assert_eq!(*world.asked.lock(), ["db.corp.test.", "yes.test.corp.test."]);
}

#[test]
fn a_redirect_answers_for_an_allowed_name_only() {
    let world =
        World::new(&format!("{RULES}dns_redirects: {{name: d, match: '^a\\.', resolve_to: 127.0.0.1}}"));
    assert_eq!(address(&world.resolve("a.ok.test.")), "127.0.0.1");
    assert_eq!(world.decisions(), ["Dns a.ok.test r", "DnsRedirect a.ok.test d"]);
    assert_eq!(world.resolve("a.other.test.").metadata.response_code, NXDomain);
    assert!(world.asked.lock().is_empty());
}
