//! The redactor gives the same output however its input is split, and holds back a bounded amount.
//!
//! An input is a text, or a custom pattern, a known value and a text with a NUL after each of the first two.
#![no_main]

use std::sync::{Arc, LazyLock};

use agentsh_dlp::{CustomPattern, DlpConfig, MAX_HELD, Redactor, Scope, Secrets, Stream};

const BUSY: &str = r"
personal_data_in_output: on
patterns: {email: on, phone: on, credit_card: on, ssn: on}
custom_patterns: [{name: a, regex: '[a-z]{3,}=!'}, {name: b, regex: '<<<.*?>>>'}]
";

static STANDING: LazyLock<Arc<Redactor>> = LazyLock::new(|| {
    let config = agentsh_policy::yaml::parse("fuzz.yml", BUSY.as_bytes()).expect("the config loads");
    knowing(&config, b"correct/horse battery")
});

fn knowing(config: &DlpConfig, value: &[u8]) -> Arc<Redactor> {
    let secrets = Secrets::new(Redactor::new(config, Scope::Output));
    secrets.learn_credential("KNOWN", value);
    secrets.current()
}

fn in_pieces(redactor: &Arc<Redactor>, text: &[u8], piece: usize, goes_idle: bool) -> Vec<u8> {
    let (mut stream, mut output) = (Stream::new(Arc::clone(redactor)), Vec::new());
    for piece in text.chunks(piece) {
        stream.push(piece, &mut output);
        if goes_idle {
            stream.release(&mut output);
        }
        assert!(stream.held() <= MAX_HELD);
    }
    stream.finish(&mut output);
    output
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (redactor, text) = match bytes.splitn(3, |&byte| byte == 0).collect::<Vec<_>>()[..] {
        [pattern, value, text] => {
            let mut config = DlpConfig::default();
            config.custom_patterns.extend(CustomPattern::new("custom", &String::from_utf8_lossy(pattern)));
            (knowing(&config, value), text)
        }
        _ => (Arc::clone(&STANDING), bytes),
    };
    let whole = redactor.redact(text);
    // Each piece has the held bytes scanned again, so a long text gets longer pieces.
    let least = 1 + text.len() / 256;
    for piece in [least, 13 * least] {
        let output = in_pieces(&redactor, text, piece, false);
        assert_eq!(output.escape_ascii().to_string(), whole.escape_ascii().to_string());
    }
    let idling = in_pieces(&redactor, text, 3 * least, true);
    assert!(*whole != *text || idling == text, "going idle has changed a text with no secret");
});
