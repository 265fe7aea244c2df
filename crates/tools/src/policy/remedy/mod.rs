//! `agentsh why`: the smallest rule that would allow what was refused.
//!
//! A rule is offered only once the policy has been compiled with it, and has allowed the operation.

mod candidates;
mod refusal;

use std::sync::Arc;

use agentsh_audit::{Event, EventKind};
use agentsh_base::path::basename;
use agentsh_base::text::printable_json;
use agentsh_policy::files::Ops;
use agentsh_policy::network::is_internal;
use agentsh_policy::{Policy, Rule, Source, presets, yaml};
use serde::Serialize;
use serde_json::{Value, json};

pub use self::candidates::Addition;
use self::refusal::Refused;
use crate::policy::Opened;
use agentsh_policy::question::Oracle;

const SELF_PROTECTION: &str = "self-protection";
const PROTECTED: &str = "this is agentsh's own protection, which no rule can lift";

/// Files that hold secrets wherever they are, by the start and the end of their names.
const SECRET_NAMES: [(&str, &str); 8] = [
    ("", ".pem"),
    ("", ".key"),
    ("", ".p12"),
    ("", ".tfstate"),
    ("id_", ""),
    ("credentials", ""),
    ("secret", ""),
    (".env", ""),
];

#[derive(Debug, Default, Serialize)]
pub struct Remedy {
    /// Each goes first in its section. Empty if no rule would help.
    pub add: Vec<Placed>,
    /// The session's policy. `None` if that is a preset, which a new file has to extend.
    pub file: Option<String>,
    pub extends: Option<String>,
    pub opens_a_secret: bool,
    pub warning: Option<String>,
    /// Why there is nothing to add.
    pub reason: Option<&'static str>,
}

#[derive(Debug, Serialize)]
pub struct Placed {
    #[serde(flatten)]
    pub addition: Addition,
    /// The line of the section's first rule, if it has any.
    pub above_line: Option<u64>,
}

impl Remedy {
    pub fn none(reason: &'static str) -> Self {
        Self { reason: Some(reason), ..Self::default() }
    }
}

/// Whether no policy has a say in this refusal.
pub fn is_protection(event: &Event) -> Option<Remedy> {
    let verdict = event.policy.as_ref()?;
    (verdict.rule == SELF_PROTECTION && verdict.source == "built-in").then(|| Remedy::none(PROTECTED))
}

/// `opened` is the policy of the event's session.
pub fn find(event: &Event, opened: &Opened<'_>, oracle: Oracle<'_>) -> Remedy {
    const NOT_A_RULE: &str =
        "no file, command, host, socket or signal rule refused this, so adding one would not help";
    if let Some(remedy) = is_protection(event) {
        return remedy;
    }
    if event.policy.as_ref().is_some_and(|verdict| verdict.rule == agentsh_policy::git::TRANSPORT_RULE) {
        return Remedy::none("git_rules cover this host, and can judge only HTTP and HTTPS");
    }
    if matches!(event.kind, EventKind::McpOffer | EventKind::McpCall) {
        return Remedy::none(match event.policy.as_ref().map(|verdict| verdict.rule.as_str()) {
            Some(agentsh_policy::mcp::PINNING_RULE) => {
                "`agentsh mcp pins trust` accepts the tool as it is now"
            }
            _ => "a tool has to pass every list of mcp_rules, so change the one that refused it",
        });
    }
    let Some((refused, now)) =
        Refused::of(event).and_then(|it| it.verdict(&opened.policy, oracle).map(|now| (it, now)))
    else {
        return Remedy::none(NOT_A_RULE);
    };
    if !now.refuses() {
        let source = event.policy.as_ref().map_or("", |verdict| &verdict.source);
        return Remedy::none(match event.kind {
            EventKind::NetHttpRequest => {
                "the host is allowed; the rule is about the request, of which the log has too little"
            }
            _ if !opened.files.iter().any(|file| source.starts_with(&file.label)) => NOT_A_RULE,
            _ => "the policy, as it stands now, allows this",
        });
    }
    let mut last = now;
    for additions in candidates::of(&refused, opened, oracle) {
        let Some(amended) = amend(opened, &additions) else { continue };
        match refused.verdict(&amended, oracle) {
            Some(rule)
                if rule.permits()
                    && amended.commands.default().decision == opened.policy.commands.default().decision =>
            {
                return place(additions, &refused, opened, oracle);
            }
            verdict => last = verdict.unwrap_or(last),
        }
    }
    let is_operators =
        !opened.own_files().any(|file| file.label == last.origin.file) && !last.origin.built_in;
    Remedy::none(match last.name.as_str() {
        SELF_PROTECTION => PROTECTED,
        _ if is_operators => "the operator's system policy refuses this, and comes before any rule of yours",
        _ => "no narrow rule was found that allows this; change the rule that refused it",
    })
}

