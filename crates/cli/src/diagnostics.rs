//! The diagnostic log: what agentsh says about its own work. What sessions do goes to the audit log.
//!
//! Only our own crates are heard, since libraries log headers, and each line passes the redactor.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use agentsh_dlp::{Redactor, Scope};
use agentsh_session::config::{Config, LogFormat, LogLevel};
use anyhow::{Context, Result};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry, fmt};

/// Takes one whole line at a time.
struct Redacting<W>(W, &'static str);

impl<W: Write> Write for Redacting<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        static REDACTOR: LazyLock<Redactor> =
            LazyLock::new(|| Redactor::new(&Default::default(), Scope::Output));
        let masked = format!("{}{}", self.1, REDACTOR.redact_str(&String::from_utf8_lossy(line)));
        // Nobody may be reading, and that is no fault.
        let _ = self.0.write_all(masked.as_bytes());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

type LogLayer = Box<dyn Layer<Registry> + Send + Sync>;

fn ours(level: Level) -> Targets {
    Targets::new().with_target("agentsh", level)
}

fn to_stderr(level: Level) -> LogLayer {
    let plain = fmt::layer().without_time().with_level(false).with_target(false);
    plain.with_writer(|| Redacting(io::stderr(), "agentsh: ")).with_filter(ours(level)).boxed()
}

fn to_file(file: File, level: Level, format: LogFormat) -> LogLayer {
    let file = Arc::new(file);
    let layer = fmt::layer().with_writer(move || Redacting(Arc::clone(&file), ""));
    match format {
        LogFormat::Text => layer.with_filter(ours(level)).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).with_filter(ours(level)).boxed(),
    }
}

fn open(output: &Path) -> io::Result<File> {
    match output.to_str() {
        Some("stdout") => Ok(rustix::io::fcntl_dupfd_cloexec(io::stdout(), 3)?.into()),
        Some("stderr") => Ok(rustix::io::fcntl_dupfd_cloexec(io::stderr(), 3)?.into()),
        _ => {
            output.parent().map_or(Ok(()), std::fs::create_dir_all)?;
            File::options().append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(output)
        }
    }
}

/// For a command that starts no session.
pub fn warnings_only() {
    let _ = Registry::default().with(to_stderr(Level::WARN)).try_init();
}

/// The stdout and stderr of `run` are its command's, so only a daemon logs more than warnings there.
pub fn start(config: &Config, is_daemon: bool) -> Result<()> {
    let asked = std::env::var("AGENTSH_LOG_LEVEL").ok().filter(|word| !word.is_empty());
    let asked = asked.map(|word| word.parse()).transpose().context("AGENTSH_LOG_LEVEL")?;
    let (LogLevel(level), format) = (asked.unwrap_or(config.logging.level), config.logging.format);
    let file = config.logging.output.clone().filter(|output| output.is_absolute());
    let output = match (is_daemon, &config.logging.output) {
        (true, Some(output)) if output != "stderr" => Some(output.clone()),
        (true, _) => (format == LogFormat::Json).then(|| "stderr".into()),
        (false, _) if level > Level::INFO => {
            file.or_else(|| Some(config.events.with_file_name("agentsh.log")))
        }
        (false, _) => None,
    };
    let opened = output.as_deref().and_then(|output| {
        let warn = |cause| say!("warning: cannot write the log {}: {cause}", output.display());
        open(output).map_err(warn).ok()
    });
    let outputs = match opened {
        Some(file) if is_daemon => vec![to_file(file, level, format)],
        Some(file) => vec![to_file(file, level, format), to_stderr(Level::WARN)],
        None => vec![to_stderr(if is_daemon { level } else { level.min(Level::WARN) })],
    };
    let _ = Registry::default().with(outputs).try_init();
    Ok(())
}
