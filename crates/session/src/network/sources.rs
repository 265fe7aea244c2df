//! Fetches the secret of a service, from a source that the session can neither read nor change.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use agentsh_base::path::bytes;
use agentsh_broker::Identity;
use agentsh_packages::registries::Machine;
use agentsh_policy::files::{MostPrivileged, Ops};
use agentsh_policy::network::{Credential, SecretSource, Service};
use agentsh_policy::{Notice, Origin, Policy};
use agentsh_supervisor::past_the_shim;
use rustix::fs::{Access, AtFlags, CWD};

use crate::config::Config;
use crate::policies::{as_user, read_text};

/// Where the policies are that only the operator can have written.
#[derive(Clone)]
pub struct Operator {
    folders: Vec<PathBuf>,
    default_policy: PathBuf,
}

impl Operator {
    pub fn new(config: &Config) -> Self {
        Self {
            folders: config.policy_dirs.iter().chain(config.system_policy_dirs()).cloned().collect(),
            default_policy: config.default_policy.clone().into(),
        }
    }

    fn wrote(&self, origin: &Origin) -> bool {
        let file = Path::new(&origin.file);
        let lies_in = |folder: &Path| folder.canonicalize().is_ok_and(|real| file.parent() == Some(&real));
        let default = &self.default_policy;
        self.folders.iter().any(|folder| lies_in(folder))
            || (default.is_absolute()
                && default.file_name() == file.file_name()
                && default.parent().is_some_and(lies_in))
    }
}

pub struct Sources<'a> {
    pub operator: &'a Operator,
    pub owner: &'a Identity,
    /// The one that the session started with, whose file rules are in force.
    pub policy: &'a Policy,
}

impl Sources<'_> {
    /// An error never quotes what a source gave.
    pub fn fetch(&self, service: &Service, credential: &Credential) -> Result<Vec<u8>, SourceError> {
        let lends_rights = self.is_daemons_user()
            || [&service.admission.origin, &credential.origin].iter().all(|it| self.operator.wrote(it));
        let secret = match &credential.source {
            SecretSource::File(file) => self.read(Path::new(file), lends_rights)?,
            SecretSource::HomeFile(file) => self.read(Path::new(file), false)?,
            _ if !lends_rights => {
                return Err(SourceError::Untrusted);
            }
            SecretSource::Variable(name) => std::env::var_os(name)
                .ok_or(SourceError::Unusable("it is not set in the daemon's environment"))?
                .into_encoded_bytes(),
            SecretSource::Command(words) => self.run(words)?,
        };
        Ok(secret.trim_ascii().to_vec())
    }

    /// A way to the secret that we cannot close.
    pub fn warning(&self, service: &Service, credential: &Credential) -> Option<Notice> {
        let (text, routine) = match &credential.source {
            SecretSource::Variable(name) if self.permits(Path::new("/proc/1/environ"), Ops::OPEN) => (
                format!("the session may read {name} in /proc/*/environ; deny that, as `parts/guards` does"),
                false,
            ),
            source @ SecretSource::Command(_) => (
                format!("the session could run {source} itself, unless the policy denies what it reads"),
                true,
            ),
            _ => return None,
        };
        let text = format!("{}: service {}: {text}", service.admission.origin, service.name);
        (self.is_daemons_user() || self.owner.uid == 0).then(|| Notice { routine, ..Notice::warning(text) })
    }

    fn is_daemons_user(&self) -> bool {
        self.owner.uid == rustix::process::geteuid().as_raw()
    }

    fn read(&self, file: &Path, lends_rights: bool) -> Result<Vec<u8>, SourceError> {
        let read = || file.canonicalize().and_then(|real| Ok((read_text(&real)?, real)));
        let (text, real) = if lends_rights { read() } else { as_user(self.owner, read) }?;
        if self.permits(&real, Ops::OPEN) && self.owner_may(&real, Access::READ_OK) {
            return Err(SourceError::Exposed("read it".to_owned()));
        }
        if self.can_change(file) {
            return Err(SourceError::Exposed("replace it".to_owned()));
        }
        Ok(text)
    }

    /// It runs outside the sandbox, so nothing that it is made of may be the session's to write.
    fn run(&self, words: &[String]) -> Result<Vec<u8>, SourceError> {
        let search_path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
        let folders =
            std::env::split_paths(&search_path).filter(|folder| !self.can_change(&folder.join("x")));
        let search_path = std::env::join_paths(folders).map_err(std::io::Error::other)?;
        let machine = Machine::new(std::env::vars_os().chain([(OsString::from("PATH"), search_path)]));
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let (&name, arguments) = words.split_first().ok_or(SourceError::Unusable("it is empty"))?;
        let program = match name {
            _ if name.starts_with('/') => PathBuf::from(name),
            _ if name.contains('/') => return Err(SourceError::Unusable("its path must start with `/`")),
            _ => machine.find(&[name]).ok_or(SourceError::Unusable(
                "it is not in a folder of PATH that the session cannot write",
            ))?,
        };
        let named = arguments.iter().map(Path::new).filter(|path| path.is_absolute() && path.is_file());
        if let Some(file) = named.chain([program.as_path()]).find(|file| self.can_change(file)) {
            return Err(SourceError::Exposed(format!("change {}", file.display())));
        }
        let output = past_the_shim(|| machine.run(&program, arguments)).and_then(|output| output);
        Ok(output?.into_bytes())
    }

    /// Whether the session could write the file, or put something else at a step on the way to it.
    pub fn can_change(&self, file: &Path) -> bool {
        let Some((folder, name)) = file.parent().zip(file.file_name()) else { return false };
        let real_folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
        let entry = real_folder.join(name);
        let real = entry.canonicalize().unwrap_or_else(|_| entry.clone());
        let replaceable = |path: &Path| {
            [Ops::MKFILE, Ops::SYMLINK, Ops::MKNOD].iter().any(|&op| self.permits(path, op))
                && path.parent().is_some_and(|folder| self.owner_may(folder, Access::WRITE_OK))
        };
        (self.permits(&real, Ops::MODIFY) && self.owner_may(&real, Access::WRITE_OK))
            || replaceable(&entry)
            || replaceable(&real)
            || folder.ancestors().any(|step| step.is_symlink() && replaceable(step))
    }

    fn permits(&self, path: &Path, op: Ops) -> bool {
        !self.policy.files.decide(&bytes(path), op, &MostPrivileged).refuses()
    }

    /// By the file's mode, which its owner can change.
    fn owner_may(&self, path: &Path, access: Access) -> bool {
        let check = || {
            let is_own = rustix::fs::stat(path).is_ok_and(|found| found.st_uid == self.owner.uid);
            Ok(is_own || rustix::fs::accessat(CWD, path, access, AtFlags::EACCESS).is_ok())
        };
        as_user(self.owner, check).unwrap_or(true)
    }
}

/// Why a credential cannot be fetched.
#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(
        "only a policy in the daemon's policy folders can use its environment or have it run a command for another user"
    )]
    Untrusted,
    #[error("the session could {0}; add a file rule that denies it")]
    Exposed(String),
    #[error("{0}")]
    Unusable(&'static str),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
