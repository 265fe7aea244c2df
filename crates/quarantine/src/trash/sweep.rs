//! Emptying the trash, by age, by size or on request.
//!
//! A sweep follows each command, so it must mostly do nothing. A ledger in the home trash has the
//! total of the last count and what has been added since, and each part caches its own total.
//! Both are hints: without them, the journals are read.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{self, OFlags};
use serde::{Deserialize, Serialize};

use super::bookkeeping::Bookkeeping;
use super::journal::{self, JOURNAL, Part};
use super::room::Room;
use super::{BatchOrigin, Filter, Trash};
use crate::node::{self, Time};
use crate::tree::Tree;
use crate::{Result, lines, places, tree};

const LEDGER: &[u8] = b"ledger";
const TOTAL: &[u8] = b"total";
/// How long the bytes of a command that was killed may go uncounted.
const RECOUNT_AFTER: Duration = Duration::from_hours(1);
const LONGEST_LEDGER: usize = 32 << 10;
/// A file that takes more than this part of what there is room for goes ahead of the rest of its batch.
const LARGE_SHARE: u64 = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub enum Reason {
    Ttl,
    Quota,
    /// Their disk was full.
    Space,
    Purge,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Eviction {
    pub session: String,
    pub command: String,
    pub summary: String,
    pub entries: u64,
    pub bytes: u64,
    pub reason: Reason,
    /// It held more than tools' bookkeeping and temporary files.
    pub matters: bool,
}

/// With neither limit, all that the filter selects goes.
#[derive(Debug, Clone, Default)]
pub struct Purge {
    pub filter: Filter,
    pub ttl: Option<Duration>,
    pub quota: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Note {
    Counted { at: Time, cost: u64, oldest: Option<Time> },
    Grew { at: Time, cost: u64 },
}

#[derive(Default, Clone, Copy, Serialize, Deserialize)]
struct Total {
    /// The length of the journal that this was worked out from.
    journal: i64,
    entries: u64,
    bytes: u64,
    cost: u64,
    /// `None` if the part is spent.
    latest: Option<Time>,
    /// It holds more than tools' bookkeeping.
    matters: bool,
}

fn total(part: &Part) -> Result<Total> {
    let Some(folder) = part.try_open()? else { return Ok(Total::default()) };
    let journal = node::lstat(&folder, JOURNAL).map_or(0, |stat| stat.st_size);
    let cached = lines::parse::<Total>(&places::read(&folder, TOTAL).unwrap_or_default()).next();
    if let Some(cached) = cached.filter(|cached| cached.journal == journal) {
        return Ok(cached);
    }
    let contents = part.read()?;
    let mut total = Total { journal, latest: contents.remarks().map(|(_, at)| at).max(), ..Total::default() };
    let tree = Tree::whole()?;
    let losses = contents.present().map(|kept| (&kept.path[..], kept));
    let mut bookkeeping = Bookkeeping::new(&tree, &part.header.workspace, losses);
    total.matters = contents.present().any(|kept| !kept.temporary && !bookkeeping.covers(&kept.path));
    for kept in contents.present() {
        total.entries += 1;
        total.bytes = total.bytes.saturating_add(kept.meta.size);
        total.cost = total.cost.saturating_add(kept.cost);
        total.latest = total.latest.max(Some(kept.at));
    }
    // A record without its payload may be about to get one.
    if total.entries == contents.kept.len() as u64 {
        let _ = lines::encode(&[total]).and_then(|text| places::ensure(&folder, TOTAL, &text));
    }
    Ok(total)
}

/// One batch, over all its parts.
#[derive(Default)]
struct BatchUsage {
    total: Total,
    parts: Vec<Part>,
}

impl BatchUsage {
    fn eviction(&self, entries: u64, bytes: u64, reason: Reason) -> Eviction {
        let journal::BatchHeader { session, command, summary, origin, .. } = self.parts[0].header.clone();
        let matters = self.total.matters && origin != BatchOrigin::Displaced;
        Eviction { session, command, summary, entries, bytes, reason, matters }
    }

    /// Lets go of the entries that cost at least `large`, or if there are none, of all.
    fn shed(&mut self, large: u64, reason: Reason, evictions: &mut Vec<Eviction>) -> Result<()> {
        let shed_from = |least| self.parts.iter().map(|part| part.shed(least)).collect::<Result<Vec<_>>>();
        let mut shed = shed_from(large)?.concat();
        if shed.is_empty() {
            shed = shed_from(0)?.concat();
            self.total.cost = 0;
        }
        let bytes = shed.iter().fold(0_u64, |bytes, kept| bytes.saturating_add(kept.meta.size));
        self.total.cost = shed.iter().fold(self.total.cost, |cost, kept| cost.saturating_sub(kept.cost));
        let eviction = self.eviction(shed.len() as u64, bytes, reason);
        match evictions.iter_mut().find(|it| it.command == eviction.command) {
            Some(earlier) => {
                earlier.entries += eviction.entries;
                earlier.bytes = earlier.bytes.saturating_add(bytes);
            }
            None => evictions.push(eviction),
        }
        Ok(())
    }
}

fn cost_of(shares: &[BatchUsage]) -> u64 {
    shares.iter().fold(0, |cost, share| cost.saturating_add(share.total.cost))
}

/// Which gives way, of those that cost more than `least`: the oldest bookkeeping, or else the oldest
/// that has at least an even share. So many small losses never pay for a few large ones.
fn victim(shares: &mut [BatchUsage], least: u64) -> Option<&mut BatchUsage> {
    let even = cost_of(shares) / shares.iter().filter(|share| share.total.cost > 0).count().max(1) as u64;
    let candidates = shares.iter_mut().filter(|share| share.total.cost > least);
    candidates.min_by_key(|BatchUsage { total, .. }| (total.matters, total.cost < even, total.latest))
}

fn note(home: &OwnedFd, note: Note) {
    let _ = places::create(home, LEDGER, OFlags::APPEND).and_then(|ledger| lines::append(ledger, &[note]));
}

impl Trash {
    pub(super) fn note_growth(&self, cost: u64) {
        if let Ok(Some(home)) = self.home().open() {
            note(&home, Note::Grew { at: Time::now(), cost });
        }
    }

    fn is_within_limits(&self, home: &OwnedFd) -> bool {
        let text = places::read(home, LEDGER).unwrap_or_default();
        let (mut is_fresh, mut sum, mut has_grown, mut age) = (false, 0_u64, false, None);
        for note in lines::parse(&text) {
            let (cost, since, more) = match note {
                Note::Counted { at, cost, oldest } => {
                    is_fresh = at.age() < RECOUNT_AFTER;
                    (cost, oldest, false)
                }
                Note::Grew { at, cost } => (cost, Some(at), true),
            };
            sum = sum.saturating_add(cost);
            has_grown |= more;
            age = age.max(since.map(Time::age));
        }
        is_fresh
            && text.len() < LONGEST_LEDGER
            && age.is_none_or(|age| age < self.settings.ttl)
            && (sum <= self.settings.quota || !has_grown)
    }

    /// Evicts what is past the TTL, what does not fit the quota, and what fills a disk. The quota
    /// spares the newest batch, and the newest that is more than bookkeeping, or a `git status` would
    /// push it out. It does nothing while an undo or another sweep runs.
    pub fn sweep(&self) -> Result<Vec<Eviction>> {
        let mut evictions = self.sweep_by_limits()?;
        for store in self.stores()? {
            if let Some(folder) = store.open()?.filter(|folder| Room::of(folder).is_full()) {
                evictions.extend(self.make_room(folder)?);
            }
        }
        Ok(evictions)
    }

    /// Evicts from the disk that holds `file` until it has ample room, or only trifles are left.
    pub(super) fn make_room(&self, file: impl AsFd) -> Result<Vec<Eviction>> {
        let Some(_lock) = self.home().open()?.filter(|home| places::try_lock(home)) else {
            return Ok(Vec::new());
        };
        let device = |file: &dyn AsFd| fs::fstat(file).ok().map(|stat| stat.st_dev);
        let mut parts = self.parts(None)?;
        parts.retain(|part| part.open().is_ok_and(|folder| device(&folder) == device(&file)));
        let (mut shares, mut evictions) = (self.shares(parts)?, Vec::new());
        while let room = Room::of(&file)
            && !room.is_ample()
            && let Some(share) = victim(&mut shares, room.trifle())
        {
            share.shed(room.trifle().max(1), Reason::Space, &mut evictions)?;
        }
        Ok(evictions)
    }

    fn sweep_by_limits(&self) -> Result<Vec<Eviction>> {
        let Some(home) = self.home().open()? else { return Ok(Vec::new()) };
        if self.is_within_limits(&home) || !places::try_lock(&home) {
            return Ok(Vec::new());
        }
        // What grows during the count is counted twice, which only brings the next one forward.
        let _ = places::create(&home, LEDGER, OFlags::TRUNC);
        let limits =
            Purge { ttl: Some(self.settings.ttl), quota: Some(self.settings.quota), ..Purge::default() };
        let (evictions, counted) = self.evict(&limits, true)?;
        note(&home, counted);
        Ok(evictions)
    }

    pub fn purge(&self, purge: Purge) -> Result<Vec<Eviction>> {
        let _lock = if self.home().open()?.is_some() { Some(self.lock()?) } else { None };
        Ok(self.evict(&purge, false)?.0)
    }

    /// Oldest first. Parts that hold nothing are removed on the way.
    fn shares(&self, parts: Vec<Part>) -> Result<Vec<BatchUsage>> {
        let mut by_command = BTreeMap::<String, BatchUsage>::new();
        for part in parts {
            let found = total(&part)?;
            if found.latest.is_none() {
                part.tidy(self)?;
                continue;
            }
            let BatchUsage { total: sum, parts } = by_command.entry(part.header.command.clone()).or_default();
            sum.entries += found.entries;
            sum.bytes = sum.bytes.saturating_add(found.bytes);
            sum.cost = sum.cost.saturating_add(found.cost);
            sum.latest = sum.latest.max(found.latest);
            sum.matters |= found.matters;
            parts.push(part);
        }
        let mut shares: Vec<_> = by_command.into_values().collect();
        shares.sort_by_key(|share| share.total.latest);
        Ok(shares)
    }

    fn evict(&self, Purge { filter, ttl, quota }: &Purge, is_sweep: bool) -> Result<(Vec<Eviction>, Note)> {
        self.clear_stubs()?;
        let (mut shares, mut evictions) = (self.shares(self.select(filter)?)?, Vec::new());
        let mut discard = |share: BatchUsage, reason| {
            let Total { entries, bytes, .. } = share.total;
            evictions.extend((entries > 0).then(|| share.eviction(entries, bytes, reason)));
            share.parts.iter().try_for_each(|part| part.discard(self))
        };
        let is_past = |share: &mut BatchUsage| match ttl {
            Some(ttl) => share.total.latest.is_some_and(|latest| latest.age() >= *ttl),
            None => quota.is_none(),
        };
        let reason = if ttl.is_some() { Reason::Ttl } else { Reason::Purge };
        shares.extract_if(.., is_past).try_for_each(|share| discard(share, reason))?;
        let (oldest, quota) =
            (shares.first().and_then(|share| share.total.latest), quota.unwrap_or(u64::MAX));
        // Whoever asks for a purge to a size gets it as the flag says: the oldest go, whole.
        while !is_sweep && cost_of(&shares) > quota {
            discard(shares.remove(0), Reason::Quota)?;
        }
        let newest =
            |matters| shares.iter().rposition(|it| it.total.entries > 0 && it.total.matters >= matters);
        let mut newest: Vec<_> = newest(false).into_iter().chain(newest(true)).collect();
        newest.dedup();
        let spared: Vec<_> = newest.into_iter().map(|index| shares.remove(index)).collect();
        // One huge delete stays for now on top of the quota, in place of pushing out all the rest.
        let taken =
            spared.iter().map(|share| share.total.cost).filter(|&cost| cost <= quota / 2).sum::<u64>();
        while cost_of(&shares) > quota - taken
            && let Some(share) = victim(&mut shares, 0)
        {
            share.shed((quota / LARGE_SHARE).max(1), Reason::Quota, &mut evictions)?;
        }
        let cost = cost_of(&shares).saturating_add(cost_of(&spared));
        Ok((evictions, Note::Counted { at: Time::now(), cost, oldest }))
    }

    /// Removes what a writer left that was killed before its journal had a header.
    fn clear_stubs(&self) -> Result<()> {
        for store in self.stores()? {
            let Some(opened) = store.open()? else { continue };
            for id in tree::list(&opened).unwrap_or_default().iter().filter_map(|name| places::as_id(name)) {
                let Ok(folder) = places::open_folder(&opened, id.as_bytes()) else { continue };
                let is_stub = || {
                    !node::lstat(&folder, JOURNAL).is_ok_and(|stat| stat.st_size > 0)
                        && tree::list(&folder).is_ok_and(|names| names.iter().all(|name| name == JOURNAL))
                };
                if is_stub() && places::try_lock(&folder) && is_stub() {
                    journal::erase(self, &store, id, &folder)?;
                }
            }
            store.remove_if_empty(self);
        }
        Ok(())
    }
}
