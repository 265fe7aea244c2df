//! `agentsh server`.

use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentsh_api::{Listener, Server, SocketLock};
use agentsh_broker::Identity;
use agentsh_session::Engine;
use agentsh_session::config::Config;
use agentsh_shell_shim::{inside_session, sys};
use anyhow::{Context, Result, bail};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use tokio::signal::unix::{SignalKind, signal};

use crate::args::{DaemonArgs, ServerArgs};

/// A busy or emulated host can take many seconds.
const START_DEADLINE: Duration = Duration::from_secs(30);
const START_POLL: Duration = Duration::from_millis(2);

/// Makes this process fit to supervise: its memory is closed to its user's other processes, and
/// a reader that goes away or a file that grows too large is an error and not its death.
pub fn harden() -> Result<()> {
    for signal in [libc::SIGPIPE, libc::SIGXFSZ, libc::SIGTTOU] {
        sys::set_ignored(signal.cast_unsigned(), true);
    }
    sys::set_ignored(libc::SIGCHLD.cast_unsigned(), false);
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

pub fn serve(daemon: &DaemonArgs, args: ServerArgs) -> Result<()> {
    if inside_session() {
        bail!("a session cannot start a daemon (rule=self-protection)");
    }
    if args.detach {
        return detach(daemon, args.config);
    }
    // A pipe that some caller left open would otherwise never reach its end.
    agentsh_sys::process::close_inherited();
    sys::set_mask(0);
    harden()?;
    agentsh_sys::memory::tune_heap(false);
    crate::init::step_aside().context("cannot start the daemon below process 1")?;
    // Root's daemon is the company's own, whichever config it is given.
    let load = if rustix::process::geteuid().is_root() { Config::load } else { Config::under_company };
    let config = load(args.config.or_else(Config::discover).as_deref())?;
    config.notices.iter().for_each(|notice| say!("warning: {notice}"));
    crate::diagnostics::start(&config, true)?;
    let socket = daemon.own_socket(&config);

    crate::runtime()?.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let claim = SocketLock::take(&socket)?;
        let engine = Engine::new(config, Some(claim.path()))?;
        for notice in engine.check_default_policy(&Identity::current()?)? {
            say!("warning: {}", notice.text);
        }
        engine.warnings().iter().for_each(|warning| say!("warning: {warning}"));
        // Every warning comes before the socket, since `detach` reads none after it.
        for address in engine.config.api.addresses()? {
            if !address.at.ip().to_canonical().is_loopback() {
                say!("warning: keys and commands cross the network to {} unencrypted", address.at);
            }
        }
        engine.watch_shim(crate::shim::lost);
        let (server, listener) = (Server::new(Arc::clone(&engine)), Listener::bind(claim, &engine)?);
        std::env::set_current_dir("/")?;
        say!("listening at {}", listener.path().display());
        listener.addresses().for_each(|address| say!("listening at http://{address}"));
        if let Some(error) = &listener.shortfall {
            say!("{error}; the API is served on the socket alone");
        }
        tokio::select! {
            _ = listener.serve(&server) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(engine.shut_down(Duration::ZERO).await?)
    })
}

/// Starts a daemon that holds nothing of ours, and waits until it, or a rival, is listening.
pub fn detach(daemon: &DaemonArgs, config_file: Option<PathBuf>) -> Result<()> {
    let config = Config::load(config_file.clone().or_else(Config::discover).as_deref())?;
    let socket = daemon.own_socket(&config);
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let log = std::fs::File::from(rustix::fs::memfd_create("agentsh-server", flags)?);
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("server").arg("--server").arg(format!("unix://{}", socket.display()));
    command.args(config_file.iter().flat_map(|file| ["--config".as_ref(), file.as_os_str()]));
    agentsh_sys::process::detach(&mut command);
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log.try_clone()?)
        .spawn()
        .context("cannot start the daemon")?;

    let began = Instant::now();
    loop {
        let (has_ended, is_up) = (child.try_wait()?.is_some(), UnixStream::connect(&socket).is_ok());
        if is_up || has_ended || began.elapsed() > START_DEADLINE {
            // The daemon shares the file's offset, so that must stay where it is.
            let mut said = vec![0; log.metadata()?.len() as usize];
            log.read_exact_at(&mut said, 0)?;
            let said = String::from_utf8_lossy(&said);
            let mut lines = said.lines().map(|line| line.trim_start_matches("agentsh: "));
            if is_up {
                // Nobody will read what it says from now on, so that must not take up memory.
                let _ = rustix::fs::fcntl_add_seals(&log, SealFlags::GROW);
                lines.filter(|line| line.starts_with("warning")).for_each(crate::say);
                return Ok(());
            }
            if !said.contains("already serving") || began.elapsed() > START_DEADLINE {
                bail!("the daemon did not start: {}", lines.next_back().unwrap_or("it said nothing"));
            }
        }
        std::thread::sleep(START_POLL);
    }
}
