//! The exec broker.
//!
//! An exec cannot be done on the caller's behalf, so it is judged, allowed to continue, and
//! checked afterwards by [`crate::exec::images`].

mod agent;
mod clients;
pub(crate) mod images;
pub(crate) mod search;
mod vetting;

use agentsh_policy::commands::{CommandRule, Invocation};
use agentsh_policy::files::Ops;
use agentsh_policy::wrappers::{self, Launch};
use agentsh_policy::{Decision, Rule, environment};
use rustix::fs::{self, Access, AtFlags, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::call::{Replacement, Reply};
use crate::caller::{Act, Caller};
use crate::exec::images::Relaunched;
use crate::exec::search::find_program;
use crate::files::{At, FileBroker, Last, Node, Place, pin_path};
use crate::interfaces::record::Subject;
use crate::processes::ProcessBroker;

/// The kernel's limits on `#!` lines: their length, and how many may lead to one another.
const HEADER_BYTES: usize = 256;
const MAX_INTERPRETERS: usize = 5;

broker_type!(ExecBroker { files: FileBroker, processes: ProcessBroker });

/// A program file with the arguments that it is to get.
pub(crate) struct Program {
    pub typed: Vec<u8>,
    pub place: Place,
    pub node: Node,
    pub argv: Vec<Vec<u8>>,
}

impl Program {
    pub fn new(typed: Vec<u8>, place: Place, node: Node, argv: Vec<Vec<u8>>) -> Self {
        // A relative path's rule is written against the symlink's own place.
        let typed = place.links.first().filter(|_| !typed.starts_with(b"/")).cloned().unwrap_or(typed);
        Self { typed, place, node, argv }
    }

    fn invocation(&self, depth: u32) -> Invocation<'_> {
        Invocation {
            typed: &self.typed,
            resolved: &self.place.path,
            args: self.argv.get(1..).unwrap_or_default(),
            depth,
        }
    }

    pub fn launch(&self) -> Launch {
        wrappers::launch(&self.place.path, &self.argv)
    }
}

pub(crate) enum ExecOutcome<'a> {
    /// A wrapper, whose turn comes when it starts something.
    Deferred,
    Ruled(&'a CommandRule),
    /// Something that it would run in passing is refused.
    Objected(&'a Rule),
}

impl<'a> ExecOutcome<'a> {
    pub fn rule(&self) -> Option<&'a Rule> {
        match *self {
            Self::Deferred => None,
            Self::Ruled(verdict) => Some(&verdict.rule),
            Self::Objected(rule) => Some(rule),
        }
    }
}

