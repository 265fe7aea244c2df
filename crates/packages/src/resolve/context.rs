//! What the resolver has to work with, and what it has found so far.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use agentsh_base::stamp::FileStamp;
use agentsh_policy::environment;
use agentsh_policy::packages::Ecosystem;
use tempfile::TempDir;

use super::link::Link;
use super::shadow::Shadow;
use super::{Job, Resolution, ResolverMessage, origin};
use crate::commands::{Client, Line};
use crate::package::{Package, tidy};
use crate::settings::ClientSettings;
use crate::{ResolveError, locks};

/// How many of an unknown verb's operands are resolved. The rest are judged by name.
const MAX_TRIES: usize = 8;
const MAX_COMPLAINT_LINES: usize = 60;

/// How the clients are told to run no script, to ask nothing, and not to wait long for a registry.
const QUIET: [(&str, &str); 16] = [
    ("NO_COLOR", "1"),
    ("npm_config_ignore_scripts", "true"),
    ("pnpm_config_ignore_scripts", "true"),
    ("npm_config_update_notifier", "false"),
    ("npm_config_fetch_retries", "1"),
    ("npm_config_fetch_retry_mintimeout", "200"),
    ("YARN_ENABLE_SCRIPTS", "false"),
    ("YARN_ENABLE_IMMUTABLE_INSTALLS", "false"),
    ("YARN_ENABLE_TELEMETRY", "false"),
    ("PIP_RETRIES", "2"),
    ("PIP_NO_INPUT", "1"),
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
    ("POETRY_VIRTUALENVS_CREATE", "false"),
    ("CARGO_NET_RETRY", "1"),
    ("CARGO_TERM_COLOR", "never"),
    ("GIT_TERMINAL_PROMPT", "0"),
];

pub struct ResolveCtx<'a> {
    pub job: Job,
    pub link: &'a Link,
    /// Where the command was given.
    pub here: PathBuf,
    pub settings: ClientSettings,
    /// Something that the command names could not be resolved, so names count by themselves.
    pub keeps_names: bool,
    named: Vec<Package>,
    found: Resolution,
    scratch: Option<TempDir>,
    scratch_files: usize,
}

pub struct ClientOutput {
    pub stdout: String,
    pub stderr: String,
}

fn os(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}

impl<'a> ResolveCtx<'a> {
    pub fn new(job: Job, link: &'a Link) -> Result<Self, ResolveError> {
        let here = std::env::current_dir().map_err(ResolveError::io("find", "the working folder"))?;
        let (settings, keeps_names, named, found, scratch, scratch_files) = Default::default();
        Ok(Self { job, link, here, settings, keeps_names, named, found, scratch, scratch_files })
    }

    pub fn read_settings(&mut self, line: &Line) {
        let ecosystem = self.job.install.ecosystem();
        let folders =
            if ecosystem == Ecosystem::Pypi { "--directory --project -P" } else { "--prefix -C --dir --cwd" };
        let mut folders = vec![self.here.clone(), self.folder(line, folders), os(&self.job.program).into()];
        folders.extend(self.variable("UV_PROJECT").map(|it| self.here.join(it)));
        // A settings file may lie beside node, or in the virtual environment that the client starts from.
        folders.extend(self.find_program("node").and_then(|node| node.canonicalize().ok()));
        folders.push(self.here.join(os(&self.job.argv[0])));
        let folders: Vec<_> = folders.iter().map(PathBuf::as_path).collect();
        let options: Vec<_> = line.only_if(|_| true).into_iter().filter(|it| it.starts_with('-')).collect();
        let was_built_in = self.settings.is_built_in || self.scratch_files == 0;
        self.settings = ClientSettings::read(ecosystem, &self.job.environment, &folders, &options);
        self.settings.is_built_in &= was_built_in;
    }

    /// Resolves each operand that could be a package's name by itself, since any may be something else.
    pub fn try_each(
        &mut self,
        line: &Line,
        mut resolve: impl FnMut(&mut Self, &str) -> Result<(), ResolveError>,
    ) {
        let ecosystem = self.job.install.ecosystem();
        for (at, spec) in line.operands().filter(|spec| Package::named(ecosystem, spec).is_some()).enumerate()
        {
            let has_failed = at >= MAX_TRIES || resolve(self, spec).is_err();
            self.keeps_names |= has_failed;
        }
    }

    /// What the client said when it last failed.
    pub fn complaint(&self) -> &str {
        &self.found.complaint
    }

    /// The answer is not to be used again.
    pub fn forbid_reuse(&mut self) {
        self.found.is_unrepeatable = true;
    }

    /// The folder that the client prints when it is given these arguments.
    pub fn folder_from(&mut self, arguments: &str) -> Result<PathBuf, ResolveError> {
        let said = self.run(&self.here.clone(), &words(arguments))?.stdout;
        let folder = said.lines().find(|line| line.starts_with('/')).map(PathBuf::from);
        folder.ok_or_else(|| ResolveError::NoFolder(self.job.install.client(), arguments.to_owned()))
    }

