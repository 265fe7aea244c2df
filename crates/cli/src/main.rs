//! The `agentsh` binary. It trusts its user, and escapes what a session wrote. Start at `args.rs`.
//!
//! It has a C `main`, because Rust's own would ignore SIGPIPE and reopen closed descriptors before
//! we could note what a command is to inherit.
#![no_main]

/// Tells the user something on stderr.
macro_rules! say { ($($words:tt)*) => { crate::say(format_args!($($words)*)) }; }
/// Prints a line. Unlike `println!`, it fails if nobody is reading.
macro_rules! out { ($($words:tt)*) => { crate::print(format_args!($($words)*)) }; }
/// The same for a line in which a session has chosen some text.
macro_rules! out_line { ($($words:tt)*) => { crate::policy::print_line(format_args!($($words)*)) }; }

mod admin;
mod approve;
mod args;
mod audit;
mod client;
mod detect;
mod diagnostics;
mod events;
mod exec;
mod fetch;
mod init;
mod learn;
mod manual;
mod mcp;
mod packages;
mod policy;
mod recovery;
mod redact;
mod registries;
mod report;
mod run;
mod server;
mod session;
mod shim;
mod why;

use std::ffi::c_int;
use std::io::Write;

use agentsh_shell_shim::{Inherited, sys};
use anyhow::Result;
use clap::Parser;

use crate::args::{Cli, PolicyAction, Verb};

// SAFETY: with `no_main`, nothing else has this name.
#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    #[cfg(panic = "unwind")]
    abort_on_panic();
    match std::env::args_os().nth(1) {
        Some(first) if first == agentsh_supervisor::launch::HELPER_ARGUMENT => {
            agentsh_supervisor::launch::helper_main()
        }
        Some(first) if first == agentsh_session::detect::TRIAL_ARGUMENT => {
            return c_int::from(!agentsh_session::detect::attempt());
        }
        Some(first) if first == agentsh_api::TRANSFER_ARGUMENT => {
            return agentsh_api::transfer_main();
        }
        Some(first) if first == agentsh_policy::packages::RESOLVER_ARGUMENT => {
            return agentsh_packages::resolve::main();
        }
        _ => {}
    }
    // Its options are another program's, and must not be taken for ours.
    if let Some(arguments) = fetch::arguments() {
        fill_standard_descriptors();
        return fetch::main(arguments);
    }
    let outcome = match Cli::try_parse() {
        Ok(cli) => dispatch(cli),
        // Status 2 is taken: it means a bad working folder.
        Err(usage) => usage.print().map(|()| i32::from(usage.use_stderr())).map_err(Into::into),
    };
    let outcome = outcome.and_then(|status| Ok(std::io::stdout().flush().map(|()| status)?));
    outcome.unwrap_or_else(|error| {
        say!("{error:#}");
        1
    })
}

/// A panic ends the daemon, and with it every session, so that nothing runs on half-supervised.
#[cfg(panic = "unwind")]
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

fn dispatch(Cli { daemon, command }: Cli) -> Result<i32> {
    daemon.check()?;
    let capture = || {
        let caller = Inherited::capture();
        fill_standard_descriptors();
        caller
    };
    if !matches!(command, Verb::Run(_) | Verb::Exec(_)) {
        fill_standard_descriptors();
    }
    if !matches!(command, Verb::Run(_) | Verb::Server(_)) {
        diagnostics::warnings_only();
    }
    match command {
        Verb::Run(args) if args.audit => return learn::audit(args, &capture()),
        Verb::Run(args) => return run::run(args, &capture()),
        Verb::Exec(args) => return exec::exec(&daemon, args, &capture()),
        Verb::Admin { command } => return admin::run(&command),
        Verb::Server(args) => server::serve(&daemon, args),
        Verb::Session(action) => session::manage(&daemon, action),
        Verb::Kill { session, command } => session::kill(&daemon, session, command),
        Verb::Output(args) => session::output(&daemon, args),
        Verb::Fetch { arguments } => return Ok(fetch::main(arguments)),
        Verb::Events(action) => events::show(&daemon, action),
        Verb::Policy(PolicyAction::Written(action)) => return policy::manage(action),
        Verb::Policy(PolicyAction::Recorded(action)) => return learn::manage(&daemon, action, capture),
        Verb::Report(args) => report::show(&daemon, &args),
        Verb::Approve(action) => approve::manage(&daemon, action),
        Verb::Packages(action) => return packages::manage(action),
        Verb::Mcp(action) => mcp::manage(action),
        Verb::Why(args) => why::explain(&daemon, args),
        Verb::Audit(action) => return audit::manage(action),
        Verb::Trash(action) => return recovery::trash(&daemon, action),
        Verb::Changes(args) => return recovery::changes(args),
        Verb::Undo(args) => return recovery::undo(args),
        Verb::Checkpoint(action) => return recovery::checkpoint(&daemon, action),
        Verb::Review(action) => return recovery::review(action),
        Verb::Redact(args) => redact::filter(args),
        Verb::Shim(action) => shim::manage(action),
        Verb::Registries(args) => registries::show(&args),
        Verb::Detect(args) => detect::report(args.output),
        Verb::Completions { shell } => manual::completions(shell),
        Verb::ManPages { folder } => manual::man_pages(&folder),
    }
    .map(|()| 0)
}

/// Keeps a file that we open from landing on a closed 0, 1 or 2.
fn fill_standard_descriptors() {
    while let Ok(fd) = sys::open(b"/dev/null", sys::O_RDWR) {
        if fd > 2 {
            return sys::close(fd);
        }
    }
}

/// Tells the user something on stderr, which may be closed.
fn say(text: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("agentsh: {text}\n").as_bytes());
}

fn print(text: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

/// This process's environment, as `NAME=value`.
fn environment() -> Vec<Vec<u8>> {
    let entry = |(name, value): (std::ffi::OsString, std::ffi::OsString)| [name, "=".into(), value];
    std::env::vars_os().map(|it| std::ffi::OsString::from_iter(entry(it)).into_encoded_bytes()).collect()
}
