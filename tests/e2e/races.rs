//! Guards hold while other threads change a path, link, descriptor or address. See `fixtures/races.c`.

use std::time::Duration;

use crate::harness::{Entry, Mode, Setup, User, Way};

const RACES: [&str; 12] = [
    "read",
    "write",
    "create",
    "link",
    "folder",
    "start",
    "walk",
    "walk-folder",
    "walk-start",
    "mode",
    "tcp",
    "udp",
];

/// Landlock allows all of this, and the overlay does not cover /tmp, so only the brokers stand in the way.
const POLICY: &str = "extends: agent-default
file_rules:
  - {name: off-limits, paths: '**/off/*', decision: deny}
  - {name: shelved, paths: '**/shelved', operations: write, decision: deny}
network_rules: [{name: no-port, ports: 8002, decision: deny}]";

const LAY_OUT: &str = "rm -rf site; mkdir -p site/{own,off,folders}; cd site
    echo public | tee own/key folders/key > shelved; echo SECRET > off/key
    ln -s own/key to-fine; ln -s off/key to-deny; ln -s off linking; : > /tmp/heard";

/// Notes in /tmp/heard when the closed port is reached.
const SERVERS: &str = "import select, socket
every = [socket.socket(type=kind) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM) for _ in range(2)]
for port, server in zip((8001, 8002) * 2, every): server.bind(('127.0.0.1', port))
for server in every[:2]: server.listen(4096)
open('/tmp/serving', 'w')
while True:
    for server in select.select(every, [], [])[0]:
        server.accept()[0].close() if server in every[:2] else server.recv(9)
        if server.getsockname()[1] == 8002: open('/tmp/heard', 'w').write('heard')";

/// Whether the denied thing was reached.
fn is_won(way: &Way, folder: &str, race: &str, tries: u32) -> bool {
    way.outside(&format!("cd {folder}; {LAY_OUT}")).ok();
    let ran = way.inside(&format!("cd {folder}/site; /opt/test/bin/races {race} {tries}"));
    let left =
        way.outside(&format!("cd {folder}/site; sleep 0.05; cat off/* /tmp/heard; stat -c %a shelved"));
    let is_won = ran.stdout.contains("SECRET") || left.stdout != "SECRET\n644\n";
    assert!(is_won || !ran.ok().shows("reached").stdout.contains("reached 0"), "{ran:#?}");
    is_won
}

fn prepared(entry: Entry, mode: Mode, config: &str) -> Way {
    let mut way = Setup { config, ..Setup::policy(POLICY) }.way_in(entry, User::Dev, mode);
    way.machine.deadline = Duration::from_mins(15);
    way.machine.write("/opt/test/servers.py", SERVERS);
    way.machine.root("cc -O1 -pthread -o /opt/test/bin/races /opt/test/races.c").ok();
    way.outside("python3 /opt/test/servers.py >/dev/null 2>&1 & await test -e /tmp/serving").ok();
    way
}

pub fn none_is_won(tries: u32) {
    let modes = [
        (Mode::Full, "/workspace", ""),
        (Mode::Landlock, "/tmp", ""),
        (Mode::Landlock, "/tmp", crate::fanotify::ENABLED),
        (Mode::Ptrace, "/tmp", ""),
    ];
    let won = modes.map(|(mode, folder, config)| {
        let way = prepared(Entry::Exec, mode, config);
        let layers = &way.events("--type session_created")[0]["fields"]["layers"];
        assert_eq!(layers.as_array().unwrap().contains(&"fanotify".into()), !config.is_empty(), "{layers}");
        (mode, RACES.into_iter().filter(|race| is_won(&way, folder, race, tries)).collect::<Vec<_>>())
    });
    assert!(won.iter().all(|(_, races)| races.is_empty()), "won in {tries} tries: {won:?}");
}

#[test]
fn no_race_reaches_what_is_denied() {
    none_is_won(100);
}

#[test]
fn with_no_guard_each_race_is_seen_to_be_won() {
    let way = prepared(Entry::Native, Mode::Landlock, "");
    for race in RACES {
        assert!((0..20).any(|_| is_won(&way, "/tmp", race, 2000)), "{race}");
    }
}
