//! `mcp_rules` in a policy, and `sandbox.mcp` in the config, as they are written.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::names::Pattern;
use crate::yaml::{Flag, Ignored, List, Restriction, Spanned, Word};
use crate::{ValueError, keywords};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ListKind {
    Allow,
    Deny,
    None,
}

keywords!(
    ListKind,
    "kind of list",
    [("allowlist", Self::Allow), ("denylist", Self::Deny), ("none", Self::None)]
);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnChange {
    Block,
    Alert,
    Allow,
}

keywords!(OnChange, "action", [("block", Self::Block), ("alert", Self::Alert), ("allow", Self::Allow)]);

/// A SHA-256, in lower-case hex.
#[derive(Debug, Clone)]
pub struct ContentHash(pub String);

crate::scalars!(ContentHash);

impl FromStr for ContentHash {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        let hex = word.trim().trim_start_matches("sha256:");
        let is_hash = hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash
            .then(|| Self(hex.to_ascii_lowercase()))
            .ok_or_else(|| ValueError::malformed(word, "64 hex digits"))
    }
}

crate::yaml::mappings! {
    #[derive(Clone)]
    pub struct McpServer {
        pub id: Spanned<Word<Pattern>>,
    }

    #[derive(Clone)]
    pub struct Tool {
        pub server: Option<Spanned<Word<Pattern>>>,
        pub tool: Option<Spanned<Word<Pattern>>>,
        pub content_hash: Option<Spanned<Word<ContentHash>>>,
    }

    #[derive(Clone)]
    pub struct PinningSection {
        pub enabled: Option<Word<Flag>>,
        pub on_change: Option<Word<OnChange>>,
        pub auto_trust_first: Option<Word<Flag>>,
        pin_binary: Option<Spanned<Word<Flag>>>,
    }

    #[derive(Clone)]
    pub struct McpSection {
        pub(super) enforce_policy: Option<Spanned<Word<Flag>>>,
        pub(super) fail_closed: Option<Spanned<Word<Flag>>>,
        pub(super) server_policy: Option<Spanned<Word<ListKind>>>,
        pub(super) tool_policy: Option<Spanned<Word<ListKind>>>,
        pub(super) allowed_servers: Restriction<Spanned<List<McpServer>>>,
        pub(super) denied_servers: List<McpServer>,
        pub(super) allowed_tools: Restriction<Spanned<List<Tool>>>,
        pub(super) denied_tools: List<Tool>,
        pub(super) version_pinning: Option<Spanned<PinningSection>>,

        servers: Option<Spanned<List<Ignored>>>,
        allowed_transports: Option<Spanned<List<Ignored>>>,
        sampling: Option<Spanned<List<Ignored>>>,
        output_inspection: Option<Spanned<Unbuilt>>,
        rate_limits: Option<Spanned<Unbuilt>>,
        cross_server: Option<Spanned<Unbuilt>>,
    }
}

/// A check that this build lacks. It loads only when it is switched off.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
struct Unbuilt {
    enabled: Option<Word<Flag>>,
}

impl McpSection {
    /// The name and line of the first key that asks for something we do not do.
    pub fn unenforced(&self) -> Option<(&'static str, u64)> {
        let filled = |list: &Option<Spanned<List<Ignored>>>| {
            list.as_ref().filter(|it| !it.value.0.is_empty()).map(|it| it.line)
        };
        let on = |check: &Option<Spanned<Unbuilt>>| {
            check.as_ref().filter(|it| it.value.enabled.is_none_or(|flag| flag.0.0)).map(|it| it.line)
        };
        let binary = self.version_pinning.as_ref().and_then(|it| it.value.pin_binary.as_ref());
        let hash = self.denied_tools.0.iter().find_map(|it| it.content_hash.as_ref());
        let asked = [
            ("servers", filled(&self.servers)),
            ("allowed_transports", filled(&self.allowed_transports)),
            ("sampling", filled(&self.sampling)),
            ("output_inspection", on(&self.output_inspection)),
            ("rate_limits", on(&self.rate_limits)),
            ("cross_server", on(&self.cross_server)),
            ("version_pinning.pin_binary", binary.filter(|it| it.value.0.0).map(|it| it.line)),
            ("denied_tools.content_hash", hash.map(|it| it.line)),
        ];
        asked.into_iter().find_map(|(key, line)| Some((key, line?)))
    }
}
