//! What a policy would say to an operation, without doing it.

use std::path::Path;
use std::sync::Arc;

use agentsh_base::path::bytes;
use agentsh_policy::files::Ops;
use agentsh_policy::question::Question;
use agentsh_policy::{Decision, Rule};
use agentsh_session::{Error, verdict};
use serde_json::{Value, json};

use crate::arguments::Arguments;
use crate::files::real_path;
use crate::server::ApiCall;

impl ApiCall {
    pub async fn test_policy(&self, arguments: &Arguments) -> Result<Value, Error> {
        let (user, engine) = (self.peer.reader()?.clone(), Arc::clone(&self.engine));
        let session = arguments.text("session_id")?.map(|_| self.session(arguments)).transpose()?;
        let locate = |given: &str| match &session {
            Some(session) => bytes(&real_path(session, given)),
            None => bytes(&engine.default_workspace().join(given)),
        };
        let Some(question) = question(arguments.required("operation")?, arguments.required("path")?, locate)?
        else {
            return Ok(describe(
                &Rule::built_in("metadata", Decision::Allow, "Metadata is never hidden."),
                None,
            ));
        };
        let answer =
            agentsh_session::blocking(move || engine.ask(&user, session.as_deref(), &question)).await?;
        Ok(describe(&answer.verdict.rule, answer.redirect))
    }
}

/// `None` for an operation that no rule can refuse.
fn question(
    operation: &str,
    target: &str,
    locate: impl Fn(&str) -> Vec<u8>,
) -> Result<Option<Question>, Error> {
    let op = match (operation, operation.strip_prefix("file_")) {
        ("exec", _) => {
            let unclosed = || Error::Invalid("the command line has a quote that is never closed".to_owned());
            let mut words = shlex::split(target).ok_or_else(unclosed)?;
            let program =
                words.first_mut().filter(|word| word.contains('/') && Path::new(word).is_relative());
            program.into_iter().for_each(|word| *word = agentsh_base::text::lossy(&locate(word)));
            return Ok(Some(Question::exec(words.into_iter().map(String::into_bytes).collect(), 0)?));
        }
        ("net_connect", _) => return Ok(Some(Question::connect(target, None)?)),
        (_, Some("read")) => Ops::OPEN,
        (_, Some("write")) => Ops::MODIFY,
        (_, Some("create")) => Ops::MKFILE,
        (_, Some("delete")) => Ops::UNLINK,
        (_, Some(other)) => other.parse()?,
        _ => {
            let expected = "`operation` must be exec, net_connect, or file_ and a file operation";
            return Err(Error::Invalid(expected.to_owned()));
        }
    };
    Ok((!op.is_empty()).then(|| Question::File { op, path: locate(target), as_found: true, program: None }))
}

fn describe(rule: &Rule, redirect: Option<String>) -> Value {
    let verdict = verdict(rule);
    let mut described = json!({
        "decision": verdict.effective_decision,
        "policy_decision": verdict.decision,
        "rule": verdict.rule,
        "reason": verdict.message,
        "source": verdict.source,
    });
    if let Some(redirect) = redirect {
        described["redirect"] = redirect.into();
    }
    described
}
