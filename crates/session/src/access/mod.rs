//! Who is calling, and what they may touch.

mod accounts;
pub mod browser;
mod keys;
pub mod owner;

use std::sync::Arc;

use agentsh_broker::Identity;
use hyper::HeaderMap;
use uuid::Uuid;

pub use self::accounts::identity;
pub use self::keys::Keys;
use crate::Error;
use crate::session::Session;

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
    pub(crate) fn reader(&self) -> Result<&Identity, Error> {
        match self {
            Self::User(user) | Self::Keyed(user, _) => Ok(user),
            Self::Session(..) => Err(Error::Forbidden(
                "a session may only run commands in itself, read its own denials and use its own trash",
            )),
        }
    }

    /// The user, for a call that changes or runs something.
    pub(crate) fn user(&self) -> Result<&Identity, Error> {
        match self {
            Self::Keyed(_, Role::Approver) => {
                Err(Error::Refused("an approver's key can only read".to_owned()))
            }
            _ => self.reader(),
        }
    }

    /// For a call that a session may make about itself, and a user about their sessions.
    pub(crate) fn may_act(&self) -> Result<(), Error> {
        if matches!(self, Self::Session(..)) { Ok(()) } else { self.user().map(drop) }
    }

    pub(crate) fn sees_all(&self) -> bool {
        matches!(self, Self::User(user) | Self::Keyed(user, Role::Admin | Role::Approver) if user.uid == 0)
    }

    /// For a session that is not running, and so has no process that could ask.
    pub(crate) fn may_use_stored(&self, owner: u32) -> bool {
        self.reader().is_ok_and(|user| self.sees_all() || user.uid == owner)
    }

    pub(crate) fn may_use(&self, session: &Session) -> bool {
        match self {
            Self::User(user) | Self::Keyed(user, _) => self.sees_all() || user.uid == session.owner.uid,
            Self::Session(_, instance) => *instance == session.instance,
        }
    }
}

/// What a connection itself says about its far end.
#[derive(Clone)]
pub enum Origin {
    /// All of it: the unix socket has told us the user, or a broker the session. Keys change nothing.
    Known(Peer),
    Tcp {
        source: Source,
        keys: Option<Arc<Keys>>,
    },
}

#[derive(Clone)]
pub enum Source {
    Local(Identity),
    Remote,
    /// On this machine, but its socket has no owner any more.
    Unknown,
}

impl Origin {
    pub fn peer(&self, headers: &HeaderMap) -> Result<Peer, Error> {
        let (source, keys) = match self {
            Self::Known(peer) => return Ok(peer.clone()),
            Self::Tcp { source, keys } => (source, keys),
        };
        let key = keys.as_ref().map(|keys| keys.presented(headers)).transpose()?;
        match (source, key) {
            (Source::Local(user), None) => Ok(Peer::User(user.clone())),
            (Source::Local(user), Some(key)) => match &key.user {
                // Root could become that user anyway, and is who a reverse proxy may be.
                Some(named) if user.uid == 0 => Ok(Peer::Keyed(named.clone(), key.role)),
                Some(named) if named.uid != user.uid => {
                    Err(Error::Refused(format!("the key `{}` is another user's", key.id)))
                }
                _ => Ok(Peer::Keyed(user.clone(), key.role)),
            },
            (Source::Remote, Some(key)) => {
                let user = key.user.clone().map_or_else(Identity::current, Ok);
                Ok(Peer::Keyed(user.map_err(Error::io("find the daemon's user"))?, key.role))
            }
            (Source::Remote, None) | (Source::Unknown, _) => {
                Err(Error::Refused("cannot tell which user this connection belongs to".to_owned()))
            }
        }
    }
}
