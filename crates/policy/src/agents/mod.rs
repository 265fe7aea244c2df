//! Agent profiles: what a coding agent needs, as data, and the rules that follow from it.
//!
//! A profile names the user's settings, such as a base URL, and does not read them. The server does, and
//! hands what it found to [`Profile::rules`].

mod programs;
mod rules;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::str::FromStr;

pub use self::programs::Programs;
pub use self::rules::{ProfileInputs, TELEMETRY_RULE, UPDATES_RULE};
use crate::load::Source;
use crate::network::ServiceUrl;
use crate::yaml::{self, Count, Flag, List, Spanned, Word, Words};
use crate::{LoadError, ValueError};

/// The name by which rules grant something to the agent's own process.
pub const GRANT: &str = "agent";

/// The name and text of each profile that ships inside the binary.
pub const BUILT_IN: [(&str, &str); 7] =
    crate::presets::embed!["agents/": "claude", "codex", "gemini", "opencode", "aider", "cursor", "copilot"];

crate::yaml::mappings! {
    pub struct Profile {
        version: Spanned<Word<Count>>,
        pub name: String,
        pub title: Option<String>,
        programs: Spanned<Words<String>>,
        /// Its names in a registry, as `npx` or `uvx` would be given them.
        pub packages: Words<String>,
        pub models: List<Model>,
        pub edits_are_text: Word<Flag>,
        /// The model's names for its MCP tools do not begin with `mcp_`, so no rule can find them.
        pub unmarked_mcp_tools: Word<Flag>,
        /// Other hosts that the agent may reach, on port 443.
        pub hosts: Words<String>,
        /// Hosts, or paths on a model's host, that stay closed without a word.
        telemetry: Words<String>,
        /// The agent reads all that is in them, and may add files of its own.
        pub folders: Words<String>,
        /// Files that hold its credentials.
        pub login: Words<String>,
        /// What the agent changes.
        state: Words<String>,
        /// What names code to run, and so cannot be changed.
        settings: Words<String>,
        /// Settings that the agent tries to update unasked. Those attempts are refused without a word.
        updates: Words<String>,
        pub fixed: List<FixedKeys>,
        /// What tool calls may read in its folders.
        public: Words<String>,
        /// Where tool calls may add files of their own.
        shared: Words<String>,
        pub tool_call: Option<Word<ToolCall>>,
        pub environment: BTreeMap<String, String>,
        pub arguments: Words<String>,
        pub sandbox: Option<OwnSandbox>,
    }

    /// One model API, and the keys that are for it.
    pub struct Model {
        pub urls: Words<ServiceUrl>,
        /// Whatever these name takes the place of `urls`.
        pub base_url: List<Setting>,
        /// The names of variables.
        pub keys: Words<String>,
        pub keys_named_by: List<Setting>,
        /// The policy decides whether tool calls reach the host. They get no key in any case.
        pub tools_may_connect: Word<Flag>,
    }

    /// A place where the user can set something for the agent.
    pub struct Setting {
        pub variable: Words<String>,
        /// An option with no value.
        pub flag: Words<String>,
        /// An option with a value, which is `KEY=VALUE` if there is a `key`.
        pub option: Words<String>,
        pub file: Option<String>,
        /// The option whose value stands for the `%` in `file`.
        pub named_by: Words<String>,
        pub key: Option<String>,
    }

    /// A state file in which some keys name code to run.
    pub struct FixedKeys {
        pub file: String,
        keys: Option<Words<String>>,
        except_keys: Option<Words<String>>,
    }

    /// A sandbox of the agent's own, which cannot work inside ours.
    pub struct OwnSandbox {
        /// The first that is set is the user's choice.
        #[serde_with(skip_apply)]
        pub chosen_by: List<Setting>,
        pub default: String,
        pub off: String,
        pub read_only: Option<String>,
        /// They turn it off where the command line does not choose.
        pub arguments: Words<String>,
    }
}

/// Finds the model's command in the script that the agent wraps around it.
#[derive(Debug)]
pub struct ToolCall(pub regex::Regex);

crate::scalars!(ToolCall);

impl FromStr for ToolCall {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let pattern = regex::Regex::new(text).map_err(ValueError::syntax)?;
        let has_group = pattern.capture_names().flatten().any(|name| matches!(name, "plain" | "quoted"));
        has_group.then_some(Self(pattern)).ok_or_else(|| "it needs a group named `plain` or `quoted`".into())
    }
}

pub fn built_in() -> impl Iterator<Item = Source> {
    BUILT_IN.into_iter().map(|(name, text)| Source {
        label: format!("agent:{name}"),
        text: Cow::Borrowed(text.as_bytes()),
        built_in: true,
    })
}

impl Profile {
    pub fn parse(source: &Source) -> Result<Self, LoadError> {
        let profile: Self = yaml::parse(&source.label, &source.text)?;
        let error = |line, cause: &str| Err(LoadError::new(&source.label, line, cause));
        if profile.version.value.0.0 != 1 {
            return error(Some(profile.version.line), "`version` must be 1");
        }
        if let Err(cause) = profile.programs() {
            return error(Some(profile.programs.line), &cause.to_string());
        }
        let of_models =
            profile.models.0.iter().flat_map(|it| it.base_url.0.iter().chain(&it.keys_named_by.0));
        for setting in of_models.chain(profile.sandbox.iter().flat_map(|it| &it.chosen_by.0)) {
            let lists = [&setting.variable, &setting.flag, &setting.option];
            let places =
                lists.iter().filter(|it| !it.0.is_empty()).count() + usize::from(setting.file.is_some());
            if places != 1 || (setting.file.is_some() && setting.key.is_none()) {
                return error(
                    None,
                    "a setting is one `variable`, `flag` or `option`, or a `file` with a `key`",
                );
            }
        }
        Ok(profile)
    }

    /// As [`Self::parse`], of only the lines that recognise the agent. Those of a built-in one come first,
    /// and every `run` reads them.
    pub fn parse_head(source: &Source) -> Result<Self, LoadError> {
        let end = source.text.windows(2).position(|pair| pair == b"\n\n").filter(|_| source.built_in);
        let text = source.text[..end.unwrap_or(source.text.len())].to_vec().into();
        Self::parse(&Source { text, ..source.clone() })
    }

    pub fn programs(&self) -> Result<Programs, ValueError> {
        Programs::compile(self.programs.value.values())
    }
}
