//! Limits on what is in a lock file. Its size is too loose a bound, since a parser may take a kilobyte
//! to hold what two bytes say.

use toml_parser::lexer::TokenKind;

use crate::LockError;

const MAX_PACKAGES: usize = 100_000;
const MAX_TOKENS: usize = 4_000_000;
const MAX_TABLES: usize = 250_000;

/// The parsers' own limits, which cannot be set.
pub const JSON_DEPTH: usize = 127;
pub const TOML_DEPTH: usize = 80;

/// A parser that reads by lines asks as it goes.
pub fn check_count(packages: usize) -> Result<(), LockError> {
    if packages > MAX_PACKAGES {
        return Err(LockError::OverLimit("it lists more than", MAX_PACKAGES, "packages"));
    }
    Ok(())
}

/// Every value comes after one of these marks.
pub fn check_json(text: &str) -> Result<(), LockError> {
    check_tokens(
        text.bytes()
            .filter(|byte| matches!(byte, b',' | b':' | b'{' | b'['))
            .map(|mark| matches!(mark, b'{' | b'[')),
    )
}

/// Each dot of a key makes a table.
pub fn check_toml(text: &str) -> Result<(), LockError> {
    let opens =
        |kind| matches!(kind, TokenKind::Dot | TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket);
    check_tokens(toml_parser::Source::new(text).lex().map(|token| opens(token.kind())))
}

/// For each token, whether it opens a table or a list.
fn check_tokens(tokens: impl Iterator<Item = bool>) -> Result<(), LockError> {
    let mut tables = 0;
    for (before, opens) in tokens.enumerate() {
        tables += usize::from(opens);
        if tables > MAX_TABLES {
            return Err(LockError::OverLimit("it has more than", MAX_TABLES, "tables and lists"));
        }
        if before == MAX_TOKENS {
            return Err(LockError::OverLimit("it has more than", MAX_TOKENS, "tokens"));
        }
    }
    Ok(())
}

/// The parser's own `cause` may quote the file, so only a limit on depth is passed on.
pub fn invalid(line: usize, cause: &str, deepest: usize) -> LockError {
    if ["recursion limit", "cannot recurse"].iter().any(|start| cause.starts_with(start)) {
        return LockError::TooDeep { line, deepest };
    }
    LockError::InvalidLine(line)
}
