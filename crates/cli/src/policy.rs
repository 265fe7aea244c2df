//! `agentsh policy`: reads policies as a session would, with no daemon and no root.

mod check;
mod diff;
mod explain;
pub mod show;
mod signing;
mod test;
mod write;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentsh_base::text::{printable_json, replace_active};
use agentsh_policy::Policy;
use agentsh_policy::question::{Answer, OracleError, Question};
use agentsh_session::config::Config;
use agentsh_session::oracle::LiveOracle;
use agentsh_tools::policy::Opened;
use anyhow::{Context, Result};
use clap::{Args, Subcommand, ValueEnum};

#[derive(Subcommand)]
pub enum WrittenAction {
    /// Write a short policy for the project in this folder
    Init(write::InitArgs),
    /// List the policies that can be chosen by name
    List(show::ListArgs),
    /// Print a policy's rules in the order they apply, each with its origin
    Show(show::ShowArgs),
    /// Find mistakes: unknown keys, shadowed rules, risky grants, and what this host cannot enforce
    #[command(visible_alias = "validate")]
    Check(check::CheckArgs),
    /// Say what a policy decides about one operation, and by which rule
    Explain(explain::ExplainArgs),
    /// Run the expectations in a policy's `tests` section
    Test(test::TestArgs),
    /// Show what became allowed or denied between two policies, with examples
    Diff(diff::DiffArgs),
    /// Convert a policy of Microsoft's Agent Governance Toolkit
    Import(write::ImportArgs),
    /// Make a key for signing policies, and print its id
    Keygen(signing::KeygenArgs),
    /// Sign a policy's file
    Sign(signing::SignArgs),
    /// Check a file's signature against a folder of trusted keys
    Verify(signing::VerifyArgs),
    /// Print a JSON Schema for editors
    Schema {
        #[arg(value_enum, default_value = "policy")]
        of: SchemaKind,
        /// It is JSON in any case
        #[arg(long)]
        json: bool,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SchemaKind {
    Policy,
    Config,
}

#[derive(Args)]
pub struct Lookup {
    /// The server's config file
    #[arg(long, env = "AGENTSH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The policy folder, in place of the config's
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
}

/// The session that a policy is read for.
#[derive(Args)]
pub struct SessionArgs {
    /// The folder that /workspace stands for [default: the root of the current project]
    #[arg(long, default_value_os_t = agentsh_session::default_workspace(), hide_default_value = true, value_name = "FOLDER")]
    workspace: PathBuf,
    /// Take a policy that an SDK wrote as it stands, and do not translate it
    #[arg(long)]
    literal: bool,
    /// Put the rules of this agent's profile ahead of the policy's, as `run` would
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    #[command(flatten)]
    lookup: Lookup,
}

pub fn manage(action: WrittenAction) -> Result<i32> {
    match action {
        WrittenAction::Check(args) => return check::check(&args),
        WrittenAction::Test(args) => return test::test(&args),
        WrittenAction::Diff(args) => return diff::diff(&args),
        WrittenAction::Import(args) => return write::import(&args),
        WrittenAction::Keygen(args) => signing::keygen(args),
        WrittenAction::Sign(args) => signing::sign(args),
        WrittenAction::Verify(args) => signing::verify(&args),
        WrittenAction::Init(args) => write::init(&args),
        WrittenAction::List(args) => show::list(&args),
        WrittenAction::Show(args) => show::show(&args),
        WrittenAction::Explain(args) => explain::explain(&args),
        WrittenAction::Schema { of: SchemaKind::Policy, .. } => {
            print_json(&agentsh_policy::schema::of_policies())
        }
        WrittenAction::Schema { of: SchemaKind::Config, .. } => print_json(&Config::schema()),
    }
    .map(|()| 0)
}

impl Lookup {
    fn config(&self) -> Result<Config> {
        let mut config = Config::under_company(self.config.as_deref())?;
        if let Some(folder) = &self.dir {
            let found = folder.canonicalize();
            config.policy_dirs = vec![found.with_context(|| format!("cannot use {}", folder.display()))?];
        }
        Ok(config)
    }
}

impl SessionArgs {
    fn config(&self) -> Result<Config> {
        let mut config = self.lookup.config()?;
        config.literal_policies |= self.literal;
        if self.agent.is_some() {
            config.choose_agent(self.agent.as_deref(), &[], &crate::environment(), &self.workspace)?;
        }
        Ok(config)
    }
}

/// It tells a file from a name as `--policy` does.
pub fn named(policy: &str) -> Result<String> {
    let is_preset = agentsh_policy::presets::find(policy).is_some();
    Ok(if is_preset { policy.to_owned() } else { crate::session::request(Path::new("/"), policy)?.policy })
}

pub fn open<T>(
    config: &Config,
    policy: &str,
    workspace: &Path,
    work: impl FnOnce(&Opened<'_>) -> Result<T>,
) -> Result<T> {
    config.with_policy(&named(policy)?, workspace, vec![], |source, context, reading| {
        work(&Opened::new(source, context, reading)?)
    })?
}

/// Prints one line, in which nothing can steer the terminal.
pub fn print_line(text: impl std::fmt::Display) -> Result<()> {
    crate::print(replace_active(&text.to_string()))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    crate::print(printable_json(&serde_json::to_string_pretty(value)?))
}

/// Answers questions as a session would that was started from here.
pub fn oracle(config: &Config) -> impl Fn(&Arc<Policy>, &Question) -> Result<Answer, OracleError> {
    let environment = crate::environment();
    move |policy, question| {
        LiveOracle { config, environment: &environment, egress: None }.ask(policy, question)
    }
}
