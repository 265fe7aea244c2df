//! The user behind a name or an id.

use agentsh_base::accounts::{Account, parse_id};
use agentsh_broker::Identity;

/// The group of a user who has no account.
const NO_GROUP: u32 = 65_534;

pub fn user_id(name: &str) -> Option<u32> {
    Account::by_name(name).map(|account| account.uid).or_else(|| parse_id(name.as_bytes()))
}

/// The user as a login would leave them. A TCP socket has an owner, but no groups.
pub fn identity(uid: u32) -> Identity {
    Identity::current().ok().filter(|own| own.uid == uid).unwrap_or_else(|| match Account::by_id(uid) {
        Some(account) => Identity { uid, gid: account.gid, groups: account.groups() },
        None => Identity { uid, gid: NO_GROUP, groups: Vec::new() },
    })
}
