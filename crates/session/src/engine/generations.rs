//! Follows changes to the config file.
//!
//! Some images start the daemon from a stub, and their provisioner writes the real config later and
//! takes the running daemon for its own. So the file is read again before each session starts.

use std::sync::Arc;

use agentsh_audit::export::Exporter;

use super::Engine;
use crate::Error;
use crate::network::Network;

impl Engine {
    pub fn newest(self: &Arc<Self>) -> Arc<Self> {
        self.shared.newest.lock().clone().unwrap_or_else(|| Arc::clone(self))
    }

    /// The engine for the config as it is now. A config that does not load starts no session.
    pub(super) async fn refreshed(self: &Arc<Self>) -> Result<Arc<Self>, Error> {
        let current = self.newest();
        if current.config.file.is_none() || current.shared.socket.is_none() {
            return Ok(current);
        }
        super::blocking(move || current.successor()).await
    }

    fn successor(self: Arc<Self>) -> Result<Arc<Self>, Error> {
        let Some(config) = self.config.reread()? else { return Ok(self) };
        config.check_company_mode()?;
        let network = Arc::new(Network::new(&config)?);
        self.shared.ports.lock().iter().for_each(|&address| network.egress.shield(address));
        let exporter = Exporter::start(&config.audit, &self.log)?;
        let warnings = exporter.warnings.clone();
        let replaced = std::mem::replace(&mut *self.shared.exporter.lock(), exporter);
        drop(replaced);
        tracing::info!("the config has changed, and new sessions follow it");
        config.notices.iter().chain(&warnings).for_each(|notice| tracing::warn!("warning: {notice}"));
        let next =
            Arc::new(Self { config, network, log: Arc::clone(&self.log), shared: Arc::clone(&self.shared) });
        *self.shared.newest.lock() = Some(Arc::clone(&next));
        Ok(next)
    }
}
