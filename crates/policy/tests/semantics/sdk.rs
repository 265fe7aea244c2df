//! Policies in the shapes that the SDKs write.

use agentsh_policy::commands::Invocation;
use agentsh_policy::network::{Query, RegistryHosts};
use agentsh_policy::{Decision, Rule, SdkReading};

use super::*;

const WRITABLE: &str = "paths: [/workspace/**], operations: [read, write, create], decision: allow";
const READ_ONLY: &str = "paths: [/workspace/**], operations: [read], decision: allow";
const ALL_OF_IT: &str = "paths: [/workspace/**], decision: allow";
const SECRETS: &str = "paths: ['**/.env', '**/.env.*', '**/*.pem', '**/credentials*'], decision: deny";
const NO_FILES: &str = "paths: ['**'], decision: deny";
const DATA: &str = "paths: [/data/**], operations: [read], decision: allow";

const REGISTRY: &str = "domains: [registry.one.test, code.test], ports: [443], decision: allow";
const TWO_REGISTRIES: &str = "domains: [registry.one.test, registry.two.test], ports: [443], decision: allow";
const NO_HOSTS: &str = "domains: ['*'], decision: deny";
const API: &str = "domains: [api.test], decision: allow";

const TOOLS: &str = "commands: [bash, git, '[', npm], decision: allow";
const POWER: &str = "commands: [sudo, shutdown, reboot], decision: deny";

/// One rule a line, named as the SDKs name them.
fn section(kind: &str, rules: &[&str]) -> String {
    let line = |(index, rule)| format!("- {{name: {kind}-rule-{index}, {rule}}}\n");
    format!("{kind}_rules:\n{}", rules.iter().enumerate().map(line).collect::<String>())
}

fn written(body: &str) -> Source {
    source("secure-sandbox-policy", body)
}

fn sdk(body: &str) -> Policy {
    compile(written(body), &[], &[]).unwrap()
}

fn files(rules: &[&str]) -> Policy {
    sdk(&section("file", rules))
}

fn network(rules: &[&str]) -> Policy {
    sdk(&section("network", rules))
}

fn commands(rules: &[&str]) -> Policy {
    sdk(&section("command", rules))
}

fn warns(policy: &Policy, text: &str) -> bool {
    policy.notices.iter().any(|notice| !notice.routine && notice.text.contains(text))
}

fn host_rule<'a>(policy: &'a Policy, name: &str) -> &'a Rule {
    struct Unlisted;
    impl RegistryHosts for Unlisted {
        fn ports(&self, _: &'static str, _: &str) -> Vec<u16> {
            Vec::new()
        }
    }
    let query = Query { name: Some(name), address: None, port: 443, vouched: false };
    policy.network.judge(&query, &Unlisted).rule
}

fn verdict<'a>(policy: &'a Policy, line: &str) -> &'a agentsh_policy::commands::CommandRule {
    let argv = words(line);
    policy
        .commands
        .decide(&Invocation { typed: &argv[0], resolved: &argv[0], args: &argv[1..], depth: 1 }, true)
}

fn runs(policy: &Policy, line: &str) -> bool {
    verdict(policy, line).rule.permits()
}

fn deleting(policy: &Policy, path: &str) -> Decision {
    policy.files.decide(path.as_bytes(), Ops::UNLINK, &Anyone).decision
}

#[test]
fn rules_appended_behind_a_closing_catch_all_apply() {
    let policy = files(&[WRITABLE, NO_FILES, DATA]);
    assert_eq!(file_rule(&policy, Ops::OPEN, "/data/a"), "file-rule-2");
    assert!(!may(&policy, Ops::MODIFY, "/data/a"));
    let refusal = policy.files.decide(b"/var/other", Ops::OPEN, &Anyone);
    assert_eq!(refusal.name, "file-rule-1");
    assert_eq!(refusal.origin.to_string(), "/policies/secure-sandbox-policy.yml:5");
    assert!(refusal.refuses() && refusal.is_default());

    let policy = network(&[REGISTRY, NO_HOSTS, API]);
    assert!(host_rule(&policy, "api.test").permits());
    assert_eq!(host_rule(&policy, "other.test").name, "network-rule-1");

    let policy =
        commands(&[TOOLS, POWER, "commands: ['*'], decision: allow", "commands: [ssh], decision: deny"]);
    assert!(!runs(&policy, "ssh") && runs(&policy, "perl"));
    assert!(policy.notices.iter().all(|notice| notice.routine));
}

