//! `agentsh-benches DIST`: times the binaries in DIST against native, taking turns so that both
//! meet the same load. The shim is run through a link, so no shell of this machine is replaced.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// The most that `bash -c true` may cost through the shim, as a ratio to native.
const SHIM_LIMIT: f64 = 3.0;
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
        time(&mut self.command(&self.agentsh, &["session", "create"]))?;
        Ok(daemon)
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

/// Prints both medians, and returns their ratio.
fn compare(label: &str, rounds: usize, mut commands: [Command; 2]) -> Result<f64> {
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
    println!("{label:<36} {native:>9.2} {ours:>10.2} {:>6.2}", ours / native);
    Ok(ours / native)
}

fn main() -> Result<()> {
    let dist =
        Path::new(&std::env::args_os().nth(1).context("usage: agentsh-benches DIST")?).canonicalize()?;
    let bench = Bench { agentsh: dist.join("agentsh"), scratch: tempfile::tempdir()? };
    std::fs::create_dir(bench.scratch.path().join("workspace"))?;
    let shim = bench.scratch.path().join("bash");
    std::os::unix::fs::symlink(dist.join("agentsh-shell-shim"), &shim)?;
    let _daemon = bench.start_daemon()?;

    let native = |script| bench.command(Path::new("/bin/bash"), &["-c", script]);
    let through_shim = |script| [native(script), bench.command(&shim, &["-c", script])];
    println!("{:<36} {:>9} {:>10} {:>6}", "median of interleaved runs", "native ms", "agentsh ms", "ratio");
    let ratio = compare("bash -c true, through the shim", 1000, through_shim("true"))?;
    compare("300 execs, through the shim", 10, through_shim("for n in {1..300}; do /bin/true; done"))?;
    compare(
        "agentsh run -- bash -c true",
        100,
        [native("true"), bench.command(&bench.agentsh, &["run", "--", "bash", "-c", "true"])],
    )?;
    ensure!(ratio <= SHIM_LIMIT, "the shim costs {ratio:.2} times native, and the limit is {SHIM_LIMIT}");
    Ok(())
}
