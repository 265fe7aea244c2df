//! Joins a session's socket broker to its resolver and proxy.

pub mod agent;
mod java;
mod sources;
mod traveller;
mod trust;
mod way_out;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use agentsh_broker::{Departure, Route};
use agentsh_egress::{Egress, EgressConfig, Transport, Upstream};
use agentsh_packages::registries::Registries;
use agentsh_supervisor::past_the_shim;

use self::sources::Operator;
use self::traveller::Traveller;
pub use self::way_out::WayOut;
use crate::config::Config;
use crate::{Error, places};

/// The daemon's way out.
pub struct Network {
    pub egress: Arc<Egress>,
    pub registries: Arc<Registries>,
    registries_file: PathBuf,
    /// A company proxy lies beyond ours.
    is_chained: bool,
    dlp: agentsh_dlp::Config,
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

impl agentsh_broker::Egress for WayOut {
    fn route(&self, peer: SocketAddr, is_datagram: bool) -> Route {
        match self.gateway.route(peer, transport(is_datagram)) {
            agentsh_egress::Route::Judged => Route::Direct,
            agentsh_egress::Route::Divert | agentsh_egress::Route::Ours => Route::Divert,
            agentsh_egress::Route::Forbidden => Route::Forbidden,
        }
    }

    fn dials_first(&self, peer: SocketAddr, blocks: bool) -> bool {
        self.gateway.dials_first(peer, blocks)
    }

    fn dial(&self, departure: &Departure, blocks: bool) -> agentsh_broker::Dialling {
        let agent = departure.sender.grant.as_deref().and_then(|grant| self.gateway.agent(grant));
        let witness = Arc::new(Traveller::new(Arc::clone(&departure.sender), agent));
        Box::pin(self.gateway.dial((departure.source_port, departure.peer), blocks, witness))
    }

    fn divert(&self, departure: Departure) -> std::io::Result<SocketAddr> {
        let Departure { source_port, peer, is_datagram, ipv6_only, sender } = departure;
        let agent = sender.grant.as_deref().and_then(|grant| self.gateway.agent(grant));
        self.gateway.divert(
            source_port,
            peer,
            transport(is_datagram),
            ipv6_only,
            Arc::new(Traveller::new(sender, agent)),
        )
    }
}