impl ExecBroker<'_> {
    pub(crate) fn exec(
        &self,
        at: At,
        argv: u64,
        environment: u64,
        relaunched: Option<Relaunched>,
    ) -> Result<Reply> {
        let layout = self.session.layout.read();
        let typed = self.files.path_of(at)?;
        let (place, node) = self.files.existing(at, &typed, Ops::empty())?;
        if node.file_type() != FileType::RegularFile {
            return Err(if node.file_type() == FileType::Symlink { Errno::LOOP } else { Errno::ACCESS });
        }
        // A search of PATH passes over such a file, and should hear nothing of rules.
        if fs::accessat(fs::CWD, pin_path(&node.pin), Access::EXEC_OK, AtFlags::EACCESS) == Err(Errno::ACCESS)
        {
            return Err(Errno::ACCESS);
        }
        let program = Program::new(typed, place, node, self.strings(argv)?);
        let ancestry =
            self.ancestry_for(|ancestry| self.enter_step(ancestry, &program)).ok_or(Errno::ACCESS)?;
        let depth = relaunched.map_or_else(
            || self.depth_of(&program, self.session.lineage.next_depth(ancestry)),
            |it| it.depth,
        );

        let interpreters = self.interpreters(&program)?;
        let act = Act::new(Subject::Command, "exec", &program.place.path);
        let record = |rule: &Rule| self.record(act, rule, Some((&program.argv, depth)));
        let invocation = Some((program.argv.as_slice(), depth));
        self.forget_other_answers(act, invocation);
        let outcome = self.judge_program(&program, &interpreters, depth, relaunched.is_none());
        let answered = match outcome.rule().filter(|rule| rule.asks()) {
            Some(rule) => Some(self.answer(act, rule, invocation).ok_or(Errno::ACCESS)?),
            None => None,
        };
        let ruled = answered.as_ref().or(outcome.rule());
        if let Some(rule) = ruled.filter(|rule| rule.refuses()) {
            record(rule);
            return Err(Errno::ACCESS);
        }
        for file in std::iter::once(&program).chain(&interpreters) {
            self.files.judge(&file.place, Ops::OPEN)?;
        }
        let replacement = match outcome {
            ExecOutcome::Ruled(verdict) => {
                self.replacement(&program, verdict, environment, depth, relaunched)?
            }
            _ => None,
        };
        drop(layout);
        if replacement.is_none() {
            self.vet(&program, environment, depth)?;
        }

        // A program that restarts with another environment is recorded when it does.
        if let Some(rule) = ruled.filter(|rule| replacement.is_none() || rule.decision == Decision::Redirect)
        {
            record(rule);
        }
        if let Some(replacement) = replacement {
            let redirected = outcome.rule().is_some_and(|rule| rule.decision == Decision::Redirect);
            return self.relaunch(act, &replacement, Relaunched { depth, settled: !redirected });
        }
        let loaded = interpreters.last().unwrap_or(&program);
        let next_depth = depth + u32::from(!matches!(outcome, ExecOutcome::Deferred));
        self.expect_image(loaded, depth, next_depth)?;
        self.processes.entrust(&loaded.place.path, || {
            self.settle_grant(ancestry, &program, !interpreters.is_empty());
            let (pid, stat) = &ancestry.chain[0];
            self.session.lineage.grants.held_by(*pid, stat.started).is_some()
        });
        Ok(Reply::Continue)
    }

    /// The shim, when it hands over to the real shell, is not a level of its own.
    fn depth_of(&self, program: &Program, depth: u32) -> u32 {
        let replaced = program.typed.strip_suffix(b".real");
        depth.saturating_sub(u32::from(replaced.is_some() && replaced == self.program()))
    }

    pub(crate) fn judge_program(
        &self,
        program: &Program,
        interpreters: &[Program],
        depth: u32,
        redirects: bool,
    ) -> ExecOutcome<'_> {
        let commands = &self.live().commands;
        let stands = |rule: &&Rule| rule.refuses() && !self.has_lifted(rule);
        let objections = interpreters.iter().filter_map(|interpreter| match interpreter.launch() {
            Launch::Nothing => commands.objection(&interpreter.invocation(depth)),
            _ => self.judge_program(interpreter, &[], depth, false).rule(),
        });
        let objection = objections.filter(stands).reduce(Rule::and);
        let invocation = program.invocation(depth);
        let ruled = |invocation: &Invocation<'_>, redirects: bool| {
            ExecOutcome::Ruled(commands.decide(invocation, redirects))
        };
        let outcome = match program.launch() {
            Launch::Exec => ExecOutcome::Deferred,
            Launch::Loads(index) => {
                let argv = invocation.args[index..].to_vec();
                // A bare name is looked for among the libraries, and is judged as it stands.
                match self.program_at(argv[0].clone(), argv) {
                    Ok(loaded) => ruled(&loaded.invocation(depth), redirects),
                    Err(_) => {
                        let (name, args) = (&invocation.args[index], &invocation.args[index + 1..]);
                        ruled(&Invocation { typed: name, resolved: name, args, depth }, redirects)
                    }
                }
            }
            Launch::Applet(index) => ruled(
                &Invocation {
                    typed: &invocation.args[index],
                    args: &invocation.args[index + 1..],
                    ..invocation
                },
                redirects,
            ),
            Launch::Nothing => {
                let chosen = program.argv.first().filter(|_| wrappers::is_multi_call(invocation.resolved));
                let applet = chosen.map(|name| name.strip_prefix(b"-").unwrap_or(name));
                let objection = applet
                    .and_then(|typed| commands.objection(&Invocation { typed, ..invocation }))
                    .filter(stands);
                objection.map_or_else(|| ruled(&invocation, redirects), ExecOutcome::Objected)
            }
        };
        let outweighs = |objection: &&Rule| {
            outcome
                .rule()
                .is_none_or(|own| !own.refuses() || own.asks() && !objection.asks() || self.has_lifted(own))
        };
        objection.filter(outweighs).map_or(outcome, ExecOutcome::Objected)
    }

    fn program_at(&self, typed: Vec<u8>, argv: Vec<Vec<u8>>) -> Result<Program> {
        let mut place = self.files.resolve(libc::AT_FDCWD, &typed, Last::Follow)?;
        let node = place.node.take().ok_or(Errno::NOENT)?;
        Ok(Program { typed, place, node, argv })
    }

    /// The programs that a script's `#!` line leads through, with the arguments the kernel gives them.
    pub(crate) fn interpreters(&self, script: &Program) -> Result<Vec<Program>> {
        let mut chain: Vec<Program> = Vec::new();
        while let Some(mut argv) = interpreter_line(&chain.last().unwrap_or(script).node) {
            if chain.len() == MAX_INTERPRETERS {
                return Err(Errno::LOOP);
            }
            let previous = chain.last().unwrap_or(script);
            argv.push(previous.typed.clone());
            argv.extend(previous.argv.iter().skip(1).cloned());
            chain.push(self.program_at(argv[0].clone(), argv)?);
        }
        Ok(chain)
    }

    /// What to start instead, if a rule redirects the program or changes its environment.
    fn replacement(
        &self,
        program: &Program,
        verdict: &CommandRule,
        environment: u64,
        depth: u32,
        relaunched: Option<Relaunched>,
    ) -> Result<Option<Replacement>> {
        let invocation = program.invocation(depth);
        let act = Act::new(Subject::Command, "exec", invocation.resolved);
        let own_rules = self.session.policy.environment.for_program(verdict, &invocation);
        let agent = self.ancestry().and_then(|ancestry| ancestry.left.as_ref()?.spec.agent.as_ref());
        if verdict.redirect.is_none() && own_rules.is_none() && agent.is_none() {
            return Ok(None);
        }
        let offered = self.strings(environment)?;
        // Hidden variables go only to the file that was judged. A loader would find its program
        // again by name.
        let restores = verdict.redirect.is_none()
            && program.launch() == Launch::Nothing
            && !relaunched.is_some_and(|it| it.settled);
        let hidden =
            self.ancestry().filter(|_| restores).map_or(&[][..], |ancestry| &ancestry.command.spec.hidden);
        let mut environment = match own_rules {
            Some(rules) => {
                let apply = |hidden| {
                    rules
                        .apply(&offered, hidden)
                        .map_err(|cause| self.refuse(act, &verdict.rule.name, &cause.to_string()))
                };
                let whole = apply(hidden)?;
                let reveals = whole.iter().any(|entry| hidden.contains(entry));
                if !reveals || self.processes.entrust(&program.place.path, || true) {
                    whole
                } else {
                    apply(&[])?
                }
            }
            None => offered.clone(),
        };
        environment.retain(|entry| !agent.is_some_and(|agent| (agent.is_key)(entry)));
        let Some(redirect) = &verdict.redirect else {
            let changed = environment != offered;
            return Ok(changed.then(|| Replacement {
                program: program.place.path.clone(),
                argv: program.argv.clone(),
                environment,
            }));
        };
        let argv = redirect.argv(invocation.args);
        let runs = |path: &[u8]| {
            self.program_at(path.to_vec(), Vec::new()).is_ok_and(|found| found.node.stat.st_mode & 0o111 != 0)
        };
        let Some(target) = find_program(&argv[0], &offered, runs).ok().filter(|path| runs(path)) else {
            let message =
                format!("It redirects to {}, which is not installed.", String::from_utf8_lossy(&argv[0]));
            return Err(self.refuse(act, &verdict.rule.name, &message));
        };
        redirect.environment.iter().for_each(|entry| environment::set(&mut environment, entry.clone()));
        Ok(Some(Replacement { program: target, argv, environment }))
    }
}

/// The interpreter, and its one optional argument, if this file starts with `#!`.
fn interpreter_line(node: &Node) -> Option<Vec<Vec<u8>>> {
    if node.file_type() != FileType::RegularFile {
        return None;
    }
    let mut header = [0; HEADER_BYTES];
    let file = fs::open(pin_path(&node.pin), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    rustix::io::read(file, &mut header[..HEADER_BYTES - 1]).ok()?;
    let line = header.strip_prefix(b"#!")?.split(|&byte| byte == b'\n' || byte == 0).next()?;
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    let trim = |text: &[u8]| {
        Some(
            text[text.iter().position(|byte| !is_blank(byte))?
                ..=text.iter().rposition(|byte| !is_blank(byte))?]
                .to_vec(),
        )
    };
    Some(trim(line)?.splitn(2, is_blank).filter_map(trim).collect())
}
