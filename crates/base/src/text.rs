//! Text for a terminal. A session chooses its file names and arguments, and must not get to move the
//! cursor or reorder a line with them. [`is_active`] says which characters could; the rest are ways to show them.

use std::fmt::Write;

/// A character that moves the cursor, reorders its neighbours or cannot be seen.
pub fn is_active(character: char) -> bool {
    character.is_control()
        || matches!(character,
            '\u{ad}' | '\u{61c}' | '\u{180e}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e007f}')
}

/// `text` on one line, with active characters spelled out, as in `\u{1b}`.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_active(character) { shown.extend(character.escape_default()) } else { shown.push(character) }
    }
    shown
}

/// As [`printable`], for a file's name. No two names look alike, even if they are not UTF-8.
pub fn printable_name(name: &[u8]) -> String {
    let mut shown = String::new();
    for chunk in name.utf8_chunks() {
        shown += &printable(&chunk.valid().replace('\\', r"\\"));
        chunk.invalid().iter().for_each(|byte| _ = write!(shown, "\\x{byte:02x}"));
    }
    shown
}

/// One line with as many characters, so that columns still line up. None of them is active.
pub fn replace_active(text: &str) -> String {
    let replace = |character: char| match character {
        '\t' | '\n' => ' ',
        _ if is_active(character) => char::REPLACEMENT_CHARACTER,
        _ => character,
    };
    text.chars().map(replace).collect()
}

/// The same JSON, with escapes for the active characters that serde_json leaves as they are. YAML has no
/// surrogate pairs, so the invisible tags beyond U+FFFF stay.
pub fn printable_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for character in json.chars() {
        match u16::try_from(character) {
            Ok(unit) if character != '\n' && is_active(character) => _ = write!(shown, "\\u{unit:04x}"),
            _ => shown.push(character),
        }
    }
    shown
}

pub fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Whether `word` is among the words of `table`, which have blanks between them.
pub fn is_in(table: &str, word: impl AsRef<[u8]>) -> bool {
    table.split_ascii_whitespace().any(|listed| listed.as_bytes() == word.as_ref())
}

/// "1 host", "2 hosts".
pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Words as a shell would take them.
pub fn command_line(argv: impl IntoIterator<Item: AsRef<[u8]>>) -> String {
    let is_plain = |it: char| it.is_alphanumeric() || "/._-=:,+@%".contains(it);
    let quote = |word: String| match word {
        _ if !word.is_empty() && word.chars().all(is_plain) => word,
        _ => format!("'{}'", word.replace('\'', r"'\''")),
    };
    argv.into_iter().map(|word| quote(lossy(word.as_ref()))).collect::<Vec<_>>().join(" ")
}
