//! Keeping, listing and restoring.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agentsh_base::size::parse_size;
use agentsh_base::text::printable_name;
use agentsh_quarantine::{DirEntryRef, Error, Filter, Loss, NodeKind, Restore, state_dir};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::site::{DEV, VARIETY, as_both, isolated, sh};

#[test]
fn files_of_one_name_each_come_back_with_content_and_mode() {
    as_both(|site| {
        site.sh("for n in 0 1 2 3 4 5 6 7; do mkdir d$n; echo $n > d$n/f; chmod 6${n}0 d$n/f; done");
        let before = crate::site::picture(&site.workspace, false);
        let command = site.command("rm");
        let tokens: Vec<_> = (0..8).map(|n| command.delete(format!("d{n}/f")).unwrap().unwrap()).collect();
        assert_eq!((command.batch.finish().kept, command.batch.finish().bytes), (8, 16));
        drop(command);
        for token in tokens {
            let entry = site.trash.entry(&token.to_string()).unwrap();
            assert_eq!(
                (entry.kind, entry.loss, entry.size, &*entry.command),
                (NodeKind::File, Loss::Deleted, 2, "rm")
            );
            site.trash.restore(&entry, Restore::default()).unwrap();
            assert_eq!(site.trash.restore(&entry, Restore::default()).unwrap_err().errno(), Errno::NOENT);
        }
        assert_eq!(crate::site::picture(&site.workspace, false), before);
        assert_eq!(sh(&site.state, "ls trash"), "ledger");
    });
}

#[test]
fn a_call_that_fails_keeps_nothing() {
    isolated(|site| {
        site.sh("mkdir roots; echo x > roots/f");
        site.as_dev(|| {
            site.sh("mkdir full; echo x > full/f; echo y > g");
            let command = site.command("c");
            assert!(matches!(command.delete("full"), Err(Error::Call(Errno::NOTEMPTY))));
            assert!(matches!(command.delete("roots/f"), Err(Error::Call(Errno::ACCESS))));
            assert!(matches!(command.rename_over("missing", "g"), Err(Error::Call(Errno::NOENT))));
            assert_eq!((site.entries().len(), command.batch.finish().kept), (0, 0));
            assert_eq!(site.sh("stat -c %h g"), "1");
            drop(command);
            assert_eq!(sh(&site.state, "ls trash"), "ledger");
        });
    });
}

#[test]
fn a_folder_swapped_in_for_a_file_is_not_moved() {
    isolated(|site| {
        site.sh("echo x > f");
        let command = site.command("c");
        let outcome = command.target("f", |target| {
            site.sh("rm f; mkdir f; echo precious > f/inner");
            command.batch.delete(target)
        });
        assert!(matches!(outcome, Err(Error::Call(Errno::ISDIR))));
        assert_eq!(site.sh("cat f/inner"), "precious");
    });
}

#[test]
fn the_file_stays_if_the_trash_fails() {
    as_both(|site| {
        site.sh("echo old > f; echo new > g; echo not a folder > ../state/trash");
        let command = site.command("c");
        assert!(command.delete("f").unwrap_err().to_string().contains("state/trash"));
        assert!(command.rename_over("g", "f").is_err() && command.try_write("f", "new").is_err());
        assert_eq!(site.sh("cat f; rm ../state/trash"), "old");
        assert!(command.delete("f").unwrap().is_some());
        // Nor does a trash that is removed by hand stop a command that is running.
        site.sh("rm -r ../state/trash");
        assert!(command.delete("g").unwrap().is_some());
        assert_eq!(site.entries().len(), 1);
    });
}

