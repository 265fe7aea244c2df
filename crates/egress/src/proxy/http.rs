//! HTTP, plain or from TLS that we have opened. Every request is judged, since each one on a
//! connection can name another host.

use std::io;
use std::sync::Arc;

use agentsh_policy::network::{self, Authority, Host, Service};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue, PROXY_AUTHORIZATION, UPGRADE};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::body::{self, Body};
use super::dial::{Hop, ServerStream};
use super::outbound::{Executor, MAX_HEADER_BYTES, MAX_HEADERS, Pool};
use super::plan::{Carrying, DialError, Plan, Target};
use super::{Duplex, relay, scrub, services};
use crate::git::{self, Screened};
use crate::listeners::Flow;
use crate::model::{self, Exchange, ModelApi};

const GRPC: &str = "application/grpc";
/// Many frameworks take the method from one of these, if it is there.
const METHOD_OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

type HttpReply = Response<Body>;

/// Where the client believes it is connected.
pub enum HttpOrigin {
    Proxy,
    Plain(Target),
    Secure(Target),
}

/// A CONNECT that was granted.
pub struct Handover {
    pub client: OnUpgrade,
    pub target: Target,
    /// `None` if what the tunnel carries has to be inspected first.
    pub link: Option<ServerStream>,
}

/// What a connection becomes when it stops being HTTP.
enum Upgrade {
    Tunnel(Box<Handover>),
    Upgraded { client: OnUpgrade, server: OnUpgrade },
}

struct Connection {
    caller: Flow,
    origin: HttpOrigin,
    servers: Pool,
    sequel: Mutex<Option<Upgrade>>,
}

pub async fn serve(
    caller: &Flow,
    client: Box<dyn Duplex>,
    origin: HttpOrigin,
    spare: Option<ServerStream>,
) -> io::Result<Option<Handover>> {
    let connection = Connection::new(caller, origin, Pool::new(false, spare));
    let shared = Arc::clone(&connection);
    let served = http1::Builder::new()
        .preserve_header_case(true)
        .auto_date_header(false)
        .half_close(true)
        .max_headers(MAX_HEADERS)
        .serve_connection(
            TokioIo::new(client),
            service_fn(move |request| Box::pin(Arc::clone(&shared).handle(request))),
        )
        .with_upgrades()
        .await;
    // After a malformed request hyper has sent a 400, which a reset could overtake.
    served.or_else(|error| if error.is_parse() { Ok(()) } else { Err(io::Error::other(error)) })?;
    let sequel = connection.sequel.lock().take();
    match sequel {
        None => Ok(None),
        Some(Upgrade::Tunnel(handover)) => Ok(Some(*handover)),
        Some(Upgrade::Upgraded { client, server }) => {
            let (client, server) = tokio::try_join!(client, server).map_err(io::Error::other)?;
            relay(&mut TokioIo::new(client), &mut TokioIo::new(server)).await.map(|()| None)
        }
    }
}

pub async fn serve_http2(caller: &Flow, client: Box<dyn Duplex>, target: Target) -> io::Result<()> {
    let connection = Connection::new(caller, HttpOrigin::Secure(target), Pool::new(true, None));
    http2::Builder::new(Executor(Arc::clone(&caller.session)))
        .auto_date_header(false)
        .max_header_list_size(MAX_HEADER_BYTES)
        .serve_connection(
            TokioIo::new(client),
            service_fn(move |request| Box::pin(Arc::clone(&connection).handle(request))),
        )
        .await
        .map_err(io::Error::other)
}

impl Connection {
    fn new(caller: &Flow, origin: HttpOrigin, servers: Pool) -> Arc<Self> {
        Arc::new(Self { caller: caller.clone(), origin, servers, sequel: Mutex::default() })
    }

