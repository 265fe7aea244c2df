//! Which environment variables a command sees.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::commands::{CommandRule, Invocation, Matcher};
use crate::glob::Wildcard;
use crate::load::Compiler;
use crate::rule::{Decision, Notice, Rule};
use crate::yaml::{Count, Word, Words};
use crate::{LoadError, ValueError, secret_names};

/// Entries as the kernel takes them: `NAME=value`.
pub type Variables = Vec<Vec<u8>>;

/// Hidden when a policy has no allow list: credentials, and variables that inject code.
const HIDDEN_BY_DEFAULT: [&str; 4] = [
    "AWS_{ACCESS_KEY_ID,SECRET_ACCESS_KEY,SESSION_TOKEN,SECURITY_TOKEN}",
    "{AZURE_CLIENT_SECRET,GOOGLE_APPLICATION_CREDENTIALS,GITHUB_TOKEN,GH_TOKEN,SSH_AUTH_SOCK}",
    "{LD_PRELOAD,LD_AUDIT,LD_LIBRARY_PATH,PYTHONPATH,NODE_OPTIONS,BASH_ENV}",
    "AGENTSH_API_KEY",
];

pub fn name_of(entry: &[u8]) -> &[u8] {
    entry.split(|&byte| byte == b'=').next().unwrap_or_default()
}

pub fn value_of(entry: &[u8]) -> &[u8] {
    entry.get(name_of(entry).len() + 1..).unwrap_or_default()
}

pub fn get<'a>(variables: &'a [Vec<u8>], name: &str) -> Option<&'a [u8]> {
    variables.iter().find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

/// Whether the name says that it is a secret, and the value could be one.
pub fn is_named_secret(entry: &[u8]) -> bool {
    secret_names::is_secret(name_of(entry), Some(value_of(entry)))
}

/// Adds `entry`, in place of any variable of the same name.
pub fn set(variables: &mut Variables, entry: Vec<u8>) {
    variables.retain(|old| name_of(old) != name_of(&entry));
    variables.push(entry);
}

pub fn check_names(map: &BTreeMap<String, String>) -> Result<Variables, ValueError> {
    let entry = |(name, value): (&String, &String)| {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(ValueError::BadVariable(name.clone()));
        }
        Ok(format!("{name}={value}").into_bytes())
    };
    map.iter().map(entry).collect()
}

/// A glob over names.
#[derive(Debug, Clone)]
pub(crate) struct NamePattern(Vec<Wildcard>);

impl NamePattern {
    pub(crate) fn matches(&self, name: &[u8]) -> bool {
        self.0.iter().any(|wildcard| wildcard.matches(name))
    }
}

crate::scalars!(NamePattern);

impl FromStr for NamePattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        Wildcard::parse_all(text).map(Self)
    }
}

fn listed(patterns: &[NamePattern], name: &[u8]) -> bool {
    patterns.iter().any(|pattern| pattern.matches(name))
}

fn patterns(list: &Words<NamePattern>) -> Vec<NamePattern> {
    list.values().cloned().collect()
}

fn limit(count: Option<Word<Count>>) -> Option<usize> {
    count.map(|count| count.0.0 as usize).filter(|&limit| limit > 0)
}

#[derive(Debug, Clone, Copy, Default)]
struct EnvSize {
    bytes: Option<usize>,
    keys: Option<usize>,
}

impl EnvSize {
    fn check(self, variables: &Variables) -> Result<(), ValueError> {
        let bytes = variables.iter().map(|entry| entry.len() + 1).sum();
        for (limit, size, unit) in [(self.bytes, bytes, "bytes"), (self.keys, variables.len(), "variables")] {
            if let Some(limit) = limit.filter(|&limit| size > limit) {
                return Err(ValueError::LargeEnvironment { size, limit, unit });
            }
        }
        Ok(())
    }
}

/// The environment of particular programs.
#[derive(Debug)]
pub(crate) struct EnvOverride {
    allow: Option<Vec<NamePattern>>,
    deny: Vec<NamePattern>,
    size: EnvSize,
}

