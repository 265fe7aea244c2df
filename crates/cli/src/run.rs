//! `agentsh run`: the server, embedded for one command.

use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use agentsh_api::{Server, serve_connection};
use agentsh_base::text::replace_active;
use agentsh_broker::Identity;
use agentsh_session::command::CommandRequest;
use agentsh_session::config::Config;
use agentsh_session::{Engine, Peer, SessionRequest};
use agentsh_shell_shim::{Ending, Inherited, inside_session};
use agentsh_supervisor::Helpers;
use anyhow::{Context, Result, anyhow};

use crate::approve::prompt::Prompt;
use crate::args::RunArgs;
use crate::learn::RehearsalLog;
use crate::{exec, session};

/// How long what the command left in the background gets to finish, such as a `tee` behind `>(…)`.
const PATIENCE: Duration = Duration::from_millis(250);

pub fn run(args: RunArgs, caller: &Inherited) -> Result<i32> {
    if inside_session() {
        return Ok(run_in_place(&args));
    }
    govern(args, caller, None).map(exec::status)
}

/// With a `watch`, the session is a rehearsal.
pub fn govern(args: RunArgs, caller: &Inherited, watch: Option<&RehearsalLog>) -> Result<Ending> {
    crate::server::harden()?;
    Helpers::warm_up();
    agentsh_sys::memory::tune_heap(true);
    let mut config = Config::under_company(args.config.as_deref())?;
    crate::diagnostics::start(&config, false)?;
    config.mode = args.mode.unwrap_or(config.mode);
    config.rehearsal = watch.map(|watch| watch.rehearsal);
    config.notices.iter().filter(|_| !args.quiet).for_each(|notice| say!("warning: {notice}"));
    let workspace = &args.workspace.unwrap_or_else(agentsh_session::default_workspace);
    let request = session::request(workspace, args.policy.as_deref().unwrap_or_default())?;
    let argv: Vec<Vec<u8>> = args.command.into_iter().map(|word| word.into_encoded_bytes()).collect();
    config.choose_agent(args.agent.as_deref(), &argv, &crate::environment(), workspace)?;
    let agent = config.agent.clone();
    let added_folders = session::all_absolute(&args.add_dir)?;
    let request = SessionRequest { review: args.review, added_folders, ..request };
    let asks_at_terminal = config.approvals.asks_at_terminal;
    let (user, engine, runtime) = (Identity::current()?, Engine::new(config, None)?, crate::runtime()?);
    engine.warnings().iter().filter(|_| !args.quiet).for_each(|it| say!("warning: {it}"));
    let prompt = asks_at_terminal.then(|| Prompt::attend(engine.approval_queue())).flatten();
    watch.inspect(|watch| watch.follow(engine.log()));
    let api = Server::new(engine.clone());
    let session = runtime.block_on(engine.create(&user, request))?;
    watch.map_or(Ok(()), |watch| watch.admit(&session))?;
    // Nobody may take `minimal` mode for a sandbox.
    if !args.quiet || session.mode == "minimal" {
        session::warn(&session.notices);
    }

    agent.iter().filter(|_| !args.quiet).for_each(|agent| crate::say(replace_active(&agent.summary)));

    // As with any wrapper the command starts where we are, unless that is outside its workspace.
    let folders = || session.added_folders.iter().chain([&session.workspace]);
    let here = std::env::current_dir().ok().filter(|here| folders().any(|folder| here.starts_with(folder)));
    let start = CommandRequest {
        session_id: session.id,
        argv: agent.map_or(argv, |agent| agent.argv.clone()),
        caller: Some(exec::describe(caller, here.as_deref())?),
        in_place: true,
        ..Default::default()
    };
    let (ours, theirs) = UnixStream::pair()?;
    let server = std::thread::Builder::new().name("server".to_owned()).spawn(move || {
        let outcome = runtime.block_on(async {
            serve_connection(api.clone(), theirs, Peer::User(user)).await;
            let ended = engine.still_running(PATIENCE).await;
            (engine.shut_down(if ended.is_empty() { PATIENCE } else { Duration::ZERO }).await, ended)
        });
        runtime.shutdown_background();
        outcome
    })?;
    let ending = exec::attach(ours, &start, caller, args.quiet, prompt.as_ref());
    let (stopped, ended) = server.join().map_err(|_| anyhow!("the embedded server failed"))?;
    if let Err(error) = stopped {
        say!("warning: {error}");
    }
    if !ended.is_empty() && !args.quiet {
        say!(
            "still running in the background, and ended with the session: {}; `wait` for it, or start it with `agentsh exec`",
            ended.into_iter().take(8).collect::<Vec<_>>().join(", ")
        );
    }
    if args.review && !args.quiet {
        crate::say("any changes are held aside; `agentsh review diff`, `apply` and `discard` settle them");
    }
    ending.context("the command was lost")
}

/// The session that we are in already governs the command, and no other can be put around it.
fn run_in_place(args: &RunArgs) -> i32 {
    let has_agent = args.agent.as_ref().is_some_and(|name| name != "none");
    let has_folders = args.workspace.is_some() || !args.add_dir.is_empty();
    if has_agent || args.policy.is_some() || has_folders || args.mode.is_some() || args.review {
        crate::say(
            "a session cannot start another with a policy, agent, workspace or mode of its own (rule=self-protection)",
        );
        return 126;
    }
    // `Command` gives the program a clean signal mask, in place of the one that we have just set.
    let error = std::process::Command::new(&args.command[0]).args(&args.command[1..]).exec();
    not_started(&args.command[0], &error)
}

/// Says why, and returns the status that a shell would give.
pub fn not_started(program: &std::ffi::OsStr, error: &std::io::Error) -> i32 {
    say!("{}: {error}", program.display());
    if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }
}
