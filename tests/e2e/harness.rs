//! A throwaway machine, and the ways into a session on it.

use std::io::{BufRead, BufReader, Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde_json::Value;

const DEADLINE: Duration = Duration::from_secs(180);
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/e2e/fixtures");

/// Available to every script. `await CMD` repeats CMD until it succeeds, for up to 20 seconds.
const PRELUDE: &str = "await() { for _ in $(seq 1000); do \"$@\" && return; sleep 0.02; done; echo \"never: $*\" >&2; return 1; }\n";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum User {
    Root,
    Dev,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    /// No agentsh at all, for comparison.
    Native,
    Run,
    Exec,
    Shim,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Full,
    /// The default, on a machine with no `/dev/fuse`. The others are asked for, with `--mode` or in a config.
    Landlock,
    Ptrace,
    LandlockOnly,
    Minimal,
}

impl Mode {
    pub fn name(self) -> &'static str {
        ["full", "landlock", "ptrace", "landlock-only", "minimal"][self as usize]
    }
}

/// What a machine lacks, in the words of `fixtures/outer.c`. Every script runs under that filter.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Host(pub &'static str);

impl Host {
    pub const PLAIN: Self = Self("");
    /// Also has no `/dev/fuse`, and its cgroups are read-only.
    pub const DOCKER: Self = Self("docker");
    /// A microVM's kernel, built without cross-memory attach.
    pub const LINUX_5_10: Self = Self("after-5.10,process-vm");
    pub const NO_LANDLOCK: Self = Self("landlock");
    pub const LISTENER_TAKEN: Self = Self("free-listener");
    pub const LISTENER_BLOCKED: Self = Self("listener-ioctls");
    pub const NO_INTERCEPTION: Self = Self("listener,ptrace");
    pub const BARE: Self = Self("seccomp,ptrace,landlock");
}

/// `agentsh` and the shim: those in the folder that `E2E_BINARIES` names, else this build's.
pub fn binaries() -> [PathBuf; 2] {
    match std::env::var_os("E2E_BINARIES") {
        Some(folder) => ["agentsh", "agentsh-shell-shim"].map(|name| Path::new(&folder).join(name)),
        None => {
            [env!("CARGO_BIN_EXE_agentsh"), concat!(env!("OUT_DIR"), "/agentsh-shell-shim")].map(Into::into)
        }
    }
}

pub struct Machine {
    init: Child,
    host: Host,
    /// After this a script counts as hung.
    pub deadline: Duration,
    /// The id that process 1 has outside.
    pid: String,
    _scratch: tempfile::TempDir,
}

impl Machine {
    pub fn new() -> Self {
        Self::with_agents(Path::new(""))
    }

    /// Has a copy of `folder` at /opt/agents.
    pub fn with_agents(folder: &Path) -> Self {
        static SYSROOT: LazyLock<String> = LazyLock::new(|| {
            let cargo = std::env::var_os("CARGO").unwrap_or(env!("CARGO").into());
            let rustc = Path::new(&cargo).with_file_name("rustc");
            String::from_utf8(Command::new(rustc).args(["--print", "sysroot"]).output().unwrap().stdout)
                .unwrap()
        });
        assert!(rustix::process::geteuid().is_root(), "these tests need root; run them with `make test`");
        let scratch = tempfile::tempdir().unwrap();
        let mut init = Command::new("unshare")
            .args(["--mount", "--net", "--pid", "--ipc", "--fork", "--kill-child"])
            .arg(Path::new(FIXTURES).join("throwaway-root"))
            .args([scratch.path(), SYSROOT.trim().as_ref(), FIXTURES.as_ref()])
            .args(binaries())
            .env("AGENTS", folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(init.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n", "the throwaway root could not be made");
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", init.id())).unwrap();
        Self {
            init,
            host: Host::PLAIN,
            deadline: DEADLINE,
            pid: children.trim().to_owned(),
            _scratch: scratch,
        }
    }

    pub fn on(host: Host) -> Self {
        static OUTER: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let folder = tempfile::tempdir().unwrap();
            let (source, built) = (Path::new(FIXTURES).join("outer.c"), folder.path().join("outer"));
            assert!(Command::new("cc").arg(source).arg("-o").arg(&built).status().unwrap().success());
            std::fs::read(built).unwrap()
        });
        let mut machine = Self::new();
        if host != Host::PLAIN {
            // A file that we have had open for writing could be busy in another test's fork.
            std::fs::write(machine.path("/opt/test/outer.new"), &*OUTER).unwrap();
            machine.root("install /opt/test/outer.new /opt/test/outer").ok();
        }
        if host.0.contains(Host::DOCKER.0) {
            machine.root("rm /dev/fuse").ok();
            machine.lock_cgroups();
        }
        machine.host = host;
        machine
    }

