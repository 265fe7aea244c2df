//! Holds an allowed exec while the session's [`crate::Vetter`] looks at it.

use std::os::fd::AsFd;

use rustix::io::{Errno, Result};

use super::ExecBroker;
use crate::caller::Act;
use crate::exec::Program;
use crate::interfaces::record::Subject;
use crate::interfaces::vetting::{Candidate, Vetted};

impl ExecBroker<'_> {
    /// No lock may be held.
    pub(crate) fn vet(&self, program: &Program, environment: u64, depth: u32) -> Result<()> {
        let path = &program.place.path;
        let Some(vetter) = self.session.vetter.as_ref().filter(|it| it.concerns(path, &program.argv)) else {
            return Ok(());
        };
        self.call.will_block()?;
        let ancestry = self.ancestry().ok_or(Errno::ACCESS)?;
        let candidate = Candidate {
            pid: self.process()?,
            ancestry: ancestry.chain.iter().map(|(pid, stat)| (*pid, stat.started)).collect(),
            program: path.clone(),
            argv: program.argv.clone(),
            environment: self.strings(environment)?,
            directory: self.session.unalias(self.files.start(libc::AT_FDCWD, b".")?.path),
            command: ancestry.command.spec.label.command.clone(),
            observer: self.observer().clone(),
        };
        self.verify()?;
        let Vetted { refusal, warnings } = vetter.vet(candidate, &|| self.call.is_waiting());
        self.verify()?;
        // The audit log has them too, so a closed stderr is no reason to stop.
        if !warnings.is_empty()
            && let Ok(stderr) = self.descriptor_of(self.call.thread(), libc::STDERR_FILENO)
        {
            let owner = &self.session.owner;
            let _ = owner.without_inspection(|| owner.write(stderr.as_fd(), warnings.as_bytes()));
        }
        let Some(rule) = refusal else { return Ok(()) };
        self.record(Act::new(Subject::Command, "exec", path), &rule, Some((&program.argv, depth)));
        Err(Errno::ACCESS)
    }
}
