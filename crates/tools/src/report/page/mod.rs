//! The report as one HTML page. The session's text is in it only as JSON, which the script puts into
//! text nodes; the page's own policy lets it run that one script and load nothing.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::report::Report;

const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = include_str!("script.js");
const BODY: &str = include_str!("body.html");

fn hash(text: &str) -> String {
    BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
}

pub fn render(report: &Report) -> serde_json::Result<String> {
    // Only `<` can end a script element early, or change how its end is found.
    let data = serde_json::to_string(report)?.replace('<', r"\u003c");
    let (style, script) = (hash(STYLE), hash(SCRIPT));
    Ok(format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>agentsh report</title>
<style>{STYLE}</style>
{BODY}<script type="application/json" id="data">{data}</script>
<script>{SCRIPT}</script>
</html>
"#
    ))
}
