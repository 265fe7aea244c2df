//! The file section of an SDK's policy.

use super::closing::SdkSection;
use super::idle::ADVICE;
use super::{Remarks, allows, decision, denies, words};
use crate::allowance::{self, NAME_BYTES};
use crate::document::{FileRule, Stage, Written};
use crate::files::{Ops, Whose};
use crate::load::Context;
use crate::paths;
use crate::rule::Decision;
use crate::stand_in::Format;
use crate::tree::PathTree;
use crate::yaml::{List, Word};

const WORKSPACE: &str = "/workspace/**";

const INSTRUCTION_FILES: [&str; 8] = [
    "CLAUDE.md",
    "CLAUDE.local.md",
    "AGENTS.md",
    "GEMINI.md",
    "copilot-instructions.md",
    ".cursorrules",
    ".windsurfrules",
    ".clinerules",
];

/// Refusing these in the workspace would break certifi, botocore and git.
const TOO_BROAD: [&str; 3] = ["**/*.pem", "**/*.key", "**/credentials*"];
const GIT_CONFIG: &str = "/workspace/.git/config";

const ENV_EXAMPLES: &str = "**/.env.{example,sample,template,dist,defaults}";

/// certifi's CA bundle, also as pip copies it to a temporary file.
const CA_BUNDLE: &str = "**/*cacert.pem";

fn lists(rule: &FileRule, path: &str) -> bool {
    rule.paths.values().any(|listed| listed == path)
}

/// It holds for every program, on all of its paths.
pub(super) fn is_plain(rule: &FileRule) -> bool {
    rule.except.0.is_empty()
        && rule.changes.is_none()
        && rule.programs.is_none()
        && rule.unless.0.is_empty()
        && rule.only.is_none()
        && rule.granted_to.is_none()
}

pub(super) fn permits(rule: &FileRule) -> bool {
    decision(rule).is_some_and(Decision::permits)
}

pub(super) fn operations(rule: &FileRule) -> Ops {
    match &rule.operations {
        None if decision(rule) == Some(Decision::SoftDelete) => Ops::DELETE,
        Some(listed) if !listed.0.is_empty() || allows(rule) => listed.values().copied().collect(),
        _ => Ops::all(),
    }
}

impl SdkSection for FileRule {
    const NEEDS_BASELINE: bool = true;

    fn is_catch_all(&self) -> bool {
        denies(self)
            && is_plain(self)
            && operations(self).is_all()
            && (lists(self, "**") || lists(self, "/**"))
    }

    fn could_be_preset(ahead: &[Self]) -> bool {
        ahead.iter().any(|rule| allows(rule) && lists(rule, WORKSPACE))
    }

    fn hold_preset(behind: &[Self]) -> bool {
        Self::could_be_preset(behind)
            && behind.iter().any(|rule| rule.is_catch_all() || (denies(rule) && lists(rule, "**/.env")))
    }
}

/// Whether `path` is a whole tree that holds the workspace. One that does not compile is reported
/// when its rule is compiled.
fn spans_workspace(path: &str, context: &Context<'_>) -> bool {
    let holds =
        |patterns: Vec<_>| patterns.into_iter().collect::<PathTree<()>>().contains(&context.workspace);
    path.ends_with("**") && paths::compile(path, true, context).is_ok_and(holds)
}

pub(super) fn is_workspace_wide(rule: &FileRule, context: &Context<'_>) -> bool {
    is_plain(rule) && rule.paths.values().any(|path| spans_workspace(path, context))
}

/// What one path of a refusal is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Concern {
    Home,
    /// Only in a preset's own rule, as are the next two.
    GitSettings,
    EnvFile,
    Instructions,
    /// A secret or an agent's instructions, known by the file's name.
    Name,
    TooBroad,
    Other,
}

