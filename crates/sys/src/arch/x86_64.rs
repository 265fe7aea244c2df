//! x86-64.

use libc::user_regs_struct as Registers;

pub const AUDIT_ARCH: u32 = 0xc000_003e;
/// Set in the number of a call that has our audit architecture and another ABI: x32.
pub const FOREIGN_BIT: u32 = 0x4000_0000;

pub const RENAMEAT: i64 = libc::SYS_renameat;

/// Brokered calls that later architectures have only in their `…at` form.
pub const OLD_BROKERED: &[i64] = &[
    libc::SYS_creat,
    libc::SYS_mkdir,
    libc::SYS_mknod,
    libc::SYS_rmdir,
    libc::SYS_unlink,
    libc::SYS_symlink,
    libc::SYS_link,
    libc::SYS_rename,
    libc::SYS_chmod,
    libc::SYS_chown,
    libc::SYS_lchown,
    libc::SYS_utime,
    libc::SYS_utimes,
    libc::SYS_futimesat,
];
pub const OLD_BLOCKED: &[i64] = &[libc::SYS_uselib];

/// `execve(rdi, rsi, rdx)`, then `exit_group(126)`.
pub const SECOND_EXEC: &[u8] =
    &[0xb8, 59, 0, 0, 0, 0x0f, 0x05, 0xbf, 126, 0, 0, 0, 0xb8, 231, 0, 0, 0, 0x0f, 0x05];

pub fn stack_and_entry(registers: &Registers) -> (u64, u64) {
    (registers.rsp, registers.rip)
}

/// Puts the arguments where [`SECOND_EXEC`] expects them.
pub fn set_exec_arguments(registers: &mut Registers, arguments: [u64; 3]) {
    [registers.rdi, registers.rsi, registers.rdx] = arguments;
}

/// None: a signal leaves a call's arguments in their registers.
pub const NOTED_WAITS: &[i64] = &[];
pub const EPOLL_WAIT: i64 = libc::SYS_epoll_wait;
pub const RENAMES: [i64; 3] = [libc::SYS_rename, RENAMEAT, libc::SYS_renameat2];
/// Old calls that delete or truncate whatever their arguments.
pub const OLD_DESTRUCTIVE: &[i64] = &[libc::SYS_unlink, libc::SYS_creat];

/// Which argument holds the flags, if this call opens a file and has any.
pub fn open_flags(number: i64) -> Option<usize> {
    match number {
        libc::SYS_open => Some(1),
        libc::SYS_openat => Some(2),
        _ => None,
    }
}

/// The number and arguments of the call that a thread is about to make.
pub fn call_of(registers: &Registers) -> (i64, [u64; 6]) {
    let Registers { orig_rax, rdi, rsi, rdx, r10, r8, r9, .. } = *registers;
    ((orig_rax as i32).into(), [rdi, rsi, rdx, r10, r8, r9])
}

pub fn with_call(registers: Registers, number: i64, [rdi, rsi, rdx, r10, r8, r9]: [u64; 6]) -> Registers {
    Registers { orig_rax: number.cast_unsigned(), rdi, rsi, rdx, r10, r8, r9, ..registers }
}

pub fn result(registers: &Registers) -> i64 {
    registers.rax.cast_signed()
}

pub fn with_result(registers: Registers, result: i64) -> Registers {
    Registers { rax: result.cast_unsigned(), ..registers }
}

/// A tracer's changes to a call reach the filter and a restart.
pub const KEEPS_FIRST_ARGUMENT: bool = false;

/// From the registers at a call's start, those that make it again. It is changed into another later.
pub fn rewound(registers: Registers, _: i64, _: [u64; 6]) -> Registers {
    Registers { rip: registers.rip.wrapping_sub(2), rax: registers.orig_rax, ..registers }
}
