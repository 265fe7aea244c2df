//! The one way to ask for a decision without acting on it.
//!
//! A question goes to the brokers, the resolver and the proxy, which is the code that a session
//! meets. `policy explain`, `policy test`, `why` and the API's `policy/test` all ask here.

use std::net::IpAddr;
use std::sync::Arc;

use agentsh_base::text::{command_line, lossy};
use agentsh_broker::{DryRun, FileVerdict, Identity, find_program, is_executable};
use agentsh_egress::{DryVerdict, Egress, EgressConfig, NetKind, Upstream};
use agentsh_packages::registries::Registries;
use agentsh_policy::launches::launched;
use agentsh_policy::network::{Host, Query, Request};
use agentsh_policy::question::{Answer, Enforcer, OracleError, Question, Ruling, STAND_INS};
use agentsh_policy::{Decision, Policy, Rule, environment};

use crate::config::Config;
use crate::policies::as_user;
use crate::{Engine, Error, Session, places};

type Result<T, E = OracleError> = std::result::Result<T, E>;

/// How many wrappers and redirects may lead to one another.
const MAX_LAUNCHES: usize = 64;

impl Engine {
    /// Asks under the policy of `session`, or else under the default policy as `user` would get it.
    pub fn ask(
        &self,
        user: &Identity,
        session: Option<&Session>,
        question: &Question,
    ) -> Result<Answer, Error> {
        let (user, policy) = match (session, question) {
            // A reload leaves the file rules as they were.
            (Some(session), Question::File { .. }) => (&session.owner, Arc::clone(&session.policy)),
            (Some(session), _) => (&session.owner, Arc::clone(&session.live.read())),
            (None, _) => {
                let home = agentsh_base::accounts::account_home(user.uid).unwrap_or("/nonexistent".into());
                let policy = self.default_policy(user, self.default_workspace(), &home)?;
                crate::consult_ledger(&policy, user.uid);
                (user, Arc::new(policy))
            }
        };
        let environment = session.map_or(&[][..], |session| &session.base_environment);
        let oracle = LiveOracle { config: &self.config, environment, egress: Some(&self.network.egress) };
        let answer = match question {
            Question::Connect { .. } => oracle.ask(&policy, question),
            _ => as_user(user, || Ok(oracle.ask(&policy, question))).map_err(Error::io("test the policy"))?,
        };
        Ok(answer?)
    }
}

pub struct LiveOracle<'a> {
    pub config: &'a Config,
    /// Programs are looked up in its `PATH`.
    pub environment: &'a [Vec<u8>],
    /// A running daemon's, which has the threat feeds.
    pub egress: Option<&'a Egress>,
}

impl LiveOracle<'_> {
    pub fn ask(&self, policy: &Arc<Policy>, question: &Question) -> Result<Answer> {
        let dry_run = || DryRun::new(Arc::clone(policy));
        match question {
            Question::File { op, path, as_found, program } => {
                let found = dry_run()?.file(path, *op, *as_found, program.as_deref());
                Ok(file(path, found.map_err(|cause| OracleError::Path { path: lossy(path), cause })?))
            }
            Question::Exec { program, argv, depth } => {
                exec(&dry_run()?, self.environment.to_vec(), program.clone(), argv.clone(), *depth)
            }
            Question::Connect { host, port, address, request } => {
                let request = request.as_ref().map(|(method, path)| Request {
                    methods: vec![method],
                    path,
                    service: None,
                });
                connect(self, policy, (host, *port), *address, request.as_ref())
            }
            Question::Call(name) => {
                let rule = policy.mcp.decide(name, agentsh_policy::mcp::Definition::Later).clone();
                let is_pinned = rule.permits() && policy.mcp.pinning.is_some();
                let notes = Vec::from_iter(
                    is_pinned.then(|| "its definition is compared with its pin as well".to_owned()),
                );
                let verdict = Ruling {
                    operation: "call",
                    target: name.to_string(),
                    rule,
                    layer: Enforcer::ModelGateway,
                };
                Ok(Answer::new(verdict, notes))
            }
            Question::Push(change) => {
                let (target, rule) = (change.to_string(), policy.git.decide(change).clone());
                let note = "the network rules have to allow the host as well; ask with `connect HOST:PORT`";
                let notes = Vec::from_iter(rule.permits().then(|| note.to_owned()));
                let verdict = Ruling { operation: "push", target, rule, layer: Enforcer::Proxy };
                Ok(Answer::new(verdict, notes))
            }
        }
    }
}

