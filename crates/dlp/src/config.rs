//! The `dlp` section of the config.

use std::str::FromStr;
use std::sync::Arc;

use agentsh_policy::yaml::{Flag, List, Word, Words};
use agentsh_policy::{ValueError, keywords};
use regex_automata::MatchKind;
use regex_syntax::hir::literal::{Extractor, Literal};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::detectors::{self, Detector};
use crate::index::GRAM;
use crate::pattern::{self, Pattern, Runner};
use crate::redactor::Scope;
use crate::rule::{Haystack, ScanResult};

const MAX_PATTERNS: usize = 256;
const MAX_PATTERN_BYTES: usize = 4096;
const MAX_TRIGGERS: usize = 64;
const MAX_PUBLIC_PREFIX: usize = 12;
pub(crate) const MAX_KIND_CHARS: usize = 64;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(from = "Option<DlpSection>")]
#[schemars(with = "Option<DlpSection>")]
pub struct DlpConfig {
    pub mode: DlpMode,
    pub outbound: Outbound,
    pub custom_patterns: Vec<CustomPattern>,
    /// Whether the personal data in `patterns` is masked in output too, not only in requests.
    pub personal_data_in_output: bool,
    patterns: Patterns,
    ignore: Vec<&'static str>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum DlpMode {
    #[default]
    Redact,
    /// The marker is a keyed hash: equal secrets get equal markers while this process lives.
    Tokenize,
    Disabled,
}

/// What the proxy does about a secret in a request that it can read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Outbound {
    /// A request to a model is masked. Any other passes as it is, unless the secret has no business there.
    #[default]
    Redact,
    Deny,
    Audit,
}

keywords!(
    DlpMode,
    "DLP mode",
    [("redact", Self::Redact), ("tokenize", Self::Tokenize), ("disabled", Self::Disabled)]
);

keywords!(
    Outbound,
    "outbound action",
    [("redact", Self::Redact), ("deny", Self::Deny), ("audit", Self::Audit)]
);

impl DlpConfig {
    pub(crate) fn wants(&self, detector: &Detector, scope: Scope) -> bool {
        let Patterns { email, phone, credit_card, ssn, api_keys } = self.patterns;
        let personal =
            |flag: Word<Flag>| flag.0.0 && (scope == Scope::Outbound || self.personal_data_in_output);
        let chosen = match detector.kind {
            "email" => personal(email),
            "phone" => personal(phone),
            "credit_card" => personal(credit_card),
            "ssn" => personal(ssn),
            _ => scope != Scope::Outbound || api_keys.is_none_or(|flag| flag.0.0),
        };
        chosen
            && detector.is_for_command_lines == (scope == Scope::CommandLine)
            && !self.ignores(detector.kind)
    }

