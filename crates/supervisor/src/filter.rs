//! The seccomp filter: which calls go to the brokers, which fail outright, and which just run.
//!
//! It sees only registers. Comparisons for equality mask to 32 bits where the kernel does, or
//! stray high bits would carry a call past them.

#[cfg(all(test, target_arch = "x86_64"))]
mod documented;

use std::io::{Read, Seek};

use agentsh_broker::{ABSENT, BlockAction, Blocklist, ID_CHANGES, SCHEDULING, Wiring, always_blocked};
use agentsh_policy::sockets::SocketOps;
use agentsh_policy::{Decision, Policy};
use agentsh_sys::arch;
use agentsh_sys::memory::FIXED;
use libseccomp::error::SeccompError;
use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};

use crate::sandbox::SandboxSpec;

/// `prctl` with this option fails with [`PROBE_ANSWER`] in a session, and with EINVAL outside.
/// The shim knows both numbers.
const PROBE_OPTION: u32 = u32::from_be_bytes(*b"AGSH");
const PROBE_ANSWER: i32 = libc::EISNAM;
/// With this one a new launcher tries out a broker. The next argument is 1 for the way that socket
/// calls take, and 0 for the way of file calls.
pub const TRIAL_OPTION: u32 = u32::from_be_bytes(*b"AGST");

/// `mseal`. Later calls, which may reach files in ways we have not seen, answer ENOSYS.
const LAST_KNOWN: u32 = 462;
/// The numbers that are still free below that, on any architecture of ours.
const UNASSIGNED: [u32; 2] = [337, 423];

const AF_SMC: u32 = 43;
const IPPROTO_SMC: i32 = 256;
const IPV6_HDRINCL: i32 = 36;
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const FIOSETOWN: u64 = 0x8901;
const SIOCSPGRP: u64 = 0x8902;

/// The type and number of each `ioctl` that changes a file, or makes names, through a read-only descriptor:
/// flags, version, verity and encryption, and btrfs's subvolumes and snapshots.
const FILE_CHANGES: [u64; 15] = [
    0x6602, 0x5820, 0x6604, 0x7602, 0x6685, 0x6613, 0x6618, 0x9401, 0x940e, 0x940f, 0x9417, 0x9418, 0x941a,
    0x9425, 0x943f,
];

const BROKERED: &[i64] = &[
    libc::SYS_execve,
    libc::SYS_execveat,
    libc::SYS_openat2,
    libc::SYS_truncate,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_unlinkat,
    libc::SYS_symlinkat,
    libc::SYS_linkat,
    arch::RENAMEAT,
    libc::SYS_renameat2,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_fchmodat2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    libc::SYS_connect,
    libc::SYS_bind,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
    libc::SYS_pidfd_send_signal,
    // These must not reach our helpers, or a process with rights of its own.
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
];

/// What the tracer takes under [`Wiring::Both`].
const NEEDS_TRACER: &[i64] = &[
    libc::SYS_execve,
    libc::SYS_execveat,
    libc::SYS_connect,
    libc::SYS_bind,
    libc::SYS_listen,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_getpeername,
    libc::SYS_socket,
    libc::SYS_getdents64,
    libc::SYS_inotify_add_watch,
    libc::SYS_pidfd_send_signal,
    libc::SYS_pidfd_getfd,
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Compile(#[from] SeccompError),
    #[error(transparent)]
    Export(#[from] std::io::Error),
}

struct FilterBuilder<'a> {
    context: ScmpFilterContext,
    blocklist: &'a Blocklist,
    wiring: Wiring,
}

impl FilterBuilder<'_> {
    fn add(
        &mut self,
        action: ScmpAction,
        number: i64,
        conditions: &[ScmpArgCompare],
    ) -> Result<(), SeccompError> {
        if !self.blocklist.syscalls.iter().any(|blocked| blocked.0 == number) {
            self.context.add_rule_conditional(action, ScmpSyscall::from(number as i32), conditions)?;
        }
        Ok(())
    }

    fn trap(&mut self, number: i64, conditions: &[ScmpArgCompare]) -> Result<(), SeccompError> {
        self.way_of(number).map_or(Ok(()), |way| self.add(way, number, conditions))
    }

    fn way_of(&self, number: i64) -> Option<ScmpAction> {
        match self.wiring {
            Wiring::Both if NEEDS_TRACER.contains(&number) => Some(ScmpAction::Trace(0)),
            Wiring::Listener | Wiring::Both => Some(ScmpAction::Notify),
            Wiring::Tracer => Some(ScmpAction::Trace(0)),
            Wiring::FilterOnly | Wiring::Nothing => None,
        }
    }

    /// A broker refuses the call where there is one, since it can say why.
    fn refusal(&self, number: i64, action: BlockAction, error: i32) -> ScmpAction {
        self.way_of(number).unwrap_or(match action {
            BlockAction::Fail => ScmpAction::Errno(error),
            BlockAction::Kill => ScmpAction::KillProcess,
        })
    }

    fn block(&mut self, number: i64, conditions: &[ScmpArgCompare]) -> Result<(), SeccompError> {
        self.add(self.refusal(number, self.blocklist.on_block, libc::EPERM), number, conditions)
    }

    fn fail(&mut self, number: i64, conditions: &[ScmpArgCompare], error: i32) -> Result<(), SeccompError> {
        self.add(ScmpAction::Errno(error), number, conditions)
    }
}

