//! What a regular expression cannot say about a candidate: checksums, and whether it reads as words.

/// A test of a secret's body, which is what follows its trigger or context.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Check {
    /// Anything but a row of `x`.
    #[default]
    Filled,
    Random,
    /// Not a stand-in such as `$TOKEN` or `password`.
    Literal,
    /// A password that a person may have chosen, where code could as well have a name or a word.
    Chosen,
    Crc32,
    Luhn,
    Ssn,
    /// No test: the armour says it all.
    Armour,
}

impl Check {
    pub(crate) const NAMES: [(&str, Self); 7] = [
        ("random", Self::Random),
        ("literal", Self::Literal),
        ("chosen", Self::Chosen),
        ("crc32", Self::Crc32),
        ("luhn", Self::Luhn),
        ("ssn", Self::Ssn),
        ("armour", Self::Armour),
    ];

    /// `delimited` says that the candidate is not part of a longer word.
    pub(crate) fn accepts(self, body: &[u8], delimited: bool) -> bool {
        match self {
            Self::Armour => true,
            // A token with one wrong letter is as good as leaked, so a bad sum alone does not clear it.
            Self::Crc32 if has_crc32(body) => true,
            _ if !delimited => false,
            Self::Filled | Self::Crc32 => !is_blanked(body),
            Self::Random => is_random(body),
            Self::Literal => !is_stand_in(body),
            Self::Chosen => is_chosen(body),
            Self::Luhn => has_luhn_digit(body),
            Self::Ssn => is_ssn(body),
        }
    }
}

fn is_blanked(body: &[u8]) -> bool {
    body.windows(8).any(|run| run.eq_ignore_ascii_case(b"xxxxxxxx"))
}

