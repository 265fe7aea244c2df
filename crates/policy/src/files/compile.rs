//! Builds the file rules: our own protections, the policy's rules, then what programs need to start.

use std::sync::{Arc, OnceLock};

use super::changes::{CHANGING, Changes};
use super::secrets::SecretFiles;
use super::{Condition, FileRedirect, FileRule, FileRules, Ops, PatternRef, Whose};
use crate::load::{Compiler, Context};
use crate::paths::{self, PathPattern, Segment};
use crate::rule::{Decision, Notice, Rule};
use crate::tree::PathTree;
use crate::yaml::Words;
use crate::{LoadError, ValueError, document};

/// Writing here would let a root session freeze the daemon or have the kernel run a program.
const KERNEL_CONTROLS: [&str; 4] = ["/sys", "/proc/sys", "/proc/sysrq-trigger", "/proc/kcore"];

/// The trash of each mount, whoever's it is.
const TRASH_FOLDERS: &[u8] = b"/**/.agentsh_trash*/**";

impl FileRules {
    pub(crate) fn compile(compiler: &mut Compiler<'_>) -> Result<Self, LoadError> {
        let mut rules = self_protection(compiler);
        let section = ("file_rules", [Decision::SoftDelete, Decision::Redirect].as_slice());
        rules.extend(compiler.section(section, |document| &document.file_rules, compile_rule)?);

        let default = compiler.default(|defaults| defaults.file);
        super::essentials::add(&mut rules, default, compiler.context)
            .map_err(|cause| LoadError::new(compiler.file, None, cause))?;

        let mut compiled = Self {
            rules: Vec::new(),
            index: PathTree::default(),
            above_protected: PathTree::default(),
            granted_roots: PathTree::default(),
            kept: PathTree::default(),
            redirected_grant: Rule::built_in(
                "self-protection",
                Decision::Deny,
                "The policy grants this path by name, and a symlink here would move the grant.",
            ),
            default_read: match default {
                Some(decision) => Rule::fallback("files", decision, compiler.file),
                None => Rule::fallback("reads", Decision::Allow, compiler.file),
            },
            default_change: Rule::fallback("files", default.unwrap_or(Decision::Deny), compiler.file),
            floor: None,
            workspaces: [
                vec![compiler.context.workspace.clone()],
                compiler.context.host.list(paths::ADDED_FOLDERS),
            ]
            .concat(),
            secret_files: SecretFiles::of(&compiler.context.homes[0]),
            asked: Whose::empty(),
            ownership: OnceLock::new(),
        };
        rules.into_iter().for_each(|rule| compiled.add(rule));
        Ok(compiled)
    }

    pub(crate) fn rules_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        self.rules.iter_mut().map(|it| &mut it.rule).chain([&mut self.default_read, &mut self.default_change])
    }

    /// Where a rule is waived, `floor` still keeps its secrets, and deletes in `workspace` are soft.
    pub(crate) fn stand_on(&mut self, mut floor: Self, workspace: &[u8]) {
        floor.rules_mut().for_each(|rule| rule.rank = 0);
        self.floor = Some(Box::new(floor));
        let rule = Rule::built_in("soft-delete-under-audit", Decision::SoftDelete, "");
        self.add(FileRule::plain(rule, Ops::empty(), vec![PathPattern::tree(workspace)]));
    }

    fn add(&mut self, rule: FileRule) {
        self.note_condition(&rule);
        let is_literal = |segment: &Segment| matches!(segment, Segment::Literal(_));
        let granted = if rule.rule.permits() { &rule.patterns } else { &rule.exceptions };
        for PathPattern(segments) in granted {
            let literals = segments.iter().take_while(|segment| is_literal(segment)).count();
            self.granted_roots.insert_starts(&segments[..literals], |_| Some(()));
        }
        let guards_content = rule.rule.refuses() && rule.ops.intersects(Ops::MKFILE | Ops::MODIFY);
        for PathPattern(segments) in &rule.patterns {
            self.index.insert(segments, PatternRef::Rule(self.rules.len()));
            if rule.rule.decision == Decision::SoftDelete {
                self.kept.insert(segments, ());
            }
            if guards_content
                && let Some((_, folders)) = segments.split_last()
                && let Some(last) = folders.iter().rposition(is_literal)
            {
                let (file, ends) = example(segments);
                self.above_protected.insert_starts(&folders[..=last], |length| {
                    is_literal(&folders[length - 1]).then(|| (Arc::clone(&file), ends[length - 1]))
                });
            }
        }
        for PathPattern(segments) in &rule.exceptions {
            self.index.insert(segments, PatternRef::Exception(self.rules.len()));
        }
        self.rules.push(rule);
    }
}

/// A path that matches, and where in it each segment ends.
fn example(segments: &[Segment]) -> (Arc<[u8]>, Vec<usize>) {
    let (mut path, mut ends) = (Vec::new(), Vec::new());
    for segment in segments {
        match segment {
            Segment::Literal(name) => path.extend(b"/".iter().chain(name)),
            Segment::Wild(wildcard) => path.extend(b"/".iter().chain(&wildcard.example())),
            Segment::AnyDepth => {}
        }
        ends.push(path.len());
    }
    (path.into(), ends)
}

