//! Rules with `changes`, shown a file's content before and after.

use agentsh_policy::files::{Anyone, FileAccess, Ops, Sight};

use crate::{error, may, policy};

/// It has `/usr/bin/less` and nothing else.
struct Bare;

impl FileAccess for Bare {
    fn read(&self, _: &[u8], _: usize) -> Option<Vec<u8>> {
        None
    }

    fn exists(&self, path: &[u8]) -> bool {
        path == b"/usr/bin/less"
    }

    fn is_program(&self, path: &[u8]) -> bool {
        self.exists(path)
    }

    fn link_target(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }
}

/// The message with which `changes` matches this change of `path`.
fn finding(changes: &str, path: &str, old: &str, new: &str) -> Option<String> {
    let rules = format!(
        "file_rules:\n- {{paths: '**', changes: {changes}, decision: deny}}\n- {{paths: '**', decision: allow}}"
    );
    let policy = policy(&rules);
    assert!(may(&policy, Ops::MODIFY, path));
    let guards = policy.files.guards(path.as_bytes(), Ops::MODIFY, &Anyone, Sight::Named);
    guards[0].by_content(old.as_bytes(), new.as_bytes(), &Bare).map(|rule| rule.message)
}

#[test]
fn fixed_keys_stay_and_an_absent_one_is_empty() {
    let judge = |old, new| finding("{format: json, keys: [s, 'p.*.s', 'a\\.b']}", "/f", old, new);
    for (old, new) in [
        ("", r#"{"s": {}, "p": {"/x.y": {"s": [], "n": 1}}}"#),
        (r#"{"s": {"a": 1, "b": 2}}"#, "\u{feff}{\"n\": \"\\ud83d\",\r\n\"s\": {\"b\": 2, \"a\": 1}}"),
        ("broken", r#"{"a": {"b": 1}}"#),
    ] {
        assert_eq!(judge(old, new), None, "{new}");
    }
    for (old, new, named) in [
        (r#"{"s": 1}"#, "", "`s`"),
        ("{}", r#"{"s": null, "s": {"a": 1}}"#, "`s`"),
        ("{}", r#"{"\u0073": 0}"#, "`s`"),
        ("{}", r#"{"p": [{"s": 1}]}"#, "`p.0.s`"),
        (r#"{"p": {"x": {"s": 1}}}"#, r#"{"p": 1}"#, "`p.x.s`"),
        ("{}", r#"{"__proto__": {"s": 1}}"#, "`__proto__.s`"),
        ("{}", r#"{"a.b": 1}"#, "`a.b`"),
        (r#"{"s": "\ud83d"}"#, r#"{"s": "\ud83e"}"#, "`s`"),
        ("{}", "{} // note", "not JSON"),
    ] {
        assert!(judge(old, new).is_some_and(|message| message.contains(named)), "{new}");
    }
}

#[test]
fn only_the_excepted_keys_may_change() {
    let judge = |new| {
        finding("{format: toml, except_keys: [model, 'projects.*.trust']}", "/f", "notify = ['a']", new)
    };
    assert_eq!(judge("model = 'm'\nnotify = [\"a\"] # kept\n[projects.'/a.b']\ntrust = 1"), None);
    for new in ["", "notify = ['a', 'b']", "notify = {0 = 'a'}", "notify = ['a']\nprojects.x.other = 1"] {
        assert!(judge(new).is_some(), "{new}");
    }
    let judge = |new| finding("{format: git, keys: [remote.*.URL]}", "/f", "", new);
    assert_eq!(judge("[remote]\no = 1\n[remote \"o\"]\nfetch = x"), None);
    assert!(judge("[Remote \"a.b\"] url = x").is_some());
}

#[test]
fn git_settings_that_run_code_are_told_from_the_rest() {
    let judge = |new| finding("git_commands", "/srv/app/.git/modules/m/config", "[core]\npager = delta", new);
    let harmless = r#"[core] pager = delta|[core] pager = less|[core] fsmonitor = false|[core] hooksPath = /dev/null
        |[core] worktree = ../../../m|[alias] l = log --graph|[alias] up = pull --rebase|[pager] diff = off
        |[credential] helper = cache --timeout=60|[remote "o"] url = git@host:a/b|[remote "o"] url = ssh://[::1]/a
        |[url "https://h/"] insteadOf = h:|[protocol "file"] allow = always|[merge "ours"] driver = true
        |[filter "lfs"] clean = git-lfs clean -- %f|[safe] directory = *|[color] pager = no|# [core] editor = x|0a1b 2c3d"#;
    for new in harmless.split('|') {
        assert_eq!(judge(new), None, "{new}");
    }
    let running = r#"[core] pager = delta -x|[CORE] FSMonitor = x|[core] editor = nano|[core] hooksPath = h|[core] sshCommand = x
        |[core] worktree = ../../../..|[alias] s = !x|[alias] s = -c core.pager=x log|[alias] r = rebase -x x
        |[alias] d = diff --o"ut"put=f|[pager] log = x|[credential "https://h"] helper = store --file f|[diff "a"] textconv = x
        |[filter "lfs"] clean = git-lfs clean -- %f && x|[filter.a] smudge = x|[merge "a"] driver = x|[gpg "ssh"] program = x
        |[remote "o"] url = ext::x|[url "x://"] insteadOf = h|[protocol] allow = always|[remote "o"] uploadpack = x
        |[submodule "m"] update = !x|[includeIf "onbranch:a"] path = x|[init] templateDir = x|[hook "a"] command = x
        |[lfs "customtransfer.a"] path = x|[trace2] normalTarget = /f|[a] ? [core] editor = x ?"#;
    for new in running
        .split('|')
        .map(|text| text.replace('?', "\n"))
        .chain(["[core \"fsmonitor\0\"] a = x".to_owned()])
    {
        let found = finding("git_commands", "/srv/app/.git/modules/m/config", "[core]\npager = delta", &new);
        assert!(found.is_some(), "{new}");
    }
}

#[test]
fn a_pth_file_may_name_folders_and_not_run_code() {
    let judge = |new| finding("python_imports", "/a.pth", "", new);
    for new in ["/src\n# import x", "import __editable___a_1_finder; __editable___a_1_finder.install()"] {
        assert_eq!(judge(new), None, "{new}");
    }
    for new in
        ["import x", "/src\rimport\tx", "\u{feff}import x", "#\x0cimport x", "import __editable___a; x()"]
    {
        assert!(judge(new).is_some(), "{new}");
    }
}

#[test]
fn an_earlier_allow_lifts_a_guard_and_a_guard_must_make_sense() {
    let lifted =
        policy("extends: agent-default\nfile_rules: {paths: /workspace/.git/config, decision: allow}");
    let guards = |path: &str| lifted.files.guards(path.as_bytes(), Ops::MODIFY, &Anyone, Sight::Named).len();
    assert_eq!((guards("/srv/app/.git/config"), guards("/srv/app/a/.git/config")), (0, 1));
    for (keys, complaint) in [
        ("changes: git_commands, decision: allow", "needs the decision"),
        ("changes: git_commands, operations: write, decision: deny", "no `operations`"),
        ("changes: git_command, decision: deny", "git_commands"),
        ("changes: {format: json, keys: a..b}, decision: deny", "bad key"),
    ] {
        assert!(error(&format!("file_rules: {{paths: /a, {keys}}}")).contains(complaint), "{keys}");
    }
}

#[test]
fn only_huskys_own_files_pass_for_its_hooks() {
    let judge = |path: &str, new| finding("git_hooks", &format!("/app/{path}"), "old", new);
    let stub = "#!/usr/bin/env sh\n. \"$(dirname \"$0\")/h\"";
    assert_eq!(judge(".husky/_/pre-commit", stub), None);
    assert_eq!(judge(".husky/_/husky.sh", r#"echo "in $0: \"\$(a)\"""#), None);
    for new in [r#"echo "$(a)""#, r#"echo "`a`""#, r#"echo ""; a """#, r#"echo "\\$(a)""#, r#"echo "\""#] {
        assert!(judge(".husky/_/husky.sh", new).is_some(), "{new}");
    }
    for path in [".husky/pre-commit", ".git/hooks/pre-push", ".husky/_/h"] {
        assert!(judge(path, stub).is_some(), "{path}");
    }
}
