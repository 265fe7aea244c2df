//! Finds the profile for a command line: the user's own, the machine's, or a built-in one.

use agentsh_base::path::{basename, bytes, path};
use agentsh_broker::{find_program, is_executable};
use agentsh_policy::agents::{self, Profile};
use agentsh_policy::environment::Variables;
use agentsh_policy::{Source, ValueError};

use crate::places::{self};
use crate::{Error, policies};

/// Programs that start a package by its name in a registry.
const PACKAGE_RUNNERS: [&[u8]; 5] = [b"npx", b"pnpx", b"pnx", b"bunx", b"uvx"];
/// Programs that start the program that one of their arguments names.
const WRAPPERS: [&[u8]; 7] = [b"env", b"nice", b"nohup", b"time", b"timeout", b"stdbuf", b"setsid"];
/// Programs whose first operand is the script that they run.
const INTERPRETERS: [&[u8]; 2] = [b"node", b"bun"];
/// With `--agent`, these are taken to start the agent, and not to be it.
const SHELLS: [&[u8]; 5] = [b"sh", b"bash", b"dash", b"zsh", b"fish"];

pub struct Recognised {
    pub(super) source: Source,
    /// The word of the command line after which the agent's own arguments begin.
    pub(super) at: Option<usize>,
    /// The command's first program only starts the agent.
    pub(super) has_starter: bool,
}

/// In the order in which they take precedence.
fn profiles() -> Result<Vec<(Profile, Source)>, Error> {
    let mut sources = Vec::new();
    for folder in places::config_dirs().iter().map(|folder| folder.join("agents")).filter(|it| it.is_dir()) {
        for file in policies::yaml_files(&folder).map_err(Error::io(format!("read {folder:?}")))? {
            sources.push(policies::source(&file).map_err(Error::io(format!("read {file:?}")))?);
        }
    }
    let mut profiles: Vec<(Profile, Source)> = Vec::new();
    for source in sources.into_iter().chain(agents::built_in()) {
        let profile = Profile::parse_head(&source)?;
        if !profiles.iter().any(|(known, _)| known.name == profile.name) {
            profiles.push((profile, source));
        }
    }
    Ok(profiles)
}

pub fn names() -> Result<Vec<String>, Error> {
    Ok(profiles()?.into_iter().map(|(profile, _)| profile.name).collect())
}

/// The profile that `choice` names, or with no choice, the one whose program `argv` starts.
pub fn recognise(
    choice: Option<&str>,
    argv: &[Vec<u8>],
    variables: &Variables,
) -> Result<Option<Recognised>, Error> {
    if choice.is_some_and(|name| name.eq_ignore_ascii_case("none")) {
        return Ok(None);
    }
    let first = basename(argv.first().map_or(&[], Vec::as_slice));
    let is_runner = PACKAGE_RUNNERS.contains(&first);
    let has_starter = is_runner || WRAPPERS.contains(&first) || SHELLS.contains(&first);
    let at = if is_runner || WRAPPERS.contains(&first) || INTERPRETERS.contains(&first) {
        operand(argv)
    } else {
        Some(0)
    };
    let word = at.and_then(|at| argv.get(at)).map_or(&[][..], Vec::as_slice);
    let found = find_program(word, variables, is_executable).unwrap_or_else(|_| word.to_vec());
    let resolved = path(&found).canonicalize().map_or(found, |file| bytes(&file));
    let starts = |profile: &Profile| {
        let programs = profile.programs().unwrap_or_default();
        let is_package = |name: &String| {
            word.strip_prefix(name.as_bytes())
                .is_some_and(|version| version.is_empty() || version.starts_with(b"@"))
        };
        programs.contains(word)
            || programs.contains(&resolved)
            || (is_runner && profile.packages.values().any(is_package))
    };
    let profiles = profiles()?;
    let chosen = match choice {
        Some(name) => {
            Some(profiles.iter().find(|(it, _)| it.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
                let known: Vec<&str> =
                    profiles.iter().map(|(it, _)| it.name.as_str()).chain(["none"]).collect();
                ValueError::unknown("agent", name, &known)
            })?)
        }
        None => profiles.iter().find(|(profile, _)| starts(profile)),
    };
    Ok(chosen.map(|(profile, source)| Recognised {
        source: source.clone(),
        at: at.filter(|_| starts(profile)),
        has_starter,
    }))
}

/// The first word after a wrapper's options, variables and numbers.
fn operand(argv: &[Vec<u8>]) -> Option<usize> {
    let is_operand = |word: &Vec<u8>| {
        word.first().is_some_and(|first| *first != b'-' && !first.is_ascii_digit())
            && !word.contains(&b'=')
            && !WRAPPERS.contains(&basename(word))
    };
    Some(1 + argv.get(1..)?.iter().position(is_operand)?)
}
