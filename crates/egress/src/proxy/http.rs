//! Plain HTTP. Every request is judged, since each one on a connection can name another host.

use std::io;
use std::sync::Arc;

use agentsh_policy::network::{Authority, Host};
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue, PROXY_AUTHORIZATION, UPGRADE};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::dial::{Hop, Link};
use super::plan::{Cargo, Failure, Plan, Target};
use super::{Stream, relay};
use crate::listeners::Caller;

const MAX_HEADERS: usize = 256;

type Reply = Response<Either<Incoming, Full<Bytes>>>;

/// A CONNECT that was granted.
pub struct Handover {
    pub client: OnUpgrade,
    pub target: Target,
    pub link: Link,
}

/// What a connection becomes when it stops being HTTP.
enum Sequel {
    Tunnel(Box<Handover>),
    Upgraded { client: OnUpgrade, server: OnUpgrade },
}

struct Connection {
    caller: Caller,
    /// Where the client believes it is connected; `None` if it knows that we are a proxy.
    origin: Option<Target>,
    spare: Mutex<Option<Link>>,
    kept: Mutex<Option<(Hop, SendRequest<Incoming>)>>,
    sequel: Mutex<Option<Sequel>>,
}

pub async fn serve(
    caller: &Caller,
    client: impl Stream,
    origin: Option<Target>,
    spare: Option<Link>,
) -> io::Result<Option<Handover>> {
    let (caller, spare) = (caller.clone(), Mutex::new(spare));
    let connection =
        Arc::new(Connection { caller, origin, spare, kept: Mutex::default(), sequel: Mutex::default() });
    let shared = Arc::clone(&connection);
    let served = server::Builder::new()
        .preserve_header_case(true)
        .auto_date_header(false)
        .half_close(true)
        .max_headers(MAX_HEADERS)
        .serve_connection(
            TokioIo::new(client),
            service_fn(move |request| Arc::clone(&shared).handle(request)),
        )
        .with_upgrades()
        .await;
    // After a malformed request hyper has sent a 400, which a reset could overtake.
    served.or_else(|error| if error.is_parse() { Ok(()) } else { Err(io::Error::other(error)) })?;
    let sequel = connection.sequel.lock().take();
    match sequel {
        None => Ok(None),
        Some(Sequel::Tunnel(handover)) => Ok(Some(*handover)),
        Some(Sequel::Upgraded { client, server }) => {
            let (client, server) = tokio::try_join!(client, server).map_err(io::Error::other)?;
            relay(&mut TokioIo::new(client), &mut TokioIo::new(server)).await.map(|()| None)
        }
    }
}

