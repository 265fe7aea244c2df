//! Which connections may lead to a host that `git_rules` cover, by its name or in another way.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use agentsh_policy::Policy;
use agentsh_policy::git::GitRules;
use agentsh_policy::network::Host;
use tokio::time::timeout;

use crate::dns::OPTIONAL_LOOKUP_TIME;
use crate::listeners::Flow;
use crate::proxy::plan::{Carrying, DialError, Plan, Target};
use crate::session::NetSession;

const SSH_PORT: u16 = 22;
/// How long the addresses of a covered host are kept, or the fact that it has none.
const REMEMBERED: Duration = Duration::from_secs(60);

async fn addresses(session: &NetSession, name: &str) -> Vec<IpAddr> {
    let resolver = &session.egress.resolver;
    let known = session.git_hosts.lock().get(name).filter(|it| it.0.elapsed() < REMEMBERED).cloned();
    if resolver.is_assuming() || known.is_some() {
        return known.map(|it| it.1).unwrap_or_default();
    }
    let found = timeout(OPTIONAL_LOOKUP_TIME, resolver.lookup(name)).await.unwrap_or_default();
    session.git_hosts.lock().insert(name.to_owned(), (Instant::now(), found.clone()));
    found
}

/// The covered host that is at `address`. The session need not have looked it up.
async fn host_at(session: &NetSession, rules: &GitRules, address: IpAddr) -> Option<Host> {
    let mut known = session.names_of(address).into_iter().map(Host::Name).chain([Host::Address(address)]);
    if let Some(host) = known.find(|host| rules.covers(host)) {
        return Some(host);
    }
    for host in rules.named_hosts() {
        if let Host::Name(name) = &host
            && Box::pin(addresses(session, name)).await.contains(&address)
        {
            return Some(host);
        }
    }
    None
}

/// Whether `target` is a site of its own at `address`, as the hosts file or a network rule says.
/// Any other name may be one more way to the server's default site.
fn is_own_site(session: &NetSession, policy: &Policy, target: &Target, address: IpAddr) -> bool {
    let Host::Name(name) = &target.host else { return false };
    let is_listed = || policy.network.judge_lookup(name, &session.known_hosts()).by_name;
    let is_there =
        || target.dialled != Some(address) || session.answers.lock().addresses(name).contains(&address);
    name != "localhost"
        && policy.network.dns_redirect(name).is_none()
        && (session.egress.resolver.hosts().addresses(name).contains(&address) || is_listed() && is_there())
}

/// Has `plan` inspect what may reach a covered host, and refuse SSH. `target` is as the client gave it.
pub async fn cover(plan: &mut Plan, caller: &Flow, target: &Target, carrying: Carrying<'_>) {
    let (session, policy) = (&*caller.session, caller.policy());
    if policy.git.is_empty() || plan.ways.is_empty() {
        return;
    }
    let aliases = plan.service.iter().flat_map(|service| service.hosts());
    let named = [&target.host].into_iter().chain(aliases).find(|host| policy.git.covers(host)).cloned();
    // Another site at the same address is read too, since a request inside its TLS can name any host.
    let (mut host, mut is_shared) = (named.filter(|host| matches!(host, Host::Name(_))), false);
    let places: Vec<_> =
        plan.ways.iter().filter_map(|way| Some((way.address?, way.is_redirected()))).collect();
    let has_sites = target.port != SSH_PORT && !matches!(carrying, Carrying::Other);
    for (address, is_redirected) in places {
        if host.is_none()
            && let Some(found) = host_at(session, &policy.git, address).await
        {
            let is_other = matches!(found, Host::Name(_))
                && has_sites
                && !is_redirected
                && is_own_site(session, &policy, target, address);
            (host, is_shared) = ((!is_other).then_some(found), true);
        }
    }
    let host = host.or_else(|| Some(plan.target.host.clone()).filter(|host| policy.git.covers(host)));
    let is_request = matches!(carrying, Carrying::Request(_) | Carrying::TunnelledRequest(_));
    if let Some(host) = host.as_ref().filter(|_| target.port == SSH_PORT && !is_request) {
        return plan.overrule(policy.git.other_transport(host));
    }
    plan.inspect |= (is_shared || host.is_some()) && !matches!(carrying, Carrying::Other);
    plan.git_host = host;
}

/// Refuses a connection to a covered host that `opening` shows to be SSH, a push in git's own protocol,
/// or any other text, which a server might take for HTTP. Databases and the like pass.
pub fn admit(plan: &Plan, caller: &Flow, opening: &[u8], is_greeting: bool) -> Result<(), DialError> {
    let start = &opening[..opening.len().min(4)];
    let may_push = if is_greeting {
        b"SSH-".starts_with(start)
    } else {
        let is_fetch =
            start.iter().all(u8::is_ascii_hexdigit) && opening[start.len()..].starts_with(b"git-upload-");
        !is_fetch && start.iter().all(|it| it.is_ascii_alphanumeric() || b" \t\r\n-/".contains(it))
    };
    let Some(host) = plan.git_host.as_ref().filter(|_| may_push && !opening.is_empty()) else {
        return Ok(());
    };
    let rule = caller.policy().git.other_transport(host);
    if rule.refuses() {
        return Err(plan.refuse(caller, rule));
    }
    plan.note(caller, &rule);
    Ok(())
}