    /// An error closes the client's connection or stream, as the server has closed ours.
    async fn handle(self: Arc<Self>, mut request: Request<Incoming>) -> io::Result<HttpReply> {
        let session = &self.caller.session;
        let addressed = match self.origin {
            HttpOrigin::Proxy if services::is_addressed(session, &request) => {
                let Some(service) = services::redirect(session, &mut request) else {
                    return Ok(text(StatusCode::NOT_FOUND, "agentsh: the policy has no such service"));
                };
                Some(service)
            }
            _ => None,
        };
        let Some(target) = addressed.as_deref().map(services::target).or_else(|| self.target(&request))
        else {
            return Ok(text(StatusCode::BAD_REQUEST, "agentsh: the request does not name one valid host"));
        };
        if request.method() == Method::CONNECT {
            return Ok(Box::pin(self.connect(request, target)).await);
        }
        let secure = match (&addressed, &self.origin) {
            (Some(service), _) => service.upstream.secure,
            // Some clients, such as axios and BusyBox's wget, leave TLS to their proxy.
            (None, HttpOrigin::Proxy) => request.uri().scheme_str() == Some("https"),
            (None, origin) => matches!(origin, HttpOrigin::Secure(_)),
        };
        let plan = {
            let overrides = METHOD_OVERRIDES.iter().flat_map(|&name| request.headers().get_all(name));
            let overrides = overrides.map(|value| value.to_str().unwrap_or_default());
            let asked = network::Request {
                methods: [request.method().as_str()].into_iter().chain(overrides).collect(),
                path: request.uri().path(),
                service: addressed.as_ref().map(|service| service.name.as_str()),
            };
            let is_tunnelled = secure || request.headers().contains_key(UPGRADE);
            let carrying =
                if is_tunnelled { Carrying::TunnelledRequest(&asked) } else { Carrying::Request(&asked) };
            Arc::new(Plan::make(&self.caller, &target, carrying).await)
        };
        let exchange = Exchange::of(&self.caller, &plan, secure, &request);
        if let Some(reply) = exchange.as_ref().and_then(|exchange| exchange.declined_upgrade(&request)) {
            return Ok(reply);
        }
        let audience = match (&exchange, request.headers().get(CONTENT_TYPE)) {
            (_, Some(kind)) if kind.as_bytes().starts_with(GRPC.as_bytes()) => ErrorFormat::Grpc,
            (Some(exchange), _) => ErrorFormat::Model(exchange.api),
            (None, _) => ErrorFormat::Anyone,
        };
        match self.forward(request, &plan, secure, addressed.as_deref(), exchange).await {
            Ok(reply) => reply,
            Err(failure) => Ok(explain(&target, &failure, audience)),
        }
    }

