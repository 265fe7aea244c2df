//! `$NAME`, `${NAME}` and `${NAME:-default}` in a config. `$$` is a dollar sign, and so is any other `$`.

use agentsh_policy::yaml::MAX_FILE_BYTES;

use super::Fault;

#[derive(Default)]
pub struct Expanded {
    pub text: Vec<u8>,
    /// The variables that had no value, each with its line.
    pub unset: Vec<(u64, String)>,
}

/// The key whose value on this line begins with the variable, if a session would be laxer without it.
pub fn protective_key(text: &[u8], line: u64, name: &str) -> Option<&'static str> {
    const KEYS: [&str; 6] =
        ["system_dir", "dir", "default", "minimum_security_mode", "allow_degraded", "keys_file"];
    let line = str::from_utf8(text.split(|&byte| byte == b'\n').nth(line as usize - 1)?).ok()?;
    let uses = [format!("${name}"), format!("${{{name}}}")];
    let keys =
        uses.iter().flat_map(|spelling| line.match_indices(spelling.as_str())).filter_map(|(at, _)| {
            let key = line[..at].trim_end_matches([' ', '"', '\'']).strip_suffix(':')?;
            key.rsplit([' ', '{', ',']).next()
        });
    keys.filter_map(|key| KEYS.into_iter().find(|known| *known == key.trim_matches('"'))).next()
}

pub fn expand(text: &[u8], lookup: impl Fn(&str) -> Option<String>) -> Result<Expanded, Fault> {
    let mut expanded = Expanded::default();
    for (number, line) in (1..).zip(text.split_inclusive(|&byte| byte == b'\n')) {
        // The parser has the better message for a line that is not text.
        let Some(mut rest) = str::from_utf8(line).ok().filter(|it| !it.trim_start().starts_with('#')) else {
            expanded.text.extend(line);
            continue;
        };
        // Once there is no `}` left, no `${` needs to look for one.
        let after_last_brace = rest.rsplit('}').next().map_or(0, str::len);
        while let Some((before, after)) = rest.split_once('$') {
            expanded.text.extend(before.bytes());
            let Some((name, default, after)) = reference(after, after.len() > after_last_brace) else {
                expanded.text.push(b'$');
                rest = after.strip_prefix('$').unwrap_or(after);
                continue;
            };
            let value = lookup(name).filter(|value| default.is_none() || !value.is_empty());
            match value.as_deref().or(default) {
                Some(value) if value.contains(['\n', '\r']) => {
                    return Err((number, format!("${name} has more than one line")));
                }
                Some(value) => expanded.text.extend(value.bytes()),
                None => expanded.unset.push((number, name.to_owned())),
            }
            if expanded.text.len() > MAX_FILE_BYTES {
                return Err((
                    number,
                    "with its variables filled in, the file is larger than 4 MiB".to_owned(),
                ));
            }
            rest = after;
        }
        expanded.text.extend(rest.bytes());
    }
    Ok(expanded)
}

/// From what follows a `$`: the name, its default, and the rest.
fn reference(text: &str, has_brace: bool) -> Option<(&str, Option<&str>, &str)> {
    let braced = text.strip_prefix('{');
    let text = braced.unwrap_or(text);
    let is_name_part = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    let (name, rest) = text.split_at(text.find(|letter| !is_name_part(letter)).unwrap_or(text.len()));
    if !name.starts_with(|first: char| !first.is_ascii_digit()) {
        return None;
    }
    match (braced, rest.strip_prefix(":-")) {
        (None, _) => Some((name, None, rest)),
        (Some(_), None) => Some((name, None, rest.strip_prefix('}')?)),
        (Some(_), Some(tail)) if has_brace => {
            tail.split_once('}').map(|(default, rest)| (name, Some(default), rest))
        }
        (Some(_), Some(_)) => None,
    }
}
