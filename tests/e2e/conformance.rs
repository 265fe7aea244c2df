//! The `pjdfstest` and `fsx` crates, on a plain folder and in each mode.

use std::collections::BTreeSet;
use std::path::Path;

use crate::harness::{Entry, Mode, Setup, User, Way};

const PJDFSTEST: &str = r#"features = { posix_fallocate = {}, rename_ctime = {}, utimensat = {}, utime_now = {} }
settings = { naptime = 0.01 }
dummy_auth = { entries = [["nobody", "nogroup"], ["daemon", "daemon"]] }"#;
const FSX: &str = "weights = { close_open = 1, invalidate = 1, fsync = 0.1, posix_fallocate = 1, punch_hole = 1, sendfile = 1, copy_file_range = 1 }";
/// Leaves root what it has in a session.
const AS_IN_A_SESSION: &str = "setpriv --bounding-set=-all,+chown,+dac_override,+fowner,+fsetid,+setuid,+setgid,+kill,+net_bind_service,+audit_write";

/// Those that docs/background/testing.md gives a reason for.
fn is_exception(name: &str, mode: Mode) -> bool {
    let makes_device =
        name.ends_with("::char") || name.starts_with("mknod::privileged") || name.contains("char_block");
    makes_device || (mode == Mode::Full && name == "link::link_count_max")
}

fn prepared(entry: Entry, user: User, mode: Mode) -> Way {
    let way = Setup::files("mkdir suite").way_in(entry, user, mode);
    let tools = Path::new(env!("CARGO_BIN_EXE_agentsh")).parent().unwrap().with_file_name("tools/bin");
    for name in ["pjdfstest", "fsx"] {
        std::fs::copy(tools.join(name), way.machine.path(&format!("/usr/local/bin/{name}"))).unwrap();
    }
    way.machine.write("/tmp/pjdfstest.toml", PJDFSTEST);
    way.machine.write("/tmp/fsx.toml", FSX);
    way
}

fn passed(way: &Way, prefix: &str) -> BTreeSet<String> {
    let ran = way.inside(&format!("{prefix} pjdfstest -c /tmp/pjdfstest.toml -p /workspace/suite"));
    ran.shows("Summary")
        .stdout
        .lines()
        .filter_map(|line| Some(line.strip_suffix(" ok")?.trim().to_owned()))
        .collect()
}

#[test]
#[ignore = "it needs two programs that take minutes to build; `make test-fs` runs it"]
fn the_workspace_passes_what_a_plain_folder_passes() {
    let mut lost = Vec::new();
    for user in [User::Root, User::Dev] {
        let native = prepared(Entry::Native, user, Mode::Full);
        let expected = passed(&native, if user == User::Root { AS_IN_A_SESSION } else { "" });
        assert!(expected.len() > 100, "{expected:?}");
        for (entry, mode) in
            [(Entry::Exec, Mode::Full), (Entry::Run, Mode::Full), (Entry::Run, Mode::Landlock)]
        {
            let way = prepared(entry, user, mode);
            let ours = passed(&way, "");
            println!(
                "{entry:?} as {user:?} in {mode:?}: {} of {}",
                expected.intersection(&ours).count(),
                expected.len()
            );
            lost.extend(
                expected
                    .difference(&ours)
                    .filter(|name| !is_exception(name, mode))
                    .map(|name| format!("{entry:?} {user:?} {mode:?} {name}")),
            );
            way.inside("fsx -f /tmp/fsx.toml -N 10000 -S 7 -P /tmp exercised").ok().shows("A-OK");
        }
    }
    assert!(lost.is_empty(), "{lost:#?}");
}
