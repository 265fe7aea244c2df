//! A match, for a caller that judges a text and does not change it.

use std::ops::Range;

/// One rule's match in a text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Detection {
    pub kind: String,
    pub at: Range<usize>,
    /// It is a hidden variable's value or a credential, and not merely shaped like a secret.
    pub is_known: bool,
    /// Ordinary requests carry such things to any host: a session token, a password, an address.
    pub is_generic: bool,
    /// The built-in kind, if it is one, also where a custom pattern matched the same text.
    pub(crate) built_in: Option<&'static str>,
}

impl Detection {
    /// Whether `host` belongs to the vendor that issues tokens of this kind.
    pub fn is_vendor(&self, host: &str) -> bool {
        let covers = |domain: &str| {
            host.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        vendors().any(|(kinds, mut domains)| {
            kinds.split(',').any(|kind| Some(kind) == self.built_in) && domains.any(covers)
        })
    }
}

/// Each line of `vendors.txt`: kinds with commas between them, and their vendor's domains.
pub fn vendors() -> impl Iterator<Item = (&'static str, impl Iterator<Item = &'static str>)> {
    include_str!("../vendors.txt").lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let mut words = line.split_ascii_whitespace();
        Some((words.next()?, words))
    })
}
