//! The rules of a profile, as a policy that ranks after the operator's and before the session's.

use serde_json::{Value, json};

use super::{FixedKeys, GRANT, Profile};
use crate::glob::escape;
use crate::load::Source;
use crate::network::{Host, ServiceUrl};
use crate::yaml::Words;

/// Its refusals are logged, and told to nobody.
pub const TELEMETRY_RULE: &str = "agent-telemetry";

/// Its refusals are told only to a tool call.
pub const UPDATES_RULE: &str = "agent-updates";

/// What the user's machine and settings make of a profile.
#[derive(Debug, Default)]
pub struct ProfileInputs {
    /// For each of the profile's models, where it is.
    pub endpoints: Vec<Vec<ServiceUrl>>,
    /// The file or folder that the agent's code is loaded from.
    pub installation: Option<Vec<u8>>,
    /// Files, such as `~/.bashrc`, that were found to hold a key.
    pub key_files: Vec<Vec<u8>>,
    /// The user chose a read-only sandbox.
    pub is_read_only: bool,
}

fn list(words: &Words<String>) -> Vec<&str> {
    words.values().map(String::as_str).collect()
}

fn literal(path: &[u8]) -> String {
    String::from_utf8_lossy(&escape(path)).into_owned()
}

fn rule(name: &str, decision: &str, mut keys: Value) -> Value {
    (keys["name"], keys["decision"]) = (name.into(), decision.into());
    keys
}

fn at(url: &ServiceUrl, mut keys: Value) -> Value {
    let selector = if matches!(url.host, Host::Name(_)) { "domains" } else { "cidrs" };
    keys[selector] = url.host.to_string().trim_matches(['[', ']']).into();
    keys["ports"] = url.port.into();
    keys
}

impl FixedKeys {
    fn rule(&self) -> Value {
        let format = if self.file.ends_with(".toml") { "toml" } else { "json" };
        let mut changes = json!({"format": format});
        self.keys.iter().for_each(|keys| changes["keys"] = list(keys).into());
        self.except_keys.iter().for_each(|keys| changes["except_keys"] = list(keys).into());
        let message = "This setting can run code, so it is the user's to change, outside the session.";
        rule("agent-settings", "deny", json!({"paths": self.file, "changes": changes, "message": message}))
    }
}

impl Profile {
    /// One rule stands on each line, so that a refusal's line can be found with `policy show`.
    pub fn rules(&self, found: &ProfileInputs) -> Source {
        let section = |rules: Vec<Value>| {
            format!("[{}]", rules.iter().map(|rule| format!("\n  {rule}")).collect::<Vec<_>>().join(","))
        };
        let text = format!(
            "version: 1\nname: agent\nfile_rules: {}\nnetwork_rules: {}\n",
            section(self.file_rules(found)),
            section(self.network_rules(found)),
        );
        Source { label: format!("agent:{}", self.name), text: text.into_bytes().into(), built_in: true }
    }

