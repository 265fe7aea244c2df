use agentsh_policy::network::{Host, Query, RegistryHosts, Request, Traffic, normalize};
use agentsh_policy::signals::Recipient;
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
            policy.signals.decide(15, &Recipient { in_session, ..Recipient::default() }).rule.permits(),
            in_session
        );
    }
}

#[test]
fn a_signal_rule_selects_by_signal_and_target() {
    let policy = policy(
        "signal_rules: [{signals: '@fatal', target: {type: children}, decision: redirect, redirect_to: sighup}]",
    );
    let child = Recipient { descent: Some(1), in_session: true, ..Recipient::default() };
    assert_eq!(policy.signals.decide(9, &child).replacement, Some(1));
    assert_eq!(policy.signals.decide(10, &child).replacement, None);
    assert_eq!(policy.signals.decide(9, &Recipient { descent: Some(2), ..child }).replacement, None);
}

/// A machine whose npm uses a company mirror, and whose pip uses a bare address.
struct Mirrors;

impl RegistryHosts for Mirrors {
    fn ports(&self, ecosystem: &'static str, host: &str) -> Vec<u16> {
        match (ecosystem, host) {
            ("npm", "mirror.corp.test") => vec![443],
            ("pypi", "10.0.0.9") => vec![8081],
            _ => Vec::new(),
        }
    }
}

fn query<'a>(name: &'a str, peer: &str) -> Query<'a> {
    let peer: std::net::SocketAddr = peer.parse().unwrap();
    let name = Some(name).filter(|name| !name.is_empty());
    Query { name, address: Some(peer.ip()), port: peer.port(), vouched: false }
}

fn judged<'a>(policy: &'a Policy, name: &str, peer: &str) -> &'a str {
    &policy.network.judge(&query(name, peer), &Mirrors).rule.name
}

#[test]
fn a_star_covers_subdomains_at_any_depth_and_not_the_domain_itself() {
    let policy = policy("network_rules: [{name: r, domains: ['*.X.test.', '**.y.test'], decision: allow}]");
    for name in ["a.x.test", "a.b.x.test", "a.b.y.test"] {
        assert_eq!(judged(&policy, name, "192.0.2.1:443"), "r");
    }
    for name in ["x.test", "ax.test", "a.x.test.other.test", ""] {
        assert_eq!(judged(&policy, name, "192.0.2.1:443"), "default-deny-network");
    }
}

#[test]
fn names_have_one_spelling_and_disguised_addresses_are_not_names() {
    assert_eq!(normalize("A.Test.").as_deref(), Some("a.test"));
    for text in ["", ".", "a..test", "a b.test", "2130706433", "0x7f.1", "0x7f000001"] {
        assert_eq!(normalize(text), None, "{text}");
    }
}

#[test]
fn a_name_opens_an_internal_address_only_with_the_operators_word() {
    let policy = policy(
        "network_rules:\n- {name: early, cidrs: [192.0.2.9, 10.9.0.0/16], decision: deny}\n\
         - {name: both, domains: b.test, cidrs: 10.2.0.0/16, decision: allow}\n\
         - {name: named, domains: a.test, decision: allow}\n- {cidrs: 10.1.0.0/16, decision: allow}",
    );
    for peer in ["10.0.0.1:80", "127.0.0.1:80", "[fe80::1]:80", "[::ffff:10.0.0.1]:80", "0.0.0.0:80"] {
        assert_eq!(judged(&policy, "a.test", peer), "deny-internal-address", "{peer}");
    }
    assert_eq!(judged(&policy, "a.test", "10.1.0.1:80"), "named");
    assert_eq!(judged(&policy, "b.test", "10.2.0.1:80"), "both");
    assert_eq!(judged(&policy, "a.test", "192.0.2.9:80"), "early");
    for (peer, rule) in [("10.0.0.1:80", "named"), ("10.9.0.1:80", "early")] {
        let vouched = Query { vouched: true, ..query("a.test", peer) };
        assert_eq!(policy.network.judge(&vouched, &Mirrors).rule.name, rule);
    }
}

#[test]
fn a_name_is_looked_up_only_if_some_port_of_it_is_allowed() {
    let policy = policy(
        "network_rules:\n- {cidrs: 127.0.0.0/8, decision: allow}\n- {ports: 1-442, decision: deny}\n\
         - {domains: a.test, ports: 80, decision: allow}\n- {domains: b.test, ports: 80-443, decision: allow}\n\
         - {registries: npm, decision: allow}",
    );
    let may = |name| policy.network.judge_lookup(name, &Mirrors).rule.permits();
    assert_eq!(["a.test", "b.test", "c.test", "mirror.corp.test"].map(may), [false, true, false, true]);
}