    /// Makes this machine's view of the cgroups read-only.
    pub fn lock_cgroups(&self) {
        self.root("findmnt -rno TARGET -t cgroup,cgroup2 | xargs -rn1 mount -o remount,bind,ro").ok();
    }

    /// Runs a script outside any session, in /workspace.
    #[track_caller]
    pub fn sh(&self, user: User, script: &str) -> Ran {
        let (id, home) = if user == User::Root { ("0", "/root") } else { ("4242", "/home/dev") };
        let (mut stdout, mut stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        for file in [&stdout, &stderr] {
            rustix::fs::fchmod(file, 0o666.into()).unwrap();
        }
        let switch = match self.host {
            Host::PLAIN => vec!["--setuid", id, "--setgid", id],
            Host(lacks) => {
                vec!["/opt/test/outer", lacks, "setpriv", "--reuid", id, "--regid", id, "--clear-groups"]
            }
        };
        let mut child = Command::new("/usr/bin/env")
            // A suite started in the background would pass on an ignored SIGINT.
            .args(["--default-signal", "/usr/bin/setsid"])
            .args(["--wait", "/usr/bin/nsenter", "--target", &self.pid, "--mount", "--net", "--pid", "--ipc"])
            .args(switch)
            .args(["/opt/test/bash", "-c"])
            .arg(format!("cd /workspace; umask 022; {PRELUDE}{script}"))
            .env_clear()
            .envs([("HOME", home), ("LANG", "C.UTF-8"), ("TERM", "xterm"), ("PYTHONPATH", "/opt/test")])
            .env(
                "PATH",
                format!("{home}/.toolchain/bin:/opt/test/bin:/usr/bin:/bin:/usr/local/bin:/usr/sbin"),
            )
            .stdin(Stdio::null())
            .stdout(stdout.try_clone().unwrap())
            .stderr(stderr.try_clone().unwrap())
            .spawn()
            .unwrap();
        let began = Instant::now();
        let status = loop {
            match child.try_wait().unwrap() {
                None if began.elapsed() < self.deadline => std::thread::sleep(Duration::from_millis(2)),
                status => break status,
            }
        };
        let [stdout, stderr] = [&mut stdout, &mut stderr].map(|file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        let ran = Ran {
            script: script.to_owned(),
            code: status
                .and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)))
                .unwrap_or(-1),
            stdout,
            stderr,
        };
        assert!(status.is_some(), "it hung: {ran:#?}");
        ran
    }

    #[track_caller]
    pub fn root(&self, script: &str) -> Ran {
        self.sh(User::Root, script)
    }

    /// Runs a script as root in real gVisor, whose kernel and files last for that script.
    #[track_caller]
    pub fn gvisor(&self, script: &str) -> Ran {
        let runsc = "runsc --network=none --ignore-cgroups do /opt/test/bash -c";
        let script = quote(&format!("cd /workspace; {PRELUDE}{script}"));
        // runsc does not share a file's offset, so what it writes goes through pipes.
        self.root(&format!("set -o pipefail; {{ {runsc} {script} 2>&1 >&3 | cat >&2; }} 3>&1 | cat"))
    }

    #[track_caller]
    pub fn write(&self, path: &str, text: &str) {
        self.root(&format!("mkdir -p $(dirname {path}) && printf %s {} > {path}", quote(text))).ok();
    }

    /// Where one of the machine's files is, seen from outside.
    pub fn path(&self, inside: &str) -> String {
        format!("/proc/{}/root{inside}", self.pid)
    }

    pub fn install_shim(&self, flags: &str) {
        self.root(&format!(
            "agentsh shim install-shell --bash {flags} --i-understand-this-modifies-the-host"
        ))
        .ok();
    }

    /// Leaves the machine with no agentsh.
    pub fn uninstall(&self) {
        self.root("umount -q /usr/local/bin/agentsh; rm /usr/local/bin/agentsh*").ok();
    }

    pub fn build_probe(&self) {
        self.root("mkdir -p /opt/test/bin && cc -pthread -o /opt/test/bin/probe /opt/test/probe.c").ok();
    }
}

