//! One run of an agent: the rules for its own connections, its model APIs, and the keys to them.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use agentsh_dlp::{Secrets, Unrestorable};
use agentsh_policy::network::{Host, ServiceUrl};
use parking_lot::Mutex;

use crate::credentials::Masks;
use crate::gateway::PolicySource;
use crate::model::masking::Restored;
use crate::model::mcp::ToolHistory;
use crate::model::mcp::pins::Pins;
use crate::model::notes::Notes;
use crate::recent::Recent;
use crate::tls::{Roots, Verifier};

/// Every request is searched for each of these.
const MAX_RESTORED: usize = 512;

/// The base URL of a model API. It is parsed from `http[s]://host[:port][/path]`.
pub type ModelUrl = ServiceUrl;

/// An API key, and what the agent holds in its place.
#[derive(Clone)]
pub struct ModelKey {
    pub placeholder: String,
    pub value: Vec<u8>,
    /// Those that get it.
    pub endpoints: Vec<ModelUrl>,
}

/// One request to a model API. It has nothing of the conversation.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ModelCall {
    pub api: &'static str,
    pub host: String,
    pub model: Option<String>,
    /// `None` if no reply came.
    pub status: Option<u16>,
    pub usage: Usage,
    /// How many values were masked in the request, and how many markers were restored in the reply.
    pub masked: u64,
    pub restored: u64,
}

/// Token counts, as far as the API gave them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    /// The cached ones included.
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
}

pub struct AgentConfig {
    /// Decides the agent's own connections and look-ups. It has to allow the endpoints.
    pub rules: PolicySource,
    pub endpoints: Vec<ModelUrl>,
    pub keys: Vec<ModelKey>,
    /// In PEM. Endpoints are verified against these as well as the machine's roots.
    pub certificates: String,
    pub secrets: Arc<Secrets>,
    /// Markers get their values back in the model's text too, for an agent whose edits are text.
    pub restores_text: bool,
    pub pins: Pins,
    /// Runs before a request is masked, so that a login that was refreshed can be learned. It runs on a
    /// thread that carries other connections, as `log` does, so it must not block for long.
    pub before_request: Box<dyn Fn() + Send + Sync>,
    pub log: Box<dyn Fn(&ModelCall) + Send + Sync>,
}

pub struct Agent {
    pub(crate) config: AgentConfig,
    /// Of its keys.
    pub(crate) masks: Arc<Masks>,
    pub(crate) notes: Mutex<Notes>,
    pub(crate) tools: ToolHistory,
    restored: Mutex<VecDeque<Arc<Restored>>>,
    /// The markers for which a tool call was refused.
    refused: Mutex<Recent<Vec<u8>, ()>>,
    verifier: OnceLock<Verifier>,
}

impl Agent {
    pub fn new(config: AgentConfig) -> Self {
        Self {
            masks: Arc::new(Masks::of_all(config.keys.iter().map(|key| key.value.trim_ascii()))),
            config,
            notes: Mutex::default(),
            tools: ToolHistory::default(),
            restored: Mutex::default(),
            refused: Mutex::default(),
            verifier: OnceLock::new(),
        }
    }

    /// Has `line` added to the newest tool result of the next request. Before the first call to a model it
    /// does nothing.
    pub fn note(&self, line: &str) {
        let line = self.config.secrets.current().redact_str(line.trim_end()).into_owned();
        self.notes.lock().push(line);
    }

    pub(crate) fn endpoints_at(&self, host: &Host, port: u16) -> impl Iterator<Item = &ModelUrl> {
        self.config.endpoints.iter().filter(move |it| it.host == *host && it.port == port)
    }

    pub(crate) fn verifier(&self, roots: &Roots) -> &Verifier {
        self.verifier.get_or_init(|| roots.verifier_with(&self.config.certificates))
    }

    pub(crate) fn remember(&self, value: Restored) {
        let mut restored = self.restored.lock();
        restored.retain(|old| old.spelling != value.spelling);
        restored.truncate(MAX_RESTORED - 1);
        restored.push_front(Arc::new(value));
    }

    pub(crate) fn restored(&self) -> Vec<Arc<Restored>> {
        self.restored.lock().iter().cloned().collect()
    }

    pub(crate) fn refuse_marker(&self, marker: &str, cause: &Unrestorable) {
        self.refused.lock().insert(marker.into(), ());
        self.note(&format!(
            "agentsh: a tool call was made invalid, and did not run (rule=unrestorable-marker): {cause}."
        ));
    }

    /// A marker that a tool has read, in a log or a page about redaction, stands for itself. One in the
    /// error of a call that we refused does not.
    pub(crate) fn learn_literal_markers(&self, result: &[u8]) {
        let secrets = &self.config.secrets;
        for marker in secrets.markers_in(result).into_iter().map(|at| &result[at]) {
            if self.refused.lock().get(marker).is_none() {
                let mut stream = secrets.stream();
                stream.push(marker, &mut Vec::new());
                stream.finish(&mut Vec::new());
            }
        }
    }
}
