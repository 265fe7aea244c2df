//! Keeps the store bounded, by removing noise or else its oldest events. Each session that loses
//! some gets a record of that.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};

use crate::event::Event;
use crate::store::{Error, EventStore, insert};
use crate::{EventKind, noise};

const DEFAULT_MAX_BYTES: u64 = 256 << 20;
/// Finding noise means reading the whole store, so it is cut this fraction of the limit further.
const NOISE_SLACK: u64 = 8;
/// What one transaction removes at most, so that other writers get their turn.
const STEP_BYTES: u64 = 4 << 20;
const STEP_EVENTS: usize = 16_384;
/// A store that is far over its limit comes down over several writes.
const MAX_STEPS: usize = 16;
/// Trimming goes this fraction of a limit further than it must, so that it is seldom needed.
const SLACK: u32 = 16;

/// Zero lifts a limit, and `None` leaves it as the store has it. The limits are kept in the store,
/// so that a `run` with no config does not cut the daemon's history down to the default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Retention {
    pub max_bytes: Option<u64>,
    pub max_age: Option<Duration>,
}

impl EventStore {
    pub fn retain(&mut self, retention: Retention) -> Result<(), Error> {
        let set = |name: &str, value: Option<u64>| {
            if value.is_none() || limit(&self.connection, name)? == value {
                return Ok(());
            }
            self.connection
                .execute_batch("CREATE TABLE IF NOT EXISTS limits (name TEXT PRIMARY KEY, value INTEGER)")?;
            let value = value.map(u64::cast_signed);
            self.connection.execute("REPLACE INTO limits VALUES (?, ?)", params![name, value]).map(drop)
        };
        set("max_bytes", retention.max_bytes)
            .and_then(|()| set("max_seconds", retention.max_age.map(|age| age.as_secs())))
            .map_err(|cause| self.failed(cause))
    }

    pub(crate) fn trim(&mut self, keeper: u32) -> Result<(), Error> {
        for _ in 0..MAX_STEPS {
            if !self.trim_noise().map_err(|cause| self.failed(cause))? {
                break;
            }
        }
        for _ in 0..MAX_STEPS {
            if !trim_oldest(&mut self.connection, keeper).map_err(|cause| self.failed(cause))? {
                break;
            }
            self.shorten_wal();
        }
        Ok(())
    }

    /// Whether it found any.
    fn trim_noise(&mut self) -> rusqlite::Result<bool> {
        let Some(Excess::Bytes { over, max }) = excess(&self.connection)? else { return Ok(false) };
        let cuts = noise::find(&self.connection, max, over + max / NOISE_SLACK)?;
        for cut in &cuts {
            for sequences in cut.sequences.chunks(STEP_EVENTS) {
                remove_noise(&mut self.connection, cut, sequences)?;
                self.shorten_wal();
            }
        }
        Ok(!cuts.is_empty())
    }
}

/// What one session has lost in one trim.
#[derive(Default)]
struct TrimLoss {
    count: u64,
    refusals: u64,
    since: String,
    until: String,
}

impl TrimLoss {
    fn add(&mut self, timestamp: String, json: &str) {
        let event: Event = serde_json::from_str(json).unwrap_or_default();
        self.count += event.times();
        self.refusals += if event.is_refusal() && !event.is_probe() { event.times() } else { 0 };
        if self.since.is_empty() {
            self.since.clone_from(&timestamp);
        }
        self.until = timestamp;
    }

    fn record(self, session: &str, reason: &str) -> Event {
        let event = Event::new(EventKind::AuditStoreTrimmed, session)
            .with("reason", reason)
            .with("count", self.count);
        event.with("refusals", self.refusals).with("since", self.since).with("until", self.until)
    }
}

