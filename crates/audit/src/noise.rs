//! Finds the events that a full store can best do without: those of which one session has a great many.
//!
//! A flood is cut from the top, first among the pairs of session and type, then among the rules
//! within one pair. So neither other sessions nor the one refusal that the flood was to bury go with it.

use std::collections::HashMap;

use rusqlite::{Connection, params};

/// One session's events of one type are noise if they take more than this fraction of the store's limit.
const NOISY: u64 = 256;
/// Noise may take this fraction of the limit before it is cut. Until then the oldest events go,
/// or a store that is full of old sessions would keep little of any new, busy one.
const TOLERATED: u64 = 8;
/// So many of each command's first events under a rule are the last to go.
const SAMPLES: usize = 8;

/// Events of one session, type and rule that are to go.
pub struct Cut {
    pub owner: u32,
    pub session: String,
    pub kind: String,
    pub rule: Option<String>,
    /// In order.
    pub sequences: Vec<i64>,
}

struct NoiseRow {
    sequence: i64,
    bytes: u64,
    /// How many of its command's come before it under its rule.
    place: usize,
}

/// The highest level such that cutting every size down to it frees `wanted`, or else 0.
fn level(sizes: impl Iterator<Item = u64>, wanted: u64) -> u64 {
    let mut sizes: Vec<u64> = sizes.collect();
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    let mut above = 0;
    for (count, (size, next)) in (1..).zip(sizes.iter().zip(sizes.iter().skip(1).chain([&0]))) {
        above += size;
        if above - count * next >= wanted {
            return (above - wanted) / count;
        }
    }
    0
}

/// The oldest, with the samples last. The very first stays.
fn choose(rows: &[NoiseRow], wanted: u64) -> Vec<i64> {
    let (samples, others): (Vec<&NoiseRow>, Vec<&NoiseRow>) =
        rows.iter().skip(1).partition(|row| row.place < SAMPLES);
    let mut freed = 0;
    let has_need = |row: &&NoiseRow| {
        freed += row.bytes;
        freed - row.bytes < wanted
    };
    let mut chosen: Vec<i64> =
        others.into_iter().chain(samples).take_while(has_need).map(|row| row.sequence).collect();
    chosen.sort_unstable();
    chosen
}

fn cut_pair(
    connection: &Connection,
    (owner, session, kind): (u32, String, String),
    wanted: u64,
) -> rusqlite::Result<Vec<Cut>> {
    // Text that is no JSON must not keep the store from ever being trimmed.
    let mut select = connection.prepare(
        "SELECT sequence, octet_length(event),
                iif(json_valid(event), event ->> '$.policy.rule', NULL),
                iif(json_valid(event), event ->> 'command_id', NULL)
         FROM events WHERE session_id = ? AND type = ? AND owner = ? ORDER BY sequence",
    )?;
    let mut by_rule = HashMap::<Option<String>, (Vec<NoiseRow>, HashMap<Option<String>, usize>)>::new();
    let mut found = select.query(params![session, kind, owner])?;
    while let Some(row) = found.next()? {
        let (rows, by_command) = by_rule.entry(row.get(2)?).or_default();
        let count = by_command.entry(row.get(3)?).or_default();
        rows.push(NoiseRow { sequence: row.get(0)?, bytes: row.get::<_, u32>(1)?.into(), place: *count });
        *count += 1;
    }
    let size = |rows: &[NoiseRow]| rows.iter().map(|row| row.bytes).sum::<u64>();
    let level = level(by_rule.values().map(|(rows, _)| size(rows)), wanted);
    let cut = |(rule, (rows, _)): (_, (Vec<NoiseRow>, _))| Cut {
        owner,
        session: session.clone(),
        kind: kind.clone(),
        rule,
        sequences: choose(&rows, size(&rows).saturating_sub(level)),
    };
    Ok(by_rule.into_iter().map(cut).filter(|cut| !cut.sequences.is_empty()).collect())
}

/// What to remove to free up to `wanted` bytes of a store whose limit is `max`. Nothing, if noise is
/// not what fills it. It reads the whole store, and needs no lock.
pub fn find(connection: &Connection, max: u64, wanted: u64) -> rusqlite::Result<Vec<Cut>> {
    let mut select = connection.prepare(
        "SELECT owner, session_id, type, sum(octet_length(event)) AS bytes FROM events NOT INDEXED
         WHERE type != 'audit_store_trimmed' GROUP BY session_id, type, owner HAVING bytes > ?",
    )?;
    let floor = max / NOISY;
    let pairs = select.query_map([floor.cast_signed()], |row| {
        Ok(((row.get(0)?, row.get(1)?, row.get(2)?), row.get::<_, i64>(3)?.cast_unsigned() - floor))
    })?;
    let pairs: Vec<(_, u64)> = pairs.collect::<Result<_, _>>()?;
    let noise: u64 = pairs.iter().map(|(_, excess)| excess).sum();
    if noise <= max / TOLERATED {
        return Ok(Vec::new());
    }
    let (level, mut cuts) = (level(pairs.iter().map(|&(_, excess)| excess), wanted), Vec::new());
    for (pair, excess) in pairs.into_iter().filter(|&(_, excess)| excess > level) {
        cuts.extend(cut_pair(connection, pair, excess - level)?);
    }
    Ok(cuts)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_largest_are_cut_to_one_level() {
        let level = |wanted| super::level([10, 100, 40].into_iter(), wanted);
        assert_eq!([0, 50, 60, 80, 135, 150, 999].map(level), [100, 50, 40, 30, 5, 0, 0]);
    }
}
