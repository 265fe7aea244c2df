//! AArch64. It has none of the old calls that take a path and no folder, such as `open`.

use libc::user_regs_struct as Registers;

pub const AUDIT_ARCH: u32 = 0xc000_00b7;
/// None: 32-bit programs have an audit architecture of their own.
pub const FOREIGN_BIT: u32 = 0;

/// The kernel has this call and glibc's `rename` makes it, though the `libc` crate has no name for it.
pub const RENAMEAT: i64 = 38;

pub const OLD_BROKERED: &[i64] = &[];
pub const OLD_BLOCKED: &[i64] = &[];

/// `execve(x3, x1, x2)`, then `exit_group(126)`.
pub const SECOND_EXEC: &[u8] = [
    0xaa03_03e0_u32.to_le_bytes(), // mov x0, x3
    0xd280_1ba8_u32.to_le_bytes(), // mov x8, #221
    0xd400_0001_u32.to_le_bytes(), // svc #0
    0xd280_0fc0_u32.to_le_bytes(), // mov x0, #126
    0xd280_0bc8_u32.to_le_bytes(), // mov x8, #94
    0xd400_0001_u32.to_le_bytes(), // svc #0
]
.as_flattened();

pub fn stack_and_entry(registers: &Registers) -> (u64, u64) {
    (registers.sp, registers.pc)
}

/// Puts the arguments where [`SECOND_EXEC`] expects them. The first exec has yet to return, and
/// will put its result in `x0`.
pub fn set_exec_arguments(registers: &mut Registers, arguments: [u64; 3]) {
    [registers.regs[3], registers.regs[1], registers.regs[2]] = arguments;
}

/// The calls that the kernel never restarts. The tracer must see them start to know their first argument.
pub const NOTED_WAITS: &[i64] = &[
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_io_getevents,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
];
pub const EPOLL_WAIT: i64 = -1;
pub const RENAMES: [i64; 2] = [RENAMEAT, libc::SYS_renameat2];
pub const OLD_DESTRUCTIVE: &[i64] = &[];

/// Which argument holds the flags, if this call opens a file.
pub fn open_flags(number: i64) -> Option<usize> {
    (number == libc::SYS_openat).then_some(2)
}

/// The number and arguments of the call that a thread is about to make.
pub fn call_of(registers: &Registers) -> (i64, [u64; 6]) {
    ((registers.regs[8] as i32).into(), std::array::from_fn(|index| registers.regs[index]))
}

/// The kernel has taken the number already, and must be told of a new one by itself.
pub fn with_call(mut registers: Registers, _: i64, arguments: [u64; 6]) -> Registers {
    registers.regs[..6].copy_from_slice(&arguments);
    registers
}

pub fn result(registers: &Registers) -> i64 {
    registers.regs[0].cast_signed()
}

pub fn with_result(mut registers: Registers, result: i64) -> Registers {
    registers.regs[0] = result.cast_unsigned();
    registers
}

/// The kernel copies a call's first argument on entry, out of a tracer's reach. The filter judges
/// that copy, and a restart uses it.
pub const KEEPS_FIRST_ARGUMENT: bool = true;

/// From the registers at a call's start, those that make this call from the same place.
pub fn rewound(mut registers: Registers, number: i64, arguments: [u64; 6]) -> Registers {
    registers.regs[8] = number.cast_unsigned();
    Registers { pc: registers.pc.wrapping_sub(4), ..with_call(registers, number, arguments) }
}