#[test]
fn the_presets_reach_mirrors_and_code_hosts_but_never_metadata() {
    let preset = |name| compile(agentsh_policy::presets::find(name).unwrap(), &[], &[]).unwrap();
    let (default, open) = (preset("agent-default"), preset("dev-safe"));
    for (name, peer, rule) in [
        ("github.com", "192.0.2.1:22", "allow-code-hosts"),
        ("raw.githubusercontent.com", "192.0.2.1:443", "allow-code-hosts"),
        ("github.com", "10.0.0.1:443", "deny-private-ranges"),
        ("mirror.corp.test", "10.0.0.1:443", "allow-registries"),
        ("mirror.corp.test", "10.0.0.1:22", "deny-private-ranges"),
        ("mirror.corp.test", "169.254.169.254:443", "deny-cloud-metadata"),
        ("", "10.0.0.9:8081", "allow-registries"),
        ("other.test", "192.0.2.1:443", "default-deny-network"),
    ] {
        assert_eq!(judged(&default, name, peer), rule, "{name} {peer}");
    }
    assert_eq!(judged(&open, "other.test", "10.0.0.1:80"), "allow-private-ranges");
    for peer in ["169.254.169.254:80", "100.100.100.200:80", "[fd00:ec2::254]:80"] {
        assert_eq!(judged(&open, "", peer), "deny-cloud-metadata");
    }
    let peer = "192.0.2.1:443".parse().unwrap();
    assert!(default.network.depends_on_name(peer) && !open.network.depends_on_name(peer));
}

#[test]
fn a_redirect_refuses_where_it_cannot_be_followed_and_yields_to_an_earlier_deny() {
    let policy = policy(
        "network_rules:\n- {name: early, cidrs: 192.0.2.9, decision: deny}\n\
         - {name: r, ports: 80, decision: redirect, redirect_to: 'm.test:8080'}\n\
         connect_redirects: {match: '^a\\.test:443$', redirect_to: '[::1]:1'}",
    );
    let network = &policy.network;
    assert!(network.decide("192.0.2.1:80".parse().unwrap()).refuses());
    let verdict = network.judge(&query("a.test", "192.0.2.1:80"), &Mirrors);
    assert_eq!(verdict.redirect_to.unwrap().port, Some(8080));
    let onward = |peer| &network.judge_redirected(verdict.rule, &query("m.test", peer), &Mirrors).name;
    assert_eq!(["192.0.2.2:8080", "192.0.2.9:8080"].map(onward), ["r", "early"]);
    let host = Host::Name("a.test".to_owned());
    assert!(network.connect_redirect(&host, 443).is_some() && network.connect_redirect(&host, 80).is_none());
}

#[test]
fn a_redirect_that_cannot_be_enforced_is_an_error_with_its_line() {
    for (body, expected) in [
        ("network_rules:\n- decision: redirect", ":4: rule network_rules[0]: `redirect` needs"),
        ("dns_redirects:\n- match: '('\n  resolve_to: 192.0.2.1", ":4: bad regular"),
        (
            "connect_redirects:\n- match: a\n  redirect_to_unix: s",
            ":5: rule connect_redirects[0]: `redirect_to_unix` must",
        ),
        (
            "connect_redirects:\n- match: a\n  redirect_to: b\n  tls: {mode: rewrite_sni}",
            ":4: rule connect_redirects[0]: `tls.sni` and",
        ),
    ] {
        assert!(error(body).contains(expected), "{}", error(body));
    }
}

fn on_api(policy: &Policy, traffic: Traffic<'_>) -> (String, bool) {
    let query = Query { name: Some("api.test"), address: None, port: 443, vouched: false };
    let verdict = policy.network.judge_traffic(&query, traffic, &Mirrors, &[]);
    (verdict.rule.name.clone(), verdict.inspect)
}

fn request<'a>(line: &'a str, service: Option<&'a str>) -> Request<'a> {
    let (methods, path) = line.split_once(' ').unwrap();
    Request { methods: methods.split('+').collect(), path, service }
}

