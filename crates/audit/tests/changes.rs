//! What a command's file changes add up to.

use agentsh_audit::{ChangeKind, ChangeLog};

fn listed(changes: &mut ChangeLog) -> Vec<(String, ChangeKind)> {
    changes.take().into_iter().map(|it| (it.path, it.change)).collect()
}

#[test]
fn a_temporary_file_leaves_no_entry_and_a_renamed_folder_takes_its_files_along() {
    let mut changes = ChangeLog::default();
    for path in ["/w/tmp1", "/w/draft", "/w/draft/a", "/w/draft0"] {
        changes.note(path.as_bytes(), ChangeKind::Created);
        changes.note(path.as_bytes(), ChangeKind::Modified);
    }
    changes.note(b"/w/tmp1", ChangeKind::Deleted);
    changes.moved(b"/w/draft", b"/w/final");
    changes.note(b"/w/old", ChangeKind::Deleted);
    changes.note(b"/w/old", ChangeKind::Created);
    let expected = [
        ("/w/draft0", ChangeKind::Created),
        ("/w/final", ChangeKind::Written),
        ("/w/final/a", ChangeKind::Created),
        ("/w/old", ChangeKind::Modified),
    ];
    assert_eq!(listed(&mut changes), expected.map(|(path, change)| (path.to_owned(), change)));
    assert!(changes.take().is_empty());
}

#[test]
fn a_flood_is_counted_in_full_and_does_not_hide_a_single_edit() {
    let mut changes = ChangeLog::default();
    changes.note(b"/w/src/main.js", ChangeKind::Modified);
    for n in 0..50_000 {
        changes.note(format!("/w/node_modules/p{}/f{n}", n / 10).as_bytes(), ChangeKind::Created);
    }
    let expected =
        [("/w/node_modules", ChangeKind::Beneath(50_000)), ("/w/src/main.js", ChangeKind::Modified)];
    assert_eq!(listed(&mut changes), expected.map(|(path, change)| (path.to_owned(), change)));
}

#[test]
fn changes_that_share_no_folder_are_bounded_too() {
    let mut changes = ChangeLog::default();
    (0..1000).for_each(|n| changes.note(format!("/d{n}/f").as_bytes(), ChangeKind::Created));
    assert_eq!(listed(&mut changes), [(String::new(), ChangeKind::Beneath(1000))]);
}