fn masked(argument: u32, mask: u64, value: u64) -> ScmpArgCompare {
    ScmpArgCompare::new(argument, ScmpCompareOp::MaskedEqual(mask), value)
}

fn is(argument: u32, value: impl Into<i64>) -> ScmpArgCompare {
    masked(argument, u32::MAX.into(), u64::from(value.into() as u32))
}

fn is_not(argument: u32, value: i32) -> ScmpArgCompare {
    ScmpArgCompare::new(argument, ScmpCompareOp::NotEqual, value as u64)
}

fn has(argument: u32, flag: i32) -> ScmpArgCompare {
    masked(argument, flag as u64, flag as u64)
}

/// Compiles the filter to BPF.
pub fn compile(spec: &SandboxSpec, wiring: Wiring, has_fanotify: bool) -> Result<Vec<u8>, Error> {
    let options = FilterOptions {
        scoped: spec.scoped,
        is_root: spec.broker.owner.uid == 0,
        shows_trash: spec.broker.shows_trash.is_some(),
        has_overlay: spec.broker.mount.is_some(),
        has_fanotify,
    };
    compile_for(&spec.broker.policy.read(), &spec.broker.blocklist, options, wiring)
}

/// What else bears on which calls are trapped.
#[derive(Clone, Copy)]
struct FilterOptions {
    scoped: bool,
    is_root: bool,
    shows_trash: bool,
    has_overlay: bool,
    has_fanotify: bool,
}

fn compile_for(
    policy: &Policy,
    blocklist: &Blocklist,
    options: FilterOptions,
    wiring: Wiring,
) -> Result<Vec<u8>, Error> {
    if wiring == Wiring::Nothing {
        return Ok(answer_probe());
    }
    // Whether the kernel knows an action shows when the filter is loaded, with a better error.
    static ANY_ACTION: std::sync::Once = std::sync::Once::new();
    ANY_ACTION.call_once(|| drop(libseccomp::set_api(6)));
    let mut rules = FilterBuilder { context: ScmpFilterContext::new(ScmpAction::Allow)?, blocklist, wiring };
    rules.context.set_act_badarch(rules.refusal(-1, BlockAction::Kill, 0))?;
    for blocked in &blocklist.syscalls {
        let refusal = rules.refusal(blocked.0, blocklist.on_block, libc::EPERM);
        rules.context.add_rule(refusal, ScmpSyscall::from(blocked.0 as i32))?;
    }
    BROKERED.iter().chain(arch::OLD_BROKERED).try_for_each(|&number| rules.trap(number, &[]))?;
    always_blocked().try_for_each(|number| rules.block(number, &[]))?;
    // A launcher enters one more layer. No command can make a ruleset.
    let is_absent = |number: &&i64| !options.has_fanotify || **number != libc::SYS_landlock_restrict_self;
    ABSENT.iter().filter(is_absent).try_for_each(|&number| rules.fail(number, &[], libc::ENOSYS))?;
    ID_CHANGES.iter().filter(|_| options.is_root).try_for_each(|&number| rules.trap(number, &[]))?;
    for &number in arch::NOTED_WAITS.iter().filter(|_| wiring.has_tracer()) {
        // A poll with no timeout cannot be interrupted, and event loops make many.
        let waits = (number == libc::SYS_epoll_pwait).then(|| is_not(3, 0));
        rules.add(ScmpAction::Trace(0), number, waits.as_slice())?;
    }
    add_file_rules(&mut rules, policy, options)?;
    add_socket_rules(&mut rules, policy)?;
    add_process_rules(&mut rules, policy, options.scoped)?;

    let exported =
        rustix::fs::memfd_create("filter", rustix::fs::MemfdFlags::CLOEXEC).map_err(std::io::Error::from)?;
    let mut exported = std::fs::File::from(exported);
    rules.context.export_bpf(&exported)?;
    exported.rewind()?;
    let mut program = refuse_unknown_calls();
    if wiring.has_tracer() {
        program.extend(guard_fixed_page());
    }
    if options.has_fanotify && !blocklist.syscalls.iter().any(|blocked| blocked.0 == libc::SYS_openat) {
        program.extend(pass_walks());
    }
    exported.read_to_end(&mut program)?;
    Ok(program)
}

