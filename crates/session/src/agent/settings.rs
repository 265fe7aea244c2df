//! Reads what the user has set for an agent: on its command line, in variables and in its own files.

use std::ops::Range;
use std::path::{Path, PathBuf};

use agentsh_base::path::path;
use agentsh_base::text::lossy;
use agentsh_policy::agents::Setting;
use agentsh_policy::environment::{self, Variables};
use agentsh_policy::glob::{Wildcard, escape};
use agentsh_policy::yaml::{self, List, Words};
use agentsh_policy::{Context, ValueError, paths};
use serde_json::Value;

/// An agent's state file grows with its history.
const MAX_FILE_BYTES: u64 = 64 << 20;

pub struct AgentSettings<'a> {
    /// Those of the agent itself.
    pub arguments: Vec<Vec<u8>>,
    pub variables: &'a Variables,
    pub context: &'a Context<'a>,
}

/// The files that a path of a profile names, up to its first wildcard.
pub fn locate(text: &str, context: &Context<'_>) -> Result<Vec<PathBuf>, ValueError> {
    let patterns = paths::compile_place(text, context)?;
    Ok(patterns.iter().map(|pattern| path(&pattern.split().0).to_owned()).collect())
}

/// The values in a JSON, TOML, YAML or `.env` file, each under its keys. The agent itself reports a file that
/// is broken.
pub fn values_in(file: &Path) -> Vec<(Vec<String>, String)> {
    let document = || -> Option<Value> {
        file.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_FILE_BYTES)?;
        let whole = std::fs::read_to_string(file).ok()?;
        let text = whole.trim_start_matches('\u{feff}');
        match file.file_name()?.to_str()?.rsplit('.').next()? {
            "toml" => toml::from_str(text).ok(),
            "yml" | "yaml" => yaml::parse("", text.as_bytes()).ok(),
            "env" => Some(dotenvy::from_read_iter(text.as_bytes()).flatten().collect()),
            _ => serde_json::from_str(text).ok(),
        }
    };
    let (mut values, mut pending) = (Vec::new(), Vec::from_iter(document().map(|root| (Vec::new(), root))));
    while let Some((keys, value)) = pending.pop() {
        match value {
            Value::Object(entries) => {
                pending.extend(entries.into_iter().map(|(key, inner)| ([&keys[..], &[key]].concat(), inner)));
            }
            Value::Array(items) => pending.extend(items.into_iter().map(|item| (keys.clone(), item))),
            Value::String(text) => values.push((keys, text)),
            Value::Null => {}
            other => values.push((keys, other.to_string())),
        }
    }
    values
}

/// `pattern` is names joined by dots, each a glob.
fn is_key(pattern: &str, keys: &[impl AsRef<str>]) -> bool {
    let matches = |(name, key): (&str, &_)| {
        Wildcard::parse_all(name)
            .is_ok_and(|globs| globs.iter().any(|it| it.matches(AsRef::<str>::as_ref(key).as_bytes())))
    };
    pattern.split('.').count() == keys.len() && pattern.split('.').zip(keys).all(matches)
}

impl AgentSettings<'_> {
    pub fn locate(&self, text: &str) -> Result<Vec<PathBuf>, ValueError> {
        locate(text, self.context)
    }

    /// Each value that one of `settings` has, in their order, after where it was set. A flag's is empty.
    pub fn all(&self, settings: &List<Setting>) -> Result<Vec<(String, String)>, ValueError> {
        let mut found = Vec::new();
        for setting in &settings.0 {
            for name in setting.variable.values() {
                let value = environment::get(self.variables, name).filter(|value| !value.is_empty());
                found.extend(value.map(|value| (name.clone(), lossy(value))));
            }
            let flags =
                setting.flag.values().filter(|flag| self.options().any(|word| word == flag.as_bytes()));
            found.extend(flags.map(|flag| (flag.clone(), String::new())));
            // The last one counts.
            for (index, range) in
                self.option_values(&setting.option, setting.key.as_deref()).into_iter().rev()
            {
                let value = lossy(&self.arguments[index][range]);
                found.push((
                    format!("argument {}", index + 1),
                    value.trim().trim_matches(['"', '\'']).to_owned(),
                ));
            }
            let (Some(file), Some(key)) = (&setting.file, &setting.key) else { continue };
            let file = match self.option_values(&setting.named_by, None).pop() {
                Some((index, range)) => file.replace('%', &lossy(&escape(&self.arguments[index][range]))),
                None if setting.named_by.0.is_empty() => file.clone(),
                None => continue,
            };
            for file in self.locate(&file)?.into_iter().take(1) {
                let values = values_in(&file)
                    .into_iter()
                    .filter(|(keys, value)| is_key(key, keys) && !value.is_empty());
                found.extend(
                    values.map(|(keys, value)| (format!("{} in {}", keys.join("."), file.display()), value)),
                );
            }
        }
        Ok(found)
    }

    /// Gives `value` to each option among `settings`. False if none is on the command line.
    pub fn replace(&mut self, settings: &List<Setting>, value: &str) -> bool {
        let places: Vec<_> =
            settings.0.iter().flat_map(|it| self.option_values(&it.option, it.key.as_deref())).collect();
        places
            .iter()
            .for_each(|(index, range)| drop(self.arguments[*index].splice(range.clone(), value.bytes())));
        !places.is_empty()
    }

    fn options(&self) -> impl Iterator<Item = &Vec<u8>> {
        self.arguments.iter().take_while(|word| *word != b"--")
    }

    /// Where the values of an option stand: `-s V`, `-sV` or `--long=V`, and with a key, `-c KEY=V`.
    fn option_values(&self, names: &Words<String>, key: Option<&str>) -> Vec<(usize, Range<usize>)> {
        let value_of = |index: usize, word: &[u8], name: &str| {
            let (index, start) = match word.strip_prefix(name.as_bytes())? {
                [] => (index + 1, 0),
                [b'=', ..] => (index, name.len() + 1),
                _ if !name.starts_with("--") => (index, name.len()),
                _ => return None,
            };
            let word = self.arguments.get(index)?;
            let Some(key) = key else { return Some((index, start..word.len())) };
            let (given, _) = str::from_utf8(&word[start..]).ok()?.split_once('=')?;
            let keys: Vec<&str> = given.trim().split('.').collect();
            is_key(key, &keys).then_some((index, start + given.len() + 1..word.len()))
        };
        let words = self.options().enumerate();
        words
            .filter_map(|(index, word)| names.values().find_map(|name| value_of(index, word, name)))
            .collect()
    }
}
