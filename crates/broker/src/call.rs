//! What a broker needs from whichever mechanism intercepted a system call.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use agentsh_sys::Pid;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

/// One system call, with its thread held until the broker replies.
pub trait Call {
    fn thread(&self) -> Pid;
    /// `None` if the call was made through another architecture's interface.
    fn number(&self) -> Option<i64>;
    fn arguments(&self) -> [u64; 6];
    /// Reads the caller's memory, up to the first unmapped page. It may change again at any time.
    fn read(&self, address: u64, buffer: &mut [u8]) -> Result<usize>;
    fn write(&self, _address: u64, _bytes: &[u8]) -> Result<usize> {
        Err(Errno::FAULT)
    }
    /// Whether the thread is still held, and so whether its id still named it in earlier look-ups.
    fn is_waiting(&self) -> bool;
    /// Announces an operation that may take long, so that other calls are served meanwhile.
    /// If the caller gets a signal or dies, the operation fails with EINTR.
    /// An error must be passed on at once: the call is then judged again, on a thread that may wait.
    fn will_block(&self) -> Result<()> {
        Ok(())
    }
    /// A copy of one of the caller's descriptors, on a host without `pidfd_getfd`.
    fn descriptor(&self, _number: RawFd) -> Result<OwnedFd> {
        Err(Errno::NOSYS)
    }
    /// The caller's umask, on a host whose `/proc` does not show it.
    fn umask(&self) -> Result<u32> {
        Err(Errno::NOSYS)
    }
    fn replace_descriptor(&self, _number: RawFd, _file: BorrowedFd<'_>, _close_on_exec: bool) -> Result<()> {
        Err(Errno::NOSYS)
    }
    /// Lets this exec go on, but has it start `replacement` before the new program runs at all.
    /// True if it did; false if the exec itself failed.
    fn relaunch(&self, replacement: &Replacement) -> Result<bool>;
}

/// Stands for a thread that is held in no call which a broker could read or answer.
pub(crate) struct NoCall(pub Pid, pub Option<i64>);

impl Call for NoCall {
    fn thread(&self) -> Pid {
        self.0
    }

    fn number(&self) -> Option<i64> {
        self.1
    }

    fn arguments(&self) -> [u64; 6] {
        [0; 6]
    }

    fn read(&self, _: u64, _: &mut [u8]) -> Result<usize> {
        Err(Errno::FAULT)
    }

    fn is_waiting(&self) -> bool {
        true
    }

    fn relaunch(&self, _: &Replacement) -> Result<bool> {
        Err(Errno::NOSYS)
    }
}

/// How a call that does not fail ends.
#[derive(Debug)]
pub enum Reply {
    /// The kernel carries the call out, reading its memory afresh.
    Continue,
    Value(i64),
    Descriptor {
        file: OwnedFd,
        close_on_exec: bool,
    },
    /// [`Call::relaunch`] has answered already.
    Answered,
}

impl Reply {
    pub const DONE: Self = Self::Value(0);
}

/// What an exec is to start in place of the program that it names.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Replacement {
    pub program: Vec<u8>,
    pub argv: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
}

impl Replacement {
    /// The bytes to put at `base`, and the arguments of an `execve` that reads them there.
    pub fn lay_out(&self, base: u64) -> (Vec<u8>, [u64; 3]) {
        let table_bytes = 8 * (self.argv.len() + self.environment.len() + 2) as u64;
        let (mut table, mut strings) = (Vec::new(), [self.program.as_slice(), &[0]].concat());
        for list in [&self.argv, &self.environment] {
            for text in list {
                table.extend((base + table_bytes + strings.len() as u64).to_ne_bytes());
                strings.extend(text.iter().chain(&[0]));
            }
            table.extend(0_u64.to_ne_bytes());
        }
        table.extend(strings);
        (table, [base + table_bytes, base, base + 8 * (self.argv.len() as u64 + 1)])
    }
}
