//! The config's part about the API: where it listens, who may call, and how much they may send.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use agentsh_policy::ValueError;
use agentsh_policy::yaml::{Word, keyword, line};
use http::header::HeaderName;

use super::Fault;
use super::document::{ConfigDocument, set_to};

const HTTP_PORT: u16 = 18080;
const GRPC_PORT: u16 = 9090;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub at: SocketAddr,
    /// Somebody chose it, so the daemon does not start without it.
    pub is_required: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ApiConfig {
    pub http: Option<Address>,
    pub grpc: Option<Address>,
    /// With one, every caller over TCP needs a key.
    pub keys_file: Option<PathBuf>,
    /// The most that the unix socket's mode may allow.
    pub socket_mode: u32,
    pub key_header: HeaderName,
    /// For a request's head, and again for its body.
    pub read_timeout: Duration,
    pub max_request_bytes: usize,
    pub health_path: String,
    pub readiness_path: String,
    pub metrics_path: Option<String>,
}

impl ApiConfig {
    pub(super) fn read(document: &ConfigDocument, folder: &Path) -> Result<Self, Fault> {
        let ConfigDocument { server, auth, health, metrics, .. } = document;
        let usual_http = Address { at: (Ipv4Addr::LOCALHOST, HTTP_PORT).into(), is_required: false };
        let chosen =
            |addr: &Option<Word<ListenAddr>>| addr.map(|addr| Address { at: addr.0.0, is_required: true });
        let usual_grpc = Address { at: (Ipv4Addr::LOCALHOST, GRPC_PORT).into(), is_required: true };
        let route =
            |path: &Option<Word<UrlPath>>, usual: &str| path.clone().map_or(usual.into(), |it| it.0.0);

        let wants_keys = auth.r#type.as_ref().map(|kind| kind.value.0 == AuthType::ApiKey);
        let keys_file = match (wants_keys, &auth.api_key.keys_file) {
            _ if document.development.disable_auth.0.0 => None,
            (Some(true) | None, Some(file)) => Some(folder.join(&file.value)),
            (Some(true), None) => {
                return Err((
                    line(&auth.r#type).unwrap_or(1),
                    "this needs `auth.api_key.keys_file`".to_owned(),
                ));
            }
            (Some(false), Some(file)) => {
                return Err((file.line, "keys are listed, but `auth.type` is `none`".to_owned()));
            }
            (_, None) => None,
        };
        let read_timeout = match &server.http.read_timeout {
            Some(span) if span.value.0.0.is_zero() => {
                return Err((span.line, "no request can be read in no time".to_owned()));
            }
            given => given.as_ref().map_or(Duration::from_secs(30), |span| span.value.0.0),
        };
        let socket_mode = match &server.unix_socket.permissions {
            Some(mode) => u32::from_str_radix(mode.value.trim_start_matches("0o"), 8)
                .ok()
                .filter(|mode| *mode <= 0o777)
                .ok_or_else(|| (mode.line, format!("`{}` is not a mode such as 0660", mode.value)))?,
            None => 0o666,
        };
        Ok(Self {
            socket_mode,
            http: chosen(&server.http.addr)
                .or(Some(usual_http))
                .filter(|_| set_to(false, &server.http.enabled).is_none()),
            grpc: chosen(&server.grpc.addr.as_ref().map(|addr| addr.value))
                .or(set_to(true, &server.grpc.enabled).map(|_| usual_grpc))
                .filter(|_| set_to(false, &server.grpc.enabled).is_none()),
            keys_file,
            key_header: auth
                .api_key
                .header_name
                .clone()
                .map_or(HeaderName::from_static("x-api-key"), |name| name.0),
            read_timeout,
            max_request_bytes: server.http.max_request_size.map_or(10_000_000, |size| size.0.0),
            health_path: route(&health.path, "/health"),
            readiness_path: route(&health.readiness_path, "/ready"),
            metrics_path: set_to(false, &metrics.enabled).is_none().then(|| route(&metrics.path, "/metrics")),
        })
    }

    /// The TypeScript SDK's defaults for Sprites ask for gRPC on every address, and cannot name keys.
    /// Loopback is the part of that which is safe. Returns the address if it was changed.
    pub(super) fn narrow_grpc(&mut self) -> Option<SocketAddr> {
        let grpc = self.grpc.as_mut().filter(|it| self.keys_file.is_none() && it.at.ip().is_unspecified())?;
        grpc.at.set_ip(Ipv4Addr::LOCALHOST.into());
        Some(grpc.at)
    }

    /// Where to listen, once the environment has had its say.
    pub fn addresses(&self) -> Result<Vec<Address>, ValueError> {
        let mut addresses: Vec<Address> = Vec::new();
        for (name, configured) in [("AGENTSH_HTTP_ADDR", self.http), ("AGENTSH_GRPC_ADDR", self.grpc)] {
            let Some(mut address) = configured else { continue };
            if let Some(text) = std::env::var(name).ok().filter(|text| !text.is_empty()) {
                let ListenAddr(at) = text.parse().map_err(ValueError::within(name, &text))?;
                address = Address { at, is_required: true };
            }
            if self.keys_file.is_none() && !address.at.ip().to_canonical().is_loopback() {
                return Err(ValueError::unusable(
                    "",
                    &address.at.to_string(),
                    "can be reached from other machines, so it needs `auth.type: api_key` (and no `development.disable_auth`)",
                ));
            }
            addresses.retain(|other| other.at != address.at);
            addresses.push(address);
        }
        Ok(addresses)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct ListenAddr(SocketAddr);

agentsh_policy::scalars!(ListenAddr, AuthType, UrlPath, RequestSize);

impl FromStr for ListenAddr {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        let spelled = match word.trim().rsplit_once(':') {
            Some(("", port)) => format!("0.0.0.0:{port}"),
            Some(("localhost", port)) => format!("127.0.0.1:{port}"),
            _ => word.trim().to_owned(),
        };
        spelled
            .parse()
            .map(Self)
            .map_err(|_| ValueError::malformed(word, "an address such as 127.0.0.1:18080"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AuthType {
    None,
    ApiKey,
}

impl FromStr for AuthType {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        let built = [("none", Some(Self::None)), ("api_key", Some(Self::ApiKey))];
        let lacking = ["oidc", "hybrid", "jwt", "mtls"].map(|name| (name, None));
        keyword("auth type", word, &[built.as_slice(), &lacking].concat())?.ok_or_else(|| {
            ValueError::unusable(
                "",
                &format!("auth.type: {word}"),
                "asks for a check other than an API key, which this build lacks",
            )
        })
    }
}

#[derive(Debug, Clone)]
pub struct UrlPath(String);

impl FromStr for UrlPath {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        let is_path = word.starts_with('/') && !word.contains(['?', '#', ' ']);
        if !is_path || ["/api/", "/sessions/", "/agentsh."].iter().any(|taken| word.starts_with(taken)) {
            return Err(ValueError::malformed(word, "a free path such as /health"));
        }
        Ok(Self(word.to_owned()))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct RequestSize(usize);

impl FromStr for RequestSize {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        let bytes = agentsh_base::size::parse_size(word).ok().filter(|bytes| (1..=1 << 30).contains(bytes));
        let size = bytes.map(|bytes| Self(bytes as usize));
        size.ok_or_else(|| ValueError::malformed(word, "a size such as 10MB, of at most 1GiB"))
    }
}
