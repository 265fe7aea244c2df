//! Joins a command that runs an agent to the model gateway.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use agentsh_broker::{Observer, Record, Subject};
use agentsh_egress::{PinStore, Pins};
use agentsh_policy::agents::GRANT;
use agentsh_policy::environment::Variables;
use agentsh_policy::files::{Anyone, FileTarget, Ops};
use agentsh_policy::{Decision, Policy, Rule};

use crate::agent::{AgentRun, Logins};
use crate::config::Config;
use crate::events::Recorder;
use crate::network::agent::{AgentNetwork, ca_files};
use crate::session::Session;
use crate::{Error, places, policies};

pub struct LiveAgent {
    pub run: Arc<AgentRun>,
    gateway: Arc<agentsh_egress::Agent>,
    logins: Arc<Logins>,
    policy: Arc<Policy>,
}

impl LiveAgent {
    /// This must come before the command's environment is made. `variables` are its caller's.
    pub fn attach(
        run: &Arc<AgentRun>,
        session: &Session,
        config: &Config,
        variables: &Variables,
        recorder: &Recorder,
    ) -> Result<Self, Error> {
        if !session.mode.has_brokers() {
            return Err(Error::Unsupported(format!(
                "`{}` mode cannot tell an agent from its tool calls; `--agent none` runs it under the policy alone",
                session.mode.name()
            )));
        }
        let rules = Arc::new(policies::compile_for_agent(&session.chosen_policy, &session.subject, config)?);
        if let Some(rule) = rules.mcp.each().find(|it| it.refuses() && run.profile.unmarked_mcp_tools.0.0) {
            return Err(Error::Unsupported(format!(
                "{}: the MCP tools of {} cannot be told from its own, so these rules would not hold",
                rule.origin, run.profile.name
            )));
        }
        let logins = Arc::new(Logins::new(&run.login_files, Arc::clone(session.egress.output_secrets())));
        let refreshed = Arc::clone(&logins);
        let network = AgentNetwork {
            grant: GRANT.into(),
            rules: Arc::new(move || Arc::clone(&rules)),
            endpoints: run.endpoints.clone(),
            keys: run.keys.clone(),
            ca_files: ca_files(variables, &session.workspace),
            restores_text: run.profile.edits_are_text.0.0,
            pins: Pins { store: PinStore(places::mcp_pins_dir()), agent: run.profile.name.clone() },
            before_request: Box::new(move || refreshed.learn()),
        };
        let gateway = session.egress.attach(network, recorder.clone())?;
        Ok(Self { run: Arc::clone(run), gateway, logins, policy: Arc::clone(&session.policy) })
    }

    /// Has these lines added to the result of the model's latest tool call.
    pub fn tell_model(&self, lines: &str) {
        lines.lines().for_each(|line| self.gateway.note(line));
    }

    /// The agent's own process has changed `target`.
    pub fn has_changed(&self, op: Ops, target: FileTarget<'_>) {
        let file = target.to.unwrap_or(target.path);
        if !Ops::DELETE.contains(op)
            && self.policy.files.decide(file, Ops::OPEN, &Anyone).name != "agent-private"
        {
            self.logins.watch(file);
        }
    }

    pub fn erase_copies_of_login(&self, root: &OwnedFd, observer: &dyn Observer) {
        let message = "The agent's login cannot be copied, so it was overwritten in this file.";
        for target in &self.logins.erase_copies(root) {
            let rule = Rule::built_in("agent-login", Decision::Deny, message);
            observer.record(Record::new(Subject::File, "write", target, &rule));
        }
    }
}
