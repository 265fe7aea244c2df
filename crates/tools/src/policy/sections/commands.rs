//! `command_rules`, and `env_rules`, which name programs in the same way.

use agentsh_base::text::command_line;
use agentsh_policy::commands::Invocation;
use agentsh_policy::glob::{GlobToken, expand_braces};
use agentsh_policy::{Context, Policy, Rule};

use super::files::{patterns, shared_paths};
use super::{Section, distinct};
use crate::policy::examples::{self, Path, choices};
use crate::policy::outline::YamlNode;

type Argv = Vec<Vec<u8>>;

const USUAL_FOLDER: &[u8] = b"/usr/bin";
const ODD_ARGUMENT: &[u8] = b"~Z=7/";

pub struct CommandSection<'a> {
    context: &'a Context<'a>,
    depths: Vec<u32>,
    of_environments: bool,
}

pub struct SampleLine {
    /// A name stands for `**/NAME`.
    program: Path,
    /// Examples of the arguments that it asks for. Empty if it asks for none.
    arguments: Vec<Argv>,
}

#[derive(PartialEq)]
pub struct Start {
    depth: u32,
    /// False for the program that a redirect has led to.
    redirects: bool,
}

impl<'a> CommandSection<'a> {
    pub fn new(context: &'a Context<'a>, rules: &[&YamlNode]) -> Self {
        let limits = rules.iter().filter_map(|rule| rule.get("context")).flat_map(YamlNode::pairs);
        let limits = limits.filter_map(|(_, limit)| limit.text()?.trim().parse::<u32>().ok());
        let around = limits.flat_map(|limit| [limit.saturating_sub(1), limit, limit.saturating_add(1)]);
        Self { context, depths: distinct([0, 1].into_iter().chain(around)), of_environments: false }
    }

    pub fn of_environments(context: &'a Context<'a>) -> Self {
        Self { context, depths: vec![0], of_environments: true }
    }

    fn lines(&self, entry: &str, rule: &YamlNode) -> Vec<SampleLine> {
        let mut words = entry.split_whitespace();
        let program = words.next().unwrap_or("*");
        let programs = match program {
            "[" => vec![vec![None, Some(examples::exactly(b"["))]],
            _ if program.contains('/') => patterns(program, rule, self.context),
            _ => examples::names(&program.to_ascii_lowercase())
                .into_iter()
                .map(|name| vec![None, Some(name)])
                .collect(),
        };
        let fillings = |word: &str| -> Argv {
            let alternatives = expand_braces(word).unwrap_or_default();
            let names = alternatives.iter().flat_map(|text| examples::names(text));
            // `of_name` leaves out `.` and `..`, which are arguments like any other.
            names
                .flat_map(|name| examples::of_name(&[&[GlobToken::Byte(b' ')], &name[..]].concat()))
                .map(|it| it[1..].to_vec())
                .collect()
        };
        let mut arguments = choices(&words.map(fillings).collect::<Vec<_>>());
        let quoted = rule.words("args_match").map(|(_, text)| regex_syntax::escape(text));
        let expressions: Vec<String> =
            rule.words("args_patterns").map(|(_, text)| text.to_owned()).chain(quoted).collect();
        if !expressions.is_empty() {
            let texts = expressions.iter().flat_map(|expression| examples::of_expression(expression));
            let found: Vec<Argv> =
                texts.map(|text| text.split(|&byte| byte == b' ').map(<[u8]>::to_vec).collect()).collect();
            let both = choices(&[found.clone(), arguments])
                .into_iter()
                .flat_map(|it| [[&it[1][..], &it[0]].concat(), it.concat()]);
            arguments = distinct(found.into_iter().chain(both));
        }
        arguments.retain(|words| !words.is_empty());
        programs.into_iter().map(|program| SampleLine { program, arguments: arguments.clone() }).collect()
    }
}

/// Each of the programs with each of the arguments, alone and among others.
fn argvs(programs: Vec<Vec<u8>>, arguments: &[Argv]) -> Vec<Argv> {
    let (none, odd) = ([Vec::new()], [ODD_ARGUMENT.to_vec()]);
    let arguments = if arguments.is_empty() { &none } else { arguments };
    let among =
        arguments.iter().flat_map(|words| [[&words[..], &odd].concat(), [&odd[..], words, &odd].concat()]);
    let arguments: Vec<Argv> = arguments.iter().cloned().chain(among).collect();
    let installed = |path: Vec<u8>| {
        if path.iter().rposition(|&byte| byte == b'/') == Some(0) {
            [USUAL_FOLDER, &path].concat()
        } else {
            path
        }
    };
    let programs = programs.into_iter().map(|path| vec![installed(path)]).collect();
    choices(&[programs, arguments]).iter().map(|parts| parts.concat()).collect()
}

fn invocation<'a>(argv: &'a Argv, start: &Start) -> Invocation<'a> {
    Invocation { typed: &argv[0], resolved: &argv[0], args: &argv[1..], depth: start.depth }
}

impl Section for CommandSection<'_> {
    type Shape = SampleLine;
    type Subject = Argv;
    type Manner = Start;

    fn title(&self) -> &'static str {
        if self.of_environments { "env_rules" } else { "command_rules" }
    }

    fn entries<'n>(&self, rule: &'n YamlNode) -> Vec<(&'n YamlNode, Vec<SampleLine>)> {
        super::entries_or(rule, ("commands", "*"), |text| self.lines(text, rule))
    }

    fn holes(&self, rule: &YamlNode) -> Vec<SampleLine> {
        rule.words("except").flat_map(|(_, text)| self.lines(text, rule)).collect()
    }

    fn manners(&self, rule: &YamlNode) -> Vec<Start> {
        let again = rule.get("redirect_to").is_none() && !self.of_environments;
        let passes = [true].into_iter().chain(again.then_some(false));
        passes
            .flat_map(|redirects| self.depths.iter().map(move |&depth| Start { depth, redirects }))
            .collect()
    }

    fn instances(&self, line: &SampleLine) -> Vec<Argv> {
        argvs(examples::of_path(&line.program), &line.arguments)
    }

    /// Arguments are not mixed: `git status` and `git push` share only lines that nobody means.
    fn shared(&self, one: &SampleLine, other: &SampleLine) -> Vec<Argv> {
        argvs(shared_paths(&one.program, &other.program), &[&one.arguments[..], &other.arguments].concat())
    }

    fn matching<'p>(&self, policy: &'p Policy, argv: &Argv, start: &Start) -> Vec<&'p Rule> {
        let call = invocation(argv, start);
        if self.of_environments {
            policy.environment.matching(&call)
        } else {
            policy.commands.matching(&call)
        }
    }

    fn decide<'p>(&self, policy: &'p Policy, argv: &Argv, start: &Start) -> Option<&'p Rule> {
        if self.of_environments {
            return self.matching(policy, argv, start).first().copied();
        }
        Some(&policy.commands.decide(&invocation(argv, start), start.redirects).rule)
    }

    fn show(&self, argv: &Argv, start: &Start) -> String {
        let mut argv = argv.clone();
        if let Some([b'/', name @ ..]) =
            argv[0].strip_prefix(USUAL_FOLDER).filter(|rest| !rest[1.min(rest.len())..].contains(&b'/'))
        {
            argv[0] = name.to_vec();
        }
        let depth = if start.depth == 0 { String::new() } else { format!(" (at depth {})", start.depth) };
        format!(
            "exec {}{depth}{}",
            command_line(&argv),
            if start.redirects { "" } else { " (after a redirect)" }
        )
    }
}