    /// The outer error is one to explain to the client. The inner one is the server's hanging up.
    async fn forward(
        &self,
        mut request: Request<Incoming>,
        plan: &Arc<Plan>,
        secure: bool,
        addressed: Option<&Service>,
        mut exchange: Option<Exchange>,
    ) -> Result<io::Result<HttpReply>, DialError> {
        let (caller, session) = (&self.caller, &self.caller.session);
        if plan.ways.is_empty() {
            return Err(plan.fail(caller));
        }
        if plan.inspect {
            as_judged(&mut request).map_err(DialError::other)?;
        }
        let client = upgrade::on(&mut request);
        let request = match &plan.git_host {
            Some(host) => match Box::pin(git::screen(request, caller, plan, host)).await? {
                Screened::Passed(request) => request,
                Screened::Rejected(reply) => return Ok(Ok(reply)),
            },
            None => request.map(body::unchanged),
        };
        // What else an agent sends to its model's host, such as the refresh of its login, belongs there.
        let is_agents_own = caller.agent_at(&plan.target.host, plan.target.port).is_some();
        let scanner = session.scanner.as_ref().filter(|_| plan.scan && !is_agents_own);
        let (mut request, stopped) = match (&mut exchange, scanner) {
            (Some(exchange), _) => (Box::pin(exchange.request(request, caller, plan)).await?, None),
            (None, Some(scanner)) => scanner.screen(request, caller, plan).await?,
            (None, None) => (request, None),
        };
        let masks = services::authorize(&mut request, caller, plan, secure)?;
        let mut outbound = self.servers.get(caller, plan, secure).await?;
        self.address(&mut request, &outbound.hop).map_err(DialError::other)?;
        outbound.translate(&mut request).map_err(DialError::other)?;
        let sent = outbound.send(request).await;
        if let Some(rule) = stopped.and_then(|stopped| stopped.lock().take()) {
            return Err(DialError::Refused(Box::new(rule)));
        }
        let mut response = match sent {
            Ok(response) => response,
            Err(error) => return Ok(Err(io::Error::other(error))),
        };
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            self.servers.put_back(outbound);
        } else if masks.is_none() && exchange.is_none() && (!plan.inspect || is_websocket(response.headers()))
        {
            *self.sequel.lock() = Some(Upgrade::Upgraded { client, server: upgrade::on(&mut response) });
        } else {
            return Err(plan.refuse(caller, caller.policy().network.opaque.clone()));
        }
        if let Some(service) = addressed {
            services::relocate(service, response.headers_mut());
        }
        let mut response = response.map(body::unchanged);
        if let Some(scanner) = &session.scanner {
            scanner.remember_redirect(response.headers());
        }
        if let Some(scanner) = scanner {
            response = scanner.watch(response, plan);
        }
        if let Some(masks) = masks {
            response = scrub::reply(response, masks).map_err(DialError::Unreachable)?;
        }
        Ok(Ok(match exchange {
            Some(exchange) => exchange.reply(response)?,
            None => response,
        }))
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
            (HttpOrigin::Plain(_) | HttpOrigin::Secure(_), true) => return None,
            (HttpOrigin::Plain(origin) | HttpOrigin::Secure(origin), false) => {
                return Some(origin.claiming(if let Some(Host::Name(name)) = host {
                    Some(name)
                } else {
                    None
                }));
            }
            (HttpOrigin::Proxy, true) => uri.port_u16()?,
            (HttpOrigin::Proxy, false) => match uri.scheme_str()? {
                "http" => uri.port_u16().unwrap_or(80),
                "https" => uri.port_u16().unwrap_or(443),
                _ => return None,
            },
        };
        Some(Target { host: host?, port, dialled: None })
    }

    async fn connect(&self, request: Request<Incoming>, mut target: Target) -> HttpReply {
        let plan = Plan::make(&self.caller, &target, Carrying::Tunnel).await;
        let link = if plan.opens_tls() {
            None
        } else {
            match plan.open(&self.caller, None).await {
                Ok(link) => Some(link),
                Err(failure) => return explain(&target, &failure, ErrorFormat::Anyone),
            }
        };
        let way = link.as_ref().and_then(|link| plan.way_by(&link.hop));
        target.dialled = way.filter(|way| !way.is_redirected()).and_then(|way| way.address);
        let handover = Handover { client: upgrade::on(request), target, link };
        *self.sequel.lock() = Some(Upgrade::Tunnel(Box::new(handover)));
        Response::new(body::whole(""))
    }

    /// Puts the request in the form that `hop` expects.
    fn address(&self, request: &mut Request<Body>, hop: &Hop) -> Result<(), hyper::http::Error> {
        let uri = request.uri().clone();
        if let Some(authority) = uri.authority() {
            // The host that was judged is the only one that the server gets to see.
            let host = authority.as_str().rsplit('@').next().unwrap_or_default();
            request.headers_mut().insert(HOST, HeaderValue::from_str(host)?);
        }
        let path =
            format!("{}{}", uri.path(), uri.query().map(|query| format!("?{query}")).unwrap_or_default());
        if matches!(self.origin, HttpOrigin::Proxy) {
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

fn is_websocket(headers: &hyper::HeaderMap) -> bool {
    let mut offered = headers.get_all(UPGRADE).iter().peekable();
    offered.peek().is_some() && offered.all(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Leaves the server nothing to read otherwise than the rules did.
fn as_judged(request: &mut Request<Incoming>) -> Result<(), hyper::http::Error> {
    // Any other protocol, such as HTTP/2, could carry more requests.
    if !is_websocket(request.headers()) {
        request.headers_mut().remove(UPGRADE);
    }
    let path = network::Request::normalize(request.uri().path());
    if path != request.uri().path() {
        services::set_path(request, &path)?;
    }
    Ok(())
}

fn text(status: StatusCode, line: &str) -> HttpReply {
    body::reply(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

/// In what form a client can be told why its request failed.
#[derive(Clone, Copy)]
enum ErrorFormat {
    Anyone,
    Grpc,
    Model(ModelApi),
}

fn explain(Target { host, port, .. }: &Target, failure: &DialError, audience: ErrorFormat) -> HttpReply {
    let (status, message) = match failure {
        DialError::Unreachable(error) => {
            (StatusCode::BAD_GATEWAY, format!("agentsh: cannot reach {host}:{port}: {error}"))
        }
        DialError::Refused(rule) => (
            // An agent takes a 403 for a bad key, and asks its user to log in again.
            if rule.name == model::UNREADABLE { StatusCode::BAD_REQUEST } else { StatusCode::FORBIDDEN },
            format!("agentsh: {host}:{port} is denied by rule {}. {}", rule.name, rule.message),
        ),
    };
    let mut reply = match audience {
        ErrorFormat::Anyone => text(status, message.trim_end()),
        ErrorFormat::Grpc => grpc_error(status, message.trim_end()),
        ErrorFormat::Model(api) => api.error(status, message.trim_end()),
    };
    // Clients drop the body of a failed CONNECT, but can show its headers.
    if let DialError::Refused(rule) = failure
        && let Ok(name) = HeaderValue::from_str(&rule.name)
    {
        reply.headers_mut().insert("x-agentsh-rule", name);
    }
    reply
}

/// gRPC clients show no body, and no header but these.
fn grpc_error(status: StatusCode, message: &str) -> HttpReply {
    const PERMISSION_DENIED: u16 = 7;
    const UNAVAILABLE: u16 = 14;
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let mut reply = body::reply(StatusCode::OK, GRPC, "");
    let headers = reply.headers_mut();
    headers.insert(
        "grpc-status",
        if status == StatusCode::FORBIDDEN { PERMISSION_DENIED } else { UNAVAILABLE }.into(),
    );
    if let Ok(message) = HeaderValue::try_from(utf8_percent_encode(message, ESCAPED).to_string()) {
        headers.insert("grpc-message", message);
    }
    reply
}
