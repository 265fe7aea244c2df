//! Puts a question to the brokers, the resolver and the proxy: the code that a session meets.

use std::net::IpAddr;
use std::sync::Arc;

use agentsh_base::text::lossy;
use agentsh_broker::{FileVerdict, Inquiry, find_program, is_executable};
use agentsh_egress::{Egress, EgressConfig, Foreseen, Kind, Upstream};
use agentsh_policy::network::{Host, Request};
use agentsh_policy::{Decision, Policy, Rule, environment};
use agentsh_session::config::Config;
use agentsh_session::places;
use agentsh_tools::policy::question::{Answer, Layer, Question, STAND_INS, Step};
use agentsh_tools::policy::text::command_line;
use agentsh_tools::policy::wrappers::launched;
use anyhow::{Context, Result, bail};

/// How many wrappers and redirects may lead to one another.
const MAX_LAUNCHES: usize = 64;

pub fn of(config: &Config) -> impl Fn(&Arc<Policy>, &Question) -> Result<Answer, String> {
    |policy, question| ask(config, policy, question).map_err(|cause| format!("{cause:#}"))
}

pub fn ask(config: &Config, policy: &Arc<Policy>, question: &Question) -> Result<Answer> {
    let inquiry = || Inquiry::new(Arc::clone(policy));
    match question {
        Question::File { op, path, as_found, program } => {
            let found = inquiry()?.file(path, *op, *as_found, program.as_deref());
            Ok(file(path, found.with_context(|| format!("cannot tell where {:?} leads", lossy(path)))?))
        }
        Question::Exec { program, argv, depth } => exec(&inquiry()?, program.clone(), argv.clone(), *depth),
        Question::Connect { host, port, address, request } => {
            let request =
                request.as_ref().map(|(method, path)| Request { methods: vec![method], path, service: None });
            connect(config, policy, (host, *port), *address, request.as_ref())
        }
        Question::Call(name) => {
            let rule = policy.mcp.decide(name, agentsh_policy::mcp::Definition::Later).clone();
            let is_pinned = rule.permits() && policy.mcp.pinning.is_some();
            let notes = Vec::from_iter(
                is_pinned.then(|| "its definition is compared with its pin as well".to_owned()),
            );
            let verdict =
                Step { operation: "call", target: name.to_string(), rule, layer: Layer::ModelGateway };
            Ok(Answer { verdict, notes, programs: Vec::new() })
        }
        Question::Push(change) => {
            let (target, rule) = (change.to_string(), policy.git.decide(change).clone());
            let note = "the network rules have to allow the host as well; ask with `connect HOST:PORT`";
            let notes = Vec::from_iter(rule.permits().then(|| note.to_owned()));
            let verdict = Step { operation: "push", target, rule, layer: Layer::Proxy };
            Ok(Answer { verdict, notes, programs: Vec::new() })
        }
    }
}

