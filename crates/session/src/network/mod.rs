//! Joins a session's socket broker to its resolver and proxy.

pub mod agent;
mod egress;
mod flow_recorder;
mod java;
mod sources;
mod trust;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use agentsh_broker::{Outgoing, Routing};
use agentsh_egress::{Egress, EgressConfig, Transport, Upstream};
use agentsh_packages::registries::Registries;
use agentsh_supervisor::past_the_shim;

pub use self::egress::SessionEgress;
use self::flow_recorder::FlowRecorder;
use self::sources::Operator;
use crate::config::Config;
use crate::{Error, places};

/// The daemon's way out.
pub struct Network {
    pub egress: Arc<Egress>,
    pub registries: Arc<Registries>,
    registries_file: PathBuf,
    /// A company proxy lies beyond ours.
    is_chained: bool,
    dlp: agentsh_dlp::DlpConfig,
    operator: Operator,
    /// Why the company proxy that the environment names is not used.
    pub problem: Option<String>,
}

impl Network {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let (upstream, problem) = match Upstream::from_environment() {
            Ok(upstream) => (upstream, None),
            Err(cause) => (Upstream::default(), Some(format!("{cause}; connections are made directly"))),
        };
        let is_chained = upstream.is_set();
        let registries_file = places::registries_file(config.file.as_deref());
        let registries = Arc::new(Registries::new(registries_file.clone()));
        registries.check()?;
        let egress =
            Egress::new(EgressConfig::of_this_machine(config.feeds.clone(), registries.clone(), upstream));
        Ok(Self {
            egress,
            registries,
            registries_file,
            is_chained,
            dlp: config.dlp.clone(),
            operator: Operator::new(config),
            problem,
        })
    }

    /// Asks the package clients that have never been asked, and returns what went wrong with them.
    pub fn learn_registries(&self, ecosystems: &[&str]) -> Result<Vec<String>, Error> {
        let registries = &self.registries;
        if ecosystems.iter().all(|ecosystem| registries.is_settled(ecosystem)) {
            return Ok(Vec::new());
        }
        // If this fails, so does recording them, which says why.
        let _ = self.registries_file.parent().map(|folder| places::make_own_dir(folder, 0o755));
        past_the_shim(|| registries.settle(ecosystems)).map_err(Error::io("ask the package clients"))
    }
}

fn transport(is_datagram: bool) -> Transport {
    if is_datagram { Transport::Udp } else { Transport::Tcp }
}

impl agentsh_broker::Egress for SessionEgress {
    fn route(&self, peer: SocketAddr, is_datagram: bool) -> Routing {
        match self.gateway.route(peer, transport(is_datagram)) {
            agentsh_egress::Route::Judged => Routing::Direct,
            agentsh_egress::Route::Divert | agentsh_egress::Route::Ours => Routing::Divert,
            agentsh_egress::Route::Forbidden => Routing::Forbidden,
        }
    }

    fn dials_first(&self, peer: SocketAddr, blocks: bool) -> bool {
        self.gateway.dials_first(peer, blocks)
    }

    fn dial(&self, outgoing: &Outgoing, blocks: bool) -> agentsh_broker::DialFuture {
        let agent = outgoing.sender.grant.as_deref().and_then(|grant| self.gateway.agent(grant));
        let observer = Arc::new(FlowRecorder::new(Arc::clone(&outgoing.sender), agent));
        Box::pin(self.gateway.dial((outgoing.source_port, outgoing.peer), blocks, observer))
    }

    fn divert(&self, outgoing: Outgoing) -> std::io::Result<SocketAddr> {
        let Outgoing { source_port, peer, is_datagram, ipv6_only, sender } = outgoing;
        let agent = sender.grant.as_deref().and_then(|grant| self.gateway.agent(grant));
        self.gateway.divert(
            source_port,
            peer,
            transport(is_datagram),
            ipv6_only,
            Arc::new(FlowRecorder::new(sender, agent)),
        )
    }
}
