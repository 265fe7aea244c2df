#![allow(clippy::unwrap_used)]

use agentsh_audit::{Error, Event, EventFilter, EventStore, Log, Verdict};

fn flush(log: &Log) -> Result<(), String> {
    let (sender, receiver) = std::sync::mpsc::channel();
    log.flush(move |outcome| sender.send(outcome).unwrap());
    receiver.recv().unwrap().map_err(|cause| cause.to_string())
}

fn kinds(store: &EventStore, query: EventFilter) -> Vec<String> {
    let found = store.query(&EventFilter { limit: 100, ..query }).unwrap();
    found.iter().map(|stored| serde_json::from_str::<Event>(&stored.json).unwrap().kind.to_string()).collect()
}

#[test]
fn each_filter_selects_its_events() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/events.db");
    let log = Log::open(&path, 0, agentsh_audit::OnCorruption::Fail).unwrap();
    let policy =
        Some(Verdict { decision: "approve".into(), effective_decision: "deny".into(), ..Verdict::default() });
    log.record(1, Event { timestamp: "2020-01-01T00:00:00.000000Z".into(), ..Event::new("a", "s1") });
    log.record(2, Event { path: "/w/.env".into(), policy, ..Event::new("b", "s2") });
    flush(&log).unwrap();

    let store = EventStore::open(&path).unwrap();
    assert_eq!(kinds(&store, EventFilter::default()), ["b", "a"]);
    assert_eq!(kinds(&store, EventFilter { ascending: true, ..EventFilter::default() }), ["a", "b"]);
    for query in [
        EventFilter { owner: Some(2), ..EventFilter::default() },
        EventFilter { session_id: Some("s2".into()), ..EventFilter::default() },
        EventFilter { types: vec!["b".into(), "c".into()], ..EventFilter::default() },
        EventFilter { decision: Some("deny".into()), ..EventFilter::default() },
        EventFilter { path_like: Some("%.env".into()), ..EventFilter::default() },
        EventFilter { since: Some("2021-01-01T00:00:00.000000Z".into()), ..EventFilter::default() },
        EventFilter { after: 1, ..EventFilter::default() },
    ] {
        assert_eq!(kinds(&store, query.clone()), ["b"], "{query:?}");
    }
}

#[test]
fn events_that_could_not_be_written_are_counted_in_the_log() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("events.db");
    let log = Log::open(&path, 0, agentsh_audit::OnCorruption::Fail).unwrap();
    let other = rusqlite::Connection::open(&path).unwrap();
    other
        .execute_batch("CREATE TRIGGER full BEFORE INSERT ON events BEGIN SELECT RAISE(FAIL, 'full'); END")
        .unwrap();
    log.record(0, Event::new("dropped", "s"));
    // The write may fail before the flush asks, and the record of loss then fails in its place.
    assert!(flush(&log).unwrap_err().contains("full"));

    other.execute_batch("DROP TRIGGER full").unwrap();
    log.record(0, Event::new("kept", "s"));
    flush(&log).unwrap();
    assert_eq!(
        kinds(&EventStore::open(&path).unwrap(), EventFilter::default()),
        ["audit_events_lost", "kept"]
    );
}

#[test]
fn repeats_are_folded_and_counted_and_what_differs_is_not() {
    let folder = tempfile::tempdir().unwrap();
    let log = Log::open(&folder.path().join("events.db"), 0, agentsh_audit::OnCorruption::Fail).unwrap();
    let policy = Some(Verdict { effective_decision: "deny".into(), ..Verdict::default() });
    let refusal = |path: &str, pid| Event {
        path: path.into(),
        pid: Some(pid),
        policy: policy.clone(),
        ..Event::new("file_open", "s")
    };
    (0..100_000).for_each(|pid| log.record(0, refusal(if pid == 50_000 { "/other" } else { "/same" }, pid)));
    let store = EventStore::open(log.path()).unwrap();
    let stored = || -> Vec<Event> {
        let found = store.query(&EventFilter { limit: 1000, ..EventFilter::default() }).unwrap();
        found.iter().map(|stored| serde_json::from_str(&stored.json).unwrap()).collect()
    };
    // Nobody asks for them to be written.
    let began = std::time::Instant::now();
    while stored().iter().map(Event::times).sum::<u64>() != 100_000 {
        assert!(began.elapsed().as_secs() < 60, "{:#?}", stored());
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    assert!(
        stored().len() < 100 && stored().iter().any(|event| event.path == "/other" && event.times() == 1)
    );
}

#[test]
fn a_log_from_a_later_format_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("events.db");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 2).unwrap();
    assert!(matches!(EventStore::open(&path), Err(Error::Newer { found: 2, .. })));
}

#[test]
fn many_short_lived_writers_do_not_grow_the_write_ahead_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("events.db");
    for _ in 0..300 {
        EventStore::open(&path).unwrap().append(&[(0, Event::new("a", "s"))]).unwrap();
    }
    assert!(folder.path().join("events.db-wal").metadata().unwrap().len() < 600_000);
    assert_eq!(
        EventStore::open(&path)
            .unwrap()
            .query(&EventFilter { limit: 999, ..EventFilter::default() })
            .unwrap()
            .len(),
        300
    );
}
