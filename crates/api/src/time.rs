//! The times that a search for events is given.

use std::time::{Duration, SystemTime};

use agentsh_audit::Event;
use agentsh_policy::ValueError;

/// A time, or an age, as events spell times.
pub fn parse_time(text: &str) -> Result<String, ValueError> {
    let from_age = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
    let time = parse_rfc3339(text).or_else(from_age).ok_or_else(|| {
        ValueError::malformed(text, "a time such as 2030-01-31T12:00:00Z, or an age such as 10m")
    })?;
    Ok(Event::time(time))
}

fn parse_rfc3339(text: &str) -> Option<SystemTime> {
    let zone = text
        .len()
        .checked_sub(6)
        .and_then(|at| text.split_at_checked(at))
        .filter(|(local, zone)| local.len() >= 19 && zone.starts_with(['+', '-']));
    let Some((local, zone)) = zone else { return humantime::parse_rfc3339_weak(text).ok() };
    let (hours, minutes) = zone[1..].split_once(':')?;
    let offset = Duration::from_mins(hours.parse::<u64>().ok()? * 60 + minutes.parse::<u64>().ok()?);
    let local = humantime::parse_rfc3339_weak(local).ok()?;
    if zone.starts_with('+') { local.checked_sub(offset) } else { local.checked_add(offset) }
}