fn remove_noise(connection: &mut Connection, cut: &noise::Cut, sequences: &[i64]) -> rusqlite::Result<()> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let mut loss = TrimLoss::default();
    let mut select = transaction.prepare("SELECT timestamp, event FROM events WHERE sequence = ?")?;
    for sequence in sequences {
        // Another process may have got there first.
        if let Some(row) = select.query([sequence])?.next()? {
            loss.add(row.get(0)?, row.get_ref(1)?.as_str()?);
        }
    }
    if loss.count > 0 {
        let record = loss.record(&cut.session, "size").with("type", cut.kind.as_str());
        // The record goes in first: SQLite would give the highest number out again.
        insert(&transaction, cut.owner, &record.with("rule", cut.rule.as_deref()))?;
    }
    let mut delete = transaction.prepare("DELETE FROM events WHERE sequence = ?")?;
    sequences.iter().try_for_each(|sequence| delete.execute([sequence]).map(drop))?;
    drop((select, delete));
    transaction.commit()
}

fn limit(connection: &Connection, name: &str) -> rusqlite::Result<Option<u64>> {
    if !connection.prepare_cached("SELECT 1 FROM sqlite_schema WHERE name = 'limits'")?.exists([])? {
        return Ok(None);
    }
    let mut select = connection.prepare_cached("SELECT value FROM limits WHERE name = ?")?;
    select.query_row([name], |row| row.get(0).map(i64::cast_unsigned)).optional()
}

enum Excess {
    Bytes { over: u64, max: u64 },
    Before(String),
}

fn excess(connection: &Connection) -> rusqlite::Result<Option<Excess>> {
    let pragma = |name| connection.pragma_query_value(None, name, |row| row.get(0).map(i64::cast_unsigned));
    // Freed pages are used again, so the file stops growing without a VACUUM.
    let used = pragma("page_count")?.saturating_sub(pragma("freelist_count")?) * pragma("page_size")?;
    let max = limit(connection, "max_bytes")?.unwrap_or(DEFAULT_MAX_BYTES);
    if max > 0 && used > max {
        return Ok(Some(Excess::Bytes { over: used - max, max }));
    }
    let Some(age) = limit(connection, "max_seconds")?.filter(|&age| age > 0).map(Duration::from_secs) else {
        return Ok(None);
    };
    let ago = |span| Event::time(SystemTime::now().checked_sub(span).unwrap_or(SystemTime::UNIX_EPOCH));
    let mut select = connection.prepare_cached("SELECT timestamp FROM events ORDER BY sequence LIMIT 1")?;
    let oldest: Option<String> = select.query_row([], |row| row.get(0)).optional()?;
    Ok(oldest
        .filter(|oldest| *oldest < ago(age.saturating_add(age / SLACK)))
        .map(|_| Excess::Before(ago(age))))
}

/// Whether it removed anything.
fn trim_oldest(connection: &mut Connection, keeper: u32) -> rusqlite::Result<bool> {
    if excess(connection)?.is_none() {
        return Ok(false);
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Another process may have got there first.
    let Some(excess) = excess(&transaction)? else { return Ok(false) };
    let (mut last, mut bytes, mut losses) = (0_i64, 0, BTreeMap::<(u32, String), TrimLoss>::new());
    {
        let mut select = transaction.prepare(
            "SELECT sequence, timestamp, event, owner, session_id, type FROM events ORDER BY sequence",
        )?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let (timestamp, json): (String, &str) = (row.get(1)?, row.get_ref(2)?.as_str()?);
            let enough = match &excess {
                Excess::Bytes { over, max } => bytes >= over + max / u64::from(SLACK),
                Excess::Before(cutoff) => timestamp >= *cutoff,
            };
            if enough || bytes >= STEP_BYTES {
                break;
            }
            // A session's record of loss is not renewed, or no session would ever leave the store.
            let is_record = EventKind::from(row.get_ref(5)?.as_str()?) == EventKind::AuditStoreTrimmed;
            let loser = if is_record { (keeper, String::new()) } else { (row.get(3)?, row.get(4)?) };
            losses.entry(loser).or_default().add(timestamp, json);
            (last, bytes) = (row.get(0)?, bytes + json.len() as u64);
        }
    }
    if losses.is_empty() {
        return Ok(false);
    }
    let reason = if matches!(excess, Excess::Bytes { .. }) { "size" } else { "age" };
    // The records go in first: SQLite would number an emptied table from 1 again.
    for ((owner, session), loss) in losses {
        insert(&transaction, owner, &loss.record(&session, reason))?;
    }
    transaction.execute("DELETE FROM events WHERE sequence <= ?", [last])?;
    transaction.commit().map(|()| true)
}
