//! Gives the process of an agent its own network rules, and the model gateway.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentsh_audit::EventKind;
use agentsh_base::path::path;
use agentsh_dlp::Scope;
use agentsh_egress::tls::{CODEX_TRUST_VARIABLE, TRUST_VARIABLES, certificates_in};
use agentsh_egress::{Agent, AgentConfig, ModelCall, ModelKey, ModelUrl, Pins, PolicySource};
use agentsh_policy::environment::{self, Variables};

use super::SessionEgress;
use crate::Error;
use crate::events::Recorder;
use crate::policies::{as_user, read_text};

/// What the profile and the user's settings give one run of an agent.
pub struct AgentNetwork {
    /// As the supervisor's `Sender` has it. No two runs in a session may share one.
    pub grant: Arc<str>,
    pub rules: PolicySource,
    pub endpoints: Vec<ModelUrl>,
    pub keys: Vec<ModelKey>,
    pub ca_files: Vec<PathBuf>,
    pub restores_text: bool,
    pub pins: Pins,
    pub before_request: Box<dyn Fn() + Send + Sync>,
}

/// The files of certificates that a command's variables name.
pub fn ca_files(variables: &Variables, directory: &Path) -> Vec<PathBuf> {
    let names = TRUST_VARIABLES.into_iter().chain([CODEX_TRUST_VARIABLE]);
    let given = names.filter_map(|name| environment::get(variables, name)).filter(|file| !file.is_empty());
    given.map(|file| directory.join(path(file))).collect()
}

impl SessionEgress {
    /// The grant holds until the result is dropped. Call this before [`Self::equip`], which then
    /// points the command at the session's certificate authority.
    pub fn attach(&self, network: AgentNetwork, recorder: Recorder) -> Result<Arc<Agent>, Error> {
        let AgentNetwork { grant, rules, endpoints, keys, mut ca_files, restores_text, pins, before_request } =
            network;
        if endpoints.iter().any(|endpoint| endpoint.secure) {
            self.make_trust()?;
        }
        keys.iter().for_each(|key| self.output_secrets().learn_credential("model-api-key", &key.value));
        ca_files.sort();
        ca_files.dedup();
        // The clients, too, pass over a file that they cannot read.
        let texts = ca_files.iter().filter_map(|file| as_user(&self.owner, || read_text(file)).ok());
        let agent = Arc::new(Agent::new(AgentConfig {
            rules,
            endpoints,
            keys,
            certificates: texts.map(|text| certificates_in(&text)).collect(),
            secrets: Arc::new(self.output_secrets().in_scope(Scope::Outbound)),
            restores_text,
            pins,
            before_request,
            log: Box::new(move |call| log(&recorder, call)),
        }));
        self.gateway.attach(grant, &agent);
        Ok(agent)
    }
}

fn log(recorder: &Recorder, call: &ModelCall) {
    let mut event = recorder
        .event(EventKind::ModelCall)
        .with("api", call.api)
        .with("model", call.model.as_deref())
        .with("status", call.status)
        .with("input_tokens", call.usage.input_tokens)
        .with("output_tokens", call.usage.output_tokens)
        .with("cached_tokens", call.usage.cached_tokens)
        .with("masked", call.masked)
        .with("restored", call.restored);
    event.domain.clone_from(&call.host);
    recorder.record(event);
}
