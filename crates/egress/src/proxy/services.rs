//! Requests to `http_services`: at `/svc/NAME` on the explicit proxy, or to a service's own host.

use std::net::SocketAddr;
use std::sync::Arc;

use agentsh_policy::network::{self, Host, Service, ServiceUrl};
use hyper::header::{ACCEPT_ENCODING, HOST, HeaderValue, LOCATION, TE};
use hyper::{HeaderMap, Method, Request, Uri};

use super::body::Body;
use super::plan::{DialError, Plan, Target};
use crate::credentials::Masks;
use crate::gateway::Transport;
use crate::listeners::Flow;
use crate::session::NetSession;

pub const PREFIX: &str = "/svc/";

/// Whether a request to the explicit proxy is for the proxy itself. A client with `http_proxy` set
/// names it in the request line.
pub fn is_addressed<B>(session: &NetSession, request: &Request<B>) -> bool {
    let is_ours = |peer: SocketAddr| session.egress.owner(peer, Transport::Tcp) == Some(session.id);
    request.method() != Method::CONNECT
        && request.uri().path().starts_with(PREFIX)
        && request.uri().authority().is_none_or(|authority| authority.as_str().parse().is_ok_and(is_ours))
}

/// Finds the service, and gives the request the path that it has there.
pub fn redirect<B>(session: &NetSession, request: &mut Request<B>) -> Option<Arc<Service>> {
    let path = network::Request::normalize(request.uri().path());
    let rest = path.strip_prefix(PREFIX)?;
    let (name, rest) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let service = (session.rules)().network.services().iter().find(|it| it.name == name).cloned()?;
    set_path(request, &network::Request::normalize(&format!("{}{rest}", service.upstream.base))).ok()?;
    Some(service)
}

pub fn target(service: &Service) -> Target {
    Target { host: service.upstream.host.clone(), port: service.upstream.port, dialled: None }
}

/// Keeps the rest of the URI.
pub fn set_path<B>(request: &mut Request<B>, path: &str) -> Result<(), hyper::http::Error> {
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    set_path_and_query(request, format!("{path}{query}").as_bytes())
}

pub fn set_path_and_query<B>(request: &mut Request<B>, text: &[u8]) -> Result<(), hyper::http::Error> {
    let mut parts = request.uri().clone().into_parts();
    parts.path_and_query = Some(text.try_into()?);
    *request.uri_mut() = Uri::from_parts(parts)?;
    Ok(())
}

fn authority(host: &Host, upstream: &ServiceUrl) -> String {
    let is_usual = upstream.port == if upstream.secure { 443 } else { 80 };
    if is_usual { host.to_string() } else { format!("{host}:{}", upstream.port) }
}

/// Readies an allowed request for its service, if it has one. Returns what to take out of the reply.
pub fn authorize(
    request: &mut Request<Body>,
    caller: &Flow,
    plan: &Plan,
    secure: bool,
) -> Result<Option<Arc<Masks>>, DialError> {
    let Some(service) = &plan.service else { return Ok(None) };
    if secure != service.upstream.secure {
        let scheme = if secure { "http" } else { "https" };
        return Err(DialError::other(format!("the service {} is reached by {scheme}", service.name)));
    }
    // Its server may have other sites, and goes by the request line first.
    let path = request.uri().path_and_query().cloned();
    *request.uri_mut() = path.map(Uri::from).unwrap_or_default();
    let host = HeaderValue::try_from(authority(&plan.target.host, &service.upstream));
    request.headers_mut().insert(HOST, host.map_err(DialError::other)?);

    let Some(credential) = &service.credential else { return Ok(None) };
    let held = caller.session.credentials.lock().iter().find(|held| held.is_for(service)).cloned();
    let held = held.ok_or_else(|| DialError::other("this session does not hold the service's secret"))?;
    held.inject(&credential.injection, request.headers_mut()).map_err(DialError::other)?;
    if credential.scrub_response {
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        // gRPC servers insist on this one value, which names no encoding.
        if request.headers().get_all(TE).iter().any(|value| value != "trailers") {
            request.headers_mut().remove(TE);
        }
    }
    Ok(credential.scrub_response.then(|| Arc::clone(&held.masks)))
}

/// Keeps a redirect within the service at the URL by which the client came.
pub fn relocate(service: &Service, headers: &mut HeaderMap) {
    let upstream = &service.upstream;
    let origin =
        format!("http{}://{}", if upstream.secure { "s" } else { "" }, authority(&upstream.host, upstream));
    let moved = headers.get(LOCATION).and_then(|location| {
        let location = location.to_str().ok()?;
        let rest = location.strip_prefix(&origin).unwrap_or(location).strip_prefix(&upstream.base)?;
        let is_inside = rest.starts_with('/') && !rest.starts_with("//");
        HeaderValue::try_from(format!("{PREFIX}{}{rest}", service.name)).ok().filter(|_| is_inside)
    });
    if let Some(moved) = moved {
        headers.insert(LOCATION, moved);
    }
}
