//! `agentsh-benches DIST`: times the binaries in DIST against native, taking turns so that both
//! meet the same load. The shim is run through a link, so no shell of this machine is replaced.

mod server;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// Allows the name and not the address, so that every connection goes through the proxy.
const BY_NAME: &str = "{version: 1, name: by-name, extends: parts/scratch, network_rules: {domains: localhost, decision: allow}}";
const WARM_UP: usize = 3;

struct Bench {
    agentsh: PathBuf,
    scratch: tempfile::TempDir,
}

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Bench {
    fn command(&self, program: &Path, arguments: &[&str]) -> Command {
        let scratch = self.scratch.path();
        let mut command = Command::new(program);
        command.args(arguments).current_dir(scratch.join("workspace")).stdin(Stdio::null()).env_clear();
        command
            .env("PATH", "/usr/bin:/bin")
            .env("LANG", "C.UTF-8")
            .env("HOME", scratch)
            .env("AGENTSH_SHIM_FORCE", "1");
        command.env("XDG_CONFIG_HOME", scratch.join("config"));
        command.env("AGENTSH_DATA_DIR", scratch.join("state"));
        command.env("AGENTSH_SERVER", format!("unix://{}/agentsh.sock", scratch.display()));
        command
    }

    fn start_daemon(&self) -> Result<Daemon> {
        let daemon = Daemon(self.command(&self.agentsh, &["server"]).stderr(Stdio::null()).spawn()?);
        let socket = self.scratch.path().join("agentsh.sock");
        for _ in (0..500).take_while(|_| !socket.exists()) {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(daemon)
    }

    /// The shim joins the newest session.
    fn new_session(&self, policy: &str) -> Result<()> {
        time(&mut self.command(&self.agentsh, &["session", "create", "--policy", policy])).map(drop)
    }
}

/// Output is captured through pipes, as an agent's harness would capture it.
fn time(command: &mut Command) -> Result<Duration> {
    let began = Instant::now();
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let taken = began.elapsed();
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(taken)
}

/// Prints both medians and their ratio, and whether that is within `limit`.
fn compare(label: &str, rounds: usize, limit: Option<f64>, mut commands: [Command; 2]) -> Result<()> {
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..WARM_UP + rounds {
        for (command, samples) in commands.iter_mut().zip(&mut samples) {
            samples.push(time(command)?);
        }
    }
    let [native, ours] = samples.map(|mut samples| {
        samples[WARM_UP..].sort();
        samples[WARM_UP + rounds / 2].as_secs_f64() * 1000.0
    });
    let ratio = ours / native;
    let verdict =
        limit.map(|limit| format!("{limit:>6.1} {}", if ratio <= limit { "met" } else { "MISSED" }));
    println!("{label:<40} {native:>9.2} {ours:>10.2} {ratio:>6.2} {}", verdict.unwrap_or_default());
    Ok(())
}

fn main() -> Result<()> {
    let dist =
        Path::new(&std::env::args_os().nth(1).context("usage: agentsh-benches DIST")?).canonicalize()?;
    let bench = Bench { agentsh: dist.join("agentsh"), scratch: tempfile::tempdir()? };
    std::fs::create_dir(bench.scratch.path().join("workspace"))?;
    let shim = bench.scratch.path().join("bash");
    std::os::unix::fs::symlink(dist.join("agentsh-shell-shim"), &shim)?;
    // With these on record, no package client is asked and nothing is written outside the scratch folder.
    std::fs::create_dir_all(bench.scratch.path().join("config/agentsh"))?;
    let registries = "{npm: [], pypi: [], cargo: [], go: [], maven: [], rubygems: []}";
    std::fs::write(bench.scratch.path().join("config/agentsh/registries.yml"), registries)?;
    std::fs::write(bench.scratch.path().join("by-name.yml"), BY_NAME)?;
    let (_daemon, port) = (bench.start_daemon()?, server::start()?);

    let native = |script: &str| bench.command(Path::new("/bin/bash"), &["-c", script]);
    let through_shim = |script: &str| [native(script), bench.command(&shim, &["-c", script])];
    let fetch = |path: &str| through_shim(&format!("curl -4sSf 'http://localhost:{port}/{path}' >/dev/null"));
    let run = bench.command(&bench.agentsh, &["run", "--", "bash", "-c", "true"]);
    println!(
        "{:<40} {:>9} {:>10} {:>6} {:>6}",
        "median of interleaved runs", "native ms", "agentsh ms", "ratio", "goal"
    );
    bench.new_session("agent-default")?;
    compare("bash -c true, through the shim", 1000, Some(3.0), through_shim("true"))?;
    compare("300 execs, through the shim", 10, None, through_shim("for n in {1..300}; do /bin/true; done"))?;
    compare("agentsh run -- bash -c true", 100, None, [native("true"), run])?;
    bench.new_session("../by-name.yml")?;
    compare("500 MB download, through the proxy", 9, Some(2.0), fetch("500000000"))?;
    compare("300 requests, a connection each", 21, Some(2.0), fetch("100?[1-300]"))?;
    Ok(())
}
