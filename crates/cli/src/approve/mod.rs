//! `agentsh approve`: answers the questions that the daemon's sessions are waiting on.

pub mod prompt;

use agentsh_api::{from_struct, to_struct};
use anyhow::Result;
use clap::Subcommand;
use serde_json::{Value, json};

use crate::args::DaemonArgs;

#[derive(Subcommand)]
pub enum ApproveAction {
    /// Print the questions that are waiting, as JSON
    List {
        #[arg(long, hide = true)]
        json: bool,
    },
    /// Answer one of them
    #[command(group = clap::ArgGroup::new("answer").required(true))]
    Resolve {
        id: String,
        #[arg(long, group = "answer")]
        allow: bool,
        #[arg(long, group = "answer")]
        deny: bool,
        /// Give the same answer whenever this session asks the same again
        #[arg(long)]
        for_session: bool,
        /// For the audit log. With --deny, the agent is told it too
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
    },
}

pub fn manage(daemon: &DaemonArgs, action: ApproveAction) -> Result<()> {
    match action {
        ApproveAction::List { .. } => {
            let listed =
                daemon.call_untyped(async |mut client| client.list_approvals(to_struct(json!({}))).await)?;
            crate::print_json(&Value::from(from_struct(listed))["approvals"])
        }
        ApproveAction::Resolve { id, allow, for_session, reason, .. } => {
            let decision = if allow { "approve" } else { "deny" };
            let scope = if for_session { "session" } else { "once" };
            let answer =
                to_struct(json!({ "id": id, "decision": decision, "scope": scope, "reason": reason }));
            daemon.call_untyped(async |mut client| client.resolve_approval(answer).await)?;
            crate::print("ok")
        }
    }
}