#[test]
fn additions_may_close_with_a_catch_all_of_their_own() {
    let policy = network(&[REGISTRY, NO_HOSTS, API, NO_HOSTS]);
    assert!(host_rule(&policy, "api.test").permits());
    assert_eq!(host_rule(&policy, "other.test").name, "network-rule-3");
    let policy =
        commands(&[TOOLS, POWER, "commands: ['*'], decision: allow", "commands: ['*'], decision: deny"]);
    assert!(runs(&policy, "git") && !runs(&policy, "perl"));
}

#[test]
fn a_catch_all_that_stands_first_stays_literal() {
    let policy = network(&[NO_HOSTS, API]);
    assert!(host_rule(&policy, "api.test").refuses());
    assert!(warns(&policy, ":4: rule network-rule-0: this catch-all stands first"));
    assert!(network(&[NO_HOSTS]).notices.iter().all(|notice| notice.routine));

    let policy = files(&[NO_FILES, WRITABLE, SECRETS]);
    assert!(!may(&policy, Ops::OPEN, "/srv/app/a") && !may(&policy, Ops::OPEN, "/usr/bin/ls"));
    assert_eq!(deleting(&policy, "/srv/app/a"), Decision::Deny);
    assert!(warns(&policy, "which programs need in order to start"));
}

#[test]
fn a_catch_all_with_a_preset_behind_it_stays_literal() {
    let mirror = "domains: [registry.corp.test], decision: allow";
    for preset in [&[REGISTRY, NO_HOSTS][..], &[TWO_REGISTRIES], &[NO_HOSTS, REGISTRY]] {
        let policy = network(&[&[mirror, NO_HOSTS], preset].concat());
        assert!(host_rule(&policy, "registry.corp.test").permits());
        assert_eq!(host_rule(&policy, "registry.one.test").name, "network-rule-1");
        assert!(warns(&policy, "a preset behind it"), "{preset:?}");
    }
    for preset in [[WRITABLE, SECRETS], [ALL_OF_IT, NO_FILES]] {
        let policy = files(&[&[READ_ONLY, NO_FILES][..], &preset].concat());
        assert!(!may(&policy, Ops::MODIFY, "/srv/app/a") && warns(&policy, "a preset behind it"));
    }
    let policy =
        commands(&["commands: [bash], decision: allow", "commands: ['*'], decision: deny", TOOLS, POWER]);
    assert!(runs(&policy, "bash") && !runs(&policy, "git") && warns(&policy, "a preset behind it"));
}

#[test]
fn a_catch_all_that_closes_no_preset_stays_literal_unless_it_is_last() {
    let policy = network(&[API, NO_HOSTS, "domains: [late.test], decision: allow"]);
    assert!(host_rule(&policy, "late.test").refuses() && warns(&policy, "does not seem to close a preset"));
    assert!(may(&files(&[DATA, NO_FILES]), Ops::OPEN, "/usr/bin/ls"));
}

#[test]
fn refusals_of_secrets_and_instructions_move_above_the_workspace() {
    let notes = "paths: ['**/CLAUDE.md'], operations: [write, create, delete], decision: deny";
    let login = "paths: [/workspace/.git/config, /workspace/.netrc], decision: deny";
    let policy = files(&[WRITABLE, SECRETS, notes, login]);
    for path in ["/srv/app/.env", "/srv/app/api/.env.local"] {
        assert_eq!(file_rule(&policy, Ops::OPEN, path), "file-rule-1");
    }
    assert_eq!(file_rule(&policy, Ops::OPEN, "/srv/app/.netrc"), "file-rule-3");
    assert_eq!(file_rule(&policy, Ops::MKFILE, "/srv/app/CLAUDE.md"), "file-rule-2");
    assert_eq!(deleting(&policy, "/srv/app/CLAUDE.md"), Decision::Deny);
    assert!(may(&policy, Ops::OPEN, "/srv/app/CLAUDE.md"));
    for name in
        ["node_modules/p/.env", "v/site-packages/p/CLAUDE.md", "a.pem", "credentials.py", ".git/config"]
    {
        assert!(may(&policy, Ops::MKFILE, &format!("/srv/app/{name}")), "{name}");
    }
    assert!(!warns(&policy, "an earlier allow wins"));
}