/// The same, where `rule` is one of those that the presets have. What a user has written stays absolute.
fn concern_in(rule: &FileRule, path: &str) -> Concern {
    let has = |end: &str| rule.paths.values().any(|it| it.ends_with(end));
    match concern(path) {
        Concern::Home if path.ends_with("/.gitconfig") && has("/.netrc") => Concern::GitSettings,
        Concern::Name
            if path.contains("/.env") && has("/.env.*") && has("/*.pem") && rule.operations.is_none() =>
        {
            Concern::EnvFile
        }
        Concern::Name if has("/.cursorrules") && has("/CLAUDE.md") && has("/copilot-instructions.md") => {
            Concern::Instructions
        }
        other => other,
    }
}

/// Lets ordinary work past a part of a preset's refusal, as our own guards do.
fn soften(part: &mut FileRule, concern: Concern) {
    let unless: &[(&str, Whose)] = match concern {
        Concern::EnvFile => &[("own", Whose::OWN), ("tracked", Whose::TRACKED), ("folder", Whose::FOLDER)],
        Concern::Instructions => &[("own_folder", Whose::OWN_FOLDER)],
        _ => &[],
    };
    part.unless.0.extend(unless.iter().map(|it| Word(it.1)));
    if !unless.is_empty() {
        part.placement_mut().change("unless", unless.iter().map(|it| it.0).collect::<Vec<_>>());
    }
    if concern == Concern::EnvFile {
        part.stand_in = Some(Word(Format::Dotenv));
        part.placement_mut().change("stand_in", "dotenv");
    } else {
        part.placement_mut().stage = Stage::Softened;
    }
}

fn concern(path: &str) -> Concern {
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_env_file =
        name.strip_prefix(".env").is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '*']));
    let in_named_home = path.strip_prefix("/home/").is_some_and(|rest| rest.contains('/'));
    if in_named_home || ["~/", "${HOME}/", "/root/"].iter().any(|home| path.starts_with(home)) {
        Concern::Home
    } else if is_env_file || name == ".netrc" || INSTRUCTION_FILES.contains(&name) {
        Concern::Name
    } else if TOO_BROAD.contains(&path) {
        Concern::TooBroad
    } else {
        Concern::Other
    }
}

/// `rule` for some of its paths, passing over `except` as well.
fn part(rule: &FileRule, paths: Vec<String>, except: &[String], reason: Option<&'static str>) -> FileRule {
    let mut part = rule.clone();
    part.paths = words(&paths);
    part.except.0.extend(words(except).0);
    let except: Vec<String> = part.except.values().cloned().collect();
    let placement = part.placement_mut();
    placement.change("paths", paths);
    placement.change("except", (!except.is_empty()).then_some(except));
    placement.reason = reason;
    part
}

/// Moves refusals of secrets, instructions and paths in the home folder above the workspace-wide allow.
pub(super) fn raise_refusals(
    rules: &mut Vec<FileRule>,
    packages: &[String],
    context: &Context<'_>,
    remarks: &mut Remarks,
) {
    const MOVED: Option<&str> = Some("moved above the workspace-wide allow");
    let Some(wide) = rules.iter().position(|rule| allows(rule) && is_workspace_wide(rule, context)) else {
        return;
    };
    let (granted, mut kept) = (operations(&rules[wide]), Vec::new());
    for rule in rules.split_off(wide) {
        if !denies(&rule) || rule.is_catch_all() || rule.paths.0.is_empty() {
            kept.push(rule);
            continue;
        }
        let shadowed = operations(&rule).intersects(granted);
        let mut sorted: Vec<(Concern, &String)> =
            rule.paths.values().map(|path| (concern_in(&rule, path), path)).collect();
        for (concern, path) in &mut sorted {
            let text = format!("in the workspace an earlier allow wins over {path}");
            let covers_workspace = spans_workspace(path, context);
            match concern {
                _ if !matches!(concern, Concern::TooBroad | Concern::Other) && !covers_workspace => {}
                _ if *concern == Concern::TooBroad || *path == GIT_CONFIG => remarks.add(&rule, &text, true),
                _ => {
                    *concern = Concern::Other;
                    let inside = path.starts_with("/workspace/") || path.starts_with("**");
                    if shadowed && (inside || covers_workspace) {
                        remarks.warn(&rule, &format!("{text}; {ADVICE}"));
                    }
                }
            }
        }
        let mut spared = [packages, &[CA_BUNDLE.to_owned()]].concat();
        // A file that may be made and overwritten may be deleted too, softly.
        let is_moot = rule.operations.is_none() && granted.contains(Ops::OPEN | Ops::MODIFY | Ops::MKFILE);
        spared.extend(is_moot.then(|| WORKSPACE.to_owned()));

        let add = |list: &mut Vec<FileRule>, wanted: Concern, except: &[String], reason| {
            let paths =
                sorted.iter().filter(|(concern, _)| *concern == wanted).map(|(_, path)| (*path).clone());
            let paths: Vec<String> = paths.collect();
            let mut made = (!paths.is_empty()).then(|| part(&rule, paths, except, reason));
            if matches!(wanted, Concern::GitSettings | Concern::EnvFile | Concern::Instructions) {
                made.iter_mut().for_each(|part| soften(part, wanted));
            }
            list.extend(made);
        };
        add(rules, Concern::Home, &[], MOVED);
        add(rules, Concern::Name, packages, MOVED);
        add(rules, Concern::GitSettings, &[], MOVED);
        add(rules, Concern::EnvFile, &[packages, &[ENV_EXAMPLES.to_owned()]].concat(), MOVED);
        add(rules, Concern::Instructions, packages, MOVED);
        add(&mut kept, Concern::TooBroad, &spared, Some("passes over installed packages and CA bundles"));
        add(&mut kept, Concern::Other, &[], None);
    }
    rules.append(&mut kept);
}

