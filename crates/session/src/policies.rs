//! Finds a session's policy files and compiles them against this machine.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use agentsh_base::path::{bytes, path};
use agentsh_base::symlinks::Links;
use agentsh_broker::Identity;
use agentsh_policy::commands::OWN_PROGRAM;
use agentsh_policy::yaml::MAX_FILE_BYTES;
use agentsh_policy::{
    Context, LoadError, Platform, Policy, Protected, SdkReading, Source, ValueError, presets,
};
use parking_lot::Mutex;

use crate::config::Config;
use crate::engine::{Resumption, store_folders};
use crate::places::{self};
use crate::signing::{PolicyVerifier, Unverified};
use crate::{Error, autorun, project};

/// The session that a policy is for. Its paths are resolved.
pub struct PolicySubject {
    pub owner: Identity,
    pub workspace: PathBuf,
    /// Rules take these for the workspace too.
    pub added_folders: Vec<PathBuf>,
    /// Its changes to the workspace are held for review.
    pub is_reviewed: bool,
    pub project_root: PathBuf,
    pub home: PathBuf,
    pub temporary_dir: Option<Vec<u8>>,
    /// Those of the caller's variables that say where its programs and settings are.
    pub variables: Vec<(&'static str, Vec<u8>)>,
}

impl PolicySubject {
    /// The workspace, and the folders that were added to it.
    pub fn folders(&self) -> impl Iterator<Item = &PathBuf> {
        std::iter::once(&self.workspace).chain(&self.added_folders)
    }

    pub fn variables(get: impl Fn(&str) -> Option<Vec<u8>>) -> Vec<(&'static str, Vec<u8>)> {
        autorun::VARIABLES.into_iter().filter_map(|name| Some((name, get(name)?))).collect()
    }

    pub fn variable(&self, name: &str) -> Option<&[u8]> {
        self.variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.as_slice())
    }
}

/// Reads a regular file, and just enough of a huge one for the parser to refuse it.
pub fn read_text(file: &Path) -> std::io::Result<Vec<u8>> {
    let opened =
        std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(file)?;
    if !opened.metadata()?.is_file() {
        return Err(std::io::Error::other("it is not a regular file"));
    }
    let mut text = Vec::new();
    opened.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut text)?;
    Ok(text)
}

/// Runs `work` with no more rights over files than `user` has.
pub fn as_user<T: Send>(
    user: &Identity,
    work: impl FnOnce() -> std::io::Result<T> + Send,
) -> std::io::Result<T> {
    if user.uid == rustix::process::geteuid().as_raw() {
        return work();
    }
    agentsh_sys::process::on_own_thread(|| user.act_as().map_err(Into::into).and_then(|()| work()))?
}

/// Compiles the policy called `name`, or the file at that path if it is absolute.
pub fn compile(
    name: &str,
    subject: &PolicySubject,
    config: &Config,
    socket: Option<&Path>,
    resumption: Option<&Resumption>,
) -> Result<Policy, Error> {
    let mut policy = load(name, subject, config, socket, false, resumption, compiler(config))??;
    config.admit_signed(&mut policy, is_from_caller(name, config).then_some(&subject.owner))?;
    match resumption {
        Some(resumption) => resumption.admit(policy),
        None => Ok(policy),
    }
}

/// The same, for the connections of an agent's own process.
pub fn compile_for_agent(name: &str, subject: &PolicySubject, config: &Config) -> Result<Policy, Error> {
    Ok(load(name, subject, config, None, true, None, compiler(config))??)
}

fn compiler(config: &Config) -> impl FnOnce(Source, &Context<'_>, SdkReading) -> Result<Policy, LoadError> {
    |source, context, reading| match config.rehearsal {
        Some(rehearsal) => rehearsal.compiler()(source, context, reading),
        None => Policy::compile_as(source, context, reading),
    }
}

