//! `agentsh events`. A user's events may be with a daemon, and in the log that `run` keeps.

use std::collections::HashSet;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use agentsh_api::proto::{EventQuery, StoredEvent};
use agentsh_audit::{Event, EventKind};
use agentsh_session::config::Config;
use agentsh_shell_shim::inside_session;
use agentsh_tools::report::gaps;
use anyhow::{Context, Result, bail};

use crate::args::{DaemonArgs, EventsAction, QueryArgs, SourceArgs};

const PAGE: usize = 5000;
/// A session's history is held in memory.
const MAX_HISTORY: usize = 2_000_000;
const TAIL_INTERVAL: Duration = Duration::from_millis(100);

enum EventSource<'a> {
    Daemon(&'a DaemonArgs),
    File(PathBuf),
}

impl EventSource<'_> {
    /// A daemon that is down and a log that is not there yet both hold nothing.
    fn read(&self, query: EventQuery) -> Result<Vec<StoredEvent>> {
        match self {
            Self::Daemon(daemon) => daemon.try_connect()?.map_or(Ok(Vec::new()), |stream| {
                Ok(daemon.call_on(stream, async |mut client| client.query_events(query).await)?.events)
            }),
            Self::File(file) if file.exists() => {
                Ok(agentsh_session::read_events(file, query.into())?.into_iter().map(Into::into).collect())
            }
            Self::File(_) => Ok(Vec::new()),
        }
    }
}

/// The daemon comes first: asking it has it write out what it holds.
fn sources<'a>(daemon: &'a DaemonArgs, args: &SourceArgs) -> Result<Vec<EventSource<'a>>> {
    if let Some(file) = &args.db_path {
        if !file.exists() {
            bail!("there is no audit log at {}", file.display());
        }
        return Ok(vec![EventSource::File(file.clone())]);
    }
    if inside_session() {
        return Ok(vec![EventSource::Daemon(daemon)]);
    }
    let mut files = vec![Config::default().events];
    if args.config.is_some() {
        files.push(Config::load(args.config.as_deref())?.events);
    } else if let Ok(config) = Config::load(Config::discover().as_deref()) {
        files.extend(
            Some(config.events).filter(|file| rustix::fs::access(file, rustix::fs::Access::READ_OK).is_ok()),
        );
    }
    files.dedup();
    Ok((!args.direct_db)
        .then_some(EventSource::Daemon(daemon))
        .into_iter()
        .chain(files.into_iter().map(EventSource::File))
        .collect())
}

pub fn show(daemon: &DaemonArgs, action: EventsAction) -> Result<()> {
    match action {
        EventsAction::Query(args) => query(&sources(daemon, &args.source)?, *args),
        EventsAction::Tail { session, source } => tail(&sources(daemon, &source)?, session),
    }
}

/// All that the log holds of one session.
pub struct History {
    /// Oldest first.
    pub events: Vec<Event>,
    /// Why that may not be all that happened.
    pub gaps: Vec<String>,
}

/// `session` may be `latest`, for the one that began last.
pub fn history(daemon: &DaemonArgs, args: &SourceArgs, session: &str) -> Result<History> {
    if inside_session() && args.db_path.is_none() {
        bail!("a session sees only its own denials, with `agentsh events query` (rule=self-protection)");
    }
    let sources = sources(daemon, args)?;
    let id = if session == "latest" { latest(&sources)? } else { Some(session.to_owned()) };
    let of_session = |id| read_all(&sources, EventQuery { session_id: Some(id), ..EventQuery::default() });
    let mut events = id.clone().map(of_session).transpose()?.unwrap_or_default();
    let mut gaps = gaps::take(&mut events);
    let Some(first) = events.first() else {
        match (id, last(&sources, of_type(EventKind::AuditStoreTrimmed), |_| true)?) {
            (Some(id), _) if !gaps.is_empty() => {
                bail!("nothing is left of session {id}: {}", gaps.join("; "))
            }
            (_, Some(trim)) => bail!(
                "the audit log no longer holds session {session}, if it ever did: it was last trimmed at {}",
                trim.timestamp
            ),
            (Some(id), None) => bail!("the audit log holds no session {id}"),
            (None, None) => bail!("the audit log holds no session yet"),
        }
    };
    // What a full disk costs is recorded only once there is room again, and names no session.
    let unnamed = EventQuery { session_id: Some(String::new()), ..of_type(EventKind::AuditEventsLost) };
    let losses = read_all(&sources, EventQuery { since: Some(first.timestamp.clone()), ..unnamed })?;
    let lost: u64 = losses.iter().filter_map(|event| event.fields.get("count")?.as_u64()).sum();
    gaps.extend(
        (lost > 0)
            .then(|| format!("the log has lost {lost} events since the session began, which may be its own")),
    );
    Ok(History { events, gaps })
}

fn of_type(kind: EventKind) -> EventQuery {
    EventQuery { types: vec![kind.to_string()], ..EventQuery::default() }
}