#[test]
fn no_spelling_of_a_path_or_a_method_slips_past_a_rule() {
    let policy = policy(
        "network_rules:
- {name: secret, domains: api.test, inspect: true, paths: /pub/secret/**, decision: deny}
- {name: read, domains: api.test, inspect: true, methods: [get, HEAD], paths: ['/pub/**', '/v{1,2}/*/info'], decision: allow}",
    );
    let table = [
        (
            "read",
            "GET /pub|GET /pub/|HEAD /pub/a/b|GET /%70ub/a|GET /x/../pub//a|GET /pub/a%2fb|GET /v2/a/info",
        ),
        ("read", "GET /pub/secrets|GET /pub/100%|GET /pub/a;v=1|GET /pub/secret/.."),
        (
            "secret",
            "GET /pub/secret|GET //pub//secret/|GET /pub/./a/../secret/x|GET /pub/%73ecret|GET /pub/SECRET",
        ),
        ("secret", "GET /pub/a/%2e%2E/secret|GET /pub%2fsecret|GET /pub/%2573ecret|GET /pub/secret;a/x"),
        ("secret", "GET /pub\\secret|GET /pub/..;/x|GET /pub/..%2fx|GET /pub/%252e%252e/x|GET /pub/a%00"),
        (
            "default-deny-network",
            "POST /pub|GET+DELETE /pub|GET /pub/../x|GET /public|GET /PUB|GET /v1/a%2fb/info",
        ),
    ];
    for (rule, lines) in table {
        for line in lines.split('|') {
            assert_eq!(on_api(&policy, Traffic::Request(&request(line, None))).0, rule, "{line}");
        }
    }
    assert_eq!(Request::normalize("//a/./%62/c/%2e%2e/"), "/a/%62/");
}

#[test]
fn a_rule_about_requests_has_the_whole_connection_inspected() {
    let open = "{name: open, decision: allow}";
    let policy = policy(&format!(
        "network_rules: [{{domains: api.test, inspect: true, methods: DELETE, decision: deny}}, {open}]"
    ));
    assert_eq!(on_api(&policy, Traffic::Unread), ("open".to_owned(), true));
    assert_eq!(on_api(&policy, Traffic::Opaque).0, "cannot-inspect");
    assert!(policy.network.judge_lookup("api.test", &Mirrors).rule.permits());
    assert!(policy.network.opens_tls());

    let by_address = super::policy("network_rules: {cidrs: 192.0.2.1, inspect: true, decision: allow}");
    assert_eq!(by_address.network.decide("192.0.2.1:443".parse().unwrap()).name, "cannot-inspect");
    let plain = super::policy(&format!("network_rules: {open}"));
    assert_eq!(on_api(&plain, Traffic::Opaque), ("open".to_owned(), false));
    assert!(!plain.network.opens_tls());
}

const SERVICE: &str = "http_services:\n- name: api\n  upstream: https://api.test/v1/\n";

#[test]
fn a_service_allows_its_routes_at_its_own_url_and_yields_only_to_the_operator() {
    let text = format!(
        "{SERVICE}  rules: [{{name: list, methods: GET, paths: /items/*, decision: allow}}]
network_rules: {{name: rest, decision: deny}}"
    );
    let policy = policy(&text);
    let rule = |line, service| {
        let (host, request) = (Host::Name("api.test".to_owned()), request(line, service));
        let (_, rule) = policy.network.judge_service(&host, 443, Traffic::Request(&request)).unwrap();
        (rule.name.as_str(), rule.permits())
    };
    assert_eq!(rule("GET /v1/items/7", Some("api")), ("list", true));
    for (line, service) in
        [("GET /items/7", Some("api")), ("PUT /v1/items/7", Some("api")), ("GET /v1/items/7", None)]
    {
        assert_eq!(rule(line, service), ("http-service:api", false), "{line}");
    }
    assert_eq!(on_api(&policy, Traffic::Unread).0, "http-service:api");
    assert!(!policy.network.opens_tls());
    let system = ["network_rules: {name: operator, domains: api.test, decision: deny}"];
    assert_eq!(on_api(&compile(source("main", &text), &[], &system).unwrap(), Traffic::Unread).0, "operator");
}

#[test]
fn a_request_rule_or_a_service_that_cannot_be_enforced_is_an_error_with_its_line() {
    let service = |rest: &str| format!("{SERVICE}{rest}");
    for (body, expected) in [
        (
            "network_rules:\n- {methods: GET, decision: allow}".into(),
            ":4: rule network_rules[0]: `methods` and",
        ),
        ("network_rules:\n- {inspect: true, paths: a, decision: deny}".into(), ":4: bad path `a`"),
        ("network_rules:\n- {inspect: true, paths: '/a?b=c', decision: deny}".into(), "the query is not"),
        (
            "providers:\n  v: {address: a, auth: {method: token}, type: vault}".into(),
            ":4: this build has no provider of type `vault`",
        ),
        ("providers:\n  v: {type: file, pth: /a}".into(), ":4: provider v: unknown key `pth`"),
        ("providers:\n  v: {type: env, path: /a}".into(), ":4: provider v: `env` takes `variable`"),
        (
            service("  secret: {ref: 'aws-sm://a'}"),
            ":4: service api: this build has no provider of type `aws-sm`",
        ),
        (service("  secret: {ref: other}"), "`secret.ref` must be"),
        (service("  secret: {ref: 'env://A', format: x}"), ":6: a format has one"),
        (service("  inject: {header: {name: a, template: b}}"), "need `secret`"),
        (
            service("  secret: {ref: 'env://A'}\n  inject: {header: {name: a, template: b}}"),
            "`template` must",
        ),
        (service("- {name: api, upstream: 'http://b.test'}"), ":6: service api: its name is taken"),
        (
            service("dns_redirects: {match: api, resolve_to: 192.0.2.1}"),
            ":6: rule dns_redirects[0]: the host of",
        ),
        ("http_services: {name: a, upstream: 'https://u:p@a.test'}".into(), ":3: `upstream` must be"),
    ] {
        assert!(error(&body).contains(expected), "{}", error(&body));
    }
    let borrowing = source("main", &service("  secret: {ref: theirs}"));
    assert!(compile(borrowing, &[], &["providers: {theirs: {type: env, variable: A}}"]).is_err());
}