#[test]
fn broad_refusals_hold_outside_the_workspace_but_for_installed_packages() {
    let policy = files(&[WRITABLE, SECRETS]);
    assert_eq!(file_rule(&policy, Ops::OPEN, "/home/u/id.pem"), "file-rule-1");
    for path in
        ["/usr/lib/py/dist-packages/boto/credentials.py", "/tmp/tmpx1cacert.pem", "/etc/ssl/certs/a.pem"]
    {
        assert!(may(&policy, Ops::OPEN, path), "{path}");
    }
}

#[test]
fn refusals_in_the_home_folder_move_above_an_allow_that_holds_it() {
    let wide = "paths: [/workspace/**, /home/**], decision: allow";
    let policy = files(&[wide, "paths: [~/.ssh/**, /home/v/.aws/**], decision: deny"]);
    for path in ["/home/u/.ssh/id", "/home/u/.ssh/node_modules/id", "/home/v/.aws/key"] {
        assert_eq!(file_rule(&policy, Ops::OPEN, path), "file-rule-1");
    }
    assert!(may(&policy, Ops::OPEN, "/home/u/notes"));
}

#[test]
fn a_prepended_allow_keeps_its_priority() {
    let policy = files(&["paths: [/workspace/.env], operations: [read], decision: allow", WRITABLE, SECRETS]);
    assert!(may(&policy, Ops::OPEN, "/srv/app/.env") && !may(&policy, Ops::OPEN, "/srv/app/b/.env"));
}

#[test]
fn an_appended_refusal_that_cannot_apply_is_named() {
    let policy = files(&[WRITABLE, "paths: [/workspace/private/**], decision: deny"]);
    assert!(may(&policy, Ops::OPEN, "/srv/app/private/a"));
    assert!(warns(&policy, "an earlier allow wins over /workspace/private/**"));
    let policy = commands(&[TOOLS, "commands: [npm], decision: deny"]);
    assert!(runs(&policy, "npm") && warns(&policy, "an earlier rule allows npm"));
}

#[test]
fn so_is_one_outside_the_workspace_one_of_a_host_and_a_redirect() {
    let idle = |policy: Policy| -> Vec<String> {
        policy
            .notices
            .into_iter()
            .filter(|it| it.names_idle_rule() && !it.routine)
            .map(|it| it.text)
            .collect()
    };
    let temp = "paths: [/tmp/**], decision: allow";
    let named = idle(files(&[
        WRITABLE,
        temp,
        NO_FILES,
        "paths: [/tmp/private/**, /data/**], decision: deny",
        "paths: [/workspace/out/**], decision: redirect, redirect_to: /tmp/out",
    ]));
    assert!(
        named.len() == 2 && named[0].contains("/tmp/private") && named[1].contains("/workspace/out"),
        "{named:?}"
    );
    let named = idle(network(&[
        REGISTRY,
        NO_HOSTS,
        "domains: [code.test, other.test], decision: deny",
        "domains: [registry.one.test], decision: redirect, redirect_to: mirror.test",
        "domains: [code.test], ports: [22], decision: deny",
    ]));
    assert!(
        named.len() == 2 && named[0].contains("code.test") && named[1].contains("registry.one"),
        "{named:?}"
    );
    let redirect = |name| format!("commands: [{name}], decision: redirect, redirect_to: echo");
    let named = idle(commands(&[TOOLS, POWER, &redirect("npm"), &redirect("yarn"), &redirect("sudo")]));
    assert!(
        named.len() == 2 && named[0].contains("allows npm") && named[1].contains("decides sudo"),
        "{named:?}"
    );
}