impl EnvOverride {
    pub(crate) fn new(
        allow: &Option<Words<NamePattern>>,
        deny: &Option<Words<NamePattern>>,
        max_bytes: Option<Word<Count>>,
        max_keys: Option<Word<Count>>,
    ) -> Option<Self> {
        (allow.is_some() || deny.is_some() || max_bytes.is_some() || max_keys.is_some()).then(|| Self {
            allow: allow.as_ref().map(patterns),
            deny: deny.as_ref().map(patterns).unwrap_or_default(),
            size: EnvSize { bytes: limit(max_bytes), keys: limit(max_keys) },
        })
    }

    fn passes(&self, name: &[u8]) -> bool {
        !listed(&self.deny, name) && self.allow.as_ref().is_none_or(|allow| listed(allow, name))
    }
}

/// One policy file's `env_policy`.
#[derive(Debug)]
struct EnvLayer {
    allow: Option<Vec<NamePattern>>,
    deny: Vec<NamePattern>,
    except: Vec<NamePattern>,
    system: bool,
}

#[derive(Debug)]
pub struct EnvPolicy {
    sections: Vec<EnvLayer>,
    hidden_by_default: Vec<NamePattern>,
    inject: Variables,
    size: EnvSize,
    per_program: Vec<(Vec<Matcher>, EnvOverride, Rule)>,
}

/// A command's environment after the policy.
#[derive(Debug)]
pub struct Filtered {
    pub visible: Variables,
    pub hidden: Variables,
    /// The names of the hidden variables that hold secrets.
    pub secrets: Vec<String>,
}

/// The environment rules that apply to one invocation.
pub struct ProgramEnv<'a> {
    policy: &'a EnvPolicy,
    rules: &'a EnvOverride,
    /// The resolved file matched, and not just a name that anyone can give a symlink.
    vouched: bool,
}

impl EnvPolicy {
    pub fn filter(&self, variables: Variables) -> Result<Filtered, ValueError> {
        self.filter_by(variables, is_named_secret)
    }

    /// `is_secret` judges a whole entry. Those that it picks are hidden, unless the policy lists them.
    pub fn filter_by(
        &self,
        variables: Variables,
        is_secret: impl Fn(&[u8]) -> bool,
    ) -> Result<Filtered, ValueError> {
        let (mut visible, mut hidden, mut secrets) = (Vec::new(), Vec::new(), Vec::new());
        for entry in variables {
            let (name, listing) = (name_of(&entry), self.listing(name_of(&entry)));
            let is_secret = listing != Some(true) && is_secret(&entry);
            if is_secret {
                secrets.push(String::from_utf8_lossy(name).into_owned());
            }
            if listing.unwrap_or(!is_secret) { &mut visible } else { &mut hidden }.push(entry);
        }
        self.size.check(&visible)?;
        self.inject.iter().for_each(|entry| set(&mut visible, entry.clone()));
        Ok(Filtered { visible, hidden, secrets })
    }

    pub fn has_env_rules(&self) -> bool {
        !self.per_program.is_empty()
    }

    /// Whether a command sees the variable called `name`, as far as the name tells.
    pub fn passes(&self, name: &[u8]) -> bool {
        self.listing(name).unwrap_or_else(|| !secret_names::is_secret(name, None))
    }

    /// Whether the policy's lists let `name` pass, if they have a say.
    fn listing(&self, name: &[u8]) -> Option<bool> {
        if self.hidden_by_system(name) {
            return Some(false);
        }
        let mut allowed = None;
        for section in self.sections.iter().filter(|section| !section.system) {
            if listed(&section.except, name) {
                return allowed.or(Some(true));
            }
            if listed(&section.deny, name) {
                return Some(false);
            }
            allowed = allowed.or(section.allow.as_ref().map(|allow| listed(allow, name)));
        }
        allowed.or_else(|| listed(&self.hidden_by_default, name).then_some(false))
    }

    fn hidden_by_system(&self, name: &[u8]) -> bool {
        self.sections.iter().filter(|section| section.system && !listed(&section.except, name)).any(
            |section| {
                listed(&section.deny, name)
                    || section.allow.as_ref().is_some_and(|allow| !listed(allow, name))
            },
        )
    }

