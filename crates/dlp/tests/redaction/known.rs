use std::sync::Arc;

use agentsh_dlp::{DlpConfig, Redactor, Scope, Secrets};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use fastrand::Rng;

use crate::fakes::base62;

const MARKER: &str = "[REDACTED:DB_SECRET]";

fn secrets() -> Secrets {
    Secrets::new(Redactor::new(&DlpConfig::default(), Scope::Output))
}

fn knowing(name: &str, value: &str) -> Arc<Redactor> {
    let secrets = secrets();
    secrets.learn(name, value.as_bytes());
    secrets.current()
}

#[test]
fn a_value_is_masked_in_each_encoding() {
    let word = base62(&mut Rng::with_seed(1), 6);
    let value = format!("{word} \"é/?>~\n{word}");
    let (redactor, hex) = (knowing("DB_SECRET", &value), value.bytes().map(|byte| format!("{byte:02x}")));
    let hex: String = hex.collect();
    let spellings = [
        value.replace('\n', "\r\n"),
        STANDARD.encode(&value),
        hex.to_uppercase(),
        hex,
        format!("{word}%20%22%C3%A9%2F%3F%3E~%0A{word}"),
        format!("{word}+%22%c3%a9%2f%3f%3e%7e%0a{word}"),
        format!(r#"{word} \"é/?>~\n{word}"#),
        format!(r#"{word} \"\u00e9\/?>~\n{word}"#),
        value,
    ];
    for spelling in spellings {
        assert_eq!(redactor.redact_str(&format!("x{spelling}y")), format!("x{MARKER}y"), "{spelling}");
    }
}

#[test]
fn base64_is_masked_at_any_alignment_and_across_line_breaks() {
    let value = format!("???>>>{}", base62(&mut Rng::with_seed(2), 70));
    let redactor = knowing("DB_SECRET", &value);
    for before in 0..60 {
        for engine in [STANDARD, URL_SAFE_NO_PAD] {
            let encoded = engine.encode(format!("{}{value}\n", ".".repeat(before)));
            let wrapped = encoded.as_bytes().chunks(76).collect::<Vec<_>>().join(&b'\n');
            let output = String::from_utf8(redactor.redact(&wrapped).into_owned()).unwrap().replace('\n', "");
            let (head, tail) = output.split_once(MARKER).unwrap();
            assert!(head.len() <= before * 4 / 3 + 3 && tail.len() <= 5, "{output}");
        }
    }
}

#[test]
fn a_long_value_is_masked_to_its_end() {
    let value = base62(&mut Rng::with_seed(3), 50_001);
    assert_eq!(knowing("DB_SECRET", &value).redact_str(&format!("<{value}>")).replace(MARKER, ""), "<>");
}

#[test]
fn ordinary_values_are_not_learned() {
    let key = format!("/{}", base62(&mut Rng::with_seed(4), 39));
    let cases = [
        ("USE_TOKEN", "1", false),
        ("USE_TOKEN", "true", false),
        ("SSH_AUTH_SOCK", "/tmp/ssh-Xk29fJq1/agent.412", false),
        ("PYTHONPATH", "/opt/lib:/srv/app", false),
        ("NODE_OPTIONS", "--max-old-space-size=4096", false),
        ("TERM", "xterm-256color", false),
        ("GIT_AUTHOR_NAME", "Ada Lovelace", false),
        ("STAGE", "production", false),
        ("POSTGRES_PASSWORD", "postgres", false),
        ("POSTGRES_PASSWORD", "production", true),
        ("ANYTHING", "some words in a row", true),
        ("AWS_SECRET_ACCESS_KEY", &key, true),
    ];
    for (name, value, masked) in cases {
        let expected = if masked { format!("[REDACTED:{name}]") } else { value.to_owned() };
        assert_eq!(knowing(name, value).redact_str(value), expected);
    }
}

#[test]
fn a_credential_is_learned_however_plain() {
    let secrets = secrets();
    secrets.learn_credential("EMAIL", b"production");
    assert_eq!(secrets.current().redact_str("production"), "[REDACTED:EMAIL]");
}

#[test]
fn learning_a_value_again_changes_nothing() {
    let (secrets, rng) = (secrets(), &mut Rng::with_seed(5));
    let (first, second) = (base62(rng, 12), base62(rng, 12));
    secrets.learn("A\"B", first.as_bytes());
    let before = secrets.current();
    secrets.learn("OTHER", first.as_bytes());
    assert!(Arc::ptr_eq(&before, &secrets.current()));
    secrets.learn("OTHER", second.as_bytes());
    assert_eq!(secrets.current().redact_str(&format!("{first} {second}")), "[REDACTED:A_B] [REDACTED:OTHER]");
}

#[test]
fn a_flood_of_hidden_variables_leaves_room_for_secrets() {
    let (secrets, rng) = (secrets(), &mut Rng::with_seed(6));
    let values: Vec<String> = (0..1100).map(|_| base62(rng, 12)).collect();
    values[1..].iter().for_each(|value| secrets.learn("NOISE", value.as_bytes()));
    secrets.learn("DB_SECRET", values[0].as_bytes());
    assert_eq!(secrets.current().redact_str(&values[0]), MARKER);
    assert_eq!(secrets.current().redact_str(&values[1]), "[REDACTED:NOISE]");
    assert_eq!(secrets.current().redact_str(&values[1099]), values[1099]);
}

#[test]
fn a_running_stream_takes_up_what_is_learned_later() {
    let (secrets, value) = (secrets(), base62(&mut Rng::with_seed(7), 12));
    let mut stream = secrets.stream();
    assert_eq!(crate::shown(&mut stream, &format!("{value}\n")), format!("{value}\n"));
    secrets.learn("DB_SECRET", value.as_bytes());
    stream.renew(secrets.current());
    assert!(crate::shown(&mut stream, &format!("{value}\n")).starts_with(MARKER));
}