impl Config {
    /// Hands `work` what a session of this user's in `workspace` would be compiled from. It needs no daemon.
    /// `added_folders` are free of symlinks.
    pub fn with_policy<T>(
        &self,
        name: &str,
        workspace: &Path,
        added_folders: Vec<PathBuf>,
        work: impl FnOnce(Source, &Context<'_>, SdkReading) -> T,
    ) -> Result<T, Error> {
        let owner =
            Identity::current().map_err(std::io::Error::from).map_err(Error::io("learn who we are"))?;
        let workspace =
            workspace.canonicalize().map_err(Error::io(format!("use {workspace:?} as the workspace")))?;
        let folder = |name| std::env::var_os(name).map(PathBuf::from).filter(|folder| folder.is_absolute());
        let subject = PolicySubject {
            owner,
            added_folders,
            is_reviewed: false,
            project_root: if self.detects_project_root {
                project::nearest_package(&workspace)
            } else {
                &workspace
            }
            .to_owned(),
            workspace,
            home: project::own_home(),
            temporary_dir: folder("TMPDIR").map(|folder| bytes(&folder)),
            variables: PolicySubject::variables(|name| {
                std::env::var_os(name).map(|it| it.into_encoded_bytes())
            }),
        };
        load(name, &subject, self, self.socket.as_deref(), self.is_for_agent, None, work)
    }

    /// The names of the files in the policy folders that say they are policies.
    pub fn policy_names(&self) -> Result<Vec<String>, Error> {
        let mut names = Vec::new();
        for folder in &self.policy_dirs {
            let files = match yaml_files(folder) {
                Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => continue,
                listed => listed.map_err(Error::io(format!("read the policy folder {folder:?}")))?,
            };
            // The SDKs keep the server's config in the same folder. A broken policy is still listed.
            let is_policy = |file: &&PathBuf| {
                let text = read_text(file).unwrap_or_default();
                let keys = agentsh_policy::yaml::parse::<serde_json::Value>("", &text).ok();
                keys.is_none_or(|keys| keys.get("name").is_some())
            };
            names.extend(
                files
                    .iter()
                    .filter(is_policy)
                    .filter_map(|file| file.file_stem()?.to_str())
                    .map(str::to_owned),
            );
        }
        names.sort();
        names.dedup();
        Ok(names)
    }
}

fn is_default(name: &str, config: &Config) -> bool {
    name.is_empty() || name == "default" || name == config.default_policy
}

fn is_from_caller(name: &str, config: &Config) -> bool {
    !is_default(name, config) && name.contains('/')
}

fn load<T>(
    name: &str,
    subject: &PolicySubject,
    config: &Config,
    socket: Option<&Path>,
    is_for_agent: bool,
    resumption: Option<&Resumption>,
    build: impl FnOnce(Source, &Context<'_>, SdkReading) -> T,
) -> Result<T, Error> {
    let (is_default, from_caller) = (is_default(name, config), is_from_caller(name, config));
    let machine = RealHost {
        config,
        subject,
        from_caller,
        is_for_agent,
        resumption,
        verifier: PolicyVerifier::enforcing(config, from_caller.then_some(&subject.owner))?,
        unverified: Mutex::default(),
        links: Mutex::default(),
        autorun: OnceLock::new(),
        home: OnceLock::new(),
    };
    let source = match machine.lookup(name, None) {
        Err(_) if is_default => machine.lookup(&config.default_policy, None),
        found => found,
    };
    let mut homes = vec![bytes(&subject.home)];
    homes.extend(
        agentsh_base::accounts::account_home(subject.owner.uid).map(|home| machine.resolve(&bytes(&home))),
    );
    homes.dedup();
    let context = Context {
        workspace: bytes(&subject.workspace),
        protected: protected(config, socket, &homes, subject.owner.uid),
        homes,
        system: system_policies(config)?
            .into_iter()
            .chain(config.agent.iter().map(|it| it.rules.clone()))
            .collect(),
        host: &machine,
    };
    let reading = if config.literal_policies { SdkReading::Literal } else { SdkReading::Translated };
    let source = source?;
    if let Some(verifier) = &machine.verifier {
        context.system.iter().chain([&source]).try_for_each(|source| verifier.verify(source))?;
    }
    let built = build(source, &context, reading);
    let unverified = machine.unverified.lock().take();
    unverified.map_or(Ok(built), |fault| Err(fault.into()))
}

pub fn yaml_files(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "yml" || extension == "yaml"));
    files.sort();
    Ok(files)
}

