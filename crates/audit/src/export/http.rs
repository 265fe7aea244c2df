//! What the network sinks share: the client, the cursor file, and pauses that a receiver asks for.

use std::io::Read;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use ureq::Agent;
use ureq::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use ureq::tls::{Certificate, PemItem};

use super::follow::{Cursor, Delivered, Sink};
use super::settings::{SinkEndpoint, cursor_folder};
use super::{Error, FORMAT_VERSION};
use crate::files::make_folder;
use crate::{Event, EventStore, StoredEvent};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
const MAX_REPLY_BYTES: u64 = 64 << 10;

pub enum SinkReply {
    Taken,
    /// This many are refused for good, for this reason, and the rest are taken.
    Refused(u64, String),
    /// The batch is kept, and sent again after the usual backoff.
    Retry,
    /// The batch is kept, but only a change of config can help, so it waits this long.
    Hold(Duration),
}

pub trait SinkProtocol: Send {
    const NAME: &'static str;
    fn content_type(&self) -> &'static str {
        "application/json"
    }
    fn encode(&self, events: &[StoredEvent]) -> Vec<u8>;
    /// No status of an unknown server is taken as leave to drop events.
    fn judge(&self, status: StatusCode, _reply: &[u8], _sent: u64) -> SinkReply {
        if status.is_success() { SinkReply::Taken } else { SinkReply::Retry }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct SinkState {
    format_version: u32,
    cursor: Option<Cursor>,
    /// Here, so that `Retry-After` binds every process. In milliseconds since 1970.
    not_before: u64,
}

pub struct HttpSink<P> {
    protocol: P,
    url: Uri,
    headers: HeaderMap,
    timeout: Duration,
    socket: Option<PathBuf>,
    roots: Option<Vec<Certificate<'static>>>,
    /// Made on the sink's thread, because reading the system's certificates takes a while.
    agent: Option<Agent>,
    lock: PathBuf,
    state_file: PathBuf,
    state: SinkState,
}

impl<P: SinkProtocol> HttpSink<P> {
    pub fn open(protocol: P, endpoint: &SinkEndpoint, store: &Path) -> Result<Self, Error> {
        let url = endpoint.url.clone().ok_or_else(|| Error::Setup(format!("`{}` has no URL", P::NAME)))?.0;
        let mut headers = endpoint.headers.clone();
        if let Some(secret) = &endpoint.token {
            let token = secret.read(&format!("the {} token", P::NAME))?;
            let value = HeaderValue::from_bytes(&[b"Bearer ", token.as_slice()].concat());
            let value = value.ok().filter(|_| !token.is_empty());
            let unusable = || Error::Setup(format!("the token in {secret} is empty, or is not one line"));
            headers.insert(header::AUTHORIZATION, value.ok_or_else(unusable)?);
        }
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(protocol.content_type()));
        // Another address is another receiver. Another password or query is not.
        let place = format!("{}:{:?}{}", url.host().unwrap_or_default(), url.port_u16(), url.path());
        let folder = cursor_folder(store);
        make_folder(&folder).map_err(Error::io("create", &folder))?;
        let name =
            folder.join(format!("{}-{}", P::NAME, &agentsh_base::digest::sha256(place.as_bytes())[..16]));
        let sink = Self {
            protocol,
            url,
            headers,
            timeout: endpoint.timeout.unwrap_or(DEFAULT_TIMEOUT),
            roots: endpoint.ca_file.as_deref().map(read_roots).transpose()?,
            socket: endpoint.socket.clone(),
            agent: None,
            lock: name.with_extension("lock"),
            state_file: name.with_extension("json"),
            state: SinkState::default(),
        };
        sink.load()?;
        Ok(sink)
    }

    /// A damaged cursor starts again from the oldest event.
    fn load(&self) -> Result<SinkState, Error> {
        let state = super::load(&self.state_file)?.and_then(Result::ok).unwrap_or_default();
        Ok(SinkState { format_version: FORMAT_VERSION, ..state })
    }

    fn client(&self) -> Agent {
        let roots = match &self.roots {
            Some(roots) => roots.clone(),
            None if self.url.scheme_str() == Some("http") => Vec::new(),
            None => agentsh_base::http::system_roots(),
        };
        let config = agentsh_base::http::settings(Some(roots))
            .timeout_global(Some(self.timeout))
            .http_status_as_error(false)
            // A redirect would turn the POST into a GET, whose success would pass for delivery.
            .max_redirects(0);
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        if is_local { config.proxy(None) } else { config }.build().into()
    }

    fn post(&mut self, events: &[StoredEvent]) -> Result<(StatusCode, Option<Duration>, Vec<u8>), Error> {
        if let Some(socket) = &self.socket {
            let status =
                super::relay::post(socket, self.url.path(), &self.protocol.encode(events), self.timeout);
            return Ok((status.map_err(Error::io("reach the daemon at", socket))?, None, Vec::new()));
        }
        let agent = self.agent.take().unwrap_or_else(|| self.client());
        let mut request = self.agent.insert(agent).post(&self.url);
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        let response = request.send(self.protocol.encode(events)).map_err(|cause| self.undelivered(cause))?;
        let (status, mut reply) = (response.status(), Vec::new());
        let pause = response.headers().get(header::RETRY_AFTER).and_then(retry_after);
        let read = response.into_body().into_reader().take(MAX_REPLY_BYTES).read_to_end(&mut reply);
        read.map_err(|cause| self.undelivered(cause))?;
        Ok((status, pause, reply))
    }

    /// Names only the host: the rest of a URL may hold a token.
    fn undelivered(&self, cause: impl std::fmt::Display) -> Error {
        Error::Undelivered(format!("cannot deliver to {}: {cause}", self.url.host().unwrap_or_default()))
    }
}

