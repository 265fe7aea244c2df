//! Judges pushes by `git_rules`, on git's smart HTTP protocol.
//!
//! A push begins with the refs that it changes, and its pack begins with the new commits. That much is
//! held back and read. The server then gets the same bytes, or none.

mod ancestry;
mod body;
mod commands;
pub(crate) mod hosts;
mod pack;
mod push;
mod report;

use std::io::BufReader;

use agentsh_policy::git::{RefChange, RefOp, Repo};
use agentsh_policy::network::{Host, percent_decode};
use agentsh_policy::{Decision, Rule};
use flate2::bufread::MultiGzDecoder;
use hyper::body::{Body as _, Incoming};
use hyper::header::{CONTENT_TYPE, EXPECT};
use hyper::{Method, Request, Response};

use self::body::BodyReader;
pub use self::commands::{RefUpdate, RefUpdates};
use self::push::MAX_READ;
pub use self::push::{Malformed, read};
use crate::listeners::Flow;
use crate::model::content::Coding;
use crate::observer::AppAction;
use crate::proxy::body::{Body, unchanged};
use crate::proxy::plan::{DialError, Plan};

const MALFORMED_RULE: &str = "git-push-malformed";
const SERVICE: &str = "git-receive-pack";
const UNPROVEN: &str =
    "An update counts as `force` unless the commits that are pushed lead back to the old one.";

pub(crate) enum Screened {
    Passed(Request<Body>),
    /// With the report that git expects of a server which rejects a push.
    Rejected(Response<Body>),
}

/// The path in lower case, with the escapes undone that a chain of servers might undo.
fn plain_path<B>(request: &Request<B>) -> String {
    let decoded = (0..4).fold(request.uri().path().as_bytes().to_vec(), |path, _| percent_decode(&path));
    String::from_utf8_lossy(&decoded).to_ascii_lowercase()
}

fn is_push(request: &Request<Incoming>) -> bool {
    let mut kinds = request.headers().get_all(CONTENT_TYPE).iter();
    let names_service = |text: &[u8]| String::from_utf8_lossy(text).to_ascii_lowercase().contains(SERVICE);
    !request.body().is_end_stream()
        && (plain_path(request).contains(SERVICE) || kinds.any(|kind| names_service(kind.as_bytes())))
}

/// git's older protocol writes refs as files, over WebDAV.
fn is_dumb_push(request: &Request<Incoming>) -> bool {
    let path = plain_path(request);
    match *request.method() {
        Method::GET | Method::HEAD | Method::POST | Method::OPTIONS => false,
        ref method => {
            [".git/refs/", ".git/packed-refs"].iter().any(|part| path.contains(part))
                || method == "LOCK" && path.split('/').any(|name| name == "refs")
        }
    }
}

/// Lets all but a push pass unread. The request's path has been normalised.
pub(crate) async fn screen(
    request: Request<Incoming>,
    caller: &Flow,
    plan: &Plan,
    host: &Host,
) -> Result<Screened, DialError> {
    if is_dumb_push(&request) {
        let message =
            "Pushes to this host are judged by git_rules, so git has to use its smart HTTP protocol.";
        let rule = caller.policy().git.unreadable(host, MALFORMED_RULE, message);
        if rule.refuses() {
            return Err(plan.refuse(caller, rule));
        }
        plan.note(caller, &rule);
    }
    if !is_push(&request) {
        return Ok(Screened::Passed(request.map(unchanged)));
    }
    let refuse = |cause: Malformed| {
        let message = format!("The push cannot be judged, so it was not sent: {cause}.");
        plan.refuse(caller, Rule::built_in(MALFORMED_RULE, Decision::Deny, &message))
    };
    let (mut head, incoming) = request.into_parts();
    let folder = head.uri.path().strip_suffix(SERVICE).filter(|folder| folder.ends_with('/'));
    let repo = folder.and_then(|it| Repo::new(host.clone(), it)).ok_or(Malformed::Path).map_err(refuse)?;
    let is_gzip = match Coding::of(&head.headers) {
        Ok(Coding::Identity) => false,
        Ok(Coding::Gzip) => true,
        _ => return Err(refuse(Malformed::Encoding)),
    };

    let turn = caller.session.pushes.acquire().await.map_err(DialError::other)?;
    let mut recorder = BodyReader::new(incoming, 2 * MAX_READ);
    let reading = tokio::task::spawn_blocking(move || {
        let commands = if is_gzip {
            read(BufReader::new(MultiGzDecoder::new(&mut recorder)))
        } else {
            read(&mut recorder)
        };
        (commands, recorder)
    });
    let (commands, recorder) = reading.await.map_err(DialError::other)?;
    drop(turn);
    let commands = commands.map_err(refuse)?;

    let verdicts = judge(caller, &repo, &commands.list).await;
    let Some(refusal) = verdicts.iter().find(|rule| rule.refuses()) else {
        head.headers.remove(EXPECT);
        return Ok(Screened::Passed(Request::from_parts(head, recorder.replay())));
    };
    // git reads no reply until it has sent everything.
    recorder.discard().await;
    let reply = report::rejection(&commands, &verdicts);
    reply.map(Screened::Rejected).ok_or_else(|| DialError::Refused(Box::new(refusal.clone())))
}

/// The verdict on each command. Of a push that is refused, only the refusals are reported.
async fn judge(caller: &Flow, repo: &Repo, commands: &[RefUpdate]) -> Vec<Rule> {
    let change = |command: &RefUpdate| RefChange {
        repo: repo.clone(),
        name: String::from_utf8_lossy(&command.name).into_owned(),
        operation: command.operation,
    };
    let (policy, changes) = (caller.policy(), commands.iter().map(change).collect::<Vec<_>>());
    let mut verdicts: Vec<Rule> = changes.iter().map(|it| policy.git.decide(it).clone()).collect();
    let is_refused = |verdicts: &[Rule]| verdicts.iter().any(|rule| rule.refuses() && !rule.asks());
    // One question for each rule, about all of its refs.
    while let Some(rule) = verdicts.iter().find(|it| it.asks()).filter(|_| !is_refused(&verdicts)).cloned() {
        let own = changes.iter().zip(&verdicts).filter(|(_, it)| it.is(&rule));
        let refs: Vec<String> = own.map(|(it, _)| format!("{} {}", it.name, it.operation.name())).collect();
        let target = format!("{repo} {}", refs.join(", "));
        let answered = caller.observer.ask_about(AppAction::push(&target, &rule)).await;
        verdicts.iter_mut().filter(|it| it.is(&rule)).for_each(|it| it.clone_from(&answered));
    }
    let is_refused = is_refused(&verdicts);
    for (change, rule) in changes.iter().zip(&mut verdicts) {
        let as_update = RefChange { operation: RefOp::Update, ..change.clone() };
        if rule.refuses() && change.operation == RefOp::Force && policy.git.decide(&as_update).permits() {
            rule.message = format!("{} {UNPROVEN}", rule.message).trim().to_owned();
        }
        if rule.refuses() == is_refused && !rule.asks() {
            caller.observer.record_action(AppAction::push(&change.to_string(), rule));
        }
    }
    verdicts
}