fn system_policies(config: &Config) -> Result<Vec<Source>, Error> {
    let mut files = Vec::new();
    for folder in config.system_policy_dirs() {
        files.extend(yaml_files(folder).map_err(Error::io(format!("read policies.system_dir {folder:?}")))?);
    }
    files.iter().map(|file| source(file).map_err(Error::io(format!("read {file:?}")))).collect()
}

pub fn source(file: &Path) -> std::io::Result<Source> {
    let file = std::path::absolute(file)?;
    let name = file.file_name().ok_or(std::io::ErrorKind::InvalidFilename)?;
    // The last name stays as it is, so that a symlink is protected as well as its target.
    let file = file.parent().unwrap_or(&file).canonicalize()?.join(name);
    let label = file.to_str().ok_or_else(|| std::io::Error::other("its path is not UTF-8"))?.to_owned();
    Ok(Source { label, text: read_text(&file)?.into(), built_in: false })
}

/// What this engine, and any other that this user or root may start later, is made of.
fn protected(config: &Config, socket: Option<&Path>, homes: &[Vec<u8>], uid: u32) -> Protected {
    let mut read_only: Vec<PathBuf> = ["/run/agentsh", "/etc/ld.so.preload"].map(PathBuf::from).into();
    for folder in ["/bin", "/usr/bin", "/usr/local/bin"] {
        let names = ["sh", "bash", "sh.real", "bash.real", "agentsh", "agentsh-shell-shim"];
        read_only.extend(names.map(|name| Path::new(folder).join(name)));
    }
    if let Ok(own) = std::env::current_exe() {
        read_only.extend([own.with_file_name("agentsh-shell-shim"), own]);
    }
    read_only.extend(places::config_dirs());
    read_only.extend(homes.iter().map(|home| places::config_dir_in(path(home))));
    read_only
        .extend(config.file.iter().chain(&config.policy_dirs).chain(config.system_policy_dirs()).cloned());
    read_only.extend(socket.into_iter().flat_map(|socket| [socket.to_owned(), places::lock_path(socket)]));
    read_only.extend([places::temporary_dir(uid), places::registries_file(config.file.as_deref())]);
    read_only.extend(config.file.iter().map(|file| file.with_file_name("registries.yml")));
    read_only.extend(config.signing.iter().map(|signing| signing.trust_store.clone()));
    read_only.extend(config.packages.files().map(Path::to_owned));
    read_only.extend(config.feeds.files().map(Path::to_owned));
    read_only.extend((!config.feeds.is_empty()).then(|| config.feeds.cache_dir.clone()));

    let mut hidden = vec![PathBuf::from(places::SYSTEM_DATA_DIR), places::temporary_dir(uid).join("state")];
    hidden.extend(homes.iter().map(|home| places::data_dir_in(path(home))));
    let state = agentsh_quarantine::state_dir(uid, None);
    hidden.extend(["trash", "checkpoints", "review", agentsh_ownership::FOLDER].map(|name| state.join(name)));
    hidden.push(places::mcp_pins_dir());
    hidden.extend(store_folders(uid, socket));
    hidden.extend(config.fuse.trash_path().map(Path::to_owned));
    // File by file, since the log may have been put in a folder that the session has other uses for.
    hidden.extend(config.private_files());
    let spell = |paths: Vec<PathBuf>| paths.iter().map(|path| bytes(path)).collect();
    Protected { read_only: spell(read_only), hidden: spell(hidden) }
}

struct RealHost<'a> {
    config: &'a Config,
    subject: &'a PolicySubject,
    /// The caller named a file, which must not lend it the daemon's rights or environment.
    from_caller: bool,
    is_for_agent: bool,
    resumption: Option<&'a Resumption>,
    verifier: Option<PolicyVerifier<'a>>,
    /// Why a file that the policy extends was not given to it.
    unverified: Mutex<Option<Unverified>>,
    links: Mutex<Links>,
    autorun: OnceLock<autorun::Places>,
    home: OnceLock<crate::home::Folders>,
}

