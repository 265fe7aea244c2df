//! `-F`: a body of `multipart/form-data`, as in RFC 7578.

use anyhow::{Context, Result, bail};

use super::options::read;

const TYPES: [(&str, &str); 9] = [
    ("gif", "image/gif"),
    ("html", "text/html"),
    ("jpeg", "image/jpeg"),
    ("jpg", "image/jpeg"),
    ("pdf", "application/pdf"),
    ("png", "image/png"),
    ("svg", "image/svg+xml"),
    ("txt", "text/plain"),
    ("xml", "application/xml"),
];

#[derive(Debug)]
pub struct FormPart {
    head: String,
    content: Vec<u8>,
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "%22").replace('\r', "%0D").replace('\n', "%0A"))
}

impl FormPart {
    /// `NAME=TEXT`, `NAME=@FILE` or `NAME=<FILE`, and then `;type=TYPE` and `;filename=NAME` unless `is_literal`.
    pub fn parse(given: &str, is_literal: bool) -> Result<Self> {
        let (name, mut value) =
            given.split_once('=').with_context(|| format!("the form field `{given}` has no `=`"))?;
        let (mut kind, mut filename) = (None, None);
        while let Some(at) =
            [";type=", ";filename="].iter().filter_map(|it| value.rfind(it)).max().filter(|_| !is_literal)
        {
            let (key, setting) = value[at + 1..].split_once('=').unwrap_or_default();
            *(if key == "type" { &mut kind } else { &mut filename }) = Some(setting.trim_matches('"'));
            value = &value[..at];
        }
        let content = match value.split_at_checked(1).filter(|_| !is_literal) {
            Some(("@", file)) => {
                let file = file.trim_matches('"');
                let usual = TYPES.iter().find(|it| file.rsplit_once('.').is_some_and(|(_, end)| end == it.0));
                kind = kind.or(Some(usual.map_or("application/octet-stream", |it| it.1)));
                filename = filename.or(file.rsplit('/').next());
                read(file)?
            }
            Some(("<", file)) => read(file.trim_matches('"'))?,
            _ => value.into(),
        };
        if kind.is_some_and(|kind| kind.contains(char::is_control)) {
            bail!("the type of the form field `{name}` has a control character");
        }
        let mut head = format!("Content-Disposition: form-data; name={}", quoted(name));
        head.extend(filename.map(|name| format!("; filename={}", quoted(name))));
        head.extend(kind.map(|kind| format!("\r\nContent-Type: {kind}")));
        Ok(Self { head, content })
    }
}

/// The `Content-Type`, and the body.
pub fn encode(parts: &[FormPart]) -> (String, Vec<u8>) {
    let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0);
    let (boundary, mut body) = (format!("------------------------{random:016x}"), Vec::new());
    for FormPart { head, content } in parts {
        body.extend([format!("--{boundary}\r\n{head}\r\n\r\n").as_bytes(), content, b"\r\n"].concat());
    }
    body.extend(format!("--{boundary}--\r\n").into_bytes());
    (format!("multipart/form-data; boundary={boundary}"), body)
}
