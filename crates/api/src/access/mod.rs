//! Finds out who is at the far end of a connection.

pub mod browser;
mod keys;
pub mod owner;

use std::sync::Arc;

use agentsh_broker::Identity;
use agentsh_session::{Error, Peer};
use hyper::HeaderMap;

pub use self::keys::Keys;

/// What a connection itself says about its far end.
#[derive(Clone)]
pub enum PeerOrigin {
    /// All of it: the unix socket has told us the user, or a broker the session. Keys change nothing.
    Known(Peer),
    Tcp {
        source: TcpSource,
        keys: Option<Arc<Keys>>,
    },
}

#[derive(Clone)]
pub enum TcpSource {
    Local(Identity),
    Remote,
    /// On this machine, but its socket has no owner any more.
    Unknown,
}

impl PeerOrigin {
    pub fn peer(&self, headers: &HeaderMap) -> Result<Peer, Error> {
        let (source, keys) = match self {
            Self::Known(peer) => return Ok(peer.clone()),
            Self::Tcp { source, keys } => (source, keys),
        };
        let key = keys.as_ref().map(|keys| keys.presented(headers)).transpose()?;
        match (source, key) {
            (TcpSource::Local(user), None) => Ok(Peer::User(user.clone())),
            (TcpSource::Local(user), Some(key)) => match &key.user {
                // Root could become that user anyway, and is who a reverse proxy may be.
                Some(named) if user.uid == 0 => Ok(Peer::Keyed(named.clone(), key.role)),
                Some(named) if named.uid != user.uid => {
                    Err(Error::Refused(format!("the key `{}` is another user's", key.id)))
                }
                _ => Ok(Peer::Keyed(user.clone(), key.role)),
            },
            (TcpSource::Remote, Some(key)) => {
                let user = key.user.clone().map_or_else(Identity::current, Ok);
                Ok(Peer::Keyed(user.map_err(Error::io("find the daemon's user"))?, key.role))
            }
            (TcpSource::Remote, None) | (TcpSource::Unknown, _) => {
                Err(Error::Refused("cannot tell which user this connection belongs to".to_owned()))
            }
        }
    }
}
