//! Runs the session's filter on a call. That stands in for a kernel that will not, and tells our own
//! stops from those that a program's own filter asks for.

use agentsh_sys::ptrace::SyscallEntry;
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET,
};

#[derive(Debug, PartialEq, Eq)]
pub enum BpfAction {
    Allow,
    Judge,
    Fail(i32),
}

pub fn run(program: &[u8], call: &SyscallEntry) -> BpfAction {
    let answer = evaluate(program, call).unwrap_or(libc::SECCOMP_RET_KILL_PROCESS);
    match answer & libc::SECCOMP_RET_ACTION_FULL {
        libc::SECCOMP_RET_ALLOW => BpfAction::Allow,
        libc::SECCOMP_RET_TRACE => BpfAction::Judge,
        libc::SECCOMP_RET_ERRNO => BpfAction::Fail((answer & libc::SECCOMP_RET_DATA).cast_signed()),
        _ => BpfAction::Fail(libc::ENOSYS),
    }
}

/// `None` for an instruction that neither we nor libseccomp write.
fn evaluate(program: &[u8], call: &SyscallEntry) -> Option<u32> {
    // The 32-bit words of a `seccomp_data`. No rule looks at the instruction pointer.
    let word = |index: usize| match index {
        0 => Some(call.number as u32),
        1 => Some(call.architecture),
        _ => call.arguments.get(index.checked_sub(4)? / 2).map(|whole| (whole >> (32 * (index % 2))) as u32),
    };
    let (instructions, _) = program.as_chunks::<8>();
    let (mut next, mut loaded) = (0, 0);
    loop {
        let &[low, high, if_true, if_false, ref value @ ..] = instructions.get(next)?;
        let (code, value) = (u32::from(u16::from_ne_bytes([low, high])), u32::from_ne_bytes(*value));
        let branch = |holds: bool| usize::from(if holds { if_true } else { if_false });
        next += 1;
        match code {
            _ if code == BPF_LD | BPF_ABS => loaded = word(value as usize / 4)?,
            _ if code == BPF_JMP | BPF_JEQ => next += branch(loaded == value),
            _ if code == BPF_JMP | BPF_JGT => next += branch(loaded > value),
            _ if code == BPF_JMP | BPF_JGE => next += branch(loaded >= value),
            _ if code == BPF_JMP | BPF_JSET => next += branch(loaded & value != 0),
            _ if code == BPF_JMP | BPF_JA => next += value as usize,
            _ if code == BPF_ALU | BPF_AND => loaded &= value,
            BPF_RET => return Some(value),
            _ => return None,
        }
    }
}
