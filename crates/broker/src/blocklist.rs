//! System calls and socket families that a session may not use at all.

use std::str::FromStr;

use agentsh_policy::yaml::keyword;
use agentsh_policy::{ValueError, keywords};
use libseccomp::ScmpSyscall;

/// Each would give a process a view of files, or a way to them, that the brokers do not share.
const ALWAYS_BLOCKED: [i64; 13] = [
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_chroot,
    libc::SYS_setns,
    libc::SYS_open_tree,
    libc::SYS_move_mount,
    libc::SYS_fsopen,
    libc::SYS_fsmount,
    libc::SYS_fspick,
    libc::SYS_mount_setattr,
    libc::SYS_open_by_handle_at,
    libc::SYS_fanotify_init,
];

pub fn always_blocked() -> impl Iterator<Item = i64> {
    ALWAYS_BLOCKED.iter().chain(agentsh_sys::arch::OLD_BLOCKED).copied()
}

/// What a debugger needs.
const TRACING: [i64; 2] = [libc::SYS_ptrace, libc::SYS_process_vm_readv];

const BLOCKED_BY_DEFAULT: [i64; 17] = [
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_keyctl,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_kexec_load,
    libc::SYS_kexec_file_load,
    libc::SYS_reboot,
    libc::SYS_swapon,
    libc::SYS_swapoff,
    libc::SYS_acct,
];

/// The first twelve are blocked by default: rarely used, and often where kernel bugs are found.
const FAMILIES: [(&str, u32); 26] = [
    ("AF_ALG", 38),
    ("AF_VSOCK", 40),
    ("AF_RDS", 21),
    ("AF_TIPC", 30),
    ("AF_KCM", 41),
    ("AF_X25", 9),
    ("AF_AX25", 3),
    ("AF_NETROM", 6),
    ("AF_ROSE", 11),
    ("AF_DECnet", 12),
    ("AF_APPLETALK", 5),
    ("AF_IPX", 4),
    ("AF_UNIX", 1),
    ("AF_INET", 2),
    ("AF_INET6", 10),
    ("AF_KEY", 15),
    ("AF_NETLINK", 16),
    ("AF_PACKET", 17),
    ("AF_PPPOX", 24),
    ("AF_LLC", 26),
    ("AF_CAN", 29),
    ("AF_BLUETOOTH", 31),
    ("AF_RXRPC", 33),
    ("AF_NFC", 39),
    ("AF_SMC", 43),
    ("AF_XDP", 44),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Syscall(pub i64);

impl Syscall {
    pub fn name(self) -> String {
        ScmpSyscall::from(self.0 as i32).get_name().unwrap_or_else(|_| format!("system call {}", self.0))
    }

    /// Whether a config may let sessions make this call.
    pub fn can_be_allowed(self) -> bool {
        !always_blocked().chain(crate::syscalls::ABSENT).any(|number| number == self.0)
    }
}

agentsh_policy::scalars!(Syscall, Family);

impl FromStr for Syscall {
    type Err = ValueError;

    fn from_str(name: &str) -> Result<Self, ValueError> {
        let number = ScmpSyscall::from_name(&name.trim().to_ascii_lowercase()).ok().map(i32::from);
        let known = number.filter(|&number| number >= 0).map(|number| Self(number.into()));
        known.ok_or_else(|| ValueError::malformed(name, "a system call on this architecture"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Family(pub u32);

impl Family {
    pub fn name(self) -> String {
        let known = FAMILIES.iter().find(|&&(_, number)| number == self.0);
        known.map_or_else(|| format!("family {}", self.0), |&(name, _)| name.to_owned())
    }
}

impl FromStr for Family {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        match word.trim().parse() {
            Ok(number @ 1..64) => Ok(Self(number)),
            _ => keyword("socket family", word, &FAMILIES).map(Self),
        }
    }
}

/// What happens to a process that makes a blocked call. It is audited either way.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum BlockAction {
    #[default]
    Fail,
    Kill,
}

keywords!(
    BlockAction,
    "action",
    [("errno", Self::Fail), ("log", Self::Fail), ("kill", Self::Kill), ("log_and_kill", Self::Kill)]
);

#[derive(Debug, Clone)]
pub struct Blocklist {
    pub syscalls: Vec<Syscall>,
    /// Blocked too, unless a session has both brokers and Landlock to keep them to its own processes.
    pub unless_confined: Vec<Syscall>,
    pub on_block: BlockAction,
    pub families: Vec<(Family, BlockAction)>,
}

impl Blocklist {
    pub fn settle(&mut self, is_confined: bool) {
        self.syscalls.extend(self.unless_confined.drain(..).filter(|_| !is_confined));
    }
}

impl Default for Blocklist {
    fn default() -> Self {
        Self {
            syscalls: BLOCKED_BY_DEFAULT.map(Syscall).to_vec(),
            unless_confined: TRACING.map(Syscall).to_vec(),
            on_block: BlockAction::Fail,
            families: FAMILIES[..12].iter().map(|&(_, number)| (Family(number), BlockAction::Fail)).collect(),
        }
    }
}
