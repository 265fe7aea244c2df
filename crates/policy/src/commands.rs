//! Command rules: which programs may start, with which arguments, at which depth.

use std::ops::RangeInclusive;
use std::str::FromStr;

use agentsh_base::path::basename;
use regex_automata::meta::Regex;
use regex_automata::util::syntax;

use crate::document::{self, RedirectCommand};
use crate::environment::{EnvOverride, Variables, check_names};
use crate::glob::Wildcard;
use crate::load::{BASELINE, Compiler, Context, Platform};
use crate::packages::RESOLVER_ARGUMENT;
use crate::paths::{self};
use crate::rule::{Decision, Notice, Rule};
use crate::tree::PathTree;
use crate::yaml::Either;
use crate::{LoadError, ValueError, expression, keywords};

/// The download tool that is a mode of our own binary, and so need not be installed under this name.
pub(crate) const FETCH: &str = "agentsh-fetch";
const PROGRAM_FOLDERS: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];

/// The [`Platform::variable`] that holds the path of our own binary.
pub const OWN_PROGRAM: &str = "AGENTSH_PROGRAM";

/// A program about to start.
#[derive(Debug, Clone, Copy)]
pub struct Invocation<'a> {
    /// The path as the caller named it.
    pub typed: &'a [u8],
    /// The file that will run.
    pub resolved: &'a [u8],
    /// The arguments after the program's name.
    pub args: &'a [Vec<u8>],
    /// How many programs stand between it and the caller of agentsh.
    pub depth: u32,
}

#[derive(Debug, Clone)]
pub(crate) struct ArgsPattern(Regex);

crate::scalars!(ArgsPattern, ArgsText);

impl FromStr for ArgsPattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        // A newline inside an argument must not hide what follows it from `.*`.
        expression::compile(text, syntax::Config::new().utf8(false).dot_matches_new_line(true)).map(Self)
    }
}

/// Text to find among the arguments, as it stands.
#[derive(Debug, Clone)]
pub(crate) struct ArgsText(ArgsPattern);

impl FromStr for ArgsText {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        regex::escape(text).parse().map(Self)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nesting {
    Direct,
    Nested,
}

keywords!(Nesting, "context", [("direct", Self::Direct), ("nested", Self::Nested)]);

#[derive(Debug)]
enum ProgramPattern {
    Name(Vec<Wildcard>),
    Path(PathTree<()>),
}

/// One entry of `commands`: a program, then words to find in order among its arguments.
#[derive(Debug)]
pub(crate) struct Matcher {
    program: ProgramPattern,
    words: Vec<Vec<Wildcard>>,
}

impl Matcher {
    pub(crate) fn compile(text: &str, refuses: bool, context: &Context<'_>) -> Result<Self, ValueError> {
        let mut words = text.split_whitespace();
        let first = words.next().ok_or("an entry of `commands` is empty")?;
        // `[` is a program, and not the start of a class.
        let bracket = first.strip_suffix('[').filter(|folder| folder.is_empty() || folder.ends_with('/'));
        let first = &bracket.map_or_else(|| first.to_owned(), |folder| format!("{folder}\\["));
        let program = if first.contains('/') {
            ProgramPattern::Path(paths::compile(first, refuses, context)?.into_iter().collect())
        } else {
            ProgramPattern::Name(Wildcard::parse_all(&first.to_ascii_lowercase())?)
        };
        Ok(Self { program, words: words.map(Wildcard::parse_all).collect::<Result<_, _>>()? })
    }

    fn names(&self, path: &[u8]) -> bool {
        // Installing the shim moves a shell to NAME.real, and rules go on calling it NAME.
        let plain = path.strip_suffix(b".real").unwrap_or(path);
        match &self.program {
            ProgramPattern::Name(names) => {
                let name = basename(plain).to_ascii_lowercase();
                names.iter().any(|wildcard| wildcard.matches(&name))
            }
            ProgramPattern::Path(tree) => {
                path.starts_with(b"/") && (tree.contains(path) || tree.contains(plain))
            }
        }
    }

    pub(crate) fn matches(&self, path: &[u8], args: &[Vec<u8>]) -> bool {
        let mut rest = args.iter();
        self.names(path)
            && self.words.iter().all(|word| rest.any(|arg| word.iter().any(|wildcard| wildcard.matches(arg))))
    }

    fn names_every_program(&self) -> bool {
        matches!(&self.program, ProgramPattern::Name(names) if names.iter().any(Wildcard::matches_everything))
    }
}

/// What runs in place of a redirected command.
#[derive(Debug, Clone)]
pub struct ExecRedirect {
    command: String,
    before: Vec<String>,
    keep_args: bool,
    after: Vec<String>,
    pub environment: Variables,
}

impl ExecRedirect {
    /// The new argv, whose first word is looked up in `PATH` unless it has a slash.
    pub fn argv(&self, args: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let bytes = |word: &String| word.clone().into_bytes();
        let kept = if self.keep_args { args } else { &[] };
        let head = std::iter::once(&self.command).chain(&self.before).map(bytes);
        head.chain(kept.iter().cloned()).chain(self.after.iter().map(bytes)).collect()
    }

