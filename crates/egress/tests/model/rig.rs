//! A gateway with an agent attached, a mock API behind it, and clients that reach it as the broker would.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use agentsh_dlp::{DlpConfig, Redactor, Scope, Secrets};
use agentsh_egress::{
    Agent, AgentConfig, Decided, Egress, EgressConfig, FlowObserver, Gateway, ModelCall, ModelKey, PinStore,
    Pins, Scanner, Transport,
};
use agentsh_policy::Policy;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming};
use hyper::client::conn as client;
use hyper::http::request::Parts;
use hyper::server::conn as server;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub const HOST: &str = "api.test";
pub const PLACEHOLDER: &str = "placeholder-for-the-key";
pub const KEY: &str = "fake+key/0123456789abcdef";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Plain,
    Tls,
    Http2,
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// A body that ends when its sender is dropped.
pub struct Body(UnboundedReceiver<Frame<Bytes>>);

impl Body {
    pub fn open() -> (UnboundedSender<Frame<Bytes>>, Self) {
        let (sender, receiver) = unbounded_channel();
        (sender, Self(receiver))
    }

    pub fn of(chunks: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let (sender, body) = Self::open();
        chunks.into_iter().for_each(|chunk| sender.send(data(chunk)).unwrap());
        body
    }
}

pub fn data(bytes: impl AsRef<[u8]>) -> Frame<Bytes> {
    Frame::data(Bytes::copy_from_slice(bytes.as_ref()))
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(cx).map(|frame| frame.map(Ok))
    }
}

/// It answers with `replies` in turn, and then with `{}`. At `/echo` it sends each frame back at once.
#[derive(Default)]
pub struct Api {
    pub seen: Mutex<Vec<(Parts, Bytes)>>,
    pub replies: Mutex<VecDeque<Response<Body>>>,
}

impl Api {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> hyper::Result<Response<Body>> {
        let (head, mut incoming) = request.into_parts();
        if head.uri.path() == "/echo" {
            self.seen.lock().push((head, Bytes::new()));
            let (sender, body) = Body::open();
            tokio::spawn(async move {
                while let Some(Ok(frame)) = incoming.frame().await {
                    sender.send(frame).unwrap();
                }
            });
            return Ok(Response::new(body));
        }
        let body = incoming.collect().await?.to_bytes();
        self.seen.lock().push((head, body));
        Ok(self.replies.lock().pop_front().unwrap_or_else(|| Response::new(Body::of(["{}"]))))
    }

    async fn serve(self: Arc<Self>, listener: TcpListener, protocol: Protocol, tls: TlsAcceptor) {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            let (api, tls) = (Arc::clone(&self), tls.clone());
            tokio::spawn(async move {
                let service = service_fn(move |request| Arc::clone(&api).answer(request));
                let http1 = server::http1::Builder::new();
                if protocol == Protocol::Plain {
                    return http1.serve_connection(TokioIo::new(stream), service).await.ok();
                }
                let stream = TokioIo::new(tls.accept(stream).await.ok()?);
                if stream.inner().get_ref().1.alpn_protocol() == Some(b"h2") {
                    return server::http2::Builder::new(TokioExecutor::new())
                        .serve_connection(stream, service)
                        .await
                        .ok();
                }
                http1.serve_connection(stream, service).await.ok()
            });
        }
    }
}

struct Process {
    agent: Option<Arc<Agent>>,
    refusals: Arc<Mutex<Vec<String>>>,
}

impl FlowObserver for Process {
    fn record(&self, it: Decided<'_>) {
        self.refusals.lock().extend(it.rule.refuses().then(|| it.rule.name.clone()));
    }

    fn agent(&self) -> Option<&Arc<Agent>> {
        self.agent.as_ref()
    }
}

pub struct Setup {
    pub server: Protocol,
    /// The endpoint's path.
    pub base: &'static str,
    pub session_rules: &'static str,
    pub agent_rules: &'static str,
    pub restores_text: bool,
    pub trusts_server: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            server: Protocol::Plain,
            base: "",
            session_rules: "",
            agent_rules: "",
            restores_text: false,
            trusts_server: true,
        }
    }
}

pub struct Rig {
    pub gateway: Gateway,
    pub agent: Arc<Agent>,
    pub secrets: Arc<Secrets>,
    pub api: Arc<Api>,
    pub address: SocketAddr,
    pub calls: Arc<Mutex<Vec<ModelCall>>>,
    pub refusals: Arc<Mutex<Vec<String>>>,
    certificate: CertificateDer<'static>,
    _hosts: tempfile::NamedTempFile,
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    #[allow(deprecated, reason = "it is the one that the gateway uses")]
    Arc::new(rustls::crypto::ring::default_provider())
}

fn protocols(protocol: Protocol) -> Vec<Vec<u8>> {
    (protocol == Protocol::Http2).then(|| b"h2".to_vec()).into_iter().chain([b"http/1.1".to_vec()]).collect()
}

fn rules(body: &str) -> agentsh_egress::PolicySource {
    let policy = Arc::new(Policy::imagined(&format!("version: 1\nname: test\n{body}")).unwrap());
    Arc::new(move || Arc::clone(&policy))
}

