//! On x86-64 a tracer hears of a signal before the kernel settles the call that it has interrupted.

use agentsh_sys::{Pid, arch, ptrace};
use libc::user_regs_struct as Registers;
use rustix::io::Result;

use crate::tracer::stopped::ERESTARTNOHAND;

/// Nothing needs remembering.
#[derive(Default)]
pub struct Interruptions {}

impl Interruptions {
    pub fn note(&mut self, _: Pid, _: &Registers) {}

    pub fn forget(&mut self, _: Pid) {}

    /// For a thread about to get a signal, the call that is about to fail with EINTR.
    pub fn call(&mut self, _: Pid, registers: &Registers, _: i32) -> Result<Option<(i64, [u64; 6])>> {
        let has_failed = arch::result(registers) == -i64::from(libc::EINTR);
        Ok(Some(arch::call_of(registers)).filter(|&(number, _)| number >= 0 && has_failed))
    }

    /// Has that call made again, unless a handler runs.
    pub fn restart(&mut self, thread: Pid, registers: Registers, _: [u64; 6]) -> Result<()> {
        ptrace::set_registers(thread, &arch::with_result(registers, -ERESTARTNOHAND))
    }
}
