//! Dialling a server while the client is still in `connect`, so that it learns there that the server is down,
//! or that the policy leaves no way to it.
//!
//! Nothing is sent on such a connection until a plan for what the client then says allows the same ways.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::SERVER_FIRST_PORTS;
use super::dial::{CONNECT_TIME, Hop, ServerStream, open_first};
use super::plan::{Carrying, Plan, Target};
use crate::listeners::Flow;
use crate::recent::Recent;

/// How long a `connect` that should not block is held.
const PATIENCE: Duration = Duration::from_millis(250);
/// For this long after a server has answered, such a `connect` is not held at all.
const TRUST_TIME: Duration = Duration::from_secs(2);
/// A connection that no client has come for is then closed.
const KEEP_TIME: Duration = Duration::from_secs(5);
/// A client of these is better served by a 403 that names the rule, and may yet claim a name that is allowed.
const WEB_PORTS: [u16; 4] = [80, 443, 8080, 8443];

struct Dialling {
    source_port: u16,
    hops: Vec<Hop>,
    outcome: oneshot::Receiver<io::Result<ServerStream>>,
}

#[derive(Default)]
pub struct Early {
    dialling: Mutex<Vec<Dialling>>,
    answered: Mutex<Recent<SocketAddr, Instant>>,
}

impl Early {
    pub fn has_just_answered(&self, peer: SocketAddr) -> bool {
        self.answered.lock().get(&peer).is_some_and(|when| when.elapsed() < TRUST_TIME)
    }

    /// A connection by one of `hops` that is open already, or on its way.
    pub async fn take(&self, hops: &[Hop]) -> Option<io::Result<ServerStream>> {
        let found = self.dialling.lock().extract_if(.., |it| it.hops == hops).next();
        found?.outcome.await.ok()
    }

    pub fn forget(&self, source_port: u16) {
        self.dialling.lock().retain(|it| it.source_port != source_port);
    }
}

/// What will become of a connection, whichever name the client means by its address.
enum Prediction {
    Refused(Plan),
    Dialled(Plan, Vec<Hop>),
}

/// The hops that stand for `peer`. Through a company proxy, or with a fallback, they hang on what is sent.
fn hops_for(plan: &Plan, peer: SocketAddr) -> Option<Vec<Hop>> {
    let hops = Vec::from_iter(plan.ways.iter().map(|way| way.hop.clone()));
    let redirected = plan.ways.iter().filter(|way| way.is_redirected()).count();
    match redirected {
        _ if hops.iter().any(|hop| matches!(hop, Hop::Tunnel(..) | Hop::Forward(..))) => None,
        0 => hops.contains(&Hop::Direct(peer)).then(|| vec![Hop::Direct(peer)]),
        _ => (redirected == hops.len()).then_some(hops),
    }
}

async fn dry_run(caller: &Flow, peer: SocketAddr) -> Option<Prediction> {
    let bare = Target::at(peer);
    let names = caller.session.names_of(peer.ip());
    // A client that has an address from elsewhere can still claim a name, unless the server speaks first.
    let mut may_refuse =
        !WEB_PORTS.contains(&peer.port()) && (!names.is_empty() || SERVER_FIRST_PORTS.contains(&peer.port()));
    let (mut found, mut last) = (None::<(Plan, Vec<Hop>)>, None);
    for name in names.into_iter().map(Some).chain([None]) {
        let plan = Plan::given(caller, &bare.claiming(name), Carrying::Tunnel, &[]).await;
        if plan.ways.is_empty() {
            may_refuse &= plan.is_final_refusal();
            last = Some(plan);
            continue;
        }
        let hops = hops_for(&plan, peer)?;
        if found.get_or_insert((plan, hops.clone())).1 != hops {
            return None;
        }
    }
    match found {
        Some((plan, hops)) => Some(Prediction::Dialled(plan, hops)),
        None => last.filter(|_| may_refuse).map(Prediction::Refused),
    }
}

/// Sends `failure` if the server cannot be reached, and drops it as soon as the client may go on.
pub async fn dial(
    caller: Flow,
    (source_port, peer): (u16, SocketAddr),
    blocks: bool,
    failure: oneshot::Sender<io::Error>,
) {
    let (plan, hops) = match Box::pin(dry_run(&caller, peer)).await {
        Some(Prediction::Dialled(plan, hops)) => (plan, hops),
        Some(Prediction::Refused(plan)) => {
            drop(plan.fail(&caller));
            return drop(failure.send(Errno::ACCESS.into()));
        }
        None => return,
    };
    let (early, (opened, outcome)) = (&caller.session.early, oneshot::channel());
    early.dialling.lock().push(Dialling { source_port, hops: hops.clone(), outcome });
    let mut attempt = Box::pin(open_first(&caller.session, &hops));
    let stream = match timeout(if blocks { 2 * CONNECT_TIME } else { PATIENCE }, &mut attempt).await {
        Ok(Err(cause)) => {
            early.forget(source_port);
            hops.first().and_then(|hop| plan.way_by(hop)).inspect(|way| plan.record(&caller, way));
            // A redirect's socket file may be missing, which no TCP client expects to hear.
            let is_socket = matches!(hops[..], [Hop::Socket(_)]);
            return drop(failure.send(if is_socket { Errno::CONNREFUSED.into() } else { cause }));
        }
        Ok(stream) => {
            early.answered.lock().insert(peer, Instant::now());
            drop(failure);
            stream
        }
        Err(_) => {
            drop(failure);
            attempt.await
        }
    };
    if opened.send(stream).is_ok() {
        sleep(KEEP_TIME).await;
        early.forget(source_port);
    }
}
