//! The policies that ship inside the binary.

use std::borrow::Cow;

use crate::load::Source;

pub const DEFAULT: &str = "agent-default";
pub const NAMES: [&str; 4] = [DEFAULT, "dev-safe", "ci-strict", "agent-sandbox"];

macro_rules! embed {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../policy/", $name, ".yml")))),*] };
}

/// The presets, and the parts that they are put together from.
const EMBEDDED: [(&str, &str); 8] = embed![
    "agent-default",
    "dev-safe",
    "ci-strict",
    "agent-sandbox",
    "parts/guards",
    "parts/workspace",
    "parts/scratch",
    "parts/toolchains"
];

pub fn find(name: &str) -> Option<Source> {
    let (name, text) = EMBEDDED.iter().find(|(known, _)| *known == name)?;
    Some(Source { label: format!("preset:{name}"), text: Cow::Borrowed(text.as_bytes()), built_in: true })
}