#[test]
fn our_guards_hold_unless_the_users_own_rule_names_the_file() {
    let guarded = ["/srv/app/.mcp.json", "/srv/app/.cursor/mcp.json", "/srv/app/.claude/settings.json"];
    let policy = files(&[ALL_OF_IT, NO_FILES, "paths: [/workspace/**, /data/**], decision: allow"]);
    assert!(guarded.iter().all(|path| !may(&policy, Ops::MKFILE, path)));
    assert_eq!(deleting(&policy, guarded[0]), Decision::Deny);
    assert!(!may(&files(&[READ_ONLY, NO_FILES]), Ops::OPEN, "/srv/app/.env"));

    let own = "paths: [/workspace/.mcp.json], decision: allow";
    for rules in [[own, WRITABLE, NO_FILES], [WRITABLE, NO_FILES, own]] {
        assert_eq!(guarded.map(|path| may(&files(&rules), Ops::MKFILE, path)), [true, false, false]);
    }
    let reading = "paths: [/workspace/.mcp.json], operations: [read], decision: allow";
    assert!(!may(&files(&[WRITABLE, NO_FILES, reading]), Ops::MKFILE, guarded[0]));
    let policy = sdk("env_policy: {allow: [PATH, DEPLOY_TOKEN]}");
    assert!(policy.environment.passes(b"DEPLOY_TOKEN") && !sdk("").environment.passes(b"DEPLOY_TOKEN"));
}

#[test]
fn a_presets_refusals_give_way_to_git_and_a_users_do_not() {
    struct Git;
    impl agentsh_policy::files::Actor for Git {
        fn program(&self) -> Option<&[u8]> {
            Some(b"/usr/bin/git")
        }
    }
    let settings = "paths: [~/.gitconfig, ~/.netrc], decision: deny";
    let notes = "paths: ['**/.cursorrules', '**/CLAUDE.md', '**/copilot-instructions.md'], operations: [write, create, delete], decision: deny";
    let own = "paths: [~/.gitconfig, '**/CLAUDE.md'], decision: deny";
    for (op, path) in [(Ops::OPEN, "/home/u/.gitconfig"), (Ops::MKFILE, "/srv/app/CLAUDE.md")] {
        let git_may = |policy: Policy| policy.files.decide(path.as_bytes(), op, &Git).permits();
        assert!(!may(&files(&[WRITABLE, settings, notes]), op, path));
        assert!(
            git_may(files(&[WRITABLE, settings, notes]))
                && !git_may(files(&[WRITABLE, settings, notes, own]))
        );
        assert_eq!(git_may(files(&[READ_ONLY, NO_FILES])), op == Ops::OPEN);
    }
}

#[test]
fn upstreams_own_policies_keep_the_null_device_and_load_with_windows_rules() {
    let closed = "registry_rules: [{name: r, paths: ['HKLM'], decision: deny}]\nfile_rules: [{paths: ['**'], decision: deny}]";
    assert!(may(&policy(closed), Ops::MODIFY, "/dev/null") && !may(&policy(closed), Ops::MODIFY, "/dev/tty"));
    assert!(!may(&policy(&closed.replace("'**'", "/dev/null")), Ops::MODIFY, "/dev/null"));
}

#[test]
fn refusals_of_arguments_move_above_the_program() {
    let policy = commands(&[TOOLS, "commands: [git push --force, nc], decision: deny"]);
    assert_eq!(verdict(&policy, "git push origin --force").rule.name, "command-rule-1");
    assert_eq!(verdict(&policy, "nc").rule.name, "command-rule-1");
    assert!(runs(&policy, "git push origin") && runs(&policy, "[ -e x ]"));
}

#[test]
fn the_baseline_lets_programs_start_and_grants_no_more() {
    let policy = files(&[READ_ONLY, NO_FILES]);
    for path in ["/usr/bin/ls", "/etc/ld.so.cache", "/etc/passwd", "/proc/self/maps", "/dev/urandom"] {
        assert!(may(&policy, Ops::OPEN, path), "{path}");
    }
    for path in
        ["/etc/shadow", "/etc/app.conf", "/home/u/.ssh/id", "/proc/7/environ", "/proc/7/cmdline", "/dev/vda"]
    {
        assert!(!may(&policy, Ops::OPEN, path), "{path}");
    }
    assert!(may(&policy, Ops::MKFILE, "/tmp/a") && may(&policy, Ops::MODIFY, "/dev/null"));
    assert!(!may(&policy, Ops::MODIFY, "/usr/bin/ls") && !may(&policy, Ops::MKFILE, "/srv/app/a"));
    assert!(policy.network.decide("127.0.0.1:8000".parse().unwrap()).refuses());
}

