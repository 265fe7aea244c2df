//! `agentsh fetch`: a small HTTP client for policies that redirect curl and wget to `agentsh-fetch`.
//!
//! It is a program like any other in its session, and has no rights of its own.

mod form;
mod options;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use ureq::http::{HeaderMap, Request, Response, Uri};
use ureq::{Agent, Body, ResponseExt};

use self::options::{FetchArgs, FetchOutput};

const NAME: &str = "agentsh-fetch";
const MAX_REDIRECTS: u32 = 20;
const RETRY_DELAY: Duration = Duration::from_secs(1);

const HELP: &str = "\
Usage: agentsh fetch [OPTION...] URL...

As in curl:
  -o FILE  -O  --output-dir DIR  --create-dirs  -i  -I  -w FORMAT  -s  -S  -f  -L  -v
  -X METHOD  -H HEADER  -A AGENT  -e REFERER  -u USER:PASSWORD  --url URL
  -d DATA  --data-raw DATA  --data-binary DATA  --json DATA  -F NAME=TEXT|@FILE|<FILE  --form-string NAME=TEXT
  -m SECONDS  --connect-timeout SECONDS  --retry COUNT  --cacert FILE  -k  --proto =https
As in wget, once --wget, -q, -nv, -P or -O FILE shows that wget is meant:
  -O FILE  -P DIR  -q  -nv  -S  -U AGENT  -T SECONDS  -t COUNT  --header HEADER  --method METHOD
  --post-data DATA  --ca-certificate FILE  --no-check-certificate

Each letter's long form works too. -w knows %{http_code}, %{url_effective}, %{content_type} and
%{size_download}. SSL_CERT_FILE, SSL_CERT_DIR and the proxy variables are honoured.
";

/// Its arguments, if this process was started as `agentsh-fetch` or `agentsh fetch`.
pub fn arguments() -> Option<Vec<OsString>> {
    let mut words = std::env::args_os();
    let is_named = Path::new(&words.next()?).file_name().is_some_and(|name| name == NAME);
    (is_named || words.next()? == "fetch").then(|| words.collect())
}

/// A failure, with the status that curl gives it.
struct FetchError(i32, anyhow::Error);

const USAGE: i32 = 2;
const BAD_URL: i32 = 3;
const HTTP_ERROR: i32 = 22;
const WRITE_ERROR: i32 = 23;

impl From<ureq::Error> for FetchError {
    fn from(error: ureq::Error) -> Self {
        let status = match &error {
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => BAD_URL,
            ureq::Error::HostNotFound => 6,
            ureq::Error::Timeout(_) => 28,
            ureq::Error::TooManyRedirects => 47,
            ureq::Error::Rustls(_) | ureq::Error::Tls(_) => 60,
            ureq::Error::Io(cause) if cause.get_ref().is_some_and(|it| it.is::<rustls::Error>()) => 60,
            ureq::Error::Io(cause) if cause.to_string().contains("lookup address") => 6,
            _ => 7,
        };
        Self(status, anyhow!("{error}"))
    }
}

pub fn main(arguments: Vec<OsString>) -> i32 {
    let complain = |error: anyhow::Error| drop(writeln!(io::stderr(), "{NAME}: {error:#}"));
    let (options, agent) = match prepare(arguments) {
        Ok(Some(ready)) => ready,
        Ok(None) => return 0,
        Err(error) => {
            complain(error);
            return USAGE;
        }
    };
    let mut status = 0;
    for (index, url) in options.urls.iter().enumerate() {
        let usual = if options.is_wget { FetchOutput::Remote } else { FetchOutput::Stdout };
        if let Err(FetchError(code, error)) =
            fetch(&agent, &options, url, options.targets.get(index).unwrap_or(&usual))
        {
            status = code;
            if !options.is_silent || options.shows_errors {
                complain(error);
            }
        }
    }
    status
}

