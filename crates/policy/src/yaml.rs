//! YAML as people write it, for policies and configs alike.
//!
//! A lone value stands for a list of one, keywords ignore case, and every error names its line.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::str::FromStr;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::budget::BudgetBreach;

use crate::schema::Scalar;
use crate::{LoadError, ValueError, keywords};

/// Far above any hand-written file, and small enough to parse at once.
pub const MAX_FILE_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 64;
/// These two count what an alias stands for each time that it is used.
const MAX_VALUES: usize = 250_000;
const MAX_TEXT_BYTES: usize = 2 * MAX_FILE_BYTES;
/// Of aliases, and of anchors.
const MAX_ALIASES: usize = 50_000;
const MAX_MERGES: usize = 10_000;

pub fn check_size(file: &str, bytes: &[u8]) -> Result<(), LoadError> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(LoadError::new(file, None, "the file is larger than 4 MiB"));
    }
    Ok(())
}

pub fn parse<T: DeserializeOwned>(file: &str, bytes: &[u8]) -> Result<T, LoadError> {
    check_size(file, bytes)?;
    let text = decode(file, bytes)?;
    // Strict booleans keep the command `yes` a string; `Flag` accepts the other spellings.
    let mut options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    if let Some(budget) = &mut options.budget {
        budget.enforce_alias_anchor_ratio = false;
        (budget.max_depth, budget.max_nodes) = (MAX_DEPTH, MAX_VALUES);
        (budget.max_aliases, budget.max_anchors) = (MAX_ALIASES, MAX_ALIASES);
        (budget.max_total_scalar_bytes, budget.max_merge_keys) = (MAX_TEXT_BYTES, MAX_MERGES);
    }
    serde_saphyr::from_str_with_options(text.trim_start_matches('\u{feff}'), options).map_err(|error| {
        let line = error.location().map(|at| at.line()).filter(|&line| line > 0);
        LoadError::new(file, line.or(Some(1)), describe(&error))
    })
}

/// The text of a file that is in UTF-8, or in UTF-16 with its mark.
pub fn decode(file: &str, bytes: &[u8]) -> Result<String, LoadError> {
    let (text, encoding, is_faulty) = encoding_rs::UTF_8.decode(bytes);
    if is_faulty {
        let line =
            text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().matches('\n').count() + 1;
        let cause = format!("this line is not valid {}; save the file as UTF-8", encoding.name());
        return Err(LoadError::new(file, Some(line as u64), cause));
    }
    Ok(text.into_owned())
}

fn describe(error: &serde_saphyr::Error) -> String {
    if let serde_saphyr::Error::SerdeUnknownField { field, expected, .. } = error.original_error() {
        return ValueError::unknown("key", field, expected).to_string();
    }
    if let Some(excess) = error.budget_breach().and_then(excess) {
        return excess;
    }
    let text = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    match text.rsplit_once(" at line ").map_or(text.as_str(), |(cause, _)| cause) {
        // The scanner looks ahead through brackets, and so may meet a limit of its own first.
        "recursion limit exceeded" => too_deep(),
        cause => cause.to_owned(),
    }
}

fn too_deep() -> String {
    format!("lists and mappings nest more than {MAX_DEPTH} deep")
}

fn excess(breach: &BudgetBreach) -> Option<String> {
    let too_many = |most: usize, what: &str| format!("the file has more than {most} {what}");
    Some(match breach {
        BudgetBreach::Depth { .. } => too_deep(),
        BudgetBreach::Nodes { .. } => too_many(MAX_VALUES, "values, with its aliases written out"),
        BudgetBreach::ScalarBytes { .. } => {
            too_many(MAX_TEXT_BYTES >> 20, "MiB of text, with its aliases written out")
        }
        BudgetBreach::Aliases { .. } => too_many(MAX_ALIASES, "aliases"),
        BudgetBreach::Anchors { .. } => too_many(MAX_ALIASES, "anchors"),
        BudgetBreach::MergeKeys { .. } => too_many(MAX_MERGES, "merge keys"),
        _ => return None,
    })
}

/// Looks `word` up in a table of keywords, ignoring case.
pub fn keyword<T: Copy>(
    what: &'static str,
    word: &str,
    table: &[(&'static str, T)],
) -> Result<T, ValueError> {
    let found = table.iter().find(|(name, _)| name.eq_ignore_ascii_case(word.trim()));
    let unknown = || ValueError::unknown(what, word, &Vec::from_iter(table.iter().map(|&(name, _)| name)));
    found.map(|&(_, value)| value).ok_or_else(unknown)
}

/// A value, with the place where it is used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(from = "serde_saphyr::Spanned<T>")]
pub struct Spanned<T> {
    pub value: T,
    pub line: u64,
    pub column: u64,
}

impl<T> From<serde_saphyr::Spanned<T>> for Spanned<T> {
    fn from(found: serde_saphyr::Spanned<T>) -> Self {
        Self { line: found.referenced.line(), column: found.referenced.column(), value: found.value }
    }
}

/// Any value at all. It is read and dropped.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(transparent)]
pub struct Ignored(de::IgnoredAny);

/// A scalar, read through `T`'s [`FromStr`] whether or not it was quoted.
#[derive(Debug, Clone, Copy, Default)]
pub struct Word<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Word<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct WordVisitor<T>(PhantomData<T>);
        impl<T: FromStr<Err: Display>> Visitor<'_> for WordVisitor<T> {
            type Value = Word<T>;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a single value")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Word<T>, E> {
                text.parse().map(Word).map_err(E::custom)
            }
        }
        deserializer.deserialize_string(WordVisitor(PhantomData))
    }
}

