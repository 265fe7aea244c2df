//! The network section of an SDK's policy.

use std::net::IpAddr;

use super::closing::SdkSection;
use super::{allows, decision, denies};
use crate::LoadError;
use crate::document::{Document, Stage, Written};
use crate::glob::Wildcard;
use crate::load::Source;
use crate::network::Cidr;
use crate::network::written::NetworkRule;
use crate::rule::Decision;
use crate::yaml::{self, List, Word};

pub(super) fn domains(rule: &NetworkRule) -> impl Iterator<Item = &Wildcard> {
    rule.domains.iter().flat_map(|list| list.values()).flat_map(|pattern| &pattern.0)
}

/// Every preset that allows any host allows one whose first label is this.
fn is_registry(domain: &Wildcard) -> bool {
    domain.literal().is_some_and(|name| name.starts_with(b"registry."))
}

impl SdkSection for NetworkRule {
    fn is_catch_all(&self) -> bool {
        denies(self)
            && self.ports.is_none()
            && self.cidrs.is_none()
            && self.registries.is_none()
            && (self.domains.is_none() || domains(self).any(Wildcard::matches_everything))
    }

    fn could_be_preset(ahead: &[Self]) -> bool {
        ahead.iter().any(|rule| allows(rule) && domains(rule).any(is_registry))
    }

    fn hold_preset(behind: &[Self]) -> bool {
        let closed = behind.iter().position(Self::is_catch_all);
        // The one preset with no catch-all is a single rule for two registries.
        let is_open_preset =
            |rule: &Self| allows(rule) && domains(rule).count() > 1 && domains(rule).all(is_registry);
        closed.is_some_and(|at| at == 0 || Self::could_be_preset(&behind[..at]))
            || behind.iter().any(is_open_preset)
    }
}

/// The names of package registries among the hosts that a preset allows. The SDKs promise that no feed
/// blocks those, and leave their own list of them out when the feeds are the user's.
pub fn registries(rules: &[NetworkRule]) -> Vec<String> {
    const WORDS: [&str; 7] = ["registry", "pypi", "pythonhosted", "crates", "golang", "maven", "rubygems"];
    let preset = rules.iter().take_while(|rule| !rule.is_catch_all()).filter(|rule| allows(*rule));
    let names = preset.flat_map(domains).filter_map(|it| String::from_utf8(it.literal()?).ok());
    names.filter(|name| name.split('.').any(|label| WORDS.contains(&label))).collect()
}

pub fn allows_any(rules: &[NetworkRule]) -> bool {
    let is_end = |rule: &NetworkRule| rule.is_catch_all() && rule.placement().stage != Stage::Default;
    let mut live = rules.iter().take_while(|rule| !is_end(rule));
    live.any(|rule| allows(rule) || decision(rule) == Some(Decision::Redirect))
}

/// The TypeScript SDK has no `cidrs`, so its users list an address among the domains, where it would
/// match nothing. Such a rule gets a twin for its addresses.
pub fn match_addresses(rules: &mut Vec<NetworkRule>, source: &Source) -> Result<(), LoadError> {
    let addresses = |rule: &NetworkRule| -> Vec<IpAddr> {
        let names = domains(rule).filter(|_| rule.cidrs.is_none()).filter_map(Wildcard::literal);
        names.filter_map(|name| str::from_utf8(&name).ok()?.parse().ok()).collect()
    };
    if rules.iter().all(|rule| addresses(rule).is_empty()) {
        return Ok(());
    }
    let copy: Document = yaml::parse(&source.label, &source.text)?;
    for (index, mut twin) in copy.network_rules.0.into_iter().enumerate() {
        let listed = addresses(&twin);
        let at = rules.iter().position(|rule| rule.placement().index == Some(index));
        let Some(at) = at.filter(|_| !listed.is_empty()) else { continue };
        twin.domains = None;
        twin.cidrs = Some(List(listed.iter().map(|it| Word(Cidr(it.to_canonical().into()))).collect()));
        let placement = twin.placement_mut();
        placement.index = Some(index);
        placement.reason = Some("the addresses among its domains");
        placement.change("domains", ());
        placement.change("cidrs", listed.iter().map(IpAddr::to_string).collect::<Vec<_>>());
        rules.insert(at, twin);
    }
    Ok(())
}
