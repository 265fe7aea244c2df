//! Where this user's shell and git find code to run, as far as that is not at a fixed place: the values of
//! the policy's list variables.

use std::path::{Path, PathBuf};

use agentsh_base::path::{bytes, path};
use agentsh_policy::files::git_config;
use agentsh_policy::paths::{CONFIG_HOMES, GIT_CONFIGS, GIT_HOOKS, PATH_FOLDERS, STARTUP_FILES};

use crate::policies::{PolicySubject, read_text};

/// The caller's variables that say where such files are.
pub const VARIABLES: [&str; 9] = [
    "PATH",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "GIT_TEMPLATE_DIR",
    "ZDOTDIR",
    "BASH_ENV",
    "ENV",
    "PYTHONSTARTUP",
];

/// A login shell puts these on its `PATH` once they exist, or an installer has told it to.
const USUAL_FOLDERS: [&str; 9] = [
    ".local/bin",
    "bin",
    ".cargo/bin",
    "go/bin",
    ".npm-global/bin",
    ".bun/bin",
    ".deno/bin",
    ".yarn/bin",
    ".local/share/pnpm",
];
/// Git itself follows ten levels of includes.
const MAX_CONFIGS: usize = 64;

#[derive(Default)]
pub struct Places {
    path_folders: Vec<PathBuf>,
    config_homes: Vec<PathBuf>,
    startup_files: Vec<PathBuf>,
    git_configs: Vec<PathBuf>,
    git_hooks: Vec<PathBuf>,
}

/// Rules see resolved paths, so `..` has to go also where the file does not exist yet.
fn resolved(given: &Path) -> PathBuf {
    agentsh_base::path::owned(&agentsh_base::symlinks::Links::default().follow(&bytes(given)))
}

/// Installing into one of these is a project's ordinary work.
fn is_environment(folder: &Path) -> bool {
    folder.ends_with("node_modules/.bin")
        || ["pyvenv.cfg", "conda-meta"].iter().any(|name| folder.with_file_name(name).exists())
}

/// The top of the workspace's repository, its git folder, and the one that its worktrees share.
fn repository(workspace: &Path) -> Option<(&Path, PathBuf, PathBuf)> {
    let top = workspace.ancestors().find(|folder| folder.join(".git").exists())?;
    let follow =
        |folder: &Path, name, prefix| Some(resolved(&crate::project::named_in(folder, name, prefix)?));
    let own = follow(top, ".git", "gitdir: ").unwrap_or(top.join(".git"));
    let shared = follow(&own, "commondir", "").unwrap_or(own.clone());
    Some((top, own, shared))
}

/// If a new entry here would have git read a `config` that it did not before: the name by which rules know that.
/// Within `.git` every config is judged whatever lies beside it.
pub fn config_completed_by(entry: &Path) -> Option<Vec<u8>> {
    let folder = entry.parent().filter(|folder| !folder.iter().any(|name| name == ".git"))?;
    let is_there = |name: &str| entry.ends_with(name) || folder.join(name).symlink_metadata().is_ok();
    let is_part = ["config", "HEAD", "worktrees"].iter().any(|name| entry.ends_with(name));
    (is_part && is_there("config") && (is_there("HEAD") || is_there("worktrees")))
        .then(|| bytes(&folder.join(".git/config")))
}

impl Places {
    /// It reads files, so it must run with the user's rights.
    pub fn find(subject: &PolicySubject) -> Self {
        let home = &subject.home;
        let named = |name| subject.variable(name).map(path).filter(|it| it.is_absolute()).map(resolved);
        let on_path = subject.variable("PATH").unwrap_or_default().split(|&byte| byte == b':').map(path);
        let folders = on_path.filter(|it| it.is_absolute()).map(Path::to_owned);
        let folders = folders.chain(USUAL_FOLDERS.map(|name| home.join(name))).map(|it| resolved(&it));
        let zsh_files = [".zshenv", ".zprofile", ".zshrc", ".zlogin", ".zlogout"];
        let of_zsh = named("ZDOTDIR").into_iter().flat_map(|folder| zsh_files.map(|name| folder.join(name)));
        let mut places = Self {
            path_folders: folders.filter(|folder| !is_environment(folder)).collect(),
            config_homes: named("XDG_CONFIG_HOME").into_iter().collect(),
            startup_files: ["BASH_ENV", "ENV", "PYTHONSTARTUP"]
                .into_iter()
                .filter_map(named)
                .chain(of_zsh)
                .collect(),
            git_configs: vec![
                "/etc/gitconfig".into(),
                home.join(".gitconfig"),
                home.join(".config/git/config"),
            ],
            git_hooks: Vec::new(),
        };
        places.path_folders.sort();
        places.path_folders.dedup();
        places.git_configs.extend(named("XDG_CONFIG_HOME").map(|folder| folder.join("git/config")));
        places.git_configs.extend(["GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"].into_iter().filter_map(named));
        named("GIT_TEMPLATE_DIR").inspect(|folder| places.add_template(folder));
        for folder in subject.folders() {
            let repository = repository(folder);
            if let Some((_, own, shared)) = &repository {
                places.git_configs.extend([shared.join("config"), own.join("config.worktree")]);
            }
            places.follow_git_configs(home, repository.map_or(folder, |it| it.0));
        }
        places
    }

    fn add_template(&mut self, folder: &Path) {
        self.git_hooks.push(folder.join("hooks"));
        self.add_config(folder.join("config"));
    }

    fn add_config(&mut self, file: PathBuf) {
        if self.git_configs.len() < MAX_CONFIGS && !self.git_configs.contains(&file) {
            self.git_configs.push(file);
        }
    }

    /// Adds what the configs name. An `includeIf` counts whatever its condition, which a session could make true.
    fn follow_git_configs(&mut self, home: &Path, top: &Path) {
        let mut next = 0;
        while let Some(file) = self.git_configs.get(next).cloned() {
            next += 1;
            for entry in git_config::entries(&read_text(&file).unwrap_or_default()).unwrap_or_default() {
                let Some(value) = entry.value.as_deref().filter(|value| !value.is_empty()) else { continue };
                let from = |folder: &Path| match value.strip_prefix(b"~/") {
                    Some(rest) => resolved(&home.join(path(rest))),
                    None => resolved(&folder.join(path(value))),
                };
                match entry.parts() {
                    (b"include" | b"includeif", _, b"path") => {
                        self.add_config(from(file.parent().unwrap_or(top)))
                    }
                    (b"init", None, b"templatedir") => self.add_template(&from(top)),
                    (b"core", None, b"hookspath") if value != b"/dev/null" => {
                        let folder = from(top);
                        // Husky's hooks each call the script of their name in the folder above.
                        self.git_hooks
                            .extend(folder.parent().filter(|_| folder.ends_with("_")).map(Path::to_owned));
                        self.git_hooks.push(folder);
                    }
                    _ => {}
                }
            }
        }
    }

    pub fn list(&self, name: &str) -> Vec<Vec<u8>> {
        let paths = match name {
            PATH_FOLDERS => &self.path_folders[..],
            CONFIG_HOMES => &self.config_homes,
            STARTUP_FILES => &self.startup_files,
            GIT_CONFIGS => &self.git_configs,
            GIT_HOOKS => &self.git_hooks,
            _ => &[],
        };
        // People name `/dev/null` where they want no such file.
        paths.iter().filter(|path| !path.starts_with("/dev")).map(|path| bytes(path)).collect()
    }
}
