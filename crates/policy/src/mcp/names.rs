//! The names of MCP servers and tools. An agent joins the two into one name for the model, and replaces the
//! characters that its API does not take. So case is ignored, and all punctuation counts as `_`.

use std::str::FromStr;

use crate::ValueError;
use crate::glob::{GlobToken, Wildcard, expand_braces};

/// No API takes a name with so many places where it could be split.
const MAX_SPLITS: usize = 128;

fn fold(name: &str, kept: &[char]) -> String {
    let is_kept = |it: char| it.is_ascii_alphanumeric() || kept.contains(&it);
    name.chars().map(|it| if is_kept(it) { it.to_ascii_lowercase() } else { '_' }).collect()
}

#[derive(Debug, Clone)]
pub struct Pattern(Vec<Wildcard>);

crate::scalars!(Pattern);

impl FromStr for Pattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if text.trim().is_empty() || text.contains('[') {
            return Err(ValueError::malformed(text, "a name, or a pattern with `*`, `?` and braces"));
        }
        let parse = |text: &String| Wildcard::parse(fold(text, &['*', '?']).as_bytes());
        expand_braces(text.trim())?.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }
}

impl Pattern {
    pub(super) fn any() -> Self {
        Self(Vec::from_iter(Wildcard::parse(b"*")))
    }

    pub(super) fn is_any(&self) -> bool {
        self.0.iter().any(Wildcard::matches_everything)
    }

    pub(super) fn matches(&self, name: &str) -> bool {
        let name = fold(name, &[]);
        self.0.iter().any(|it| it.matches(name.as_bytes()))
    }

    /// Whether it spells `name` out, with no wildcard.
    pub(super) fn names(&self, name: &str) -> bool {
        self.0.iter().any(|it| it.literal().is_some_and(|literal| literal == fold(name, &[]).as_bytes()))
    }

    pub(super) fn examples(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|it| String::from_utf8_lossy(&it.example()).into_owned())
    }

    /// As a regular expression in which `any` stands for one character of a wildcard.
    pub(super) fn expression(&self, any: &str) -> String {
        let piece = |token: &GlobToken| match token {
            GlobToken::Byte(byte) => char::from(*byte).to_string(),
            GlobToken::AnyRun => format!("{any}*"),
            _ => any.to_owned(),
        };
        let alternatives: Vec<String> =
            self.0.iter().map(|it| it.tokens().iter().map(piece).collect()).collect();
        format!("(?:{})", alternatives.join("|"))
    }
}

/// A tool of an MCP server. It is written as `SERVER/TOOL`, in tests and in the log.
#[derive(Debug, Clone, PartialEq, Eq, derive_more::Display)]
#[display("{server}/{tool}")]
pub struct ToolName {
    pub server: String,
    pub tool: String,
    /// The other servers and tools that the model's name for it could stand for.
    pub(super) others: Vec<(String, String)>,
}

impl ToolName {
    pub fn new(server: &str, tool: &str) -> Self {
        Self { server: server.to_owned(), tool: tool.to_owned(), others: Vec::new() }
    }

    /// Reads `mcp__SERVER__TOOL`, or Gemini CLI's `mcp_SERVER_TOOL`. `None` for an agent's own tool.
    pub fn from_model(name: &str) -> Option<Self> {
        let (separator, rest) = [("__", "mcp__"), ("_", "mcp_")]
            .into_iter()
            .find_map(|it| Some((it.0, name.strip_prefix(it.1)?)))?;
        let splits = |text: &str| {
            let places =
                (1..text.len()).filter(|&at| text.as_bytes()[at..].starts_with(separator.as_bytes()));
            let split = |at: usize| (text[..at].to_owned(), text[at + separator.len()..].to_owned());
            places.take(MAX_SPLITS).map(split).collect::<Vec<_>>()
        };
        let mut others = splits(rest);
        // Gemini CLI does not repeat the prefix for a server whose own name begins with it.
        others.extend(if separator == "_" { splits(name) } else { Vec::new() });
        let (server, tool) =
            if others.is_empty() { (rest.to_owned(), String::new()) } else { others.remove(0) };
        Some(Self { server, tool, others })
    }
}

impl FromStr for ToolName {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let parts = text.trim().split_once(['/', ' ']).filter(|it| !it.0.is_empty() && !it.1.is_empty());
        let name =
            parts.map(|(server, tool)| Self::new(server, tool)).or_else(|| Self::from_model(text.trim()));
        name.ok_or_else(|| ValueError::malformed(text, "an MCP tool such as SERVER/TOOL"))
    }
}
