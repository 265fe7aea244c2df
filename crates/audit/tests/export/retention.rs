use agentsh_audit::{Event, Log, Verdict};

use crate::{Host, eventually};

fn total(events: &[Event]) -> u64 {
    events.iter().map(|event| event.fields["count"].as_u64().unwrap()).sum()
}

#[test]
fn the_store_stays_near_its_size_and_a_sink_that_lagged_learns_what_it_missed() {
    let host = Host::new("audit: {storage: {max_size_mb: 1}, output: log}");
    host.export();
    (0..30).for_each(|_| host.record(200));
    assert!(host.path("events.db").metadata().unwrap().len() < 1_400_000);
    assert_eq!(host.stored_of("audit_store_trimmed").last().unwrap().fields["reason"], "size");

    let kept = host.stored().len() as u64;
    let (metrics, gaps) = (&host.export().metrics()[0], host.stored_of("audit_sink_gap"));
    let newest: i64 = rusqlite::Connection::open(&host.settings.store)
        .and_then(|store| store.query_row("SELECT max(sequence) FROM events", [], |row| row.get(0)))
        .unwrap();
    assert!(kept > 1000 && metrics.dropped > 3000, "{kept} {metrics:?}");
    assert_eq!((metrics.sent, metrics.dropped), (kept + 1, total(&gaps)));
    assert_eq!(metrics.sent + metrics.dropped, newest as u64);
    assert!(host.read("log").contains(&gaps[0].id));
}

#[test]
fn old_events_go_by_a_limit_that_every_writer_finds_in_the_store() {
    let mut host = Host::new("audit: {storage: {max_age: 30d}}");
    let old = || Event { timestamp: "2020-01-01T00:00:00.000000Z".into(), ..Event::new("old", "s") };
    host.record_all([old(), old()]);
    assert_eq!(host.stored().len(), 2);
    host.export();
    host.configure("audit: {}");
    host.log = Log::open(&host.settings.store, 0, agentsh_audit::OnCorruption::Fail).unwrap();
    host.export();
    host.record(1);
    let kinds: Vec<_> = host.stored().into_iter().map(|event| event.kind).collect();
    assert_eq!(kinds, ["test".into(), "audit_store_trimmed".into()]);
    assert_eq!(total(&host.stored_of("audit_store_trimmed")), 2);
}

#[test]
fn a_loss_is_recorded_unprompted_or_by_the_next_process() {
    let mut host = Host::new("audit: {}");
    let other = rusqlite::Connection::open(&host.settings.store).unwrap();
    let lose = |log: &Log, count| {
        other
            .execute_batch(
                "CREATE TRIGGER full BEFORE INSERT ON events BEGIN SELECT RAISE(FAIL, 'full'); END",
            )
            .unwrap();
        (0..count).for_each(|_| log.record(0, Event::new("lost", "s")));
        let (sender, receiver) = std::sync::mpsc::channel();
        log.flush(move |outcome| sender.send(outcome).unwrap());
        receiver.recv().unwrap().unwrap_err();
    };
    lose(&host.log, 3);
    other.execute_batch("DROP TRIGGER full").unwrap();
    eventually(|| total(&host.stored_of("audit_events_lost")) == 3);

    lose(&host.log, 4);
    host.log = Log::open(&host.settings.store, 0, agentsh_audit::OnCorruption::Fail).unwrap();
    other.execute_batch("DROP TRIGGER full").unwrap();
    host.record(1);
    eventually(|| total(&host.stored_of("audit_events_lost")) == 7);
}

fn refusal(session: &str, rule: &str, number: usize) -> Event {
    let verdict = Verdict { effective_decision: "deny".into(), rule: rule.into(), ..Verdict::default() };
    Event { path: format!("/w/{number}"), policy: Some(verdict), ..Event::new("file_open", session) }
}

#[test]
fn a_flood_of_distinct_refusals_is_trimmed_before_anything_else_and_accounted_for() {
    let host = Host::new("audit: {storage: {max_size_mb: 1}, output: log}");
    host.export();
    host.record_all((0..200).map(|number| refusal(&format!("early-{}", number % 10), "rule", number)));
    for round in 0..30 {
        host.record_all((0..500).map(|number| refusal("flood", "loud", round * 500 + number)));
        host.record_all([refusal("flood", "buried", round), refusal("beside", "loud", round)]);
    }
    assert!(host.path("events.db").metadata().unwrap().len() < 1_500_000);
    let kept = host.stored_of("file_open");
    let count = |session: &str, rule: &str| {
        let is_meant =
            |it: &&Event| it.session_id.starts_with(session) && it.policy.as_ref().unwrap().rule == rule;
        kept.iter().filter(is_meant).count() as u64
    };
    assert_eq!([count("early", "rule"), count("flood", "buried"), count("beside", "loud")], [200, 30, 30]);
    let trims = host.stored_of("audit_store_trimmed");
    assert!(
        trims.iter().all(|trim| trim.session_id == "flood" && trim.field("rule") == "loud"),
        "{trims:#?}"
    );
    assert_eq!(count("flood", "loud") + total(&trims), 15_000);
    assert!(
        ["/w/0", "/w/14999"]
            .iter()
            .all(|path| kept.iter().any(|it| it.path == *path && it.session_id == "flood"))
    );

    // The sink had no turn meanwhile, and learns of the holes between the events that it gets.
    let metrics = &host.export().metrics()[0];
    assert_eq!([metrics.dropped, total(&host.stored_of("audit_sink_gap"))], [total(&trims); 2]);
}

#[test]
fn without_noise_the_oldest_sessions_go_and_each_is_told_so() {
    let host = Host::new("audit: {storage: {max_size_mb: 1}}");
    host.export();
    for session in 0..500 {
        host.record_all((0..10).map(|number| refusal(&format!("s{session}"), "rule", number)));
    }
    let stored = host.stored();
    let of = |session: &str| stored.iter().filter(|it| it.session_id == session).cloned().collect::<Vec<_>>();
    let [record] = &of("s0")[..] else { panic!("{:#?}", of("s0")) };
    assert_eq!(
        (record.kind.to_string().as_str(), &record.fields["refusals"]),
        ("audit_store_trimmed", &10.into())
    );
    assert_eq!(of("s499").len(), 10);
}
