//! Looks for secrets in the requests that the proxy can read. A request is never altered: it passes as
//! it is, or is refused by name.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::sync::Arc;

use agentsh_dlp::{Detection, Outbound, Redactor, Secrets, Stream};
use agentsh_policy::network::percent_decode;
use agentsh_policy::{Decision, Rule};
use bytes::Bytes;
use http_body_util::{BodyExt, Either};
use hyper::body::Body as _;
use hyper::header::{CONTENT_TYPE, EXPECT, HOST, HeaderValue, LOCATION};
use hyper::{HeaderMap, Request, Response, Uri};
use parking_lot::Mutex;

use super::body::{self, Body, BodyFilter};
use super::plan::{DialError, Plan};
use crate::listeners::Flow;
use crate::model::content::Coding;
use crate::recent::Recent;

const RULE: &str = "dlp-outbound";
/// A body up to this size is read whole, so that a refusal sends nothing.
const MAX_BUFFERED: u64 = 256 << 10;
/// How much of a reply is searched for the tokens that it issues.
const MAX_REPLY_BYTES: usize = 64 << 10;
/// A reply in many small pieces is searched from its start for each, up to this many bytes in all.
const MAX_REPLY_WORK: usize = 1 << 20;

/// How a client logs in to the host that it is allowed to reach. A secret here is where it belongs.
const LOGIN_HEADERS: [&str; 16] = [
    "authorization",
    "proxy-authorization",
    "cookie",
    "api-key",
    "job-token",
    "private-token",
    "x-amz-security-token",
    "x-api-key",
    "x-auth-token",
    "x-csrf-token",
    "x-csrftoken",
    "x-goog-api-key",
    "x-jfrog-art-api",
    "x-nuget-apikey",
    "x-vault-token",
    "x-xsrf-token",
];

/// Holds the refusal, if a body was stopped on its way.
pub(crate) type BodyRefusal = Arc<Mutex<Option<Rule>>>;

/// One session's.
pub struct Scanner {
    action: Outbound,
    secrets: Arc<Secrets>,
    issued: Arc<Issued>,
}

/// What servers have sent to the session, as keyed hashes: each token with its host, and the URLs that
/// they have redirected to. Those of downloads are often signed, for another host.
#[derive(Default)]
struct Issued {
    hashes: Mutex<Recent<u64, ()>>,
    hasher: RandomState,
}

/// In place of a host, for what may be sent to any.
const ANY_HOST: &str = "";

impl Issued {
    fn add(&self, host: &str, text: &[u8]) {
        self.hashes.lock().insert(self.hasher.hash_one((host, text)), ());
    }

    fn add_tokens(&self, redactor: &Redactor, host: &str, text: &[u8]) {
        let tokens = redactor.findings(text).into_iter().filter(|finding| !finding.is_generic);
        tokens.for_each(|finding| self.add(host, &text[finding.at]));
    }

    fn has(&self, host: &str, text: &[u8]) -> bool {
        self.hashes.lock().get(&self.hasher.hash_one((host, text))).is_some()
    }
}

impl Scanner {
    pub fn new(action: Outbound, secrets: Arc<Secrets>) -> Self {
        Self { action, secrets, issued: Arc::default() }
    }

    pub(crate) fn remember_redirect(&self, headers: &HeaderMap) {
        let location = headers.get(LOCATION).and_then(|value| Uri::try_from(value.as_bytes()).ok());
        if let Some(path) = location.as_ref().and_then(Uri::path_and_query) {
            self.issued.add(ANY_HOST, path.as_str().as_bytes());
        }
    }