    fn compile(written: &Either<String, RedirectCommand>, host: &dyn Platform) -> Result<Self, ValueError> {
        let target = match written {
            Either::Short(line) => &RedirectCommand::from_line(line),
            Either::Long(target) => target,
        };
        let mut redirect = Self {
            command: target.command.clone(),
            before: target.args.values().cloned().collect(),
            keep_args: target.keep_args.0.0,
            after: target.args_append.values().cloned().collect(),
            environment: check_names(&target.environment)?,
        };
        let is_installed = |folder: &&str| host.exists(format!("{folder}/{FETCH}").as_bytes());
        if redirect.command == FETCH
            && !PROGRAM_FOLDERS.iter().any(is_installed)
            && let Some(own) = host.variable(OWN_PROGRAM).and_then(|path| String::from_utf8(path).ok())
        {
            redirect.command = own;
            redirect.before.insert(0, "fetch".to_owned());
        }
        if redirect.command.is_empty() || redirect.argv(&[]).iter().any(|word| word.contains(&0)) {
            return Err("`redirect_to` needs a command, and no NUL in any word".into());
        }
        Ok(redirect)
    }
}

#[derive(Debug)]
pub struct CommandRule {
    pub rule: Rule,
    pub redirect: Option<ExecRedirect>,
    pub(crate) environment: Option<EnvOverride>,
    entries: Option<Vec<Matcher>>,
    exceptions: Vec<Matcher>,
    patterns: Vec<ArgsPattern>,
    depths: RangeInclusive<u32>,
}

impl CommandRule {
    fn matches(&self, path: &[u8], invocation: &Invocation<'_>) -> bool {
        // Text that is not UTF-8 would otherwise stop `.` and so slip past a pattern.
        let patterns_match = || {
            let joined = invocation.args.join(&b' ');
            let text = String::from_utf8_lossy(&joined);
            self.patterns.iter().any(|pattern| pattern.0.is_match(text.as_bytes()))
        };
        self.depths.contains(&invocation.depth)
            && self
                .entries
                .as_ref()
                .is_none_or(|entries| entries.iter().any(|entry| entry.matches(path, invocation.args)))
            && !self.exceptions.iter().any(|entry| entry.matches(path, invocation.args))
            && (self.patterns.is_empty() || patterns_match())
    }

    pub(crate) fn names(&self, path: &[u8], invocation: &Invocation<'_>) -> bool {
        self.entries.is_some() && self.matches(path, invocation)
    }

    /// It does not tell one program from another.
    fn is_catch_all(&self) -> bool {
        self.entries.as_ref().is_none_or(|entries| entries.iter().any(Matcher::names_every_program))
    }
}

#[derive(Debug)]
pub struct CommandRules {
    rules: Vec<CommandRule>,
    default: CommandRule,
    /// Our own binary, and the rule for its part in a package check.
    resolver: (Option<Vec<u8>>, CommandRule),
}

impl CommandRules {
    /// Judges both names: a refusal of either wins, and otherwise a rule for either is enough.
    /// A catch-all refusal only says that one name is unlisted, so it yields to an earlier rule.
    pub fn decide(&self, invocation: &Invocation<'_>, redirects: bool) -> &CommandRule {
        if invocation.args == [RESOLVER_ARGUMENT.as_bytes()]
            && self.resolver.0.as_deref() == Some(invocation.resolved)
        {
            return &self.resolver.1;
        }
        let mut verdicts =
            [invocation.typed, invocation.resolved].map(|name| self.first(name, invocation, redirects));
        verdicts.sort_by_key(|verdict| verdict.rule.rank);
        let [earlier, later] = verdicts;
        let (first, second) = (&earlier.rule, &later.rule);
        let is_stricter = second.objects() && (!first.objects() || (first.asks() && !second.asks()));
        let overrules = is_stricter && !later.is_catch_all();
        if overrules { later } else { earlier }
    }

    /// The rule, if any, that refuses this program by name. For programs that the caller did not
    /// choose, such as a script's interpreter, being unlisted is no objection.
    pub fn objection(&self, invocation: &Invocation<'_>) -> Option<&Rule> {
        let verdict = self.decide(invocation, false);
        (verdict.rule.refuses() && !verdict.is_catch_all()).then_some(&verdict.rule)
    }

    /// Every rule that covers the resolved program, whether or not an earlier one wins.
    pub fn matching(&self, invocation: &Invocation<'_>) -> Vec<&Rule> {
        self.rules
            .iter()
            .filter(|it| it.matches(invocation.resolved, invocation))
            .map(|it| &it.rule)
            .collect()
    }

