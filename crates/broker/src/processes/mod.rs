//! The broker for calls that are aimed at other processes, and for calls that are refused outright.

mod blocked;
mod debuggers;
mod inspection;
pub(crate) mod signals;

use agentsh_sys::Pid;
use rustix::io::Errno;

use crate::caller::{Act, Caller};

broker_type!(ProcessBroker {});

impl ProcessBroker<'_> {
    /// Whether `thread` has the secrets of a grant in its memory, and the caller is some other program.
    pub(crate) fn is_shielded(&self, thread: Pid) -> bool {
        let grants = &self.session.lineage.grants;
        grants.holder_behind(thread).is_some_and(|it| grants.holder_behind(self.call.thread()) != Some(it))
    }

    pub(crate) fn refuse_shielded(&self, act: Act<'_>) -> Errno {
        self.refuse(
            act,
            "process-grant",
            "That process holds a login that is for it alone. It can be stopped, but not looked into.",
        )
    }
}