#[test]
fn only_shadow_files_and_ca_bundles_come_ahead_of_the_file() {
    let policy =
        files(&["paths: [/etc/shadow], decision: allow", "paths: [/etc/**, /tmp/**], decision: deny"]);
    assert!(!may(&policy, Ops::OPEN, "/etc/shadow") && may(&policy, Ops::OPEN, "/etc/ssl/certs/ca.crt"));
    assert!(!may(&policy, Ops::OPEN, "/etc/passwd") && !may(&policy, Ops::MKFILE, "/tmp/a"));
    let system = "file_rules: [{name: operator, paths: [/etc/ssl/**], decision: deny}]";
    let policy = compile(written(""), &[], &[system]).unwrap();
    assert_eq!(file_rule(&policy, Ops::OPEN, "/etc/ssl/certs/ca.crt"), "operator");
}

#[test]
fn a_read_only_workspace_in_a_temp_folder_stays_read_only() {
    let host = Imagined(&[]);
    let context = Context { workspace: b"/tmp/job".to_vec(), ..context(&host, &[]) };
    let policy = Policy::compile(written(&section("file", &[READ_ONLY, NO_FILES])), &context).unwrap();
    assert!(!may(&policy, Ops::MKFILE, "/tmp/job/a") && may(&policy, Ops::MKFILE, "/tmp/a"));
}

#[test]
fn a_refusal_of_the_home_folder_leaves_a_workspace_in_it_usable() {
    let host = Imagined(&[]);
    let context = Context { workspace: b"/home/u/app".to_vec(), ..context(&host, &[]) };
    let body = section("file", &[WRITABLE, "paths: [~/**], operations: [read], decision: deny"]);
    let policy = Policy::compile(written(&body), &context).unwrap();
    assert!(may(&policy, Ops::OPEN, "/home/u/app/a") && !may(&policy, Ops::OPEN, "/home/u/a"));
    assert!(warns(&policy, "an earlier allow wins over ~/**"));
}

#[test]
fn package_caches_come_with_some_network() {
    let caches = |rules: &[&str]| {
        let policy = sdk(&(section("file", &[WRITABLE, NO_FILES]) + &section("network", rules)));
        assert!(!may(&policy, Ops::MKFILE, "/home/u/.cargo/bin/cargo"));
        may(&policy, Ops::MKFILE, "/home/u/.npm/_cacache/a")
    };
    assert!(caches(&[REGISTRY, NO_HOSTS]));
    assert!(!caches(&[NO_HOSTS]) && !caches(&[NO_HOSTS, API]));
}

#[test]
fn helpers_come_with_their_tool() {
    let policy = commands(&[TOOLS, "commands: [git-lfs], decision: deny"]);
    for line in
        ["git-remote-https", "git-upload-pack", "/srv/app/node_modules/.bin/tsc", "agentsh trash list"]
    {
        assert!(runs(&policy, line), "{line}");
    }
    for line in ["git-lfs", "git-push --force", "cc1", "agentsh trash purge", "agentsh fetch"] {
        assert!(!runs(&policy, line), "{line}");
    }
    assert!(runs(&commands(&["commands: [bash, gcc], decision: allow"]), "cc1"));
}

#[test]
fn a_section_that_only_refuses_stays_open() {
    let policy = commands(&[POWER]);
    assert!(runs(&policy, "perl") && !runs(&policy, "sudo"));
    let policy = commands(&[POWER, "commands: [docker], decision: allow"]);
    assert!(!runs(&policy, "bash") && warns(&policy, "is not listed"));
}

