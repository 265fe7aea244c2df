//! Counts connections by who holds them, so that no caller can use up the daemon's descriptors.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use agentsh_session::Peer;
use parking_lot::Mutex;

use crate::access::{PeerOrigin, TcpSource};

/// Every shell that is running holds one.
const PER_USER: usize = 2048;
const PER_SESSION: usize = 256;
const PER_ADDRESS: usize = 128;
const FOR_ALL_STRANGERS: usize = 512;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Holder {
    User(u32),
    Session(String),
    Address(IpAddr),
    Strangers,
}

#[derive(Default, Clone)]
pub struct Slots(Arc<Mutex<HashMap<Holder, usize>>>);

/// Dropping it gives the place back.
pub struct Slot {
    slots: Slots,
    holders: Vec<(Holder, usize)>,
}

impl Slots {
    pub fn take(&self, origin: &PeerOrigin, address: Option<IpAddr>) -> Option<Slot> {
        let holders = match origin {
            PeerOrigin::Known(Peer::Session(id, _)) => vec![(Holder::Session(id.clone()), PER_SESSION)],
            PeerOrigin::Known(Peer::User(user) | Peer::Keyed(user, _))
            | PeerOrigin::Tcp { source: TcpSource::Local(user), .. } => {
                vec![(Holder::User(user.uid), PER_USER)]
            }
            PeerOrigin::Tcp { .. } => {
                let own = address.map(|address| (Holder::Address(address), PER_ADDRESS));
                own.into_iter().chain([(Holder::Strangers, FOR_ALL_STRANGERS)]).collect()
            }
        };
        let mut counts = self.0.lock();
        if holders.iter().any(|(holder, limit)| counts.get(holder).is_some_and(|count| count >= limit)) {
            return None;
        }
        holders.iter().for_each(|(holder, _)| *counts.entry(holder.clone()).or_default() += 1);
        Some(Slot { slots: self.clone(), holders })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut counts = self.slots.0.lock();
        for (holder, _) in &self.holders {
            if let Some(count @ 2..) = counts.remove(holder) {
                counts.insert(holder.clone(), count - 1);
            }
        }
    }
}
