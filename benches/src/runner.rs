//! The scratch folder that all work is done in, and the ways to run a script there.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// With these on record, no package client is asked and nothing is written outside the scratch folder.
const REGISTRIES: &str = "{npm: [], pypi: [], cargo: [], go: [], maven: [], rubygems: []}";

const SANDLOCK: &str = "sandlock==0.9.0";
/// It has no command of its own. This prints how long its library took, so that Python's start does not count.
const SANDLOCK_DRIVER: &str = "import sys, time, sandlock
scratch, began = sys.argv[1], time.perf_counter()
sandbox = sandlock.Sandbox(fs_readable=['/'], fs_writable=[scratch, '/tmp', '/dev/null'],
    fs_denied=[scratch + '/workspace/.env'], net_allow=['localhost'])
result = sandbox.run(['/bin/bash', '-c', sys.argv[2]])
print(time.perf_counter() - began)
sys.exit(not result.success)";

/// The least that each mechanism can do, in C.
const FLOORS: [(&str, &str); 2] = [
    ("fanotify-floor", include_str!("../floors/fanotify.c")),
    ("broker-floor", include_str!("../floors/broker.c")),
];

pub struct Scratch {
    pub agentsh: PathBuf,
    folder: tempfile::TempDir,
}

/// Native, bubblewrap, sandlock, a floor, or a daemon and a session of ours: `default`, `fanotify` or a mode.
/// The path of another build's folder, with `:MODE` or not, stands for that build.
pub struct Runner<'a> {
    pub name: String,
    pub scratch: &'a Scratch,
    pub daemon: Option<Child>,
    binary: PathBuf,
    /// Its config, state and socket.
    own: PathBuf,
}

impl Scratch {
    pub fn new(dist: &Path) -> Result<Self> {
        let scratch = Self { agentsh: dist.join("agentsh"), folder: tempfile::tempdir()? };
        std::fs::create_dir(scratch.path("workspace"))?;
        std::fs::write(scratch.path("workspace/.env"), "API_TOKEN=not-a-real-one\n")?;
        std::os::unix::fs::symlink(dist.join("agentsh-shell-shim"), scratch.path("bash"))?;
        Ok(scratch)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn runner(&self, name: &str) -> Result<Runner<'_>> {
        let own = tempfile::tempdir_in(self.folder.path())?.keep();
        let build = name.split(':').next().filter(|folder| folder.starts_with('/'));
        let binary = build.map_or(self.agentsh.clone(), |folder| Path::new(folder).join("agentsh"));
        let mut runner = Runner { name: name.to_owned(), scratch: self, daemon: None, binary, own };
        if name == "sandlock" {
            let install = format!("/usr/bin/python3 -m venv . && bin/pip install -q {SANDLOCK}");
            time(Command::new("bash").args(["-c", &install]).current_dir(&runner.own))?;
        } else if let Some((_, source)) = FLOORS.iter().find(|(floor, _)| *floor == name) {
            std::fs::write(runner.own.join("floor.c"), source)?;
            time(Command::new("cc").args(["-O2", "-w", "-o", "floor", "floor.c"]).current_dir(&runner.own))?;
        } else if !["native", "bubblewrap"].contains(&name) {
            runner.start_daemon()?;
            runner.new_session("agent-default").with_context(|| format!("no session in {name} mode"))?;
        }
        Ok(runner)
    }
}

