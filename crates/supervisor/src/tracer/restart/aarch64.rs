//! On AArch64 the kernel has settled a call by the time a tracer hears of the signal, and the result
//! has overwritten the first argument. So the tracer notes each wait as it starts, and rewinds the thread itself.

use agentsh_sys::procfs::Fields;
use agentsh_sys::signals::bit;
use agentsh_sys::{Pid, arch, ptrace};
use libc::user_regs_struct as Registers;
use rustc_hash::FxHashMap;
use rustix::io::Result;

const INTERRUPTED: i64 = -(libc::EINTR as i64);

/// For each thread, its registers at the start of its last wait, and whether it has been sent back there.
#[derive(Default)]
pub struct Interruptions(FxHashMap<Pid, (Registers, bool)>);

impl Interruptions {
    pub fn note(&mut self, thread: Pid, registers: &Registers) {
        self.0.insert(thread, (*registers, false));
    }

    pub fn forget(&mut self, thread: Pid) {
        self.0.remove(&thread);
    }

    /// For a thread about to get a signal that runs no handler, the call that has failed with EINTR.
    pub fn call(&mut self, thread: Pid, now: &Registers, signal: i32) -> Result<Option<(i64, [u64; 6])>> {
        let Some(&(start, is_rewound)) = self.0.get(&thread) else { return Ok(None) };
        let is_at = |pc: u64| (now.sp, now.pc, now.regs[8]) == (start.sp, pc, start.regs[8]);
        let has_failed = is_at(start.pc) && arch::result(now) == INTERRUPTED;
        let is_rewound = is_rewound && is_at(start.pc - 4);
        if !(has_failed || is_rewound) || Fields::status(thread)?.get("SigCgt", 16)? & bit(signal) == 0 {
            return Ok(has_failed.then(|| arch::call_of(&start)));
        }
        // Back from the handler, the thread will look as if it had just been interrupted again.
        self.forget(thread);
        if is_rewound {
            // It came on the heels of one that was ignored, and ends the wait after all.
            ptrace::set_registers(
                thread,
                &Registers { pc: start.pc, ..arch::with_result(*now, INTERRUPTED) },
            )?;
        }
        Ok(None)
    }

    /// Has that call made again, unless a handler runs.
    pub fn restart(&mut self, thread: Pid, registers: Registers, arguments: [u64; 6]) -> Result<()> {
        self.0.entry(thread).and_modify(|(_, is_rewound)| *is_rewound = true);
        ptrace::set_registers(thread, &arch::rewound(registers, arch::call_of(&registers).0, arguments))
    }
}
