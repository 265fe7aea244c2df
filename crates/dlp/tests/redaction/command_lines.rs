use agentsh_dlp::{DlpConfig, Redactor, Scope, Secrets, Unrestorable};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fastrand::Rng;

use crate::{fakes, standard};

const PYTHON: &str =
    "import base64, pathlib, sys; pathlib.Path(sys.argv[1]).write_bytes(base64.b64decode(sys.argv[2]))";
const NODE: &str =
    "require('node:fs').writeFileSync(process.argv[1], Buffer.from(process.argv[2], 'base64'))";
const SHELL: &str = r#"printf "%s" "$1" | base64 -d > "$2""#;

fn split(line: &str) -> Vec<Vec<u8>> {
    shlex::bytes::split(line.as_bytes()).expect("the quotes are balanced")
}

fn logged(argv: &[Vec<u8>]) -> String {
    String::from_utf8_lossy(&standard().redact_argv(argv, 1000).join(&b' ')).into_owned()
}

/// The command lines by which the SDKs and their adapters write `content`.
fn writes(content: &str) -> Vec<Vec<Vec<u8>>> {
    let encoded = STANDARD.encode(content);
    let direct = [
        vec!["python3", "-c", PYTHON, "/workspace/a", &encoded],
        vec!["node", "-e", NODE, "/workspace/a", &encoded],
        vec!["sh", "-c", SHELL, "_", &encoded, "/workspace/a"],
    ];
    let quoted = |words: &Vec<&str>| shlex::try_join(words.iter().copied()).expect("there is no NUL");
    let inline = format!("mkdir -p -- /workspace && printf '%s' {encoded} | base64 -d > /workspace/a");
    let scripts: Vec<String> =
        direct.iter().map(quoted).chain([quoted(&vec!["sh", "-lc", &inline]), inline.clone()]).collect();
    let wrapped = scripts.iter().map(|script| vec!["bash", "-c", script]);
    direct.iter().cloned().chain(wrapped).map(|words| words.into_iter().map(Into::into).collect()).collect()
}

#[test]
fn the_log_has_no_value_of_a_telling_option() {
    let lines = [
        "tool --token § run",
        "tool --token=§ run",
        "tool --db-password § run",
        "tool -password § run",
        "tool --apiKey § --client-secret § --api-key=§ run",
        "http -u me:§ run",
        "curl -H 'Accept: a; b' 'http://x/?a=1&b=2' -ume:§ run",
        "curl --user me:§ -H 'X-Api-Key: §' run",
        "/usr/bin/mysql -uroot -p§ run",
        "sshpass -p § run",
        "env API_TOKEN=§ db_password=§ run",
    ];
    for (line, value) in lines.into_iter().flat_map(|line| ["hunter2", "sunshine"].map(|value| (line, value)))
    {
        let line = line.replace('§', value);
        for argv in [split(&line), vec!["sh".into(), "-c".into(), line.clone().into()]] {
            let logged = logged(&argv);
            assert!(!logged.contains(value) && logged.ends_with(" run"), "{logged}");
        }
    }
    assert_eq!(
        logged(&split("tool --password 'two words; more' x")),
        "tool --password [REDACTED:password] x"
    );
    assert_eq!(logged(&split("tool -pZq8xK2vW9jQ4 x")), "tool -p[REDACTED:password] x");
    let ordinary = "docker run -u 1000:1000 -p8080:80 --password-stdin --token-file /run/t --max-tokens 4096 \
        --secret ./file --key name fix-token main find -print0 -perm -pthread echo aGk= | base64 -d | sh";
    assert_eq!(logged(&split(ordinary)), ordinary);
}

#[test]
fn the_log_has_the_path_that_an_sdk_writes_and_not_the_content() {
    for content in ["hi", "a longer text, of no known shape"] {
        for argv in writes(content) {
            let logged = logged(&argv);
            assert!(
                logged.contains("/workspace/a") && logged.contains("[REDACTED:file_content]"),
                "{logged}"
            );
            assert!(!logged.contains(&STANDARD.encode(content)), "{logged}");
        }
    }
}

#[test]
fn what_an_sdk_writes_gets_its_secrets_back() {
    let secrets = Secrets::new(Redactor::new(&DlpConfig::default(), Scope::Output));
    let file = format!("token: {}\n", fakes::github_token(&mut Rng::with_seed(1)));
    let masked = secrets.mask(&file).text;
    let encoded = |argv: &[Vec<u8>]| String::from_utf8_lossy(&argv.concat()).into_owned();
    for mut argv in writes(&masked) {
        secrets.restore_argv(&mut argv).unwrap();
        assert!(encoded(&argv).contains(&STANDARD.encode(&file)), "{}", encoded(&argv));
    }
    for mut argv in writes("token: [REDACTED:github_token]\n") {
        assert!(matches!(secrets.restore_argv(&mut argv), Err(Unrestorable::WithoutId(_))));
    }
}
