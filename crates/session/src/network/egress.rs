//! One session's way out, and what its commands need in their environment to use it.

use std::collections::HashSet;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use agentsh_base::text::lossy;
use agentsh_broker::{Identity, LivePolicy};
use agentsh_dlp::{DlpMode, Redactor, Scope, Secrets};
use agentsh_egress::{Egress, Gateway, HeldSecret, Scanner};
use agentsh_policy::environment::{self, Variables, name_of};
use agentsh_policy::network::{Credential, Placeholder, RedirectTarget, SecretSource, Service};
use agentsh_policy::{LoadError, Notice, Policy};
use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::Network;
use super::sources::{Operator, Sources};
use super::trust::Trust;
use crate::Error;
use crate::policies::as_user;

const PROXY_VARIABLES: [&[u8]; 3] = [b"http_proxy", b"https_proxy", b"all_proxy"];

pub struct SessionEgress {
    pub(super) gateway: Gateway,
    egress: Arc<Egress>,
    is_chained: bool,
    operator: Operator,
    pub(super) owner: Identity,
    /// As it was at the start.
    policy: Arc<Policy>,
    output_secrets: Arc<Secrets>,
    state: Mutex<EgressState>,
}

#[derive(Default)]
struct EgressState {
    services: Vec<Arc<Service>>,
    held: Vec<(Credential, Arc<HeldSecret>)>,
    /// The variables that a secret has come from. A reload does not give one back to the session.
    sources: Vec<String>,
    /// The hidden variables that a caller has been told of.
    announced: HashSet<String>,
    trust: Option<Trust>,
    notices: Vec<Notice>,
}

impl SessionEgress {
    pub fn new(network: &Network, owner: &Identity, live: &LivePolicy) -> Result<Self, Error> {
        let output_secrets = Arc::new(Secrets::new(Redactor::new(&network.dlp, Scope::Output)));
        let outbound_secrets = Arc::new(output_secrets.in_scope(Scope::Outbound));
        let scanner = (network.dlp.mode != DlpMode::Disabled)
            .then(|| Scanner::new(network.dlp.outbound, outbound_secrets));
        let (policy, live) = (Arc::clone(&live.read()), Arc::clone(live));
        let egress = Self {
            gateway: network.egress.gateway(Arc::new(move || Arc::clone(&live.read())), scanner),
            egress: Arc::clone(&network.egress),
            is_chained: network.is_chained,
            operator: network.operator.clone(),
            owner: owner.clone(),
            policy,
            output_secrets,
            state: Mutex::default(),
        };
        let owner = owner.clone();
        egress.gateway.open_sockets_with(move |path| as_user(&owner, || open_socket(path)));
        egress.adopt(&egress.policy)?;
        Ok(egress)
    }

    /// Fetches the secrets of a policy that is about to be put in force, and makes a certificate
    /// authority if it needs one. On an error the services stay as they were. It may block for seconds.
    pub fn adopt(&self, policy: &Policy) -> Result<(), Error> {
        let sources = Sources { operator: &self.operator, owner: &self.owner, policy: &self.policy };
        for redirect in policy.network.connect_redirects() {
            if let RedirectTarget::Socket(path) = &redirect.to
                && sources.can_change(Path::new(path))
            {
                let (name, origin) = (&redirect.rule.name, &redirect.rule.origin);
                let cause = format!(
                    "rule {name}: the session could point {path} at any socket; add a file rule that denies it"
                );
                return Err(LoadError::new(&origin.file, origin.line, cause).into());
            }
        }
        let (mut held, mut notices) = (Vec::new(), Vec::new());
        for service in policy.network.services() {
            let Some(credential) = &service.credential else { continue };
            held.push((credential.clone(), self.fetch(&sources, service, credential)?));
            notices.extend(sources.warning(service, credential));
        }
        if policy.opens_tls() && self.make_trust()? && !std::ptr::eq(policy, &*self.policy) {
            let text =
                "commands that are running already do not trust the session's new certificate authority";
            notices.push(Notice::warning(text));
        }
        let mut state = self.state.lock();
        if policy.opens_tls() {
            state.trust.iter_mut().try_for_each(Trust::include_java)?;
        }
        for (credential, _) in &held {
            if let SecretSource::Variable(name) = &credential.source
                && !state.sources.contains(name)
            {
                state.sources.push(name.clone());
            }
        }
        self.gateway.hold(held.iter().map(|(_, held)| Arc::clone(held)).collect());
        (state.services, state.held, state.notices) = (policy.network.services().to_vec(), held, notices);
        Ok(())
    }

    /// Makes the certificate authority and its bundle. False if they were there already.
    pub(super) fn make_trust(&self) -> Result<bool, Error> {
        let mut state = self.state.lock();
        if state.trust.is_some() {
            return Ok(false);
        }
        let authority = self.gateway.authority().map_err(Error::io("make a certificate authority"))?;
        let certificates = [authority.certificate.as_str(), &self.egress.roots().bundle].concat();
        state.trust = Some(Trust::new(certificates, &self.policy)?);
        Ok(true)
    }

    /// Removes the session's files now. The process may exit before the last reference is dropped.
    pub fn close(&self) {
        self.state.lock().trust = None;
    }