fn file_step(FileVerdict { op, path, rule, .. }: &FileVerdict) -> Ruling {
    let pathless = || Rule::built_in("no-path", Decision::Allow, "A pipe or a socket has no path to judge.");
    Ruling {
        operation: op.name(),
        target: lossy(path),
        rule: rule.clone().unwrap_or_else(pathless),
        layer: Enforcer::Files,
    }
}

fn file(asked: &[u8], found: FileVerdict) -> Answer {
    let (mut verdict, mut notes) = (file_step(&found), Vec::new());
    for guard in found.guards.iter().filter(|_| verdict.rule.permits()) {
        notes.push(format!("rule {} [{}] still judges what is written", guard.name, guard.origin));
    }
    if let Some((rule, from)) = found.redirect {
        notes.push(format!("rule {} sends {} to {}", rule.name, lossy(&from), verdict.target));
        if verdict.rule.permits() {
            notes.push(format!(
                "there, rule {} [{}] lets it go ahead",
                verdict.rule.name, verdict.rule.origin
            ));
            verdict.rule = rule;
        }
    } else if asked.starts_with(b"/") && asked != found.path {
        notes.push(format!("{} leads to {}", lossy(asked), verdict.target));
    }
    if !found.exists
        && verdict.rule.name != "self-protection"
        && !agentsh_policy::files::Ops::CREATE.contains(found.op)
    {
        notes.push("there is no such file now".to_owned());
    }
    Answer::new(verdict, notes)
}

/// Follows the command through its wrappers and redirects, as far as that can be foreseen.
fn exec(
    dry_run: &DryRun,
    mut variables: Vec<Vec<u8>>,
    mut name: Vec<u8>,
    mut argv: Vec<Vec<u8>>,
    mut depth: u32,
) -> Result<Answer> {
    let (mut redirects, mut redirect) = (true, None);
    let (mut first, mut notes, mut programs) = (None, Vec::new(), Vec::new());
    for _ in 0..MAX_LAUNCHES {
        let typed = find_program(&name, &variables, is_executable)
            .unwrap_or_else(|_| [b"/usr/bin/", &name[..]].concat());
        let found = dry_run
            .exec(&typed, argv.clone(), depth, redirects)
            .map_err(|cause| OracleError::Program { program: lossy(&typed), cause })?;
        programs.extend(found.files.iter().map(|(typed, file)| (typed.clone(), file.path.clone())));
        let (Some((_, own)), Some((_, loaded))) = (found.files.first(), found.files.last()) else { break };
        let target = command_line([std::slice::from_ref(&own.path), &argv[1..]].concat());
        notes.extend((!own.exists).then(|| format!("{} is not installed here", lossy(&name))));
        notes.extend(
            (found.files.len() > 1)
                .then(|| format!("{} is a script for {}", lossy(&own.path), lossy(&loaded.path))),
        );

        let step = |rule: Rule| Ruling {
            operation: "exec",
            target: target.clone(),
            rule,
            layer: Enforcer::Commands,
        };
        let ruled = found.rule.clone().map(step);
        let readings = found.files.iter().map(|(_, file)| file_step(file));
        if let Some(verdict) = ruled.iter().cloned().chain(readings).find(|step| step.rule.refuses()) {
            return Ok(Answer { verdict, notes, programs, redirect });
        }
        let next = match (found.redirect, &found.wrapper) {
            (Some(instead), _) => {
                notes.push(format!("{} runs instead", command_line(&instead)));
                if !find_program(&instead[0], &variables, is_executable)
                    .is_ok_and(|path| is_executable(&path))
                {
                    let mut rule = found.rule.ok_or(OracleError::NoVerdict)?;
                    (rule.decision, rule.message) =
                        (Decision::Deny, "What it redirects to is not installed.".to_owned());
                    return Ok(Answer { verdict: step(rule), notes, programs, redirect });
                }
                redirect = redirect.or(Some(lossy(&instead.join(&b' '))));
                redirects = false;
                Some(instead)
            }
            (None, Some(wrapper)) => launched(&loaded.path, wrapper).map(|launched| {
                notes.push(format!("{} starts {}", lossy(&loaded.path), command_line(&launched.argv)));
                launched.variables.into_iter().for_each(|entry| environment::set(&mut variables, entry));
                (depth, redirects) = (depth.saturating_add(ruled.is_some().into()), true);
                launched.argv
            }),
            (None, None) => None,
        };
        first = first.or(ruled);
        match next {
            Some(words) => (name, argv) = (words[0].clone(), words),
            None => {
                let idle = || {
                    step(Rule::built_in("wrapper", Decision::Allow, "A wrapper is judged by what it starts."))
                };
                return Ok(Answer { verdict: first.unwrap_or_else(idle), notes, programs, redirect });
            }
        }
    }
    Err(OracleError::TooManyLaunches(MAX_LAUNCHES))
}

