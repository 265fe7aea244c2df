//! The proxy: it learns which name a connection is for, judges it, and dials that name itself.

mod dial;
mod http;
mod plan;
mod sniff;
pub mod upstream;

use std::io::{self, Cursor};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use agentsh_policy::network::Host;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;

use self::dial::Link;
use self::http::Handover;
use self::plan::{Cargo, Failure, Plan, Target};
use self::sniff::Protocol;
use crate::listeners::Caller;

/// For each direction of a connection.
const BUFFER: usize = 128 << 10;
/// How long a client may stay silent before we dial, in case the server is to speak first.
const SILENCE: Duration = Duration::from_millis(100);
/// FTP, SSH, SMTP, POP3, IMAP, mail submission and MySQL, where there is no point in waiting.
const SERVER_FIRST_PORTS: [u16; 7] = [21, 22, 25, 110, 143, 587, 3306];
/// How much longer a silent client gets to name a host, when its address alone leads nowhere.
const LAST_CHANCE: Duration = Duration::from_secs(1);
/// A fatal `access_denied` alert, which TLS clients put into words.
const TLS_ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(_) => io::ErrorKind::PermissionDenied.into(),
            Failure::Unreachable(error) => error,
        }
    }
}

/// Serves a connection that was meant for `peer`, or with `None` one to the explicit proxy.
pub async fn serve(caller: &Caller, client: TcpStream, peer: Option<SocketAddr>) -> io::Result<()> {
    let socket = client.as_fd().try_clone_to_owned()?;
    let outcome = match peer {
        Some(peer) => {
            let target =
                Target { host: Host::Address(peer.ip()), port: peer.port(), dialled: Some(peer.ip()) };
            carry(caller, client, target, None).await
        }
        None => explicit(caller, client).await,
    };
    if outcome.is_err() {
        // A reset, so that a broken transfer does not look like a finished one.
        rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    }
    outcome
}

async fn explicit(caller: &Caller, client: TcpStream) -> io::Result<()> {
    let Some(Handover { client, target, link }) = http::serve(caller, client, None, None).await? else {
        return Ok(());
    };
    // A tunnel is judged like any connection, or it could carry any name to an allowed address.
    carry(caller, TokioIo::new(client.await.map_err(io::Error::other)?), target, Some(link)).await
}

/// Carries a connection to `target`. A `link` is one that has been judged and opened for it already.
async fn carry(
    caller: &Caller,
    mut client: impl Stream,
    target: Target,
    mut link: Option<Link>,
) -> io::Result<()> {
    let mut seen = Vec::with_capacity(4096);
    let mut spoke = false;
    if link.is_none() {
        tokio::select! {
            biased;
            read = client.read_buf(&mut seen) => spoke = read.map(|_| true)?,
            opened = open_for_silent_client(caller, &target) => link = Some(opened?),
        }
    }
    if let Some(link) = link.as_mut().filter(|_| !spoke) {
        let mut probe = [0];
        tokio::select! {
            biased;
            read = client.read_buf(&mut seen) => drop(read?),
            _ = link.stream.peek(&mut probe) => return relay(&mut client, &mut link.stream).await,
        }
    }

    let (claimed, cargo) = match sniff::identify(&mut client, &mut seen).await? {
        Protocol::Tls(name) => (target.claiming(name), Cargo::Tunnel),
        Protocol::Other => (target.clone(), Cargo::Other),
        Protocol::Http => {
            let (reader, writer) = tokio::io::split(client);
            let rewound = tokio::io::join(Cursor::new(seen).chain(reader), writer);
            return http::serve(caller, rewound, Some(target), link).await.map(drop);
        }
    };
    let opened = match link {
        Some(link) if claimed == target => Ok(link),
        spare => Plan::make(&caller.session, &claimed, cargo).await.open(caller, spare).await,
    };
    if cargo == Cargo::Tunnel && matches!(opened, Err(Failure::Refused(_))) {
        return client.write_all(&TLS_ACCESS_DENIED).await;
    }
    let mut server = opened?.stream;
    server.write_all(&seen).await?;
    relay(&mut client, &mut server).await
}

/// Dropped as soon as the client speaks, so it reports only at its very end.
async fn open_for_silent_client(caller: &Caller, target: &Target) -> Result<Link, Failure> {
    let server_first = SERVER_FIRST_PORTS.contains(&target.port);
    if !server_first {
        sleep(SILENCE).await;
    }
    let plan = Plan::make(&caller.session, target, Cargo::Other).await;
    let dialled = plan.dial(&caller.session.egress).await;
    if dialled.is_err() && !server_first {
        sleep(LAST_CHANCE).await;
    }
    plan.report(caller, dialled)
}

/// Copies both ways until both have ended, passing each end on as it comes.
async fn relay(client: &mut impl Stream, server: &mut impl Stream) -> io::Result<()> {
    tokio::io::copy_bidirectional_with_sizes(client, server, BUFFER, BUFFER).await.map(drop)
}
