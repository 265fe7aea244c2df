//! Finding and running a package client, outside any sandbox and out of any workspace's reach.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

pub const DEADLINE: Duration = Duration::from_secs(15);
const MAX_OUTPUT: u64 = 1 << 20;

/// These lead back to the project that the daemon happened to be started in.
const PROJECT_VARIABLES: [&str; 10] = [
    "PWD",
    "OLDPWD",
    "INIT_CWD",
    "NODE_OPTIONS",
    "NODE_PATH",
    "PYENV_DIR",
    "PYTHONPATH",
    "RUBYOPT",
    "RUSTUP_TOOLCHAIN",
    "VIRTUAL_ENV",
];

/// A question must not set off the download of a toolchain.
const NO_DOWNLOADS: [(&str, &str); 4] = [
    ("COREPACK_ENABLE_NETWORK", "0"),
    ("GOTOOLCHAIN", "local"),
    ("NPM_CONFIG_UPDATE_NOTIFIER", "false"),
    ("RUSTUP_AUTO_INSTALL", "0"),
];

pub struct Machine {
    variables: BTreeMap<OsString, OsString>,
}

impl Machine {
    pub fn new(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        let mut variables: BTreeMap<_, _> = variables.into_iter().collect();
        // `npm run` and `npx` export the project's .npmrc to what they start.
        let under_npm = variables.contains_key(OsStr::new("npm_execpath"));
        variables.retain(|name, _| {
            let name = name.to_string_lossy();
            !(PROJECT_VARIABLES.contains(&&*name) || under_npm && name.starts_with("npm_"))
        });
        Self { variables }
    }

    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.variables.iter().filter_map(|(name, value)| name.to_str().zip(value.to_str()))
    }

    /// The absolute path that a variable holds.
    pub fn folder(&self, variable: &str) -> Option<PathBuf> {
        self.variables.get(OsStr::new(variable)).map(PathBuf::from).filter(|path| path.is_absolute())
    }

    /// `PATH`, without the folders where a project keeps programs of its own.
    fn search_path(&self) -> impl Iterator<Item = PathBuf> {
        let path = self.variables.get(OsStr::new("PATH"));
        std::env::split_paths(path.map_or(OsStr::new("/usr/local/bin:/usr/bin:/bin"), |path| path)).filter(
            |folder| {
                folder.is_absolute()
                    && !folder.iter().any(|part| part == "node_modules")
                    && !folder.with_file_name("pyvenv.cfg").exists()
                    && fs::metadata(folder).is_ok_and(|found| found.mode() & 0o002 == 0)
            },
        )
    }

    /// The first of `names` that is installed.
    pub fn find(&self, names: &[&str]) -> Option<PathBuf> {
        let runs = |file: &PathBuf| {
            fs::metadata(file).is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
        };
        names.iter().find_map(|name| self.search_path().map(|folder| folder.join(name)).find(runs))
    }

    /// What the program prints. Its stderr is dropped, because clients quote credentials there.
    pub fn run(&self, program: &Path, arguments: &[&str]) -> io::Result<String> {
        let failed = |cause: io::Error| io::Error::other(format!("{}: {cause}", program.display()));
        let mut child = Command::new(program)
            .args(arguments)
            .env_clear()
            .envs(&self.variables)
            .envs(NO_DOWNLOADS)
            .env("PATH", std::env::join_paths(self.search_path()).map_err(io::Error::other)?)
            .current_dir(neutral_folder())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map_err(failed)?;
        let output = collect(&mut child);
        if matches!(child.try_wait(), Ok(None)) {
            // The child is not reaped yet, so the group's number is still its own.
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            let _ = child.wait();
        }
        output.map_err(failed)
    }
}

fn collect(child: &mut Child) -> io::Result<String> {
    let started = Instant::now();
    let late = || io::Error::other(format!("no answer in {} s", DEADLINE.as_secs()));
    let stdout = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        let mut output = Vec::new();
        let _ = sender.send(stdout.take(MAX_OUTPUT).read_to_end(&mut output).map(|_| output));
    })?;
    let output = receiver.recv_timeout(DEADLINE).map_err(|_| late())??;
    while started.elapsed() < DEADLINE {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(String::from_utf8_lossy(&output).into_owned()),
            Some(status) => return Err(io::Error::other(status.to_string())),
            None => std::thread::sleep(Duration::from_millis(2)),
        }
    }
    Err(late())
}

/// Clients look for settings in the working folder and in every parent of it, which rules out /tmp
/// and the home folder. Not even root can create a file under /proc; this mount point is empty too.
fn neutral_folder() -> &'static Path {
    let empty = Path::new("/proc/fs/nfsd");
    if empty.is_dir() { empty } else { Path::new("/proc") }
}