impl Drop for Machine {
    /// Process 1 ends when its input does, and takes every other process of the machine with it.
    fn drop(&mut self) {
        drop(self.init.stdin.take());
        let _ = self.init.wait();
    }
}

/// Whether this is `make test-thorough`.
pub fn is_thorough() -> bool {
    std::env::var_os("E2E_THOROUGH").is_some()
}

/// Each has every entry, both users and both modes.
const HALVES: [[(Entry, User); 3]; 2] = [
    [(Entry::Exec, User::Root), (Entry::Shim, User::Root), (Entry::Run, User::Dev)],
    [(Entry::Exec, User::Dev), (Entry::Shim, User::Dev), (Entry::Run, User::Root)],
];

/// A test's name picks one half, unless all are wanted.
fn pairs() -> impl Iterator<Item = (Entry, User)> {
    let own = std::thread::current().name().map_or(0, str::len) % 2;
    HALVES.into_iter().enumerate().filter(move |&(half, _)| half == own || is_thorough()).flat_map(|it| it.1)
}

/// A `sandbox` section that `config` already has must be in flow style.
fn with_mode(config: &str, mode: Mode) -> String {
    let section = format!("sandbox: {{mode: {}, ", mode.name());
    if config.contains("sandbox: {") {
        config.replacen("sandbox: {", &section, 1)
    } else {
        format!("{config}\n{section}}}\n")
    }
}

pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[derive(Debug)]
pub struct Ran {
    #[expect(dead_code, reason = "it is shown when a test fails")]
    script: String,
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(&self) -> &Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert_eq!(self.code, code, "{self:#?}");
        self
    }

    /// It succeeded, printed exactly this, and heard nothing from us.
    #[track_caller]
    pub fn prints(&self, expected: &str) -> &Self {
        assert!(
            self.stdout.trim_end() == expected && !self.stderr.contains("agentsh:"),
            "expected {expected:?} from {self:#?}"
        );
        self.ok()
    }

    #[track_caller]
    pub fn shows(&self, part: &str) -> &Self {
        assert!(self.stdout.contains(part), "expected {part:?} on stdout of {self:#?}");
        self
    }

    #[track_caller]
    pub fn says(&self, part: &str) -> &Self {
        assert!(self.stderr.contains(part), "expected {part:?} on stderr of {self:#?}");
        self
    }

    /// It failed, named the rule, and printed no secret.
    #[track_caller]
    pub fn refused(&self, rule: &str) -> &Self {
        assert!(self.code != 0 && !self.stdout.contains("SECRET"), "expected a refusal: {self:#?}");
        self.says(&format!("(rule={rule})"))
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}

/// One user's way into a session. On its machine, `via ARGS` is `bash ARGS` by that way.
pub struct Way {
    pub machine: Machine,
    pub entry: Entry,
    pub user: User,
    pub mode: Mode,
}

/// What is in place before the session starts.
#[derive(Default, Clone, Copy)]
pub struct Setup<'a> {
    /// The policy, from below its `version` and `name`. The default policy if empty.
    pub policy: &'a str,
    pub config: &'a str,
    /// Run by the user in the workspace.
    pub files: &'a str,
}

impl<'a> Setup<'a> {
    pub fn files(files: &'a str) -> Self {
        Self { files, ..Self::default() }
    }

    pub fn policy(policy: &'a str) -> Self {
        Self { policy, ..Self::default() }
    }

    /// Through `run`, `exec` and the shim, as root and as an ordinary user, in both modes.
    pub fn every_way(self, test: impl Fn(&Way)) {
        self.these(pairs(), test);
    }

    /// The ways whose session outlives a command.
    pub fn with_daemon(self, test: impl Fn(&Way)) {
        self.these(HALVES.into_iter().flatten().filter(|&(entry, _)| entry != Entry::Run), test);
    }

    fn these(self, pairs: impl Iterator<Item = (Entry, User)>, test: impl Fn(&Way)) {
        for (entry, user) in pairs {
            println!("-- {entry:?} as {user:?}");
            test(&self.way(entry, user));
        }
    }

    /// One entry, with a user, in each mode.
    pub fn both_modes(self, entry: Entry, user: User, test: impl Fn(&Way)) {
        for mode in [Mode::Full, Mode::Landlock] {
            println!("-- {mode:?}");
            test(&self.way_in(entry, user, mode));
        }
    }

    pub fn way(self, entry: Entry, user: User) -> Way {
        let is_full = (entry == Entry::Exec) == (user == User::Dev);
        self.way_in(entry, user, if is_full { Mode::Full } else { Mode::Landlock })
    }