fn preset_name(source: &Source) -> Option<&str> {
    source.label.strip_prefix("preset:").filter(|_| source.built_in)
}

fn amend(opened: &Opened<'_>, additions: &[Addition]) -> Option<Arc<Policy>> {
    let source = opened.policy.source();
    let (label, mut document) = match preset_name(source) {
        Some(preset) => {
            ("/nonexistent/policy.yml", json!({ "version": 1, "name": "amended", "extends": preset }))
        }
        None => (source.label.as_str(), yaml::parse::<Value>(&source.label, &source.text).ok()?),
    };
    for Addition { section, rule } in additions {
        let rules = match document.as_object_mut()?.remove(*section) {
            None | Some(Value::Null) => Vec::new(),
            Some(Value::Array(rules)) => rules,
            Some(lone) => vec![lone],
        };
        document[*section] = [yaml::parse(label, rule.as_bytes()).ok()?].into_iter().chain(rules).collect();
    }
    let text = printable_json(&document.to_string()).into_bytes().into();
    let amended = Source { label: label.to_owned(), text, built_in: false };
    Policy::compile_as(amended, opened.context, opened.reading).ok().map(Arc::new)
}

fn place(additions: Vec<Addition>, refused: &Refused, opened: &Opened<'_>, oracle: Oracle<'_>) -> Remedy {
    let source = opened.policy.source();
    let own = opened.file(&source.label).filter(|file| !file.built_in);
    let placed = |addition: Addition| Placed {
        above_line: own.and_then(|file| file.root.items(addition.section).first()).map(|first| first.line),
        addition,
    };
    let (opens_a_secret, warning) = danger(refused, opened, oracle);
    Remedy {
        add: additions.into_iter().map(placed).collect(),
        file: own.map(|file| file.label.clone()),
        extends: preset_name(source).map(str::to_owned),
        opens_a_secret,
        warning,
        reason: None,
    }
}

/// Whether allowing this gives a secret away, and what to say about that or any other danger.
fn danger(refused: &Refused, opened: &Opened<'_>, oracle: Oracle<'_>) -> (bool, Option<String>) {
    let usual =
        presets::find(presets::DEFAULT).and_then(|it| Policy::compile(it, opened.context).ok()).map(Arc::new);
    let guard = |refused: &Refused| {
        let is_guard = |rule: &Rule| rule.refuses() && rule.origin.file.starts_with("preset:parts/");
        refused.verdict(usual.as_ref()?, oracle).filter(is_guard)
    };
    let is_secret = |path: &String| {
        let name = String::from_utf8_lossy(basename(path.as_bytes())).to_lowercase();
        SECRET_NAMES.iter().any(|(start, end)| name.starts_with(start) && name.ends_with(end))
            || guard(&Refused::File { op: Ops::OPEN, path: path.clone(), program: String::new() }).is_some()
    };
    let is_metadata = |address| match address {
        std::net::IpAddr::V4(v4) => v4.is_link_local() || v4.octets() == [100, 100, 100, 200],
        std::net::IpAddr::V6(v6) => v6.segments()[..2] == [0xfd00, 0xec2],
    };
    let guarded = guard(refused);
    let secret = match refused {
        Refused::File { op, path, .. } => Ops::READ.contains(*op) && is_secret(path),
        Refused::Move { from, .. } => is_secret(from),
        Refused::Connect { address, .. } => address.is_some_and(is_metadata),
        _ => guarded.as_ref().is_some_and(|rule| rule.name == "deny-env-dumps"),
    };
    let warning = match (refused, guarded) {
        _ if secret => {
            "this opens up a secret: the agent, and whatever it runs, could read it and pass it on".to_owned()
        }
        (_, Some(rule)) => format!("the presets refuse this on purpose. {}", rule.message),
        (Refused::Socket(..), _) => {
            "whatever serves this socket acts outside the session, under no rule".to_owned()
        }
        (Refused::Connect { address: Some(address), .. }, _)
            if is_internal(*address) && !address.is_loopback() =>
        {
            "this address is on a private network".to_owned()
        }
        _ => return (false, None),
    };
    (secret, Some(warning))
}
