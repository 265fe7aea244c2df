//! Built-in rules for what programs cannot run without. They pass over a refusal of a whole tree,
//! and never over one that names the file.

use super::{FileRule, Ops};
use crate::ValueError;
use crate::load::Context;
use crate::paths::{self, PathPattern, Segment};
use crate::rule::{Decision, Rule};

/// Readable when no rule says otherwise, so that programs start under `defaults: {file: deny}`.
const RUNTIME: &str = "{{,/usr}/{bin,sbin,lib,lib32,lib64}/**,/etc/ld.so.{cache,preload}}";
const NULL_DEVICE: &str = "/dev/null";
const USE_DEVICE: Ops = Ops::READ.union(Ops::MODIFY).union(Ops::TRUNCATE);

const GIT: &str = "{/usr,/usr/local}/{bin,lib/git-core,libexec/git-core}/git{,-*}";
/// git stops if it cannot read these.
const GIT_READS: &str = "{{/etc,/usr/local/etc}/gitconfig,/dev/urandom}";
/// A lock that is left behind stops every later git command.
const GIT_SCRATCH: [&str; 3] = ["**/.git/**/*.lock", "**/.git/objects/**/tmp_*", "**/.git/objects/**/.tmp-*"];

fn allow(name: &str, ops: Ops, patterns: Vec<PathPattern>) -> FileRule {
    FileRule::plain(Rule { rank: usize::MAX, ..Rule::built_in(name, Decision::Allow, "") }, ops, patterns)
}

fn names_null_device(rule: &FileRule) -> bool {
    let null = PathPattern::exactly(NULL_DEVICE.as_bytes());
    rule.rule.refuses() && rule.patterns.contains(&null)
}

fn sweeps_null_device(rule: &FileRule) -> bool {
    let sweeps = |PathPattern(segments): &PathPattern| match segments.as_slice() {
        [Segment::AnyDepth] => true,
        [Segment::Literal(folder), Segment::AnyDepth] => folder == b"dev",
        [Segment::Literal(folder), Segment::Wild(name)] => folder == b"dev" && name.matches_everything(),
        _ => false,
    };
    rule.rule.refuses() && rule.patterns.iter().any(sweeps)
}

/// It decides `op` for all that its paths match, so no later rule does.
fn is_final(rule: &FileRule, op: Ops) -> bool {
    rule.ops.contains(op) && rule.is_for_all() && rule.exceptions.is_empty()
}

fn refuses_every_read(rule: &FileRule) -> bool {
    let is_everything = |pattern: &PathPattern| pattern.0 == [Segment::AnyDepth];
    rule.rule.refuses() && is_final(rule, Ops::OPEN) && rule.patterns.iter().any(is_everything)
}

/// git's locks and temporary files in the trees where `rule` asks a person before any delete.
fn git_scratch_under(rule: &FileRule) -> Result<Vec<PathPattern>, ValueError> {
    let mut patterns = Vec::new();
    if rule.rule.decision == Decision::Approve && is_final(rule, Ops::UNLINK) {
        let trees = rule.patterns.iter().map(PathPattern::split).filter(|it| it.1 == [Segment::AnyDepth]);
        for PathPattern(root) in trees.map(|(root, _)| PathPattern::exactly(&root)) {
            for text in GIT_SCRATCH {
                let tails = paths::parse(text.as_bytes())?;
                patterns.extend(tails.into_iter().map(|tail| PathPattern([root.clone(), tail.0].concat())));
            }
        }
    }
    Ok(patterns)
}

/// Puts each among `rules`, where it belongs. `default` decides what no rule matches.
pub(super) fn add(
    rules: &mut Vec<FileRule>,
    default: Option<Decision>,
    context: &Context<'_>,
) -> Result<(), ValueError> {
    let compile = |text| paths::compile(text, false, context);
    let for_git = |ops, patterns| -> Result<FileRule, ValueError> {
        let programs = Some(compile(GIT)?.into_iter().collect());
        Ok(FileRule { programs, ..allow("git-essentials", ops, patterns) })
    };
    let refuses_by_default = default.is_some_and(Decision::refuses);

    for at in (0..rules.len()).rev() {
        let scratch = git_scratch_under(&rules[at])?;
        if !scratch.is_empty() {
            rules.insert(at, for_git(Ops::UNLINK, scratch)?);
        }
    }
    let closing = rules.iter().position(refuses_every_read);
    if let Some(at) = closing.or(refuses_by_default.then_some(rules.len())) {
        rules.insert(at, for_git(Ops::READ, compile(GIT_READS)?)?);
    }
    let sweeping = rules.iter().position(sweeps_null_device);
    if let Some(at) = sweeping.filter(|_| !rules.iter().any(names_null_device)) {
        rules.insert(at, allow("own-devices", USE_DEVICE, compile(NULL_DEVICE)?));
    }
    rules.push(allow("own-devices", USE_DEVICE, compile("/dev/{null,tty}")?));
    if refuses_by_default {
        rules.push(allow("program-loading", Ops::READ, compile(RUNTIME)?));
    }
    Ok(())
}