    pub(crate) fn ignores(&self, kind: &str) -> bool {
        self.ignore.contains(&kind)
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct DlpSection {
    mode: Word<DlpMode>,
    outbound: Word<Outbound>,
    patterns: Patterns,
    personal_data_in_output: Word<Flag>,
    #[serde(deserialize_with = "custom_patterns")]
    custom_patterns: List<CustomEntry>,
    ignore: Words<BuiltInKind>,
}

fn custom_patterns<'de, D: Deserializer<'de>>(deserializer: D) -> Result<List<CustomEntry>, D::Error> {
    List::of_at_most(MAX_PATTERNS, "custom patterns", deserializer)
}

#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("patternProperties" = { "^api_key$": {} }))]
struct Patterns {
    email: Word<Flag>,
    phone: Word<Flag>,
    credit_card: Word<Flag>,
    ssn: Word<Flag>,
    /// The TypeScript SDK's defaults for Sprites have the singular.
    #[serde(alias = "api_key")]
    api_keys: Option<Word<Flag>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CustomEntry {
    name: String,
    display: Option<String>,
    regex: Word<UserRegex>,
}

struct BuiltInKind(&'static str);

agentsh_policy::scalars!(BuiltInKind, UserRegex);

impl FromStr for BuiltInKind {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        let kinds = detectors::kinds();
        kinds
            .iter()
            .find(|&&kind| kind == word)
            .map(|kind| Self(kind))
            .ok_or_else(|| ValueError::unknown("kind", word, &kinds))
    }
}

impl From<Option<DlpSection>> for DlpConfig {
    fn from(section: Option<DlpSection>) -> Self {
        let section = section.unwrap_or_default();
        let custom = |CustomEntry { name, display, regex }| {
            CustomPattern::named(&display.filter(|display| !display.is_empty()).unwrap_or(name), regex.0)
        };
        Self {
            mode: section.mode.0,
            outbound: section.outbound.0,
            custom_patterns: section.custom_patterns.0.into_iter().map(custom).collect(),
            personal_data_in_output: section.personal_data_in_output.0.0,
            patterns: section.patterns,
            ignore: section.ignore.values().map(|kind| kind.0).collect(),
        }
    }
}

/// `name` as it can stand in a marker without breaking the JSON or the terminal around it.
pub(crate) fn kind_from(name: &str) -> Arc<str> {
    let safe = |letter: char| if letter.is_alphanumeric() || "-. ".contains(letter) { letter } else { '_' };
    name.chars().take(MAX_KIND_CHARS).map(safe).collect::<String>().into()
}

/// A user's regular expression. All that it matches is masked.
#[derive(Clone, derive_more::Debug)]
#[debug("CustomPattern({kind:?})")] // Leaves out the expression, which may spell a secret.
pub struct CustomPattern {
    kind: Arc<str>,
    expression: Arc<UserRegex>,
}

struct UserRegex {
    pattern: Pattern,
    triggers: Vec<Literal>,
}

impl FromStr for UserRegex {
    type Err = ValueError;

    fn from_str(source: &str) -> Result<Self, ValueError> {
        let refuse =
            |cause: ValueError| ValueError::syntax(format_args!("the pattern cannot be used: {cause}"));
        if source.len() > MAX_PATTERN_BYTES {
            return Err(refuse(ValueError::over("it is longer than", MAX_PATTERN_BYTES, "bytes")));
        }
        let hir = pattern::parse(source).map_err(refuse)?;
        if hir.properties().minimum_len() == Some(0) {
            return Err(refuse("it matches the empty string".into()));
        }
        let pattern = Pattern::new(&hir, MatchKind::LeftmostFirst).map_err(refuse)?;
        // A class of two is a letter in either case. A larger one is part of the secret.
        let prefixes =
            Extractor::new().limit_class(2).limit_repeat(1).limit_total(MAX_TRIGGERS).extract(&hir);
        let usable = prefixes.literals().filter(|all| all.iter().all(|literal| literal.len() >= GRAM));
        Ok(Self { pattern, triggers: usable.unwrap_or_default().to_vec() })
    }
}

impl CustomPattern {
    pub fn new(kind: &str, regex: &str) -> Result<Self, ValueError> {
        Ok(Self::named(kind, regex.parse()?))
    }

    fn named(kind: &str, expression: UserRegex) -> Self {
        Self { kind: kind_from(kind), expression: Arc::new(expression) }
    }

    pub fn kind(&self) -> &str {
        &self.kind
    }

    pub(crate) fn pattern(&self) -> &Pattern {
        &self.expression.pattern
    }

    pub(crate) fn triggers(&self) -> &[Literal] {
        &self.expression.triggers
    }

    pub(crate) fn at_trigger<'a, 'b: 'a>(
        &self,
        number: usize,
        haystack: Haystack,
        runner: impl FnOnce() -> &'a mut Runner<'b>,
    ) -> ScanResult {
        let trigger = &self.triggers()[number];
        if !haystack.text[haystack.at..].iter().zip(trigger.as_bytes()).all(|(seen, wanted)| seen == wanted) {
            return ScanResult::Clean;
        }
        // A literal that is the whole pattern is the secret, not a prefix of one.
        Self::judge(
            runner(),
            haystack,
            if trigger.is_exact() { 0 } else { trigger.len().min(MAX_PUBLIC_PREFIX) },
        )
    }

    pub(crate) fn judge(runner: &mut Runner, haystack: Haystack, public: usize) -> ScanResult {
        let run = runner.run(haystack.text, haystack.at, haystack.complete);
        match (run.open, run.end) {
            (true, None) => haystack.undecided(haystack.at, haystack.at + public),
            (true, Some(_)) => ScanResult::Undecided { start: haystack.at, harmless: false },
            (false, Some(end)) => ScanResult::Secret(haystack.at..end),
            (false, None) => ScanResult::Clean,
        }
    }
}
