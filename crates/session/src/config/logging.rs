//! The config's `logging` section, which is about the diagnostic log.

use std::path::PathBuf;

use agentsh_policy::keywords;
use tracing::Level;

#[derive(Debug, Clone, Default)]
pub struct LoggingConfig {
    pub level: LogLevel,
    pub format: LogFormat,
    /// `stderr`, `stdout`, or the absolute path of a file.
    pub output: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy)]
pub struct LogLevel(pub Level);

impl Default for LogLevel {
    fn default() -> Self {
        Self(Level::INFO)
    }
}

keywords!(
    LogLevel,
    "log level",
    [
        ("error", Level::ERROR),
        ("warn", Level::WARN),
        ("warning", Level::WARN),
        ("info", Level::INFO),
        ("debug", Level::DEBUG)
    ],
    Self
);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

keywords!(LogFormat, "log format", [("text", Self::Text), ("json", Self::Json)]);
