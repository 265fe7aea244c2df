//! `agentsh packages`: the verdicts that an install would get, with no daemon and no client.

use std::path::{Path, PathBuf};

use agentsh_packages::{CheckReport, Checker, ClientSettings, Depth, Package, locks};
use agentsh_policy::Policy;
use agentsh_policy::packages::{self, Ecosystem};
use agentsh_session::config::Config;
use anyhow::{Context, Result, anyhow, bail};
use clap::{Args, Subcommand};
use serde_json::json;

/// Status 1 is for an error of ours.
const REFUSED: i32 = 3;

#[derive(Subcommand)]
pub enum PackagesAction {
    /// Judge packages, or all in a lock file. Exits with 3 if an install would be stopped or held for approval
    Check(PackageCheckArgs),
}

#[derive(Args)]
pub struct PackageCheckArgs {
    /// Such as npm:lodash@4.17.21, pypi:requests, cargo:serde, package-lock.json or requirements.txt
    #[arg(required = true, value_name = "PACKAGE|FILE")]
    subjects: Vec<String>,
    /// npm, pypi or cargo, for names that do not say
    #[arg(long, short)]
    ecosystem: Option<Ecosystem>,
    /// An earlier copy of the lock file: only what has changed since is judged
    #[arg(long, value_name = "FILE")]
    since: Option<PathBuf>,
    /// A policy's name, or its file [default: the config's]
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NAME|FILE")]
    policy: String,
    /// The server's config file
    #[arg(long, env = "AGENTSH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn manage(PackagesAction::Check(check): PackagesAction) -> Result<i32> {
    let config = Config::load(check.config.clone().or_else(Config::discover).as_deref())?;
    // It tells a file from a name as `--policy` does.
    let name = crate::session::request(Path::new("/"), &check.policy)?.policy;
    let policy = config.with_policy(&name, Path::new("."), vec![], Policy::compile_as)??;
    let subjects = check.subjects.iter().map(|subject| check.packages(subject, &config.packages));
    let report =
        config.packages.check(&policy.packages, &subjects.collect::<Result<Vec<_>>>()?.concat(), Depth::Full);
    if check.json {
        crate::print_json(&json!({
            "action": report.action(),
            "packages": report.packages,
            "findings": report.findings.iter().map(|it| it.to_json()).collect::<Vec<_>>(),
            "unchecked": report.unchecked.iter().map(|it| it.to_json()).collect::<Vec<_>>(),
        }))?;
    } else {
        show(&report)?;
    }
    Ok(if report.action() > packages::Action::Warn { REFUSED } else { 0 })
}

impl PackageCheckArgs {
    fn packages(&self, subject: &str, checker: &Checker) -> Result<Vec<Package>> {
        let file = Path::new(subject);
        if locks::is_known(file) {
            let mut packages = locks::read(file).map_err(|cause| anyhow!(cause))?;
            if let Some(earlier) = &self.since {
                locks::mark_new(
                    &mut packages,
                    &locks::read_as(earlier, file).map_err(|cause| anyhow!(cause))?,
                );
                packages.retain(|package| package.is_new);
            }
            place(&mut packages, file.parent().unwrap_or(file));
            return Ok(packages);
        }
        let prefixed = subject.split_once(':').and_then(|(prefix, spec)| Some((prefix.parse().ok()?, spec)));
        let Some((ecosystem, spec)) = prefixed.or(self.ecosystem.map(|ecosystem| (ecosystem, subject)))
        else {
            bail!(
                "{subject} is no lock file that agentsh knows; write a package as npm:NAME, pypi:NAME or cargo:NAME"
            );
        };
        let mut package =
            Package::named(ecosystem, spec).with_context(|| format!("`{spec}` is not a package's name"))?;
        package.is_typed = true;
        place(std::slice::from_mut(&mut package), Path::new("."));
        if package.name.len() == spec.len() {
            package.version = checker.newest_version(&package);
        }
        Ok(vec![package])
    }
}

/// Works out which names are public, from the settings that a client would find in `folder`.
fn place(packages: &mut [Package], folder: &Path) {
    let folder = Path::new(".").join(folder).canonicalize().unwrap_or(folder.to_owned());
    if let Some(first) = packages.first() {
        let settings = ClientSettings::read(first.ecosystem, &crate::environment(), &[&folder], &[]);
        packages.iter_mut().for_each(|package| settings.place(package));
    }
}

fn show(report: &CheckReport) -> Result<()> {
    let findings =
        report.findings.iter().map(|it| (it.action, format!("{} (rule={})", it.describe(), it.rule.name)));
    let mut lines: Vec<_> =
        findings.chain(report.unchecked.iter().map(|it| (it.action, it.describe()))).collect();
    lines.sort_by_key(|&(action, _)| std::cmp::Reverse(action));
    for (action, text) in lines {
        out!("{:<8}{text}", action.as_str())?;
    }
    out!("{}: {}", agentsh_base::text::plural(report.packages, "package"), report.action().as_str())
}
