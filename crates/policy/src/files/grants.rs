//! `granted_to`: rules for one process, which the programs that it starts do not inherit.

use std::str::FromStr;

use super::Actor;
use crate::ValueError;
use crate::schema::Scalar;

#[derive(Debug, Clone, Copy)]
pub struct Grantee(pub &'static str);

impl FromStr for Grantee {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        let known = Self::keywords().into_iter().find(|name| name.eq_ignore_ascii_case(word));
        known.map(Self).ok_or_else(|| ValueError::unknown("grant", word, &Self::keywords()))
    }
}

impl Scalar for Grantee {
    fn keywords() -> Vec<&'static str> {
        [&[crate::agents::GRANT][..], &crate::clients::GRANTS].concat()
    }
}

impl super::FileRules {
    /// Whether some rule allows this program what it may not allow others.
    pub fn favours(&self, program: &[u8]) -> bool {
        self.rules
            .iter()
            .any(|it| it.rule.permits() && it.programs.as_ref().is_some_and(|it| it.contains(program)))
    }
}

/// A process as it would be without its grant.
pub(super) struct Ungranted<'a>(pub &'a dyn Actor);

impl Actor for Ungranted<'_> {
    fn program(&self) -> Option<&[u8]> {
        self.0.program()
    }

    fn is_favoured(&self) -> bool {
        self.0.is_favoured()
    }
}
