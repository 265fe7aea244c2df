//! The options of curl and wget that `agentsh fetch` knows.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::form::{self, FormPart};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FetchOutput {
    Stdout,
    File(PathBuf),
    /// Named after the URL's last part.
    Remote,
}

#[derive(Debug, Default)]
pub struct FetchArgs {
    pub urls: Vec<String>,
    /// One for each URL, in order. The rest go to stdout, or as wget has it.
    pub targets: Vec<FetchOutput>,
    pub is_wget: bool,
    pub folder: PathBuf,
    pub creates_folders: bool,
    pub method: Option<String>,
    pub headers: Vec<(String, String)>,
    pub body: Option<Vec<u8>>,
    form: Vec<FormPart>,
    pub is_json: bool,
    pub is_verbose: bool,
    pub follows: bool,
    pub fails: bool,
    pub shows_head: bool,
    pub head_only: bool,
    pub is_silent: bool,
    pub shows_errors: bool,
    pub is_insecure: bool,
    pub https_only: bool,
    pub certificates: Option<PathBuf>,
    pub time_limit: Option<Duration>,
    pub connect_limit: Option<Duration>,
    pub retries: u32,
    pub report: Option<String>,
    pub wants_help: bool,
    pub wants_version: bool,
}

/// A redirect need not say which program was meant, but these options and `-O FILE` do.
fn is_wget(words: &[String]) -> bool {
    const OWN: [&str; 10] = [
        "--wget",
        "-q",
        "-nv",
        "-P",
        "--quiet",
        "--no-verbose",
        "--output-document",
        "--directory-prefix",
        "--no-check-certificate",
        "--tries",
    ];
    let is_own = |word: &String| {
        OWN.contains(&word.split('=').next().unwrap_or_default()) || word.starts_with("-qO") || word == "-O-"
    };
    let names_file = |pair: &[String]| {
        pair[0] == "-O" && (pair[1] == "-" || !pair[1].starts_with('-')) && !pair[1].contains("://")
    };
    words.iter().any(is_own)
        || (words.windows(2).any(names_file) && words.iter().any(|word| word.contains("://")))
}

pub fn read(name: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = if name == "-" {
        std::io::stdin().read_to_end(&mut bytes).map(|_| bytes)
    } else {
        std::fs::read(name)
    };
    read.with_context(|| format!("cannot read {name}"))
}

fn seconds(text: &str) -> Result<Option<Duration>> {
    let limit = text
        .parse()
        .ok()
        .filter(|&count: &f64| count < 1e9)
        .and_then(|count| Duration::try_from_secs_f64(count).ok());
    Ok(Some(limit.with_context(|| format!("`{text}` is not a number of seconds"))?)
        .filter(|limit| !limit.is_zero()))
}

fn target(name: String) -> FetchOutput {
    if name == "-" { FetchOutput::Stdout } else { FetchOutput::File(name.into()) }
}

impl FetchArgs {
    pub fn parse(words: Vec<String>) -> Result<Self> {
        let is_wget = is_wget(&words);
        let mut options = Self { is_wget, follows: is_wget, fails: is_wget, ..Self::default() };
        let mut words = words.into_iter();
        while let Some(word) = words.next() {
            if word == "--" {
                options.urls.extend(words.by_ref());
            } else if word.starts_with("--") || word == "-nv" {
                let (name, mut attached) =
                    word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
                options.apply(name, &mut || attached.take().map(str::to_owned).or_else(|| words.next()))?;
                if attached.is_some() {
                    bail!("the option {name} takes no value");
                }
            } else if let Some(letters) = word.strip_prefix('-').filter(|letters| !letters.is_empty()) {
                let mut letters = letters.chars();
                while let Some(letter) = letters.next() {
                    options.apply(&format!("-{letter}"), &mut || {
                        Some(letters.by_ref().collect::<String>())
                            .filter(|rest| !rest.is_empty())
                            .or_else(|| words.next())
                    })?;
                }
            } else {
                options.urls.push(word);
            }
        }
        if !options.form.is_empty() {
            let (kind, body) = form::encode(&options.form);
            if options.body.replace(body).is_some() {
                bail!("a request cannot have both a form and data");
            }
            options.headers.retain(|(name, _)| name != "content-type");
            options.headers.push(("content-type".to_owned(), kind));
        }
        Ok(options)
    }