impl RealHost<'_> {
    fn look<T: Send>(
        &self,
        as_caller: bool,
        work: impl FnOnce() -> std::io::Result<T> + Send,
    ) -> std::io::Result<T> {
        if as_caller { as_user(&self.subject.owner, work) } else { work() }
    }

    /// A file beside `from`, then in the policy folders, then a preset.
    fn lookup(&self, name: &str, from: Option<&Source>) -> Result<Source, ValueError> {
        let beside = from.filter(|from| !from.built_in).and_then(|from| Path::new(&from.label).parent());
        let is_plain_name = !name.is_empty() && !name.contains('/');
        let operators = self
            .config
            .policy_dirs
            .iter()
            .filter(|_| is_plain_name && from.is_none_or(|from| !from.built_in));
        let anywhere = name.starts_with('/').then_some(Path::new("/"));
        let folders = anywhere.or(beside).map(|folder| (folder, self.from_caller)).into_iter();
        for (folder, as_caller) in folders.chain(operators.map(|folder| (folder.as_path(), false))) {
            for file in [".yaml", ".yml", ""].map(|extension| folder.join(format!("{name}{extension}"))) {
                // A policy may extend the preset whose name it has taken.
                if !self.look(as_caller, || file.metadata()).is_ok_and(|found| found.is_file())
                    || from.is_some_and(|from| Path::new(&from.label) == file)
                {
                    continue;
                }
                let read = self.look(as_caller, || source(&file));
                let read = read.map(|read| self.resumption.into_iter().fold(read, |read, it| it.pin(read)));
                return read.map_err(|cause| ValueError::UnreadablePolicy {
                    file: file.display().to_string(),
                    cause: cause.to_string(),
                });
            }
        }
        presets::find(name).ok_or_else(|| {
            if is_plain_name {
                ValueError::unknown("policy", name, &presets::NAMES)
            } else {
                ValueError::UnreadablePolicy { file: name.to_owned(), cause: "no such file".to_owned() }
            }
        })
    }
}

impl Platform for RealHost<'_> {
    fn find(&self, name: &str, from: &Source) -> Result<Source, ValueError> {
        // A file that a session could have written must not stand in for a preset.
        let shadowable = presets::find(name).is_some()
            && !self.config.policy_dirs.iter().any(|folder| Path::new(&from.label).starts_with(folder));
        let found = self.lookup(name, Some(from).filter(|from| from.built_in || !shadowable))?;
        let verdict = self.verifier.iter().try_for_each(|verifier| verifier.verify(&found));
        verdict.map(|()| found).map_err(|fault| ValueError::syntax(self.unverified.lock().insert(fault)))
    }

    fn resolve(&self, given: &[u8]) -> Vec<u8> {
        self.look(self.from_caller, || Ok(self.links.lock().follow(given))).unwrap_or_else(|_| given.to_vec())
    }

    fn exists(&self, given: &[u8]) -> bool {
        self.look(self.from_caller, || path(given).symlink_metadata()).is_ok()
    }

    fn list(&self, name: &str) -> Vec<Vec<u8>> {
        if name == agentsh_policy::paths::ADDED_FOLDERS {
            return self.subject.added_folders.iter().map(|folder| bytes(folder)).collect();
        }
        if crate::home::LISTS.contains(&name) {
            let find =
                || self.look(true, || Ok(crate::home::Folders::find(self.subject))).unwrap_or_default();
            return self.home.get_or_init(find).list(name);
        }
        let find = || self.look(true, || Ok(autorun::Places::find(self.subject))).unwrap_or_default();
        self.autorun.get_or_init(find).list(name)
    }

    fn mcp_sections(&self) -> Vec<(&str, &agentsh_policy::mcp::McpSection)> {
        self.config.mcp.iter().map(|(file, section)| (file.as_str(), section)).collect()
    }

    fn grant(&self) -> Option<&'static str> {
        self.is_for_agent.then_some(agentsh_policy::agents::GRANT)
    }

    fn variable(&self, name: &str) -> Option<Vec<u8>> {
        let PolicySubject { owner, workspace, project_root, temporary_dir, .. } = self.subject;
        match name {
            "PROJECT_ROOT" => Some(bytes(project_root)),
            "GIT_ROOT" => Some(bytes(
                workspace.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(project_root),
            )),
            OWN_PROGRAM => agentsh_base::files::own_program().ok(),
            "TMPDIR" => temporary_dir.clone(),
            _ if self.from_caller && owner.uid != rustix::process::geteuid().as_raw() => None,
            _ => std::env::var_os(name).map(|value| value.into_encoded_bytes()),
        }
    }
}
