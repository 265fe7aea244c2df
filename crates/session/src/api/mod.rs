//! The API. Every request passes [`answer`], which settles who is calling before anything else looks.

mod approvals;
mod arguments;
mod calls;
mod exec;
mod files;
mod health;
mod metrics;
mod output;
mod pty;
mod reported;
mod rest;
mod time;
mod trace;
mod untyped;
mod verdicts;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::{Method, Request};
use tonic::Status;
use tower::ServiceExt;

pub use self::files::{TRANSFER_ARGUMENT, transfer_main};
pub use self::metrics::Metrics;
pub use self::output::KeptOutput;
pub use self::time::parse_time;
pub use self::untyped::{from_struct, to_struct};
use crate::Error;
use crate::access::{Origin, Peer, browser};
use crate::engine::Engine;
use crate::proto::agentsh_server::AgentshServer;
use crate::proto::sessions_server::SessionsServer;
use crate::transport::{Files, Slot};

/// Above the kernel's limit on arguments and environment together, which the shim has to pass on.
const MAX_LOCAL_MESSAGE_BYTES: usize = 16 << 20;

pub struct Connection {
    pub engine: Arc<Engine>,
    pub origin: Origin,
    pub files: Files,
    /// The process at the other end, if that is on this machine.
    pub pid: Option<u32>,
    /// A request on it has been let in.
    pub has_caller: AtomicBool,
    pub _slot: Slot,
}

/// One request, from a caller who has been let in.
#[derive(Clone)]
pub struct Call {
    pub engine: Arc<Engine>,
    pub peer: Peer,
    pub connection: Arc<Connection>,
    traceparent: String,
}

pub async fn answer(connection: Arc<Connection>, request: Request<Incoming>) -> Response {
    let kind = request.headers().get(CONTENT_TYPE);
    let is_grpc = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
    let metrics = &connection.engine.shared.metrics;
    metrics.requests.add();
    route(&connection, request, is_grpc).await.unwrap_or_else(|error| {
        metrics.requests_refused.add();
        if is_grpc { Status::from(error).into_http() } else { error.into_response() }
    })
}

/// An error means that the caller was not let in.
async fn route(
    connection: &Arc<Connection>,
    request: Request<Incoming>,
    is_grpc: bool,
) -> Result<Response, Error> {
    let (config, origin) = (&connection.engine.config.api, &connection.origin);
    browser::check(&request, origin)?;
    let fetched =
        Some(request.uri().path()).filter(|_| [Method::GET, Method::HEAD].contains(request.method()));
    // Provisioners poll the usual paths, whatever the config calls them.
    match fetched {
        Some(path) if path == config.health_path || path == "/health" => {
            return Ok(health::report(&connection.engine.newest()).into_response());
        }
        Some(path) if path == config.readiness_path || path == "/ready" => {
            return Ok("ready\n".into_response());
        }
        _ => {}
    }
    let traceparent = request.headers().get("traceparent").and_then(|value| value.to_str().ok());
    let call = Call {
        engine: connection.engine.newest(),
        peer: origin.peer(request.headers())?,
        connection: Arc::clone(connection),
        traceparent: traceparent.unwrap_or_default().to_owned(),
    };
    connection.has_caller.store(true, Ordering::Relaxed);

    if fetched.is_some() && fetched == config.metrics_path.as_deref() {
        call.peer.reader()?;
        return Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::report(&call.engine)).into_response());
    }
    if !is_grpc {
        return Ok(rest::answer(call, request).await);
    }
    let Ok(response) = if request.uri().path().starts_with("/agentsh.v1.Agentsh/") {
        AgentshServer::new(call).max_decoding_message_size(config.max_request_bytes).oneshot(request).await
    } else {
        let is_local = matches!(origin, Origin::Known(_));
        let limit = if is_local { MAX_LOCAL_MESSAGE_BYTES } else { config.max_request_bytes };
        SessionsServer::new(call).max_decoding_message_size(limit).oneshot(request).await
    };
    Ok(response.map(Body::new))
}