    fn file_rules(&self, found: &ProfileInputs) -> Vec<Value> {
        const CHANGES: [&str; 3] = ["write", "create", "delete"];
        const PRIVATE: &str =
            "The agent's login and state are for its own process, and not for what it starts.";
        let [folders, login, state, settings, public, shared] =
            [&self.folders, &self.login, &self.state, &self.settings, &self.public, &self.shared].map(list);
        let deny = |name, paths: Value, operations: &[&str], message: &str| {
            rule(name, "deny", json!({"paths": paths, "operations": operations, "message": message}))
        };
        let code: Vec<String> = found.installation.iter().map(|root| literal(root) + "/**").collect();
        let key_files: Vec<String> = found.key_files.iter().map(|file| literal(file)).collect();
        // The project's settings are as readable as the policy makes them.
        let own_settings: Vec<&str> =
            settings.iter().copied().filter(|it| !it.starts_with("/workspace")).collect();
        let mut rules: Vec<Value> = self.fixed.0.iter().map(FixedKeys::rule).collect();
        rules.extend([
            deny(
                "agent-read-only",
                json!(&["{/workspace,${GIT_FOLDERS}}/**"][..usize::from(found.is_read_only)]),
                &CHANGES,
                "The user started the agent with a read-only sandbox. Propose the change instead.",
            ),
            deny("agent-program", json!(code), &CHANGES, "Update the agent outside the session."),
            deny("agent-login", json!(login), &["delete"], "Log out outside the session."),
            rule("agent-state", "allow", json!({"paths": state, "granted_to": GRANT})),
            deny(UPDATES_RULE, json!(list(&self.updates)), &CHANGES, "Plug-ins run code, so the user updates them, outside the session."),
            deny(
                "agent-settings",
                json!(settings),
                &CHANGES,
                "An agent's instructions and tools are the user's to change. Propose the edit instead.",
            ),
            rule("agent-shared-files", "allow", json!({"paths": shared, "operations": "create"})),
            rule("agent-shared-files", "allow", json!({"paths": shared, "only": "own"})),
            rule("agent-new-files", "allow", json!({"paths": folders, "granted_to": GRANT, "operations": "create"})),
            rule("agent-new-files", "allow", json!({"paths": folders, "granted_to": GRANT, "only": "own"})),
            rule("agent-public-files", "allow", json!({"paths": ([&public[..], &Vec::from_iter(code.iter().map(String::as_str))].concat()), "operations": "read"})),
            rule(
                "agent-reads",
                "allow",
                json!({"paths": ([&folders[..], &login, &own_settings].concat()), "operations": "read", "granted_to": GRANT}),
            ),
            deny("agent-private", json!([&login[..], &state].concat()), &["*"], PRIVATE),
            // Agents keep worktrees in their folders.
            rule("agent-private", "deny", json!({"paths": folders, "except": "${WORK_TREES}/**", "message": PRIVATE})),
            // This allows nothing that the two above refuse. It keeps the agent's state out of the trash and of undo.
            rule("agent-state", "allow", json!({"paths": ([&folders[..], &state].concat()), "except": "${WORK_TREES}/**", "operations": "delete"})),
            deny(
                "agent-key-file",
                json!(key_files),
                &["open"],
                "This file holds the agent's API key. Ask the user for what you need from it.",
            ),
        ]);
        rules.retain(|rule| rule["paths"] != json!([]));
        rules
    }

    fn network_rules(&self, found: &ProfileInputs) -> Vec<Value> {
        let mut rules = Vec::new();
        for entry in self.telemetry.values() {
            let keys = match entry.split_once('/') {
                Some((host, path)) => {
                    json!({"domains": host, "inspect": true, "paths": format!("/{path}"), "granted_to": GRANT})
                }
                None => json!({"domains": entry, "granted_to": GRANT}),
            };
            rules.push(rule(TELEMETRY_RULE, "deny", keys));
        }
        let granted = || json!({"granted_to": GRANT, "scan": false});
        let message = "Only the agent reaches its model's host, and not what it starts.";
        let models = || self.models.0.iter().zip(&found.endpoints);
        for url in found.endpoints.iter().flatten() {
            rules.push(rule("agent-model", "allow", at(url, granted())));
        }
        for (model, urls) in models() {
            // The vendor hears nothing from an agent that the user has pointed elsewhere.
            let unused = model.urls.values().filter(|url| !urls.contains(url));
            rules.extend(
                unused.map(|url| rule(TELEMETRY_RULE, "deny", at(url, json!({"granted_to": GRANT})))),
            );
        }
        if !self.hosts.0.is_empty() {
            let mut keys = granted();
            (keys["domains"], keys["ports"]) = (list(&self.hosts).into(), 443.into());
            rules.push(rule("agent-hosts", "allow", keys));
        }
        for (model, urls) in models().filter(|(model, _)| !model.tools_may_connect.0.0) {
            for url in urls {
                let mut keys = at(url, json!({"message": message}));
                // A host that the user named may serve other things on its other ports.
                if model.urls.values().any(|vendors| vendors == url) {
                    keys.as_object_mut().map(|keys| keys.remove("ports"));
                }
                rules.push(rule("agent-model-only", "deny", keys));
            }
        }
        rules
    }
}
