//! Every request passes [`answer`], which settles who is calling before anything else looks.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use agentsh_session::{Engine, Error, Frontend, Peer, Session};
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::{Method, Request};
use tower::ServiceExt;

use crate::access::{PeerOrigin, browser};
use crate::metrics::{self, Metrics};
use crate::output::KeptOutput;
use crate::proto::agentsh_server::AgentshServer;
use crate::proto::sessions_server::SessionsServer;
use crate::transport::{PassedFds, Slot, Slots};
use crate::{grpc, health, rest, transport};

/// Above the kernel's limit on arguments and environment together, which the shim has to pass on.
const MAX_LOCAL_MESSAGE_BYTES: usize = 16 << 20;

/// What all connections to one engine share.
pub struct Server {
    pub(crate) engine: Arc<Engine>,
    pub(crate) output: KeptOutput,
    pub(crate) metrics: Metrics,
    slots: Slots,
}

impl Server {
    /// The engine's sessions can call the API for as long as the server is kept.
    pub fn new(engine: Arc<Engine>) -> Arc<Self> {
        let (output, metrics, slots) = Default::default();
        let server = Arc::new(Self { engine, output, metrics, slots });
        server.engine.set_frontend(Arc::<Self>::downgrade(&server));
        server
    }

    pub(crate) fn take_slot(&self, origin: &PeerOrigin, address: Option<IpAddr>) -> Option<Slot> {
        let slot = self.slots.take(origin, address);
        if slot.is_none() {
            self.metrics.connections_refused.fetch_add(1, Ordering::Relaxed);
        }
        slot
    }
}

impl Frontend for Server {
    fn serve(self: Arc<Self>, connection: UnixStream, peer: Peer) {
        tokio::spawn(transport::serve_connection(self, connection, peer));
    }

    fn serve_tcp(self: Arc<Self>, listener: TcpListener, client: SocketAddr, peer: Peer) {
        transport::serve_stand_in(self, listener, client, peer);
    }

    fn session_ended(&self, session: &Session) {
        self.output.forget(session);
    }
}

pub struct ApiConnection {
    pub server: Arc<Server>,
    pub origin: PeerOrigin,
    pub files: PassedFds,
    /// The process at the other end, if that is on this machine.
    pub pid: Option<u32>,
    /// A request on it has been let in.
    pub has_caller: AtomicBool,
    pub _slot: Slot,
}

/// One request, from a caller who has been let in.
#[derive(Clone)]
pub struct ApiCall {
    pub engine: Arc<Engine>,
    pub peer: Peer,
    pub connection: Arc<ApiConnection>,
    pub traceparent: String,
}

pub async fn answer(connection: Arc<ApiConnection>, request: Request<Incoming>) -> Response {
    let kind = request.headers().get(CONTENT_TYPE);
    let is_grpc = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
    let metrics = &connection.server.metrics;
    metrics.requests.fetch_add(1, Ordering::Relaxed);
    route(&connection, request, is_grpc).await.unwrap_or_else(|error| {
        metrics.requests_refused.fetch_add(1, Ordering::Relaxed);
        tracing::debug!(%error, "request refused");
        if is_grpc { grpc::status(error).into_http() } else { rest::refusal(error) }
    })
}

/// An error means that the caller was not let in.
async fn route(
    connection: &Arc<ApiConnection>,
    request: Request<Incoming>,
    is_grpc: bool,
) -> Result<Response, Error> {
    let (config, origin) = (&connection.server.engine.config.api, &connection.origin);
    browser::check(&request, origin)?;
    let fetched =
        Some(request.uri().path()).filter(|_| [Method::GET, Method::HEAD].contains(request.method()));
    // Provisioners poll the usual paths, whatever the config calls them.
    match fetched {
        Some(path) if path == config.health_path || path == "/health" => {
            return Ok(health::report(&connection.server.engine.newest()).into_response());
        }
        Some(path) if path == config.readiness_path || path == "/ready" => {
            return Ok("ready\n".into_response());
        }
        _ => {}
    }
    let traceparent = request.headers().get("traceparent").and_then(|value| value.to_str().ok());
    let call = ApiCall {
        engine: connection.server.engine.newest(),
        peer: origin.peer(request.headers())?,
        connection: Arc::clone(connection),
        traceparent: traceparent.unwrap_or_default().to_owned(),
    };
    connection.has_caller.store(true, Ordering::Relaxed);

    if fetched.is_some() && fetched == config.metrics_path.as_deref() {
        call.peer.reader()?;
        return Ok((
            [(CONTENT_TYPE, metrics::CONTENT_TYPE)],
            metrics::report(&call.engine, &connection.server.metrics),
        )
            .into_response());
    }
    if !is_grpc {
        return Ok(rest::answer(call, request).await);
    }
    let Ok(response) = if request.uri().path().starts_with("/agentsh.v1.Agentsh/") {
        AgentshServer::new(call).max_decoding_message_size(config.max_request_bytes).oneshot(request).await
    } else {
        let is_local = matches!(origin, PeerOrigin::Known(_));
        let limit = if is_local { MAX_LOCAL_MESSAGE_BYTES } else { config.max_request_bytes };
        SessionsServer::new(call).max_decoding_message_size(limit).oneshot(request).await
    };
    Ok(response.map(Body::new))
}
