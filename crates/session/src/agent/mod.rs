//! One run of a coding agent: its profile, put together with the user's command line, variables and
//! settings before the session starts. Nothing that the session does later can change the outcome, but
//! for a login that the agent refreshes.

mod catalog;
mod login;
mod settings;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentsh_base::path::{bytes, path};
use agentsh_broker::{AgentSpec, find_program, is_executable};
use agentsh_egress::{ModelKey, ModelUrl};
use agentsh_policy::agents::{OwnSandbox, Profile, ProfileInputs};
use agentsh_policy::environment::{self, Variables};
use agentsh_policy::{Context, LoadError, Source, ValueError, presets};

pub use self::catalog::names;
use self::catalog::{Recognised, recognise};
pub(crate) use self::login::Logins;
use self::settings::AgentSettings;
use crate::Error;
use crate::config::Config;

/// What the agent holds in place of a key begins so. It is the same in every run, because an agent may
/// remember which key its user has approved.
pub const PLACEHOLDER: &str = "agentsh-placeholder-for-";

/// Where people set a key for all their shells.
const START_UP_FILES: &str =
    "~/.{bashrc,bash_profile,bash_login,bash_aliases,profile,zshrc,zshenv,zprofile,config/fish/config.fish}";
/// A shorter value is a stand-in for a server that wants no key, and is in any file by chance.
const MIN_KEY_BYTES: usize = 12;

#[derive(derive_more::Debug)]
#[debug("{summary}")] // It leaves the keys out.
pub struct AgentRun {
    pub profile: Profile,
    /// The profile's rules, as a policy.
    pub rules: Source,
    /// The user's command line, with the agent's own sandbox turned off.
    pub argv: Vec<Vec<u8>>,
    /// One line that says what the profile has opened.
    pub summary: String,
    pub(crate) endpoints: Vec<ModelUrl>,
    pub(crate) keys: Vec<ModelKey>,
    /// Every variable that the agent takes a key from, set or not.
    key_variables: Vec<String>,
    pub(crate) login_files: Vec<PathBuf>,
    has_starter: bool,
}

impl Config {
    /// Takes up the profile that `choice` names, or with no choice, that of the agent which `argv` starts.
    pub fn choose_agent(
        &mut self,
        choice: Option<&str>,
        argv: &[Vec<u8>],
        variables: &Variables,
        workspace: &Path,
    ) -> Result<(), Error> {
        let Some(recognised) = recognise(choice, argv, variables)? else { return Ok(()) };
        self.verify_profile(&recognised.source)?;
        let run = self.with_policy(presets::DEFAULT, workspace, vec![], |_, context, _| {
            AgentRun::new(recognised, argv.to_vec(), variables, context)
        })??;
        self.agent = Some(Arc::new(run));
        Ok(())
    }
}

impl AgentRun {
    fn new(
        Recognised { source, at, has_starter }: Recognised,
        mut argv: Vec<Vec<u8>>,
        variables: &Variables,
        context: &Context<'_>,
    ) -> Result<Self, Error> {
        let profile = Profile::parse(&source)?;
        let failed = |cause| Error::from(LoadError::new(&source.label, None, cause));
        let arguments = at.map_or(Vec::new(), |at| argv.split_off((at + 1).min(argv.len())));
        let mut settings = AgentSettings { arguments, variables, context };
        let (mut found, mut keys, mut key_variables) = (ProfileInputs::default(), Vec::new(), Vec::new());
        for model in &profile.models.0 {
            let mut urls = Vec::new();
            for (place, value) in settings.all(&model.base_url).map_err(failed)? {
                let bad =
                    |_| Error::Invalid(format!("{place} must be of the form http[s]://host[:port][/path]"));
                urls.push(value.parse::<ModelUrl>().map_err(bad)?);
            }
            if urls.is_empty() {
                urls.extend(model.urls.values().cloned());
            }
            let named = settings.all(&model.keys_named_by).map_err(failed)?.into_iter().map(|(_, name)| name);
            for name in model.keys.values().cloned().chain(named) {
                let value = environment::get(variables, &name).map(<[u8]>::trim_ascii);
                keys.extend(value.filter(|value| !value.is_empty()).map(|value| ModelKey {
                    placeholder: format!("{PLACEHOLDER}{name}"),
                    value: value.to_vec(),
                    endpoints: urls.clone(),
                }));
                key_variables.push(name);
            }
            found.endpoints.push(urls);
        }
        let holds_key = |file: &PathBuf| {
            let text = crate::read_text(file).unwrap_or_default();
            keys.iter().any(|key| {
                key.value.len() >= MIN_KEY_BYTES && memchr::memmem::find(&text, &key.value).is_some()
            })
        };
        let start_up_files = settings.locate(START_UP_FILES).map_err(failed)?;
        found.key_files = start_up_files.into_iter().filter(holds_key).map(|file| bytes(&file)).collect();
        found.installation = argv.last().filter(|_| at.is_some()).and_then(|it| installation(it, variables));
        let login_files = profile.login.values().chain(profile.fixed.0.iter().map(|fixed| &fixed.file));
        let login_files: Result<Vec<_>, _> = login_files.map(|text| settings.locate(text)).collect();

        let mut sandbox = None;
        if let Some(own) = profile.sandbox.as_ref() {
            sandbox = turn_off(own, &mut settings).map_err(failed)?;
            found.is_read_only = sandbox.is_some() && sandbox == own.read_only;
        }
        if at.is_some() {
            argv.extend(profile.arguments.values().map(|word| word.clone().into_bytes()));
            argv.append(&mut settings.arguments);
        }
        let mut endpoints: Vec<ModelUrl> = found.endpoints.concat();
        endpoints.dedup();
        Ok(Self {
            summary: summary(&profile, &found, &keys, sandbox.is_some() && at.is_some(), context),
            rules: profile.rules(&found),
            login_files: login_files.map_err(failed)?.concat(),
            profile,
            argv,
            endpoints,
            keys,
            key_variables,
            has_starter,
        })
    }

