//! The table from system calls and their registers to the brokers.

use agentsh_sys::arch;
use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use rustix::io::Result;

use crate::call::Reply;
use crate::caller::Caller;
use crate::exec::ExecBroker;
use crate::exec::images::Relaunched;
use crate::files::{At, FileBroker, SetAttr, TimeFormat};
use crate::processes::ProcessBroker;
use crate::processes::signals::SignalTo;
use crate::sockets::SocketBroker;
use crate::syscalls::{ID_CHANGES, SCHEDULING};

pub(crate) fn dispatch(caller: &Caller<'_>, relaunched: Option<Relaunched>) -> Result<Reply> {
    let processes = ProcessBroker::new(caller);
    let Some(number) = caller.call.number() else { return Err(processes.foreign_call()) };
    if caller.session.blocks(number) {
        return Err(processes.blocked_call(number));
    }
    caller.as_itself(number, || route(caller, number, relaunched))
}

fn route(caller: &Caller<'_>, number: i64, relaunched: Option<Relaunched>) -> Result<Reply> {
    let (files, exec) = (FileBroker::new(caller), ExecBroker::new(caller));
    let (sockets, processes) = (SocketBroker::new(caller), ProcessBroker::new(caller));
    let arg = caller.call.arguments();
    // The kernel reads only the low half of a register that holds an `int`.
    let int = arg.map(|value| value as i32);
    let path = |index: usize| At::new(AT_FDCWD, arg[index], 0);
    let link = |index: usize| At::new(AT_FDCWD, arg[index], AT_SYMLINK_NOFOLLOW);
    let at = |index: usize, flags: i32| At::new(int[index], arg[index + 1], flags);
    let file = || At::descriptor(int[0]);
    // With no path these act on the descriptor.
    let at_or_file = |flags: i32| if arg[1] == 0 && int[0] != AT_FDCWD { file() } else { at(0, flags) };
    let owner = |index: usize| SetAttr::Owner(int[index].cast_unsigned(), int[index + 1].cast_unsigned());
    let set_attribute = SetAttr::SetAttribute { name: arg[1], value: arg[2], size: arg[3], flags: int[4] };

    match number {
        libc::SYS_openat => files.open(at(0, 0), int[2], int[3]),
        libc::SYS_openat2 => files.open_how(at(0, 0), arg[2], arg[3]),
        libc::SYS_faccessat => files.access(at(0, 0), int[2]),
        libc::SYS_faccessat2 => files.access(at(0, int[3] & !libc::AT_EACCESS), int[2]),

        libc::SYS_mkdirat => files.make_directory(at(0, 0), int[2]),
        libc::SYS_mknodat => files.make_node(at(0, 0), int[2]),
        libc::SYS_symlinkat => files.make_symlink(arg[0], at(1, 0)),
        libc::SYS_linkat => files.link(at(0, int[4]), at(2, 0)),
        libc::SYS_unlinkat => files.remove(at(0, 0), int[2]),
        arch::RENAMEAT => files.rename(at(0, 0), at(2, 0), 0),
        libc::SYS_renameat2 => files.rename(at(0, 0), at(2, 0), int[4]),

        libc::SYS_truncate => files.change(path(0), SetAttr::Length(arg[1])),
        libc::SYS_ftruncate => files.truncate_open(int[0], arg[1]),
        libc::SYS_fallocate => files.truncate_open(int[0], None),
        libc::SYS_getdents64 => files.list_without_trash(int[0], arg[1], int[2].cast_unsigned()),
        libc::SYS_inotify_add_watch => files.watch(int[0], arg[1], int[2].cast_unsigned()),
        libc::SYS_fchmod => files.change(file(), SetAttr::Mode(int[1])),
        libc::SYS_fchmodat => files.change(at(0, 0), SetAttr::Mode(int[2])),
        libc::SYS_fchmodat2 => files.change(at(0, int[3]), SetAttr::Mode(int[2])),
        libc::SYS_fchown => files.change(file(), owner(1)),
        libc::SYS_fchownat => files.change(at(0, int[4]), owner(2)),
        libc::SYS_utimensat => {
            files.change(at_or_file(int[3]), SetAttr::Times(arg[2], TimeFormat::Nanoseconds))
        }
        libc::SYS_setxattr => files.change(path(0), set_attribute),
        libc::SYS_lsetxattr => files.change(link(0), set_attribute),
        libc::SYS_fsetxattr => files.change(file(), set_attribute),
        libc::SYS_removexattr => files.change(path(0), SetAttr::RemoveAttribute { name: arg[1] }),
        libc::SYS_lremovexattr => files.change(link(0), SetAttr::RemoveAttribute { name: arg[1] }),
        libc::SYS_fremovexattr => files.change(file(), SetAttr::RemoveAttribute { name: arg[1] }),

        libc::SYS_execve => exec.exec(path(0), arg[1], arg[2], relaunched),
        libc::SYS_execveat => exec.exec(at(0, int[4]), arg[2], arg[3], relaunched),

        libc::SYS_socket => sockets.make_socket(int[0], int[1]),
        libc::SYS_socketpair => Err(processes.blocked_family(int[0].cast_unsigned())),
        libc::SYS_connect => sockets.connect(int[0], arg[1], int[2]),
        libc::SYS_bind => sockets.bind(int[0], arg[1], int[2]),
        libc::SYS_getpeername => sockets.peer_name(int[0], arg[1], arg[2]),
        libc::SYS_listen => sockets.listen(int[0], int[1]),
        libc::SYS_sendto => sockets.send_to(int[0], (arg[1], arg[2]), int[3], (arg[4], int[5])),
        libc::SYS_sendmsg => sockets.send_message(int[0], arg[1], int[2]),
        libc::SYS_recvfrom => sockets.receive_from(int[0], (arg[1], arg[2]), int[3], (arg[4], arg[5])),
        libc::SYS_recvmsg => sockets.receive_message(int[0], arg[1], int[2]),
        libc::SYS_sendmmsg => sockets.send_messages(int[0], arg[1], int[2].cast_unsigned(), int[3]),

        libc::SYS_kill => processes.kill(int[0], int[1]),
        libc::SYS_rt_sigqueueinfo => processes.signal(SignalTo::Process(int[0]), int[1]),
        libc::SYS_tkill => processes.signal(SignalTo::Thread(None, int[0]), int[1]),
        libc::SYS_tgkill | libc::SYS_rt_tgsigqueueinfo => {
            processes.signal(SignalTo::Thread(Some(int[0]), int[1]), int[2])
        }
        libc::SYS_pidfd_send_signal => processes.signal_by_handle(int[0], int[1], int[3]),
        libc::SYS_fcntl => processes.set_signal_owner(int[2]),
        libc::SYS_prlimit64 => processes.limit_other("prlimit", int[0]),
        libc::SYS_setpriority | libc::SYS_ioprio_set => processes.limit_other("schedule", int[1]),
        _ if SCHEDULING.contains(&number) => processes.limit_other("schedule", int[0]),

        _ if ID_CHANGES.contains(&number) => caller.change_ids(number, [0, 1, 2].map(|it| arg[it] as u32)),
        libc::SYS_clone if int[0] & libc::CLONE_NEWUSER == 0 => sockets.share_descriptors(),

        libc::SYS_ptrace => processes.trace(arg[0], int[1]),
        libc::SYS_process_vm_readv => processes.read_other(int[0], (arg[1], arg[2]), (arg[3], arg[4])),
        libc::SYS_process_vm_writev => processes.write_other(int[0]),
        libc::SYS_pidfd_getfd => processes.take_from_other(int[0], int[1], int[2]),
        libc::SYS_prctl if int[0] == libc::PR_SET_DUMPABLE => processes.stay_readable(),
        libc::SYS_prctl => processes.trial(arg[2], (arg[1] == 1).then_some(int[3])),

        // Later architectures have these only in their `…at` form.
        #[cfg(target_arch = "x86_64")]
        _ => match number {
            libc::SYS_open => files.open(path(0), int[1], int[2]),
            libc::SYS_access => files.access(path(0), int[1]),
            libc::SYS_creat => files.open(path(0), libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC, int[1]),
            libc::SYS_mkdir => files.make_directory(path(0), int[1]),
            libc::SYS_mknod => files.make_node(path(0), int[1]),
            libc::SYS_rmdir => files.remove(path(0), libc::AT_REMOVEDIR),
            libc::SYS_unlink => files.remove(path(0), 0),
            libc::SYS_symlink => files.make_symlink(arg[0], path(1)),
            libc::SYS_link => files.link(path(0), path(1)),
            libc::SYS_rename => files.rename(path(0), path(1), 0),
            libc::SYS_chmod => files.change(path(0), SetAttr::Mode(int[1])),
            libc::SYS_chown => files.change(path(0), owner(1)),
            libc::SYS_lchown => files.change(link(0), owner(1)),
            libc::SYS_utime => files.change(path(0), SetAttr::Times(arg[1], TimeFormat::Seconds)),
            libc::SYS_utimes => files.change(path(0), SetAttr::Times(arg[1], TimeFormat::Microseconds)),
            libc::SYS_futimesat => {
                files.change(at_or_file(0), SetAttr::Times(arg[2], TimeFormat::Microseconds))
            }
            _ => Err(processes.blocked_call(number)),
        },
        #[cfg(not(target_arch = "x86_64"))]
        _ => Err(processes.blocked_call(number)),
    }
}
