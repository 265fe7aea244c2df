//! Saving a workspace, and going back to it.

use std::time::Duration;

use agentsh_base::text::printable_name;
use agentsh_quarantine::{Checkpoint, Checkpoints, Error, Result};

use crate::site::{Site, VARIETY, as_both, isolated, picture, sh};

const UPHEAVAL: &str = "rm -rf src/deep link pipe twin; echo file > src/deep; mkdir -p link/in new/er; echo n | tee link/in/f new/er/f
    echo MAIN > src/main.rs; chmod 700 tool empty; ln -sfn /elsewhere dangling; touch blank
    chmod 755 locked; echo in > locked/f; chmod 555 locked new/er";

fn store(site: &Site) -> Checkpoints {
    Checkpoints::new(&Checkpoints::storage_in(&site.state), &[&site.state])
}

fn create(site: &Site) -> Checkpoint {
    store(site).create(&site.workspace, "", "test", &mut |_, _| ()).unwrap().0
}

fn changes(site: &Site, checkpoint: &Checkpoint) -> Vec<String> {
    let comparison = store(site).compare(checkpoint, &mut |_, _| ()).unwrap();
    comparison.changes.iter().map(|change| printable_name(&change.path)).collect()
}

fn roll_back(site: &Site, checkpoint: &Checkpoint) -> Result<()> {
    store(site).compare(checkpoint, &mut |_, _| ())?.rollback(&site.trash, &mut |_, _| ())
}

#[test]
fn a_rollback_gives_back_everything_and_an_undo_reverses_it() {
    as_both(|site| {
        site.sh(VARIETY);
        let (saved, checkpoint) = (site.picture(), create(site));
        assert_eq!(changes(site, &checkpoint), [""; 0]);
        site.sh(UPHEAVAL);
        let mut changed = picture(&site.workspace, false);
        roll_back(site, &checkpoint).unwrap();
        assert_eq!(site.picture(), saved);
        assert_eq!(changes(site, &checkpoint), [""; 0]);
        site.undo().unwrap();
        let mut found = picture(&site.workspace, false);
        // Only its time had changed, which the trash does not keep.
        for picture in [&mut found, &mut changed] {
            picture.remove(std::path::Path::new("blank")).unwrap();
        }
        assert_eq!(found, changed);
    });
}

#[test]
fn undoing_a_rollback_spares_newer_work() {
    isolated(|site| {
        site.sh("mkdir d .git; echo saved | tee d/f .git/index");
        let checkpoint = create(site);
        site.sh("rm -r d; echo later > .git/index");
        roll_back(site, &checkpoint).unwrap();
        site.sh("echo newer | tee d/g >> d/f; echo refreshed > .git/index");
        assert!(matches!(site.undo(), Err(Error::Conflict(paths)) if paths.len() == 1));
        site.sh("rm d/f");
        site.undo().unwrap();
        assert_eq!(site.sh("cat d/* .git/index"), "newer\nlater");
    });
}

#[test]
fn content_is_stored_once_and_freed_with_its_last_checkpoint() {
    isolated(|site| {
        site.sh("head -c 1000 /dev/urandom | tee a > b");
        let first = create(site);
        site.sh("mv a c; echo x > d");
        let second = create(site);
        site.sh("rm b c");
        create(site);
        assert_eq!((first.bytes, first.new_bytes, second.bytes, second.new_bytes), (2000, 1000, 2002, 2));
        let purge = |age, keep| {
            store(site).purge(|_| true, age, keep).map(|(gone, freed)| (gone.len(), freed)).unwrap()
        };
        assert_eq!(purge(Duration::from_hours(1), 0), (0, 0));
        assert_eq!(purge(Duration::ZERO, 2), (1, 0));
        roll_back(site, &second).unwrap();
        assert_eq!(site.sh("cmp b c; ls"), "b\nc\nd");
        assert_eq!(purge(Duration::ZERO, 1), (1, 1000));
    });
}

#[test]
fn an_edit_that_keeps_size_and_time_is_seen() {
    isolated(|site| {
        site.sh("echo one > f; touch -d 2001-01-01 f");
        let checkpoint = create(site);
        site.sh("echo two > f; touch -d 2001-01-01 f");
        assert_eq!((changes(site, &checkpoint), create(site).new_bytes), (vec!["f".to_owned()], 4));
    });
}

#[test]
fn a_rollback_follows_no_symlink_and_remakes_a_deleted_workspace() {
    isolated(|site| {
        site.sh("mkdir d ../outside; echo saved | tee d/f g; echo theirs | tee ../outside/{f,g,h}");
        let (saved, checkpoint) = (site.picture(), create(site));
        for upheaval in [
            "rm -r d g; ln -s ../outside d; ln -s ../outside/g g",
            "cd ..; rm -r ws",
            "cd ..; rm -r ws; ln -s outside ws",
        ] {
            site.sh(upheaval);
            roll_back(site, &checkpoint).unwrap();
            assert_eq!(
                (site.picture(), &*site.sh("cat ../outside/*")),
                (saved.clone(), "theirs\ntheirs\ntheirs")
            );
        }
    });
}

#[test]
fn our_own_folders_and_what_cannot_be_read_are_left_alone() {
    isolated(|site| {
        site.sh("mkdir -m 700 closed; echo x | tee closed/f private; chmod 600 private");
        site.as_dev(|| {
            let state = site.workspace.join(".local/state");
            let trash = agentsh_quarantine::Trash::new(agentsh_quarantine::Settings::in_state(&state));
            let site = &Site { state, trash, ..Site::at(&site.root) };
            site.sh("mkdir .agentsh_trash-7; echo mine > sealed; chmod 0 sealed");
            let (checkpoint, unreadable) =
                store(site).create(&site.workspace, "", "", &mut |_, _| ()).unwrap();
            assert_eq!((checkpoint.files, unreadable), (1, vec![b"closed".to_vec(), b"private".to_vec()]));
            site.sh("touch .agentsh_trash-7/new; rm -f sealed");
            assert_eq!(changes(site, &checkpoint), ["sealed"]);
            roll_back(site, &checkpoint).unwrap();
            assert_eq!(
                site.sh("ls . .agentsh_trash-7 | xargs"),
                ".: closed private sealed .agentsh_trash-7: new"
            );
        });
    });
}

#[test]
fn damage_is_found_before_anything_changes() {
    for (damage, complaint) in [
        ("for f in objects/*; do echo evil! > $f; done", "damaged copy of f"),
        ("sed -i '$d' *.manifest", "is damaged"),
        (r#"sed -i 's/"version":1/"version":2/' *.manifest"#, "format version 2"),
    ] {
        isolated(|site| {
            site.sh("echo saved > f");
            create(site);
            site.sh("echo later | tee f g");
            sh(&site.state.join("checkpoints"), damage);
            let error = store(site).list().and_then(|all| roll_back(site, &all[0])).unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
            assert_eq!(site.sh("cat f g"), "later\nlater");
        });
    }
}