/// Of the newest page of each source, the newest event that is `wanted`.
fn last(sources: &[EventSource<'_>], query: EventQuery, wanted: fn(&Event) -> bool) -> Result<Option<Event>> {
    let mut found = Vec::new();
    for source in sources {
        found.extend(source.read(query.clone())?.iter().map(parse).collect::<Result<Vec<_>>>()?);
    }
    Ok(found.into_iter().filter(wanted).max_by(|a, b| a.timestamp.cmp(&b.timestamp)))
}

/// The session that began last or, if every start has been trimmed, the one that was last heard of.
fn latest(sources: &[EventSource<'_>]) -> Result<Option<String>> {
    let page = || EventQuery { limit: PAGE as u32, ..EventQuery::default() };
    let mut found = last(sources, EventQuery { limit: 1, ..of_type(EventKind::SessionCreated) }, |_| true)?;
    if found.is_none() {
        found = last(sources, page(), |event| {
            !event.session_id.is_empty() && event.kind != EventKind::AuditStoreTrimmed
        })?;
    }
    if found.is_none() {
        found = last(sources, page(), |event| !event.session_id.is_empty())?;
    }
    Ok(found.map(|event| event.session_id))
}

fn parse(StoredEvent { sequence, json }: &StoredEvent) -> Result<Event> {
    serde_json::from_str(json).with_context(|| format!("event {sequence} of the audit log is damaged"))
}

fn read_all(sources: &[EventSource<'_>], query: EventQuery) -> Result<Vec<Event>> {
    let (mut events, mut seen) = (Vec::new(), HashSet::new());
    for source in sources {
        let mut after = 0;
        loop {
            let page =
                source.read(EventQuery { after, ascending: true, limit: PAGE as u32, ..query.clone() })?;
            let Some(last) = page.last() else { break };
            after = last.sequence;
            for stored in &page {
                events.extend(Some(parse(stored)?).filter(|event| seen.insert(event.id.clone())));
            }
            if events.len() > MAX_HISTORY {
                bail!(
                    "the session has more than {MAX_HISTORY} events; read them with `agentsh events query`"
                );
            }
        }
    }
    events.sort_by(|a, b| a.timestamp.cmp(&b.timestamp));
    Ok(events)
}

/// Oldest first, and once each: two sources may be the same log.
fn merge(stored: Vec<StoredEvent>, seen: &mut HashSet<String>) -> Result<Vec<Event>> {
    let mut events = stored.iter().map(|it| Ok((it.sequence, parse(it)?))).collect::<Result<Vec<_>>>()?;
    events.retain(|(_, event)| seen.insert(event.id.clone()));
    events.sort_by(|(a, first), (b, second)| (&first.timestamp, a).cmp(&(&second.timestamp, b)));
    Ok(events.into_iter().map(|(_, event)| event).collect())
}

fn query(sources: &[EventSource<'_>], args: QueryArgs) -> Result<()> {
    let query = EventQuery {
        session_id: args.session,
        command_id: args.command,
        types: args.types,
        decision: args.decision.map(|word| word.to_lowercase()),
        since: args.since,
        until: args.until,
        path_like: args.path_like,
        domain_like: args.domain_like,
        text_like: args.text_like,
        ascending: args.order == "asc",
        ..EventQuery::default()
    };
    let wanted = args.offset.saturating_add(args.limit);
    let mut stored = Vec::new();
    for source in sources {
        for offset in (0..wanted).step_by(PAGE) {
            let page = source.read(EventQuery {
                offset: u32::try_from(offset)?,
                limit: (wanted - offset).min(PAGE) as u32,
                ..query.clone()
            })?;
            let is_last = page.len() < PAGE;
            stored.extend(page);
            if is_last {
                break;
            }
        }
    }
    let mut events = merge(stored, &mut HashSet::new())?;
    if !query.ascending {
        events.reverse();
    }
    crate::print_json(&serde_json::to_value(Vec::from_iter(
        events.iter().skip(args.offset).take(args.limit),
    ))?)
}

fn tail(sources: &[EventSource<'_>], session_id: Option<String>) -> Result<()> {
    let mut cursors = vec![0; sources.len()];
    let since = session_id.is_none().then(|| Event::time(SystemTime::now()));
    let query =
        EventQuery { session_id, since, ascending: true, limit: PAGE as u32, ..EventQuery::default() };
    let mut seen = HashSet::new();
    loop {
        let mut stored = Vec::new();
        for (source, cursor) in sources.iter().zip(&mut cursors) {
            let page = source.read(EventQuery { after: *cursor, ..query.clone() })?;
            *cursor = page.last().map_or(*cursor, |event| event.sequence);
            stored.extend(page);
        }
        if stored.is_empty() {
            // Every source has caught up, so nothing seen can come again, unless one was down.
            if seen.len() > 100 * PAGE {
                seen.clear();
            }
            std::io::stdout().flush()?;
            std::thread::sleep(TAIL_INTERVAL);
        }
        merge(stored, &mut seen)?.iter().try_for_each(|event| crate::print(serde_json::to_value(event)?))?;
    }
}

/// The newest events that `query` finds in any source, newest first.
pub fn newest(daemon: &DaemonArgs, args: &SourceArgs, query: &EventQuery) -> Result<Vec<Event>> {
    let pages: Result<Vec<_>> = sources(daemon, args)?.iter().map(|it| it.read(query.clone())).collect();
    Ok(merge(pages?.concat(), &mut HashSet::new())?.into_iter().rev().collect())
}
