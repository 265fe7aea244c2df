//! From a `Start` to what the launcher needs: the command's environment, folder and limits.

use std::time::Duration;

use agentsh_base::path::{bytes, path};
use agentsh_broker::{Observer, Record, find_program, is_executable};
use agentsh_policy::commands::Invocation;
use agentsh_policy::environment::{self, Variables, is_named_secret};
use agentsh_supervisor::launch::Spawn;

use super::CommandRequest;
use super::journal::Journal;
use super::variables::has_secret_value;
use crate::Error;
use crate::config::Config;
use crate::engine::Peer;
use crate::session::Session;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const DEFAULT_UMASK: u32 = 0o022;

/// How long the command may run, and the name of that limit.
pub fn timeout(session: &Session, start: &CommandRequest) -> Option<(Duration, &'static str)> {
    const A_CENTURY_MS: u64 = 100 * 365 * 24 * 3_600_000;
    let asked = (start.timeout_ms > 0).then(|| Duration::from_millis(start.timeout_ms.min(A_CENTURY_MS)));
    let limits = [(asked, "timeout"), (session.policy.command_timeout, "command_timeout")];
    let limit = limits.into_iter().filter_map(|(limit, name)| Some((limit?, name))).min();
    limit.or((!start.in_place).then_some((DEFAULT_TIMEOUT, "default_timeout")))
}

pub struct ReadySpawn {
    /// It has no descriptors yet.
    pub spawn: Spawn,
    /// The variables that the policy hides from the command.
    pub hidden: Variables,
    /// The names of those that are secrets, and that it is given nothing in place of.
    pub secrets: Vec<String>,
}

pub fn prepare(
    session: &Session,
    config: &Config,
    peer: &Peer,
    start: &CommandRequest,
) -> Result<ReadySpawn, Error> {
    let caller = start.caller.as_ref();
    // Root may run a command in anyone's session, but its own environment has no place there.
    let is_owner = peer.user().map_or(true, |user| user.uid == session.owner.uid);
    let mut variables =
        caller.filter(|_| is_owner).map_or(&session.base_environment, |caller| &caller.environment).clone();
    if !start.in_place {
        session.state.lock().apply_exports(&mut variables);
    }
    start.environment.iter().for_each(|entry| environment::set(&mut variables, entry.clone()));
    config.agent.iter().for_each(|agent| agent.withhold_keys(&mut variables));
    session.egress.withhold(&mut variables);
    // What a session hands on to itself, it has already.
    let is_secret = |entry: &[u8]| peer.user().is_ok() && (is_named_secret(entry) || has_secret_value(entry));
    let mut filtered = session.policy.environment.filter_by(variables, is_secret)?;
    config.env_inject.iter().for_each(|entry| environment::set(&mut filtered.visible, entry.clone()));

    // A shell that named no session learns which it got. The SDKs' `running` strategy asks it.
    if start.in_place && start.session_id.is_empty() {
        environment::set(&mut filtered.visible, format!("AGENTSH_SESSION_ID={}", session.id).into_bytes());
    }
    config.agent.iter().for_each(|agent| agent.equip(&mut filtered.visible));
    super::apt::equip(session, &mut filtered.visible)?;
    session.egress.learn_hidden(&filtered.hidden);
    session.egress.equip(&mut filtered.visible).map_err(Error::io("start the session's proxy"))?;
    filtered
        .secrets
        .retain(|name| !name.starts_with("AGENTSH_") && environment::get(&filtered.visible, name).is_none());

    let directory = match caller.map(|caller| &caller.directory).filter(|directory| !directory.is_empty()) {
        Some(own) => own.clone(),
        None => {
            let chosen = if start.working_dir.is_empty() {
                // The TypeScript SDK passes its `cwd` only by starting `agentsh exec` there.
                let (usual, here) = (session.state.lock().directory.clone(), path(&start.caller_dir));
                if usual == session.workspace && here.starts_with(&usual) {
                    session.directory(&start.caller_dir)?
                } else {
                    usual
                }
            } else {
                session.directory(&start.working_dir)?
            };
            if environment::get(&filtered.visible, "PWD").is_some() {
                environment::set(&mut filtered.visible, [b"PWD=", bytes(&chosen).as_slice()].concat());
            }
            bytes(&chosen)
        }
    };
    let program = Some(&start.program).filter(|program| !program.is_empty()).or(start.argv.first());
    let spawn = Spawn {
        program: program.ok_or_else(|| Error::Invalid("no command was given".to_owned()))?.clone(),
        argv: start.argv.clone(),
        environment: filtered.visible,
        directory,
        umask: caller.map_or(DEFAULT_UMASK, |caller| caller.umask),
        limits: caller
            .iter()
            .flat_map(|caller| &caller.limits)
            .map(|it| (it.resource, it.soft, it.hard))
            .collect(),
        niceness: caller.map_or(0, |caller| caller.niceness),
        cpus: caller.map(|caller| caller.cpus.clone()).unwrap_or_default(),
        ignored_signals: caller.map_or(0, |caller| caller.ignored_signals),
        blocked_signals: caller.map_or(0, |caller| caller.blocked_signals),
        own_group: caller.is_none_or(|caller| caller.leads_group),
        ..Spawn::default()
    };
    Ok(ReadySpawn { spawn, hidden: filtered.hidden, secrets: filtered.secrets })
}