fn file_step(FileVerdict { op, path, rule, .. }: &FileVerdict) -> Step {
    let pathless = || Rule::built_in("no-path", Decision::Allow, "A pipe or a socket has no path to judge.");
    Step {
        operation: op.name(),
        target: lossy(path),
        rule: rule.clone().unwrap_or_else(pathless),
        layer: Layer::Files,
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
    Answer { verdict, notes, programs: Vec::new() }
}

/// Follows the command through its wrappers and redirects, as far as that can be foreseen.
fn exec(inquiry: &Inquiry, mut name: Vec<u8>, mut argv: Vec<Vec<u8>>, mut depth: u32) -> Result<Answer> {
    let (mut variables, mut redirects) = (crate::environment(), true);
    let (mut first, mut notes, mut programs) = (None, Vec::new(), Vec::new());
    for _ in 0..MAX_LAUNCHES {
        let typed = find_program(&name, &variables, is_executable)
            .unwrap_or_else(|_| [b"/usr/bin/", &name[..]].concat());
        let found = inquiry
            .exec(&typed, argv.clone(), depth, redirects)
            .with_context(|| format!("{:?} cannot start", lossy(&typed)))?;
        programs.extend(found.files.iter().map(|(typed, file)| (typed.clone(), file.path.clone())));
        let (Some((_, own)), Some((_, loaded))) = (found.files.first(), found.files.last()) else { break };
        let target = command_line(&[std::slice::from_ref(&own.path), &argv[1..]].concat());
        notes.extend((!own.exists).then(|| format!("{} is not installed here", lossy(&name))));
        notes.extend(
            (found.files.len() > 1)
                .then(|| format!("{} is a script for {}", lossy(&own.path), lossy(&loaded.path))),
        );

        let step =
            |rule: Rule| Step { operation: "exec", target: target.clone(), rule, layer: Layer::Commands };
        let ruled = found.rule.clone().map(step);
        let readings = found.files.iter().map(|(_, file)| file_step(file));
        if let Some(verdict) = ruled.iter().cloned().chain(readings).find(|step| step.rule.refuses()) {
            return Ok(Answer { verdict, notes, programs });
        }
        let next = match (found.redirect, &found.wrapper) {
            (Some(instead), _) => {
                notes.push(format!("{} runs instead", command_line(&instead)));
                if !find_program(&instead[0], &variables, is_executable)
                    .is_ok_and(|path| is_executable(&path))
                {
                    let mut rule = found.rule.context("a redirect has no rule")?;
                    (rule.decision, rule.message) =
                        (Decision::Deny, "What it redirects to is not installed.".to_owned());
                    return Ok(Answer { verdict: step(rule), notes, programs });
                }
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
                return Ok(Answer { verdict: first.unwrap_or_else(idle), notes, programs });
            }
        }
    }
    bail!("the command leads through more than {MAX_LAUNCHES} wrappers and redirects")
}

fn connect(
    config: &Config,
    policy: &Arc<Policy>,
    (host, port): (&Host, u16),
    address: Option<IpAddr>,
    request: Option<&Request<'_>>,
) -> Result<Answer> {
    let egress = Egress::new(EgressConfig {
        feeds: Default::default(),
        registries_file: places::registries_file(config.file.as_deref()),
        upstream: Upstream::default(),
        resolv_conf: "/etc/resolv.conf".into(),
        hosts_file: "/etc/hosts".into(),
    });
    egress.registries().check()?;
    let (rules, mut notes) = (Arc::clone(policy), Vec::new());
    let gateway = egress.gateway(Arc::new(move || Arc::clone(&rules)), None);
    let assumed = address.unwrap_or(STAND_INS[0].into());
    let steps = crate::runtime()?.block_on(gateway.foresee((host, port), request, assumed));

    let is_verdict = |step: &&Foreseen| matches!(step.kind, Kind::Dns | Kind::Connect | Kind::HttpRequest);
    let last = steps.iter().rfind(is_verdict).context("the proxy gave no verdict")?;
    for Foreseen { rule, address, port, .. } in steps.iter().filter(|step| !is_verdict(step)) {
        let to = address
            .filter(|&it| it != assumed)
            .map_or("another host".to_owned(), |it| Host::Address(it).to_string());
        let port = port.map(|port| format!(" at port {port}")).unwrap_or_default();
        notes.push(format!("rule {} [{}] sends it to {to}{port}", rule.name, rule.origin));
    }
    let ecosystems = policy.network.ecosystems().into_iter();
    let unlearnt: Vec<&str> =
        ecosystems.filter(|it| last.rule.refuses() && !egress.registries().is_settled(it)).collect();
    let is_loopback = last.address.is_some_and(|it| it.is_loopback());
    let caveats = [
        (
            address.is_none() && last.address == Some(assumed),
            "the name was not looked up; this holds if its address is a public one",
        ),
        (last.inspects, "each request to it is judged in its turn; ask with `request METHOD URL`"),
        (!config.feeds.is_empty() && last.rule.permits(), "the threat feeds were not consulted"),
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
        Kind::Dns => Layer::Resolver,
        _ if last.by_broker => Layer::Sockets,
        _ => Layer::Proxy,
    };
    let (operation, target) = match request {
        Some(request) => ("request", format!("{} {host}:{port}{}", request.methods[0], request.path)),
        None => ("connect", format!("{host}:{port}")),
    };
    Ok(Answer {
        verdict: Step { operation, target, rule: last.rule.clone(), layer },
        notes,
        programs: Vec::new(),
    })
}
