//! Adds a session's events up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use agentsh_audit::{ChangeKind, Changed, Event, EventKind};
use agentsh_base::text::printable;
use serde::{Deserialize, Serialize};

use crate::report::row::{Clock, Outcome, Row, number, rule_of, times};
use crate::report::usage::is_model_call;
use crate::report::words::target;
use crate::report::{FORMAT_VERSION, Report, SessionRow, Totals, UsageRow, parent_of, timeline};

/// What one rule refused, or would have.
#[derive(Debug, Serialize)]
pub struct Denials {
    pub rule: String,
    pub outcome: Outcome,
    pub source: String,
    pub message: String,
    pub count: usize,
    /// The most frequent first.
    pub targets: Vec<TargetRow>,
}

#[derive(Debug, Serialize)]
pub struct TargetRow {
    pub operation: String,
    pub target: String,
    pub count: usize,
}

#[derive(Debug, Default, Serialize)]
pub struct HostRow {
    pub host: String,
    pub ports: BTreeSet<u16>,
    /// Connections and requests that went ahead.
    pub reached: usize,
    pub lookups: usize,
    pub denied: usize,
    pub would_deny: usize,
    pub rules: BTreeSet<String>,
}

/// A push to one ref, or the offer or call of an MCP tool.
#[derive(Debug, Serialize)]
pub struct ActionRow {
    pub operation: String,
    pub target: String,
    pub outcome: Outcome,
    pub rule: String,
    pub count: usize,
}

#[derive(Debug, Serialize)]
pub struct FileRow {
    pub path: String,
    pub change: String,
    /// More than 1 for a folder whose files are not listed one by one.
    pub count: u64,
}

#[derive(Debug, Serialize)]
pub struct TrashRow {
    pub path: String,
    pub operation: String,
    pub token: String,
}

#[derive(Debug, Serialize)]
pub struct Redaction {
    pub kind: String,
    pub stream: String,
    pub count: u64,
}

impl Report {
    /// `events` are one session's, oldest first. Those that frame it and its commands are used
    /// whatever `filter` says, and with a filter a command is listed only if something of its is.
    pub fn new(events: &[Event], filter: Option<&dyn Fn(&Event) -> bool>, warnings: Vec<String>) -> Self {
        let clock = Clock::starting_at(events.first());
        let chosen: Vec<&Event> =
            events.iter().filter(|event| filter.is_none_or(|wanted| wanted(event))).collect();
        let shown: BTreeSet<&str> =
            chosen.iter().flat_map(|event| [&event.command_id, parent_of(&event.command_id)]).collect();
        let is_framed = |event: &&Event| {
            let frames = matches!(
                event.kind,
                EventKind::CommandStarted | EventKind::CommandFinished | EventKind::CommandKilled
            );
            if frames {
                shown.contains(event.command_id.as_str())
            } else {
                filter.is_none_or(|wanted| wanted(event))
            }
        };
        let (commands, places) = timeline::of(&events.iter().filter(is_framed).collect::<Vec<_>>(), clock);
        let (denials, hosts, changed) = (denials(chosen.iter().copied()), hosts(&chosen), changed(&chosen));
        let (quarantined, redactions) = (quarantined(&chosen), redactions(&chosen));
        let total = |outcome| denials.iter().filter(|it| it.outcome == outcome).map(|it| it.count).sum();
        let summary = Totals {
            commands: commands.len(),
            steps: commands.iter().flat_map(|it| &it.steps).filter(|it| !it.is_routine).count(),
            usage: UsageRow::of(chosen.iter().copied()),
            failed: commands.iter().filter(|it| it.exit_code.is_some_and(|code| code != 0)).count(),
            programs: chosen.iter().filter(|it| it.kind == EventKind::Execve && !it.is_refusal()).count(),
            denied: total(Outcome::Denied),
            would_deny: total(Outcome::WouldDeny),
            hosts: hosts.len(),
            changed: changed.iter().map(|it| it.count).sum(),
            quarantined: quarantined.len(),
            redacted: redactions.iter().map(|it| it.count).sum(),
            events: chosen.iter().map(|event| times(event)).sum(),
        };
        let row = |event: &&Event| Row::new(event, clock, places.get(parent_of(&event.command_id)).copied());
        Self {
            format_version: FORMAT_VERSION,
            session: session(events, clock),
            warnings: warnings.iter().map(|text| printable(text)).collect(),
            events: chosen.iter().map(row).collect(),
            summary,
            commands,
            denials,
            hosts,
            actions: actions(&chosen),
            changed,
            quarantined,
            redactions,
        }
    }
}

