//! `agentsh policy learn`, `policy generate` and `run --audit`.

mod rehearse;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use agentsh_base::text::plural;
use agentsh_broker::{find_program, is_executable};
use agentsh_packages::registries::Registries;
use agentsh_policy::network::{ECOSYSTEMS, RegistryRecord};
use agentsh_policy::rehearsal::Rehearsal;
use agentsh_policy::{Policy, Source, presets};
use agentsh_session::config::{Config, ModeChoice};
use agentsh_session::places;
use agentsh_shell_shim::Inherited;
use agentsh_tools::learn::{Activity, HostFacts, LearnOptions, RegistryHost};
use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand};
use serde_json::json;

pub use self::rehearse::{RehearsalLog, audit};
use crate::args::{DaemonArgs, RunArgs, SourceArgs};
use crate::report::ReportFile;
use crate::{events, exec, say};

/// How many of the things that a policy would refuse are named on stderr.
const UNMET_LINES: usize = 10;

#[derive(Subcommand)]
pub enum LearnAction {
    /// Run a command with only the guards in force, and write a policy that allows just what it did
    Learn(LearnArgs),
    /// Write a policy from the audit log of a session
    Generate(GenerateArgs),
}

#[derive(Args)]
pub struct LearnArgs {
    #[command(flatten)]
    writing: Writing,
    /// The folder that /workspace means in rules [default: the current folder]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// auto, full, landlock or ptrace
    #[arg(long)]
    mode: Option<ModeChoice>,
    /// Hold all changes to the workspace aside, until `agentsh review` settles them
    #[arg(long)]
    review: bool,
    #[arg(long, env = "AGENTSH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct GenerateArgs {
    #[arg(value_name = "ID|latest")]
    session: String,
    #[command(flatten)]
    writing: Writing,
    #[command(flatten)]
    source: SourceArgs,
}

#[derive(Args)]
struct Writing {
    /// Where to write the policy [default: stdout]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace FILE if it exists
    #[arg(long, requires = "output")]
    force: bool,
    /// The policy's name [default: that of FILE, or "learned"]
    #[arg(long)]
    name: Option<String>,
    /// Grant a folder whole once this many of its entries would be listed
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    threshold: u32,
    /// List what was refused, in a comment
    #[arg(long)]
    include_blocked: bool,
    /// Allow git, npm and the like only with the subcommands that were seen
    #[arg(long)]
    arg_patterns: bool,
    /// Print the policy and what is known about it as JSON
    #[arg(long)]
    json: bool,
}

pub fn manage(daemon: &DaemonArgs, action: LearnAction, capture: impl FnOnce() -> Inherited) -> Result<i32> {
    match action {
        LearnAction::Learn(args) => learn(args, &capture()),
        LearnAction::Generate(args) => generate(daemon, &args).map(|()| 0),
    }
}

fn learn(args: LearnArgs, caller: &Inherited) -> Result<i32> {
    let LearnArgs { writing, workspace, mode, review, config, command } = args;
    if rehearse::is_barred() {
        return Ok(126);
    }
    let (destination, loaded) = (
        ReportFile::claim(writing.output.as_deref(), writing.force)?,
        Config::under_company(config.as_deref())?,
    );
    let run = RunArgs { workspace, mode, review, config, command, ..RunArgs::default() };
    let watch = RehearsalLog::new(Rehearsal::Learn);
    let ending = watch.run(run, caller, writing.json || writing.output.is_none())?;
    let record = watch.take_record();
    if !record.has_programs() {
        say("no program ran, so there is no policy to write");
        return Ok(exec::status(ending).max(1));
    }
    let failure = (ending.code != 0).then(|| {
        format!(
            "the command ended with status {}, so the policy may lack what a whole run needs",
            ending.code
        )
    });
    let temporary = std::env::var_os("TMPDIR").and_then(|folder| Path::new(&folder).canonicalize().ok());
    writing.deliver(&record, (&loaded, temporary), destination, Vec::from_iter(failure))?;
    Ok(exec::status(ending))
}