    /// The first rule that may treat the program at `path` differently according to its arguments.
    pub fn rule_on_arguments(&self, path: &[u8]) -> Option<&Rule> {
        let has_words = |entry: &Matcher| !entry.words.is_empty() && entry.names(path);
        let depends = |it: &&CommandRule| {
            let covers =
                it.entries.as_ref().is_none_or(|entries| entries.iter().any(|entry| entry.names(path)));
            covers
                && (!it.patterns.is_empty()
                    || it.entries.iter().flatten().chain(&it.exceptions).any(has_words))
        };
        self.rules.iter().find(depends).map(|it| &it.rule)
    }

    /// In order, the default last, each with whether it changes its programs' environment.
    pub fn each(&self) -> impl Iterator<Item = (&Rule, bool)> {
        self.rules.iter().chain([&self.default]).map(|it| (&it.rule, it.environment.is_some()))
    }

    /// The rule for what no other matches.
    pub fn default(&self) -> &Rule {
        &self.default.rule
    }

    pub(crate) fn rules_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        self.rules.iter_mut().chain([&mut self.default]).map(|it| &mut it.rule)
    }

    fn first(&self, name: &[u8], invocation: &Invocation<'_>, redirects: bool) -> &CommandRule {
        let mut eligible = self.rules.iter().filter(|rule| redirects || rule.redirect.is_none());
        eligible.find(|rule| rule.matches(name, invocation)).unwrap_or(&self.default)
    }

    pub(crate) fn compile(compiler: &mut Compiler<'_>) -> Result<Self, LoadError> {
        let section = ("command_rules", [Decision::Redirect].as_slice());
        let rules = compiler.section(section, |document| &document.command_rules, compile_rule)?;
        let from_session = |rule: &Rule| {
            rule.origin.file != BASELINE
                && compiler.layers.iter().any(|layer| !layer.system && layer.source.label == rule.origin.file)
        };
        let lists_allowed =
            rules.iter().any(|it| it.rule.decision == Decision::Allow && from_session(&it.rule));
        let implied = if lists_allowed { Decision::Deny } else { Decision::Allow };
        let decision = compiler.default(|defaults| defaults.command).unwrap_or(implied);
        let plain = |rule| CommandRule {
            rule,
            redirect: None,
            environment: None,
            entries: None,
            exceptions: Vec::new(),
            patterns: Vec::new(),
            depths: 0..=u32::MAX,
        };
        let default = plain(Rule::fallback("commands", decision, compiler.file));
        let resolver = plain(Rule::built_in("package-checks", Decision::Allow, ""));
        Ok(Self { rules, default, resolver: (compiler.context.host.variable(OWN_PROGRAM), resolver) })
    }
}

fn compile_rule(
    compiler: &mut Compiler<'_>,
    written: &document::CommandRule,
    rule: Rule,
) -> Result<CommandRule, ValueError> {
    if (rule.decision == Decision::Redirect) != written.redirect_to.is_some() {
        return Err("`decision: redirect` and `redirect_to` go together".into());
    }
    if written.env_block_iteration.is_some_and(|flag| flag.0.0) {
        compiler
            .notices
            .push(Notice::about(&rule, "`env_block_iteration` has no effect; hide the variables instead"));
    }
    let entries = compiler.selector(&rule, "commands", &written.commands).map(|entries| {
        entries.iter().map(|text| Matcher::compile(text, rule.refuses(), compiler.context)).collect()
    });
    let depths = match &written.context {
        None => 0..=u32::MAX,
        Some(Either::Short(kinds)) => {
            let has = |kind: Nesting| kinds.0.is_empty() || kinds.values().any(|listed| *listed == kind);
            u32::from(!has(Nesting::Direct))..=if has(Nesting::Nested) { u32::MAX } else { 0 }
        }
        Some(Either::Long(depths)) => {
            depths.min_depth.map_or(0, |count| count.0.0)
                ..=depths.max_depth.map_or(u32::MAX, |count| count.0.0)
        }
    };
    if depths.is_empty() {
        return Err("`min_depth` is above `max_depth`".into());
    }
    Ok(CommandRule {
        redirect: written
            .redirect_to
            .as_ref()
            .map(|to| ExecRedirect::compile(to, compiler.context.host))
            .transpose()?,
        environment: EnvOverride::new(
            &written.env_allow,
            &written.env_deny,
            written.env_max_bytes,
            written.env_max_keys,
        ),
        entries: entries.transpose()?,
        exceptions: written
            .except
            .values()
            .map(|text| Matcher::compile(text, !rule.refuses(), compiler.context))
            .collect::<Result<_, _>>()?,
        patterns: written
            .args_patterns
            .values()
            .chain(written.args_match.values().map(|text| &text.0))
            .cloned()
            .collect(),
        depths,
        rule,
    })
}