fn session(events: &[Event], clock: Clock) -> SessionRow {
    let Some((first, last)) = events.first().zip(events.last()) else { return SessionRow::default() };
    let created = events.iter().find(|event| event.kind == EventKind::SessionCreated);
    let field = |name| printable(created.map_or("", |event| event.field(name)));
    let latest =
        events.iter().rfind(|it| matches!(it.kind, EventKind::SessionCreated | EventKind::SessionDestroyed));
    SessionRow {
        id: printable(&first.session_id),
        policy: field("policy"),
        mode: field("mode"),
        workspace: field("workspace"),
        rehearsal: field("rehearsal"),
        started: printable(&first.timestamp),
        duration_ms: clock.at(last),
        ended: latest.is_some_and(|event| event.kind == EventKind::SessionDestroyed),
    }
}

/// Real refusals first, then the busiest rule. What a program only asked about is left out.
pub fn denials<'a>(events: impl Iterator<Item = &'a Event>) -> Vec<Denials> {
    let mut by_rule = BTreeMap::<_, (&str, BTreeMap<_, usize>)>::new();
    for event in events.filter(|event| (event.is_refusal() || event.is_waived()) && !event.is_probe()) {
        let Some(verdict) = &event.policy else { continue };
        let key = (Outcome::of(event), &verdict.rule, &verdict.source);
        let (_, targets) = by_rule.entry(key).or_insert_with(|| (&verdict.message, BTreeMap::new()));
        *targets.entry((target(event), &event.operation)).or_default() += times(event);
    }
    let mut all = Vec::new();
    for ((outcome, rule, source), (message, targets)) in by_rule {
        let mut targets: Vec<TargetRow> = targets
            .into_iter()
            .map(|((target, operation), count)| TargetRow { operation: printable(operation), target, count })
            .collect();
        targets.sort_by_key(|it| Reverse(it.count));
        let message = printable(&message.split_whitespace().collect::<Vec<_>>().join(" "));
        let count = targets.iter().map(|it| it.count).sum();
        all.push(Denials {
            rule: printable(rule),
            outcome,
            source: printable(source),
            message,
            count,
            targets,
        });
    }
    all.sort_by_key(|it| (it.outcome, Reverse(it.count)));
    all
}

pub(crate) fn hosts(events: &[&Event]) -> Vec<HostRow> {
    let mut hosts = BTreeMap::<&str, HostRow>::new();
    for event in events.iter().filter(|event| !event.is_probe()) {
        let is_lookup = match event.kind {
            EventKind::DnsQuery => true,
            EventKind::NetConnect | EventKind::NetHttpRequest => false,
            _ => continue,
        };
        let peer = event.remote.rsplit_once(':').filter(|_| !is_lookup);
        let name =
            if event.domain.is_empty() { peer.map_or("", |(address, _)| address) } else { &event.domain };
        let host =
            hosts.entry(name).or_insert_with(|| HostRow { host: printable(name), ..HostRow::default() });
        host.ports.extend(peer.and_then(|(_, port)| port.parse::<u16>().ok()));
        host.rules.insert(rule_of(event));
        host.would_deny += usize::from(event.is_waived()) * times(event);
        *match (event.is_refusal(), is_lookup) {
            (true, _) => &mut host.denied,
            (false, true) => &mut host.lookups,
            (false, false) => &mut host.reached,
        } += times(event);
    }
    // A filter may have left out the connection that carried a call.
    for event in events.iter().filter(|it| is_model_call(it) && !it.domain.is_empty()) {
        let host = || HostRow { host: printable(&event.domain), reached: 1, ..HostRow::default() };
        hosts.entry(&event.domain).or_insert_with(host);
    }
    let mut hosts: Vec<HostRow> = hosts.into_values().collect();
    hosts.sort_by_key(|it| Reverse((it.denied + it.would_deny > 0, it.reached)));
    hosts
}

