//! `agentsh mcp pins`. A server chooses its tools' names, so none is printed raw.

use agentsh_egress::{Pin, PinStore};
use agentsh_session::places;
use anyhow::{Result, ensure};
use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;

use crate::policy::print_json;

#[derive(Subcommand)]
pub enum McpAction {
    /// The definitions of tools that `version_pinning` has pinned for this user
    #[command(subcommand)]
    Pins(PinsAction),
}

#[derive(Subcommand)]
pub enum PinsAction {
    /// List the pinned tools, and say which have changed
    List {
        #[command(flatten)]
        choice: Choice,
        #[arg(long)]
        json: bool,
    },
    /// Accept the definition that a tool was last offered with
    #[command(group(chosen()))]
    Trust {
        #[command(flatten)]
        choice: Choice,
        /// Only if the definition has this hash
        #[arg(long)]
        hash: Option<String>,
    },
    /// Forget pins, so that the next definition is a first sight
    #[command(group(chosen()))]
    Reset {
        #[command(flatten)]
        choice: Choice,
    },
}

#[derive(Args)]
pub struct Choice {
    /// Only the tools of this server
    #[arg(long)]
    server: Option<String>,
    /// Only the tools of this name
    #[arg(long)]
    tool: Option<String>,
    /// Every tool
    #[arg(long, conflicts_with_all = ["server", "tool"])]
    all: bool,
}

fn chosen() -> ArgGroup {
    ArgGroup::new("chosen").args(["server", "tool", "all"]).required(true).multiple(true)
}

impl Choice {
    /// Agents differ in whether they keep a name's hyphens.
    fn among(&self, store: &PinStore) -> Result<Vec<Pin>> {
        let is = |wanted: &Option<String>, name: &str| {
            wanted
                .as_ref()
                .is_none_or(|it| it.replace('-', "_").eq_ignore_ascii_case(&name.replace('-', "_")))
        };
        Ok(store
            .all()?
            .into_iter()
            .filter(|it| is(&self.server, &it.server) && is(&self.tool, &it.tool))
            .collect())
    }
}

fn state(pin: &Pin) -> &'static str {
    match (&pin.hash, &pin.offered) {
        (_, None) => "trusted",
        (Some(_), Some(_)) => "changed",
        (None, Some(_)) => "new",
    }
}

fn print(state: &str, Pin { agent, server, tool, hash, offered, .. }: &Pin) -> Result<()> {
    let hash = offered.as_ref().or(hash.as_ref()).map_or("", String::as_str);
    out_line!("{state:<9} {server}/{tool}  {agent}  {hash}")
}

pub fn manage(McpAction::Pins(action): McpAction) -> Result<()> {
    let store = PinStore(places::mcp_pins_dir());
    match action {
        PinsAction::List { choice, json: false } => {
            choice.among(&store)?.iter().try_for_each(|it| print(state(it), it))
        }
        PinsAction::List { choice, json: true } => {
            let describe = |it: &Pin| json!({ "server": it.server, "tool": it.tool, "agent": it.agent, "state": state(it), "hash": it.hash, "offered": it.offered });
            print_json(&choice.among(&store)?.iter().map(describe).collect::<Vec<_>>())
        }
        PinsAction::Trust { choice, hash } => {
            let mut pins = choice.among(&store)?;
            pins.retain(|pin| pin.offered.is_some() && (hash.is_none() || pin.offered == hash));
            ensure!(!pins.is_empty(), "no such tool has a definition that waits to be trusted");
            pins.into_iter().try_for_each(|mut pin| {
                pin.hash = pin.offered.take();
                store.save(&pin)?;
                print("trusted", &pin)
            })
        }
        PinsAction::Reset { choice } => choice.among(&store)?.iter().try_for_each(|pin| {
            store.remove(pin)?;
            print("forgot", pin)
        }),
    }
}
