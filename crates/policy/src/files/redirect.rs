//! `redirect`: a path stands for one in another folder.

use agentsh_base::path::basename;

use super::{Actor, FileRules, Ops};
use crate::ValueError;
use crate::load::Context;
use crate::paths::{self};
use crate::rule::Rule;

#[derive(Debug)]
pub(super) struct FileRedirect {
    pub folder: Vec<u8>,
    preserves_tree: bool,
}

impl FileRedirect {
    pub fn compile(folder: &str, preserves_tree: bool, context: &Context<'_>) -> Result<Self, ValueError> {
        // The last is the resolved one, where the folder is reached through a symlink.
        let patterns = paths::compile_place(folder, context)?;
        match patterns.last().map(|pattern| pattern.split()) {
            Some((resolved, [])) if !folder.replace("${", "").contains('{') => {
                Ok(Self { folder: resolved, preserves_tree })
            }
            _ => Err(ValueError::unusable("`redirect_to` must be one folder, and ", folder, "is a pattern")),
        }
    }
}

impl FileRules {
    /// Where any of `ops` on `path` goes instead, and by which rule.
    pub fn redirect(&self, path: &[u8], ops: Ops, actor: &dyn Actor) -> Option<(&Rule, Vec<u8>)> {
        let found = self.find(path, actor, &|it| it.ops.intersects(ops))?;
        let FileRedirect { folder, preserves_tree } = found.redirect.as_ref()?;
        let rest = if *preserves_tree { path.strip_prefix(b"/")? } else { basename(path) };
        Some((&found.rule, [folder.strip_suffix(b"/").unwrap_or(folder), b"/", rest].concat()))
    }
}
