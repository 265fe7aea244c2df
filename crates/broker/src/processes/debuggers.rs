//! Debuggers: which processes they may look into, and what becomes of one that they have. See [`crate::traced`].

use agentsh_sys::Pid;
use agentsh_sys::procfs::{self, Fields, Stat};
use rustix::fs::CWD;
use rustix::io::{Errno, Result};

use super::ProcessBroker;
use crate::call::Reply;
use crate::caller::Act;
use crate::files::Place;
use crate::interfaces::record::Subject;
use crate::lineage::traced::{Forks, Records};

const TRACE_ME: u64 = 0;
const DETACH: u64 = 17;
const ATTACHES: [u64; 2] = [16, 0x4206];
/// The requests that read a tracee, stop it or let it go on. Any other may change it.
const WATCHES: [u64; 18] =
    [1, 2, 3, 7, 8, 9, 12, 14, 24, 0x4200, 0x4201, 0x4202, 0x4204, 0x4207, 0x4208, 0x4209, 0x420a, 0x420e];
/// How much memory is copied at a time.
const CHUNK: u64 = 256 << 10;

impl ProcessBroker<'_> {
    /// `ptrace`.
    pub(crate) fn trace(&self, request: u64, pid: Pid) -> Result<Reply> {
        let begins = request == TRACE_ME || ATTACHES.contains(&request);
        if begins && self.session.wiring.has_tracer() {
            return Err(self.refuse(
                Act::new(Subject::Syscall, "syscall", b"ptrace"),
                "cannot-inspect",
                "On this host agentsh traces the session itself, and a process can have only one tracer. \
                 `agentsh detect` says what the host lacks.",
            ));
        }
        // An id can change hands before the kernel attaches to it, so every later request is judged too.
        match request {
            TRACE_ME => self.look_into(self.call.thread())?,
            DETACH => {}
            _ if begins || WATCHES.contains(&request) => self.look_into(pid)?,
            _ => self.look_into(pid).and_then(|()| self.require_changeable(pid))?,
        }
        Ok(Reply::Continue)
    }

    /// `process_vm_readv`. We read for the caller, since the id could change hands if the call continued.
    pub(crate) fn read_other(&self, pid: Pid, local: (u64, u64), remote: (u64, u64)) -> Result<Reply> {
        if pid == self.process()? || pid == self.call.thread() {
            return Ok(Reply::Continue);
        }
        let parts = |(address, count)| self.parts(address, count).map_err(|_| Errno::INVAL);
        let (mut local, remote) = (parts(local)?, parts(remote)?);
        self.look_into(pid)?;
        let open = || procfs::open_file(CWD, &format!("/proc/{pid}/mem"));
        let memory = (self.session.owner.without_inspection(open))
            .map_err(|errno| if errno == Errno::ACCESS { Errno::PERM } else { Errno::SRCH })?;
        self.look_into(pid)?;
        local.retain(|part| part.1 > 0);
        local.reverse();
        let mut total = 0;
        for (mut from, mut left) in remote {
            while let (true, Some((to, room))) = (left > 0, local.last_mut()) {
                let mut bytes = vec![0; left.min(*room).min(CHUNK) as usize];
                let copied = rustix::io::pread(&memory, &mut bytes[..], from)
                    .and_then(|count| self.call.write(*to, &bytes[..count]))
                    .unwrap_or(0) as u64;
                total += copied;
                if copied < bytes.len() as u64 {
                    return if total == 0 {
                        Err(Errno::FAULT)
                    } else {
                        Ok(Reply::Value(total.cast_signed()))
                    };
                }
                (from, left, *to, *room) = (from + copied, left - copied, *to + copied, *room - copied);
                if *room == 0 {
                    local.pop();
                }
            }
        }
        Ok(Reply::Value(total.cast_signed()))
    }

    /// `process_vm_writev`, where the config allows it.
    pub(crate) fn write_other(&self, pid: Pid) -> Result<Reply> {
        if procfs::process_of(pid) != self.process() {
            self.look_into(pid).and_then(|()| self.require_changeable(pid))?;
        }
        Ok(Reply::Continue)
    }

    /// Opens the process of `thread` to the caller, or refuses.
    pub(crate) fn look_into(&self, thread: Pid) -> Result<()> {
        let pid = procfs::process_of(thread).map_err(|_| Errno::SRCH)?;
        let lineage = &self.session.lineage;
        if lineage.traced.records().has_opened(pid) {
            return Ok(());
        }
        let shown = format!("process {thread}");
        let act = Act::new(Subject::Syscall, "inspect", shown.as_bytes());
        lineage.traced.begin();
        let mut records = lineage.traced.records();
        let (ancestry, forks) = (lineage.trace(pid), Forks::of(pid).ok_or(Errno::SRCH)?);
        let objection = match ancestry.filter(|_| !self.is_part_of_keeper(&forks)) {
            None => Some(("self-protection", "A session cannot look into a process outside it.")),
            Some(ancestry) => self
                .objection_to_tracing(&records, &forks, &ancestry.command.spec.hidden)
                .map(|message| ("process-grant", message)),
        };
        let Some((rule, message)) = objection else {
            records.open(forks.members[0]);
            return Ok(());
        };
        drop(records);
        Err(self.refuse(act, rule, message))
    }

    /// Until its exec, a command's first process has its keeper's memory.
    fn is_part_of_keeper(&self, forks: &Forks) -> bool {
        forks.members.get(1).is_some_and(|(parent, _)| self.session.lineage.keepers().contains(parent))
    }

    fn objection_to_tracing(
        &self,
        records: &Records,
        forks: &Forks,
        hidden: &[Vec<u8>],
    ) -> Option<&'static str> {
        let pid = forks.members[0].0;
        let has_hidden_variable = || {
            let environment = procfs::read_at(CWD, &format!("/proc/{pid}/environ")).unwrap_or_default();
            environment.split(|&byte| byte == 0).any(|entry| hidden.iter().any(|it| it == entry))
        };
        let is_named =
            |program: &Vec<u8>| self.session.policy.files.favours(&self.session.unalias(program.clone()));
        // A leak checker or a crash handler is a fork of the process that it examines.
        let is_own_fork =
            || Forks::of(self.call.thread()).is_some_and(|it| it.members.contains(&forks.members[0]));
        let is_above = self.ancestry().is_none_or(|own| own.chain[1..].iter().any(|it| it.0 == pid));

        if self.session.lineage.grants.holder_behind(pid).is_some()
            || records.may_be_trusted(forks)
            || !records.is_open(forks)
                && (!hidden.is_empty() && has_hidden_variable()
                    || forks.program.as_ref().is_some_and(is_named))
        {
            Some(
                "That process has a login, variables or files that are for it alone. \
                 Start its program under the debugger, where it runs without them.",
            )
        } else if is_above && !is_own_fork() {
            Some("That process started this one, and may be the agent. Start the program under the debugger.")
        } else {
            None
        }
    }

    /// A tracer that can write could give a program other arguments than those that were judged.
    fn require_changeable(&self, thread: Pid) -> Result<()> {
        let names = [
            procfs::program(thread).map(|it| self.session.unalias(it)),
            Stat::of(thread).ok().map(|it| it.name),
        ];
        let commands = &self.live().commands;
        let Some(rule) = names.iter().flatten().find_map(|name| commands.rule_on_arguments(name)) else {
            return Ok(());
        };
        let message = format!(
            "The rule {} goes by this program's arguments, so a debugger can watch it but not change it.",
            rule.name
        );
        let shown = format!("process {thread}");
        Err(self.refuse(Act::new(Subject::Syscall, "change", shown.as_bytes()), "self-protection", &message))
    }

    /// Whether this is a process's memory, which a debugger writes whatever a policy's default for files is.
    /// Its path has passed [`Self::look_into`] by now, unless it is the caller's own, which gdb tries first.
    pub(crate) fn is_for_debuggers(&self, place: &Place) -> bool {
        let is_ordinary = || {
            let forks = Forks::of(self.call.thread());
            forks.is_some_and(|it| !self.session.lineage.traced.records().may_be_trusted(&it))
                && !self.program().is_some_and(|it| self.session.policy.files.favours(it))
        };
        place.path.starts_with(b"/proc/")
            && place.path.ends_with(b"/mem")
            && !self.session.blocks(libc::SYS_ptrace)
            && is_ordinary()
    }

    /// For an open that writes, in case it is of another process's `/proc/PID/mem`.
    pub(crate) fn require_changeable_memory(&self, place: &Place) -> Result<()> {
        let within = place.path.strip_prefix(b"/proc/").filter(|path| path.ends_with(b"/mem"));
        let Some(pid) = within.and_then(|path| procfs::number(path.split(|&byte| byte == b'/').next()?))
        else {
            return Ok(());
        };
        self.require_changeable(pid).map_err(|_| Errno::ACCESS)
    }

    /// For an exec of `program`. Unless a tracer may control the caller, runs `give`, which says whether it
    /// has given the process anything for itself alone.
    pub(crate) fn entrust(&self, program: &[u8], give: impl FnOnce() -> bool) -> bool {
        let Some(&(pid, Stat { started, .. })) = self.ancestry().and_then(|it| it.chain.first()) else {
            return false;
        };
        let lineage = &self.session.lineage;
        let mut records = lineage.traced.records();
        // A tracer gets its tracee's children without a call that we would see.
        let has_tracer = || {
            !self.session.wiring.has_tracer()
                && Fields::status(self.call.thread()).and_then(|it| it.get("TracerPid", 10)) != Ok(0)
        };
        if lineage.traced.has_begun() {
            if has_tracer() && !Forks::of(pid).is_none_or(|forks| records.may_be_trusted(&forks)) {
                records.open((pid, started));
            }
            if Forks::of(pid)
                .is_none_or(|forks| records.may_be_open(&forks) && !self.is_part_of_keeper(&forks))
            {
                lineage.grants.revoke(pid);
                return false;
            }
        }
        let is_given = give();
        if is_given {
            records.trust((pid, started), program);
        }
        is_given
    }

    /// `prctl(PR_SET_DUMPABLE, 0)`, which `ssh-agent` and its kin make, where we could read none of their calls
    /// afterwards. We keep the session's debuggers away in the kernel's place.
    pub(crate) fn stay_readable(&self) -> Result<Reply> {
        // Our own launcher means it.
        let Some((pid, stat)) = self.ancestry().and_then(|it| it.chain.first()) else {
            return Ok(Reply::Continue);
        };
        let mut records = self.session.lineage.traced.records();
        if !records.has_opened(*pid) {
            records.trust((*pid, stat.started), &procfs::program(*pid).unwrap_or_default());
        }
        Ok(Reply::DONE)
    }
}
