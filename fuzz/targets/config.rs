//! A config's variables are filled in and its sections parsed. Applying one looks at the files that it
//! names, so that is left out.
#![no_main]

use agentsh_session::config::Config;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let lines = |text: &[u8]| text.iter().filter(|&&byte| byte == b'\n').count();
    let Ok(text) = Config::expanded("fuzz.yml", bytes) else { return };
    assert!(bytes.contains(&b'$') || text == bytes);
    assert!(lines(&text) <= lines(bytes), "a variable has added a line");
    if let Err(error) = Config::check_syntax("fuzz.yml", &text) {
        assert!(!error.cause.is_empty());
    }
});
