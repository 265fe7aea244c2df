//! `policy init` and `policy import`, which write a policy.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use agentsh_policy::{Source, presets};
use agentsh_tools::policy::import::Imported;
use agentsh_tools::policy::scaffold::scaffold;
use anyhow::{Context, Result, bail};
use clap::Args;
use serde_json::json;

use super::check::{of_failure, print_diagnostics};
use super::print_json;

const STDOUT: &str = "-";

#[derive(Args)]
pub struct InitArgs {
    /// The file to write, or - for stdout
    #[arg(long, short, default_value = "agentsh.yml", value_name = "FILE")]
    output: PathBuf,
    /// The preset to build on
    #[arg(long, default_value = presets::DEFAULT, value_parser = presets::NAMES, value_name = "PRESET")]
    extends: String,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct ImportArgs {
    /// The toolkit's policy, in YAML or JSON
    file: PathBuf,
    /// The file to write, or - for stdout
    #[arg(long, short, default_value = STDOUT, value_name = "FILE")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// Write nothing, and fail, if some part has no equivalent
    #[arg(long)]
    strict: bool,
    #[arg(long)]
    json: bool,
}

/// Returns the file, unless the policy is meant for stdout.
fn save(file: &Path, policy: &str, replace: bool) -> Result<Option<String>> {
    if file == Path::new(STDOUT) {
        return Ok(None);
    }
    match std::fs::File::options().write(true).create_new(!replace).create(true).truncate(true).open(file) {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
            bail!("{} exists; --force replaces it", file.display())
        }
        opened => opened
            .and_then(|mut it| it.write_all(policy.as_bytes()))
            .with_context(|| format!("cannot write {}", file.display()))?,
    }
    Ok(Some(file.to_string_lossy().into_owned()))
}

fn announce(saved: Option<&str>, policy: &str) -> Result<()> {
    saved.map_or_else(|| crate::print(policy.trim_end()), |file| out_line!("wrote {file}"))
}

pub fn init(args: &InitArgs) -> Result<()> {
    let folder = std::env::current_dir().context("cannot tell which folder this is")?;
    let name = folder.file_name().map_or("project".into(), |name| name.to_string_lossy());
    let file =
        Some(args.output.to_string_lossy()).filter(|file| file != STDOUT).unwrap_or("agentsh.yml".into());
    let file = if file.contains('/') { file.into_owned() } else { format!("./{file}") };
    let policy = scaffold(&name, &args.extends, &file, &|entry| folder.join(entry).exists());
    let saved = save(&args.output, &policy, args.force)?;
    if args.json {
        print_json(&json!({ "file": saved, "policy": policy }))
    } else {
        announce(saved.as_deref(), &policy)
    }
}

pub fn import(args: &ImportArgs) -> Result<i32> {
    let text = agentsh_session::read_text(&args.file)
        .with_context(|| format!("cannot read {}", args.file.display()))?;
    let source =
        Source { label: args.file.to_string_lossy().into_owned(), text: text.into(), built_in: false };
    let (policy, diagnostics) = match agentsh_tools::policy::import::import(&source) {
        Ok(Imported { policy, left_out }) => {
            (Some(policy).filter(|_| !args.strict || left_out.is_empty()), left_out)
        }
        Err(error) => (None, vec![of_failure(&error.into())]),
    };
    let saved = policy.as_ref().map(|policy| save(&args.output, policy, args.force)).transpose()?.flatten();
    if args.json {
        print_json(&json!({ "file": saved, "policy": policy, "diagnostics": diagnostics }))?;
    } else {
        print_diagnostics(&diagnostics)?;
        policy.iter().try_for_each(|policy| announce(saved.as_deref(), policy))?;
    }
    Ok(i32::from(policy.is_none()))
}
