//! Why a policy or a config, or one value in it, cannot be used.

use std::fmt::Display;

use crate::message::abridged;

/// A cause may quote a value of any length.
const MAX_CAUSE_BYTES: usize = 4096;
/// No keyword is like a longer word, and the comparison takes memory for each pair of letters.
const MAX_MISSPELT_BYTES: usize = 128;

/// A fault in a file, with the place where it is.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{file}{}: {cause}", line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct LoadError {
    pub file: String,
    pub line: Option<u64>,
    pub cause: String,
}

impl LoadError {
    pub fn new(file: &str, line: Option<u64>, cause: impl Display) -> Self {
        Self { file: file.to_owned(), line, cause: abridged(&cause.to_string(), MAX_CAUSE_BYTES) }
    }
}

/// A fault in one value or one rule. Whoever reads the file adds the place, as a [`LoadError`].
#[derive(Debug, Clone, thiserror::Error)]
pub enum ValueError {
    #[error("unknown {what} `{word}`; {}", advice(word, known))]
    Unknown { what: &'static str, word: String, known: Vec<String> },
    #[error("`{text}` is not {expected}")]
    Malformed { text: String, expected: &'static str },
    /// It is well formed, and `problem` says why it cannot stand here.
    #[error("{}", format!("{what}`{text}` {problem}").trim_end())]
    Unusable { what: &'static str, text: String, problem: &'static str },
    #[error("this build has no {what}`{word}`{advice}")]
    Unsupported { what: &'static str, word: String, advice: &'static str },
    #[error("bad {what} `{text}`: {cause}")]
    Within { what: &'static str, text: String, cause: Box<Self> },
    #[error("{excess} {limit} {unit}")]
    OverLimit { excess: &'static str, limit: usize, unit: &'static str },
    /// The rule of the format that it breaks.
    #[error("{0}")]
    Constraint(&'static str),
    /// What a library's parser said of it.
    #[error("{0}")]
    Syntax(String),
    #[error("the variable {0} is not set")]
    UnsetVariable(String),
    #[error("{0:?} cannot be set as an environment variable")]
    BadVariable(String),
    #[error("the environment has {size} {unit}, and the policy allows {limit}")]
    LargeEnvironment { size: usize, limit: usize, unit: &'static str },
    #[error("write its full name, such as `refs/heads/{0}`")]
    ShortRef(String),
    #[error("cannot read the policy {file}: {cause}")]
    UnreadablePolicy { file: String, cause: String },
    #[error(transparent)]
    Load(#[from] LoadError),
}

impl ValueError {
    pub fn unknown(what: &'static str, word: &str, known: &[&str]) -> Self {
        Self::Unknown {
            what,
            word: abridged(word, MAX_MISSPELT_BYTES),
            known: known.iter().map(|&it| it.to_owned()).collect(),
        }
    }

    pub fn malformed(text: &str, expected: &'static str) -> Self {
        Self::Malformed { text: text.to_owned(), expected }
    }

    pub fn unusable(what: &'static str, text: &str, problem: &'static str) -> Self {
        Self::Unusable { what, text: text.to_owned(), problem }
    }

    pub fn unsupported(what: &'static str, word: &str, advice: &'static str) -> Self {
        Self::Unsupported { what, word: word.to_owned(), advice }
    }

    pub fn over(excess: &'static str, limit: usize, unit: &'static str) -> Self {
        Self::OverLimit { excess, limit, unit }
    }

    pub fn syntax(cause: impl Display) -> Self {
        Self::Syntax(cause.to_string())
    }

    /// For `map_err`: names the value of which this fault is a part.
    pub fn within(what: &'static str, text: &str) -> impl Fn(Self) -> Self {
        move |cause| Self::Within { what, text: text.to_owned(), cause: Box::new(cause) }
    }
}

impl From<&'static str> for ValueError {
    fn from(constraint: &'static str) -> Self {
        Self::Constraint(constraint)
    }
}

/// The one of `known` that `word` is most likely a misspelling of.
pub fn correction<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let word = abridged(word, MAX_MISSPELT_BYTES).to_lowercase();
    let distance = |candidate: &&str| strsim::damerau_levenshtein(&word, &candidate.to_lowercase());
    known.iter().copied().min_by_key(distance).filter(|best| distance(best) <= 1 + word.len() / 4)
}

fn advice(word: &str, known: &[String]) -> String {
    match correction(word, &Vec::from_iter(known.iter().map(String::as_str))) {
        Some(best) => format!("did you mean `{best}`?"),
        None => format!("expected one of: {}", known.join(", ")),
    }
}
