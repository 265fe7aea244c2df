//! Who is calling, and which sessions they may touch.

use agentsh_base::accounts::Account;
use agentsh_broker::Identity;
use agentsh_policy::keywords;
use uuid::Uuid;

use crate::Error;
use crate::session::Session;

/// The group of a user who has no account.
const NO_GROUP: u32 = 65_534;

/// The user as a login would leave them. A TCP socket has an owner, but no groups.
pub fn identity(uid: u32) -> Identity {
    Identity::current().ok().filter(|own| own.uid == uid).unwrap_or_else(|| match Account::by_id(uid) {
        Some(account) => Identity { uid, gid: account.gid, groups: account.groups() },
        None => Identity { uid, gid: NO_GROUP, groups: Vec::new() },
    })
}

keywords!(Role, "role", [("agent", Self::Agent), ("approver", Self::Approver), ("admin", Self::Admin)]);

/// What an API key is good for. No role reaches further than its user could without a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Its user's own sessions, even if that is root.
    Agent,
    /// Reading, and answering approvals.
    Approver,
    Admin,
}

/// Who a request is from.
#[derive(Debug, Clone)]
pub enum Peer {
    User(Identity),
    Keyed(Identity, Role),
    /// A process inside the session with this id and instance. A connection can outlast its session,
    /// and must be no use in the next one of that name.
    Session(String, Uuid),
}

impl Peer {
    /// The user, for a call that only reads.
    pub fn reader(&self) -> Result<&Identity, Error> {
        match self {
            Self::User(user) | Self::Keyed(user, _) => Ok(user),
            Self::Session(..) => Err(Error::Forbidden(
                "a session may only run commands in itself, read its own denials and use its own trash",
            )),
        }
    }

    /// The user, for a call that changes or runs something.
    pub fn user(&self) -> Result<&Identity, Error> {
        match self {
            Self::Keyed(_, Role::Approver) => {
                Err(Error::Refused("an approver's key can only read".to_owned()))
            }
            _ => self.reader(),
        }
    }

    /// For a call that a session may make about itself, and a user about their sessions.
    pub fn may_act(&self) -> Result<(), Error> {
        if matches!(self, Self::Session(..)) { Ok(()) } else { self.user().map(drop) }
    }

    pub fn sees_all(&self) -> bool {
        matches!(self, Self::User(user) | Self::Keyed(user, Role::Admin | Role::Approver) if user.uid == 0)
    }

    /// For a session that is not running, and so has no process that could ask.
    pub fn may_use_stored(&self, owner: u32) -> bool {
        self.reader().is_ok_and(|user| self.sees_all() || user.uid == owner)
    }

    pub fn may_use(&self, session: &Session) -> bool {
        match self {
            Self::User(user) | Self::Keyed(user, _) => self.sees_all() || user.uid == session.owner.uid,
            Self::Session(_, instance) => *instance == session.instance,
        }
    }
}
