//! Changing what an `execve` starts, for redirects and per-command environments.
//!
//! A seccomp listener cannot edit a call, and the caller's memory may be its parent's too. So the
//! exec goes ahead under ptrace. When it stops, the process has fresh memory and has run nothing of
//! the new program; we point it at a second exec, which is judged like any other.

use agentsh_broker::Replacement;
use agentsh_sys as sys;
use agentsh_sys::{Pid, arch, ptrace};
use rustix::io::Result;

/// `release` lets the held exec go on. True if the replacement is under way.
pub fn relaunch(thread: Pid, replacement: &Replacement, release: impl FnOnce()) -> Result<bool> {
    ptrace::seize(thread, 0)?;
    release();
    // A failed exec reports nothing, so ask for a stop in any case.
    let _ = ptrace::interrupt(thread);
    // A thread that calls exec takes on its process's id, so wait for any tracee of this thread.
    let Ok(Some((pid, status, _))) = sys::process::wait(-1, libc::__WALL | libc::__WNOTHREAD) else {
        return Ok(false);
    };
    if !libc::WIFSTOPPED(status) {
        return Ok(false);
    }
    let event = status >> 16;
    if event == libc::PTRACE_EVENT_EXEC && plant(pid, replacement).is_err() {
        let _ = sys::signals::send(pid, libc::SIGKILL);
    }
    if ptrace::detach(pid, if event == 0 { libc::WSTOPSIG(status) } else { 0 }).is_err() {
        // It was killed meanwhile, and its parent hears of that only after its tracer has.
        let _ = sys::process::wait(pid, libc::__WALL);
    }
    Ok(event == libc::PTRACE_EVENT_EXEC)
}

/// For a process that is stopped at the end of an exec.
pub fn plant(pid: Pid, replacement: &Replacement) -> Result<()> {
    let mut registers = ptrace::registers(pid)?;
    let (stack, entry) = arch::stack_and_entry(&registers);
    let base = (stack - replacement.lay_out(0).0.len() as u64 - 8) & !15;
    let (bytes, arguments) = replacement.lay_out(base);
    ptrace::write(pid, base, &bytes)?;
    ptrace::write(pid, entry, arch::SECOND_EXEC)?;
    arch::set_exec_arguments(&mut registers, arguments);
    ptrace::set_registers(pid, &registers)
}
