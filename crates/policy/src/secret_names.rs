//! Tells from a variable's name, in any case, whether it holds a secret.

use agentsh_base::text::is_in;

/// A word that ends in one of these is telling too, as `PGPASSWORD` and `authToken` are.
const ENDINGS: &str =
    "ACCESSKEY APIKEY CREDENTIAL CREDENTIALS PASSPHRASE PASSWD PASSWORD PRIVATEKEY SECRET SECRETKEY TOKEN";
const WORDS: &str = "AUTH AUTHORIZATION BEARER COOKIE CREDS DSN JWT KEY KEYS MNEMONIC PASS PAT PEPPER PW PWD SALT SECRETS SSHPASS WEBHOOK";
/// These may follow the telling word. They say which secret it is, or how it is written.
const SUFFIXES: &str =
    "B64 BASE BASE64 CONTENT DATA DEV HEX JSON LIVE NEW OLD PEM PROD PRODUCTION STAGING TEST VALUE";
/// A last word that makes it a setting about a secret.
const SETTINGS: &str = "ADDR ADDRESS ALIAS ARN COMMAND CMD DIR DOMAIN EMAIL ENDPOINT FILE FINGERPRINT HELPER HOST ID IDS \
    METHOD MODEL NAME PATH PREFIX PROVIDER REF REGION SHA SHA256 SOCK SOCKET TYPE URI URL USER USERNAME VERSION";
/// Before `KEY` or `TOKEN`, these mean something else by it.
const OTHER_MEANINGS: &str = "BOS CACHE CLS EOS FOREIGN GPG HOST HOT IDEMPOTENCY LEADER MASK MAX META MOD OBJECT PAD PARTITION \
    PREFIX PRIMARY PUB PUBLIC PUBLISHABLE ROUTING SEP SITE SORT STOP UNK";

fn is_telling(word: &str) -> bool {
    is_in(WORDS, word) || ENDINGS.split_ascii_whitespace().any(|ending| word.ends_with(ending))
}

/// In upper case, and without the digits that end each. `stripeKey2` is `STRIPE` and `KEY`.
fn words(name: &[u8]) -> Vec<String> {
    let goes_on = |last: &u8, next: &u8| {
        last.is_ascii_alphanumeric()
            && next.is_ascii_alphanumeric()
            && !(last.is_ascii_lowercase() && next.is_ascii_uppercase())
    };
    let word = |letters: &[u8]| String::from_utf8_lossy(letters).to_ascii_uppercase();
    let words = name.chunk_by(goes_on).filter(|letters| letters[0].is_ascii_alphabetic()).map(word);
    words
        .map(|word| {
            if word.ends_with("64") || word == "SHA256" {
                word
            } else {
                word.trim_end_matches(|it: char| it.is_ascii_digit()).to_owned()
            }
        })
        .collect()
}

/// With no `value`, whether the name alone says so.
pub(crate) fn is_secret(name: &[u8], value: Option<&[u8]>) -> bool {
    if name == b"PWD" || name.starts_with(b"GIT_CONFIG_") || value.is_some_and(is_setting) {
        return false;
    }
    let words = words(name);
    let mut words: Vec<&str> = words.iter().map(String::as_str).collect();
    while words.pop_if(|last| *last == "V" || is_in(SUFFIXES, last)).is_some() {}
    match words[..] {
        [.., "WEBHOOK", "URL"] | [.., "CONNECTION", "STRING"] | [.., "SEED", "PHRASE"] => {
            value.is_none_or(|value| {
                value.split(|byte| b"/=".contains(byte)).any(is_opaque) || words.contains(&"SEED")
            })
        }
        // The keys of unlocked password managers, and logins that may be short.
        ["BW" | "OP", "SESSION", ..] | ["REDISCLI", "AUTH"] | ["NPM", "CONFIG", .., "AUTH"] => true,
        [.., before, "KEY" | "KEYS" | "TOKEN"] if is_in(OTHER_MEANINGS, before) => false,
        // Build tools put these in the page that they make.
        [.., "KEY"] if words.contains(&"PUBLIC") => false,
        // These name a list or a place as often as a secret.
        [.., "AUTH" | "DSN" | "KEYS" | "SECRETS"] | [.., "PROJECT", "KEY"] => value
            .is_none_or(|value| value.split(|byte| b"/@,".contains(byte)).any(is_opaque) || is_login(value)),
        [.., last] if is_telling(last) => true,
        [.., last] if is_in(SETTINGS, last) => false,
        _ => words.iter().any(|word| is_telling(word)) && value.is_some_and(is_opaque),
    }
}

/// A flag, a small number or a path.
fn is_setting(value: &[u8]) -> bool {
    let is_path = [&b"/"[..], b"~/", b"./", b"../"].iter().any(|start| value.starts_with(start))
        && !value.iter().any(|byte| b"+=".contains(byte))
        // One base64 key in 64 begins with a slash.
        && (value.len() < 20 || value.iter().filter(|byte| byte.is_ascii_uppercase()).count() * 5 < value.len());
    is_path
        || value.len() < 4
        || ["auto", "disabled", "enabled", "false", "none", "null", "true"]
            .iter()
            .any(|word| value.eq_ignore_ascii_case(word.as_bytes()))
}

/// It has the length and the mix of something generated.
fn is_opaque(value: &[u8]) -> bool {
    value.len() >= 16
        && !value.contains(&b' ')
        && value.iter().any(u8::is_ascii_alphabetic)
        && value.iter().any(u8::is_ascii_digit)
}

/// `user:password`, and not a URL or an address with its port.
fn is_login(value: &[u8]) -> bool {
    let mut parts = value.splitn(2, |&byte| byte == b':').skip(1);
    parts.next().is_some_and(|rest| !rest.starts_with(b"/") && !rest.iter().all(u8::is_ascii_digit))
}
