//! What a policy would say to an operation, without doing it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentsh_base::path::bytes;
use agentsh_base::text::lossy;
use agentsh_broker::{Identity, find_program, is_executable};
use agentsh_egress::Egress;
use agentsh_egress::registries::ECOSYSTEMS;
use agentsh_policy::commands::Invocation;
use agentsh_policy::files::{Anyone, Ops};
use agentsh_policy::network::{Query, RegistryHosts, normalize};
use agentsh_policy::{Policy, Rule};
use serde_json::{Value, json};

use super::Call;
use super::arguments::Arguments;
use super::files::real_path;
use crate::events::verdict;
use crate::{Error, policies};

impl Call {
    pub(super) async fn test_policy(&self, arguments: &Arguments) -> Result<Value, Error> {
        let (user, engine) = (self.peer.reader()?.clone(), Arc::clone(&self.engine));
        let session = arguments.text("session_id")?.map(|_| self.session(arguments)).transpose()?;
        let (operation, target) =
            (arguments.required("operation")?.to_owned(), arguments.required("path")?.to_owned());
        let judging = tokio::task::spawn_blocking(move || {
            let (user, fixed, live, path) = match &session {
                Some(it) => {
                    (&it.owner, Arc::clone(&it.policy), Arc::clone(&it.live.read()), real_path(it, &target))
                }
                None => {
                    let workspace =
                        engine.config.default_workspace.as_deref().unwrap_or(Path::new("/workspace"));
                    let home =
                        agentsh_base::accounts::account_home(user.uid).unwrap_or("/nonexistent".into());
                    let policy = Arc::new(engine.default_policy(&user, workspace, &home)?);
                    (&user, Arc::clone(&policy), policy, workspace.join(&target))
                }
            };
            match (operation.as_str(), operation.strip_prefix("file_")) {
                ("exec", _) => command(&live, user, &target),
                ("net_connect", _) => connection(&live, &engine.network.egress, &target),
                (_, Some(word)) => file(&fixed, user, word, &path),
                _ => Err(Error::Invalid(
                    "`operation` must be exec, net_connect, or file_ and a file operation".to_owned(),
                )),
            }
        });
        judging.await.map_err(Error::io("test the policy"))?
    }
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

/// `path` with the links followed in as much of it as exists.
fn resolve(path: &Path) -> PathBuf {
    let existing =
        path.ancestors().find_map(|above| Some((above.canonicalize().ok()?, path.strip_prefix(above).ok()?)));
    let Some((mut resolved, rest)) = existing else { return path.to_owned() };
    for name in rest {
        if name == ".." { _ = resolved.pop() } else { resolved.push(name) }
    }
    resolved
}

fn file(policy: &Policy, user: &Identity, word: &str, path: &Path) -> Result<Value, Error> {
    let op = match word {
        "read" => Ops::OPEN,
        "write" => Ops::MODIFY,
        "create" => Ops::MKFILE,
        "delete" => Ops::UNLINK,
        other => other.parse().map_err(Error::Invalid)?,
    };
    if op.is_empty() {
        let rule = Rule::built_in("metadata", agentsh_policy::Decision::Allow, "Metadata is never hidden.");
        return Ok(describe(&rule, None));
    }
    let resolved = policies::as_user(user, || {
        Ok(match path.parent().zip(path.file_name()) {
            // These act on a link itself.
            Some((folder, name)) if op.intersects(Ops::DELETE | Ops::RENAME) => resolve(folder).join(name),
            _ => resolve(path),
        })
    });
    let resolved = resolved.map_err(Error::io("resolve the path"))?;
    Ok(describe(policy.files.decide(&bytes(&resolved), op, &Anyone), None))
}

fn command(policy: &Policy, user: &Identity, line: &str) -> Result<Value, Error> {
    let words: Vec<Vec<u8>> = line.split_whitespace().map(Into::into).collect();
    let (name, args) =
        words.split_first().ok_or_else(|| Error::Invalid("no command was given".to_owned()))?;
    let found = policies::as_user(user, || {
        let typed = find_program(name, &[], is_executable).unwrap_or_else(|_| name.clone());
        let resolved = if typed.starts_with(b"/") {
            bytes(&resolve(agentsh_base::path::path(&typed)))
        } else {
            typed.clone()
        };
        Ok((typed, resolved))
    });
    let (typed, resolved) = found.map_err(Error::io("find the program"))?;
    let verdict =
        policy.commands.decide(&Invocation { typed: &typed, resolved: &resolved, args, depth: 0 }, true);
    Ok(describe(&verdict.rule, verdict.redirect.as_ref().map(|to| lossy(&to.argv(args).join(&b' ')))))
}

struct Recorded<'a>(&'a Egress);

impl RegistryHosts for Recorded<'_> {
    fn ports(&self, ecosystem: &'static str, host: &str) -> Vec<u16> {
        let endpoints = self.0.registries().recorded(ecosystem);
        endpoints.iter().filter(|it| it.host.trim_matches(['[', ']']) == host).map(|it| it.port).collect()
    }
}

/// A name is not looked up, so rules about the address that it would have do not speak.
fn connection(policy: &Policy, egress: &Egress, target: &str) -> Result<Value, Error> {
    let mistaken = || Error::Invalid(format!("`{target}` is not HOST:PORT"));
    let (host, port) = target.rsplit_once(':').ok_or_else(mistaken)?;
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let name = if address.is_some() { None } else { Some(normalize(host).ok_or_else(mistaken)?) };
    let query =
        Query { name: name.as_deref(), address, port: port.parse().map_err(|_| mistaken())?, vouched: false };
    let hosts = Recorded(egress);
    let is_registry = |name: &&str| {
        ECOSYSTEMS.iter().any(|it| !hosts.ports(it, name).is_empty())
            || policy.preset_registries.iter().any(|it| it == name)
    };
    let listed = query.name.filter(|name| !is_registry(name)).and_then(|name| egress.feeds()?.check(name));
    let verdict = policy.network.judge(&query, &hosts);
    Ok(match listed.filter(|rule| rule.refuses()) {
        Some(rule) => describe(&rule, None),
        None => describe(
            verdict.rule,
            verdict.redirect_to.map(|to| format!("{}:{}", to.host, to.port.unwrap_or(query.port))),
        ),
    })
}