    /// Takes the keys out of an environment, under whichever name they are there.
    pub(crate) fn withhold_keys(&self, variables: &mut Variables) {
        variables.retain(|entry| {
            !self.keys.iter().any(|key| {
                key.placeholder.as_bytes()[PLACEHOLDER.len()..] == *environment::name_of(entry)
                    || (key.value.len() >= MIN_KEY_BYTES && memchr::memmem::find(entry, &key.value).is_some())
            })
        });
    }

    /// Gives an environment the placeholders, and the profile's own variables.
    pub(crate) fn equip(&self, variables: &mut Variables) {
        let keys = self.keys.iter().map(|key| (&key.placeholder[PLACEHOLDER.len()..], &key.placeholder));
        for (name, value) in
            self.profile.environment.iter().map(|(name, value)| (name.as_str(), value)).chain(keys)
        {
            environment::set(variables, format!("{name}={value}").into_bytes());
        }
    }

    pub(crate) fn spec(&self) -> AgentSpec {
        let names = self.key_variables.clone();
        AgentSpec {
            programs: self.profile.programs().unwrap_or_default(),
            has_starter: self.has_starter,
            is_key: Box::new(move |entry| {
                let (name, value) = (environment::name_of(entry), environment::value_of(entry));
                names.iter().any(|known| known.as_bytes() == name)
                    && !value.is_empty()
                    && !value.starts_with(PLACEHOLDER.as_bytes())
            }),
        }
    }

    /// The model's command in the command line of a tool call. `None` if the agent runs it for itself.
    pub(crate) fn tool_call(&self, argv: &[Vec<u8>]) -> Option<Vec<Vec<u8>>> {
        let Some(pattern) = &self.profile.tool_call else { return Some(argv.to_vec()) };
        let script = String::from_utf8_lossy(argv.last()?);
        let groups = pattern.0.0.captures(&script)?;
        let unquoted = || Some(shlex::split(groups.name("quoted")?.as_str())?.join(" "));
        let command = groups.name("plain").map(|it| it.as_str().to_owned()).or_else(unquoted)?;
        Some(vec![command.into_bytes()])
    }
}

/// Changes the arguments so that the agent's own sandbox is off. Returns what it would have been.
fn turn_off(sandbox: &OwnSandbox, settings: &mut AgentSettings<'_>) -> Result<Option<String>, ValueError> {
    let chosen = settings.all(&sandbox.chosen_by)?.into_iter().next();
    let chosen = chosen.map_or(sandbox.default.clone(), |(_, value)| value);
    // A flag has no value, and is one that turns the sandbox off.
    if chosen.is_empty() || chosen == sandbox.off {
        return Ok(None);
    }
    if !settings.replace(&sandbox.chosen_by, &sandbox.off) {
        settings.arguments.splice(..0, sandbox.arguments.values().map(|word| word.clone().into_bytes()));
    }
    Ok(Some(chosen))
}

/// The package or virtual environment that a program is loaded from, or else the file itself.
fn installation(program: &[u8], variables: &Variables) -> Option<Vec<u8>> {
    let file = path(&find_program(program, variables, is_executable).ok()?).canonicalize().ok()?;
    let is_package = |folder: &&Path| {
        let mut above = folder.ancestors().skip(1).filter_map(Path::file_name);
        let is_scope = |name: &&std::ffi::OsStr| name.as_encoded_bytes().starts_with(b"@");
        above.find(|name| !is_scope(name)).is_some_and(|name| name == "node_modules")
            || folder.join("pyvenv.cfg").exists()
    };
    Some(bytes(file.ancestors().find(is_package).unwrap_or(&file)))
}

fn summary(
    profile: &Profile,
    found: &ProfileInputs,
    keys: &[ModelKey],
    had_sandbox: bool,
    context: &Context<'_>,
) -> String {
    let mut hosts: Vec<String> = found.endpoints.iter().flatten().map(|url| url.host.to_string()).collect();
    hosts.extend(profile.hosts.values().cloned());
    hosts.dedup();
    let shown = |file: &[u8]| match path(file).strip_prefix(path(&context.homes[0])) {
        Ok(rest) => format!("~/{}", rest.display()),
        Err(_) => path(file).display().to_string(),
    };
    let roots =
        profile.folders.values().filter_map(|text| settings::locate(text, context).ok()?.into_iter().next());
    let folders: Vec<String> = roots.map(|root| shown(&bytes(&root))).collect();
    let title = profile.title.as_ref().unwrap_or(&profile.name);
    let mut parts = vec![format!(
        "profile {}: {title} alone may use {}",
        profile.name,
        [hosts, folders].concat().join(", ")
    )];
    let names: Vec<&str> = keys.iter().map(|key| &key.placeholder[PLACEHOLDER.len()..]).collect();
    if !names.is_empty() {
        parts.push(format!("the proxy adds {}", names.join(", ")));
    }
    parts.extend(found.key_files.iter().map(|file| format!("{} holds a key and is closed", shown(file))));
    if profile.models.0.is_empty() {
        parts.push("what it sends to its model is not masked".to_owned());
    }
    if had_sandbox {
        let rest = if found.is_read_only { ", and the workspace is read-only" } else { "" };
        parts.push(format!("agentsh takes the place of its own sandbox{rest}"));
    }
    parts.join("; ")
}
