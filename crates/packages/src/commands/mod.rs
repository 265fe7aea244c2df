//! Tells from a program's name and arguments whether it would install packages. No I/O.

mod clients;
mod grammars;
mod line;
mod reading;

use agentsh_policy::environment;
use agentsh_policy::packages::Ecosystem;
use serde::{Deserialize, Serialize};

pub(crate) use self::clients::{Client, Task};
pub(crate) use self::line::{Line, OptionStyle, Options};
pub(crate) use self::reading::Parsed;
pub(crate) use agentsh_base::text::is_in;

/// Options with which node takes the next word.
const NODE_VALUED: &str = "-r --require --import --loader --experimental-loader -C --conditions --env-file --title \
                           --env-file-if-exists --dns-result-order --disable-warning --unhandled-rejections \
                           --max-http-header-size --openssl-config --redirect-warnings --icu-data-dir";

/// A client's command that may install something.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Install {
    pub(crate) client: Client,
    /// As `npx` stands for `npm exec`.
    pub(crate) implied_verb: Option<String>,
    /// What follows the client's own name.
    pub arguments: Vec<String>,
    /// For [`Task::Environment`], its folder.
    pub(crate) environment: Option<String>,
}

fn file_name(path: &[u8]) -> &str {
    str::from_utf8(path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()).unwrap_or_default()
}

/// The name of the script or module that an interpreter runs, and where that one's arguments begin.
fn script<'a>(interpreter: &str, argv: &'a [Vec<u8>]) -> Option<(&'a str, usize)> {
    let is_python = Install::is_python(interpreter.as_bytes());
    if !is_python && !matches!(interpreter, "node" | "nodejs" | "corepack" | "corepack.js") {
        return None;
    }
    let mut at = 1;
    loop {
        let word = str::from_utf8(argv.get(at)?).ok()?;
        at += 1;
        let Some(letters) = word.strip_prefix('-') else {
            let name = file_name(word.strip_suffix("/__main__.py").unwrap_or(word).as_bytes());
            let name = name.split('@').next()?;
            // Corepack may itself be the script.
            if !name.starts_with("corepack") {
                return Some((name, at));
            }
            continue;
        };
        if !is_python {
            at += usize::from(is_in(NODE_VALUED, word));
        } else if word == "--check-hash-based-pycs" {
            at += 1;
        } else if let Some(end) = letters.find(['c', 'm', 'W', 'X']).filter(|_| !letters.starts_with('-')) {
            match letters[end..].split_at(1) {
                ("c", _) => return None,
                ("m", "") => return Some((file_name(argv.get(at)?), at + 1)),
                ("m", module) => return Some((module, at)),
                (_, value) => at += usize::from(value.is_empty()),
            }
        }
    }
}

/// uv and poetry install what a build needs without starting a client, and a script's requirements may come
/// from uv's input. None of that has run until Python starts among it.
fn filled_environment(argv: &[Vec<u8>]) -> Option<Install> {
    let (folder, name) = str::from_utf8(argv.first()?).ok()?.rsplit_once("/bin/")?;
    let parent =
        file_name(folder.rsplit_once('/').filter(|_| Install::is_python(name.as_bytes()))?.0.as_bytes());
    let runs_hook = || argv.get(1).is_some_and(|script| script.ends_with(b"/_in_process.py"));
    let client = match parent.split_once("-v") {
        Some(("builds" | "environments", _)) => Client::Uv,
        _ if parent.starts_with("tmp") && folder.ends_with("/.venv") && runs_hook() => Client::Poetry,
        _ => return None,
    };
    Some(Install { client, implied_verb: None, arguments: Vec::new(), environment: Some(folder.to_owned()) })
}

impl Install {
    /// `program` is the resolved file. It is quick to say no.
    pub fn recognise(program: &[u8], argv: &[Vec<u8>]) -> Option<Self> {
        Self::of_client(program, argv).or_else(|| filled_environment(argv))
    }

    fn of_client(program: &[u8], argv: &[Vec<u8>]) -> Option<Self> {
        let names = [file_name(argv.first()?), file_name(program)];
        let ((client, implied_verb), start) =
            names.into_iter().find_map(|name| match Client::called(name) {
                Some(called) => Some((called, 1)),
                None => script(name, argv).and_then(|(name, start)| Some((Client::called(name)?, start))),
            })?;
        // That is for rustup, and cargo never sees it.
        let toolchain = client == Client::Cargo && argv.get(start).is_some_and(|word| word.starts_with(b"+"));
        let arguments = argv[start + usize::from(toolchain)..].iter();
        let arguments = arguments.map(|word| String::from_utf8_lossy(word).into_owned()).collect();
        let install =
            Self { client, implied_verb: implied_verb.map(str::to_owned), arguments, environment: None };
        install.if_it_may_install()
    }

    fn if_it_may_install(self) -> Option<Self> {
        self.readings().map_or(true, |readings| !readings.is_empty()).then_some(self)
    }

    /// To install, `bunx` starts itself again, with a variable that makes it act as `bun`.
    pub fn given(self, variables: &[Vec<u8>]) -> Option<Self> {
        let acts_as_bun = self.client == Client::Bun
            && self.arguments.first().is_some_and(|verb| is_in("add exec", verb))
            && environment::get(variables, "BUN_INTERNAL_BUNX_INSTALL")
                .is_some_and(|value| value == b"true" || value.starts_with(b"/"));
        if acts_as_bun { Self { implied_verb: None, ..self }.if_it_may_install() } else { Some(self) }
    }

    pub fn is_python(program: &[u8]) -> bool {
        let name = file_name(program);
        name.starts_with("python") || name.starts_with("pypy")
    }

    /// Whether it is no client that starts, but Python among the packages that one has installed.
    pub fn is_environment(&self) -> bool {
        self.environment.is_some()
    }

    pub fn client(&self) -> &'static str {
        self.client.grammar().name
    }

    pub fn ecosystem(&self) -> Ecosystem {
        self.client.grammar().ecosystem
    }

    /// For a command that is run again and again, and mostly finds nothing to install: all of it that
    /// bears on what it could. That stays the same for as long as the project's files do.
    pub fn routine(&self) -> Option<Vec<String>> {
        let [Parsed { task, line, .. }] = &self.readings().ok()?[..] else { return None };
        match (self.client, task) {
            (_, Task::Environment) => Some(Vec::from_iter(self.environment.clone())),
            (_, Task::Unknown) => Some(self.arguments.clone()),
            (Client::Cargo, Task::Sync) => {
                Some(line.only("-C -Z --config --manifest-path --offline --locked --frozen"))
            }
            (Client::Uv, Task::SyncAndRun) if !line.has("--with -w --with-requirements -U --upgrade") => {
                Some(line.rewritten_with_verb("", &[]))
            }
            _ => None,
        }
    }
}