impl<P: SinkProtocol> Sink for HttpSink<P> {
    fn name(&self) -> &'static str {
        P::NAME
    }

    fn lock_path(&self) -> &Path {
        &self.lock
    }

    fn resume(&mut self, _: &EventStore, _: &mut Vec<Event>) -> Result<Option<Cursor>, Error> {
        self.state = self.load()?;
        Ok(self.state.cursor.clone())
    }

    fn deliver(&mut self, mut events: &[StoredEvent]) -> Result<Delivered, Error> {
        // Beyond the longest pause, it is the clock that has gone back.
        if (from_now(Duration::ZERO) + 1..=from_now(MAX_RETRY_AFTER)).contains(&self.state.not_before) {
            return Ok(Delivered::default());
        }
        loop {
            let (count, (status, asked, reply)) = (events.len(), self.post(events)?);
            let answer = match status {
                StatusCode::PAYLOAD_TOO_LARGE if count > 1 => {
                    events = &events[..count / 2];
                    continue;
                }
                StatusCode::PAYLOAD_TOO_LARGE => SinkReply::Refused(1, format!("HTTP {status}")),
                _ => self.protocol.judge(status, &reply, count as u64),
            };
            let pause = match answer {
                SinkReply::Taken => return Ok(Delivered { count, refused: None }),
                SinkReply::Refused(refused, why) => {
                    return Ok(Delivered { count, refused: Some((refused, why)) });
                }
                SinkReply::Retry => asked,
                SinkReply::Hold(pause) => asked.or(Some(pause)),
            };
            if let Some(pause) = pause {
                self.state.not_before = from_now(pause.min(MAX_RETRY_AFTER));
                super::save(&self.state_file, &self.state)?;
            }
            return Err(self.undelivered(format_args!("HTTP {status}")));
        }
    }

    fn commit(&mut self, cursor: &Cursor) -> Result<(), Error> {
        self.state.cursor = Some(cursor.clone());
        super::save(&self.state_file, &self.state)
    }
}

fn from_now(span: Duration) -> u64 {
    (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + span).as_millis() as u64
}

fn retry_after(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok()?.trim();
    let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

pub(super) fn read_roots(path: &Path) -> Result<Vec<Certificate<'static>>, Error> {
    let pem = std::fs::read(path).map_err(Error::io("read the certificates in", path))?;
    let certificate = |item| if let Ok(PemItem::Certificate(found)) = item { Some(found) } else { None };
    let roots: Vec<_> = ureq::tls::parse_pem(&pem).filter_map(certificate).collect();
    if roots.is_empty() {
        return Err(Error::Setup(format!("{path:?} holds no PEM certificate")));
    }
    Ok(roots)
}
