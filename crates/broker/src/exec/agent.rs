//! What an exec means under an agent or an interactive shell: who holds the agent's grant from now on,
//! and whether a step begins.
//!
//! The grant goes to the program that the user started. An agent's launcher script may hand it to the
//! agent's program, until it has used the network itself. Nothing that a tool call starts can get it,
//! because a tool call's parent is the agent.

use std::sync::atomic::Ordering::SeqCst;

use agentsh_base::path::basename;
use agentsh_policy::agents::GRANT;
use agentsh_policy::wrappers::Launch;
use agentsh_sys::{Pid, procfs};
use rustix::fs::fstat;

use super::ExecBroker;
use crate::exec::Program;
use crate::lineage::grants::Grant;
use crate::lineage::{AgentSpec, Ancestry};

/// How a program is the agent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Native,
    /// It may be the launcher of the real one.
    Script,
}

fn form(agent: &AgentSpec, program: &Program, is_script: bool) -> Option<Form> {
    if agent.programs.contains(&program.typed) || agent.programs.contains(&program.place.path) {
        return Some(if is_script { Form::Script } else { Form::Native });
    }
    let name = basename(&program.place.path);
    let is_interpreter = [&b"node"[..], b"bun", b"python"].iter().any(|known| name.starts_with(known));
    let script = program.argv.iter().skip(1).find(|word| !word.starts_with(b"-"));
    script.filter(|script| is_interpreter && agent.programs.contains(script)).map(|_| Form::Script)
}

impl ExecBroker<'_> {
    /// The ancestry in which to judge an exec. It is that of a new step if the exec begins one.
    pub(crate) fn enter_step(&self, mut ancestry: Ancestry, program: &Program) -> Ancestry {
        let Some(agent) = &ancestry.command.spec.agent else {
            ancestry.enter_job(&program.argv);
            return ancestry;
        };
        let (pid, grants) = (ancestry.chain[0].0, &self.session.lineage.grants);
        let holds = |(pid, stat): &&(Pid, procfs::Stat)| grants.held_by(*pid, stat.started).is_some();
        // The agent's program is also its helper, for searches and as a wrapper around each tool call.
        if let Some(&(holder, _)) = ancestry.chain[1..].iter().find(holds)
            && form(agent, program, false).is_none()
            && program.launch() != Launch::Exec
        {
            let agents_own = procfs::descriptor_stat(holder, libc::STDERR_FILENO).ok();
            let stderr = self.descriptor_of(self.call.thread(), libc::STDERR_FILENO).ok().filter(|file| {
                let identity = |stat| agentsh_base::files::inode(&stat);
                fstat(file).ok().map(identity) != agents_own.map(identity)
            });
            ancestry.enter_step(pid, &program.argv, stderr);
        }
        ancestry
    }

    /// For an exec that is about to go ahead.
    pub(crate) fn settle_grant(&self, ancestry: &Ancestry, program: &Program, is_script: bool) {
        let (grants, command) = (&self.session.lineage.grants, &ancestry.command);
        let (pid, ref stat) = ancestry.chain[0];
        // A step has no agent.
        let Some(agent) = &command.spec.agent else { return grants.revoke(pid) };
        let form = form(agent, program, is_script);
        let is_first = command.is_first(pid, stat.started);
        let is_offered = || {
            let starter = ancestry.chain[1..].iter().find(|(_, above)| !above.is_mere_fork);
            starter.is_some_and(|(starter, above)| match grants.held_by(*starter, above.started) {
                Some(grant) => grant.passes_on && grant.name == GRANT,
                None => command.is_first(*starter, above.started) && !command.starter_is_gone.load(SeqCst),
            })
        };
        let has_started = command.agent_has_started.load(SeqCst);
        let may_lead_to_agent = form.is_some() || program.launch() == Launch::Exec;
        let holds = match grants.held_by(pid, stat.started).filter(|held| held.name == GRANT) {
            Some(_) => is_first || may_lead_to_agent,
            None if is_first && !agent.has_starter => true,
            None if !has_started => form.is_some(),
            None => may_lead_to_agent && stat.is_mere_fork && is_offered(),
        };
        if is_first && has_started {
            command.starter_is_gone.store(true, SeqCst);
        }
        if !holds {
            return grants.revoke(pid);
        }
        command.agent_has_started.store(true, SeqCst);
        let grant = Grant { name: GRANT, passes_on: form != Some(Form::Native) };
        grants.give(pid, stat.started, grant);
    }
}
