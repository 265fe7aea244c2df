//! `agentsh audit`.

use std::path::{Path, PathBuf};

use agentsh_audit::export::{self, AuditConfig, AuditSettings, FileSettings, Tolerance, Watchtower};
use agentsh_policy::{LoadError, yaml};
use agentsh_session::config::Config;
use agentsh_session::places;
use anyhow::{Context, Result, bail};

#[derive(clap::Subcommand)]
pub enum AuditAction {
    /// Check that no record of a signed log, or of its rotated files, was changed or removed
    Verify {
        file: PathBuf,
        #[command(flatten)]
        config: ConfigFile,
        /// Pass over records that have no signature
        #[arg(long)]
        tolerate_unsigned: bool,
        /// Accept a log whose newest records or head file are missing
        #[arg(long)]
        tolerate_truncation: bool,
        /// Start at this record
        #[arg(long, value_name = "N")]
        from_sequence: Option<u64>,
    },
    /// Show or restart the chain of signatures
    #[command(subcommand)]
    Chain(ChainAction),
}

#[derive(clap::Subcommand)]
pub enum ChainAction {
    /// Print the chain's newest sequence number and hash
    Status {
        #[command(flatten)]
        config: ConfigFile,
    },
    /// Set the log aside and start a new chain, as after a change of key
    Reset {
        #[command(flatten)]
        config: ConfigFile,
        /// Why; the new log records it
        #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
        reason: String,
        /// Even if the log is intact
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub struct ConfigFile {
    /// The daemon's config, which names the key
    #[arg(long, env = "AGENTSH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ConfigFile {
    /// Reads only the `audit` section, so that a log can be checked away from the host that wrote it.
    fn load(self) -> Result<(AuditSettings, FileSettings)> {
        #[derive(Default, serde::Deserialize)]
        #[serde(default)]
        struct AuditDocument {
            audit: AuditConfig,
        }
        let path =
            self.config.or_else(Config::discover).context("there is no config; name one with --config")?;
        let label = path.to_string_lossy();
        let text = std::fs::read(&path).with_context(|| format!("cannot read the config {path:?}"))?;
        let document: Option<AuditDocument> = yaml::parse(&label, &Config::expanded(&label, &text)?)?;
        let (absolute, store) = (std::path::absolute(&path)?, places::data_dir().join(places::EVENTS_FILE));
        let folder = absolute.parent().unwrap_or(Path::new("/"));
        let settled = document.unwrap_or_default().audit.settle(Watchtower::default(), folder, &store);
        let (settings, _) = settled.map_err(|(line, cause)| LoadError::new(&label, Some(line), cause))?;
        let file =
            settings.file.clone().with_context(|| format!("{label} does not enable `audit.integrity`"))?;
        Ok((settings, file))
    }
}

pub fn manage(action: AuditAction) -> Result<i32> {
    match action {
        AuditAction::Verify { file, config, tolerate_unsigned, tolerate_truncation, from_sequence } => {
            let tolerance =
                Tolerance { unsigned: tolerate_unsigned, truncation: tolerate_truncation, from_sequence };
            let verified = export::verify(&file, &config.load()?.1, tolerance)?;
            verified.notes.iter().for_each(|note| say!("warning: {note}"));
            out!(
                "ok: records={} files={} sequence={} entry_hash={}",
                verified.records,
                verified.files,
                verified.last_sequence,
                verified.last_hash
            )
        }
        AuditAction::Chain(ChainAction::Status { config }) => {
            crate::print_json(&export::status(&config.load()?.1)?)
        }
        AuditAction::Chain(ChainAction::Reset { config, reason, force }) => {
            let (settings, file) = config.load()?;
            if !force && export::verify(&file.path, &file, Tolerance::default()).is_ok() {
                bail!("{:?} is intact; add --force to start a new chain all the same", file.path);
            }
            let folder = export::reset(&settings, &reason)?;
            out!("started a new log; the old one is in {}", folder.display())
        }
    }
    .map(|()| 0)
}
