//! One name in a path, as a pattern: for itself alone, or for its like in the next run.

/// Names that these start vary from run to run, or have kin that come and go.
const FAMILIES: [&str; 5] = ["pytest-of-", ".coverage", ".global-cache", ".package-cache", "#"];
/// What well-known programs put before the random part of a name, with nothing between.
const STEMS: [&str; 9] = ["target", "tmp.", "tmp", ".tmp", "cc", "rustc", "rustdoctest", "sed", "sem."];
const MASKED: &str = "[REDACTED:";

/// A pattern for `text` alone, but for what the log has masked or could not spell.
pub fn escape(text: &str) -> String {
    let (mut pattern, mut rest) = (String::new(), text);
    // Two stars in a row would cross folders.
    let mut is_after_star = false;
    while let Some(next) = rest.chars().next() {
        let masked = rest.starts_with(MASKED).then(|| rest.find(']').map(|end| end + 1)).flatten();
        let token = rest
            .strip_prefix("TOK_")
            .and_then(|it| it.get(..16))
            .filter(|it| it.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let masked = masked.or(token.map(|_| 20));
        let is_unspelled = masked.is_some()
            || next == char::REPLACEMENT_CHARACTER
            || agentsh_base::text::printable(next.encode_utf8(&mut [0; 4])).len() > next.len_utf8();
        match next {
            _ if is_unspelled => pattern.extend((!is_after_star).then_some('*')),
            '*' | '?' | '[' | '\\' | '{' | '}' | ',' | '$' => pattern.extend(['\\', next]),
            _ => pattern.push(next),
        }
        is_after_star = is_unspelled;
        rest = &rest[masked.unwrap_or(next.len_utf8())..];
    }
    pattern
}

fn starting_with(start: &str) -> String {
    let pattern = escape(start);
    if pattern.ends_with('*') && !start.ends_with('*') { pattern } else { pattern + "*" }
}

/// What is known of a name that the session made.
#[derive(Clone, Copy)]
pub struct MadeName {
    /// It was gone again by the end.
    pub is_fleeting: bool,
    /// It is directly in a temporary folder.
    pub is_in_temp: bool,
}

impl MadeName {
    fn is_random(self, word: &str) -> bool {
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        let is_jumbled =
            word.len() >= 6 && (digits > 0 || word.bytes().skip(1).any(|it| it.is_ascii_uppercase()));
        digits >= 3
            || ((self.is_fleeting || self.is_in_temp) && (is_jumbled || (digits > 0 && digits == word.len())))
    }

    /// Where the first random word of `name` starts, and that word.
    fn random_word(self, name: &str) -> Option<(usize, &str)> {
        let starts = [0].into_iter().chain(name.match_indices(['-', '.']).map(|(at, _)| at + 1));
        let words: Vec<(usize, &str)> = starts.zip(name.split(['-', '.'])).collect();
        // Six or eight random letters may all come out in lower case.
        let by_length = || {
            let &(at, word) = words.iter().rfind(|(_, word)| word.len() > 4)?;
            let signs = [self.is_fleeting, self.is_in_temp, at > 1].into_iter().filter(|&sign| sign).count();
            (matches!(word.len(), 6 | 8) && signs >= 2).then_some((at, word))
        };
        words.iter().copied().find(|(_, word)| self.is_random(word)).or_else(by_length)
    }

    fn generalise(self, name: &str) -> Option<String> {
        let has_stem = |stem: &&str| {
            let word =
                name.strip_prefix(stem).and_then(|rest| rest.split(['-', '.']).next()).unwrap_or_default();
            word.len() >= 6 && (self.is_fleeting || self.is_random(word))
        };
        match STEMS.into_iter().find(has_stem) {
            // Python's, which must not cover the folders that `mktemp` makes for other programs.
            Some("tmp") => return Some("tmp[!.]*".to_owned()),
            // Cargo's, which it then renames to `target`.
            Some("target") => return Some(format!("target{}", "?".repeat(name.len() - "target".len()))),
            Some(stem) => return Some(starting_with(stem)),
            None => {}
        }
        let (at, word) = self.random_word(name)?;
        let letters = word.bytes().take_while(|it| it.is_ascii_alphabetic() || *it == b'_').count();
        let is_numbered = word.len() != 8 && word.bytes().skip(letters).all(|it| it.is_ascii_digit());
        let stem = if is_numbered && letters < word.len() {
            letters
        } else {
            letters.min(word.len().saturating_sub(8))
        };
        let rest = &name[at + word.len()..];
        Some(match at {
            2.. => starting_with(&name[..at]),
            _ if stem >= 3 => starting_with(&name[..at + stem]),
            _ if letters == 0 && is_numbered => format!("{}[0-9]*", escape(&name[..at])),
            _ => {
                let rest = if rest.len() > 5 { starting_with(&rest[..1]) } else { escape(rest) };
                format!("{}{}{rest}", escape(&name[..at]), "?".repeat(word.len()))
            }
        })
    }
}

pub fn spell(name: &str, made: Option<MadeName>) -> String {
    let family = FAMILIES.into_iter().find(|start| name.starts_with(start)).map(starting_with);
    family.or_else(|| made?.generalise(name)).unwrap_or_else(|| escape(name))
}

/// The same names, in a spelling that lets a symlink be made there: none can be where a rule
/// grants a path by its plain name.
pub fn for_a_symlink(mut pattern: String) -> String {
    if let Some(at) =
        pattern.rfind(|it: char| it.is_ascii_alphanumeric()).filter(|_| !pattern.contains(['[', '*', '?']))
    {
        pattern.insert(at + 1, ']');
        pattern.insert(at, '[');
    }
    pattern
}
