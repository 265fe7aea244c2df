//! The policies that ship inside the binary.

use std::borrow::Cow;

use crate::load::Source;

pub const DEFAULT: &str = "agent-default";
pub const NAMES: [&str; 5] = [DEFAULT, "dev-safe", "ci-strict", "agent-sandbox", "agent-disposable"];

/// The name and the text of each of these files in a folder of `policy/`.
macro_rules! embed {
    ($folder:literal: $($name:literal),*) => {
        [$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../policy/", $folder, $name, ".yml")))),*]
    };
}
pub(crate) use embed;

/// The presets, and the parts that they are put together from.
const EMBEDDED: &[(&str, &str)] = &embed!["":
    "agent-default", "dev-safe", "ci-strict", "agent-sandbox", "agent-disposable", "parts/guards", "parts/home",
    "parts/autorun", "parts/workspace", "parts/scratch", "parts/caches", "parts/packages", "parts/toolchains"
];

/// The name of each, with its whole text.
pub fn all() -> impl Iterator<Item = (&'static str, &'static str)> {
    EMBEDDED.iter().copied()
}

/// It comes without its `tests`, which close the file and which no session's start should pay for.
pub fn find(name: &str) -> Option<Source> {
    let (name, text) = all().find(|(known, _)| *known == name)?;
    let rules = text.split_once("\ntests:\n").map_or(text, |(rules, _)| rules);
    Some(Source { label: format!("preset:{name}"), text: Cow::Borrowed(rules.as_bytes()), built_in: true })
}
