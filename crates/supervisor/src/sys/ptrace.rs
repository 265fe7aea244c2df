//! The few ptrace requests that replacing an exec needs. They must all come from one thread.

use rustix::io::{Errno, Result};

use super::{Pid, check};

/// For requests whose `data` is a value.
fn request(request: libc::c_uint, pid: Pid, address: u64, data: u64) -> Result<()> {
    // SAFETY: `address` is the tracee's, and none of these requests reads `data` as a pointer.
    check(unsafe { libc::ptrace(request, pid, address, data) }).map(drop)
}

/// Attaches without stopping the thread. It stops after an exec, and dies if we do.
pub fn seize(thread: Pid) -> Result<()> {
    request(libc::PTRACE_SEIZE, thread, 0, (libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_EXITKILL) as u64)
}

pub fn interrupt(thread: Pid) -> Result<()> {
    request(libc::PTRACE_INTERRUPT, thread, 0, 0)
}

pub fn detach(thread: Pid, signal: libc::c_int) -> Result<()> {
    request(libc::PTRACE_DETACH, thread, 0, signal as u64)
}

/// Writes whole words, padded with zeroes. It reaches read-only code too.
pub fn write(thread: Pid, address: u64, bytes: &[u8]) -> Result<()> {
    bytes.chunks(8).zip((address..).step_by(8)).try_for_each(|(chunk, at)| {
        let mut word = [0; 8];
        word[..chunk.len()].copy_from_slice(chunk);
        request(libc::PTRACE_POKEDATA, thread, at, u64::from_ne_bytes(word))
    })
}

/// Lets `change` edit the registers of a stopped 64-bit thread.
pub fn edit_registers(
    thread: Pid,
    change: impl FnOnce(&mut libc::user_regs_struct) -> Result<()>,
) -> Result<()> {
    let transfer = |request: libc::c_uint, registers: &mut libc::user_regs_struct| {
        let mut buffer =
            libc::iovec { iov_len: size_of_val(registers), iov_base: (&raw mut *registers).cast() };
        // SAFETY: the kernel touches no more of `registers` than `buffer` says it has.
        check(unsafe { libc::ptrace(request, thread, libc::NT_PRSTATUS as usize, &raw mut buffer) })?;
        if buffer.iov_len == size_of_val(registers) { Ok(()) } else { Err(Errno::NOEXEC) }
    };
    // SAFETY: the structure is all integers.
    let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
    transfer(libc::PTRACE_GETREGSET, &mut registers)?;
    change(&mut registers)?;
    transfer(libc::PTRACE_SETREGSET, &mut registers)
}
