//! Calls that name a process by a descriptor, and a new launcher's trial of the brokers.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use agentsh_sys::procfs::{self, Fields};
use agentsh_sys::{Pid, signals};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, Result};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use super::ProcessBroker;
use crate::call::Reply;

impl ProcessBroker<'_> {
    /// `pidfd_getfd`. The handle could be swapped, so this never continues.
    pub(crate) fn take_from_other(&self, number: i32, wanted: i32, flags: i32) -> Result<Reply> {
        let (handle, pid) = self.process_handle(number)?;
        self.look_into(pid)?;
        let flags = PidfdGetfdFlags::from_bits_retain(flags.cast_unsigned());
        Ok(Reply::Descriptor { file: pidfd_getfd(handle, wanted, flags)?, close_on_exec: true })
    }

    /// One of the caller's pidfds or folders in `/proc`, and the process that it names.
    pub(crate) fn process_handle(&self, number: i32) -> Result<(OwnedFd, Pid)> {
        let handle = self.descriptor(number)?;
        let described = Fields::descriptor(std::process::id().cast_signed(), handle.as_raw_fd())?;
        let pid = match described.pid("Pid") {
            Ok(pid) => pid,
            Err(_) if signals::send_by_handle(handle.as_fd(), 0) == Err(Errno::BADF) => {
                return Err(Errno::BADF);
            }
            Err(_) => procfs::process_at(&handle).ok_or(Errno::SRCH)?,
        };
        Ok((handle, pid))
    }

    /// Does for a new launcher all that brokers need of a backend. It grants nothing.
    pub(crate) fn trial(&self, address: u64, descriptor: Option<i32>) -> Result<Reply> {
        self.call.read(address, &mut [0; 4])?;
        descriptor.map(|number| self.descriptor_of(self.call.thread(), number)).transpose()?;
        self.verify()?;
        Ok(Reply::Descriptor { file: eventfd(0, EventfdFlags::CLOEXEC)?, close_on_exec: true })
    }
}
