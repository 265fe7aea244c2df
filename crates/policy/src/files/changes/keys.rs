//! Which keys of a JSON, TOML or git file a change touches.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::{git_config, quoted};
use crate::glob::Wildcard;
use crate::yaml::{Word, Words};
use crate::{ValueError, keywords};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeySyntax {
    Json,
    Toml,
    Git,
}

keywords!(KeySyntax, "format", [("json", Self::Json), ("toml", Self::Toml), ("git", Self::Git)]);

crate::yaml::mappings! {
    #[derive(Clone)]
    pub(crate) struct WrittenKeys {
        format: Word<KeySyntax>,
        keys: Words<String>,
        except_keys: Words<String>,
    }
}

/// The choices for one name of a key.
type KeyPart = Vec<Wildcard>;

#[derive(Debug)]
pub(in crate::files) struct Keys {
    format: KeySyntax,
    /// One with no names stands for the whole file.
    keys: Vec<Vec<KeyPart>>,
    exceptions: Vec<Vec<KeyPart>>,
}

impl Keys {
    pub fn compile(written: &WrittenKeys) -> Result<Self, ValueError> {
        let format = written.format.0;
        let compile = |list: &Words<String>| -> Result<Vec<_>, ValueError> {
            let one = |key: &String| {
                let text = if format == KeySyntax::Git { key.to_ascii_lowercase() } else { key.clone() };
                names(&text).map_err(ValueError::within("key", key))
            };
            list.values().map(one).collect()
        };
        let mut keys = compile(&written.keys)?;
        if keys.is_empty() {
            keys.push(Vec::new());
        }
        Ok(Self { format, keys, exceptions: compile(&written.except_keys)? })
    }

    /// A sentence about the first of these keys that differs.
    pub fn first_change(&self, old: &[u8], new: &[u8]) -> Option<String> {
        let new = match self.format.parse(new) {
            Ok(new) => new,
            Err(cause) => return Some(format!("The new content cannot be judged: {cause}.")),
        };
        // No program got anything out of a broken file either.
        let old = self.format.parse(old).unwrap_or_default();
        let (keys, exceptions) = (slices(&self.keys), slices(&self.exceptions));
        let mut names = differing(&old, &new, &keys, &exceptions)?;
        names.retain(|name| !name.is_empty());
        names.reverse();
        Some(match names.as_slice() {
            [] => "The whole file would change.".to_owned(),
            names => format!("The key {} would change.", quoted(names.join(".").as_bytes())),
        })
    }
}

fn slices(keys: &[Vec<KeyPart>]) -> Vec<&[KeyPart]> {
    keys.iter().map(Vec::as_slice).collect()
}

/// Splits at each dot that has no backslash before it.
fn names(key: &str) -> Result<Vec<KeyPart>, ValueError> {
    let mut is_escaped = false;
    let is_separator = |letter: char| {
        let separates = letter == '.' && !is_escaped;
        is_escaped = letter == '\\' && !is_escaped;
        separates
    };
    let compile = |name: &str| match name {
        "" => Err("one of its names is empty".into()),
        _ => Wildcard::parse_all(name),
    };
    key.split(is_separator).map(compile).collect()
}

impl KeySyntax {
    fn parse(self, bytes: &[u8]) -> Result<Value, ValueError> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        match self {
            _ if bytes.trim_ascii().is_empty() => Ok(Value::Null),
            Self::Json => serde_json::from_slice(bytes)
                .or_else(|_| serde_json::from_slice(&without_surrogates(bytes)))
                .map_err(|cause| ValueError::syntax(format_args!("it is not JSON ({cause})"))),
            Self::Toml => toml::from_slice(bytes).map_err(|_| "it is not TOML".into()),
            Self::Git => git_tree(bytes),
        }
    }
}

/// JavaScript writes half of a surrogate pair where it has cut a string, and Rust reads none. Each such
/// escape becomes a character of a private plane, so that different strings stay different.
fn without_surrogates(json: &[u8]) -> Vec<u8> {
    let unit = |at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut plain, mut at) = (Vec::with_capacity(json.len()), 0);
    while at < json.len() {
        let length = match (unit(at), unit(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
            (Some(half @ 0xd800..0xe000), _) => {
                plain.extend(char::from_u32(0x10_0000 + half).unwrap_or_default().to_string().bytes());
                at += 6;
                continue;
            }
            _ if json[at] == b'\\' => 2,
            _ => 1,
        };
        plain.extend(json[at..].iter().take(length));
        at += length;
    }
    plain
}

/// A key's values lie under the empty name, since it may also be the name of a subsection.
fn git_tree(bytes: &[u8]) -> Result<Value, ValueError> {
    let mut tree = Value::Object(Map::new());
    for entry in git_config::entries(bytes)? {
        let (section, subsection, name) = entry.parts();
        let names = [Some(section), subsection, Some(name)].into_iter().flatten();
        let node = names.fold(&mut tree, |node, name| {
            &mut node[format!(
                "{}{}",
                name.to_ascii_lowercase().escape_ascii(),
                if name.is_empty() { "." } else { "" }
            )]
        });
        let value = entry.value.as_ref().map_or(true.into(), |text| text.escape_ascii().to_string().into());
        match &mut node[""] {
            Value::Array(values) => values.push(value),
            absent => *absent = Value::Array(vec![value]),
        }
    }
    Ok(tree)
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        _ => false,
    }
}

fn child<'v>(value: &'v Value, name: &str) -> &'v Value {
    let found = match value {
        Value::Array(items) => name.parse().ok().and_then(|index: usize| items.get(index)),
        _ => value.get(name),
    };
    found.unwrap_or(&Value::Null)
}

fn child_names(value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => (0..items.len()).map(|index| index.to_string()).collect(),
        Value::Object(entries) => entries.keys().cloned().collect(),
        _ => Vec::new(),
    }
}

/// What is left of each key beneath `name`. One that has ended covers all beneath it.
fn beneath<'k>(keys: &[&'k [KeyPart]], name: &str) -> Vec<&'k [KeyPart]> {
    let rest = |key: &&'k [KeyPart]| match key.split_first() {
        None => Some(*key),
        Some((first, rest)) => first.iter().any(|it| it.matches(name.as_bytes())).then_some(rest),
    };
    keys.iter().filter_map(rest).collect()
}

/// The names of the first key that differs, innermost first.
fn differing(
    old: &Value,
    new: &Value,
    keys: &[&[KeyPart]],
    exceptions: &[&[KeyPart]],
) -> Option<Vec<String>> {
    let has_ended = |keys: &[&[KeyPart]]| keys.iter().any(|key| key.is_empty());
    if keys.is_empty() || has_ended(exceptions) || (is_empty(old) && is_empty(new)) || old == new {
        return None;
    }
    let is_table = |value: &Value| value.is_object() || is_empty(value);
    let is_list = |value: &Value| value.is_array() || is_empty(value);
    let reaches_exceptions = (is_table(old) && is_table(new)) || (is_list(old) && is_list(new));
    if has_ended(keys) && (exceptions.is_empty() || !reaches_exceptions) {
        return Some(Vec::new());
    }
    let names: BTreeSet<String> = child_names(old).into_iter().chain(child_names(new)).collect();
    names.into_iter().find_map(|name| {
        // JavaScript that merges tables finds the keys of this one in the table above.
        let keys = if name == "__proto__" { keys.to_vec() } else { beneath(keys, &name) };
        let mut found = differing(child(old, &name), child(new, &name), &keys, &beneath(exceptions, &name))?;
        found.push(name);
        Some(found)
    })
}