    pub fn way_in(self, entry: Entry, user: User, mode: Mode) -> Way {
        self.way_on(Host::PLAIN, entry, user, mode)
    }

    pub fn way_on(self, host: Host, entry: Entry, user: User, mode: Mode) -> Way {
        let machine = Machine::on(host);
        if mode == Mode::Landlock {
            machine.root("rm -f /dev/fuse").ok();
        }
        if user == User::Dev {
            machine.root("chown dev: /workspace").ok();
        }
        machine.sh(user, &format!("set -e\n{}", self.files)).ok();
        let mut options = String::new();
        if !self.policy.is_empty() {
            machine.write("/opt/test/policy.yml", &format!("version: 1\nname: test\n{}", self.policy));
            options += " --policy /opt/test/policy.yml";
        }
        if !self.config.is_empty() {
            machine.write("/etc/agentsh/config.yml", self.config);
        }
        if matches!(entry, Entry::Exec | Entry::Shim) {
            if mode != Mode::Landlock {
                machine.write("/etc/agentsh/config.yml", &with_mode(self.config, mode));
            }
            machine.root("umask 077; agentsh server --detach").ok();
            machine.sh(user, &format!("agentsh session create{options} >/tmp/created")).ok();
            // A `run` beside this daemon gets the default. So would a later session, since the daemon rereads its config.
            match (mode, self.config) {
                (Mode::Full, "") => _ = machine.root("rm /etc/agentsh/config.yml").ok(),
                (Mode::Full, config) => machine.write("/etc/agentsh/config.yml", config),
                _ => {}
            }
        }
        if entry == Entry::Run && mode != Mode::Landlock {
            options += &format!(" --mode {}", mode.name());
        }
        let via = match entry {
            Entry::Run if self.config.is_empty() => format!("agentsh run{options} -- bash"),
            Entry::Run => format!("agentsh run{options} --config /etc/agentsh/config.yml -- bash"),
            Entry::Exec => {
                format!("agentsh exec {} -- bash", machine.root("cut -d' ' -f2 /tmp/created").stdout.trim())
            }
            Entry::Native | Entry::Shim => "bash".to_owned(),
        };
        machine.write("/opt/test/bin/via", &format!("#!/opt/test/bash\nexec {via} \"$@\"\n"));
        machine.root("chmod +x /opt/test/bin/via").ok();
        if entry == Entry::Shim {
            machine.install_shim("--force");
        }
        Way { machine, entry, user, mode }
    }

    /// Requires every way to give the output and status that bash gives with no agentsh.
    /// `script` runs outside, and calls `via`.
    pub fn same_as_native(self, prepare: impl Fn(&Machine), script: &str) {
        for user in [User::Root, User::Dev] {
            let run = |entry| {
                println!("-- {entry:?} as {user:?}");
                let way = self.way(entry, user);
                prepare(&way.machine);
                way.outside(script)
            };
            let native = run(Entry::Native);
            assert!(native.ok().stdout.len() > 1, "nothing to compare: {native:#?}");
            for (entry, _) in pairs().filter(|&(_, other)| other == user) {
                let ran = run(entry);
                assert_eq!(ran.ok().stdout, native.stdout, "{ran:#?}");
                assert_eq!(ran.stderr, native.stderr);
            }
        }
    }
}

impl Way {
    #[track_caller]
    pub fn inside(&self, script: &str) -> Ran {
        self.outside(&format!("via -c {}", quote(script)))
    }

    #[track_caller]
    pub fn outside(&self, script: &str) -> Ran {
        self.machine.sh(self.user, script)
    }

    #[track_caller]
    pub fn python(&self, program: &str) -> Ran {
        self.inside(&format!("python3 -Bc {}", quote(program)))
    }

    #[track_caller]
    pub fn events(&self, filter: &str) -> Vec<Value> {
        self.outside(&format!("agentsh events query {filter}")).ok().json().as_array().unwrap().clone()
    }

    /// The script fails with `rule` named, and the log's newest refusals have it too.
    #[track_caller]
    pub fn refuses(&self, script: &str, rule: &str) {
        let ran = self.inside(script);
        ran.refused(rule);
        let command = &self.events("--type command_started --limit 1")[0]["command_id"];
        let denials = self.events(&format!("--decision deny --command {command}"));
        assert!(denials.iter().any(|event| event["policy"]["rule"] == rule), "{denials:#?} after {ran:#?}");
    }
}