impl Runner<'_> {
    fn start_daemon(&mut self) -> Result<()> {
        let folder = self.own.join("agentsh");
        std::fs::create_dir(&folder)?;
        let sandbox =
            match self.name.rsplit(':').next().filter(|mode| !mode.starts_with('/')).unwrap_or("default") {
                "default" => String::new(),
                "fanotify" => "fanotify: {enabled: true}".to_owned(),
                mode => format!("mode: {mode}"),
            };
        let config = format!("sandbox: {{{sandbox}}}\nsessions: {{max_sessions: 200}}\n");
        std::fs::write(folder.join("config.yml"), config)?;
        std::fs::write(folder.join("registries.yml"), REGISTRIES)?;
        // With records of its own, the daemon asks no advisory service.
        std::fs::create_dir(folder.join("osv"))?;
        std::fs::write(folder.join("osv/TEST-0.json"), r#"{"id": "TEST-0"}"#)?;
        self.daemon = Some(self.agentsh(&["server"]).stderr(Stdio::null()).spawn()?);
        for _ in (0..500).take_while(|_| !self.own.join("socket").exists()) {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    /// The shim joins the newest session.
    pub fn new_session(&self, policy: &str) -> Result<()> {
        time(&mut self.agentsh(&["session", "create", "--policy", policy])).map(drop)
    }

    pub fn script(&self, script: &str) -> Command {
        match self.name.as_str() {
            "native" => self.command(Path::new("/bin/bash"), &["-c", script]),
            "bubblewrap" => {
                let mut command = self.command(Path::new("bwrap"), &["--ro-bind", "/", "/", "--dev", "/dev"]);
                command.args(["--proc", "/proc", "--unshare-pid", "--bind", "/tmp", "/tmp", "--bind"]);
                command.args([self.scratch.folder.path(); 2]).args(["/bin/bash", "-c", script]);
                command
            }
            "sandlock" => {
                let mut command = self.command(&self.own.join("bin/python"), &["-c", SANDLOCK_DRIVER]);
                command.arg(self.scratch.folder.path()).arg(script);
                command
            }
            "fanotify-floor" | "broker-floor" => {
                self.command(&self.own.join("floor"), &["/bin/bash", "-c", script])
            }
            _ => self.command(&self.scratch.path("bash"), &["-c", script]),
        }
    }

    /// As [`Self::script`], with no daemon to go to.
    pub fn cold(&self, script: &str) -> Command {
        match self.daemon {
            Some(_) => {
                let mut command = self.agentsh(&["run", "--config"]);
                command.arg(self.own.join("agentsh/config.yml")).args(["--", "bash", "-c", script]);
                command
            }
            None => self.script(script),
        }
    }

    /// How many milliseconds one of its commands takes. Infinite if the work fails, which is said on stderr.
    pub fn measure(&self, command: &mut Command) -> Result<f64> {
        if self.name != "sandlock" {
            return match time(command) {
                Err(cause) if self.name != "native" => {
                    eprintln!("{}: {cause:#}", self.name);
                    Ok(f64::INFINITY)
                }
                taken => Ok(taken?.as_secs_f64() * 1000.0),
            };
        }
        let output = command.output().context("cannot run sandlock")?;
        let seconds = String::from_utf8_lossy(&output.stdout).trim().parse::<f64>().ok();
        Ok(seconds.filter(|_| output.status.success()).map_or(f64::INFINITY, |seconds| seconds * 1000.0))
    }

    fn agentsh(&self, arguments: &[&str]) -> Command {
        self.command(&self.binary, arguments)
    }

    fn command(&self, program: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(self.scratch.path("workspace")).stdin(Stdio::null()).env_clear();
        command.envs([("PATH", "/usr/bin:/bin"), ("LANG", "C.UTF-8"), ("AGENTSH_SHIM_FORCE", "1")]);
        command.env("HOME", self.scratch.folder.path()).env("XDG_CONFIG_HOME", &self.own);
        command.env("AGENTSH_DATA_DIR", self.own.join("state"));
        command.env("AGENTSH_SERVER", format!("unix://{}/socket", self.own.display()));
        command
    }
}

impl Drop for Runner<'_> {
    fn drop(&mut self) {
        if let Some(daemon) = &mut self.daemon {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
    }
}

/// Output is captured through pipes, as an agent's harness would capture it.
pub fn time(command: &mut Command) -> Result<Duration> {
    let began = Instant::now();
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let taken = began.elapsed();
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(taken)
}
