//! One session's state, and the questions that its resolver and its proxy both ask.

use std::cell::Cell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use agentsh_policy::Rule;
use agentsh_policy::network::{ECOSYSTEMS, Endpoint, RegistryHosts, RegistryRecord};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use crate::credentials::HeldSecret;
use crate::dns::answers::DnsAnswers;
use crate::egress::Egress;
use crate::gateway::{OpenSocket, PolicySource};
use crate::listeners::ExpectedFlows;
use crate::proxy::early::Early;
use crate::proxy::scan::Scanner;
use crate::tls::SessionCa;

/// How many pushes are read at a time. Each takes a thread, and some memory.
const MAX_PUSHES: usize = 4;

pub struct NetSession {
    pub id: u64,
    pub egress: Arc<Egress>,
    pub rules: PolicySource,
    pub answers: Mutex<DnsAnswers>,
    pub arrivals: ExpectedFlows,
    pub early: Early,
    pub scanner: Option<Scanner>,
    pub authority: OnceLock<SessionCa>,
    pub open_socket: OnceLock<OpenSocket>,
    pub credentials: Mutex<Vec<Arc<HeldSecret>>>,
    /// The hosts that `git_rules` name: when each was looked up, and its addresses.
    pub git_hosts: Mutex<HashMap<String, (Instant, Vec<IpAddr>)>>,
    pub pushes: Semaphore,
    /// Closes when the gateway is dropped.
    alive: watch::Receiver<()>,
}

/// The registries as far as they are known without waiting. It notes the first one that is not.
pub struct KnownHosts<'a> {
    registries: &'a dyn RegistryRecord,
    fetched: &'a [(&'static str, Arc<[Endpoint]>)],
    pub missing: Cell<Option<&'static str>>,
}

impl RegistryHosts for KnownHosts<'_> {
    fn ports(&self, ecosystem: &'static str, host: &str) -> Vec<u16> {
        let fetched = self.fetched.iter().find(|(name, _)| *name == ecosystem).map(|(_, it)| Arc::clone(it));
        let Some(endpoints) = fetched.or_else(|| self.registries.known(ecosystem)) else {
            self.missing.set(self.missing.get().or(Some(ecosystem)));
            return Vec::new();
        };
        Endpoint::ports_at(&endpoints, host)
    }
}

impl NetSession {
    pub fn new(
        egress: Arc<Egress>,
        rules: PolicySource,
        scanner: Option<Scanner>,
        alive: watch::Receiver<()>,
    ) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        Self {
            id,
            egress,
            rules,
            answers: Mutex::default(),
            arrivals: ExpectedFlows::default(),
            early: Early::default(),
            scanner,
            authority: OnceLock::new(),
            open_socket: OnceLock::new(),
            credentials: Mutex::default(),
            git_hosts: Mutex::default(),
            pushes: Semaphore::new(MAX_PUSHES),
            alive,
        }
    }

    /// Runs `work` until it ends or the gateway is dropped.
    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        let mut alive = self.alive.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = alive.changed() => {}
                _ = work => {}
            }
        });
    }

    pub fn known_hosts(&self) -> KnownHosts<'_> {
        KnownHosts { registries: &*self.egress.registries, fetched: &[], missing: Cell::new(None) }
    }

    /// Answers `question`, first reading the registries if the answer hangs on them and their file has changed.
    pub async fn ask<T>(&self, question: impl Fn(&dyn RegistryHosts) -> T) -> T {
        let mut fetched = Vec::new();
        loop {
            let ecosystem = {
                let hosts = KnownHosts { fetched: &fetched, ..self.known_hosts() };
                let answer = question(&hosts);
                let Some(ecosystem) = hosts.missing.get() else { return answer };
                ecosystem
            };
            let registries = Arc::clone(&self.egress.registries);
            let endpoints = tokio::task::spawn_blocking(move || registries.recorded(ecosystem)).await;
            fetched.push((ecosystem, endpoints.unwrap_or_default()));
        }
    }

    /// The threat feed that lists `name`. A bad entry in a feed must not stop every install, so
    /// registries are exempt.
    pub async fn listed(&self, name: &str) -> Option<Arc<Rule>> {
        let feeds = self.egress.feeds.as_ref()?;
        if !feeds.is_fetching() {
            feeds.check(name)?;
        }
        let exempt = self.ask(|hosts| ECOSYSTEMS.iter().any(|it| !hosts.ports(it, name).is_empty())).await;
        if exempt || (self.rules)().preset_registries.iter().any(|it| it == name) {
            return None;
        }
        feeds.fetched().await;
        feeds.check(name)
    }

    /// The names under which this session can have learnt `address`, the latest answer first.
    pub fn names_of(&self, address: IpAddr) -> Vec<String> {
        let mut names = self.answers.lock().names(address).to_vec();
        names.extend_from_slice(self.egress.resolver.hosts().names(address));
        names
    }
}