impl Connection {
    /// An error closes the client's connection, as the server has closed ours.
    async fn handle(self: Arc<Self>, mut request: Request<Incoming>) -> io::Result<Reply> {
        let Some(target) = self.target(&request) else {
            return Ok(text(
                StatusCode::BAD_REQUEST,
                "agentsh: the request does not name one valid host\n".into(),
            ));
        };
        if request.method() == Method::CONNECT {
            return Ok(self.connect(request, target).await);
        }
        let cargo = if request.headers().contains_key(UPGRADE) { Cargo::Upgrade } else { Cargo::Request };
        let plan = Plan::make(&self.caller.session, &target, cargo).await;
        let (hop, mut sender) = match self.sender(&plan).await {
            Ok(ready) => ready,
            Err(failure) => return Ok(explain(&target, &failure)),
        };
        self.address(&mut request, &hop).map_err(io::Error::other)?;
        let client = upgrade::on(&mut request);
        let mut response = sender.send_request(request).await.map_err(io::Error::other)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            *self.sequel.lock() = Some(Sequel::Upgraded { client, server: upgrade::on(&mut response) });
        } else {
            *self.kept.lock() = Some((hop, sender));
        }
        Ok(response.map(Either::Left))
    }

    fn target(&self, request: &Request<Incoming>) -> Option<Target> {
        let (uri, is_connect) = (request.uri(), request.method() == Method::CONNECT);
        let mut headers = request.headers().get_all(HOST).iter();
        let (header, None) = (headers.next(), headers.next()) else { return None };
        // A server goes by the host in the request line, if there is one.
        let host = match (uri.host(), header) {
            (Some(host), _) => Some(Host::parse(host)?),
            (None, Some(header)) => Some(header.to_str().ok()?.parse::<Authority>().ok()?.host),
            (None, None) => None,
        };
        let port = match (&self.origin, is_connect) {
            (Some(_), true) => return None,
            (Some(origin), false) => {
                return Some(origin.claiming(if let Some(Host::Name(name)) = host {
                    Some(name)
                } else {
                    None
                }));
            }
            (None, true) => uri.port_u16()?,
            (None, false) => (uri.scheme_str()? == "http").then(|| uri.port_u16().unwrap_or(80))?,
        };
        Some(Target { host: host?, port, dialled: None })
    }

    async fn connect(&self, request: Request<Incoming>, mut target: Target) -> Reply {
        let plan = Plan::make(&self.caller.session, &target, Cargo::Tunnel).await;
        match plan.open(&self.caller, None).await {
            Ok(link) => {
                target.dialled =
                    plan.way_by(&link.hop).filter(|way| !way.is_redirected()).and_then(|way| way.address);
                let handover = Handover { client: upgrade::on(request), target, link };
                *self.sequel.lock() = Some(Sequel::Tunnel(Box::new(handover)));
                Response::new(Either::Right(Full::default()))
            }
            Err(failure) => explain(&target, &failure),
        }
    }

    /// The last request's connection if `plan` allows it and it is still open, else a new one.
    async fn sender(&self, plan: &Plan) -> Result<(Hop, SendRequest<Incoming>), Failure> {
        let kept = self.kept.lock().take_if(|(hop, _)| plan.way_by(hop).is_some());
        if let Some((hop, mut sender)) = kept
            && let Some(way) = plan.way_by(&hop)
            && sender.ready().await.is_ok()
        {
            plan.record(&self.caller, way);
            return Ok((hop, sender));
        }
        let spare = self.spare.lock().take();
        let Link { stream, hop } = plan.open(&self.caller, spare).await?;
        let (sender, driver) = client::Builder::new()
            .preserve_header_case(true)
            .max_headers(MAX_HEADERS)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| Failure::Unreachable(io::Error::other(error)))?;
        self.caller.session.spawn(driver.with_upgrades());
        Ok((hop, sender))
    }

    /// Puts the request in the form that `hop` expects.
    fn address(&self, request: &mut Request<Incoming>, hop: &Hop) -> Result<(), hyper::http::Error> {
        let uri = request.uri().clone();
        if let Some(authority) = uri.authority() {
            // The host that was judged is the only one that the server gets to see.
            let host = authority.as_str().rsplit('@').next().unwrap_or_default();
            request.headers_mut().insert(HOST, HeaderValue::from_str(host)?);
        }
        let path =
            format!("{}{}", uri.path(), uri.query().map(|query| format!("?{query}")).unwrap_or_default());
        if self.origin.is_none() {
            request.headers_mut().remove(PROXY_AUTHORIZATION);
            request.headers_mut().remove("proxy-connection");
            *request.uri_mut() = Uri::try_from(&path)?;
        }
        if let Hop::Forward(proxy, authority) = hop {
            let authority = authority.strip_suffix(":80").unwrap_or(authority);
            let path = if path.starts_with('/') { path.as_str() } else { "" };
            *request.uri_mut() = Uri::try_from(format!("http://{authority}{path}"))?;
            if let Some(login) = &proxy.authorization {
                request.headers_mut().insert(PROXY_AUTHORIZATION, HeaderValue::from_str(login)?);
            }
        }
        Ok(())
    }
}

fn text(status: StatusCode, body: String) -> Reply {
    let mut reply = Response::new(Either::Right(Full::from(body)));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    reply
}

fn explain(Target { host, port, .. }: &Target, failure: &Failure) -> Reply {
    match failure {
        Failure::Unreachable(error) => {
            text(StatusCode::BAD_GATEWAY, format!("agentsh: cannot reach {host}:{port}: {error}\n"))
        }
        Failure::Refused(rule) => {
            let body = format!("agentsh: {host}:{port} is denied by rule {}. {}", rule.name, rule.message);
            let mut reply = text(StatusCode::FORBIDDEN, format!("{}\n", body.trim_end()));
            // Clients drop the body of a failed CONNECT, but can show its headers.
            if let Ok(name) = HeaderValue::from_str(&rule.name) {
                reply.headers_mut().insert("x-agentsh-rule", name);
            }
            reply
        }
    }
}
