//! Text for terminals and for policy files. Whatever a file or a session wrote stays text in both.

use agentsh_base::path::within;
use agentsh_base::text::{lossy, printable_json};
use agentsh_policy::Context;
use serde_json::Value;

/// `text` as a YAML scalar, in quotes unless it plainly needs none.
pub fn scalar(text: &str) -> String {
    let is_plain = text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '/')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+".contains(&byte))
        && !["null", "true", "false", "yes", "no", "on", "off", "y", "n"]
            .contains(&text.to_lowercase().as_str());
    if is_plain { text.to_owned() } else { printable_json(&Value::from(text).to_string()) }
}

pub fn list(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    format!("[{}]", texts.into_iter().map(|text| scalar(text.as_ref())).collect::<Vec<_>>().join(", "))
}

/// The pattern that matches `text` alone. A byte that was not UTF-8 is lost, and becomes a `*`.
pub fn literal(text: &str) -> String {
    let mut pattern = String::new();
    for character in text.chars() {
        match character {
            char::REPLACEMENT_CHARACTER if pattern.ends_with('*') && !pattern.ends_with("\\*") => {}
            char::REPLACEMENT_CHARACTER => pattern.push('*'),
            '*' | '?' | '[' | '{' | '}' | '\\' => pattern.extend(['\\', character]),
            _ => pattern.push(character),
        }
    }
    pattern
}

fn abbreviations<'a>(context: &'a Context<'_>) -> [(&'static [u8], &'a [u8]); 2] {
    [(b"/workspace", &context.workspace), (b"~", &context.homes[0])]
}

/// `path` as a rule would spell it, with `/workspace` or `~`.
pub fn abbreviate(path: &[u8], context: &Context<'_>) -> String {
    let mut known = abbreviations(context);
    known.sort_by_key(|(_, folder)| std::cmp::Reverse(folder.len()));
    let short = known.iter().find_map(|(name, folder)| Some([name, within(path, folder)?].concat()));
    lossy(short.as_deref().unwrap_or(path))
}

/// The reverse of [`abbreviate`].
pub fn expand(path: &[u8], context: &Context<'_>) -> Vec<u8> {
    let whole = abbreviations(context)
        .into_iter()
        .find_map(|(name, folder)| Some([folder, within(path, name)?].concat()));
    whole.unwrap_or_else(|| path.to_vec())
}