/// A list, a lone value in place of one, or nothing.
#[derive(Debug, Clone)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

pub type Words<T> = List<Word<T>>;

impl<T> Words<T> {
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|word| &word.0)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::of_at_most(usize::MAX, "entries", deserializer)
    }
}

impl<'de, T: Deserialize<'de>> List<T> {
    /// For entries that are dear to make: it stops at the first one too many. `what` names them.
    pub fn of_at_most<D: Deserializer<'de>>(
        most: usize,
        what: &'static str,
        deserializer: D,
    ) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ListVisitor { most, what, entry: PhantomData }).map(List)
    }
}

struct ListVisitor<T> {
    most: usize,
    what: &'static str,
    entry: PhantomData<T>,
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = items.next_element()? {
            if entries.len() == self.most {
                return Err(de::Error::custom(format_args!(
                    "there are more than {} {}",
                    self.most, self.what
                )));
            }
            entries.push(entry);
        }
        Ok(entries)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Vec<T>, A::Error> {
        Ok(vec![T::deserialize(MapAccessDeserializer::new(map))?])
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![T::deserialize(text.into_deserializer())?])
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Vec<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Vec<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Vec<T>, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_unit<E: de::Error>(self) -> Result<Vec<T>, E> {
        Ok(Vec::new())
    }
}

/// A key that narrows a rule. One that is present is `Some`, even with nothing after its colon: a list whose
/// entries were all commented out must not read as "no restriction".
pub type Restriction<T> = Option<T>;

/// Declares mappings in which an unknown key is an error, and a list, a map or a flag may be left out.
macro_rules! mappings {
    ($($item:item)*) => {$(
        #[serde_with::apply(
            List => #[serde(default)], Words => #[serde(default)],
            BTreeMap => #[serde(default)], Word<Flag> => #[serde(default)],
            Restriction => #[serde(default, deserialize_with = "crate::yaml::present")],
        )]
        #[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        $item
    )*};
}
pub(crate) use mappings;

/// Declares sections of the config, in which an unknown key is an error and every key may be left out.
#[macro_export]
macro_rules! sections {
    ($($item:item)*) => {$(
        #[derive(Default, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        $item
    )*};
}

/// A key that other agentsh daemons act on. It loads here, and is named at start-up.
pub type Inert = Option<Spanned<Ignored>>;

/// The line of a key that is present.
pub fn line<T>(key: &Option<Spanned<T>>) -> Option<u64> {
    key.as_ref().map(|found| found.line)
}

/// Reads a [`Restriction`].
pub fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Flag(pub bool);

keywords!(
    Flag,
    "truth value",
    [("true", true), ("false", false), ("yes", true), ("no", false), ("on", true), ("off", false)],
    Flag
);

#[derive(Debug, Clone, Copy, Default)]
pub struct Count(pub u32);

impl FromStr for Count {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        word.trim()
            .parse()
            .map(Count)
            .map_err(|_| ValueError::malformed(word, "a whole number from 0 to 4294967295"))
    }
}

impl Scalar for Count {
    const PATTERN: &str = r"^\s*\+?[0-9]+\s*$";
}

impl Scalar for Span {
    const PATTERN: &str = r"^\s*(0|[0-9].*[^0-9\s])\s*$";
}

#[derive(Debug, Clone, Copy)]
pub struct Span(pub std::time::Duration);

impl FromStr for Span {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        // Keeps deadlines far from where clock arithmetic overflows.
        const CENTURY: u64 = 100 * 365 * 24 * 3600;
        match humantime::parse_duration(word.trim()) {
            Ok(duration) if duration.as_secs() <= CENTURY => Ok(Span(duration)),
            Ok(_) => Err(ValueError::unusable("", word, "is longer than 100 years")),
            Err(_) => Err(ValueError::malformed(word, "a duration such as 30s or 1h30m")),
        }
    }
}

/// A key with a short form (a word or a list) and a long one (a mapping).
#[derive(Debug, Clone)]
pub enum Either<S, L> {
    Short(S),
    Long(L),
}

impl<'de, S: Deserialize<'de>, L: Deserialize<'de>> Deserialize<'de> for Either<S, L> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct EitherVisitor<S, L>(PhantomData<(S, L)>);
        impl<'de, S: Deserialize<'de>, L: Deserialize<'de>> Visitor<'de> for EitherVisitor<S, L> {
            type Value = Either<S, L>;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a word, a list or a mapping")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                S::deserialize(text.into_deserializer()).map(Either::Short)
            }
            fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
                self.visit_str(&value.to_string())
            }
            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                S::deserialize(SeqAccessDeserializer::new(items)).map(Either::Short)
            }
            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                L::deserialize(MapAccessDeserializer::new(map)).map(Either::Long)
            }
        }
        deserializer.deserialize_any(EitherVisitor(PhantomData))
    }
}
