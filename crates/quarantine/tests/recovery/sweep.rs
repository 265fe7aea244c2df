//! The TTL, the quota and purges.

use std::time::Duration;

use agentsh_quarantine::{Eviction, Filter, Missed, Purge, Reason, Settings, Trash, Unrecoverable};

use crate::site::{isolated, sh};

fn gone(evictions: Vec<Eviction>) -> Vec<(String, u64, u64, Reason)> {
    evictions.into_iter().map(|it| (it.command, it.entries, it.bytes, it.reason)).collect()
}

#[test]
fn the_quota_evicts_the_oldest_but_not_for_one_huge_delete() {
    isolated(|site| {
        let trash = Trash::new(Settings { quota: 2500, ..site.trash.settings().clone() });
        let delete = |name: &str, size: u32| {
            site.sh(&format!("head -c {size} /dev/urandom > {name}"));
            let command = site.command_with(&trash, name);
            command.rm_rf(name);
            command.batch.finish();
            drop(command);
            gone(trash.sweep().unwrap())
        };
        let evicted = |name: &str| (name.to_owned(), 1, 1000, Reason::Quota);
        assert_eq!([delete("a", 1000), delete("b", 1000)], [[], []]);
        assert_eq!(delete("c", 1000), [evicted("a")]);
        assert_eq!(delete("huge", 9000), []);
        assert_eq!((trash.sweep().unwrap().len(), site.entries().len()), (0, 3));
        site.sh("mkdir .git");
        assert_eq!(delete(".git/index", 100), []);
        assert_eq!(
            delete("d", 100),
            [(".git/index".into(), 1, 100, Reason::Quota), ("huge".into(), 1, 9000, Reason::Quota)]
        );
    });
}

#[test]
fn large_files_give_way_before_small_ones_and_an_undo_names_them() {
    isolated(|site| {
        let trash = Trash::new(Settings { quota: 100_000, ..site.trash.settings().clone() });
        site.sh("mkdir d; echo x | tee old d/small; head -c 70000 /dev/urandom > d/large; head -c 40000 /dev/urandom > new");
        for name in ["old", "d", "new"] {
            let command = site.command_with(&trash, name);
            command.rm_rf(name);
            command.batch.close();
        }
        assert_eq!(gone(trash.sweep().unwrap()), [("d".to_owned(), 1, 70000, Reason::Quota)]);
        let missed: Vec<_> = (0..3).flat_map(|_| site.undo().unwrap().missed).collect();
        assert!(
            matches!(&missed[..], [Missed { path, why: Unrecoverable::Evicted }] if path.ends_with(b"/d/large"))
        );
        assert_eq!(site.sh("find . -type f | sort"), "./d/small\n./new\n./old");
    });
}

#[test]
fn the_ttl_evicts_even_the_newest() {
    isolated(|site| {
        site.sh("echo x > f");
        site.run("rm", |command| command.rm_rf("f"));
        assert_eq!(site.trash.sweep().unwrap(), []);
        let trash = Trash::new(Settings { ttl: Duration::from_nanos(1), ..site.trash.settings().clone() });
        assert_eq!(gone(trash.sweep().unwrap()), [("rm".to_owned(), 1, 2, Reason::Ttl)]);
        assert_eq!(sh(&site.state, "ls trash"), "ledger");
    });
}

#[test]
fn a_sweep_with_nothing_to_do_reads_no_journal() {
    isolated(|site| {
        assert_eq!((site.trash.sweep().unwrap(), sh(&site.state, "ls")), (vec![], String::new()));
        site.sh("echo x | tee f g");
        site.run("first", |command| command.rm_rf("f"));
        site.trash.sweep().unwrap();
        site.run("second", |command| command.rm_rf("g"));
        sh(&site.state, r#"sed -i 's/"version":2/"version":9/' trash/*/journal"#);
        assert_eq!(site.trash.sweep().unwrap(), []);
        sh(&site.state, "rm trash/ledger");
        assert!(site.trash.sweep().is_err());
    });
}

#[test]
fn a_purge_takes_what_it_is_told_even_from_a_running_command() {
    isolated(|site| {
        site.sh("mkdir d; echo x | tee f g d/h; mkdir -p ../state/trash/not-ours");
        site.run("done", |command| command.rm_rf("f"));
        let running = site.command("running");
        running.rm_rf("d");
        let purge = |purge| gone(site.trash.purge(purge).unwrap());
        assert_eq!(purge(Purge { ttl: Some(Duration::from_hours(1)), ..Purge::default() }), []);
        let filter = Filter { command: Some("running".into()), ..Filter::default() };
        assert_eq!(
            purge(Purge { filter, ..Purge::default() }),
            [("running".to_owned(), 2, 2, Reason::Purge)]
        );
        running.rm_rf("g");
        drop(running);
        assert_eq!(site.undo().unwrap().restored.len(), 1);
        assert_eq!(purge(Purge { quota: Some(0), ..Purge::default() }).len(), 1);
        assert_eq!(sh(&site.state, "ls trash"), "ledger\nnot-ours");
    });
}