#[test]
fn deletes_are_soft_where_a_session_may_write() {
    let soft = "paths: [/workspace/**], decision: soft_delete";
    for rules in
        [&[WRITABLE, SECRETS][..], &[ALL_OF_IT, SECRETS, NO_FILES], &[WRITABLE, soft, SECRETS, NO_FILES]]
    {
        let policy = files(rules);
        let verdicts =
            ["/srv/app/a", "/srv/app/a.pem", "/srv/app/.env", "/tmp/a"].map(|it| deleting(&policy, it));
        assert_eq!(verdicts, [Decision::SoftDelete, Decision::SoftDelete, Decision::Deny, Decision::Allow]);
    }
    let out = "paths: [/workspace/out/**], operations: [write, create], decision: allow";
    let policy = files(&[READ_ONLY, NO_FILES, out]);
    assert_eq!(deleting(&policy, "/srv/app/out/a"), Decision::SoftDelete);
    assert_eq!(deleting(&policy, "/srv/app/a"), Decision::Deny);
}

#[test]
fn soft_deletes_give_way_to_what_the_file_says_about_deletes() {
    let frozen = "paths: [/workspace/frozen/**], operations: [write], decision: deny";
    let keep = "paths: [/workspace/keep/**], operations: [delete], decision: deny";
    let build = "paths: [/workspace/build/**], operations: [delete], decision: allow";
    let policy = files(&[frozen, WRITABLE, keep, build]);
    let verdicts =
        ["frozen", "keep", "build", "src"].map(|it| deleting(&policy, &format!("/srv/app/{it}/a")));
    assert_eq!(verdicts, [Decision::Deny, Decision::Deny, Decision::Allow, Decision::SoftDelete]);
    let never = "paths: [/workspace/**], operations: [delete], decision: deny";
    assert_eq!(deleting(&files(&[never, ALL_OF_IT]), "/srv/app/a"), Decision::Deny);
}

#[test]
fn a_redirect_to_the_fetch_tool_reaches_our_binary_with_the_arguments() {
    for to in ["{command: agentsh-fetch, args: [--audit]}", "agentsh-fetch --audit"] {
        let policy = commands(&[TOOLS, &format!("commands: [curl], decision: redirect, redirect_to: {to}")]);
        let argv = verdict(&policy, "curl").redirect.as_ref().unwrap().argv(&words("-s http://a.test"));
        assert_eq!(argv, words("/own/agentsh fetch --audit -s http://a.test"));
        assert!(runs(&policy, "/own/agentsh fetch --audit"));
    }
    let policy = commands(&[TOOLS, "commands: [curl, wget], decision: redirect, redirect_to: agentsh-fetch"]);
    let argv = |name| verdict(&policy, name).redirect.as_ref().unwrap().argv(&[]);
    assert_eq!(
        [argv("curl"), argv("wget")],
        [words("/own/agentsh fetch"), words("/own/agentsh fetch --wget")]
    );
}

#[test]
fn an_address_among_the_domains_matches_that_address() {
    let policy = network(&["domains: [a.test, 192.0.2.7], ports: [443], decision: allow", NO_HOSTS]);
    let reaches = |peer: &str| policy.network.decide(peer.parse().unwrap()).permits();
    assert!(reaches("192.0.2.7:443") && !reaches("192.0.2.7:80") && !reaches("192.0.2.8:443"));
    assert!(host_rule(&policy, "a.test").permits());
}

#[test]
fn another_name_or_a_literal_reading_turns_the_translation_off() {
    let (host, body) = (Imagined(&[]), section("file", &[WRITABLE, SECRETS, NO_FILES, DATA]));
    let literal = Policy::compile_as(written(&body), &context(&host, &[]), SdkReading::Literal).unwrap();
    for policy in [literal, policy(&body)] {
        assert!(may(&policy, Ops::OPEN, "/srv/app/.env"));
        assert!(!may(&policy, Ops::OPEN, "/data/a") && !may(&policy, Ops::OPEN, "/usr/bin/ls"));
    }
}

