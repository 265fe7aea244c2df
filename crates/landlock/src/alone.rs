//! The ruleset of a session that has no brokers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use agentsh_policy::Policy;
use landlock::{ABI, Access, AccessFs, AccessNet, BitFlags, NetPort, RulesetAttr, RulesetCreatedAttr, Scope};

use crate::{Error, Ruleset, Version, ports, trees};

const DNS_PORT: u16 = 53;

/// Where a session runs.
pub struct SessionPaths<'a> {
    pub workspace: &'a Path,
    /// Open whatever the policy says.
    pub proxy_port: Option<u16>,
    /// Closed whatever the policy says.
    pub api_ports: &'a [u16],
}

/// Where the ruleset and the policy differ, by the names of rules.
#[derive(Debug, Default)]
pub struct Shortfall {
    /// File rules that do not hold, or not in these folders.
    pub files: BTreeMap<String, BTreeSet<PathBuf>>,
    /// Network rules that do not hold.
    pub network: Vec<String>,
    /// Rules that allow something which the ruleset refuses.
    pub narrowed: BTreeSet<String>,
    /// `soft_delete` rules. What they would have kept cannot be deleted.
    pub unkept: BTreeSet<String>,
}

pub fn alone(
    version: Version,
    policy: &Policy,
    session_paths: &SessionPaths<'_>,
) -> Result<(Ruleset, Shortfall), Error> {
    let mut shortfall = Shortfall::default();
    let mut open = ports::open(&policy.network, version.governs_tcp(), &mut shortfall);
    let resolves_names = open.contains(&true);
    session_paths.api_ports.iter().for_each(|&port| open[usize::from(port)] = false);
    session_paths.proxy_port.iter().for_each(|&port| open[usize::from(port)] = true);

    let mut network = BitFlags::<AccessNet>::empty();
    if open[1..].contains(&false) {
        network.set(AccessNet::ConnectTcp, version.governs_tcp());
        network.set(AccessNet::ConnectSendUdp, version.governs_udp());
    }
    let mut files = version.file_rights();
    // Granted nowhere, it leaves the session its own sockets.
    files.set(AccessFs::ResolveUnix, version.governs_named_sockets());
    let mut ruleset = landlock::Ruleset::default().handle_access(files)?.scope(Scope::from_all(ABI::V6))?;
    if !network.is_empty() {
        ruleset = ruleset.handle_access(network)?;
    }
    let mut ruleset = ruleset.create()?;
    for port in 1..=u16::MAX {
        let mut rights = if open[usize::from(port)] { network } else { BitFlags::empty() };
        if port == DNS_PORT && resolves_names {
            rights |= network & AccessNet::ConnectSendUdp;
        }
        if !rights.is_empty() {
            (&mut ruleset).add_rule(NetPort::new(port, rights))?;
        }
    }
    trees::grant(&mut ruleset, version, &policy.files, session_paths.workspace, &mut shortfall)?;
    Ok((Ruleset::new(version, ruleset)?, shortfall))
}
