//! Network rules for the hosts that were reached. Names are never widened to a wildcard: one
//! subdomain of a hosting service says nothing of the next.

use std::collections::{BTreeMap, BTreeSet};

use agentsh_policy::network::is_internal;

use crate::learn::HostFacts;
use crate::learn::names::escape;
use crate::learn::record::{Activity, Contact};
use crate::learn::yaml::YamlRule;

/// Where the kernel's range for a listener on port 0 starts.
const EPHEMERAL: u16 = 32768;
/// What goes to this port reaches only the session's resolver.
const DNS: u16 = 53;

/// Without those whose address a resolver only ranked.
pub fn reached(record: &Activity) -> impl Iterator<Item = &Contact> {
    let named: BTreeSet<u16> = record.peers.iter().filter(|it| it.name.is_some()).map(|it| it.port).collect();
    let is_ranking =
        move |it: &Contact| it.is_probe && (matches!(it.port, 0 | u16::MAX) || named.contains(&it.port));
    record.peers.iter().filter(move |peer| !is_ranking(peer))
}

fn ecosystem(facts: &HostFacts<'_>, peer: &Contact) -> Option<&'static str> {
    let host = peer.name.clone().or(peer.address.map(|address| address.to_string()))?;
    let is_local = peer.address.is_some_and(|address| address.is_loopback());
    let is_host = |listed: &str| listed == host || (is_local && listed == "localhost");
    facts.registries.iter().find(|it| it.port == peer.port && is_host(&it.host)).map(|it| it.ecosystem)
}

/// Whether a look-up of `name` works without a rule of its own.
fn is_implied(name: &str, reached: &BTreeSet<&str>) -> bool {
    // A resolver tries the name with each of its search domains.
    let mut stems = name.match_indices('.').map(|(at, _)| &name[..at]).chain([name]);
    name == "localhost" || stems.any(|stem| reached.contains(stem))
}

pub fn rules(record: &Activity, facts: &HostFacts<'_>) -> Vec<YamlRule> {
    let mut ecosystems = BTreeSet::new();
    // For each name or address: the private addresses behind that name, and its ports.
    let mut hosts = BTreeMap::<(&str, String), (BTreeSet<String>, BTreeSet<u16>)>::new();
    for peer in reached(record) {
        let (kind, host, port) = match (ecosystem(facts, peer), &peer.name, peer.address) {
            (Some(ecosystem), ..) => {
                ecosystems.insert(ecosystem);
                continue;
            }
            (None, Some(name), _) => ("allow-hosts", escape(name), peer.port),
            (None, None, Some(it)) if it.is_loopback() => {
                ("allow-loopback", it.to_string(), peer.port.min(EPHEMERAL))
            }
            (None, None, Some(address)) => ("allow-addresses", address.to_string(), peer.port),
            (None, None, None) => continue,
        };
        let (private, ports) = hosts.entry((kind, host)).or_default();
        private.extend(
            peer.address.filter(|&it| peer.name.is_some() && is_internal(it)).map(|it| it.to_string()),
        );
        ports.insert(port);
    }
    let names: BTreeSet<&str> = reached(record).filter_map(|peer| peer.name.as_deref()).collect();
    for name in record.lookups.iter().filter(|name| !is_implied(name, &names)) {
        hosts.insert(("allow-lookups", escape(name)), (BTreeSet::new(), [DNS].into()));
    }

    let mut alike = BTreeMap::<_, Vec<String>>::new();
    for ((kind, host), reach) in hosts {
        alike.entry((kind, reach)).or_default().push(host);
    }
    let mut rules = Vec::new();
    if !ecosystems.is_empty() {
        rules.push(YamlRule::named("allow-registries").list("registries", ecosystems).allow());
    }
    let mut counts = BTreeMap::<&str, usize>::new();
    for ((kind, (private, ports)), hosts) in alike {
        let count = counts.entry(kind).and_modify(|count| *count += 1).or_insert(1);
        let rule = YamlRule::named(&if *count == 1 { kind.to_owned() } else { format!("{kind}-{count}") });
        let rule = match kind {
            "allow-lookups" => {
                rule.because("These were only looked up, and port 53 allows no more.").list("domains", hosts)
            }
            "allow-hosts" => rule.list("domains", hosts).list("cidrs", private),
            _ => rule.list("cidrs", hosts),
        };
        let spell = |port: &u16| match (kind, *port) {
            ("allow-loopback", EPHEMERAL) => format!("{EPHEMERAL}-{}", u16::MAX),
            _ => port.to_string(),
        };
        rules.push(rule.list("ports", ports.iter().map(spell)).allow());
    }
    rules
}