#[test]
fn scratch_is_not_kept_but_all_else_is() {
    isolated(|site| {
        site.sh("echo v0 > f; echo v0 > g; echo old > linked; : > blank");
        site.run("c", |command| {
            command.mkdir("tmp");
            command.write("tmp/a", "scratch");
            site.sh("mv tmp/a tmp/b");
            command.rm_rf("tmp");
            for text in ["v1", "v2", "v3"] {
                command.write("f", text);
                command.save("g", text);
            }
            command.write("blank", "full");
            site.sh("ln linked alias");
            command.made("alias");
            assert!(command.delete("linked").unwrap().is_some());
            assert!(command.delete("alias").unwrap().is_none());
        });
        let kept: Vec<_> = site.entries().iter().map(|entry| (entry.loss, entry.size)).collect();
        assert_eq!(kept, [(Loss::Truncated, 3), (Loss::Replaced, 3), (Loss::Deleted, 4)]);
        site.run("next", |command| assert!(command.delete("f").unwrap().is_some()));
    });
}

#[test]
fn a_file_that_took_the_inode_of_scratch_is_kept() {
    isolated(|site| {
        site.sh("echo mine > users");
        let command = site.command("c");
        // Scratch with this inode number, from before the user's file was born.
        command.target("users", |target| {
            let mut earlier = *target.stat;
            earlier.st_ctime -= 5;
            command.batch.made(b"/scratch", &earlier);
        });
        assert!(command.delete("users").unwrap().is_some());
    });
}

#[test]
fn a_folder_brings_back_what_was_in_it_and_a_file_its_folders() {
    as_both(|site| {
        site.sh(VARIETY);
        let before = site.picture();
        site.run("rm", |command| command.rm_rf("src"));
        let inner = site.entry("src/deep/er/mod.rs");
        assert_eq!(site.trash.plan_restore(&inner).unwrap().len(), 4);
        site.trash.restore(&inner, Restore::default()).unwrap();
        assert_eq!(site.sh("stat -c %a src/deep; find src -type f"), "2750\nsrc/deep/er/mod.rs");
        assert_eq!(site.trash.restore(&site.entry("src"), Restore::default()).unwrap().len(), 5);
        assert_eq!(site.picture(), before);
        assert!(site.entries().is_empty());
    });
}

#[test]
fn a_restore_overwrites_only_by_force_and_follows_no_symlink() {
    isolated(|site| {
        site.sh("mkdir d ../outside; echo old > d/f; echo old > g; echo old > h; echo theirs > ../outside/g");
        site.run("rm", |command| ["d", "g", "h"].iter().for_each(|path| command.rm_rf(path)));
        site.sh("ln -s ../outside d; ln -s ../outside/g g; mkdir h; echo new > h/work");
        let restore = |path, force| site.trash.restore(&site.entry(path), Restore { dest: None, force });
        assert!(restore("d/f", true).unwrap_err().to_string().contains("ws/d is a symlink"));
        assert!(restore("h", true).unwrap_err().to_string().contains("not empty"));
        for path in ["d", "g"] {
            assert!(matches!(restore(path, false), Err(Error::Conflict(_))));
            restore(path, true).unwrap();
            assert_eq!(site.entry(path).kind, NodeKind::Symlink);
        }
        let dest = Some(site.workspace.join("else/where"));
        site.trash.restore(&site.entry("h"), Restore { dest, force: false }).unwrap();
        assert_eq!(site.sh("cat d/f g else/where ../outside/*"), "old\nold\nold\ntheirs");
    });
}

#[test]
fn paths_may_be_longer_than_path_max() {
    isolated(|site| {
        let name = "n".repeat(250);
        site.sh(&format!("for _ in $(seq 40); do mkdir {name}; cd {name}; done; echo deep > f"));
        let open = |folder: &dyn AsFd, name: &Path| {
            rustix::fs::openat(folder, name, OFlags::PATH, Mode::empty()).unwrap()
        };
        let mut way = vec![(open(&rustix::fs::CWD, &site.workspace), site.workspace.clone())];
        for _ in 0..40 {
            let (folder, path) = way.last().unwrap();
            way.push((open(folder, name.as_ref()), path.join(&name)));
        }
        site.run("rm", |command| {
            for (depth, (folder, path)) in way.iter().enumerate().rev() {
                let name = if depth == 40 { "f" } else { &name };
                let stat = rustix::fs::statat(folder, name, rustix::fs::AtFlags::empty()).unwrap();
                let path = path.join(name);
                let (folder, name, path) = (folder.as_fd(), name.as_bytes(), path.as_os_str().as_bytes());
                command.batch.delete(DirEntryRef { folder, name, path, stat: &stat }).unwrap();
            }
        });
        assert_eq!(site.sh("ls"), "");
        site.undo().unwrap();
        assert_eq!(site.sh("find . -name f -execdir cat {} +"), "deep");
    });
}

