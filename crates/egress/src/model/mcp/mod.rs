//! Applies `mcp_rules` at the model gateway, where every tool shows whatever transport its server has.
//!
//! A refused tool is taken out of each request. A call to one is renamed in the reply, so that the agent
//! answers it with an error, to which the rule is added.

mod calls;
mod code_mode;
mod offers;
pub mod pins;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use agentsh_policy::mcp::{Definition, McpRules, PINNING_RULE, ToolName};
use agentsh_policy::{Decision, Policy, Rule};
use parking_lot::Mutex;

pub use self::calls::Calls;
use self::pins::Pins;
use crate::agent::Agent;
use crate::observer::{AppAction, FlowObserver};
use crate::recent::Recent;

/// What one run of an agent remembers of its tools.
pub struct ToolHistory {
    /// Whether each definition is the pinned one, by the tool's name and the definition's hash.
    pinned: Mutex<Recent<(String, String), bool>>,
    /// What has been logged, since every request repeats it.
    logged: Mutex<Recent<u64, ()>>,
    hasher: RandomState,
    /// Tells the reports of our own script from what the model's may print.
    nonce: String,
}

impl Default for ToolHistory {
    fn default() -> Self {
        let hasher = RandomState::new();
        let nonce = format!("{:016x}", hasher.hash_one("nonce"));
        Self { pinned: Mutex::default(), logged: Mutex::default(), hasher, nonce }
    }
}

/// Judges the tools of one request, and then the calls in its reply.
pub struct ToolJudge {
    agent: Arc<Agent>,
    policy: Arc<Policy>,
    observer: Arc<dyn FlowObserver>,
    /// The verdict on each MCP tool that the request offers, by the model's name for it.
    offered: HashMap<String, Rule>,
    /// The agent runs scripts that call its tools.
    has_code_mode: bool,
}

impl ToolJudge {
    /// `None` if there are no rules.
    pub fn new(agent: &Arc<Agent>, observer: &Arc<dyn FlowObserver>) -> Option<Self> {
        let policy = Some((agent.config.rules)()).filter(|policy| !policy.mcp.is_empty())?;
        let (agent, observer) = (Arc::clone(agent), Arc::clone(observer));
        Some(Self { agent, policy, observer, offered: HashMap::new(), has_code_mode: false })
    }

    fn rules(&self) -> &McpRules {
        &self.policy.mcp
    }

    fn pins(&self) -> &Pins {
        &self.agent.config.pins
    }

    fn is_new(&self, key: impl std::hash::Hash) -> bool {
        let memory = &self.agent.tools;
        let (key, mut logged) = (memory.hasher.hash_one(key), memory.logged.lock());
        let is_new = logged.get(&key).is_none();
        logged.insert(key, ());
        is_new
    }

    fn log(&self, operation: &'static str, name: &ToolName, rule: &Rule) {
        self.observer.record_action(AppAction { operation, target: &name.to_string(), rule });
    }

    /// The verdict on a tool whose definition has this hash. It is logged once for the run.
    fn judge_definition(&self, model_name: &str, name: &ToolName, hash: &str) -> Rule {
        let mut rule = self.rules().decide(name, Definition::Hash(hash)).clone();
        if let Some(pinning) = self.rules().pinning.as_ref().filter(|_| !rule.refuses()) {
            let (key, memory) = ((model_name.to_owned(), hash.to_owned()), &self.agent.tools);
            let known = memory.pinned.lock().get(&key).copied();
            match known.map_or_else(|| self.pins().check(model_name, name, hash, pinning.trusts_first), Ok) {
                Ok(is_pinned) => {
                    memory.pinned.lock().insert(key, is_pinned);
                    rule = if is_pinned { rule } else { pinning.rule.and(&rule).clone() };
                }
                Err(cause) => {
                    rule = pinning.rule.clone();
                    rule.message = format!("{cause}.");
                }
            }
        }
        if rule.decision != Decision::Allow && self.is_new((model_name, hash)) {
            self.log(AppAction::OFFER, name, &rule);
        }
        rule
    }

    fn judge_call(&self, model_name: &str, name: &ToolName) -> Rule {
        self.offered.get(model_name).cloned().unwrap_or_else(|| {
            let rules = self.rules();
            // A definition that was not seen cannot be the pinned one.
            let unseen = rules
                .unoffered
                .iter()
                .chain(rules.pinning.iter().map(|it| &it.rule).filter(|it| it.refuses()));
            let mut rule = unseen.fold(rules.decide(name, Definition::Missing), Rule::and).clone();
            if rule.name == PINNING_RULE {
                rule.message = "This MCP tool's definition has to be loaded before it is called.".to_owned();
            }
            rule
        })
    }
}

/// Codex puts each server's tools into a namespace of its own, and its other tools into others.
fn model_name(namespace: &str, name: &str) -> String {
    if namespace.starts_with("mcp__") {
        format!("{}__{name}", namespace.strip_suffix("__").unwrap_or(namespace))
    } else {
        name.to_owned()
    }
}