/// What the commands' changes come to, one after the other.
pub(crate) fn changed(events: &[&Event]) -> Vec<FileRow> {
    let mut by_path = BTreeMap::<String, ChangeKind>::new();
    let lists =
        events.iter().filter(|it| it.kind == EventKind::FilesChanged).filter_map(|it| it.fields.get("files"));
    for Changed { path, change } in lists.flat_map(|list| Vec::deserialize(list).unwrap_or_default()) {
        let sum = match (by_path.remove(&path), change) {
            (Some(ChangeKind::Created), ChangeKind::Deleted) => continue,
            (Some(ChangeKind::Beneath(before)), ChangeKind::Beneath(more)) => {
                ChangeKind::Beneath(before.saturating_add(more))
            }
            (
                Some(kept @ (ChangeKind::Created | ChangeKind::Beneath(_))),
                ChangeKind::Modified | ChangeKind::Written,
            ) => kept,
            (Some(ChangeKind::Deleted), ChangeKind::Created) => ChangeKind::Modified,
            _ => change,
        };
        by_path.insert(path, sum);
    }
    let describe = |(path, change): (String, ChangeKind)| {
        let (change, count, slash) = match change {
            ChangeKind::Created => ("created".to_owned(), 1, ""),
            ChangeKind::Modified => ("modified".to_owned(), 1, ""),
            ChangeKind::Written => ("written".to_owned(), 1, ""),
            ChangeKind::Deleted => ("deleted".to_owned(), 1, ""),
            ChangeKind::Beneath(count) => (format!("{count} changes"), count, "/"),
        };
        FileRow { path: printable(&path) + slash, change, count }
    };
    by_path.into_iter().map(describe).collect()
}

fn actions(events: &[&Event]) -> Vec<ActionRow> {
    let mut counts = BTreeMap::<_, usize>::new();
    for event in events
        .iter()
        .filter(|it| matches!(it.kind, EventKind::GitPush | EventKind::McpOffer | EventKind::McpCall))
    {
        let key = (Outcome::of(event), printable(&event.operation), target(event), rule_of(event));
        *counts.entry(key).or_default() += times(event);
    }
    let describe =
        |((outcome, operation, target, rule), count)| ActionRow { operation, target, outcome, rule, count };
    counts.into_iter().map(describe).collect()
}

fn quarantined(events: &[&Event]) -> Vec<TrashRow> {
    let describe = |event: &&Event| TrashRow {
        path: printable(&event.path),
        operation: printable(&event.operation),
        token: printable(event.field("trash_token")),
    };
    events.iter().filter(|event| event.kind == EventKind::FileSoftDeleted).map(describe).collect()
}

fn redactions(events: &[&Event]) -> Vec<Redaction> {
    let mut counts = BTreeMap::<_, u64>::new();
    for event in events.iter().filter(|event| event.kind == EventKind::DlpRedacted) {
        *counts.entry((event.field("kind"), event.field("stream"))).or_default() +=
            number(event, "count").unwrap_or(1);
    }
    let describe =
        |((kind, stream), count)| Redaction { kind: printable(kind), stream: printable(stream), count };
    counts.into_iter().map(describe).collect()
}
