//! The signal broker.
//!
//! Process ids are passed in registers, so a call that is allowed as it stands can continue.
//! Landlock keeps such a signal inside the session even if the id has changed hands meanwhile.

use std::os::fd::AsFd;

use agentsh_policy::signals::{Recipient, signal_name};
use agentsh_sys as sys;
use agentsh_sys::Pid;
use agentsh_sys::procfs::{self, Fields, Stat};
use rustix::io::{Errno, Result};

use super::ProcessBroker;
use crate::call::Reply;
use crate::caller::Act;
use crate::interfaces::record::Subject;

/// These can spill a process's memory: into a core file, or with `SIGUSR1`, through Node's debugger.
pub const SPILLING: [i32; 11] = [
    libc::SIGUSR1,
    libc::SIGQUIT,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGSEGV,
    libc::SIGXCPU,
    libc::SIGXFSZ,
    libc::SIGSYS,
];

#[derive(Debug, Clone, Copy)]
pub enum SignalTo {
    Process(Pid),
    /// A thread, and the process that it must belong to.
    Thread(Option<Pid>, Pid),
}

/// What becomes of a signal that is not refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Delivery {
    /// The kernel can send it as it was asked to.
    AsAsked,
    /// We send this signal: a rule has changed it, or lets it out of the session.
    ByUs(i32),
    Absorbed,
}

