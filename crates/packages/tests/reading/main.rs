//! Command lines, lock files and names. What needs a client or a service is in `tests/e2e`.
#![allow(clippy::unwrap_used)]

mod hostile;

use agentsh_packages::typosquats::imitated;
use agentsh_packages::{Install, Package, Supply, locks};
use agentsh_policy::packages::Ecosystem::{Cargo, Npm, Pypi};

fn client(line: &str) -> Option<&'static str> {
    let argv: Vec<Vec<u8>> = line.split(' ').map(Into::into).collect();
    Install::recognise(&argv[0], &argv).map(|install| install.client())
}

#[test]
fn installs_are_recognised_however_the_client_is_started() {
    for (name, lines) in [
        (
            "npm",
            "npm i|npm --loglevel silent isntall a|npm --unheard-of value ci|npx -y a -h|npx -p a b|npm audit fix",
        ),
        ("npm", "node --no-warnings -r x /n/bin/npm-cli.js install|npm init vite|npm -w a exec -- b"),
        (
            "npm",
            "npm u|npm ln a|npm installTest|npm install-cl|npm aud fix|npm --glob true i a|npm unheard-of",
        ),
        (
            "pnpm",
            "pn i|pnx a|pnpm recursive install|pnpm -r m up|pnpm with 9 add a|pnpm audit --fix|pnpm lint",
        ),
        (
            "yarn",
            "yarn workspaces focus|yarn workspaces foreach -Ap -j 2 add a|yarn global upgrade|yarn lint",
        ),
        ("bun", "bun i|bun a b|bunx a|bun --bun x a|bun create a|bun lint-staged"),
        (
            "uv",
            "uv tool upgrade --all|uv version --bump patch|uv version 2|uv pip unheard-of|/c/builds-v0/.t/bin/python",
        ),
        ("poetry", "poetry self update|/tmp/tmpab/.venv/bin/python /p/_in_process.py"),
        ("pnpm", "pnpm -F a add b|node /p/pnpm.cjs i|pnpx a|corepack pnpm@9 install"),
        (
            "yarn",
            "yarn|yarn --cwd a|yarn workspace a add b|yarn global add a|node .yarn/releases/yarn-4.1.0.cjs dlx a",
        ),
        (
            "pip",
            "pip3.11 -q install a|python3 -Im pip download a|python -X utf8 -mpip wheel .|python /p/__pip-runner__.py install a",
        ),
        ("uv", "uv pip sync r.txt|uv --directory a run b --help|uv tool uvx a"),
        ("poetry", "poetry -C a install|python -m poetry add a"),
        ("cargo", "cargo +nightly b|cargo run -- --help|cargo xtask|cargo --config a=1 install b"),
    ] {
        lines.split('|').for_each(|line| assert_eq!(client(line), Some(name), "{line}"));
    }
    let idle = "npm|npm --silent run install|npm install --help|npm audit|npm init -y|npx --version|npm rm -g a|yarn -v|\
                npm t|npm tes|npm ru a|npm link|npx --no-install a|pnpm run build|pnpm -r test|pnpm recursive run a|\
                yarn workspaces foreach -A run a|bun a.ts|bun run a|bun -e 1|bun test|uv version|uv tree|uv tool|\
                /w/.venv/bin/python a.py|yarn workspace a run add|pip list|pip help install|python -c pip install|python a.py -m pip install|\
                node a.js install|uv pip list|uv venv|poetry run pytest|cargo fmt|cargo metadata|cargo -V|pipx install a";
    idle.split('|').for_each(|line| assert_eq!(client(line), None, "{line}"));
}

#[test]
fn a_spec_gives_a_name_and_only_an_exact_version() {
    for (ecosystem, spec, expected) in [
        (Npm, "@a/b@1.2.3-rc.1", Some("@a/b@1.2.3-rc.1")),
        (Npm, "a@1.2", Some("a")),
        (Npm, "alias@npm:real@2.0.0", Some("real@2.0.0")),
        (Npm, "user/repo", None),
        (Npm, "a@git+https://code.test/a", None),
        (Npm, "./a", None),
        (Pypi, "Zope.Interface[x,y] == 5.0 ; python_version < '4'", Some("zope-interface@5.0")),
        (Pypi, "a==1.*", Some("a")),
        (Pypi, "a>=1,==2", Some("a")),
        (Pypi, "a-1.0.whl", None),
        (Pypi, "é", None),
        (Pypi, "__", None),
        (Cargo, "", None),
    ] {
        assert_eq!(Package::named(ecosystem, spec).map(|it| it.to_string()).as_deref(), expected, "{spec}");
    }
}

/// A `!` marks what is not from the main registry.
fn read(name: &str, text: &str) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), text).unwrap();
    let show = |it: &Package| format!("{it}{}", if it.source == Supply::Registry { "" } else { "!" });
    Ok(locks::read(&folder.path().join(name))
        .map_err(|cause| cause.to_string())?
        .iter()
        .map(show)
        .collect::<Vec<_>>()
        .join(" "))
}