impl Rig {
    pub async fn new(setup: Setup) -> Self {
        let made = rcgen::generate_simple_self_signed([HOST.to_owned()]).unwrap();
        let (certificate, key) =
            (made.cert.der().clone(), PrivatePkcs8KeyDer::from(made.signing_key.serialize_der()));
        let tls =
            rustls::ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let mut tls = tls
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.clone()], key.into())
            .unwrap();
        tls.alpn_protocols = protocols(setup.server);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, api) = (listener.local_addr().unwrap(), Arc::new(Api::default()));
        tokio::spawn(Arc::clone(&api).serve(listener, setup.server, Arc::new(tls).into()));

        let hosts = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&hosts, format!("127.0.0.1 {HOST} other.test\n")).unwrap();
        let egress = Egress::new(EgressConfig {
            feeds: Default::default(),
            registries: std::sync::Arc::new(agentsh_packages::registries::Registries::new(
                "/nonexistent".into(),
            )),
            upstream: Default::default(),
            resolv_conf: "/nonexistent".into(),
            hosts_file: hosts.path().into(),
        });
        let config = DlpConfig::default();
        let secrets = Arc::new(Secrets::new(Redactor::new(&config, Scope::Outbound)));
        secrets.learn_credential("model-api-key", KEY.as_bytes());
        let scanner = Scanner::new(config.outbound, Arc::clone(&secrets));
        let gateway = egress.gateway(rules(setup.session_rules), Some(scanner));
        gateway.authority().unwrap();
        let scheme = if setup.server == Protocol::Plain { "http" } else { "https" };
        let endpoint =
            |host: &str| format!("{scheme}://{host}:{}{}", address.port(), setup.base).parse().unwrap();
        let calls = Arc::<Mutex<Vec<ModelCall>>>::default();
        let log = Arc::clone(&calls);
        let pem = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, &certificate);
        let pem = format!("-----BEGIN CERTIFICATE-----\n{pem}\n-----END CERTIFICATE-----\n");
        let agent = Arc::new(Agent::new(AgentConfig {
            rules: rules(&format!(
                "network_rules: {{name: model, domains: [api.test, other.test], decision: allow}}\n{}",
                setup.agent_rules
            )),
            endpoints: vec![endpoint(HOST), endpoint("other.test")],
            keys: vec![ModelKey {
                placeholder: PLACEHOLDER.to_owned(),
                value: KEY.into(),
                endpoints: vec![endpoint(HOST)],
            }],
            certificates: if setup.trusts_server { pem } else { String::new() },
            secrets: Arc::clone(&secrets),
            restores_text: setup.restores_text,
            pins: Pins { store: PinStore("/nonexistent".into()), agent: "test".to_owned() },
            before_request: Box::new(|| ()),
            log: Box::new(move |call| log.lock().push(call.clone())),
        }));
        gateway.attach("agent".into(), &agent);
        Self {
            gateway,
            agent,
            secrets,
            api,
            address,
            calls,
            refusals: Arc::default(),
            certificate,
            _hosts: hosts,
        }
    }

    /// A socket of the agent's, or of a tool call's, that is meant for `peer`.
    pub async fn socket(&self, peer: SocketAddr, is_agents: bool) -> TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let agent = self.gateway.agent(if is_agents { "agent" } else { "" });
        let observer = Arc::new(Process { agent, refusals: Arc::clone(&self.refusals) });
        let port = socket.local_addr().unwrap().port();
        let listener = self.gateway.divert(port, peer, Transport::Tcp, false, observer).unwrap();
        socket.connect(listener).await.unwrap()
    }

    pub async fn client(&self, protocol: Protocol) -> Client {
        self.client_on(self.socket(self.address, true).await, protocol).await
    }

    pub async fn client_on(&self, stream: TcpStream, protocol: Protocol) -> Client {
        stream.set_nodelay(true).unwrap();
        let stream: Box<dyn Stream> = if protocol == Protocol::Plain {
            Box::new(stream)
        } else {
            let authority =
                CertificateDer::from_pem_slice(self.gateway.authority().unwrap().certificate.as_bytes());
            let mut roots = rustls::RootCertStore::empty();
            roots.add_parsable_certificates([authority.unwrap(), self.certificate.clone()]);
            let tls =
                rustls::ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
            let mut tls = tls.unwrap().with_root_certificates(roots).with_no_client_auth();
            tls.alpn_protocols = protocols(protocol);
            Box::new(
                TlsConnector::from(Arc::new(tls)).connect(HOST.try_into().unwrap(), stream).await.unwrap(),
            )
        };
        if protocol == Protocol::Http2 {
            let (sender, driver) =
                client::http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
            tokio::spawn(driver);
            return Client::Http2(sender);
        }
        let (sender, driver) = client::http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(driver);
        Client::Http1(sender)
    }

    pub fn will_answer(&self, body: Body) {
        self.api.replies.lock().push_back(Response::new(body));
    }

    /// The latest request that reached the API.
    pub fn received(&self) -> (Parts, Bytes) {
        self.api.seen.lock().pop().unwrap()
    }
}

pub enum Client {
    Http1(client::http1::SendRequest<Body>),
    Http2(client::http2::SendRequest<Body>),
}

pub fn post(path: &str) -> hyper::http::request::Builder {
    Request::post(path).header("x-api-key", PLACEHOLDER)
}

impl Client {
    pub async fn send(&mut self, request: hyper::http::request::Builder, body: Body) -> Response<Incoming> {
        let mut request = request.body(body).unwrap();
        match self {
            Self::Http1(sender) => {
                request.headers_mut().entry("host").or_insert(HOST.parse().unwrap());
                sender.ready().await.unwrap();
                sender.send_request(request).await.unwrap()
            }
            Self::Http2(sender) => {
                let host = request.headers_mut().remove("host").unwrap_or(HOST.parse().unwrap());
                *request.uri_mut() =
                    format!("https://{}{}", host.to_str().unwrap(), request.uri()).parse().unwrap();
                sender.send_request(request).await.unwrap()
            }
        }
    }

    /// The reply's status and text.
    pub async fn ask(
        &mut self,
        request: hyper::http::request::Builder,
        body: impl AsRef<[u8]>,
    ) -> (u16, String) {
        let (head, body) = self.send(request, Body::of([body])).await.into_parts();
        (head.status.as_u16(), String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap())
    }
}
