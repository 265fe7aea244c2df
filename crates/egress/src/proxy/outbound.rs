//! The connections to servers that carry one client connection's requests.

use std::sync::Arc;

use agentsh_policy::network::Host;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{COOKIE, HOST, HeaderValue};
use hyper::{Request, Response, Uri, Version};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::body::Body;
use super::dial::{Hop, ServerStream};
use super::plan::{Attempt, DialError, Plan};
use super::sniff::PATIENCE;
use crate::listeners::Flow;
use crate::session::NetSession;

pub const MAX_HEADERS: usize = 256;
/// For HTTP/2, whose default is far below what passes in HTTP/1.
pub const MAX_HEADER_BYTES: u32 = 256 << 10;
/// Of an HTTP/2 client, whose requests need a connection each if the server speaks HTTP/1.
const MAX_KEPT: usize = 16;

/// Runs the tasks of an HTTP/2 connection, so that they end with the session.
#[derive(Clone)]
pub struct Executor(pub Arc<NetSession>);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, work: F) {
        self.0.spawn(work);
    }
}

enum HttpSender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

pub struct ServerLink {
    pub hop: Hop,
    /// The name that its certificate was checked for, if it is TLS.
    verified: Option<Host>,
    sender: HttpSender,
}

pub struct Pool {
    /// The client speaks HTTP/2. Only then is the server offered it, so that each sees what it would without us.
    is_multiplexed: bool,
    spare: Mutex<Option<ServerStream>>,
    kept: Mutex<Vec<ServerLink>>,
}

impl Pool {
    pub fn new(is_multiplexed: bool, spare: Option<ServerStream>) -> Self {
        Self { is_multiplexed, spare: Mutex::new(spare), kept: Mutex::default() }
    }

    /// An earlier request's connection if `plan` allows it and it is still open, else a new one.
    pub async fn get(&self, caller: &Flow, plan: &Plan, secure: bool) -> Result<ServerLink, DialError> {
        let name = |way: &Attempt| secure.then(|| way.sni.as_ref().unwrap_or(&plan.target.host).clone());
        let way_by = |kept: &ServerLink| plan.way_by(&kept.hop).filter(|way| name(way) == kept.verified);
        if let Some(mut kept) = self.take(|kept| way_by(kept).is_some())
            && let Some(way) = way_by(&kept)
            && kept.ready().await
        {
            plan.record(caller, way);
            return Ok(kept);
        }
        let (session, spare) = (&caller.session, self.spare.lock().take());
        let ServerStream { stream, hop, .. } = plan.open(caller, spare).await?;
        let verified = name(plan.way_by(&hop).ok_or_else(|| DialError::other("the way has gone"))?);
        let (stream, is_http2) = match &verified {
            Some(name) => {
                let roots = session.egress.roots();
                let agent = caller.agent_at(&plan.target.host, plan.target.port);
                let verifier = agent.map_or(&roots.verifier, |agent| agent.verifier(roots));
                timeout(PATIENCE, Box::pin(verifier.connect(name, stream, self.is_multiplexed)))
                    .await
                    .map_err(DialError::other)?
                    .map_err(DialError::Unreachable)?
            }
            None => (stream, false),
        };
        let sender = if is_http2 {
            let mut builder = http2::Builder::new(Executor(Arc::clone(session)));
            let handshake = builder.max_header_list_size(MAX_HEADER_BYTES).handshake(TokioIo::new(stream));
            let (sender, driver) = Box::pin(handshake).await.map_err(DialError::other)?;
            session.spawn(driver);
            self.keep(ServerLink {
                hop: hop.clone(),
                verified: verified.clone(),
                sender: HttpSender::Http2(sender.clone()),
            });
            HttpSender::Http2(sender)
        } else {
            let mut builder = http1::Builder::new();
            let handshake =
                builder.preserve_header_case(true).max_headers(MAX_HEADERS).handshake(TokioIo::new(stream));
            let (sender, driver) = handshake.await.map_err(DialError::other)?;
            session.spawn(driver.with_upgrades());
            HttpSender::Http1(sender)
        };
        Ok(ServerLink { hop, verified, sender })
    }

    /// For a connection whose reply has begun.
    pub fn put_back(&self, outbound: ServerLink) {
        if matches!(outbound.sender, HttpSender::Http1(_)) {
            self.keep(outbound);
        }
    }

    fn keep(&self, outbound: ServerLink) {
        let mut kept = self.kept.lock();
        if kept.len() == if self.is_multiplexed { MAX_KEPT } else { 1 } {
            kept.remove(0);
        }
        kept.push(outbound);
    }

    fn take(&self, is_allowed: impl Fn(&ServerLink) -> bool) -> Option<ServerLink> {
        let mut kept = self.kept.lock();
        // One stream of a client must not wait for the reply to another.
        let is_free = |outbound: &ServerLink| match &outbound.sender {
            HttpSender::Http1(sender) => !self.is_multiplexed || sender.is_ready(),
            HttpSender::Http2(sender) => !sender.is_closed(),
        };
        let index = kept.iter().position(|outbound| is_allowed(outbound) && is_free(outbound))?;
        Some(match &kept[index] {
            ServerLink { hop, verified, sender: HttpSender::Http2(shared) } => ServerLink {
                hop: hop.clone(),
                verified: verified.clone(),
                sender: HttpSender::Http2(shared.clone()),
            },
            _ => kept.remove(index),
        })
    }
}

impl ServerLink {
    async fn ready(&mut self) -> bool {
        match &mut self.sender {
            HttpSender::Http1(sender) => sender.ready().await.is_ok(),
            HttpSender::Http2(sender) => sender.ready().await.is_ok(),
        }
    }

    /// Gives a request that names its host in `Host` the form of this connection's version.
    pub fn translate(&self, request: &mut Request<Body>) -> Result<(), hyper::http::Error> {
        if request.version() != Version::HTTP_2 {
            return Ok(());
        }
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let (uri, headers) = (Uri::builder().path_and_query(path), request.headers_mut());
        if matches!(self.sender, HttpSender::Http2(_)) {
            let host = headers.remove(HOST).unwrap_or(HeaderValue::from_static(""));
            *request.uri_mut() = uri.scheme("https").authority(host.as_bytes()).build()?;
            return Ok(());
        }
        let cookies: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if cookies.len() > 1 {
            headers.insert(COOKIE, HeaderValue::from_bytes(&cookies.join(&b"; "[..]))?);
        }
        (*request.uri_mut(), *request.version_mut()) = (uri.build()?, Version::HTTP_11);
        Ok(())
    }

    pub async fn send(&mut self, request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        match &mut self.sender {
            HttpSender::Http1(sender) => sender.send_request(request).await,
            HttpSender::Http2(sender) => sender.send_request(request).await,
        }
    }
}