    /// Passes a reply on unchanged, and remembers the tokens that it gives the session to send back.
    pub(crate) fn watch(&self, response: Response<Body>, plan: &Plan) -> Response<Body> {
        let headers = response.headers();
        if self.action != Outbound::Redact {
            return response;
        }
        let (issued, redactor, host) =
            (Arc::clone(&self.issued), self.secrets.current(), plan.target.host.to_string());
        headers.values().for_each(|value| issued.add_tokens(&redactor, &host, value.as_bytes()));
        if response.body().is_end_stream() {
            return response;
        }
        let encoding = Coding::of(headers).ok();
        let (mut seen, mut work) = (Vec::new(), 0);
        let read = move |frame: hyper::body::Frame<Bytes>| {
            if let Some(data) =
                frame.data_ref().filter(|_| seen.len() < MAX_REPLY_BYTES && work < MAX_REPLY_WORK)
            {
                seen.extend_from_slice(&data[..data.len().min(MAX_REPLY_BYTES - seen.len())]);
                let text = unpack(&seen, encoding);
                work += seen.len().max(text.len());
                issued.add_tokens(&redactor, &host, &text);
            }
            frame
        };
        response.map(|body| Either::Right(body.map_frame(read).map_err(io::Error::other).boxed_unsync()))
    }

    /// The request, if it may be sent. A long body is scanned as it goes.
    pub(crate) async fn screen(
        &self,
        request: Request<Body>,
        caller: &Flow,
        plan: &Arc<Plan>,
    ) -> Result<(Request<Body>, Option<BodyRefusal>), DialError> {
        let search = SecretSearch {
            action: self.action,
            redactor: self.secrets.current(),
            issued: Arc::clone(&self.issued),
            host: plan.target.host.to_string(),
            caller: caller.clone(),
            plan: Arc::clone(plan),
        };
        let url = request.uri().path_and_query().map_or("", |path| path.as_str()).as_bytes();
        // An escape in a secret, or just before it, hides it from the first look.
        let parts = url.split(|byte| b"?&".contains(byte)).filter(|part| part.contains(&b'%'));
        let mut kinds = Kinds::default();
        search.text(url, &mut kinds);
        parts.for_each(|part| search.text(&percent_decode(part), &mut kinds));
        if !self.issued.has(ANY_HOST, url) {
            search.report("its URL", &kinds)?;
        }
        search.headers(request.headers())?;
        if request.body().is_end_stream() {
            return Ok((request, None));
        }

        let (mut head, incoming) = request.into_parts();
        if incoming.size_hint().exact().is_none_or(|length| length > MAX_BUFFERED) {
            let filter = BodySearch::new(search, &head.headers);
            let stopped = Arc::clone(&filter.stopped);
            return Ok((Request::from_parts(head, body::filtered(incoming, filter)), Some(stopped)));
        }
        let (content, mut kinds) =
            (incoming.collect().await.map_err(DialError::other)?.to_bytes(), Kinds::default());
        search.text(&content, &mut kinds);
        search.report("its body", &kinds)?;
        head.headers.remove(EXPECT);
        Ok((Request::from_parts(head, body::whole(content)), None))
    }
}

/// As much of a body as its beginning gives.
fn unpack(bytes: &[u8], encoding: Option<Coding>) -> Vec<u8> {
    let reader: Box<dyn Read + '_> = match encoding {
        Some(Coding::Gzip) => Box::new(flate2::read::GzDecoder::new(bytes)),
        Some(Coding::Deflate) => Box::new(flate2::read::ZlibDecoder::new(bytes)),
        _ => Box::new(bytes),
    };
    let mut text = Vec::new();
    // The rest is still to come, so an error is usual.
    let _ = reader.take(MAX_REPLY_BYTES as u64).read_to_end(&mut text);
    text
}

/// The kinds of secret in one part of a request.
#[derive(Default)]
struct Kinds {
    refused: BTreeSet<String>,
    passed: BTreeSet<String>,
}

struct SecretSearch {
    action: Outbound,
    redactor: Arc<Redactor>,
    issued: Arc<Issued>,
    host: String,
    caller: Flow,
    plan: Arc<Plan>,
}

impl SecretSearch {
    fn sort(&self, finding: Detection, value: &[u8], kinds: &mut Kinds) {
        let belongs =
            || finding.is_generic || finding.is_vendor(&self.host) || self.issued.has(&self.host, value);
        let passes = match self.action {
            Outbound::Redact => !finding.is_known && belongs(),
            Outbound::Deny => false,
            Outbound::Audit => true,
        };
        if passes { &mut kinds.passed } else { &mut kinds.refused }.insert(finding.kind);
    }

