//! Which mechanism takes which of a session's calls, given what the host allows.

use std::os::fd::AsRawFd;

use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, getuid, pidfd_getfd, pidfd_open};
use rustix::thread::{CapabilitySet, capabilities};
use serde::{Deserialize, Serialize};

use crate::identity::Identity;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wiring {
    Listener,
    /// Without `pidfd_getfd` only a tracer can get at a caller's socket. It takes the calls that need
    /// that, and exec. The listener, which is faster, takes the rest.
    Both,
    Tracer,
    FilterOnly,
    Nothing,
}

impl Wiring {
    pub fn of(interception: Interception, takes_descriptors: bool) -> Self {
        match interception {
            Interception::Notify if takes_descriptors => Self::Listener,
            Interception::Notify => Self::Both,
            Interception::Ptrace => Self::Tracer,
            Interception::FilterOnly => Self::FilterOnly,
            Interception::Nothing => Self::Nothing,
        }
    }

    pub fn has_listener(self) -> bool {
        matches!(self, Self::Listener | Self::Both)
    }

    pub fn has_tracer(self) -> bool {
        matches!(self, Self::Tracer | Self::Both)
    }

    pub fn intercepts(self) -> bool {
        self.has_listener() || self.has_tracer()
    }
}

/// Whether `pidfd_getfd` will work on this user's processes. It goes by our real user.
pub fn takes_descriptors(owner: &Identity) -> bool {
    let may_inspect = owner.uid == getuid().as_raw()
        || capabilities(None).is_ok_and(|sets| sets.permitted.contains(CapabilitySet::SYS_PTRACE));
    may_inspect
        && pidfd_open(getpid(), PidfdFlags::empty())
            .and_then(|own| pidfd_getfd(&own, own.as_raw_fd(), PidfdGetfdFlags::empty()))
            .is_ok()
}

/// How a session's system calls reach the brokers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interception {
    Notify,
    Ptrace,
    /// They do not. A static filter refuses what it can.
    FilterOnly,
    /// They do not, and no call is refused.
    Nothing,
}