    pub fn variable(&self, name: &str) -> Option<&Path> {
        environment::get(&self.job.environment, name).filter(|it| !it.is_empty()).map(|it| Path::new(os(it)))
    }

    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        let mut places =
            std::env::split_paths(self.variable("PATH")?).map(|folder| self.here.join(folder).join(name));
        places.find(|place| place.is_file())
    }

    /// The folder that one of these options names, or else the working folder.
    pub fn folder(&self, line: &Line, options: &str) -> PathBuf {
        let given = self.here.join(line.values(options).last().unwrap_or("."));
        given.canonicalize().unwrap_or(given)
    }

    /// Has the daemon judge these names before any client hears of them.
    pub fn name(&mut self, packages: Vec<Package>) -> Result<(), ResolveError> {
        if !packages.is_empty() {
            self.link
                .tell(&ResolverMessage::Named(packages.clone()))
                .map_err(ResolveError::io("reach", "the daemon"))?;
        }
        self.named.extend(packages);
        Ok(())
    }

    pub fn name_specs<'s>(&mut self, specs: impl Iterator<Item = &'s str>) -> Result<(), ResolveError> {
        let ecosystem = self.job.install.ecosystem();
        self.name(specs.filter_map(|spec| Package::named(ecosystem, spec)).collect())
    }

    /// Adds what a lock file of our own making lists, all of which the command would bring.
    pub fn add_new(&mut self, packages: Vec<Package>) {
        self.add(packages.into_iter().map(|it| Package { is_new: true, ..it }));
    }

    /// A path among `specs` is meant from where the command was given.
    pub fn anchored(&self, specs: Vec<String>) -> Vec<String> {
        let anchor =
            |it: String| if it.starts_with('.') { self.here.join(it).display().to_string() } else { it };
        specs.into_iter().map(anchor).collect()
    }

    pub fn add(&mut self, packages: impl IntoIterator<Item = Package>) {
        self.found.packages.extend(packages);
    }

    /// Notes that the answer rests on this file, and returns whether there is one.
    pub fn consult(&mut self, file: &Path) -> bool {
        let stamp = FileStamp::of(file);
        if !self.found.stamps.iter().any(|(known, _)| known == file) {
            self.found.stamps.push((file.to_owned(), stamp));
        }
        stamp.exists()
    }

    /// Empty if it cannot be read, which the client will complain of.
    pub fn text(&mut self, file: &Path) -> String {
        self.consult(file);
        locks::read_text(file).unwrap_or_default()
    }

    /// The nearest folder at or above `start` that has such a file.
    pub fn nearest(&mut self, start: &Path, name: &str) -> Option<PathBuf> {
        start.ancestors().find(|folder| self.consult(&folder.join(name))).map(Path::to_owned)
    }

    /// The packages in those of these lock files that exist.
    pub fn locked(&mut self, files: &[PathBuf]) -> Result<Vec<Package>, ResolveError> {
        let existing: Vec<_> = files.iter().filter(|file| self.consult(file)).collect();
        Ok(existing.into_iter().map(|file| locks::read(file)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// Runs the client in `shadow`, and takes what it makes of these lock files. If it fails, they
    /// count as they are.
    pub fn relock(
        &mut self,
        shadow: &Shadow,
        folder: &Path,
        arguments: &[String],
        files: &[PathBuf],
    ) -> Result<(), ResolveError> {
        // The client may know how to mend a lock file, as after a merge.
        let before = self.locked(files).unwrap_or_default();
        let after = self.run(&shadow.place(folder), arguments).and_then(|_| {
            let written: Vec<_> =
                files.iter().map(|file| shadow.place(file)).filter(|file| file.exists()).collect();
            // bun keeps none for a project that needs nothing.
            if written.is_empty() && self.job.install.client != Client::Bun {
                return Err(ResolveError::NoLockFile(self.job.install.client()));
            }
            Ok(written.iter().map(|file| locks::read(file)).collect::<Result<Vec<_>, _>>()?)
        });
        let mut packages = after.inspect_err(|_| self.add(before.clone()))?.concat();
        locks::mark_new(&mut packages, &before);
        self.add(packages);
        Ok(())
    }

    /// A new path in a folder that goes when we do.
    pub fn scratch(&mut self, name: &str) -> Result<PathBuf, ResolveError> {
        let parent = self.here.join(self.variable("TMPDIR").unwrap_or(Path::new("/tmp")));
        let folder = match self.scratch.take() {
            Some(folder) => folder,
            None => (tempfile::Builder::new().prefix("agentsh-resolve-").tempdir_in(&parent))
                .map_err(|cause| ResolveError::io("make a folder in", &parent)(cause.kind().into()))?,
        };
        self.scratch_files += 1;
        Ok(self.scratch.insert(folder).path().join(format!("{}-{name}", self.scratch_files)))
    }

    pub fn write(&mut self, file: &Path, text: &str) -> Result<(), ResolveError> {
        let made =
            file.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(file, text));
        made.map_err(ResolveError::io("write", file))
    }

    /// The client, started as the held process starts it, without its arguments.
    fn client(&self) -> Command {
        let Job { install, program, argv, environment } = &self.job;
        let launch = &argv[..argv.len() - install.arguments.len()];
        // It is started in another folder.
        let anchored = |word: &[u8]| match self.here.join(os(word)) {
            path if path.exists() && (word.contains(&b'/') || path.is_file()) => path.into_os_string(),
            _ => os(word).to_owned(),
        };
        // `npx` and its like lie beside their client.
        let beside = |word: &[u8]| {
            Some(self.here.join(os(word)).with_file_name(install.client()))
                .filter(|it| word.contains(&b'/') && it.is_file())
        };
        let mut command = Command::new(match install.implied_verb {
            Some(_) => beside(&launch[launch.len() - 1])
                .or_else(|| self.find_program(install.client()))
                .or(beside(program))
                .unwrap_or(install.client().into()),
            // A policy may allow it only under a link's name, as `npm` for `npm-cli.js`.
            None => (beside(&launch[0]).into_iter().chain(self.find_program(install.client())))
                .find(|link| link.canonicalize().is_ok_and(|target| target == os(program)))
                .unwrap_or(os(program).into()),
        });
        if install.implied_verb.is_none() {
            command.arg0(if launch[0].contains(&b'/') {
                anchored(&launch[0])
            } else {
                os(&launch[0]).to_owned()
            });
            command.args(launch[1..].iter().map(|word| anchored(word)));
        }
        for entry in environment {
            let name = environment::name_of(entry);
            command.env(os(name), os(entry.get(name.len() + 1..).unwrap_or_default()));
        }
        // `bunx` holds a lock on the folder that this variable names, for which the dry run would wait.
        if install.client() == "bun" {
            command.arg0("bun").env_remove("BUN_INTERNAL_BUNX_INSTALL");
        }
        command.envs(QUIET).stdin(Stdio::null());
        command
    }

    pub fn run(&mut self, folder: &Path, arguments: &[String]) -> Result<ClientOutput, ResolveError> {
        let name = self.job.install.client();
        self.found.complaint.clear();
        let files = [self.scratch("stdout")?, self.scratch("stderr")?];
        let run = || {
            let mut command = self.client();
            command.current_dir(folder).env("PWD", folder);
            self.link
                .run(command.stdout(File::create(&files[0])?).stderr(File::create(&files[1])?), arguments)
        };
        let status = run().map_err(ResolveError::io("run", name))?;
        let [stdout, stderr] = files.map(|file| locks::read_text(&file).unwrap_or_default());
        if status.success() {
            return Ok(ClientOutput { stdout, stderr });
        }
        let said: Vec<_> = stdout.lines().chain(stderr.lines()).collect();
        let last = said[said.len().saturating_sub(MAX_COMPLAINT_LINES)..].iter();
        let printable = |line: &&str| {
            line.chars()
                .filter(|it| !agentsh_base::text::is_active(*it))
                .take(1000)
                .chain(['\n'])
                .collect::<String>()
        };
        self.found.complaint = last.map(printable).collect();
        let mut lines = stderr.lines().chain(stdout.lines()).filter(|line| !line.trim().is_empty());
        let first = lines.clone().next();
        let cause =
            lines.find(|line| line.to_ascii_lowercase().contains("err")).or(first).unwrap_or("it failed");
        Err(ResolveError::ClientFailed { client: name, cause: tidy(cause, 120) })
    }

    pub fn conclude(mut self, outcome: Result<(), ResolveError>) -> Resolution {
        let complaint = std::mem::take(&mut self.found.complaint);
        let has_hosts = self.found.packages.iter().any(|it| it.host.is_some());
        if outcome.is_ok() && (self.keeps_names || !self.found.packages.is_empty()) {
            origin::confirm(&mut self, has_hosts);
        } else {
            self.settings.is_built_in = false;
        }
        self.found.complaint = if outcome.is_err() { complaint } else { String::new() };
        let Resolution { packages, failure, .. } = &mut self.found;
        *failure = outcome.err().map(|cause| cause.to_string());
        let key = |package: &Package| package.ecosystem.normalize(&package.name);
        for named in self.named {
            let (wanted, mut is_resolved) = (key(&named), false);
            for package in packages.iter_mut().filter(|package| key(package) == wanted) {
                package.is_new |= named.is_new;
                is_resolved = true;
            }
            // What a client leaves out of a whole answer is installed already, or not for this machine.
            if (failure.is_some() || self.keeps_names) && (!is_resolved || named.version.is_some()) {
                packages.push(named);
            }
        }
        let ecosystem = self.job.install.ecosystem();
        packages.iter_mut().filter(|it| it.ecosystem == ecosystem).for_each(|it| self.settings.place(it));
        self.found
    }
}

pub fn words(text: &str) -> Vec<String> {
    text.split_ascii_whitespace().map(str::to_owned).collect()
}
