//! Puts what was recorded to the policy that was written from it.

use agentsh_base::text::printable;
use agentsh_policy::commands::Invocation;
use agentsh_policy::files::{MostPrivileged, Ops};
use agentsh_policy::network::{Query, RegistryHosts};
use agentsh_policy::{Policy, Rule};

use crate::learn::{Activity, HostFacts, commands, network};

impl RegistryHosts for HostFacts<'_> {
    fn ports(&self, ecosystem: &'static str, host: &str) -> Vec<u16> {
        let is_host =
            |listed: &str| listed == host || (listed == "localhost" && matches!(host, "127.0.0.1" | "::1"));
        self.registries
            .iter()
            .filter(|it| it.ecosystem == ecosystem && is_host(&it.host))
            .map(|it| it.port)
            .collect()
    }
}

/// What the session did and `policy` would refuse, one line each.
pub fn unmet(policy: &Policy, record: &Activity, facts: &HostFacts<'_>) -> Vec<String> {
    let mut lines = Vec::new();
    let mut judge = |operation: &str, target: &str, rule: &Rule| {
        lines
            .extend(rule.refuses().then(|| printable(&format!("{operation} {target} (rule={})", rule.name))));
    };
    for (path, used) in &record.files {
        for op in used.ops {
            let rule = match op {
                Ops::SYMLINK => policy.files.symlink(path.as_bytes(), &MostPrivileged),
                _ => policy.files.decide(path.as_bytes(), op, &MostPrivileged),
            };
            judge(op.name(), path, rule);
        }
    }
    for (program, calls) in &record.programs {
        for (called, first) in calls {
            let args: Vec<Vec<u8>> = first.iter().map(|word| word.as_bytes().to_vec()).collect();
            let typed = commands::typed(facts, program, called).as_bytes();
            let invocation = Invocation { typed, resolved: program.as_bytes(), args: &args, depth: 0 };
            judge("exec", program, &policy.commands.decide(&invocation, false).rule);
        }
    }
    for peer in network::reached(record) {
        let query =
            Query { name: peer.name.as_deref(), address: peer.address, port: peer.port, vouched: false };
        let host = peer.name.clone().or(peer.address.map(|address| address.to_string())).unwrap_or_default();
        judge("connect", &format!("{host}:{}", peer.port), policy.network.judge(&query, facts).rule);
    }
    lines.dedup();
    lines
}