fn add_file_rules(
    rules: &mut FilterBuilder<'_>,
    policy: &Policy,
    options: FilterOptions,
) -> Result<(), SeccompError> {
    let occasional = [
        (libc::SYS_ftruncate, policy.files.has(Decision::SoftDelete)),
        (libc::SYS_getdents64, options.shows_trash),
        (libc::SYS_inotify_add_watch, options.has_overlay),
    ];
    occasional
        .into_iter()
        .filter(|&(_, needed)| needed)
        .try_for_each(|(number, _)| rules.trap(number, &[]))?;
    // A descriptor for appends can destroy content in these ways too.
    let destructive = [
        libc::FALLOC_FL_PUNCH_HOLE,
        libc::FALLOC_FL_ZERO_RANGE,
        libc::FALLOC_FL_COLLAPSE_RANGE,
        libc::FALLOC_FL_INSERT_RANGE,
    ];
    for mode in destructive.into_iter().filter(|_| policy.files.has(Decision::SoftDelete)) {
        rules.trap(libc::SYS_fallocate, &[has(1, mode)])?;
    }
    // An O_PATH descriptor gives no access, and the kernel cannot hand one over for us.
    #[cfg(target_arch = "x86_64")]
    rules.trap(libc::SYS_open, &[masked(1, libc::O_PATH as u64, 0)])?;
    rules.trap(libc::SYS_openat, &[masked(2, libc::O_PATH as u64, 0)])?;
    if rules.wiring == Wiring::FilterOnly {
        rules.fail(libc::SYS_openat2, &[], libc::ENOSYS)?;
        // Landlock asks no right of this access mode, which opens a device for `ioctl` alone.
        let (mask, mode) = ((libc::O_PATH | 3) as u64, 3);
        #[cfg(target_arch = "x86_64")]
        rules.fail(libc::SYS_open, &[masked(1, mask, mode)], libc::EACCES)?;
        rules.fail(libc::SYS_openat, &[masked(2, mask, mode)], libc::EACCES)?;
    }
    for mode in [libc::R_OK, libc::W_OK] {
        #[cfg(target_arch = "x86_64")]
        rules.trap(libc::SYS_access, &[has(1, mode)])?;
        rules.trap(libc::SYS_faccessat, &[has(2, mode)])?;
        rules.trap(libc::SYS_faccessat2, &[has(2, mode)])?;
    }
    for request in FILE_CHANGES {
        rules.fail(libc::SYS_ioctl, &[masked(1, 0xffff, request)], libc::EOPNOTSUPP)?;
    }
    // A lease holds up whoever else opens the file, the daemon included.
    rules.fail(libc::SYS_fcntl, &[is(1, libc::F_SETLEASE)], libc::EINVAL)?;
    // Typing into a terminal.
    [libc::TIOCSTI, libc::TIOCLINUX]
        .iter()
        .try_for_each(|&request| rules.fail(libc::SYS_ioctl, &[is(1, request as i64)], libc::EPERM))
}