#[test]
fn every_format_gives_the_real_names_and_leaves_out_the_project() {
    for (name, text, expected) in [
        (
            "package-lock.json",
            r#"{"packages": {"": {"name": "app"}, "members/m": {"version": "1.0.0"}, "node_modules/m": {"link": true},
                "node_modules/a/node_modules/@s/b": {"version": "2.0.0"},
                "node_modules/liar": {"version": "1.0.0", "resolved": "https://r.test/npm/evil/-/evil-6.6.6.tgz"},
                "node_modules/g": {"version": "1.0.0", "resolved": "git+ssh://code.test/g"}}}"#,
            "@s/b@2.0.0 evil@6.6.6 g@1.0.0!",
        ),
        (
            "npm-shrinkwrap.json",
            r#"{"dependencies": {"a": {"version": "npm:b@1.0.0", "dependencies": {"c": {"version": "2.0.0"}}}, "d": {"version": "file:d"}}}"#,
            "b@1.0.0 c@2.0.0",
        ),
        ("pnpm-lock.yaml", "lockfileVersion: 5.4\npackages:\n  /@s/a_b/1.0.0_c@2.0.0:\n    dev: false\n", "@s/a_b@1.0.0"),
        ("pnpm-lock.yaml", "lockfileVersion: '6.0'\npackages:\n\n  /a@1.0.0(@s/c@2.0.0):\n    dev: false\n", "a@1.0.0"),
        (
            "pnpm-lock.yaml",
            "lockfileVersion: '9.0'\npackages:\n  '@s/a@1.0.0':\n    resolution: {integrity: x}\n  d@file:d:\n    \
             resolution: {directory: d, type: directory}\n  t@https://x.test/t.tgz:\n    resolution: {tarball: https://x.test/t.tgz}\n    \
             version: 3.0.0\nsnapshots:\n  z@1.0.0: {}\n",
            "@s/a@1.0.0 t@3.0.0!",
        ),
        (
            "yarn.lock",
            "# yarn lockfile v1\n\"x@npm:@s/a@^1\", \"@s/a@1\":\n  version \"1.0.0\"\n  dependencies:\n    version \"9\"\n",
            "@s/a@1.0.0",
        ),
        (
            "yarn.lock",
            "__metadata:\n  version: 8\n\"x@npm:a@^1\":\n  version: 1.0.0\n  resolution: \"a@npm:1.0.0\"\n\
             \"app@workspace:.\":\n  resolution: \"app@workspace:.\"\n",
            "a@1.0.0",
        ),
        (
            "Cargo.lock",
            "package = [{name = 'app', version = '1'}, {name = 'p', version = '1.0.0', source = 'sparse+https://r.test/'}]",
            "p@1.0.0!",
        ),
        (
            "uv.lock",
            "package = [{name = 'app', source = {editable = '.'}}, {name = 'a', version = '1', source = {registry = 'http://m'}},
                {name = 'b', version = '1', source = {registry = 'http://m'}}, {name = 'c', version = '1', source = {registry = 'http://p'}}]",
            "a@1 b@1 c@1!",
        ),
        (
            "poetry.lock",
            "package = [{name = 'A_b', version = '1'}, {name = 'c', version = '1', source = {type = 'legacy', url = 'http://p'}}]",
            "a-b@1 c@1!",
        ),
        (
            "bun.lock",
            r#"{"packages": {"x": ["@s/a@1.0.0", "", {"bin": "\",}",}, "sha512-"], "m": ["m@workspace:m"],
                "g": ["g@github:a/g#1", {}],},}"#,
            "@s/a@1.0.0 g!",
        ),
        (
            "pylock.toml",
            "packages = [{name = 'a', version = '1'}, {name = 'app', directory = {}}, {name = 'g', vcs = {}}]",
            "a@1 g!",
        ),
        ("requirements.txt", "a==1\rb\\\rc==2\x0c# d \\\r\ne\u{2028}f", "a@1 bc@2 e f"),
        ("yarn.lock", "# v1\ra@1:\r  version \"1.0.0\"\r", "a@1.0.0"),
        ("requirements.txt", "a==1 \\\n  --hash=sha256:0\n# b\n-e .\nc>2 # d\n", "a@1 c"),
    ] {
        assert_eq!(read(name, text).as_deref(), Ok(expected), "{text}");
    }
}

#[test]
fn a_file_that_is_not_understood_is_an_error_and_not_an_empty_list() {
    for (name, text) in [
        ("package-lock.json", "{\"dependencies\": {\"a\": ".repeat(10_000).as_str()),
        ("pnpm-lock.yaml", "lockfileVersion: 9\npackages: {a@1.0.0: {}}"),
        ("pnpm-lock.yaml", "lockfileVersion: 9\npackages:\n    a@1.0.0:\n"),
        ("yarn.lock", "<<<<<<< HEAD"),
        ("Cargo.lock", "[[package]"),
        ("loop.txt", "-r loop.txt"),
    ] {
        assert!(read(name, text).is_err(), "{name}");
    }
}

#[test]
fn imitations_are_told_from_relatives() {
    for (ecosystem, name, meant) in [
        (Pypi, "colourama", "colorama"),
        (Npm, "colourama", "colorama"),
        (Pypi, "urlib3", "urllib3"),
        (Pypi, "djanga", "django"),
        (Pypi, "dateutil-python", "python-dateutil"),
        (Pypi, "python3-dateutil", "python-dateutil"),
        (Npm, "crossenv", "cross-env"),
        (Npm, "loadsh", "lodash"),
        (Npm, "l0dash", "lodash"),
        (Npm, "types-node", "@types/node"),
        (Npm, "@typse/node", "@types/node"),
        (Cargo, "serdejson", "serde-json"),
    ] {
        assert_eq!(imitated(ecosystem, name), Some(meant), "{name}");
    }
    for (ecosystem, names) in [
        (Npm, "lodash preact babel-core @types/nodes @acme/lodash colors colorama"),
        (Pypi, "Requests python_dateutil psycopg psycopg2 ujson"),
        (Cargo, "serde_json sha3 rustls"),
    ] {
        names.split(' ').for_each(|name| assert_eq!(imitated(ecosystem, name), None, "{name}"));
    }
}
