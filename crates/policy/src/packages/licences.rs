//! SPDX licence expressions, and the categories that a rule may name in place of licences.

/// Parentheses are the only nesting, so this bounds that too.
const MAX_TOKENS: usize = 128;
const MAX_BYTES: usize = 4096;

/// The first entry that an identifier starts with gives its category.
const CATEGORIES: [(&str, &str); 5] = [
    ("network-copyleft", "AGPL- SSPL- OSL- RPL- CPAL- EUPL-"),
    ("restricted", "BUSL- ELASTIC- FSL- POLYFORM- CC-BY-NC CC-BY-ND UNLICENSED"),
    ("strong-copyleft", "GPL- CC-BY-SA- GFDL- SLEEPYCAT CECILL-1 CECILL-2 QPL-"),
    ("weak-copyleft", "LGPL- MPL- EPL- CDDL- CPL- MS-RL CECILL-C OFL- APSL-"),
    (
        "permissive",
        "MIT APACHE- BSD- 0BSD ISC ZLIB UNLICENSE CC0- CC-BY- BSL- PSF- PYTHON- CNRI-PYTHON BLUEOAK- WTFPL UNICODE- \
         X11 NCSA HPND ARTISTIC-2 AFL- ZPL- UPL- POSTGRESQL OPENSSL CURL BZIP2- LIBPNG W3C MS-PL CDLA-PERMISSIVE-",
    ),
];
const UNKNOWN: &str = "unknown";

fn category(identifier: &str) -> &'static str {
    let upper = identifier.to_ascii_uppercase();
    let found = CATEGORIES.iter().find(|(_, starts)| starts.split(' ').any(|start| upper.starts_with(start)));
    found.map_or(UNKNOWN, |(name, _)| name)
}

/// `GPL-3.0`, `GPL-3.0+`, `GPL-3.0-only` and `GPL-3.0-or-later` all grant the same licence.
fn base(identifier: &str) -> &str {
    ["+", "-only", "-or-later"].iter().find_map(|end| identifier.strip_suffix(end)).unwrap_or(identifier)
}

/// Whether an entry of a rule's list names this licence or its category.
pub fn covers(entry: &str, identifier: &str) -> bool {
    let category = category(identifier);
    base(entry).eq_ignore_ascii_case(base(identifier))
        || entry.eq_ignore_ascii_case(category)
        || (entry.eq_ignore_ascii_case("copyleft") && category.ends_with("-copyleft"))
}

pub fn is_known(expression: &str) -> bool {
    can_be_met(expression, &|identifier| category(identifier) != UNKNOWN)
}

/// Whether the package can be used under licences that are all `acceptable`. What is not an
/// expression counts as one unknown licence.
pub fn can_be_met(expression: &str, acceptable: &dyn Fn(&str) -> bool) -> bool {
    if expression.len() > MAX_BYTES {
        return acceptable(UNKNOWN);
    }
    // Older crates write `MIT/Apache-2.0`.
    let spaced = expression.replace('(', " ( ").replace(')', " ) ").replace('/', " OR ");
    let tokens: Vec<&str> = spaced.split_whitespace().collect();
    let mut parser = SpdxParser { rest: &tokens, acceptable };
    let outcome = (tokens.len() <= MAX_TOKENS).then(|| parser.alternatives()).flatten();
    outcome.filter(|_| parser.rest.is_empty()).unwrap_or_else(|| acceptable(UNKNOWN))
}

struct SpdxParser<'a> {
    rest: &'a [&'a str],
    acceptable: &'a dyn Fn(&str) -> bool,
}

impl SpdxParser<'_> {
    fn take(&mut self, word: &str) -> bool {
        let is_next = self.rest.first().is_some_and(|next| next.eq_ignore_ascii_case(word));
        self.rest = &self.rest[usize::from(is_next)..];
        is_next
    }

    fn alternatives(&mut self) -> Option<bool> {
        let mut any = self.obligations()?;
        while self.take("OR") {
            any |= self.obligations()?;
        }
        Some(any)
    }

    fn obligations(&mut self) -> Option<bool> {
        let mut all = self.licence()?;
        while self.take("AND") {
            all &= self.licence()?;
        }
        Some(all)
    }

    fn licence(&mut self) -> Option<bool> {
        if self.take("(") {
            return self.alternatives().filter(|_| self.take(")"));
        }
        let identifier = self.rest.split_off_first()?;
        // An exception only ever grants more.
        if self.take("WITH") {
            self.rest.split_off_first()?;
        }
        Some((self.acceptable)(identifier))
    }
}