/// `None` if there is nothing to fetch.
fn prepare(arguments: Vec<OsString>) -> Result<Option<(FetchArgs, Agent)>> {
    let text = |word: OsString| word.into_string().map_err(|word| anyhow!("{} is not UTF-8", word.display()));
    let options = FetchArgs::parse(arguments.into_iter().map(text).collect::<Result<_>>()?)?;
    if options.wants_help || options.wants_version {
        let version = format!("{NAME} {}\n", env!("CARGO_PKG_VERSION"));
        io::stdout().write_all(if options.wants_help { HELP } else { &version }.as_bytes())?;
        return Ok(None);
    }
    if options.urls.is_empty() {
        bail!("no URL was given");
    }
    if options.is_wget && options.urls.len() > 1 && !options.targets.is_empty() {
        bail!("-O FILE takes one URL");
    }
    report(&options, &[""; 4].map(str::to_owned))?;
    let agent = agent(&options)?;
    Ok(Some((options, agent)))
}

fn agent(options: &FetchArgs) -> Result<Agent> {
    let roots = match &options.certificates {
        Some(file) => {
            let found = rustls_native_certs::load_certs_from_paths(Some(file), None);
            found.errors.into_iter().next().map_or(Ok(found.certs), Err)?
        }
        None => rustls_native_certs::load_native_certs().certs,
    };
    let config =
        agentsh_base::http::settings((!options.is_insecure).then(|| agentsh_base::http::roots(&roots)))
            .http_status_as_error(false)
            .allow_non_standard_methods(true)
            .https_only(options.https_only)
            .max_redirects(if options.follows { MAX_REDIRECTS } else { 0 })
            .timeout_global(options.time_limit)
            .timeout_connect(options.connect_limit)
            .user_agent(format!("{NAME}/{}", env!("CARGO_PKG_VERSION")));
    Ok(config.build().into())
}

fn send(agent: &Agent, options: &FetchArgs, url: &Uri) -> Result<Response<Body>, ureq::Error> {
    let implied = match options {
        FetchArgs { head_only: true, .. } => "HEAD",
        FetchArgs { body: Some(_), .. } => "POST",
        _ => "GET",
    };
    let mut request = Request::builder().method(options.method.as_deref().unwrap_or(implied)).uri(url);
    let kind = if options.is_json { "application/json" } else { "application/x-www-form-urlencoded" };
    let usual =
        [options.body.as_ref().map(|_| ("content-type", kind)), options.is_json.then_some(("accept", kind))];
    for (name, value) in usual.into_iter().flatten() {
        if options.headers.iter().all(|(given, _)| given != name) {
            request = request.header(name, value);
        }
    }
    for (name, value) in options.headers.iter().filter(|(_, value)| !value.is_empty()) {
        request = request.header(name, value);
    }
    if let Some((method, headers)) =
        request.method_ref().zip(request.headers_ref()).filter(|_| options.is_verbose)
    {
        let (path, host) =
            (url.path_and_query().map_or("/", |it| it.as_str()), url.host().unwrap_or_default());
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        trace('>', &format!("{method} {path} HTTP/1.1\n> host: {host}{port}"), headers);
    }
    let response = match &options.body {
        Some(body) => agent.run(request.body(body.as_slice())?),
        None => agent.run(request.body(())?),
    }?;
    if options.is_verbose {
        trace('<', &format!("{:?} {}", response.version(), response.status()), response.headers());
    }
    Ok(response)
}

/// Shows a request's or a response's head on stderr.
fn trace(mark: char, first: &str, headers: &HeaderMap) {
    let lines = headers
        .iter()
        .map(|(name, value)| format!("{mark} {name}: {}\n", String::from_utf8_lossy(value.as_bytes())));
    let _ = writeln!(io::stderr(), "{mark} {first}\n{}{mark}", lines.collect::<String>());
}

fn fetch(agent: &Agent, options: &FetchArgs, url: &str, target: &FetchOutput) -> Result<(), FetchError> {
    let spelled = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let url = spelled.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")));
    let url = url.ok_or_else(|| FetchError(BAD_URL, anyhow!("{spelled} is not an http or https URL")))?;
    let file = file(options, &url, target).map_err(|error| FetchError(WRITE_ERROR, error))?;

    let mut outcome = send(agent, options, &url);
    for _ in 0..options.retries {
        let may_pass = match &outcome {
            Ok(response) => matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504),
            Err(error) => matches!(error, ureq::Error::Timeout(_)),
        };
        if !may_pass {
            break;
        }
        std::thread::sleep(RETRY_DELAY);
        outcome = send(agent, options, &url);
    }
    let mut response = outcome?;
    let status = response.status();
    let has_failed = options.fails && status.as_u16() >= 400;
    let size = if has_failed { Ok(0) } else { save(options, &mut response, file.as_deref()) };

    let kind = response.headers().get("content-type").and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let values =
        [status.as_str().to_owned(), response.get_uri().to_string(), kind.to_owned(), size?.to_string()];
    let report = report(options, &values).map_err(|error| FetchError(USAGE, error))?;
    let mut stdout = io::stdout();
    stdout
        .write_all(report.as_bytes())
        .and_then(|()| stdout.flush())
        .map_err(|cause| FetchError(WRITE_ERROR, cause.into()))?;
    if has_failed { Err(FetchError(HTTP_ERROR, anyhow!("the server answered {status}"))) } else { Ok(()) }
}

