//! `agentsh report`.

mod destination;

use std::io::IsTerminal;
use std::path::PathBuf;

use agentsh_audit::Event;
use agentsh_tools::report::{Outcome, Report, Verbosity, parent_of};
use anyhow::Result;
use clap::{Args, ValueEnum};

pub use self::destination::ReportFile;
use crate::args::{DaemonArgs, SourceArgs};
use crate::events::{self, History};

#[derive(Clone, Copy, ValueEnum)]
enum ReportFormat {
    Text,
    #[value(alias = "md")]
    Markdown,
    Html,
    Json,
}

#[derive(Args)]
pub struct ReportArgs {
    #[arg(value_name = "ID|latest")]
    session: String,
    /// [default: by the ending of FILE; Markdown for a script that gives --level; else text]
    #[arg(long, ignore_case = true)]
    format: Option<ReportFormat>,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// `detailed` shortens no list, and adds every event. The HTML page always has them
    #[arg(long, value_parser = ["summary", "detailed"])]
    level: Option<String>,
    /// Where to write the report [default: stdout]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace FILE if it exists
    #[arg(long, requires = "output")]
    force: bool,
    #[command(flatten)]
    source: SourceArgs,
    /// All that a report needs is in the audit log
    #[arg(long, hide = true)]
    sessions_dir: Option<PathBuf>,
    #[command(flatten)]
    filter: ReportFilter,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Filters")]
struct ReportFilter {
    /// Only what was denied, or would have been
    #[arg(long)]
    denied: bool,
    /// Only the events of this step, or of this command and its steps
    #[arg(long, value_name = "ID")]
    command: Option<String>,
    /// Event types, with commas between them
    #[arg(long = "type", value_delimiter = ',')]
    types: Vec<String>,
    /// Only events with this in their target, program or rule, in any letter case
    #[arg(long, value_name = "TEXT")]
    grep: Option<String>,
    /// A time (RFC 3339) or an age such as 10m
    #[arg(long, value_parser = agentsh_api::parse_time)]
    since: Option<String>,
    #[arg(long, value_parser = agentsh_api::parse_time)]
    until: Option<String>,
}

impl ReportFilter {
    fn passes(&self, event: &Event) -> bool {
        let mentions = |text: &String| {
            let rule = event.policy.as_ref().map_or("", |verdict| &verdict.rule);
            let (target, wanted) = (agentsh_tools::report::target(event), text.to_lowercase());
            [&target, &event.filename, rule].iter().any(|it| it.to_lowercase().contains(&wanted))
        };
        (!self.denied || matches!(Outcome::of(event), Outcome::Denied | Outcome::WouldDeny))
            && self
                .command
                .as_ref()
                .is_none_or(|id| [&event.command_id, parent_of(&event.command_id)].contains(&id.as_str()))
            && (self.types.is_empty() || self.types.contains(&event.kind.to_string()))
            && self.since.as_ref().is_none_or(|time| event.timestamp >= *time)
            && self.until.as_ref().is_none_or(|time| event.timestamp <= *time)
            && self.grep.as_ref().is_none_or(mentions)
    }
}

impl ReportArgs {
    fn format(&self) -> ReportFormat {
        let ending = self.output.as_ref().and_then(|file| file.extension()?.to_str());
        let by_ending = ending.and_then(|it| {
            if it == "txt" { Some(ReportFormat::Text) } else { ReportFormat::from_str(it, true).ok() }
        });
        // Scripts written for upstream always give a level, and expect Markdown.
        let is_scripted = self.level.is_some() && (self.output.is_some() || !std::io::stdout().is_terminal());
        let chosen = self.format.or(self.json.then_some(ReportFormat::Json)).or(by_ending);
        chosen.unwrap_or(if is_scripted { ReportFormat::Markdown } else { ReportFormat::Text })
    }
}

pub fn show(daemon: &DaemonArgs, args: &ReportArgs) -> Result<()> {
    let destination = ReportFile::claim(args.output.as_deref(), args.force)?;
    let History { events, mut gaps } = events::history(daemon, &args.source, &args.session)?;
    let passes = |event: &Event| args.filter.passes(event);
    let is_filtered = args.filter != ReportFilter::default();
    gaps.extend(
        is_filtered.then(|| "filters were given, so this is not all that the session did".to_owned()),
    );
    let mut report = Report::new(&events, is_filtered.then_some(&passes), gaps);
    drop(events);
    let level =
        if args.level.as_deref() == Some("detailed") { Verbosity::Detailed } else { Verbosity::Summary };
    let text = match args.format() {
        ReportFormat::Text => report.text(level),
        ReportFormat::Markdown => report.markdown(level),
        ReportFormat::Html => report.html()?,
        ReportFormat::Json => {
            report.events.retain(|_| level == Verbosity::Detailed);
            serde_json::to_string_pretty(&report)? + "\n"
        }
    };
    destination.map_or_else(|| crate::print(text.trim_end()), |file| file.write(&text))
}