    fn apply(&mut self, name: &str, next: &mut dyn FnMut() -> Option<String>) -> Result<()> {
        let mut value = || next().with_context(|| format!("the option {name} needs a value"));
        let count = |text: String| text.parse::<u32>().with_context(|| format!("`{text}` is not a count"));
        match (name, self.is_wget) {
            ("-h" | "--help", _) => self.wants_help = true,
            ("-V" | "--version", _) => self.wants_version = true,
            // The session audits every connection. Nothing here shows progress, asks for compression,
            // reads patterns in a URL or speaks a TLS before 1.2.
            ("--audit" | "--compressed" | "--no-progress-meter" | "--progress-bar" | "--tlsv1.2", _)
            | ("-#" | "-g" | "--globoff" | "--http1.1", false)
            | ("--wget" | "-nv" | "--no-verbose" | "-v" | "--verbose" | "--show-progress", true) => {}
            ("-v" | "--verbose", false) | ("-S" | "--server-response", true) => self.is_verbose = true,
            ("-F" | "--form" | "--form-string", false) => {
                self.form.push(FormPart::parse(&value()?, name == "--form-string")?)
            }
            ("--header", _) | ("-H", false) => {
                let line = value()?;
                let (name, value) =
                    line.split_once(':').with_context(|| format!("the header `{line}` has no colon"))?;
                self.headers.push((name.trim().to_ascii_lowercase(), value.trim().to_owned()));
            }
            ("--user-agent", _) | ("-A", false) | ("-U", true) => {
                self.headers.push(("user-agent".to_owned(), value()?))
            }
            ("--referer", _) | ("-e", false) => self.headers.push(("referer".to_owned(), value()?)),
            ("--connect-timeout", _) => self.connect_limit = seconds(&value()?)?,
            ("--output-dir", false) | ("-P" | "--directory-prefix", true) => self.folder = value()?.into(),
            ("--cacert", false) | ("--ca-certificate", true) => self.certificates = Some(value()?.into()),
            ("-k" | "--insecure", false) | ("--no-check-certificate", true) => self.is_insecure = true,
            ("-s" | "--silent", false) | ("-q" | "--quiet", true) => self.is_silent = true,
            ("-X" | "--request", false) | ("--method", true) => self.method = Some(value()?),
            ("-o" | "--output", false) | ("-O" | "--output-document", true) => {
                self.targets.push(target(value()?))
            }
            ("--data-raw", false) | ("--post-data", true) => self.add_data(value()?.into_bytes()),
            ("-T" | "--timeout", true) => self.connect_limit = seconds(&value()?)?,
            ("-t" | "--tries", true) => self.retries = count(value()?)?.saturating_sub(1),
            ("-m" | "--max-time", false) => self.time_limit = seconds(&value()?)?,
            ("--retry", false) => self.retries = count(value()?)?,
            ("--url", false) => self.urls.push(value()?),
            ("-O" | "--remote-name", false) => self.targets.push(FetchOutput::Remote),
            ("--create-dirs", false) => self.creates_folders = true,
            ("-L" | "--location", false) => self.follows = true,
            ("-f" | "--fail", false) => self.fails = true,
            ("-S" | "--show-error", false) => self.shows_errors = true,
            ("-i" | "--include", false) => self.shows_head = true,
            ("-I" | "--head", false) => (self.shows_head, self.head_only) = (true, true),
            ("-w" | "--write-out", false) => self.report = Some(value()?),
            ("--proto", false) => match value()?.as_str() {
                "=https" => self.https_only = true,
                other => bail!("the option --proto can only be `=https`, not `{other}`"),
            },
            ("-u" | "--user", false) => {
                let credentials = BASE64_STANDARD.encode(value()?);
                self.headers.push(("authorization".to_owned(), format!("Basic {credentials}")));
            }
            ("-d" | "--data" | "--data-binary" | "--json", false) => {
                let given = value()?;
                let mut data =
                    given.strip_prefix('@').map_or_else(|| Ok(given.clone().into_bytes()), read)?;
                if given.starts_with('@') && matches!(name, "-d" | "--data") {
                    data.retain(|byte| !b"\r\n".contains(byte));
                }
                self.is_json |= name == "--json";
                self.add_data(data);
            }
            _ => bail!("the option {name} is not supported; `agentsh fetch --help` lists those that are"),
        }
        Ok(())
    }

    fn add_data(&mut self, data: Vec<u8>) {
        let separator: &[u8] = if self.is_json { b"" } else { b"&" };
        self.body =
            Some(self.body.take().map_or(data.clone(), |earlier| [&earlier, separator, &data].concat()));
    }
}
