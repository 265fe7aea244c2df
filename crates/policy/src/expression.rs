//! A policy's regular expressions, compiled within limits.
//!
//! This is the engine of the `regex` crate, used directly because it tells how much memory it takes.

use regex_automata::meta::Regex;
use regex_automata::util::syntax;

use crate::{ValueError, allowance};

const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_COMPILED_BYTES: usize = 1 << 20;
const MAX_DEPTH: u32 = 250;
/// About what an expression takes beyond what the engine counts.
const OVERHEAD_BYTES: usize = 4 << 10;
/// Folding the case of a class such as `\p{Any}` takes as long as compiling much, and leaves little.
const FOLDED_CLASS_BYTES: usize = 128 << 10;

pub fn compile(text: &str, syntax: syntax::Config) -> Result<Regex, ValueError> {
    build(text, syntax).map_err(ValueError::within("regular expression", text))
}

fn build(text: &str, syntax: syntax::Config) -> Result<Regex, ValueError> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(ValueError::over("it is longer than", MAX_TEXT_BYTES >> 10, "KiB"));
    }
    allowance::spend_on_expressions(folded_classes(text, syntax) * FOLDED_CLASS_BYTES)?;
    let config = Regex::config().nfa_size_limit(Some(MAX_COMPILED_BYTES)).utf8_empty(syntax.get_utf8());
    let built = Regex::builder().configure(config).syntax(syntax.nest_limit(MAX_DEPTH)).build(text);
    let regex = built.map_err(|error| match (error.syntax_error(), error.size_limit()) {
        (Some(fault), _) => ValueError::syntax(
            fault.to_string().lines().last().unwrap_or_default().trim_start_matches("error: "),
        ),
        (_, Some(_)) => ValueError::over("it compiles to more than", MAX_COMPILED_BYTES >> 20, "MiB"),
        _ => ValueError::syntax(error),
    })?;
    allowance::spend_on_expressions(regex.memory_usage() + OVERHEAD_BYTES)?;
    Ok(regex)
}

/// No fewer than the classes whose case has to be folded.
fn folded_classes(text: &str, syntax: syntax::Config) -> usize {
    let sets = |wanted: char| {
        let is_among =
            |rest: &str| rest.chars().take_while(|it| "imsuxRU".contains(*it)).any(|it| it == wanted);
        text.split('?').skip(1).any(is_among)
    };
    if !((syntax.get_case_insensitive() || sets('i')) && (syntax.get_unicode() || sets('u'))) {
        return 0;
    }
    ["[", r"\p", r"\P", "&&", "--", "~~"].iter().map(|mark| text.matches(mark).count()).sum()
}