/// Makes deletes soft wherever a rule lets the session write and create in the workspace.
pub fn soften_deletes(rules: &mut Vec<FileRule>, context: &Context<'_>) {
    let writes = Ops::MODIFY | Ops::MKFILE;
    let is_listed = |rule: &FileRule| rule.placement().stage != Stage::Default;
    let decides_all_deletes = |rule: &FileRule| {
        decision(rule).is_some()
            && is_listed(rule)
            && operations(rule).intersects(Ops::DELETE)
            && is_workspace_wide(rule, context)
    };
    let mut settled = rules.iter().position(decides_all_deletes);
    // From the end, so that an insertion moves no rule that is yet to be looked at.
    for at in (0..rules.len()).rev() {
        let rule = &rules[at];
        if !allows(rule) || !operations(rule).contains(writes) {
            continue;
        }
        let paths: Vec<String> = if is_workspace_wide(rule, context) {
            vec![WORKSPACE.to_owned()]
        } else {
            let real = format!("{}/", String::from_utf8_lossy(&context.workspace));
            let inside = |path: &&String| path.starts_with("/workspace/") || path.starts_with(&real);
            rule.paths.values().filter(inside).cloned().collect()
        };
        if paths.is_empty() {
            continue;
        }
        // A later refusal of deletes holds as written, so the soft rule comes as late as it can.
        let own = operations(rule).intersects(Ops::DELETE).then_some(at);
        let to = own.into_iter().chain(settled).min().unwrap_or(rules.len());
        if to < at || rules.get(to).is_some_and(|next| !allows(next)) {
            continue;
        }
        let read_only = rules[..at].iter().filter(|earlier| {
            let refused = operations(earlier);
            denies(*earlier)
                && is_listed(earlier)
                && refused.intersects(writes)
                && !refused.contains(Ops::DELETE)
        });
        let except: Vec<String> = read_only.flat_map(|earlier| earlier.paths.values().cloned()).collect();
        // The policy will not load, and each further rule would copy these again.
        if allowance::spend_on_globs(except.iter().map(|path| path.len() + NAME_BYTES).sum()).is_err() {
            return;
        }
        let mut soft =
            part(rule, paths, &except, Some("deletes are soft where this rule lets a session write"));
        soft.decision.value = Word(Decision::SoftDelete);
        soft.operations = Some(List(vec![Word(Ops::DELETE)]));
        soft.placement_mut().change("operations", vec!["delete"]);
        // It goes no later than the rule that settled it.
        settled = if decides_all_deletes(&soft) { Some(to) } else { settled.map(|at| at + 1) };
        rules.insert(to, soft);
    }
}
