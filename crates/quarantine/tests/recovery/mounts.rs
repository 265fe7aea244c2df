//! Workspaces on other mounts than the home trash, and disks that are full.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use agentsh_quarantine::{DirEntryRef, Error, Purge, Restore, Settings, Trash, Undo};
use rustix::io::Errno;

use crate::site::{DEV, Site, VARIETY, isolated, sh};

fn round_trip(site: &Site, while_deleted: impl FnOnce()) {
    site.sh(VARIETY);
    let before = site.picture();
    site.run("rm", |command| {
        command.write("sparse", "cut");
        command.save("tool", "replaced");
        command.empty("");
    });
    while_deleted();
    site.undo_wholly();
    assert_eq!(site.picture(), before);
    assert!(site.sh("stat -c %b sparse").parse::<u32>().unwrap() < 100);
    // What the second undo has displaced is all that is left.
    site.trash.purge(Purge::default()).unwrap();
    assert_eq!(sh(&site.root, "find . -name '.agentsh_trash*'; find state -path '*/mounts/*'"), "");
}

#[test]
fn a_workspace_that_is_a_mount_holds_its_own_trash_unseen_by_git() {
    for mount in ["mount -t tmpfs ws ws", "mount --bind ws ws"] {
        isolated(|site| {
            assert!(!site.trash.would_lie_in(&site.workspace));
            sh(&site.root, mount);
            assert!(site.trash.would_lie_in(&site.workspace));
            assert_eq!(sh(&site.root, "find ws state -mindepth 1"), "");
            site.as_dev(|| {
                round_trip(site, || {
                    assert_eq!(site.sh("stat -c '%n %a' .agentsh*"), ".agentsh_trash-4242 700");
                    let git = "HOME=/nonexistent git -c safe.directory='*'";
                    assert_eq!(site.sh(&format!("{git} init -q; {git} status --porcelain; rm -rf .git")), "");
                });
            });
        });
    }
}

#[test]
fn the_trash_is_in_the_highest_folder_that_the_user_can_write() {
    isolated(|site| {
        sh(
            &site.root,
            &format!(
                "mount -t tmpfs -o mode=755 ws ws; mkdir -p ws/dev/code/app; chown -R {DEV}:{DEV} ws/dev"
            ),
        );
        let inner = Site { workspace: site.root.join("ws/dev/code/app"), ..Site::at(&site.root) };
        site.as_dev(|| {
            site.sh("chmod 555 .");
            assert!(!inner.trash.would_lie_in(&inner.workspace));
            round_trip(&inner, || {
                assert_eq!(site.sh("find . -name '.agentsh*'"), "./dev/.agentsh_trash-4242")
            });
        });
    });
}

#[test]
fn with_no_place_on_the_mount_it_copies() {
    isolated(|site| {
        // Another user has taken the name.
        sh(&site.root, "mount -t tmpfs ws ws; mkdir -m 777 ws/.agentsh_trash-4242");
        site.as_dev(|| {
            site.sh(VARIETY);
            let before = site.picture();
            site.run("rm", |command| {
                command.save("tool", "replaced");
                command.empty("");
            });
            assert_eq!(site.sh("ls -A .agentsh*"), "");
            site.undo_wholly();
            assert_eq!(site.picture(), before);
        });
    });
}

#[test]
fn one_command_may_span_mounts_and_a_restore_may_cross_them() {
    isolated(|site| {
        site.sh("mkdir inner; mount -t tmpfs inner inner; echo a > a; echo b > inner/b; chmod 640 inner/b");
        assert!(site.trash.would_lie_in(&site.workspace));
        let both =
            |command: &crate::site::Command| ["a", "inner/b"].iter().for_each(|path| command.rm_rf(path));
        site.run("rm", both);
        assert_eq!(site.undo().unwrap().restored.len(), 2);
        site.run("rm", both);
        let dest = Some(site.workspace.join("b"));
        site.trash.restore(&site.entry("inner/b"), Restore { dest, force: false }).unwrap();
        assert_eq!(site.sh("cat b; stat -c %a b; ls -A inner"), "b\n640");
    });
}

