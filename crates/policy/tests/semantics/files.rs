use agentsh_policy::files::{Kind, Move};

use super::*;

fn file<'a>(from: &'a str, to: &'a str) -> Move<'a> {
    Move { from: from.as_bytes(), to: to.as_bytes(), kind: Kind::File }
}

#[test]
fn without_rules_only_reads_pass() {
    let policy = policy("");
    assert_eq!(file_rule(&policy, Ops::OPEN, "/x"), "default-allow-reads");
    assert_eq!(file_rule(&policy, Ops::MKFILE, "/x"), "default-deny-files");
}

#[test]
fn names_for_places_expand() {
    let policy = policy(
        "file_rules:\n- {name: no, paths: ['~/.ssh/**', '${DATA}/x', /bin/**], decision: deny}\n\
         - {name: yes, paths: [/workspace/**, ~/ok], decision: allow}\n",
    );
    for path in ["/home/u/.ssh", "/var/account/.ssh/id", "/da*ta/x", "/usr/bin/ls"] {
        assert_eq!(file_rule(&policy, Ops::OPEN, path), "no", "{path}");
    }
    assert!(may(&policy, Ops::OPEN, "/data/x"), "a variable's value is not a glob");
    assert!(may(&policy, Ops::MODIFY, "/srv/app/a") && may(&policy, Ops::MODIFY, "/home/u/ok"));
    assert!(!may(&policy, Ops::MODIFY, "/workspace/a") && !may(&policy, Ops::MODIFY, "/var/account/ok"));
}

#[test]
fn each_word_covers_its_operations() {
    for (word, covered) in
        [("read", Ops::READ), ("create", Ops::CREATE), ("delete", Ops::DELETE), ("'*'", Ops::all())]
    {
        let policy =
            policy(&format!("file_rules: [{{name: r, paths: /a, operations: {word}, decision: deny}}]"));
        for op in Ops::all().iter() {
            assert_eq!(file_rule(&policy, op, "/a") == "r", covered.contains(op), "{word} {op:?}");
        }
    }
}

#[test]
fn a_file_that_may_not_be_written_may_not_be_made() {
    let policy = policy(
        "file_rules:\n- {paths: '**/*.lock', operations: write, decision: deny}\n- {paths: '**', decision: allow}\n",
    );
    assert!(!may(&policy, Ops::MKFILE, "/a.lock") && may(&policy, Ops::MKFILE, "/a.txt"));
}

#[test]
fn soft_delete_matches_deletes_only() {
    let policy = policy("file_rules: [{name: r, paths: '**', decision: soft_delete}]");
    assert_eq!(
        [Ops::UNLINK, Ops::MODIFY].map(|op| file_rule(&policy, op, "/a")),
        ["r", "default-deny-files"]
    );
}

#[test]
fn a_rule_for_some_programs_counts_for_the_luckiest_and_against_anyone() {
    use agentsh_policy::files::{Anyone, MostPrivileged};
    let policy = policy(
        "file_rules:\n- {paths: /a, programs: /bin/x, decision: allow}\n- {paths: /a, decision: deny}\n\
         - {paths: /b, programs: /bin/x, decision: deny}\n",
    );
    for path in [b"/a", b"/b"] {
        assert!(policy.files.decide(path, Ops::OPEN, &MostPrivileged).permits());
        assert!(policy.files.decide(path, Ops::OPEN, &Anyone).refuses());
    }
}

#[test]
fn a_new_name_lifts_no_protection() {
    let policy = policy(
        "file_rules:\n- {name: secret, paths: '/w/*/secret', operations: read, decision: deny}\n\
         - {name: fixed, paths: '/w/*/conf/fixed', operations: write, decision: deny}\n\
         - {name: open, paths: /w/**, decision: allow}\n",
    );
    let files = &policy.files;
    assert_eq!(files.rename(file("/w/a/secret", "/w/a/plain"), false, &Anyone).name, "secret");
    assert_eq!(files.rename(file("/w/a/secret", "/w/b/secret"), false, &Anyone).name, "open");
    assert_eq!(files.rename(file("/w/a/x", "/w/a/conf/fixed"), true, &Anyone).name, "fixed");
    assert_eq!(files.rename(file("/w/a/x", "/elsewhere"), false, &Anyone).name, "default-deny-files");
    assert_eq!(files.link(file("/w/a/conf/fixed", "/w/a/x"), &Anyone).name, "fixed");
    assert_eq!(files.link(file("/w/a/y", "/w/a/x"), &Anyone).name, "open");

    let carried = |from, to| files.carry(file(from, to), &Anyone).map(|rule| rule.name.as_str());
    assert_eq!(carried("/w/a/secret", "/w/deep/a/secret"), Some("secret"));
    assert_eq!(carried("/w/a/draft/fixed", "/w/a/conf/fixed"), Some("fixed"));
    assert_eq!(carried("/w/a/conf/fixed", "/w/b/conf/fixed"), None);

    assert_eq!(files.symlink(b"/w/a/conf", &Anyone).name, "fixed");
    assert_eq!(files.symlink(b"/w/a/other", &Anyone).name, "open");
}

#[test]
fn a_symlink_cannot_move_a_grant() {
    let policy = policy("file_rules: [{name: cache, paths: ~/.cache/**, decision: allow}]");
    assert_eq!(policy.files.symlink(b"/home/u/.cache", &Anyone).name, "self-protection");
    assert_eq!(policy.files.symlink(b"/home/u/.cache/link", &Anyone).name, "cache");
}