/// The last six letters are the CRC-32 of the rest, in base 62.
fn has_crc32(body: &[u8]) -> bool {
    const DIGITS: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let Some((payload, sum)) = body.split_last_chunk::<6>() else { return false };
    let shift = |crc: u32, _| (crc >> 1) ^ (0xedb8_8320 * (crc & 1));
    let crc = !payload.iter().fold(u32::MAX, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
    (0..).zip(sum.iter().rev()).all(|(place, &digit)| digit == DIGITS[(crc / 62u32.pow(place) % 62) as usize])
}

fn has_luhn_digit(body: &[u8]) -> bool {
    let digits = body.iter().rev().filter(|byte| byte.is_ascii_digit()).map(|byte| u32::from(byte - b'0'));
    let weigh = |(place, digit)| if place % 2 == 0 { digit } else { digit * 2 % 10 + digit / 5 };
    digits.enumerate().map(weigh).sum::<u32>() % 10 == 0
}

/// Leaves out the numbers that are never issued.
fn is_ssn(body: &[u8]) -> bool {
    let is_zero = |group: &[u8]| group.iter().all(|&digit| digit == b'0');
    !(body.starts_with(b"666") || body.starts_with(b"9") || body.split(|&byte| byte == b'-').any(is_zero))
}

fn is_stand_in(body: &[u8]) -> bool {
    const WORDS: &str = "access api auth bar baz credentials example foo here key my name oauth basic p pass passwd \
        password pw pwd redacted secret test the token user username value x your";
    let is_word = |word: &[u8]| {
        word.is_empty()
            || WORDS.split_ascii_whitespace().any(|known| word.eq_ignore_ascii_case(known.as_bytes()))
    };
    let is_variable =
        |name: &[u8]| name.iter().all(|&byte| byte.is_ascii_alphabetic() || b"_()".contains(&byte));
    let is_port = |rest: &&[u8]| rest.len() < body.len() && rest.iter().all(u8::is_ascii_digit);
    body.len() < 3
        || ["TOK_", "config.", "env.", "os.", "process.", "self.", "settings."].iter().any(|it| body.starts_with(it.as_bytes()))
        || matches!(body, [b'$' | b'%', name @ ..] if is_variable(name))
        || body.iter().all(|byte| b"xX*.".contains(byte))
        || body.split(|byte| b"-_.".contains(byte)).all(is_word)
        // In `host:80?to=me@example.org` there is no password.
        || body.split(|byte| b"?#,;".contains(byte)).next().filter(is_port).is_some()
}

/// It mixes letters with digits or symbols, and is no example, template, path or expression.
fn is_chosen(body: &[u8]) -> bool {
    const CODE: [&str; 13] =
        ["${", "$(", "{{", "{}", "%s", "%(", "->", "::", "://", "?.", "!.", "...", "[REDACTED:"];
    let Ok(text) = str::from_utf8(body) else { return false };
    let has_digit = text.contains(|letter: char| letter.is_ascii_digit());
    // Ruby's `@name`, and the `String!` of several languages, are not passwords.
    let has_symbol =
        text.trim_start_matches('@').trim_end_matches('!').contains(['!', '@', '#', '$', '%', '^', '&']);
    let is_name = || {
        text.contains(['.', '/', '[', '(', ':'])
            || text.starts_with("0x")
            || text
                .to_ascii_lowercase()
                .trim_end_matches(|it: char| it.is_ascii_digit())
                .ends_with("password")
            || text.contains('_')
                && !(text.ends_with(|it: char| it.is_ascii_digit()) && text.contains(char::is_lowercase))
    };
    // `secret123` is as much an example as `secret`, and so is the first value of `password=secret&next=1`.
    let stem = text.split('&').next().unwrap_or(text).trim_end_matches(|it: char| it.is_ascii_digit());
    (has_symbol || has_digit && !is_name())
        && text.is_ascii()
        && text.contains(char::is_alphabetic)
        && !text.starts_with(['$', '%', '<', '{', '[', '(', '/', '.', '~', '-', '&', '*', ':', '='])
        && !CODE.iter().any(|part| text.contains(part))
        && (stem.len() < 3 || !is_stand_in(stem.as_bytes()))
        && !is_blanked(body)
}

/// For each letter, those that commonly follow it in English words and in identifiers.
const FOLLOWERS: [&str; 26] = [
    "bcdgiklmnprstuvwy",
    "aeiloruy",
    "acehiklortu",
    "adeiorsu",
    "acdefglmnpqrstvwxy",
    "aefiloru",
    "aehilnors",
    "aeiot",
    "abcdefglmnoprstvz",
    "eos",
    "aeis",
    "adeilostuy",
    "abeimopu",
    "acdefgiknostuvy",
    "bcdfgiklmnoprstuvw",
    "aehiloprstu",
    "u",
    "acdegikmnorstuvy",
    "acehioprstuwy",
    "aehioprstuy",
    "abceilmnprst",
    "aei",
    "aehio",
    "pt",
    "ps",
    "e",
];

/// Whether this reads as generated rather than written. Character entropy cannot tell: a long
/// identifier has as much as a short key. But of the neighbouring pairs in a key about four in five
/// would be odd in a word, against one in four in an identifier.
fn is_random(body: &[u8]) -> bool {
    let (mut pairs, mut odd, mut counting) = (0, 0, 0);
    for (&first, &second) in body.iter().zip(body.iter().skip(1)) {
        counting += usize::from(second.wrapping_sub(first) <= 1);
        let is_odd = match (first, second) {
            (b'0'..=b'9', b'0'..=b'9') => continue,
            _ if !first.is_ascii_alphanumeric() || !second.is_ascii_alphanumeric() => continue,
            (b'0'..=b'9', _) | (_, b'0'..=b'9') | (b'a'..=b'z', b'A'..=b'Z') => true,
            _ => {
                let followers = FOLLOWERS[usize::from(first.to_ascii_lowercase() - b'a')];
                !followers.as_bytes().contains(&second.to_ascii_lowercase())
            }
        };
        pairs += 1;
        odd += usize::from(is_odd);
    }
    let mut seen = [false; 256];
    let distinct =
        body.iter().filter(|&&byte| !std::mem::replace(&mut seen[usize::from(byte)], true)).count();
    odd >= 4 && odd * 2 >= pairs && distinct >= 7 && counting * 4 < body.len() * 3 && !is_blanked(body)
}
