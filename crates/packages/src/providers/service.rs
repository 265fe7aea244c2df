//! A JSON service, with its deadline, its errors and its cache.

use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, InvalidData, UnexpectedEof};
use std::io::Read;
use std::panic::resume_unwind;
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::Response;
use ureq::{Agent, Body, Error};

use super::cache::Cache;
use crate::ProviderError;
use crate::config::Remote;

/// A host with no way out may drop packets, and then this is what an install waits.
const REACH_TIMEOUT: Duration = Duration::from_secs(2);
/// For so long after such a wait, the service is not tried again.
const SILENCE: Duration = Duration::from_secs(120);
const SILENCE_KEY: &str = "unreachable";
const LONGEST_RETRY_WAIT: Duration = Duration::from_secs(2);
const MAX_REPLY_BYTES: u64 = 64 << 20;
const REQUESTS_AT_ONCE: usize = 8;
/// No honest answer has more.
pub const MAX_PAGES: usize = 100;

pub struct JsonService {
    remote: Remote,
    pub cache: Cache,
    agent: OnceLock<Agent>,
}

/// The requests for one check, which share a deadline.
pub struct ServiceCalls<'a> {
    service: &'a JsonService,
    deadline: Instant,
}

impl JsonService {
    pub fn new(name: &str, remote: Remote, cache_dir: &Path, ttl: Duration) -> Self {
        Self { cache: Cache::new(cache_dir, name, &remote.url, ttl), remote, agent: OnceLock::new() }
    }

    pub fn calls(&self) -> ServiceCalls<'_> {
        ServiceCalls { service: self, deadline: Instant::now() + self.remote.timeout }
    }
}

/// Makes `text` one segment of a path.
pub fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, if text == ".." { NON_ALPHANUMERIC } else { RESERVED }).to_string()
}

/// The answers are in the order of the items.
pub fn in_parallel<I: Sync, T: Send>(items: &[I], ask: impl Fn(&I) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let shares = items.chunks(items.len().div_ceil(REQUESTS_AT_ONCE).max(1));
        let workers: Vec<_> =
            shares.map(|share| scope.spawn(|| share.iter().map(&ask).collect::<Vec<_>>())).collect();
        let finish = |worker: std::thread::ScopedJoinHandle<'_, _>| worker.join();
        workers.into_iter().flat_map(|it| finish(it).unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

impl ServiceCalls<'_> {
    /// Posts `body`, or with none, gets.
    pub fn call<T: DeserializeOwned>(&self, path: &str, body: Option<&Value>) -> Result<T, ProviderError> {
        let began = self.begin()?;
        let mut outcome = self.send(path, body);
        if let Ok((429 | 500 | 502..=504, Some(wait), _)) = outcome
            && wait <= LONGEST_RETRY_WAIT
            && Instant::now() + wait < self.deadline
        {
            std::thread::sleep(wait);
            outcome = self.send(path, body);
        }
        match outcome {
            Ok((200, _, reply)) => serde_json::from_slice(&reply).map_err(|_| ProviderError::InvalidAnswer),
            Ok((429, ..)) => Err(ProviderError::RateLimited),
            Ok((status, _, reply)) => {
                let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
                let message = reply["message"].as_str().unwrap_or_default();
                Err(ProviderError::Status(status, format!(" {message}")))
            }
            Err(error) => Err(self.explain(error, began)),
        }
    }

    /// Gets a file as it streams in. Reading fails past `limit` bytes.
    pub fn open(&self, path: &str, limit: u64) -> Result<impl Read + use<>, ProviderError> {
        let began = self.begin()?;
        let reply = self.request(path, None).map_err(|error| self.explain(error, began))?;
        match reply.status().as_u16() {
            200 => Ok(reply.into_body().into_with_config().limit(limit).reader()),
            status => Err(ProviderError::Status(status, String::new())),
        }
    }

    pub fn is_late(&self) -> bool {
        Instant::now() > self.deadline
    }

    fn begin(&self) -> Result<Instant, ProviderError> {
        let cache = &self.service.cache;
        let silence = cache.get_within::<()>(SILENCE_KEY, SILENCE.min(cache.ttl));
        silence.map_or(Ok(Instant::now()), |()| Err(ProviderError::Unreachable))
    }

    fn explain(&self, error: Error, began: Instant) -> ProviderError {
        match error {
            Error::Timeout(ureq::Timeout::Global) => ProviderError::Late,
            Error::Io(cause) if cause.kind() == InvalidData => ProviderError::Transport(cause.to_string()),
            // It was reached, so the next check should try it again.
            Error::Io(cause)
                if [ConnectionReset, ConnectionAborted, BrokenPipe, UnexpectedEof]
                    .contains(&cause.kind()) =>
            {
                ProviderError::HungUp
            }
            Error::Timeout(_) | Error::Io(_) | Error::HostNotFound | Error::ConnectionFailed => {
                if began.elapsed() >= REACH_TIMEOUT / 2 {
                    self.service.cache.put([(SILENCE_KEY.to_owned(), ())]);
                }
                ProviderError::Unreachable
            }
            cause => ProviderError::Transport(cause.to_string()),
        }
    }

    /// The status, how long to wait before trying again if that is known, and the body.
    fn send(&self, path: &str, body: Option<&Value>) -> Result<(u16, Option<Duration>, Vec<u8>), Error> {
        let mut reply = self.request(path, body)?;
        let wait = match reply.headers().get("retry-after") {
            Some(seconds) => seconds.to_str().ok().and_then(|it| it.parse().ok()).map(Duration::from_secs),
            None => Some(Duration::from_millis(200)),
        };
        Ok((
            reply.status().as_u16(),
            wait,
            reply.body_mut().with_config().limit(MAX_REPLY_BYTES).read_to_vec()?,
        ))
    }

    fn request(&self, path: &str, body: Option<&Value>) -> Result<Response<Body>, Error> {
        let JsonService { remote, agent, .. } = self.service;
        let agent = agent.get_or_init(|| agentsh_base::http::client(remote.timeout));
        let left = self
            .deadline
            .checked_duration_since(Instant::now())
            .ok_or(Error::Timeout(ureq::Timeout::Global))?;
        let request = ureq::http::Request::builder()
            .method(if body.is_some() { "POST" } else { "GET" })
            .uri(format!("{}{path}", remote.url))
            .header("content-type", "application/json")
            .body(body.map(Value::to_string).unwrap_or_default())?;
        let request = agent
            .configure_request(request)
            .timeout_global(Some(left))
            .timeout_resolve(Some(REACH_TIMEOUT))
            .timeout_connect(Some(REACH_TIMEOUT))
            .http_status_as_error(false)
            .build();
        if body.is_some() { agent.run(request) } else { agent.run(request.map(drop)) }
    }
}