fn add_socket_rules(rules: &mut FilterBuilder<'_>, policy: &Policy) -> Result<(), SeccompError> {
    rules.trap(libc::SYS_sendto, &[is_not(4, 0)])?;
    // Only to correct the source of a reply from our resolver.
    rules.trap(libc::SYS_recvfrom, &[is_not(4, 0)])?;
    rules.trap(libc::SYS_recvmsg, &[])?;
    // And the peer of a socket that we have sent to the proxy.
    rules.trap(libc::SYS_getpeername, &[])?;
    if policy.sockets.mentions(SocketOps::LISTEN) || policy.own_listeners.is_some() {
        rules.trap(libc::SYS_listen, &[])?;
    }
    for &(family, action) in &rules.blocklist.families {
        for number in [libc::SYS_socket, libc::SYS_socketpair] {
            rules.add(rules.refusal(number, action, libc::EAFNOSUPPORT), number, &[is(0, family.0)])?;
        }
    }
    // The raw socket that `ping` gets from us must not write its own IP header.
    for (family, protocol) in [(libc::AF_INET, libc::IPPROTO_ICMP), (libc::AF_INET6, libc::IPPROTO_ICMPV6)] {
        rules.trap(
            libc::SYS_socket,
            &[is(0, family), masked(1, 0xf, libc::SOCK_RAW as u64), is(2, protocol)],
        )?;
    }
    let headers = [
        (libc::IPPROTO_IP, libc::IP_HDRINCL),
        (libc::IPPROTO_IPV6, IPV6_HDRINCL),
        (libc::IPPROTO_RAW, IPV6_HDRINCL),
    ];
    for (level, option) in headers {
        rules.fail(libc::SYS_setsockopt, &[is(1, level), is(2, option)], libc::EPERM)?;
    }
    if rules.wiring == Wiring::FilterOnly {
        // Each of these reaches a TCP port past Landlock's check of `connect`.
        for (number, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)] {
            rules.fail(number, &[has(flags, libc::MSG_FASTOPEN)], libc::EOPNOTSUPP)?;
        }
        for protocol in [libc::IPPROTO_MPTCP, libc::IPPROTO_SCTP, IPPROTO_SMC] {
            rules.fail(libc::SYS_socket, &[is(2, protocol)], libc::EPROTONOSUPPORT)?;
        }
        // With no protocol named, these types mean SCTP and DCCP.
        const SOCK_DCCP: u64 = 6;
        for family in [libc::AF_INET, libc::AF_INET6] {
            for kind in [libc::SOCK_SEQPACKET as u64, SOCK_DCCP] {
                rules.fail(
                    libc::SYS_socket,
                    &[is(0, family), masked(1, 0xf, kind)],
                    libc::EPROTONOSUPPORT,
                )?;
            }
        }
        if !rules.blocklist.families.iter().any(|(family, _)| family.0 == AF_SMC) {
            rules.fail(libc::SYS_socket, &[is(0, AF_SMC)], libc::EAFNOSUPPORT)?;
        }
    }
    // SCTP dials through `setsockopt`, and a routing header picks a packet's first hop there.
    const SOL_SCTP: i32 = 132;
    rules.fail(libc::SYS_setsockopt, &[is(1, SOL_SCTP)], libc::ENOPROTOOPT)?;
    rules.fail(libc::SYS_getsockopt, &[is(1, SOL_SCTP)], libc::ENOPROTOOPT)?;
    rules.fail(
        libc::SYS_setsockopt,
        &[is(1, libc::IPPROTO_IP), is(2, libc::IP_OPTIONS), is_not(4, 0)],
        libc::EPERM,
    )?;
    [libc::IPV6_RTHDR, libc::IPV6_2292PKTOPTIONS].iter().try_for_each(|&option| {
        rules.fail(libc::SYS_setsockopt, &[is(1, libc::IPPROTO_IPV6), is(2, option)], libc::EPERM)
    })
}

