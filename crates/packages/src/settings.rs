//! Whether a client uses its own built-in registry, as far as its settings say.
//!
//! Only then is a package's name known to be public. The clients have dozens of ways to name another
//! registry, so settings are searched for words and not understood: a false alarm only keeps a name here.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use agentsh_policy::environment;
use agentsh_policy::packages::Ecosystem;

use crate::locks::read_text;
use crate::package::{Package, Supply};

struct ConfigPaths {
    /// In the project, in each folder above it and above the client, and in the home folder.
    nearby: &'static str,
    /// In `XDG_CONFIG_HOME`, `XDG_CONFIG_DIRS` and `/etc`.
    configs: &'static str,
    /// What the client's variables start with, in lower case.
    variables: &'static str,
    /// A line that holds one of these may name another registry.
    words: &'static str,
}

const PLACES: [ConfigPaths; 3] = [
    ConfigPaths {
        nearby: ".npmrc npmrc etc/npmrc .yarnrc etc/yarnrc share/.yarnrc .yarnrc.yml pnpm-workspace.yaml bunfig.toml \
                 .bunfig.toml",
        configs: "npmrc yarnrc pnpm/rc pnpm/config.yaml pnpm/auth.ini yarn/config .bunfig.toml",
        variables: "npm_config_ pnpm_config_ yarn_ bun_config_",
        words: "regist --reg scopes userconfig globalconfig auth-file authfile yarnrc rc-filename --config env-file pnpr",
    },
    ConfigPaths {
        nearby: "pip.conf .pip/pip.conf uv.toml pyproject.toml",
        configs: "pip.conf pip/pip.conf uv/uv.toml",
        variables: "pip_ uv_ poetry_",
        words: "index find-links pypi-url mirror config-file source",
    },
    ConfigPaths {
        nearby: ".cargo/config .cargo/config.toml",
        configs: "",
        variables: "cargo_registry_ cargo_source_",
        words: "replace-with default include index --config",
    },
];
const LOGIN_WORDS: &str = "-auth npmauth -password token";
/// What the stand-in of a settings file says in place of a login.
const LOGIN_LEFT_OUT: &str = "# A credential is left out.";

#[derive(Debug, Default)]
pub struct ClientSettings {
    /// Each setting as a line of its file, or as `name=value`. In lower case, with `-` for `_`.
    lines: Vec<String>,
    /// How many of the first are from the command line.
    options: usize,
    /// Every file could be read.
    pub is_whole: bool,
    /// The main registry is the built-in one, and there is no other but for `private_scopes`.
    pub is_built_in: bool,
    /// The built-in registry's host, if the client has told it.
    pub built_in_host: Option<String>,
    /// What the names start with that have a registry of their own.
    private_scopes: Vec<String>,
    /// With a login, the built-in registry serves private scopes too.
    has_login: bool,
}

/// Of a `pyproject.toml`, the keys with which uv and poetry choose indexes.
fn index_keys(text: &str) -> Option<String> {
    let project = crate::locks::table(text).ok()?;
    let tool = |name: &str| project.get("tool")?.get(name)?.as_table();
    let pip = tool("uv").and_then(|uv| uv.get("pip")?.as_table());
    let keys = [tool("uv"), pip, tool("poetry")].into_iter().flatten().flat_map(|table| table.keys());
    Some(keys.filter(|key| *key != "sources").fold(String::new(), |lines, key| lines + key + "\n"))
}

fn files(ecosystem: Ecosystem, variables: &[Vec<u8>], folders: &[&Path]) -> Vec<PathBuf> {
    let places = &PLACES[ecosystem as usize];
    let variable = |name| environment::get(variables, name).map(|it| Path::new(OsStr::from_bytes(it)));
    let home = variable("HOME").map(Path::to_owned).or_else(std::env::home_dir).unwrap_or_default();
    let usual = [home.as_path(), Path::new("/usr"), Path::new("/usr/local")];
    let nearby =
        folders.iter().flat_map(|folder| folder.ancestors()).chain(usual).chain(variable("VIRTUAL_ENV"));
    let mut files: Vec<_> =
        nearby.flat_map(|folder| places.nearby.split_ascii_whitespace().map(|it| folder.join(it))).collect();
    let mut configs = vec![home.join(".config"), "/etc".into(), "/etc/xdg".into()];
    configs.extend(
        ["XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"]
            .into_iter()
            .filter_map(variable)
            .flat_map(std::env::split_paths),
    );
    files.extend(
        configs.iter().flat_map(|it| places.configs.split_ascii_whitespace().map(|name| it.join(name))),
    );
    if let Some(home) = variable("CARGO_HOME").filter(|_| ecosystem == Ecosystem::Cargo) {
        files.extend([home.join("config"), home.join("config.toml")]);
    }
    files
}

