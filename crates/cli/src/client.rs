//! Reaching the daemon.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};

use agentsh_api::proto::agentsh_client::AgentshClient;
use agentsh_api::proto::sessions_client::SessionsClient;
use agentsh_base::path::owned as path;
use agentsh_session::config::Config;
use agentsh_session::places::SYSTEM_CONFIG_DIR;
use agentsh_shell_shim::{inside_session, locate};
use anyhow::{Context, Result, anyhow, bail};
use hyper_util::rt::TokioIo;
use rustix::process::geteuid;
use tonic::transport::{Channel, Endpoint};

use crate::args::DaemonArgs;

/// Room for the longest list of events.
const MAX_REPLY_BYTES: usize = 512 << 20;

type Reply<T> = Result<tonic::Response<T>, tonic::Status>;
pub type GrpcClient = SessionsClient<Channel>;

pub fn creates_on_demand() -> bool {
    std::env::var_os("AGENTSH_NO_AUTO").is_none_or(|value| value != "1")
}

fn runtime_folder() -> Option<Vec<u8>> {
    std::env::var_os("XDG_RUNTIME_DIR").map(|folder| folder.into_encoded_bytes())
}

impl DaemonArgs {
    /// A key that was ignored would leave its caller believing that its role limits them.
    pub fn check(&self) -> Result<()> {
        if self.api_key.is_some() {
            bail!(
                "the command line calls this machine's daemon as you, on its socket, and takes no --api-key; keys are for the HTTP API"
            );
        }
        Ok(())
    }

    fn named_socket(&self) -> Option<PathBuf> {
        self.server.as_deref()?.strip_prefix("unix://").map(PathBuf::from)
    }

    /// Where a daemon started with these arguments and this config listens.
    pub fn own_socket(&self, config: &Config) -> PathBuf {
        self.named_socket()
            .or(config.socket.clone())
            .unwrap_or_else(|| path(&locate::own_socket(runtime_folder().as_deref())))
    }

    fn sockets(&self) -> Result<Vec<PathBuf>> {
        let usual =
            locate::candidates(self.server.as_deref().map(str::as_bytes), runtime_folder().as_deref());
        let usual = usual
            .context("the command line reaches only the daemon on this machine; give --server as unix:///PATH, or use the HTTP API")?;
        let file = std::env::var_os("AGENTSH_CONFIG").map(PathBuf::from).or_else(Config::discover);
        // A config that does not load is the daemon's to complain about.
        let configured = file
            .filter(|_| self.named_socket().is_none())
            .and_then(|file| Config::load(Some(&file)).ok()?.socket);
        Ok(configured.into_iter().chain(usual.iter().map(|socket| path(socket))).collect())
    }

    /// `None` if no daemon is running.
    pub fn try_connect(&self) -> Result<Option<UnixStream>> {
        if inside_session() {
            let address = SocketAddr::from_abstract_name(agentsh_broker::SESSION_API_NAME)?;
            return UnixStream::connect_addr(&address)
                .map(Some)
                .context("cannot reach this session's daemon");
        }
        for socket in self.sockets()? {
            let stream = match UnixStream::connect(&socket) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                    continue;
                }
                outcome => {
                    outcome.with_context(|| format!("cannot reach the daemon at {}", socket.display()))?
                }
            };
            if !locate::is_trusted(std::os::fd::AsRawFd::as_raw_fd(&stream)) {
                bail!("{} is served by another user, who is not root", socket.display());
            }
            return Ok(Some(stream));
        }
        Ok(None)
    }

    pub fn connect(&self) -> Result<UnixStream> {
        // Finding the sockets reads the config, which a session may be refused.
        let Some(stream) = self.try_connect()? else {
            bail!(
                "no daemon is running at {}; start one with `agentsh server`",
                self.sockets()?[0].display()
            );
        };
        Ok(stream)
    }

    /// Starts the daemon if it is down. Where root runs one, a user does not get a laxer stand-in.
    pub fn connect_or_start(&self) -> Result<UnixStream> {
        if let Some(stream) = self.try_connect()? {
            return Ok(stream);
        }
        let is_roots = Path::new("/run/agentsh").exists()
            || Config::discover().is_some_and(|file| file.starts_with(SYSTEM_CONFIG_DIR));
        if creates_on_demand() && (geteuid().is_root() || !is_roots || self.named_socket().is_some()) {
            crate::server::detach(self, std::env::var_os("AGENTSH_CONFIG").map(PathBuf::from))?;
        }
        self.connect()
    }

    /// As [`Self::call_on`], to a daemon that must be running.
    pub fn call<T>(&self, call: impl AsyncFnOnce(GrpcClient) -> Reply<T>) -> Result<T> {
        self.call_on(self.connect()?, call)
    }

    /// Makes one call that is expected to answer promptly.
    pub fn call_on<T>(
        &self,
        stream: UnixStream,
        call: impl AsyncFnOnce(GrpcClient) -> Reply<T>,
    ) -> Result<T> {
        self.call_over(stream, async |channel| call(typed(channel)).await)
    }

    /// The same for the service whose messages are the JSON of the REST API.
    pub fn call_untyped<T>(&self, call: impl AsyncFnOnce(AgentshClient<Channel>) -> Reply<T>) -> Result<T> {
        self.call_over(self.connect()?, async |channel| {
            call(AgentshClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES)).await
        })
    }

    fn call_over<T>(&self, stream: UnixStream, call: impl AsyncFnOnce(Channel) -> Reply<T>) -> Result<T> {
        crate::runtime()?.block_on(async {
            let reply = tokio::time::timeout(self.client_timeout, async {
                call(channel(stream).await?).await.map_err(explain)
            })
            .await;
            Ok(reply.context("the daemon did not answer in time")??.into_inner())
        })
    }
}

pub fn explain(status: tonic::Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}

/// A client on a connection that is already made. It never reconnects, so no call is sent twice.
pub async fn over(stream: UnixStream) -> Result<GrpcClient> {
    channel(stream).await.map(typed)
}

fn typed(channel: Channel) -> GrpcClient {
    SessionsClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES)
}

async fn channel(stream: UnixStream) -> Result<Channel> {
    stream.set_nonblocking(true)?;
    let mut stream = Some(tokio::net::UnixStream::from_std(stream)?);
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().map(TokioIo::new).ok_or("the daemon has gone"))
    });
    Ok(Endpoint::from_static("http://localhost").connect_with_connector(connector).await?)
}
