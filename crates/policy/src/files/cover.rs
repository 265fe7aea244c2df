//! How much of a tree each file rule speaks of, for a layer that can only grant whole trees.

use agentsh_base::path::components;

use super::{Anyone, FileRules, Ops, Unjudged};
use crate::paths::{PathPattern, Segment};
use crate::rule::Rule;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cover {
    Nothing,
    /// Names at any depth, as `**/.env` has them.
    Scattered,
    /// Places that lie a known number of folders down.
    Part,
    Whole,
}

#[derive(Debug, Clone, Copy)]
pub struct Claim<'a> {
    pub rule: &'a Rule,
    pub ops: Ops,
    pub cover: Cover,
    /// What its `except` takes out again.
    pub except: Cover,
    /// It grants something to certain programs only, or for certain files.
    pub is_favour: bool,
}

fn cover(PathPattern(segments): &PathPattern, path: &[u8]) -> Cover {
    let mut names = components(path);
    for (index, segment) in segments.iter().enumerate() {
        match (segment, names.next()) {
            (Segment::AnyDepth, _) if index + 1 == segments.len() => return Cover::Whole,
            (Segment::AnyDepth, _) => return Cover::Scattered,
            (_, None) => return Cover::Part,
            (Segment::Literal(literal), Some(name)) if literal == name => {}
            (Segment::Wild(wildcard), Some(name)) if wildcard.matches(name) => {}
            _ => return Cover::Nothing,
        }
    }
    if names.next().is_none() { Cover::Part } else { Cover::Nothing }
}

impl FileRules {
    /// The rules that speak of anything at or beneath `path`, in the order they apply.
    pub fn claims(&self, path: &[u8]) -> Vec<Claim<'_>> {
        let most = |patterns: &[PathPattern]| {
            patterns.iter().map(|pattern| cover(pattern, path)).max().unwrap_or(Cover::Nothing)
        };
        let claims = self.rules.iter().map(|it| Claim {
            rule: &it.rule,
            ops: it.ops,
            cover: most(&it.patterns),
            except: most(&it.exceptions),
            is_favour: !it.binds(&Unjudged(&Anyone)) || (it.condition.is_some() && it.rule.permits()),
        });
        claims.filter(|claim| claim.cover != Cover::Nothing && claim.except != Cover::Whole).collect()
    }
}