fn add_process_rules(
    rules: &mut FilterBuilder<'_>,
    policy: &Policy,
    scoped: bool,
) -> Result<(), SeccompError> {
    rules.fail(libc::SYS_prctl, &[is(0, PROBE_OPTION)], PROBE_ANSWER)?;
    // Once our listener is gone, a survivor with its own could wave its calls through.
    rules.fail(libc::SYS_seccomp, &[has(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as i32)], libc::EPERM)?;
    // Every other namespace needs a capability, which only this one would grant.
    rules.block(libc::SYS_clone, &[has(0, libc::CLONE_NEWUSER)])?;
    rules.block(libc::SYS_unshare, &[has(0, libc::CLONE_NEWUSER)])?;
    let clone = |mask: i32, flags: i32| [masked(0, (mask | libc::CLONE_NEWUSER) as u64, flags as u64)];
    let untraced = if rules.wiring.has_tracer() { libc::CLONE_UNTRACED } else { 0 };
    if untraced != 0 {
        rules.fail(libc::SYS_clone, &clone(untraced, untraced), libc::EPERM)?;
    }
    // We must know when descriptors are shared other than between threads.
    rules.trap(
        libc::SYS_clone,
        &clone(untraced | libc::CLONE_THREAD | libc::CLONE_FILES, libc::CLONE_FILES),
    )?;
    for (way, like) in [(0, libc::SYS_openat), (1, libc::SYS_connect)] {
        if let Some(action) = rules.way_of(like) {
            rules.add(action, libc::SYS_prctl, &[is(0, TRIAL_OPTION), is(1, way)])?;
        }
    }
    if !agentsh_broker::can_inspect_all() {
        rules.trap(libc::SYS_prctl, &[is(0, libc::PR_SET_DUMPABLE), is(1, 0)])?;
    }
    // Another process's limits, which can be set low enough to kill it.
    rules.trap(libc::SYS_prlimit64, &[is_not(0, 0), is_not(2, 0)])?;
    // And its scheduling, which can starve it.
    SCHEDULING.iter().try_for_each(|&number| rules.trap(number, &[is_not(0, 0)]))?;
    for (number, process) in [(libc::SYS_setpriority, 0), (libc::SYS_ioprio_set, 1)] {
        let (group, user) = (process + 1, process + 2);
        rules.trap(number, &[is(0, process), is_not(1, 0)])?;
        rules.fail(number, &[is(0, group), is_not(1, 0)], libc::EPERM)?;
        rules.fail(number, &[is(0, user)], libc::EPERM)?;
    }

    rules.trap(libc::SYS_kill, &[is_not(1, 0)])?;
    rules.trap(libc::SYS_tkill, &[is_not(1, 0)])?;
    // Go preempts its own threads with SIGURG, thousands of times a second.
    let spared = if scoped && !policy.signals.mentions(libc::SIGURG) { libc::SIGURG } else { 0 };
    rules.trap(libc::SYS_tgkill, &[is_not(2, spared)])?;

    // A descriptor can be told to signal any process when it becomes ready. Our helpers block
    // all signals but the first two, and the others must not reach a process with a grant.
    for signal in [libc::SIGKILL, libc::SIGSTOP].into_iter().chain(agentsh_broker::SPILLING) {
        rules.fail(libc::SYS_fcntl, &[is(1, F_SETSIG), is(2, signal)], libc::EPERM)?;
    }
    if !scoped {
        rules.trap(libc::SYS_fcntl, &[is(1, libc::F_SETOWN)])?;
        rules.fail(libc::SYS_fcntl, &[is(1, F_SETOWN_EX)], libc::EPERM)?;
        rules.fail(libc::SYS_ioctl, &[is(1, FIOSETOWN as i64)], libc::EPERM)?;
        rules.fail(libc::SYS_ioctl, &[is(1, SIOCSPGRP as i64)], libc::EPERM)?;
    }
    Ok(())
}

