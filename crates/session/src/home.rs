//! What a session needs to know of its user's home folder: the toolchains in it, and the credentials in the files
//! that some program may read.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentsh_base::path::{bytes, path};
use agentsh_broker::{KnownSecrets, LivePolicy};
use agentsh_dlp::Secrets;
use agentsh_ownership::Ledger;
use agentsh_packages::registries::Registries;
use agentsh_policy::Policy;
use agentsh_policy::network::{NoRegistries, RegistryRecord};
use agentsh_policy::paths::{GIT_FOLDERS, HOME_WORKSPACE, PATH_TREES, WORK_TREES, WORKSPACE_PARENT};
use agentsh_policy::stand_in::{self, Format};

use crate::policies::{PolicySubject, as_user, read_text};
use crate::project;

/// Shells and git must read these whole, and people put keys in them.
const START_UP_FILES: [&str; 10] = [
    ".bashrc",
    ".bash_profile",
    ".bash_login",
    ".bash_aliases",
    ".profile",
    ".zshrc",
    ".zshenv",
    ".zprofile",
    ".gitconfig",
    ".config/git/config",
];

/// The hidden trees in home folders that `search_path` runs programs from. `~/.tool/bin` stands for `~/.tool`.
fn path_trees(search_path: &[u8], home: &Path) -> Vec<PathBuf> {
    let tree = |entry: &Path| {
        let other = || {
            entry.ancestors().find(|it| *it == Path::new("/root") || it.parent() == Some(Path::new("/home")))
        };
        let home = entry.starts_with(home).then_some(home).or_else(other)?;
        let is_tree = |folder: &&Path| {
            folder.strip_prefix(home).is_ok_and(|rest| {
                rest.as_os_str().as_encoded_bytes().starts_with(b".")
                    && !project::CONTAINERS.iter().any(|it| rest == Path::new(it))
            })
        };
        let is_part = ["bin", "sbin", "shims", "condabin"].iter().any(|name| entry.ends_with(name));
        let tree = entry.parent().filter(|_| is_part).filter(is_tree).or(Some(entry).filter(is_tree))?;
        // An earlier session could have put a symlink where the path names something that was not there.
        let is_real = entry.canonicalize().ok()? == entry;
        let is_program = |file: &std::fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
        let mut files = entry.read_dir().ok()?.flatten().filter_map(|file| file.path().metadata().ok());
        (is_real && files.any(|file| is_program(&file))).then(|| tree.to_owned())
    };
    let mut trees: Vec<PathBuf> =
        search_path.split(|&byte| byte == b':').map(path).filter_map(tree).collect();
    trees.sort();
    trees.dedup_by(|later, earlier| later.starts_with(earlier));
    trees
}

/// The list variables of a policy's paths that say what is open in the home folder, and around the workspace.
pub const LISTS: [&str; 5] = [PATH_TREES, WORK_TREES, HOME_WORKSPACE, GIT_FOLDERS, WORKSPACE_PARENT];

/// What each of [`LISTS`] stands for.
#[derive(Default)]
pub struct Folders([Vec<PathBuf>; 5]);

impl Folders {
    pub fn find(subject: &PolicySubject) -> Self {
        let PolicySubject { workspace, home, .. } = subject;
        let git_folders =
            Vec::from_iter(subject.folders().filter_map(|top| project::outer_git_folder(top, home)));
        let around = [project::repository(workspace, home), subject.temporary_dir.as_deref().map(path)];
        let for_work =
            subject.folders().chain(&git_folders).map(PathBuf::as_path).chain(around.into_iter().flatten());
        let for_work = for_work.filter(|it| project::is_hidden(it) && !home.starts_with(it));
        let for_work = for_work.map(Path::to_owned).collect();
        // Review holds only what is in the workspace.
        let unless_reviewed = |folders: Vec<PathBuf>| if subject.is_reviewed { Vec::new() } else { folders };
        Self([
            path_trees(subject.variable("PATH").unwrap_or_default(), home),
            for_work,
            Vec::from_iter((workspace == home).then(|| home.clone())),
            unless_reviewed(git_folders),
            unless_reviewed(Vec::from_iter(project::folder_of_projects(workspace, home).map(Path::to_owned))),
        ])
    }

    pub fn list(&self, name: &str) -> Vec<Vec<u8>> {
        let named = LISTS.iter().zip(&self.0).filter(|(known, _)| **known == name);
        named.flat_map(|(_, folders)| folders).map(|folder| bytes(folder)).collect()
    }
}

/// Has a policy that no file broker serves go by whose each file is now, and by what is in it.
pub fn consult_ledger(policy: &Policy, uid: u32) {
    policy.files.consult(Arc::new(Ledger::new(&agentsh_quarantine::state_dir(uid, None), None)));
}

pub struct HomeSecrets {
    pub secrets: Arc<Secrets>,
    pub registries: Arc<Registries>,
    pub policy: LivePolicy,
}

impl HomeSecrets {
    /// A command's output is masked by what is known when it starts, so this comes before the first.
    pub fn learn_ahead(&self, subject: &PolicySubject) {
        let policy = Arc::clone(&self.policy.read());
        let found = as_user(&subject.owner, || {
            let of_clients = policy.files.client_settings().filter_map(|(file, format)| {
                let content = read_text(path(&file)).ok()?;
                if format == Format::Netrc {
                    Some(stand_in::netrc(&content, &|_| false))
                } else {
                    stand_in::settings(&content)
                }
            });
            let start_up = START_UP_FILES.iter().filter_map(|name| read_text(&subject.home.join(name)).ok());
            let start_up = start_up.flat_map(|content| stand_in::shell_secrets(&content));
            Ok(of_clients.flat_map(|it| it.secrets).chain(start_up).collect::<Vec<_>>())
        });
        found.unwrap_or_default().iter().for_each(|(name, value)| self.learn(name, value));
    }
}

impl KnownSecrets for HomeSecrets {
    fn learn(&self, name: &str, value: &str) {
        self.secrets.learn(name, value.as_bytes());
    }

    fn is_package_host(&self, host: &str) -> bool {
        // Some clients take a port with the name.
        let host =
            host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |it| it.0);
        let policy = Arc::clone(&self.policy.read());
        let is_listed =
            |ecosystem| self.registries.recorded(ecosystem).iter().any(|known| known.host == host);
        let by_users_rule = || {
            let verdict = policy.network.judge_lookup(host, &NoRegistries);
            verdict.by_name && verdict.rule.permits() && !verdict.rule.origin.built_in
        };
        host == "localhost"
            || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
            || policy.network.ecosystems().into_iter().any(is_listed)
            || by_users_rule()
    }
}
