//! Command lines: masking one for the audit log, and restoring the markers in one that is to run.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::HashSet;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use memchr::memmem;

use crate::archive::is_archive;
use crate::config::DlpConfig;
use crate::markers::Unrestorable;
use crate::redactor::{Redactor, Scope};
use crate::secrets::Secrets;
use crate::stream::MAX_HELD;

/// How the programs end that the SDKs' `write_file` runs. The content is the second word after each.
const WRITERS: [&[u8]; 3] = [
    b".write_bytes(base64.b64decode(sys.argv[2]))",
    b".writeFileSync(process.argv[1], Buffer.from(process.argv[2], 'base64'))",
    br#"printf "%s" "$1" | base64 -d > "$2""#,
];
/// A provider's adapter may wrap the writer in a shell, and that in another.
const MAX_WRAPPING: usize = 4;
const CONTENT_MARKER: &[u8] = b"[REDACTED:file_content]";

static BY_NAME: LazyLock<Redactor> =
    LazyLock::new(|| Redactor::new(&DlpConfig::default(), Scope::CommandLine));

impl Redactor {
    /// The words of a command line as the audit log may have them, as far as `room` bytes at least.
    /// They are judged together, since an option's value is often a word of its own.
    pub fn redact_argv(&self, argv: &[Vec<u8>], room: usize) -> Vec<Vec<u8>> {
        let contents = if self.is_off() { HashSet::new() } else { file_contents(argv, MAX_WRAPPING) };
        let (mut line, mut words) = (Vec::new(), Vec::new());
        for word in argv {
            // It is cut well past `room`, so that no secret within that is cut out of shape.
            let Some(left) = (room + MAX_HELD).checked_sub(line.len()) else { break };
            let Ok(word) = replace_contents::<Infallible>(word, &contents, |_| Ok(CONTENT_MARKER.to_vec()));
            let kept = &word[..word.len().min(left)];
            words.push(line.len()..line.len() + kept.len());
            line.extend_from_slice(kept);
            line.push(b' ');
        }
        let mut findings = self.findings(&line);
        if !self.is_off() {
            findings
                .extend(BY_NAME.findings(&line).into_iter().filter(|it| !self.config().ignores(&it.kind)));
            findings.sort_by_key(|finding| finding.at.start);
        }
        let script = LazyCell::new(|| script_in(argv));
        let mut findings = findings.iter().peekable();
        let mut redacted = Vec::with_capacity(words.len());
        let mut masked_until = 0;
        for (index, word) in words.into_iter().enumerate() {
            let (mut output, mut done) = (Vec::new(), masked_until.clamp(word.start, word.end));
            while let Some(finding) = findings.next_if(|finding| finding.at.start < word.end) {
                let Range { start, mut end } = finding.at;
                // An option's value runs to the end of its word, whatever spaces or quotes it has.
                let lead = &line[word.start.min(start)..start];
                let follows_option = index > 0 && argv[index - 1].starts_with(b"-") && !lead.contains(&b'=');
                if (follows_option || lead.starts_with(b"-"))
                    && matches!(finding.kind.as_str(), "password" | "secret")
                    && !lead.iter().any(|byte| b" \"?&".contains(byte))
                    && *script != Some(index)
                {
                    end = end.max(word.end);
                }
                if start >= done {
                    output.extend_from_slice(&line[done..start]);
                    output.extend_from_slice(self.marker(&finding.kind, &line[start..end]).as_bytes());
                }
                masked_until = masked_until.max(end);
                done = masked_until.clamp(word.start, word.end);
            }
            output.extend_from_slice(&line[done..word.end]);
            redacted.push(output);
        }
        redacted
    }
}

impl Secrets {
    /// Restores the markers in a command line, and in the content of a file that it writes for an SDK.
    pub fn restore_argv(&self, argv: &mut [Vec<u8>]) -> Result<(), Unrestorable> {
        let (contents, script) = (file_contents(argv, MAX_WRAPPING), script_in(argv));
        for (index, word) in argv.iter_mut().enumerate() {
            let restored = replace_contents(word, &contents, |encoded| {
                let Ok(content) = STANDARD.decode(encoded) else { return Ok(encoded.to_vec()) };
                Ok(STANDARD.encode(self.restore_file(&content)?).into_bytes())
            })?;
            let restored = if script == Some(index) {
                self.restore_in_shell(&restored)
            } else {
                self.restore_bytes(&restored)
            }?;
            if *restored != **word {
                *word = restored.into_owned();
            }
        }
        Ok(())
    }

    /// Restores the markers in what is about to be saved. Here a marker that has lost its id is an error.
    pub fn restore_file<'a>(&self, content: &'a [u8]) -> Result<Cow<'a, [u8]>, Unrestorable> {
        if is_archive(content) {
            return Ok(Cow::Borrowed(content));
        }
        self.check_ids(content)?;
        self.restore_bytes(content)
    }
}

/// Which word is the script of a shell's `-c`.
fn script_in(argv: &[Vec<u8>]) -> Option<usize> {
    let is_shell = |word: &Vec<u8>| {
        let name = word.rsplit(|byte| b"/-".contains(byte)).next().unwrap_or_default();
        matches!(
            name.strip_suffix(b".real").unwrap_or(name),
            b"sh" | b"bash" | b"dash" | b"zsh" | b"ksh" | b"ash"
        )
    };
    let shell = argv.iter().position(is_shell)?;
    let option = (shell + 1..argv.len())
        .find(|&index| matches!(&argv[index][..], [b'-', letters @ ..] if letters.contains(&b'c') && letters.iter().all(u8::is_ascii_alphabetic)))?;
    (option + 1..argv.len()).find(|&index| !argv[index].starts_with(b"-"))
}

fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=".contains(byte)
}

/// The base64 texts that these words decode into files, looking into scripts as far as `depth`.
fn file_contents(words: &[Vec<u8>], depth: usize) -> HashSet<Vec<u8>> {
    let mut contents = HashSet::new();
    for (index, word) in words.iter().enumerate().filter(|(_, word)| memmem::find(word, b"base64").is_some())
    {
        match (&words[..index], &words[index + 1..]) {
            (_, [_, content, ..]) if WRITERS.iter().any(|writer| word.ends_with(writer)) => {
                contents.insert(content.clone());
            }
            ([.., content, pipe], [option, redirect, ..])
                if word == b"base64" && pipe == b"|" && option == b"-d" && redirect.starts_with(b">") =>
            {
                contents.insert(content.clone());
            }
            _ if depth > 0 && word.contains(&b' ') => {
                contents
                    .extend(file_contents(&shlex::bytes::Shlex::new(word).collect::<Vec<_>>(), depth - 1));
            }
            _ => {}
        }
    }
    contents.retain(|content| !content.is_empty() && content.iter().all(is_base64));
    contents
}

fn replace_contents<'a, E>(
    word: &'a [u8],
    contents: &HashSet<Vec<u8>>,
    replace: impl Fn(&[u8]) -> Result<Vec<u8>, E>,
) -> Result<Cow<'a, [u8]>, E> {
    if contents.is_empty() {
        return Ok(Cow::Borrowed(word));
    }
    let mut output = Vec::with_capacity(word.len());
    for run in word.chunk_by(|one, other| is_base64(one) == is_base64(other)) {
        if contents.contains(run) {
            output.extend(replace(run)?);
        } else {
            output.extend_from_slice(run);
        }
    }
    Ok(Cow::Owned(output))
}