    /// What the user should hear about the policy that was last adopted.
    pub fn notices(&self) -> Vec<Notice> {
        self.state.lock().notices.clone()
    }

    fn fetch(
        &self,
        sources: &Sources<'_>,
        service: &Service,
        credential: &Credential,
    ) -> Result<Arc<HeldSecret>, Error> {
        let failed = |cause: String| {
            let (origin, source) = (&service.admission.origin, &credential.source);
            let cause = format!("service {}: cannot take its secret from {source}: {cause}", service.name);
            LoadError::new(&origin.file, origin.line, cause)
        };
        let secret = sources.fetch(service, credential).map_err(|cause| failed(cause.to_string()))?;
        // The name tells the redactor that this is no mere setting.
        self.output_secrets.learn_credential(&format!("{}-secret", service.name), &secret);
        // Running commands keep the placeholder that they have.
        let known = self.state.lock().held.iter().find_map(|(old, held)| {
            (held.is_for(service) && old.format == credential.format).then(|| held.placeholder().to_owned())
        });
        let placeholder = known.unwrap_or_else(|| placeholder(&credential.format));
        Ok(Arc::new(
            HeldSecret::new(service, secret, placeholder).map_err(|cause| failed(cause.to_string()))?,
        ))
    }

    /// Knows every injected credential, and every variable that was hidden from a command.
    pub fn output_secrets(&self) -> &Arc<Secrets> {
        &self.output_secrets
    }

    /// Has the values of these variables redacted from now on.
    pub fn learn_hidden(&self, hidden: &[Vec<u8>]) {
        hidden.iter().for_each(|entry| {
            self.output_secrets.learn(&lossy(name_of(entry)), environment::value_of(entry))
        });
    }

    /// Those of these hidden variables that no caller has been told of yet.
    pub fn unannounced(&self, mut names: Vec<String>) -> Vec<String> {
        let announced = &mut self.state.lock().announced;
        names.retain(|name| announced.insert(name.clone()));
        names
    }

    pub fn proxy_url(&self) -> io::Result<String> {
        self.gateway.proxy_address().map(|address| format!("http://{address}"))
    }

    /// The port of the proxy, if commands are pointed at it.
    pub fn proxy_port(&self) -> io::Result<Option<u16>> {
        let is_used = self.is_chained || !self.state.lock().services.is_empty();
        is_used.then(|| Ok(self.gateway.proxy_address()?.port())).transpose()
    }

    /// Takes the services' secrets out of a caller's environment. This comes before the policy's
    /// filter, since a rule for one program can bring back what that hides.
    pub fn withhold(&self, variables: &mut Variables) {
        let state = self.state.lock();
        let names = state.sources.iter().chain(state.held.iter().map(|(credential, _)| &credential.variable));
        let is_taken = |entry: &mut Vec<u8>| names.clone().any(|name| name.as_bytes() == name_of(entry));
        let mut taken: Variables = variables.extract_if(.., is_taken).collect();
        for (_, held) in &state.held {
            taken.retain(|entry| !entry.ends_with(held.placeholder().as_bytes()));
            variables.iter_mut().for_each(|entry| *entry = held.disguise(entry));
        }
        self.learn_hidden(&taken);
    }

    /// Gives a command the URLs and placeholders of the services, and the certificates to trust.
    pub fn equip(&self, variables: &mut Variables) -> io::Result<()> {
        self.replace_proxy(variables)?;
        let mut state = self.state.lock();
        for service in &state.services {
            let entry = format!("{}={}/svc/{}", service.variable, self.proxy_url()?, service.name);
            environment::set(variables, entry.into_bytes());
        }
        for (credential, held) in &state.held {
            environment::set(
                variables,
                format!("{}={}", credential.variable, held.placeholder()).into_bytes(),
            );
        }
        if let Some(trust) = &mut state.trust {
            trust.point(variables, &self.owner, &self.policy);
        }
        Ok(())
    }

    /// Points a command at our proxy wherever it would have used the company's, which we chain to
    /// once the policy has had its say.
    fn replace_proxy(&self, variables: &mut Variables) -> io::Result<()> {
        let is_proxy =
            |entry: &[u8]| PROXY_VARIABLES.iter().any(|name| name.eq_ignore_ascii_case(name_of(entry)));
        for entry in
            variables.iter_mut().filter(|entry| self.is_chained && is_proxy(entry) && !entry.ends_with(b"="))
        {
            *entry = [name_of(entry), b"=", self.proxy_url()?.as_bytes()].concat();
        }
        Ok(())
    }
}

fn open_socket(path: &str) -> io::Result<UnixStream> {
    // A server whose backlog is full must not hold up a thread.
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

fn placeholder(Placeholder { prefix, random, suffix }: &Placeholder) -> String {
    // It guards nothing, so it only has to be unlike any other text.
    let bytes = std::iter::repeat_with(|| uuid::Uuid::new_v4().into_bytes()).flatten();
    let letters: String = bytes.filter(u8::is_ascii_alphanumeric).take(*random).map(char::from).collect();
    format!("{prefix}{letters}{suffix}")
}
