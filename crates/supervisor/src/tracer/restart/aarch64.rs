//! On AArch64 the kernel has settled a call by the time a tracer hears of the signal, and the result
//! has overwritten the first argument. So the tracer finds the call, and rewinds the thread itself.

use agentsh_sys::memory::Memory;
use agentsh_sys::procfs::{self, Fields};
use agentsh_sys::signals::bit;
use agentsh_sys::{Pid, arch, ptrace};
use libc::user_regs_struct as Registers;
use rustc_hash::FxHashMap;
use rustix::io::{Errno, Result};

const INTERRUPTED: i64 = -(libc::EINTR as i64);
const SVC: [u8; 4] = 0xd400_0001_u32.to_le_bytes();
/// Those that the kernel never restarts.
const WAITS: [i64; 6] = [
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_io_getevents,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
];
/// For each thread. Only handlers that wait, within each other, need more than one.
const MAX_HANDLED: usize = 8;

/// A stack pointer and a program counter.
type Place = (u64, u64);

#[derive(Default)]
struct History {
    /// Where it was last sent back to.
    rewound: Option<Place>,
    /// Waits that a handler has ended, with their first arguments. A thread that returns from the
    /// handler looks as if it had just waited again, but its last call was `rt_sigreturn`.
    handled: Vec<(Place, u64)>,
}

#[derive(Default)]
pub struct Interruptions(FxHashMap<Pid, History>);

/// The kernel still has it, and shows it for a thread that it takes to be in a call.
fn last_first_argument(thread: Pid, registers: &Registers) -> Result<u64> {
    ptrace::set_call(thread, registers, libc::SYS_getpid)?;
    let shown = procfs::read_at(rustix::fs::CWD, &format!("/proc/{thread}/syscall"));
    ptrace::set_call(thread, registers, -1)?;
    let shown = String::from_utf8(shown?).unwrap_or_default();
    let digits = shown.split(' ').nth(1).and_then(|word| word.strip_prefix("0x"));
    digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()).ok_or(Errno::INVAL)
}

impl Interruptions {
    pub fn forget(&mut self, thread: Pid) {
        self.0.remove(&thread);
    }

    /// For a thread about to get a signal that runs no handler, the call that has failed with EINTR.
    pub fn call(
        &mut self,
        thread: Pid,
        registers: &Registers,
        signal: i32,
    ) -> Result<Option<(i64, [u64; 6])>> {
        let (number, mut arguments) = arch::call_of(registers);
        if !WAITS.contains(&number) {
            return Ok(None);
        }
        let history = self.0.entry(thread).or_default();
        let is_rewound = history.rewound == Some(arch::stack_and_entry(registers));
        let after = registers.pc + if is_rewound { 4 } else { 0 };
        if !is_rewound {
            let mut instruction = [0; 4];
            Memory::of(thread).read(after.wrapping_sub(4), &mut instruction)?;
            if instruction != SVC || arch::result(registers) != INTERRUPTED {
                return Ok(None);
            }
            arguments[0] = last_first_argument(thread, registers)?;
        }
        let place = (registers.sp, after);
        let earlier = history.handled.iter().find(|it| it.0 == place).map(|it| it.1);
        if Fields::status(thread)?.get("SigCgt", 16)? & bit(signal) == 0 {
            let is_new = !is_rewound && earlier.is_none_or(|first| first == arguments[0]);
            return Ok(is_new.then_some((number, arguments)));
        }
        if earlier.is_none() {
            history.handled.insert(0, (place, arguments[0]));
            history.handled.truncate(MAX_HANDLED);
        }
        if is_rewound {
            // It came on the heels of one that was ignored, and ends the wait after all.
            let ended = Registers { pc: after, ..arch::with_result(*registers, INTERRUPTED) };
            ptrace::set_registers(thread, &ended)?;
        }
        Ok(None)
    }

    /// Has that call made again, unless a handler runs.
    pub fn restart(&mut self, thread: Pid, registers: Registers, arguments: [u64; 6]) -> Result<()> {
        let rewound = arch::rewound(registers, arch::call_of(&registers).0, arguments);
        self.0.entry(thread).or_default().rewound = Some(arch::stack_and_entry(&rewound));
        ptrace::set_registers(thread, &rewound)
    }
}