/// Instructions that go before libseccomp's, which has no rule for a range of calls.
fn refuse_unknown_calls() -> Vec<u8> {
    assemble(&[
        (LOAD, 0, 0, 0),
        (libc::BPF_JMP | libc::BPF_JSET | libc::BPF_K, 4, 0, arch::FOREIGN_BIT),
        (IF_ABOVE, 2, 0, LAST_KNOWN),
        (IF_ABOVE, 2, 0, UNASSIGNED[1]),
        (IF_ABOVE, 0, 1, UNASSIGNED[0] - 1),
        (RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ])
}

/// Passes the opens that fanotify judges: of a folder, and from a folder's descriptor with `O_NOFOLLOW`.
/// Neither can follow a link in `/proc` to a file on an unmarked mount. Any flag not listed keeps it trapped.
fn pass_walks() -> Vec<u8> {
    use rustix::fs::OFlags as O;
    let harmless =
        O::CLOEXEC | O::NOCTTY | O::NONBLOCK | O::LARGEFILE | O::NOATIME | O::DIRECTORY | O::NOFOLLOW;
    assemble(&[
        (LOAD, 0, 0, std::mem::offset_of!(libc::seccomp_data, arch) as u32),
        (IF_EQUAL, 0, 9, arch::AUDIT_ARCH),
        (LOAD, 0, 0, 0),
        (IF_EQUAL, 0, 7, libc::SYS_openat as u32),
        (LOAD, 0, 0, low(2)),
        (IF_SET, 5, 0, !harmless.bits()),
        (IF_SET, 3, 0, O::DIRECTORY.bits()),
        (IF_SET, 0, 3, O::NOFOLLOW.bits()),
        (LOAD, 0, 0, low(0)),
        (IF_EQUAL, 1, 0, libc::AT_FDCWD.cast_unsigned()),
        (RETURN, 0, 0, libc::SECCOMP_RET_ALLOW),
    ])
}

/// Refuses what would unmap, replace or unprotect the tracer's fixed page. Mapping it afresh and
/// read-only is how the tracer makes it, and leaves nothing but zeroes there.
fn guard_fixed_page() -> Vec<u8> {
    const IF_AT_LEAST: u32 = libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K;
    const FRESH: i32 = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // Each call, its address, and instructions that skip the five after them if it is harmless.
    let only_with = |argument: u32, flag: i32| vec![(LOAD, 0, 0, low(argument)), (IF_SET, 0, 5, flag as u32)];
    let mapping = vec![
        (LOAD, 0, 0, low(3)),
        (IF_SET, 0, 8, libc::MAP_FIXED as u32),
        (IF_EQUAL, 0, 2, FRESH as u32),
        (LOAD, 0, 0, low(2)),
        (IF_EQUAL, 5, 0, libc::PROT_READ as u32),
    ];
    let calls = [
        (libc::SYS_mmap, 0, mapping),
        (libc::SYS_munmap, 0, vec![]),
        (libc::SYS_mprotect, 0, vec![]),
        (libc::SYS_pkey_mprotect, 0, vec![]),
        (libc::SYS_mremap, 0, vec![]),
        (libc::SYS_mremap, 4, only_with(3, libc::MREMAP_FIXED)),
        (libc::SYS_shmat, 1, only_with(2, libc::SHM_REMAP)),
        // `brk(0)` only asks.
        (libc::SYS_brk, 0, only_with(0, -1)),
    ];
    let guard = |(number, address, exemption): (i64, u32, Vec<_>)| {
        let chosen = [(LOAD, 0, 0, 0), (IF_EQUAL, 0, exemption.len() as u8 + 5, number as u32)];
        // The kernel ignores a tag in an address's top byte.
        let is_low = [
            (LOAD, 0, 0, low(address) + 4),
            (IF_SET, 3, 0, 0x00ff_ffff),
            (LOAD, 0, 0, low(address)),
            (IF_AT_LEAST, 1, 0, FIXED.end as u32),
            (RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        ];
        assemble(&[&chosen[..], &exemption, &is_low].concat())
    };
    calls.into_iter().flat_map(guard).collect()
}

fn answer_probe() -> Vec<u8> {
    assemble(&[
        (LOAD, 0, 0, 0),
        (IF_EQUAL, 0, 3, libc::SYS_prctl as u32),
        (LOAD, 0, 0, std::mem::offset_of!(libc::seccomp_data, args) as u32),
        (IF_EQUAL, 0, 1, PROBE_OPTION),
        (RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | PROBE_ANSWER as u32),
        (RETURN, 0, 0, libc::SECCOMP_RET_ALLOW),
    ])
}

/// Whether a filter of the host's has a listener. Its answer outranks a tracer's, so a call that it
/// lets continue would never stop for ours.
pub fn is_listener_taken() -> bool {
    agentsh_sys::seccomp::load(&assemble(&[(RETURN, 0, 0, libc::SECCOMP_RET_ALLOW)]))
        .is_err_and(|errno| errno == rustix::io::Errno::BUSY)
}

/// Runs `work` on a thread whose children get the real shell from the shim.
///
/// A package client that the daemon asks while it starts a session may be a shell script. On an
/// armed host that would ask for a session in turn, and each would wait for the other.
pub fn past_the_shim<T: Send>(work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    agentsh_sys::process::on_own_thread(|| {
        rustix::thread::set_no_new_privs(true)?;
        agentsh_sys::seccomp::install(&answer_probe(), 0)?;
        Ok(work())
    })?
}

const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
const IF_EQUAL: u32 = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
const IF_ABOVE: u32 = libc::BPF_JMP | libc::BPF_JGT | libc::BPF_K;
const IF_SET: u32 = libc::BPF_JMP | libc::BPF_JSET | libc::BPF_K;
const RETURN: u32 = libc::BPF_RET | libc::BPF_K;

/// Where the low half of an argument lies.
const fn low(argument: u32) -> u32 {
    std::mem::offset_of!(libc::seccomp_data, args) as u32 + 8 * argument
}

/// Each instruction is its code, how far to jump if true and if false, and its value.
fn assemble(instructions: &[(u32, u8, u8, u32)]) -> Vec<u8> {
    let encode = |&(code, if_true, if_false, value): &(u32, u8, u8, u32)| {
        [&(code as u16).to_ne_bytes()[..], &[if_true, if_false], &value.to_ne_bytes()].concat()
    };
    instructions.iter().flat_map(encode).collect()
}
