//! Groups of system calls that both the seccomp filter and the brokers need to know.

/// These answer ENOSYS, as on an older kernel, and programs fall back to calls that we can judge.
pub const ABSENT: [i64; 7] = [
    // Its operations never pass a filter.
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    // Its flags are in memory, so it cannot be safely let through.
    libc::SYS_clone3,
    // A nested ruleset would not bind what the brokers do for its process.
    libc::SYS_landlock_create_ruleset,
    libc::SYS_landlock_add_rule,
    libc::SYS_landlock_restrict_self,
];

/// The brokers only take note of these, so as to act with each caller's own credentials from then on.
pub const ID_CHANGES: [i64; 10] = [
    libc::SYS_setuid,
    libc::SYS_setreuid,
    libc::SYS_setresuid,
    libc::SYS_setfsuid,
    libc::SYS_setgid,
    libc::SYS_setregid,
    libc::SYS_setresgid,
    libc::SYS_setfsgid,
    libc::SYS_setgroups,
    libc::SYS_capset,
];

/// Each names its thread first.
pub const SCHEDULING: [i64; 4] = [
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setscheduler,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setattr,
];