/// A program that is not installed never reaches the exec broker, but its rule should still speak.
/// Applies a redirect to `spawn`, and returns false if the policy refuses the command.
pub fn judge_if_missing(session: &Session, spawn: &mut Spawn, journal: &Journal) -> bool {
    let invocation = Invocation {
        typed: &spawn.program,
        resolved: &spawn.program,
        args: spawn.argv.get(1..).unwrap_or_default(),
        depth: 0,
    };
    let policy = std::sync::Arc::clone(&session.live.read());
    let verdict = policy.commands.decide(&invocation, true);
    if verdict.rule.permits()
        || verdict.rule.is_default()
        || spawn.program.contains(&b'/')
        || find_program(&spawn.program, &spawn.environment, is_executable).is_ok()
    {
        return true;
    }
    journal.record(Record::of_command(&spawn.program, &spawn.argv, &verdict.rule));
    let Some(redirect) = &verdict.redirect else { return false };
    spawn.argv = redirect.argv(invocation.args);
    spawn.program = spawn.argv[0].clone();
    redirect.environment.iter().for_each(|entry| environment::set(&mut spawn.environment, entry.clone()));
    true
}

/// A shell that reads commands as they come, and so has no one end at which to report refusals.
pub fn is_open_ended(start: &CommandRequest) -> bool {
    let program = if start.program.is_empty() { start.argv.first() } else { Some(&start.program) };
    let name = program.map_or(&[][..], |program| agentsh_base::path::basename(program));
    let is_plain_option =
        |word: &Vec<u8>| word.starts_with(b"--") || (word.starts_with(b"-") && !word.contains(&b'c'));
    matches!(name.strip_suffix(b".real").unwrap_or(name), b"sh" | b"bash" | b"dash" | b"zsh")
        && start.argv.iter().skip(1).all(is_plain_option)
}

/// Carries out `cd`, `export` or `unset`, which last for the session. `None` for any other command.
pub fn builtin(session: &Session, start: &CommandRequest) -> Option<Result<(), Error>> {
    let (name, arguments) =
        start.argv.split_first().filter(|_| !start.in_place && start.program.is_empty())?;
    match (name.as_slice(), arguments) {
        (b"cd", [] | [_]) => {
            let found =
                arguments.first().map_or(Ok(session.workspace.clone()), |given| session.directory(given));
            return Some(found.map(|directory| session.state.lock().directory = directory));
        }
        (b"export", _) => session.state.lock().exported.extend(arguments.iter().filter_map(|entry| {
            let name = environment::name_of(entry);
            Some((name.to_vec(), Some(entry.get(name.len() + 1..)?.to_vec())))
        })),
        (b"unset", _) => {
            session.state.lock().exported.extend(arguments.iter().map(|name| (name.clone(), None)))
        }
        _ => return None,
    }
    Some(Ok(()))
}
