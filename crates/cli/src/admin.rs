//! `agentsh admin`: root's way to run a command on an armed host with no session around it.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::ExitStatus;

use agentsh_session::config::Config;
use agentsh_shell_shim::{ADMIN_NAME, inside_session, sys};
use anyhow::{Context, Result, bail};
use rustix::process::{geteuid, getuid};
use tokio::signal::unix::{SignalKind, signal};

pub fn run(command: &[OsString]) -> Result<i32> {
    if inside_session() {
        crate::say("a session cannot leave its confinement; ask the operator (rule=self-protection)");
        return Ok(126);
    }
    if !getuid().is_root() || !geteuid().is_root() {
        bail!("`agentsh admin` is for root");
    }
    // A config that does not load may be the very thing to mend.
    let config = Config::load(Config::discover().as_deref()).unwrap_or_else(|error| {
        say!("warning: {error}");
        Config::default()
    });
    let argv: Vec<Vec<u8>> = command.iter().map(|word| word.as_encoded_bytes().to_vec()).collect();
    let log =
        config.log_admin_command(&argv).context("the command was not run, as it could not be logged")?;
    // The shim looks for this name among its ancestors, so this process has to stay.
    rustix::thread::set_name(ADMIN_NAME)?;
    let code = match crate::runtime()?.block_on(supervise(command)) {
        Ok(status) => status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1),
        Err(error) => crate::run::not_started(&command[0], &error),
    };
    if let Err(error) = log.finish(code) {
        say!("warning: {error}");
    }
    Ok(code)
}

/// Waits for the command. A terminal sends it SIGINT and SIGQUIT itself, and the others are passed on.
async fn supervise(command: &[OsString]) -> std::io::Result<ExitStatus> {
    let handled = [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP, libc::SIGTERM].map(i32::cast_unsigned);
    let ignored = handled.map(sys::is_ignored);
    let (_interrupt, _quit) = (signal(SignalKind::interrupt())?, signal(SignalKind::quit())?);
    let (mut hang_up, mut terminate) = (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?);
    let mut ended = signal(SignalKind::child())?;
    let mut builder = std::process::Command::new(&command[0]);
    let inherit = move || {
        handled
            .into_iter()
            .zip(ignored)
            .for_each(|(signal, is_ignored)| sys::set_ignored(signal, is_ignored));
        Ok(())
    };
    // SAFETY: the child only makes system calls.
    let mut child = unsafe { builder.args(&command[1..]).pre_exec(inherit) }.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let passed = tokio::select! {
            _ = ended.recv() => continue,
            _ = hang_up.recv() => libc::SIGHUP,
            _ = terminate.recv() => libc::SIGTERM,
        };
        sys::kill(child.id().cast_signed(), passed.cast_unsigned());
    }
}
