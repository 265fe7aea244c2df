//! `policy test`: the `tests` of a policy, and the refusals that the policies it extends promise.

use agentsh_policy::expectations::Expectation;
use agentsh_policy::yaml::{self, List};
use agentsh_policy::{Context, Decision, LoadError, Origin, ValueError, presets};
use serde::Deserialize;

use crate::policy::Opened;
use crate::policy::text::{abbreviate, expand};
use agentsh_policy::question::{Answer, Oracle, Question, file_op};

/// One operation of one test.
pub struct Case {
    pub name: Option<String>,
    pub origin: Origin,
    /// As it is written: `read ~/.ssh/id_rsa`.
    pub operation: String,
    pub expected: Decision,
    pub expected_rule: Option<String>,
    /// It comes from a policy that this one extends.
    pub inherited: bool,
    /// As a diagnostic would give it, so that `read .env` and `read /workspace/.env` are one.
    meaning: String,
    question: Question,
}

pub struct TestOutcome {
    pub case: Case,
    pub answer: Answer,
}

impl TestOutcome {
    pub fn passed(&self) -> bool {
        let verdict = &self.answer.verdict;
        verdict.meets(self.case.expected)
            && self.case.expected_rule.as_ref().is_none_or(|name| *name == verdict.rule.name)
    }
}

#[derive(Deserialize)]
struct Tests {
    #[serde(default)]
    tests: List<Expectation>,
}

fn question(
    test: &Expectation,
    (key, target): (&str, &str),
    context: &Context<'_>,
) -> Result<Question, ValueError> {
    // A relative path is one in the workspace, wherever the tests are run from.
    let path = |text: &[u8]| match expand(text, context) {
        path if path.starts_with(b"/") => path,
        path => [&context.workspace[..], b"/", &path].concat(),
    };
    if let Some(op) = file_op(key) {
        let program = test.program.as_ref().map(|program| context.host.resolve(&path(program.as_bytes())));
        return Ok(Question::File { op, path: path(target.as_bytes()), as_found: false, program });
    }
    match key {
        "connect" => Question::connect(target, None),
        "push" => target.parse().map(Question::Push),
        "mcp" => target.parse().map(Question::Call),
        "request" => {
            let (method, url) = target.trim().split_once(' ').ok_or("a request is a method and a URL")?;
            Question::request(method, url.trim(), None)
        }
        _ => {
            let mut argv = shlex::bytes::split(target.as_bytes()).ok_or("a quote is never closed")?;
            argv.iter_mut().take(1).filter(|name| name.contains(&b'/')).for_each(|name| *name = path(name));
            Question::exec(argv, test.depth.map_or(0, |depth| depth.0.0))
        }
    }
}

/// A nearer policy's test of an operation takes the place of a farther one's.
fn cases(opened: &Opened<'_>) -> Result<Vec<Case>, LoadError> {
    let own = &opened.policy.source().label;
    let (mut cases, mut settled) = (Vec::new(), std::collections::HashSet::new());
    for source in opened.policy.sources().iter().skip_while(|source| source.label != *own) {
        let preset = presets::all()
            .find(|(name, _)| source.built_in && source.label.strip_prefix("preset:") == Some(name));
        let Tests { tests } =
            yaml::parse(&source.label, preset.map_or(&source.text, |(_, text)| text.as_bytes()))?;
        let (inherited, mut here) = (source.label != *own, Vec::new());
        for (test, written) in
            tests.0.iter().flat_map(|test| test.operations().map(move |written| (test, written)))
        {
            let (operation, expected) = (format!("{} {}", written.0, written.1), test.expect.value.0);
            let question = question(test, written, opened.context).map_err(|cause| {
                LoadError::new(&source.label, Some(test.line()), format!("test `{operation}`: {cause}"))
            })?;
            let meaning = match &question {
                Question::File { path, .. } => format!("{} {}", written.0, abbreviate(path, opened.context)),
                _ => operation.clone(),
            };
            let identity = (meaning.clone(), test.program.clone(), test.depth.map(|depth| depth.0.0));
            // A policy may well be stricter than what it extends, and by rules of its own.
            if !inherited || (expected == Decision::Deny && !settled.contains(&identity)) {
                cases.push(Case {
                    name: test.name.as_ref().map(|name| name.value.clone()),
                    origin: Origin {
                        file: source.label.clone(),
                        line: Some(test.line()),
                        built_in: source.built_in,
                    },
                    expected_rule: test.rule.clone().filter(|_| !inherited),
                    operation,
                    expected,
                    inherited,
                    meaning,
                    question,
                });
            }
            here.push(identity);
        }
        settled.extend(here);
    }
    Ok(cases)
}

/// The operations that the policy's author has said are to be allowed.
pub(crate) fn intended(opened: &Opened<'_>) -> Result<Vec<String>, LoadError> {
    Ok(cases(opened)?.into_iter().filter(|case| case.expected.permits()).map(|case| case.meaning).collect())
}

pub fn run(opened: &Opened<'_>, oracle: Oracle<'_>) -> Result<Vec<TestOutcome>, LoadError> {
    let ask = |case: Case| match oracle(&opened.policy, &case.question) {
        Ok(answer) => Ok(TestOutcome { case, answer }),
        Err(cause) => Err(LoadError::new(
            &case.origin.file,
            case.origin.line,
            format!("test `{}`: {cause}", case.operation),
        )),
    };
    cases(opened)?.into_iter().map(ask).collect()
}