    /// The rules of its own that this program's environment has, if any.
    pub fn for_program<'a>(
        &'a self,
        verdict: &'a CommandRule,
        call: &Invocation<'_>,
    ) -> Option<ProgramEnv<'a>> {
        if let Some(rules) = &verdict.environment {
            return Some(ProgramEnv { policy: self, rules, vouched: verdict.names(call.resolved, call) });
        }
        self.per_program.iter().find_map(|(entries, rules, _)| {
            let names = |path: &[u8]| entries.iter().any(|entry| entry.matches(path, call.args));
            let vouched = names(call.resolved);
            (vouched || names(call.typed)).then_some(ProgramEnv { policy: self, rules, vouched })
        })
    }

    /// Every entry of `env_rules` that covers the resolved program, in order.
    pub fn matching(&self, call: &Invocation<'_>) -> Vec<&Rule> {
        let covers =
            |entries: &[Matcher]| entries.iter().any(|entry| entry.matches(call.resolved, call.args));
        self.per_program.iter().filter(|(entries, ..)| covers(entries)).map(|(.., rule)| rule).collect()
    }

    pub(crate) fn compile(compiler: &mut Compiler<'_>) -> Result<Self, LoadError> {
        let mut policy = Self {
            sections: Vec::new(),
            hidden_by_default: HIDDEN_BY_DEFAULT.iter().filter_map(|text| text.parse().ok()).collect(),
            inject: Vec::new(),
            size: EnvSize::default(),
            per_program: Vec::new(),
        };
        for layer in compiler.layers {
            if let Some(written) = &layer.document.env_policy {
                let section = &written.value;
                if section.block_iteration.0.0 {
                    compiler.notices.push(Notice::warning(format!(
                        "{}: `block_iteration` has no effect; hidden variables are removed instead",
                        layer.origin(written.line)
                    )));
                }
                policy.size.bytes = policy.size.bytes.or(limit(section.max_bytes));
                policy.size.keys = policy.size.keys.or(limit(section.max_keys));
                policy.sections.push(EnvLayer {
                    allow: section.allow.as_ref().map(patterns),
                    deny: patterns(&section.deny),
                    except: patterns(&section.except),
                    system: layer.system,
                });
            }
            if let Some(inject) = &layer.document.env_inject {
                let entries = check_names(&inject.value).map_err(|cause| layer.error(inject.line, cause))?;
                // Later entries replace earlier ones, and the nearest layer must win.
                policy.inject.splice(..0, entries);
            }
            for (index, rule) in layer.document.env_rules.0.iter().enumerate() {
                let name = rule.name.clone().unwrap_or_else(|| format!("env_rules[{index}]"));
                let line = rule.commands.line;
                let entries =
                    rule.commands.value.values().map(|text| Matcher::compile(text, false, compiler.context));
                let entries = entries.collect::<Result<_, _>>();
                let entries = entries.map_err(|cause| layer.error(line, format!("rule {name}: {cause}")))?;
                let named = Rule { origin: layer.origin(line), ..Rule::built_in(&name, Decision::Allow, "") };
                let own = EnvOverride::new(&rule.allow, &rule.deny, None, None);
                policy.per_program.extend(own.map(|own| (entries, own, named)));
            }
        }
        Ok(policy)
    }
}

impl ProgramEnv<'_> {
    /// What the program should see, given what its parent `offered` and what was `hidden` from
    /// the command. An allow list brings back the hidden variables that it spells out in full.
    pub fn apply(&self, offered: &[Vec<u8>], hidden: &[Vec<u8>]) -> Result<Variables, ValueError> {
        let Self { policy, rules, vouched } = self;
        let injected =
            |entry: &Vec<u8>| policy.inject.contains(entry) && !listed(&rules.deny, name_of(entry));
        let mut variables: Variables =
            offered.iter().filter(|entry| rules.passes(name_of(entry)) || injected(entry)).cloned().collect();
        for entry in hidden.iter().filter(|_| *vouched) {
            let name = name_of(entry);
            let mut wildcards = rules.allow.iter().flatten().flat_map(|pattern| &pattern.0);
            let granted = wildcards.any(|wildcard| wildcard.literal().as_deref() == Some(name));
            let absent = !variables.iter().any(|present| name_of(present) == name);
            if granted && absent && rules.passes(name) && !policy.hidden_by_system(name) {
                variables.push(entry.clone());
            }
        }
        rules.size.check(&variables)?;
        Ok(variables)
    }
}
