use agentsh_dlp::{Outbound, Scope, Stream};
use fastrand::Rng;

use crate::{configured, fakes, load, shown};

#[test]
fn a_bad_entry_is_refused_with_its_line() {
    let with = |regex: &str| format!("mode: redact\ncustom_patterns:\n  - name: a\n    regex: '{regex}'\n");
    assert!(load(&with(r"(?i)\bticket-\d{6}\b")).is_ok());
    let cases = [
        (with("a(b"), "dlp.yml:4: the pattern cannot be used: unclosed group"),
        (with("a(?=b)"), "dlp.yml:4: the pattern cannot be used: look-around"),
        (with("a*"), "dlp.yml:4: the pattern cannot be used: it matches the empty string"),
        (with("(a{999}){999}"), "dlp.yml:4: the pattern cannot be used: it compiles to more than 256 KiB"),
        (with(&"a".repeat(5000)), "dlp.yml:4: the pattern cannot be used: it is longer than 4096 bytes"),
        ("\nmode: redcat".to_owned(), "dlp.yml:2: unknown DLP mode `redcat`; did you mean `redact`?"),
        ("\nignore: [jtw]".to_owned(), "dlp.yml:2: unknown kind `jtw`; did you mean `jwt`?"),
        ("patterns:\n  emial: on".to_owned(), "dlp.yml:2: unknown key `emial`"),
    ];
    for (yaml, expected) in cases {
        let error = load(&yaml).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_custom_pattern_masks_all_that_it_matches() {
    let cases = [
        (r"(?i)ticket-\d+", "a TICKET-12, ticket-x", "a §, ticket-x"),
        (r"\d{3}:\d{2}", "id123:456 12:34", "id§6 12:34"),
        (r"^pin \w+$", "pin a\r\nspin b\npin c", "§\r\nspin b\n§"),
        (r"<s>.*?</s>", "<s>a</s> b <s>c</s>", "§ b §"),
        (r"[äö]+\p{Greek}", "aäöλb", "a§b"),
    ];
    for (regex, input, expected) in cases {
        let redactor = configured(
            &format!("custom_patterns: [{{name: a, display: B, regex: '{regex}'}}]"),
            Scope::Output,
        );
        assert_eq!(redactor.redact_str(input), expected.replace('§', "[REDACTED:B]"));
    }
}

#[test]
fn personal_data_is_masked_in_output_only_on_request() {
    let patterns = "patterns: {email: true, phone: true, credit_card: true, ssn: true, api_keys: true}\n";
    let card = format!("4{}", ["111", "1111", "1111", "1111"].join(" "));
    let rest = format!("{}2 000-12-3456 1700000000 lodash@4.17.21", &card[..18]);
    let input = format!("<a.b@example.org>, (415) 555-0132, {card}, 078-05-1120, {rest}");
    let masked =
        format!("<[REDACTED:email]>, [REDACTED:phone], [REDACTED:credit_card], [REDACTED:ssn], {rest}");
    let extended = format!("{patterns}personal_data_in_output: true");
    assert_eq!(configured("{}", Scope::Outbound).redact_str(&input), input);
    assert_eq!(configured(patterns, Scope::Output).redact_str(&input), input);
    assert_eq!(configured(patterns, Scope::Outbound).redact_str(&input), masked);
    assert_eq!(configured(&extended, Scope::Output).redact_str(&input), masked);
}

#[test]
fn detectors_can_be_switched_off() {
    let token = fakes::github_token(&mut Rng::with_seed(1)) + "\n";
    let cases = [
        ("", Scope::Outbound, true),
        ("mode: disabled", Scope::Output, false),
        ("ignore: github_token", Scope::Output, false),
        ("ignore: jwt", Scope::Output, true),
        ("patterns: {api_keys: false}", Scope::Outbound, false),
        ("patterns: {api_keys: false}", Scope::Output, true),
    ];
    for (yaml, scope, masked) in cases {
        let (redactor, expected) =
            (configured(yaml, scope), if masked { "[REDACTED:github_token]\n" } else { &token });
        assert_eq!(redactor.redact_str(&token), expected, "{yaml}");
        assert_eq!(shown(&mut Stream::new(redactor), &token), expected, "{yaml}");
    }
    assert_eq!(load("{}").unwrap().outbound, Outbound::Redact);
    assert_eq!(load("outbound: Deny").unwrap().outbound, Outbound::Deny);
}

#[test]
fn tokenize_gives_equal_secrets_equal_markers() {
    let rng = &mut Rng::with_seed(2);
    let (first, second) = (fakes::github_token(rng), fakes::github_token(rng));
    let marker = |token| configured("mode: tokenize", Scope::Output).redact_str(token).into_owned();
    assert_eq!(marker(&first), marker(&first));
    assert_ne!(marker(&first), marker(&second));
    assert_eq!(marker(&first).strip_prefix("TOK_").map(str::len), Some(16));
}

#[test]
fn no_pattern_is_compiled_past_the_limit_on_their_number() {
    let patterns = |count| format!("custom_patterns:\n{}", "- {name: a, regex: abc}\n".repeat(count));
    assert_eq!(load(&patterns(256)).unwrap().custom_patterns.len(), 256);
    let error = load(&(patterns(257) + "- {name: never, regex: '('}")).unwrap_err();
    assert!(error.ends_with("there are more than 256 custom patterns"), "{error}");
}

#[test]
fn a_pattern_is_bounded_in_length_and_depth() {
    let new = |regex: String| agentsh_dlp::CustomPattern::new("a", &regex).map(drop);
    let nested = |depth| format!("{}a{}", "(".repeat(depth), ")".repeat(depth));
    assert!(new("a".repeat(4096)).is_ok() && new(nested(250)).is_ok());
    assert!(new("a".repeat(4097)).unwrap_err().to_string().contains("longer than 4096 bytes"));
    assert!(new(nested(251)).unwrap_err().to_string().contains("(250)"));
}
