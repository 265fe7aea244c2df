//! `policy check`. As `validate`, scripts expect `ok` on stdout, and status 1 for a policy that is not.

use std::ffi::OsStr;
use std::io::{IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agentsh_base::text::plural;
use agentsh_policy::{LoadError, Notice};
use agentsh_session::config::Config;
use agentsh_tools::policy::Opened;
use agentsh_tools::policy::diagnostic::{Diagnostic, Gravity};
use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::{SessionArgs, open, print_json};

#[derive(Args)]
pub struct CheckArgs {
    /// A policy's name, or its file
    #[arg(value_name = "NAME|FILE")]
    policy: String,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    setting: SessionArgs,
}

pub fn print_diagnostics(diagnostics: &[Diagnostic]) -> Result<()> {
    let mut stderr = std::io::stderr();
    let in_colour = stderr.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    Ok(diagnostics
        .iter()
        .try_for_each(|diagnostic| writeln!(stderr, "{}\n", diagnostic.render(in_colour)))?)
}

pub fn of_failure(failure: &anyhow::Error) -> Diagnostic {
    let wrapped = || match failure.downcast_ref() {
        Some(agentsh_session::Error::Load(error)) => Some(error),
        _ => None,
    };
    match failure.downcast_ref::<LoadError>().or_else(wrapped) {
        Some(error) => Diagnostic::of_error(
            error,
            &agentsh_session::read_text(Path::new(&error.file)).unwrap_or_default(),
        ),
        None => Diagnostic::new(Gravity::Error, "invalid", format!("{failure:#}")),
    }
}

/// Tries the host's layers, as `detect` does. A session can start no trial, and its own start has told it.
fn of_this_host(config: &Config, opened: &Opened<'_>) -> Result<Vec<Notice>> {
    if agentsh_shell_shim::inside_session() {
        return Ok(Vec::new());
    }
    crate::server::harden()?;
    let (runtime, workspace) = (crate::runtime()?, Path::new(OsStr::from_bytes(&opened.context.workspace)));
    let notices = runtime.block_on(agentsh_session::detect::forecast(config, &opened.policy, workspace));
    runtime.shutdown_background();
    Ok(notices?)
}

fn diagnose(args: &CheckArgs, config: &Config) -> Result<Vec<Diagnostic>> {
    open(config, &args.policy, &args.setting.workspace, |opened| {
        let unsigned = config.signature_warnings(&opened.policy, None);
        let notices = [opened.policy.notices.clone(), unsigned, of_this_host(config, opened)?].concat();
        Ok(agentsh_tools::policy::check::check(opened, &notices, config.allow_degraded))
    })
}

pub fn check(args: &CheckArgs) -> Result<i32> {
    let found = args.setting.config().and_then(|config| diagnose(args, &config));
    let diagnostics = found.unwrap_or_else(|failure| vec![of_failure(&failure)]);
    let [errors, warnings] = [Gravity::Error, Gravity::Warning]
        .map(|level| diagnostics.iter().filter(|it| it.level == level).count());
    let is_ok = errors == 0 && (warnings == 0 || !args.strict);
    if args.json {
        print_json(
            &json!({ "ok": is_ok, "errors": errors, "warnings": warnings, "diagnostics": diagnostics }),
        )?;
    } else {
        print_diagnostics(&diagnostics)?;
        if errors + warnings > 0 {
            say!("{}, {}", plural(errors, "error"), plural(warnings, "warning"));
        }
        is_ok.then(|| crate::print("ok")).transpose()?;
    }
    Ok(i32::from(!is_ok))
}