impl ProcessBroker<'_> {
    pub(crate) fn kill(&self, target: Pid, signal: i32) -> Result<Reply> {
        match target {
            1.. => self.signal(SignalTo::Process(target), signal),
            _ if !(1..=64).contains(&signal) => Ok(Reply::Continue),
            -1 => self.signal_all(signal),
            0 => self.signal_group(Stat::of(self.call.thread())?.group, signal, false),
            _ => self.signal_group(target.checked_neg().ok_or(Errno::SRCH)?, signal, true),
        }
    }

    pub(crate) fn signal(&self, aim: SignalTo, signal: i32) -> Result<Reply> {
        let (SignalTo::Process(thread) | SignalTo::Thread(_, thread)) = aim;
        // The kernel rejects these, or sends nothing.
        if thread <= 0 || !(1..=64).contains(&signal) {
            return Ok(Reply::Continue);
        }
        let target = self.target(thread)?;
        let process = target.pid.cast_signed();
        match (self.judge_signal(&target, signal)?, aim) {
            (Delivery::AsAsked, _) => return Ok(Reply::Continue),
            (Delivery::Absorbed, _) => {}
            (Delivery::ByUs(signal), SignalTo::Process(_)) => sys::signals::send(process, signal)?,
            (Delivery::ByUs(signal), SignalTo::Thread(within, _)) => {
                sys::signals::send_to_thread(within.unwrap_or(process), thread, signal)?
            }
        }
        Ok(Reply::DONE)
    }

    /// The descriptor could be swapped, so this one never continues.
    pub(crate) fn signal_by_handle(&self, number: i32, signal: i32, flags: i32) -> Result<Reply> {
        if flags != 0 || !(0..=64).contains(&signal) {
            return Err(Errno::INVAL);
        }
        let (handle, pid) = self.process_handle(number)?;
        let target = self.target(pid)?;
        match if signal == 0 { Delivery::AsAsked } else { self.judge_signal(&target, signal)? } {
            Delivery::AsAsked => sys::signals::send_by_handle(handle.as_fd(), signal)?,
            Delivery::ByUs(signal) => sys::signals::send_by_handle(handle.as_fd(), signal)?,
            Delivery::Absorbed => {}
        }
        Ok(Reply::DONE)
    }

    /// `named` says that the call itself gives the group's id.
    fn signal_group(&self, group: Pid, signal: i32, named: bool) -> Result<Reply> {
        let members = procfs::numbered_entries("/proc")
            .into_iter()
            .filter(|&pid| Stat::of(pid).is_ok_and(|stat| stat.group == group));
        // A command may share its keeper's group, and then means no harm to the keeper.
        let has_keeper = self.session.lineage.keepers().contains(&group);
        let verdicts = self.judge_each(members.filter(|&pid| !has_keeper || pid != group), signal);
        if verdicts.is_empty() || verdicts.iter().any(|(_, verdict)| *verdict != Ok(Delivery::AsAsked)) {
            return deliver(verdicts, signal, self.process()?);
        }
        // A keeper blocks every other signal. With `kill(0)`, the caller could be moved into a
        // keeper's group after this check.
        match signal {
            libc::SIGKILL | libc::SIGSTOP if has_keeper => deliver(verdicts, signal, self.process()?),
            libc::SIGKILL | libc::SIGSTOP if !named => {
                sys::signals::send(-group, signal).map(|()| Reply::DONE)
            }
            _ => Ok(Reply::Continue),
        }
    }

    /// `kill -1` means every other process of the session, and nothing beyond.
    fn signal_all(&self, signal: i32) -> Result<Reply> {
        let own = self.process()?;
        let others = procfs::numbered_entries("/proc")
            .into_iter()
            .filter(|&pid| pid != own && self.session.lineage.trace(pid).is_some());
        deliver(self.judge_each(others, signal), signal, own)
    }

    fn judge_each(&self, processes: impl Iterator<Item = Pid>, signal: i32) -> Vec<(Pid, Result<Delivery>)> {
        processes.filter_map(|pid| Some((pid, self.judge_signal(&self.target(pid).ok()?, signal)))).collect()
    }

    /// `F_SETOWN`, on a kernel whose Landlock does not confine the signals that it arranges.
    pub(crate) fn set_signal_owner(&self, owner: Pid) -> Result<Reply> {
        let inside = owner == 0
            || self.judge_signal(&self.target(owner.checked_abs().ok_or(Errno::SRCH)?)?, libc::SIGIO)?
                == Delivery::AsAsked;
        if inside { Ok(Reply::Continue) } else { Err(Errno::PERM) }
    }

    pub(crate) fn limit_other(&self, operation: &str, pid: Pid) -> Result<Reply> {
        let target = format!("process {pid}");
        let act = Act::new(Subject::Syscall, operation, target.as_bytes());
        if pid > 0 && operation == "prlimit" && self.is_shielded(pid) {
            return Err(self.refuse_shielded(act));
        }
        if pid <= 0 || self.target(pid)?.in_session {
            return Ok(Reply::Continue);
        }
        Err(self.refuse(act, "self-protection", "A session cannot limit or slow a process outside it."))
    }

    pub(crate) fn target(&self, thread: Pid) -> Result<Recipient> {
        let status = Fields::status(thread).map_err(|_| Errno::SRCH)?;
        let pid = status.pid("Tgid")?;
        let stat = Stat::of(pid).map_err(|_| Errno::SRCH)?;
        let ancestry = self.session.lineage.trace(pid);
        if ancestry.is_none() {
            // It may just have ended.
            Stat::of(pid).map_err(|_| Errno::SRCH)?;
        }
        let (own, own_parent) = (self.process()?, Stat::of(self.call.thread())?.parent);
        Ok(Recipient {
            pid: pid.cast_unsigned(),
            descent: ancestry.as_ref().and_then(|it| it.chain.iter().position(|&(above, _)| above == own)),
            is_parent: pid == own_parent,
            is_sibling: pid != own && stat.parent == own_parent,
            in_session: ancestry.is_some(),
            same_user: status.get("Uid", 10)? == u64::from(self.real_ids().0),
            is_system: pid == 1 || stat.is_kernel_thread,
            name: stat.name,
        })
    }

    fn judge_signal(&self, target: &Recipient, signal: i32) -> Result<Delivery> {
        let verdict = self.session.policy.signals.decide(signal, target);
        let spills = SPILLING.contains(&verdict.replacement.unwrap_or(signal))
            && self.is_shielded(target.pid.cast_signed());
        if target.in_session {
            self.may_signal(target.pid.cast_signed(), signal)?;
        }
        if target.in_session && !spills && verdict.rule.decision == agentsh_policy::Decision::Allow {
            if (libc::SIGCONT..=libc::SIGTTOU).contains(&signal) {
                self.session.lineage.set_continuing(target.pid.cast_signed(), signal == libc::SIGCONT);
            }
            return Ok(Delivery::AsAsked);
        }
        let shown =
            format!("{} to {} ({})", signal_name(signal), target.pid, String::from_utf8_lossy(&target.name));
        let act = Act::new(Subject::Signal, "signal", shown.as_bytes());
        if spills {
            return Err(self.refuse_shielded(act));
        }
        let is_helper =
            target.name.starts_with(b"agentsh") || target.name == crate::allow_cache::HOLDER_NAME.to_bytes();
        if !target.in_session && (target.pid == std::process::id() || is_helper) {
            return Err(self.refuse(act, "self-protection", "A session cannot signal agentsh."));
        }
        let recorded = self.enforce(act, &verdict.rule);
        let delivery = match verdict.replacement {
            _ if verdict.rule.refuses() => return recorded.and(Err(Errno::PERM)),
            Some(replacement) => Delivery::ByUs(replacement),
            None if !verdict.rule.permits() => return Ok(Delivery::Absorbed),
            None if target.in_session => Delivery::AsAsked,
            None => Delivery::ByUs(signal),
        };
        // The kernel would go by our real user, who may be root.
        if !target.same_user && !target.in_session {
            return Err(Errno::PERM);
        }
        self.verify().map(|()| delivery)
    }
}

/// Signals several processes. As with a group, it succeeds if any of them could be signalled.
fn deliver(mut verdicts: Vec<(Pid, Result<Delivery>)>, signal: i32, caller: Pid) -> Result<Reply> {
    verdicts.sort_by_key(|&(pid, _)| pid == caller);
    let outcomes = verdicts.into_iter().map(|(pid, verdict)| match verdict? {
        Delivery::AsAsked => sys::signals::send(pid, signal),
        Delivery::ByUs(signal) => sys::signals::send(pid, signal),
        Delivery::Absorbed => Ok(()),
    });
    outcomes.fold(Err(Errno::SRCH), Result::or).map(|()| Reply::DONE)
}
