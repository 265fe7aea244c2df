//! `policy init`: a first policy, with rules for what the project is seen to have.

use crate::policy::text::{list, scalar};

/// A file that marks an ecosystem, and the commands that publish there.
const PUBLISHERS: [(&str, &[&str]); 7] = [
    ("package.json", &["npm publish", "pnpm publish", "yarn publish"]),
    ("pyproject.toml", &["twine upload", "uv publish", "poetry publish"]),
    ("setup.py", &["twine upload"]),
    ("Cargo.toml", &["cargo publish"]),
    ("pom.xml", &["mvn deploy"]),
    ("Gemfile", &["gem push"]),
    ("Dockerfile", &["docker push"]),
];

/// What marks a CI service, the pattern for its files, and one of them.
const PIPELINES: [(&str, &str, &str); 4] = [
    (".github/workflows", ".github/workflows/**", ".github/workflows/ci.yml"),
    (".gitlab-ci.yml", ".gitlab-ci.yml", ".gitlab-ci.yml"),
    (".circleci", ".circleci/**", ".circleci/config.yml"),
    ("Jenkinsfile", "Jenkinsfile", "Jenkinsfile"),
];

/// The same for secrets that the presets do not know of.
const SECRETS: [(&str, &str, &str); 4] = [
    ("secrets", "secrets/**", "secrets/example"),
    ("terraform.tfstate", "*.tfstate{,.backup}", "terraform.tfstate"),
    ("config/master.key", "config/master.key", "config/master.key"),
    (".envrc", ".envrc", ".envrc"),
];

/// `has` says whether the project has a file or folder. `file` is what the policy will be saved as.
pub fn scaffold(name: &str, preset: &str, file: &str, has: &dyn Fn(&str) -> bool) -> String {
    let (mut files, mut commands, mut tests) = (String::new(), String::new(), String::new());
    let guarded = [
        (&SECRETS, "deny-project-secrets", "", "read", "This file holds secrets."),
        (
            &PIPELINES,
            "keep-ci-settings",
            "    operations: [write, create, delete]\n",
            "write",
            "CI runs this with its own credentials. Propose the edit instead.",
        ),
    ];
    for (table, rule, operations, tried, message) in guarded {
        let found = || table.iter().filter(|(marker, ..)| has(marker));
        if found().next().is_some() {
            let paths = list(found().map(|(_, pattern, _)| format!("/workspace/{pattern}")));
            files += &format!(
                "  - name: {rule}\n    paths: {paths}\n{operations}    decision: deny\n    message: {message}\n"
            );
            tests +=
                &format!("  - {{{tried}: {}, expect: deny}}\n", list(found().map(|(.., example)| example)));
        }
    }
    let publishers = PUBLISHERS
        .iter()
        .filter(|(marker, _)| has(marker))
        .flat_map(|(_, commands)| commands.iter().copied());
    let forced = ["git push --force", "git push -f"].into_iter().filter(|_| has(".git"));
    let refused = [
        ("no-force-push", forced.collect(), "Push a new commit instead."),
        ("no-publishing", crate::policy::sections::distinct(publishers), "Releases are the user's to make."),
    ];
    for (rule, entries, message) in
        refused.iter().filter(|(_, entries, _): &&(_, Vec<&str>, _)| !entries.is_empty())
    {
        commands += &format!(
            "  - name: {rule}\n    commands: {}\n    decision: deny\n    message: {message}\n",
            list(entries)
        );
        tests += &format!("  - {{exec: {}, expect: deny}}\n", entries[0]);
    }
    let (name, file) =
        (scalar(name), agentsh_base::text::replace_active(&agentsh_base::text::command_line([file])));
    format!(
        "\
# Use it:    agentsh run --policy {file} -- COMMAND
# Check it:  agentsh policy check {file} && agentsh policy test {file}
version: 1
name: {name}

# In each section the first matching rule wins, and this file's rules come before the preset's.
# `agentsh policy show {preset} --text` lists those. /workspace is the project, wherever that is.
extends: {preset}

file_rules:
{files}  # - {{name: keep-migrations, paths: [/workspace/migrations/**], operations: [write, delete], decision: deny}}

command_rules:
{commands}  # - {{name: no-deploys, commands: [kubectl apply, terraform apply], decision: deny}}

network_rules:
  # - {{name: allow-our-api, domains: [api.example.com], ports: [443], decision: allow}}

# What must stay true as the rules change. The refusals that the preset promises are tested too.
tests:
  - {{read: README.md, expect: allow}}
  - {{read: .env, expect: deny}}
{tests}"
    )
}