#[test]
fn the_umask_does_not_matter() {
    for umask in [0, 0o777] {
        isolated(|site| {
            site.as_dev(|| {
                site.sh(VARIETY);
                let before = site.picture();
                rustix::process::umask(Mode::from_raw_mode(umask));
                site.run("rm", |command| {
                    command.write("tool", "cut");
                    command.empty("");
                });
                assert_eq!(sh(&site.state, "stat -c %a trash trash/*/ trash/*/journal"), "700\n700\n600");
                site.undo_wholly();
                assert_eq!(site.picture(), before);
            });
        });
    }
}

#[test]
fn many_threads_and_trashes_share_one_folder() {
    isolated(|site| {
        site.sh("for d in 0 1 2 3; do mkdir $d; (cd $d; seq 200 | xargs touch); done");
        let (before, shared) = (site.picture(), site.command("shared"));
        std::thread::scope(|scope| {
            for folder in ["0", "1"] {
                scope.spawn(|| shared.rm_rf(Path::new(folder)));
            }
            for folder in ["2", "3"] {
                scope.spawn(move || {
                    crate::site::Site::at(&site.root).run(folder, |command| command.rm_rf(folder))
                });
            }
            (0..50).for_each(|_| assert_eq!(site.trash.sweep().unwrap(), []));
        });
        assert_eq!(
            site.trash.list(Filter { command: Some("shared".into()), ..Filter::default() }).unwrap().len(),
            402
        );
        assert_eq!(
            site.trash.list(Filter { session: Some("other".into()), ..Filter::default() }).unwrap().len(),
            0
        );
        (0..3).for_each(|_| drop(site.undo().unwrap()));
        assert_eq!(site.picture(), before);
    });
}

#[test]
fn a_torn_record_is_passed_over_and_a_newer_format_is_refused() {
    isolated(|site| {
        site.sh("echo a > a; echo b > b");
        site.run("rm", |command| {
            command.rm_rf("a");
            sh(&site.state, r#"cd trash/*/; printf '\n{"kept":{"numb' >> journal"#);
            command.rm_rf("b");
        });
        assert_eq!(site.entries().len(), 2);
        sh(&site.state, r#"sed -i 's/"version":2/"version":3/' trash/*/journal"#);
        assert!(site.undo().unwrap_err().to_string().contains("format version 3"));
    });
}

#[test]
fn a_user_s_state_is_in_their_home_if_they_can_write_there() {
    isolated(|site| {
        assert_eq!(state_dir(DEV, Some(&site.workspace)), Path::new("/tmp/agentsh-4242/state"));
        site.as_dev(|| ());
        assert_eq!(state_dir(DEV, Some(&site.workspace)), site.workspace.join(".local/state/agentsh"));
    });
}

#[test]
fn sizes_and_names_are_spelled_for_people() {
    for (text, size) in [("0", 0), ("12b", 12), ("5GB", 5_000_000_000), (" 1.5 KiB", 1536), ("2m", 2_000_000)]
    {
        assert_eq!(parse_size(text).ok(), Some(size));
    }
    for text in ["", "GB", "-1", "5XB", "5iB", "nan", "99999999TB"] {
        assert!(parse_size(text).is_err(), "{text}");
    }
    assert_eq!(printable_name(b"caf\xc3\xa9\n\x1b[2J\xff\\"), r"café\n\u{1b}[2J\xff\\");
}