fn connect(
    oracle: &LiveOracle<'_>,
    policy: &Arc<Policy>,
    (host, port): (&Host, u16),
    address: Option<IpAddr>,
    request: Option<&Request<'_>>,
) -> Result<Answer> {
    let registries = Arc::new(Registries::new(places::registries_file(oracle.config.file.as_deref())));
    registries.check()?;
    let config = EgressConfig::of_this_machine(Default::default(), registries.clone(), Upstream::default());
    let egress = Egress::for_dry_run(config, oracle.egress);
    let (rules, mut notes) = (Arc::clone(policy), Vec::new());
    let gateway = egress.gateway(Arc::new(move || Arc::clone(&rules)), None);
    let assumed = address.unwrap_or(STAND_INS[0].into());
    let steps = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(gateway.dry_run((host, port), request, assumed));

    let is_verdict =
        |step: &&DryVerdict| matches!(step.kind, NetKind::Dns | NetKind::Connect | NetKind::HttpRequest);
    let last = steps.iter().rfind(is_verdict).ok_or(OracleError::NoVerdict)?;
    for DryVerdict { rule, address, port, .. } in steps.iter().filter(|step| !is_verdict(step)) {
        let to = address
            .filter(|&it| it != assumed)
            .map_or("another host".to_owned(), |it| Host::Address(it).to_string());
        let port = port.map(|port| format!(" at port {port}")).unwrap_or_default();
        notes.push(format!("rule {} [{}] sends it to {to}{port}", rule.name, rule.origin));
    }
    let ecosystems = policy.network.ecosystems().into_iter();
    let unlearnt: Vec<&str> =
        ecosystems.filter(|it| last.rule.refuses() && !registries.is_settled(it)).collect();
    let is_loopback = last.address.is_some_and(|it| it.is_loopback());
    let caveats = [
        (
            address.is_none() && last.address == Some(assumed),
            "the name was not looked up; this holds if its address is a public one",
        ),
        (last.inspects, "each request to it is judged in its turn; ask with `request METHOD URL`"),
        (
            oracle.egress.is_none() && !oracle.config.feeds.is_empty() && last.rule.permits(),
            "the threat feeds were not consulted",
        ),
        (
            !unlearnt.is_empty(),
            "this machine's package registries are not on record yet; `agentsh registries` records them",
        ),
        (
            policy.own_listeners.is_some() && is_loopback && last.rule.refuses() && last.rule.is_default(),
            "it is allowed while the session itself listens on that port",
        ),
    ];
    notes.extend(caveats.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned()));
    let layer = match last.kind {
        NetKind::Dns => Enforcer::Resolver,
        _ if last.by_broker => Enforcer::Sockets,
        _ => Enforcer::Proxy,
    };
    let (operation, target) = match request {
        Some(request) => ("request", format!("{} {host}:{port}{}", request.methods[0], request.path)),
        None => ("connect", format!("{host}:{port}")),
    };
    let name = if let Host::Name(name) = host { Some(name.as_str()) } else { None };
    let query = Query { name, address: last.address, port, vouched: false };
    let redirect = policy.network.judge(&query, &*registries).redirect_to.filter(|_| !last.rule.refuses());
    let redirect = redirect.map(|to| format!("{}:{}", to.host, to.port.unwrap_or(port)));
    Ok(Answer {
        redirect,
        ..Answer::new(Ruling { operation, target, rule: last.rule.clone(), layer }, notes)
    })
}