fn generate(daemon: &DaemonArgs, args: &GenerateArgs) -> Result<()> {
    let destination = ReportFile::claim(args.writing.output.as_deref(), args.writing.force)?;
    let events::History { events, mut gaps } = events::history(daemon, &args.source, &args.session)?;
    let mut record = Activity::default();
    events.iter().for_each(|event| record.add(event));
    if !record.has_programs() {
        bail!("the log holds no program that {} ran, so there is no policy to write", args.session);
    }
    if !record.is_complete {
        gaps.push(
            "an ordinary session does not log the files that it may use, so the file rules are the default \
             policy's; `agentsh policy learn` narrows those too"
                .to_owned(),
        );
    }
    args.writing.deliver(
        &record,
        (&Config::under_company(args.source.config.as_deref())?, None),
        destination,
        gaps,
    )
}

fn locate(name: &str) -> Option<String> {
    let found = find_program(name.as_bytes(), &crate::environment(), is_executable).ok()?;
    Path::new(str::from_utf8(&found).ok()?).canonicalize().ok()?.into_os_string().into_string().ok()
}

/// Only what is on record: a client that the command may have changed is not run.
fn registries(config: &Config) -> Vec<RegistryHost> {
    let registries = Registries::new(places::registries_file(config.file.as_deref()));
    let mut all = Vec::new();
    for ecosystem in ECOSYSTEMS {
        let endpoints = registries.recorded(ecosystem);
        all.extend(endpoints.iter().map(|it| RegistryHost {
            ecosystem,
            host: it.host.clone(),
            port: it.port,
        }));
    }
    all
}

/// Compiles the policy as a session would, and puts the record to it.
fn check(text: &str, record: &Activity, facts: &HostFacts<'_>, config: &Config) -> Result<Vec<String>> {
    let source =
        Source { label: "the new policy".to_owned(), text: text.as_bytes().to_vec().into(), built_in: true };
    let policy =
        config.with_policy(presets::DEFAULT, Path::new(&record.workspace), vec![], |_, context, _| {
            Policy::compile(source, context)
        })??;
    Ok(agentsh_tools::learn::unmet(&policy, record, facts))
}

impl Writing {
    fn deliver(
        &self,
        record: &Activity,
        (config, temporary): (&Config, Option<PathBuf>),
        destination: Option<ReportFile>,
        mut warnings: Vec<String>,
    ) -> Result<()> {
        let temporary = temporary.and_then(|folder| folder.into_os_string().into_string().ok());
        let facts = HostFacts { temporary, registries: registries(config), locate: &locate };
        let from_file =
            self.output.as_deref().and_then(Path::file_stem).map(|stem| stem.to_string_lossy().into_owned());
        let options = LearnOptions {
            name: self.name.clone().or(from_file).unwrap_or_else(|| "learned".to_owned()),
            threshold: self.threshold as usize,
            include_blocked: self.include_blocked,
            arg_patterns: self.arg_patterns,
        };
        let text = agentsh_tools::learn::write(record, &facts, &options)?;
        let unmet = check(&text, record, &facts, config).unwrap_or_else(|error| {
            warnings.push(format!("the policy could not be checked against the record: {error:#}"));
            Vec::new()
        });
        let saved = destination.map(|file| file.write(&text)).transpose();
        if self.json {
            let (refused, file) =
                (record.refused.iter().collect::<Vec<_>>(), self.output.as_ref().filter(|_| saved.is_ok()));
            crate::print_json(&json!({
                "format_version": 1, "file": file.map(|file| file.to_string_lossy()), "policy": text,
                "files_recorded": record.is_complete, "refused": refused, "unmet": unmet, "warnings": warnings,
            }))?;
            return saved.map(drop);
        }
        // The run may have been long, so its result is not lost with the file.
        if !matches!(saved, Ok(Some(()))) {
            crate::print(text.trim_end())?;
        }
        saved.context("the policy went to stdout instead")?;
        warnings.iter().for_each(|warning| say!("warning: {warning}"));
        unmet.iter().take(UNMET_LINES).for_each(|line| say!("warning: the policy refuses {line}"));
        if unmet.len() > UNMET_LINES {
            say!("warning: and {} more; --json lists them", unmet.len() - UNMET_LINES);
        }
        if record.refused.iter().len() > 0 && !self.include_blocked {
            let count = plural(record.refused.iter().len(), "refused operation");
            say!("the policy leaves out {count}; --include-blocked lists them");
        }
        if let Some(file) = &self.output {
            let (file, lines) = (Path::new(".").join(file), plural(text.lines().count(), "line"));
            say!("wrote {lines}; read them, then try `agentsh run --policy {} -- ...`", file.display());
        }
        Ok(())
    }
}
