//! Stand-ins: what a program that loads a secret file gets in its place.

mod dotenv;
mod netrc;
mod settings;

use agentsh_base::path::basename;

pub use self::dotenv::{EXAMPLES, dotenv};
pub use self::netrc::netrc;
pub use self::settings::{settings, shell_secrets};
use crate::keywords;

pub const PLACEHOLDER: &str = "agentsh-placeholder";
/// The first line of the stand-in for a `.env` file.
pub const HEADER: &str =
    "# agentsh stand-in: this is not the real file, and its secret values are placeholders.\n";
/// A larger file has no stand-in.
pub const MAX_BYTES: u64 = 1 << 20;

/// These show, search, copy, pack or edit a file. What they got would be taken for the real thing.
const VIEWERS: &str = "7z 7za 7zr ack ag agentsh awk b2sum base32 base64 basenc bat batcat brotli bsdtar busybox \
    bzip2 cat cksum cmp code column comm coreutils cp cpio csplit cut dd delta diff diff3 ed egrep emacs expand fgrep \
    file fmt fold gawk git gitui gix gpg grep gzip hd head helix hexdump hg hx iconv install jj join jq lazygit less \
    lz4 mawk md5sum micro more mv nano nawk nl nvim od openssl paste patch pigz pr rclone restic rev rg rsync scp sd \
    sdiff sed sftp sha1sum sha224sum sha256sum sha384sum sha512sum shuf sl sort split strings sum svn tac tail tar \
    toybox ugrep unexpand uniq vi vim wc xargs xxd xz yq zip zstd";
const SECRET_WORDS: [&str; 14] = [
    "auth", "bearer", "cookie", "cred", "header", "key", "otp", "pass", "private", "pw", "salt", "secret",
    "sign", "token",
];

/// The value of a rule's `stand_in`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Dotenv,
    Settings,
    Netrc,
}

keywords!(Format, "format", [("dotenv", Self::Dotenv), ("settings", Self::Settings), ("netrc", Self::Netrc)]);

/// A file without its secrets.
#[derive(Default)]
pub struct StandIn {
    pub text: String,
    /// The credentials that were recognised, each with its name. More than these may have been left out.
    pub secrets: Vec<(String, String)>,
    /// Nothing was left out.
    pub is_whole: bool,
}

/// Whether this program handles a file as a file, and does not load settings from it.
pub fn is_viewer(program: &[u8]) -> bool {
    // As in `vim.basic` and `git-add`.
    let stem = basename(program).split(|byte| b".-".contains(byte)).next().unwrap_or_default();
    VIEWERS.split(' ').any(|name| name.as_bytes() == stem)
}

fn decode(content: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content))
}

fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase().replace("authoriz", "auth").replace("author", "");
    SECRET_WORDS.iter().any(|word| name.contains(word))
}

fn is_flag(value: &str) -> bool {
    ["true", "false", "yes", "no", "on", "off"].iter().any(|flag| flag.eq_ignore_ascii_case(value))
}

/// Whether some word in the text is as long and as mixed as a token.
fn has_random_word(text: &str) -> bool {
    text.split(|it: char| !it.is_ascii_alphanumeric()).any(|word| {
        let count = |is_kind: fn(&u8) -> bool| word.bytes().filter(is_kind).count();
        let (digits, capitals, small) =
            (count(u8::is_ascii_digit), count(u8::is_ascii_uppercase), count(u8::is_ascii_lowercase));
        word.len() >= 16 && (digits >= 2 && digits < word.len() || capitals.min(small) * 4 >= word.len())
    })
}

fn unquoted(text: &str) -> &str {
    let text = text.trim();
    ['"', '\'', '`']
        .into_iter()
        .find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
        .unwrap_or(text)
}