    fn text(&self, text: &[u8], kinds: &mut Kinds) {
        for finding in self.redactor.findings(text) {
            let value = &text[finding.at.clone()];
            self.sort(finding, value, kinds);
        }
    }

    fn headers(&self, headers: &HeaderMap) -> Result<(), DialError> {
        let mut kinds = Kinds::default();
        for (_, value) in
            headers.iter().filter(|&(name, _)| name != HOST && !LOGIN_HEADERS.contains(&name.as_str()))
        {
            self.text(value.as_bytes(), &mut kinds);
        }
        self.report("a header", &kinds)
    }

    fn report(&self, place: &str, Kinds { refused, passed }: &Kinds) -> Result<(), DialError> {
        let rule = |decision, kinds: &BTreeSet<String>, outcome: &str| {
            let kinds = kinds.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
            Rule::built_in(
                RULE,
                decision,
                &format!("The request has a secret ({kinds}) in {place}. {outcome}"),
            )
        };
        if !refused.is_empty() {
            let advice = "Take it out, or if this host should have it, give its network rule `scan: false`.";
            return Err(self.plan.refuse(&self.caller, rule(Decision::Deny, refused, advice)));
        }
        if !passed.is_empty() {
            self.plan.note(&self.caller, &rule(Decision::Audit, passed, "It was sent as it is."));
        }
        Ok(())
    }
}

struct BodySearch {
    search: SecretSearch,
    /// Holds back what may be the start of a secret. It has no known values: a session that saw what is
    /// held back could guess one byte by byte.
    patterns: Stream,
    /// Finds those, and holds nothing back.
    known: Option<Stream>,
    /// The client may be waiting for an answer to what it has sent so far, or nothing is ever refused.
    is_prompt: bool,
    kinds: Kinds,
    /// How many of the kinds that pass have been logged.
    reported: usize,
    stopped: BodyRefusal,
}

impl BodySearch {
    fn new(search: SecretSearch, headers: &HeaderMap) -> Self {
        let kind = headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        Self {
            patterns: Stream::new(Arc::new(search.redactor.without_known())),
            known: search.redactor.has_known().then(|| Stream::new(Arc::clone(&search.redactor))),
            is_prompt: search.action == Outbound::Audit
                || kind.starts_with(b"application/grpc")
                || kind.starts_with(b"application/connect+"),
            kinds: Kinds::default(),
            reported: 0,
            stopped: BodyRefusal::default(),
            search,
        }
    }

    fn stop(&self, failure: DialError) -> io::Error {
        if let DialError::Refused(rule) = &failure {
            *self.stopped.lock() = Some(Rule::clone(rule));
        }
        failure.into()
    }

    /// With `None`, ends the body.
    fn pass(&mut self, input: Option<&[u8]>, output: &mut Vec<u8>) -> Result<(), DialError> {
        let Self { search, kinds, .. } = self;
        let mut settled = Vec::new();
        if let Some(known) = &mut self.known {
            known.inspect(input, &mut settled, |finding, value| {
                if finding.is_known {
                    search.sort(finding, value, kinds);
                }
            });
            settled.clear();
        }
        self.patterns.inspect(input, &mut settled, |finding, value| search.sort(finding, value, kinds));
        if !kinds.refused.is_empty() || kinds.passed.len() > self.reported {
            self.reported = kinds.passed.len();
            search.report("its body", kinds)?;
        }
        output.extend_from_slice(if self.is_prompt { input.unwrap_or_default() } else { &settled });
        Ok(())
    }
}

impl BodyFilter for BodySearch {
    fn push(&mut self, input: &mut Bytes, output: &mut Vec<u8>) -> io::Result<()> {
        self.pass(Some(&std::mem::take(input)), output).map_err(|failure| self.stop(failure))
    }

    fn finish(&mut self, output: &mut Vec<u8>, trailers: Option<&mut HeaderMap>) -> io::Result<()> {
        let passed = self.pass(None, output);
        let passed = passed.and_then(|()| trailers.map_or(Ok(()), |trailers| self.search.headers(trailers)));
        passed.map_err(|failure| self.stop(failure))
    }
}