#[test]
fn the_explanation_lists_rules_as_they_apply() {
    let (host, body) = (Imagined(&[]), section("file", &[WRITABLE, SECRETS, NO_FILES, DATA]));
    let shown = Policy::explain(written(&body), &context(&host, &[]), SdkReading::Translated).unwrap();
    let own = shown.file_rules.iter().filter(|rule| rule.name.starts_with("file-"));
    let own: Vec<String> = own
        .map(|rule| {
            format!("{} {} {}", rule.origin.rsplit(':').next().unwrap(), rule.decision, rule.keys["paths"][0])
        })
        .collect();
    let expected = [
        r#"5 deny "**/.env""#,
        r#"4 allow "/workspace/**""#,
        r#"5 deny "**/*.pem""#,
        r#"7 allow "/data/**""#,
        r#"4 soft_delete "/workspace/**""#,
        r#"6 deny "**""#,
    ];
    assert_eq!(own, expected);
    assert!(shown.file_rules[0].origin.starts_with("built-in:baseline:"));
    assert_eq!(shown.file_rules.last().unwrap().name, "file-rule-2");
    assert_eq!(shown.defaults["file_read"], "deny");
}

#[test]
fn the_system_policy_refuses_a_kill_only_of_agentsh() {
    let system =
        "command_rules: [{name: guard, commands: [kill, pkill], args_match: [agentsh, a.b], decision: deny}]";
    let policy = compile(written(""), &[], &[system]).unwrap();
    assert!(!runs(&policy, "pkill -f agentsh-server") && !runs(&policy, "pkill a.b"));
    assert!(runs(&policy, "kill 42") && runs(&policy, "pkill axb") && runs(&policy, "echo agentsh"));
}

#[test]
fn shapes_that_only_the_sdks_write_load() {
    let policy = sdk("env_rules: [{name: env-rule-0, commands: [git], allow: [PATH], deny: [X]}]\n\
         network_rules: [{domains: [a.test], decision: redirect, redirect_to: b.test}]\n\
         command_rules: [{commands: [rm], decision: redirect, redirect_to: echo no}]\n\
         dns_redirects: [{match: c.test, resolve_to: 192.0.2.1}]\n\
         connect_redirects: [{match: 'c.test:443', redirect_to: 'd.test:8443'}]\n\
         package_rules: [{match: {severity: [high, low], options: {days: 3}}, action: approve}]\n");
    assert_eq!(host_rule(&policy, "a.test").decision, Decision::Redirect);
    assert_eq!(verdict(&policy, "rm").redirect.as_ref().unwrap().argv(&words("x")), words("echo no"));
    assert_eq!(policy.network.dns_redirect("c.test").unwrap().rule.name, "dns_redirects[0]");
    assert!(policy.notices.iter().all(|notice| !notice.degrades));
    assert_eq!(policy.packages.written()[0].rule.name, "package_rules[0]");
}

#[test]
fn misspelt_package_rules_and_a_database_proxy_are_errors() {
    for (body, expected) in [
        ("package_rules: [{match: {severty: low}, action: warn}]", "did you mean `severity`?"),
        ("package_rules: [{match: {finding_type: licence}, action: warn}]", "did you mean `license`?"),
        ("package_rules: [{match: {}, action: blok}]", "did you mean `block`?"),
        ("db_services: {main: {family: postgres}}", "cannot enforce `db_services`"),
    ] {
        let text = compile(written(body), &[], &[]).unwrap_err().to_string();
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn template_fields_in_a_message_become_words() {
    let message = "No {{.Path}} or {{ .Odd }} at {{.RemoteAddr}}:{{.RemotePort}}; keep {{braces}} {{";
    let policy = policy(&format!("file_rules: [{{paths: /a, decision: deny, message: '{message}'}}]"));
    let shown = &policy.files.decide(b"/a", Ops::OPEN, &Anyone).message;
    assert_eq!(shown, "No this path or this at this address; keep {{braces}} {{");
}

#[test]
fn a_grant_of_the_standard_streams_reaches_no_file() {
    let policy = files(&["paths: [/dev/stdout, /dev/fd/2, /dev/fuse], decision: allow"]);
    let reached = policy.files.reaches().filter(|reach| reach.rule.name == "file-rule-0");
    assert_eq!(reached.map(|reach| reach.root).collect::<Vec<_>>(), [b"/dev/fuse"]);
}
