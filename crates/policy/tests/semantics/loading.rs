use super::*;

#[test]
fn an_unknown_key_names_its_line_and_a_suggestion() {
    let text = error("file_rules:\n  - paths: [/a]\n    decision: deny\n    operatons: [read]\n");
    assert_eq!(text, "/policies/main.yml:6: unknown key `operatons`; did you mean `operations`?");
}

#[test]
fn bad_values_name_their_line_and_cause() {
    for (body, expected) in [
        (
            "file_rules:\n  - paths: [/a]\n    decision: dney\n",
            ":5: unknown decision `dney`; did you mean `deny`?",
        ),
        ("file_rules:\n  - paths: [.env]\n    name: r\n    decision: deny\n", ":5: rule r: bad path `.env`"),
        ("file_rules:\n  - {paths: '${NOPE}/x', decision: deny}\n", ":4: rule file_rules[0]: bad path"),
        (
            "command_rules:\n  - decision: deny\n    args_patterns:\n      - ok\n      - '('\n",
            ":7: bad regular",
        ),
        ("network_rules:\n  - decision: deny\n    ports: [70000]\n", ":5: `70000` is not a port"),
        ("resource_limits:\n  max_memory_mb: 99999999999999999999\n", ":4: `99999999999999999999` is not"),
        ("resource_limits:\n  command_timeout: soon\n", ":4: `soon` is not a duration"),
        ("database_rules:\n  - name: x\n", ":4: this build cannot enforce `database_rules`"),
        ("file_rules:\n  - {paths: /a, decision: absorb}\n", ":4: rule file_rules[0]: this build has no"),
        ("file_rules:\n  - {paths: /a, decision: redirect}\n", ":4: rule file_rules[0]: `redirect` needs"),
        ("file_rules: []\nfile_rules: []\n", ":4: duplicate"),
        ("extends: nowhere\n", ":3: unknown policy `nowhere`"),
    ] {
        let text = error(body);
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn untidy_files_load_like_the_clean_one() {
    let clean = "version: 1\nname: p\nfile_rules:\n  - name: r\n    paths: [/a]\n    operations: [read]\n    decision: deny\n";
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for text in [
        clean.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{clean}").into_bytes(),
        clean.replace("deny", "DENY").replace("read", "Read").into_bytes(),
        clean.replace(['[', ']'], "").into_bytes(),
        clean.replace("  - name", "    name").into_bytes(),
        utf16,
    ] {
        let policy =
            compile(Source { label: "/p.yml".into(), text: text.into(), built_in: false }, &[], &[]).unwrap();
        assert_eq!(file_rule(&policy, Ops::OPEN, "/a"), "r");
        assert!(may(&policy, Ops::OPEN, "/b"));
    }
}

#[test]
fn the_order_is_protection_then_system_then_own_then_extended() {
    let rule = |name: &str, paths: &str| {
        format!("file_rules: [{{name: {name}, paths: [{paths}], decision: allow}}]\n")
    };
    let main = source("main", &format!("extends: base\n{}", rule("own", "/s, /o, /tmp/**")));
    let policy = compile(main, &[("base", &rule("base", "/s, /o, /b"))], &[&rule("system", "/s")]).unwrap();
    let rules = ["/tmp/agentsh", "/s", "/o", "/b", "/x"].map(|path| file_rule(&policy, Ops::MODIFY, path));
    assert_eq!(rules, ["self-protection", "system", "own", "base", "default-deny-files"]);
    assert_eq!(file_rule(&policy, Ops::MODIFY, "/policies/base.yml"), "self-protection");
    assert_eq!(file_rule(&policy, Ops::OPEN, "/tmp/state/events.db"), "self-protection");
}

#[test]
fn a_circle_of_extends_is_an_error() {
    let others = [("a", "extends: main\n"), ("main", "extends: a\n")];
    let text = compile(source("main", "extends: a\n"), &others, &[]).unwrap_err().to_string();
    assert!(text.contains("goes in a circle"), "{text}");
}

#[test]
fn what_is_not_enforced_is_named() {
    let policy = policy(
        "resource_limits: {disk_read_bps_max: 10}\n\
         file_rules: [{paths: /missing/**, decision: allow}]\n",
    );
    let said =
        |text: &str| policy.notices.iter().find(|notice| notice.text.contains(text)).map(|it| it.degrades);
    assert_eq!([said("disk_read_bps_max"), said("/missing")], [Some(true), Some(false)]);
}

#[test]
fn a_guard_comes_before_the_policys_own_file_rules() {
    let grant = "file_rules: {paths: '**', decision: allow}";
    assert!(may(&policy(&format!("extends: parts/guards\n{grant}")), Ops::OPEN, "/home/u/.s3cfg"));
    let guarded = policy(&format!("guarded_by: parts/guards\nextends: agent-default\n{grant}"));
    assert!(!may(&guarded, Ops::OPEN, "/home/u/.s3cfg") && may(&guarded, Ops::MODIFY, "/etc/passwd"));
}
