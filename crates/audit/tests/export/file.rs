use agentsh_audit::Event;
use agentsh_audit::export::{self, Tolerance, Verified};

use crate::{Host, PATIENCE};

const SIGNED: &str = "audit: {output: log, rotation: {max_backups: 2}, integrity: {key_file: key}}";
const HEAD: &str = "log.head";

impl Host {
    fn rotating_at(mut self, bytes: u64) -> Self {
        self.settings.file.as_mut().unwrap().max_bytes = bytes;
        self
    }

    fn verify_with(&self, tolerance: Tolerance) -> Result<Verified, String> {
        let verified = export::verify(&self.path("log"), self.settings.file.as_ref().unwrap(), tolerance);
        verified.map_err(|error| error.to_string().replace(&format!("{}/", self.folder.path().display()), ""))
    }

    fn verify(&self) -> Result<Verified, String> {
        self.verify_with(Tolerance::default())
    }

    fn written(&self) -> Vec<Event> {
        let files = ["log.2", "log.1", "log"].into_iter().filter(|name| self.path(name).exists());
        let text: String = files.map(|name| self.read(name)).collect();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

#[test]
fn the_log_stays_bounded_and_verifies_across_restarts_and_rotations() {
    for (algorithm, digits) in [("hmac-sha256", 64), ("hmac-sha512", 128)] {
        let host =
            Host::new(&SIGNED.replace("key}", &format!("key, algorithm: {algorithm}}}"))).rotating_at(4000);
        host.write("log.20300101", "somebody's copy");
        host.export();
        assert_eq!(host.verify().unwrap().records, 0);
        for round in 1..=6 {
            host.record(7);
            host.export();
            let verified = host.verify().unwrap();
            assert_eq!((verified.last_sequence, verified.last_hash.len()), (round * 7, digits));
            assert!(host.stored().ends_with(&host.written()));
        }
        assert!(["log", "log.1", "log.2"].iter().all(|name| host.read(name).len() <= 4000));
        assert!(!host.path("log.3").exists() && host.written().len() < 42);
        assert!(host.path("log.20300101").exists());
        let status = export::status(host.settings.file.as_ref().unwrap()).unwrap();
        assert_eq!((status.sequence, status.first_sequence), (42, 43 - host.written().len() as u64));
    }
}

#[test]
fn a_crash_during_a_write_leaves_each_event_exactly_once() {
    for config in [SIGNED, "audit: {output: log}"] {
        let host = Host::new(config);
        host.record(2);
        host.export();
        let (head, kept) = (host.read(HEAD), host.read("log").len());
        host.record(3);
        host.export();
        let whole = host.read("log");
        let line = kept + whole[kept..].find('\n').unwrap();
        for cut in [kept, kept + 1, line - 1, line, line + 1, line + 90, whole.len() - 1, whole.len()] {
            host.write(HEAD, &head);
            host.write("log", &whole[..cut]);
            assert!(config != SIGNED || host.verify().is_ok(), "{cut}: {:?}", host.verify());
            host.export();
            assert_eq!(host.read("log"), whole, "{cut}");
        }
        assert_eq!(host.written(), host.stored());
    }
}

#[test]
fn a_rotation_that_was_cut_short_is_finished() {
    let host = Host::new(SIGNED).rotating_at(1);
    host.record(2);
    host.export();
    // No file can be renamed onto a folder, so the rotation stops after it has been announced.
    std::fs::create_dir_all(host.path("log.2/obstacle")).unwrap();
    host.record(1);
    let failed = host.export().metrics().remove(0);
    assert!(failed.sent == 0 && failed.error.as_ref().unwrap().contains("cannot rotate"), "{failed:?}");
    std::fs::remove_dir_all(host.path("log.2")).unwrap();
    assert_eq!(host.verify().unwrap().records, 2);
    std::fs::rename(host.path("log.1"), host.path("log.2")).unwrap();
    assert_eq!(host.verify().unwrap().records, 2);
    host.export();
    assert_eq!(host.verify().unwrap().last_sequence, 4);
    assert_eq!(host.written(), host.stored()[1..]);
}

#[test]
fn tampering_fails_with_its_file_and_line() {
    let host = Host::new(SIGNED).rotating_at(2800);
    host.record(16);
    host.export();
    assert_eq!(host.verify().unwrap().records, 12);
    let unsigned = serde_json::to_string(&Event::new("forged", "s")).unwrap();
    let check = |name: &str, change: &dyn Fn(&mut Vec<String>), expected: &str| {
        let original = host.read(name);
        let mut lines: Vec<String> = original.split_inclusive('\n').map(str::to_owned).collect();
        change(&mut lines);
        host.write(name, lines.concat());
        let error = host.verify().unwrap_err();
        assert!(error.starts_with(expected), "{error}");
        host.write(name, original);
        host.verify().unwrap();
    };
    check("log.1", &|lines| lines[1] = lines[1].replace("test", "tost"), "log.1:2: this record was edited");
    check(
        "log",
        &|lines| lines[3] = lines[3].replace("}}\n", "},\"path\":\"x\"}\n"),
        "log:4: this record was edited",
    );
    check("log.1", &|lines| drop(lines.remove(2)), "log.1:3: record 12 follows record 10");
    check("log.1", &|lines| lines.swap(1, 2), "log.1:2: record 11 follows record 9");
    check("log", &|lines| lines.push(lines[3].clone()), "log:5: record 16 follows record 16");
    check("log.1", &|lines| lines.clear(), "log:1: record 13 follows record 8");
    check("log.2", &|lines| drop(lines.remove(0)), "log.2:1: the log starts at record 6, not 5");
    check("log.2", &|lines| lines.clear(), "log.1:1: the log starts at record 9, not 5");
    check("log", &|lines| drop(lines.pop()), "log:4: the log ends after record 15, and 16 were written");
    check("log", &|lines| lines[3].truncate(50), "log:4: the log ends after record 15");
    check("log", &|lines| lines.clear(), "log:1: the log ends after record 12");
    check("log.1", &|lines| lines[3].truncate(50), "log.1:4: this line is not a whole record");
    check("log", &|lines| lines.insert(1, format!("{unsigned}\n")), "log:2: this record is not signed");
    check("log", &|lines| lines.push(unsigned.clone()), "log:5: this record is not signed");
    check(
        HEAD,
        &|lines| lines[0] = lines[0].replace(":16,", ":15,"),
        "log.head:1: the log cannot be trusted",
    );
    std::fs::remove_file(host.path(HEAD)).unwrap();
    assert!(host.verify().unwrap_err().contains("\"log.head\" is missing"));
    assert!(host.start().err().unwrap().to_string().contains("no head file"));
}

#[test]
fn each_tolerance_forgives_only_its_own_fault() {
    let host = Host::new(SIGNED);
    host.record(4);
    host.export();
    let whole = host.read("log");
    let lines: Vec<&str> = whole.split_inclusive('\n').collect();
    let faults = [format!("{whole}{{}}\n"), lines[..3].concat(), lines[1..].concat()];
    let strict = Tolerance::default();
    let tolerances = [
        Tolerance { unsigned: true, ..strict },
        Tolerance { truncation: true, ..strict },
        Tolerance { from_sequence: Some(2), ..strict },
    ];
    for (fault, text) in faults.iter().enumerate() {
        host.write("log", text);
        for (index, tolerance) in tolerances.into_iter().enumerate() {
            assert_eq!(host.verify_with(tolerance).is_ok(), index == fault, "{fault} {tolerance:?}");
        }
    }
    assert!(
        host.verify_with(Tolerance { from_sequence: Some(5), ..strict }).unwrap_err().contains("no record 5")
    );
}

#[test]
fn a_restart_does_not_mend_a_cut_log() {
    let host = Host::new(SIGNED);
    host.record(3);
    host.export();
    host.write("log", host.read("log").split_inclusive('\n').next().unwrap());
    host.export();
    assert!(host.verify().unwrap_err().starts_with("log:2: record 4 follows record 1"));
    assert_eq!(host.written()[1].kind.to_string(), "audit_file_changed");
}

#[test]
fn a_log_whose_folder_is_removed_starts_again_and_says_so() {
    let host = Host::new(&SIGNED.replace("output: log", "output: folder/log"));
    host.record(3);
    let exporter = host.start().unwrap();
    crate::eventually(|| exporter.metrics()[0].sent == 3);
    std::fs::remove_dir_all(host.path("folder")).unwrap();
    host.record(1);
    exporter.stop(PATIENCE);
    assert_eq!((host.read("folder/log").lines().count(), host.stored_of("audit_file_changed").len()), (5, 1));
}

#[test]
fn a_change_of_key_needs_a_reset_which_keeps_the_old_log() {
    let mut host = Host::new(SIGNED);
    host.record(3);
    host.export();
    let (old_key, old_log) = (host.read("key"), host.read("log"));
    host.configure("audit: {output: log}");
    assert!(host.start().err().unwrap().to_string().contains("`audit.integrity` is off"));
    host.configure(SIGNED);
    host.new_key();
    assert!(host.start().err().unwrap().to_string().contains("another key"));
    assert!(host.verify().unwrap_err().contains("another key"));

    let retired = export::reset(&host.settings, "new key").unwrap().join("log");
    host.record(1);
    host.export();
    assert_eq!(host.verify().unwrap().last_sequence, 2);
    assert_eq!(host.written(), host.stored()[3..]);
    let fields = &host.written()[0].fields;
    assert_eq!((&fields["reason"], &fields["last_sequence"]), (&"new key".into(), &3.into()));
    host.write("key", old_key);
    assert_eq!(std::fs::read_to_string(&retired).unwrap(), old_log);
    export::verify(&retired, host.settings.file.as_ref().unwrap(), Tolerance::default()).unwrap();
}

#[test]
fn exporters_that_share_a_store_write_each_event_once_and_verify_meanwhile() {
    let host = Host::new(SIGNED).rotating_at(100_000);
    host.export();
    let exporters: Vec<_> = (0..3).map(|_| host.start().unwrap()).collect();
    for _ in 0..20 {
        host.record(20);
        drop(host.start().unwrap());
        host.verify().unwrap();
    }
    crate::eventually(|| exporters.iter().all(|exporter| exporter.metrics()[0].lag == 0));
    exporters.iter().for_each(|exporter| exporter.stop(PATIENCE));
    assert_eq!(host.verify().unwrap().records, 400);
    assert_eq!(host.written(), host.stored());
}

#[test]
fn a_replaced_store_is_followed_from_its_start() {
    let mut host = Host::new(SIGNED);
    host.record(3);
    host.export();
    for name in ["events.db", "events.db-wal", "events.db-shm"] {
        std::fs::remove_file(host.path(name)).unwrap();
    }
    host.log = agentsh_audit::Log::open(&host.settings.store, 0, agentsh_audit::OnCorruption::Fail).unwrap();
    host.record(5);
    host.export();
    assert_eq!(host.written()[3..], host.stored());
    assert_eq!((host.verify().unwrap().records, host.stored_of("audit_sink_gap").len()), (9, 1));
}

#[test]
fn a_link_or_a_later_format_stops_the_start() {
    let host = Host::new(SIGNED);
    std::os::unix::fs::symlink("key", host.path("log")).unwrap();
    assert!(host.start().err().unwrap().to_string().contains("cannot open the audit file"));
    std::fs::remove_file(host.path("log")).unwrap();
    host.export();
    host.write(HEAD, r#"{"format_version":2}"#);
    assert!(matches!(host.start(), Err(export::Error::Newer { found: 2, .. })));
}