#[test]
fn a_volume_takes_its_trash_along_and_that_reaches_nothing_outside_it() {
    isolated(|site| {
        sh(&site.root, "mount -t tmpfs ws ws; echo x | tee ws/f ws/g ws/h; mkdir moved");
        site.run("rm", |command| command.empty(""));
        site.sh(r#"sed -i 's,/ws/g",/escaped",; s,/ws/h",/ws/../escaped",' .agentsh*/*/journal"#);
        sh(&site.root, "mount --move ws moved");
        let stranger = Trash::new(Settings::in_state(&site.root.join("other-state")));
        stranger.undo(Undo { workspace: site.root.join("moved"), ..Undo::default() }).unwrap();
        assert_eq!(sh(&site.root, "ls moved; find . -name escaped"), "f");
    });
}

#[test]
fn on_a_full_disk_the_file_stays_and_a_purge_still_works() {
    isolated(|site| {
        sh(
            &site.root,
            "mount -t tmpfs -o size=256k state state; mount -t tmpfs ws ws; : > ws/.agentsh_trash-0",
        );
        site.sh("head -c 1M /dev/urandom > big; echo x | tee small other");
        let before = site.sh("cksum big");
        site.run("c", |command| {
            assert_eq!(command.delete("big").unwrap_err().errno(), Errno::NOSPC);
            assert_eq!(command.try_write("big", "cut").unwrap_err().errno(), Errno::NOSPC);
            assert_eq!(command.rename_over("small", "big").unwrap_err().errno(), Errno::NOSPC);
            command.rm_rf("small");
        });
        assert_eq!((site.sh("cksum big"), site.entries().len()), (before, 1));
        sh(&site.state, "! cat /dev/zero > filler");
        site.run("full", |command| assert_eq!(command.delete("other").unwrap_err().errno(), Errno::NOSPC));
        assert_eq!(site.trash.purge(Purge::default()).unwrap().len(), 1);
        assert_eq!(sh(&site.state, "ls trash"), "ledger");
        site.run("again", |command| command.rm_rf("other"));
    });
}

#[test]
fn a_folder_opened_through_another_mount_is_still_moved_from() {
    isolated(|site| {
        sh(
            &site.root,
            "echo x > ws/f; mkdir view closed; mount --bind ws view; mount --bind -o ro ws closed",
        );
        let (path, command) = (site.workspace.join("f"), site.command("c"));
        let stat = rustix::fs::lstat(&path).unwrap();
        let delete = |through| {
            let folder = std::fs::File::open(site.root.join(through)).unwrap();
            let path = path.as_os_str().as_bytes();
            command.batch.delete(DirEntryRef { folder: folder.as_fd(), name: b"f", path, stat: &stat })
        };
        assert!(matches!(delete("closed"), Err(Error::Call(Errno::ROFS))));
        delete("view").unwrap();
        site.undo().unwrap();
        assert_eq!(rustix::fs::lstat(&path).unwrap().st_ino, stat.st_ino);
    });
}

#[test]
fn a_user_keeps_what_they_may_delete_of_another_s_but_gains_no_rights() {
    isolated(|site| {
        site.sh("echo roots | tee deleted replaced shared private; chmod 4755 replaced; chmod 666 shared; chmod 600 private");
        site.as_dev(|| {
            site.run("c", |command| {
                command.rm_rf("deleted");
                command.save("replaced", "mine");
                command.write("shared", "mine");
                command.write("new", "mine");
                // It can be neither linked nor read.
                assert_eq!(command.rename_over("new", "private").unwrap_err().errno(), Errno::ACCESS);
            });
            site.undo().unwrap();
            let found = site.sh("stat -c '%u %a' deleted replaced shared; cat deleted replaced shared");
            assert_eq!(found, "0 644\n4242 755\n0 666\nroots\nroots\nroots");
        });
        assert!(site.undo().unwrap_err().to_string().contains("belongs to another user"));
    });
}
