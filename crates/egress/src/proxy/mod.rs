//! The proxy: it learns which name a connection is for, judges it, and dials that name itself.

pub mod body;
mod dial;
pub mod early;
mod http;
mod outbound;
pub mod plan;
pub mod scan;
pub mod scrub;
pub mod services;
mod sniff;
pub mod upstream;
mod wire;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use self::dial::ServerStream;
use self::http::{Handover, HttpOrigin};
use self::plan::{Carrying, DialError, Plan, Target};
use self::sniff::{PATIENCE, Protocol};
use self::wire::Wire;
use crate::git;
use crate::listeners::Flow;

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

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Duplex for T {}

impl From<DialError> for io::Error {
    fn from(failure: DialError) -> Self {
        match failure {
            DialError::Refused(_) => io::ErrorKind::PermissionDenied.into(),
            DialError::Unreachable(error) => error,
        }
    }
}

/// Serves a connection that was meant for `peer`, or with `None` one to the explicit proxy.
pub async fn serve(caller: &Flow, client: TcpStream, peer: Option<SocketAddr>) -> io::Result<()> {
    let client = Wire::new(client);
    let outcome = match peer {
        Some(peer) => carry(caller, client.share(), Target::at(peer), None).await,
        None => Box::pin(explicit(caller, &client)).await,
    };
    if outcome.is_err() {
        // So that a broken transfer does not look like a finished one.
        client.reset()?;
    }
    outcome
}

async fn explicit(caller: &Flow, client: &Wire) -> io::Result<()> {
    let served = http::serve(caller, Box::new(client.share()), HttpOrigin::Proxy, None).await?;
    let Some(Handover { client: upgraded, target, link }) = served else { return Ok(()) };
    let parts = upgraded.await.map_err(io::Error::other)?.downcast::<TokioIo<Box<dyn Duplex>>>();
    let early = parts.map_err(|_| io::Error::other("the connection has changed its type"))?.read_buf;
    // A tunnel is judged like any connection, or it could carry any name to an allowed address.
    carry(caller, client.share().rewound(early), target, link).await
}

/// Carries a connection to `target`. A `link` is one that has been opened for it already, and over
/// which the policy lets anything pass.
async fn carry(
    caller: &Flow,
    mut client: Wire,
    target: Target,
    mut link: Option<ServerStream>,
) -> io::Result<()> {
    let mut seen = Vec::with_capacity(4096);
    let (mut spoke, mut git_plan) = (false, None);
    if link.is_none() {
        tokio::select! {
            biased;
            read = client.read_buf(&mut seen) => spoke = read.map(|_| true)?,
            opened = open_for_silent_client(caller, &target) => {
                let (opened, plan) = opened?;
                (link, git_plan) = (Some(opened), Some(plan).filter(|plan| plan.git_host.is_some()));
            }
        }
    }
    if let Some(link) = link.as_mut().filter(|_| !spoke) {
        let mut greeting = Vec::new();
        tokio::select! {
            biased;
            read = client.read_buf(&mut seen) => drop(read?),
            read = link.stream.read_buf(&mut greeting) => {
                read?;
                git_plan.iter().try_for_each(|plan| git::hosts::admit(plan, caller, &greeting, true))?;
                client.write_all(&greeting).await?;
                return relay(&mut client, &mut link.stream).await;
            }
        }
    }

    let protocol = sniff::identify(&mut client, &mut seen).await?;
    let seen = bytes::Bytes::from(seen);
    let mut client = client.rewound(seen.clone());
    let (claimed, carrying) = match protocol {
        Protocol::Tls(name) => (target.claiming(name), Carrying::Tunnel),
        Protocol::Other => (target.clone(), Carrying::Other),
        Protocol::Http => {
            return http::serve(caller, Box::new(client), HttpOrigin::Plain(target), link).await.map(drop);
        }
    };
    let is_tls = matches!(carrying, Carrying::Tunnel);
    let opened = match link {
        Some(link) if claimed == target && !link.rewrites_sni && git_plan.is_none() => Ok(link),
        spare => {
            let plan = Box::pin(Plan::make(caller, &claimed, carrying)).await;
            if !is_tls {
                git::hosts::admit(&plan, caller, &seen, false)?;
            }
            match caller.session.authority.get() {
                _ if !is_tls || !plan.opens_tls() => Box::pin(plan.open(caller, spare)).await,
                None => Err(plan.refuse(caller, caller.policy().network.opaque.clone())),
                Some(authority) => {
                    drop(spare);
                    let (opened, is_http2) =
                        timeout(PATIENCE, Box::pin(authority.accept(&claimed.host, client))).await??;
                    if is_http2 {
                        return Box::pin(http::serve_http2(caller, opened, claimed)).await;
                    }
                    return http::serve(caller, opened, HttpOrigin::Secure(claimed), None).await.map(drop);
                }
            }
        }
    };
    if is_tls && matches!(opened, Err(DialError::Refused(_))) {
        return client.write_all(&TLS_ACCESS_DENIED).await;
    }
    relay(&mut client, &mut opened?.stream).await
}

/// Dropped as soon as the client speaks, so it reports only at its very end.
async fn open_for_silent_client(
    caller: &Flow,
    target: &Target,
) -> Result<(ServerStream, Box<Plan>), DialError> {
    let server_first = SERVER_FIRST_PORTS.contains(&target.port);
    if !server_first {
        sleep(SILENCE).await;
    }
    // Boxed, like each rare step here, because a task is as large as its largest state.
    let plan = Box::pin(Plan::make(caller, target, Carrying::Other)).await;
    let dialled = Box::pin(plan.dial(&caller.session)).await;
    if dialled.is_err() && !server_first {
        sleep(if plan.inspect { PATIENCE } else { LAST_CHANCE }).await;
    }
    Ok((plan.report(caller, dialled)?, Box::new(plan)))
}

/// Copies both ways until both have ended, passing each end on as it comes.
async fn relay(client: &mut impl Duplex, server: &mut impl Duplex) -> io::Result<()> {
    tokio::io::copy_bidirectional_with_sizes(client, server, BUFFER, BUFFER).await.map(drop)
}

#[cfg(test)]
mod tests;