impl ClientSettings {
    /// `folders` are the project's and the client's own. `options` are those of its command line.
    pub fn read(ecosystem: Ecosystem, variables: &[Vec<u8>], folders: &[&Path], options: &[String]) -> Self {
        let places = &PLACES[ecosystem as usize];
        let (mut files, mut texts) = (files(ecosystem, variables, folders), Vec::new());
        texts.extend(options.iter().map(|option| option.replace(['\n', '\r'], " ")));
        for entry in variables.iter().map(|entry| String::from_utf8_lossy(entry)) {
            let Some((name, value)) = entry.split_once('=').filter(|(_, value)| !value.is_empty()) else {
                continue;
            };
            let name = name.to_ascii_lowercase();
            match places.variables.split(' ').find_map(|start| name.strip_prefix(start)) {
                Some("userconfig" | "globalconfig" | "config_file") => files.push(value.into()),
                Some("prefix") => files.push(Path::new(value).join("etc/npmrc")),
                name => texts.extend(name.map(|name| format!("{name}={value}"))),
            }
        }
        files.sort();
        files.dedup();
        let mut is_whole = true;
        for file in files.iter().filter(|file| *file != Path::new("/dev/null")) {
            let text = match read_text(file) {
                Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                    continue;
                }
                Ok(text) if file.ends_with("pyproject.toml") => index_keys(&text),
                read => read.ok(),
            };
            is_whole &= text.is_some();
            texts.extend(text);
        }
        let lines = texts.iter().flat_map(|text| text.split(['\n', '\r'])).map(str::trim);
        // Debian's npm ships with this line, and that file has been read.
        let lines = lines.filter(|line| *line != "globalconfig=/etc/npmrc");
        let mut settings =
            Self { is_whole, is_built_in: is_whole, options: options.len(), ..Self::default() };
        settings.has_login = texts.iter().any(|text| text.contains(LOGIN_LEFT_OUT));
        lines.filter(|line| !line.starts_with(['#', ';'])).for_each(|line| settings.note(places, line));
        if !is_whole || settings.mentions("scopes") {
            settings.private_scopes.push("@".to_owned());
        }
        settings
    }

    fn note(&mut self, places: &ConfigPaths, written: &str) {
        let line = written.to_ascii_lowercase().replace('_', "-");
        let holds = |words: &str| words.split(' ').any(|word| line.contains(word));
        let scope = written.split_once(":registry").and_then(|(key, _)| Some(&key[key.find('@')?..]));
        self.has_login |= holds(LOGIN_WORDS);
        match scope {
            Some(scope) => self.private_scopes.push(format!("{scope}/")),
            // The key of a login starts with its registry's address.
            None => {
                self.is_built_in &= line.trim_start_matches('"').starts_with("//") || !holds(places.words)
            }
        }
        self.lines.push(line);
    }

    /// Takes note of the settings that npm itself lists.
    pub(crate) fn note_all<'a>(&mut self, lines: impl Iterator<Item = &'a str>) {
        lines.for_each(|line| self.note(&PLACES[Ecosystem::Npm as usize], line));
    }

    /// `word` is in lower case, with `-` for `_`.
    pub(crate) fn mentions(&self, word: &str) -> bool {
        self.lines.iter().any(|line| line.contains(word))
    }

    pub(crate) fn mentions_apart_from_options(&self, words: &[&str]) -> bool {
        self.lines[self.options..].iter().any(|line| words.iter().any(|word| line.contains(word)))
    }

    pub(crate) fn is_off(&self, name: &str) -> bool {
        let value = |line: &String| {
            Some(line.strip_prefix(name)?.trim_matches([' ', '\t', '=', ':', '"']) == "false")
        };
        self.lines.iter().any(|line| value(line) == Some(true))
    }

    /// Says more closely where a package comes from that is known to come from a registry.
    pub fn place(&self, package: &mut Package) {
        if package.source != Supply::Registry {
            return;
        }
        let is_there = package.host.is_none() || package.host == self.built_in_host;
        if self.private_scopes.iter().any(|scope| package.name.starts_with(scope)) {
            package.source = Supply::Elsewhere;
        } else if self.is_built_in && is_there && !(self.has_login && package.name.starts_with('@')) {
            package.source = Supply::Public;
        }
    }
}