fn self_protection(compiler: &Compiler<'_>) -> Vec<FileRule> {
    let Context { protected, host, .. } = compiler.context;
    let policies = compiler.layers.iter().filter(|layer| !layer.source.built_in);
    let read_only = (protected.read_only.iter().map(Vec::as_slice))
        .chain(policies.map(|layer| layer.source.label.as_bytes()))
        .chain(KERNEL_CONTROLS.map(str::as_bytes));
    let hidden = protected.hidden.iter().map(Vec::as_slice);
    let protect = |roots: Vec<&[u8]>, ops: Ops, message: &str| {
        let patterns =
            roots.into_iter().flat_map(|root| PathPattern::tree(root).with_target(*host)).collect();
        FileRule::plain(Rule::built_in("self-protection", Decision::Deny, message), ops, patterns)
    };
    let mut trashes =
        protect(Vec::new(), Ops::all(), "A session reaches the trash only through `agentsh trash`.");
    trashes.patterns = paths::parse(TRASH_FOLDERS).unwrap_or_default();
    vec![
        trashes,
        protect(
            hidden.collect(),
            Ops::all(),
            "A session cannot read or change the audit log or the daemon's state.",
        ),
        protect(
            read_only.collect(),
            !Ops::READ,
            "A session cannot change agentsh, its shells, its policies or the kernel's settings.",
        ),
    ]
}

fn compile_rule(
    compiler: &mut Compiler<'_>,
    written: &document::FileRule,
    rule: Rule,
) -> Result<FileRule, ValueError> {
    let preserves_tree = written.preserve_tree.is_some_and(|flag| flag.0.0);
    let redirect = match (rule.decision == Decision::Redirect, &written.redirect_to) {
        (true, Some(folder)) => Some(FileRedirect::compile(folder, preserves_tree, compiler.context)?),
        (true, None) => return Err("`redirect` needs a folder in `redirect_to`".into()),
        (false, None) if !preserves_tree => None,
        (false, _) => return Err("`redirect_to` and `preserve_tree` need `decision: redirect`".into()),
    };
    let listed = compiler.selector(&rule, "operations", &written.operations);
    let mut ops = listed.as_ref().map_or(Ops::all(), |listed| listed.iter().copied().collect());
    if rule.refuses() && ops.is_empty() {
        compiler
            .notices
            .push(Notice::about(&rule, "`stat` and `readlink` always pass, so it refuses nothing"));
    }
    if rule.decision == Decision::SoftDelete {
        ops &= Ops::DELETE;
        if ops.is_empty() {
            compiler
                .notices
                .push(Notice::about(&rule, "`soft_delete` matches deletes only, so it matches nothing"));
        }
    }
    if written.paths.0.is_empty() {
        compiler.notices.push(Notice::about(&rule, "`paths` is empty, so it matches nothing"));
    }

    let context = compiler.context;
    let compile = |list: &Words<String>, refuses: bool| -> Result<Vec<PathPattern>, ValueError> {
        let compiled: Result<Vec<_>, _> =
            list.values().map(|text| paths::compile(text, refuses, context)).collect();
        Ok(compiled?.concat())
    };
    let patterns = compile(&written.paths, rule.refuses())?;
    if rule.permits() && !rule.origin.built_in {
        let mut roots: Vec<Vec<u8>> = patterns.iter().map(|pattern| pattern.split().0).collect();
        roots.dedup();
        // A path that the rule itself lets the session make is not a mistake.
        let may_appear = |root: &[u8]| ops.intersects(Ops::CREATE) && root.starts_with(&context.workspace);
        for root in roots.iter().filter(|root| !context.host.exists(root) && !may_appear(root)) {
            let text = format!("{} does not exist on this host", String::from_utf8_lossy(root));
            compiler.notices.push(Notice::about(&rule, text));
        }
    }
    let mut exceptions = compile(&written.except, !rule.refuses())?;
    exceptions.extend(redirect.iter().map(|redirect| PathPattern::tree(&redirect.folder)));
    let programs =
        match compiler.selector(&rule, "programs", &written.programs).and(written.programs.as_ref()) {
            Some(programs) => Some(compile(programs, rule.refuses())?.into_iter().collect()),
            None => None,
        };
    if written.granted_to.is_some() && !rule.permits() {
        return Err("`granted_to` needs a decision that permits, such as `allow`".into());
    }
    let grantees = compiler.selector(&rule, "granted_to", &written.granted_to);
    let only = compiler.selector(&rule, "only", &written.only).map(Whose::from_iter);
    let condition = Condition::compile(written.unless.values().copied().collect(), only, &rule)?;
    let changes = written.changes.as_ref().map(|it| Changes::compile(it, &rule, context)).transpose()?;
    if changes.is_some() && written.operations.is_some() {
        return Err("`changes` covers every way of changing a file, so it takes no `operations`".into());
    }
    let ops = if changes.is_some() { CHANGING } else { ops };
    let stand_in = written.stand_in.map(|word| word.0);
    if stand_in.is_some() && !(rule.decision == Decision::Deny && ops.contains(Ops::OPEN)) {
        return Err("`stand_in` needs a rule that denies reading".into());
    }
    Ok(FileRule {
        rule,
        ops,
        patterns,
        exceptions,
        programs,
        grantees,
        condition,
        stand_in,
        changes,
        redirect,
    })
}

impl FileRule {
    /// One of our own, which goes by the path and the operation alone.
    pub(super) fn plain(rule: Rule, ops: Ops, patterns: Vec<PathPattern>) -> Self {
        let (exceptions, programs, grantees, condition, stand_in, changes, redirect) = Default::default();
        Self { rule, ops, patterns, exceptions, programs, grantees, condition, stand_in, changes, redirect }
    }
}