/// `None` for stdout.
fn file(options: &FetchArgs, url: &Uri, target: &FetchOutput) -> Result<Option<PathBuf>> {
    Ok(Some(match (target, url.path().rsplit('/').next().unwrap_or_default()) {
        (FetchOutput::Stdout, _) => return Ok(None),
        (FetchOutput::File(name), _) if options.is_wget => name.clone(),
        (FetchOutput::File(name), _) => options.folder.join(name),
        (FetchOutput::Remote, "" | "." | "..") if !options.is_wget => {
            bail!("{url} does not end in a file name")
        }
        (FetchOutput::Remote, name) => {
            let first =
                options.folder.join(if matches!(name, "" | "." | "..") { "index.html" } else { name });
            // wget keeps what is there, and numbers the new file.
            let numbered = (1..).map(|number: u64| first.with_added_extension(number.to_string()));
            let mut names = [first.clone()].into_iter().chain(numbered);
            names.find(|name| !options.is_wget || !name.exists()).unwrap_or(first.clone())
        }
    }))
}

fn save(options: &FetchArgs, response: &mut Response<Body>, file: Option<&Path>) -> Result<u64, FetchError> {
    let name = file.map_or("the output".into(), Path::to_string_lossy);
    let unwritable = |cause: io::Error| FetchError(WRITE_ERROR, anyhow!("cannot write {name}: {cause}"));
    let mut sink: Box<dyn Write> = match file {
        Some(file) => {
            let folder = file
                .parent()
                .filter(|_| options.creates_folders || (options.is_wget && options.targets.is_empty()));
            folder.map_or(Ok(()), std::fs::create_dir_all).map_err(unwritable)?;
            Box::new(std::fs::File::create(file).map_err(unwritable)?)
        }
        None => Box::new(io::stdout()),
    };
    if options.shows_head {
        let mut head = format!("{:?} {}\r\n", response.version(), response.status()).into_bytes();
        for (name, value) in response.headers() {
            head.extend([name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"].concat());
        }
        sink.write_all(&[head, b"\r\n".to_vec()].concat()).map_err(unwritable)?;
    }
    let (mut body, mut buffer, mut size) = (response.body_mut().as_reader(), vec![0; 64 << 10], 0);
    loop {
        match io::Read::read(&mut body, &mut buffer) {
            Ok(0) => return Ok(size),
            Ok(count) => {
                sink.write_all(&buffer[..count]).and_then(|()| sink.flush()).map_err(unwritable)?;
                size += count as u64;
            }
            Err(cause) => {
                return Err(match ureq::Error::from(cause) {
                    late @ ureq::Error::Timeout(_) => late.into(),
                    other => FetchError(18, anyhow!("the transfer broke off: {other}")),
                });
            }
        }
    }
}

/// What `--write-out` asks for, given the status, the last URL, the content type and the size.
fn report(options: &FetchArgs, values: &[String; 4]) -> Result<String> {
    const NAMES: [&str; 4] = ["http_code", "url_effective", "content_type", "size_download"];
    let format = options.report.as_deref().unwrap_or_default().replace("%{response_code}", "%{http_code}");
    let format = format.replace("\\n", "\n").replace("\\t", "\t").replace("\\r", "\r");
    let mut parts = format.split("%{");
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = part.split_once('}').unwrap_or((part, ""));
        let index = NAMES.iter().position(|known| *known == name);
        text += &values[index.with_context(|| format!("--write-out does not support %{{{name}}}"))?];
        text += rest;
    }
    Ok(text)
}
