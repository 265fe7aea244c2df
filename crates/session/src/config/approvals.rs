//! The `approvals` section.

use std::time::Duration;

use super::document::ApprovalsKeys;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy)]
pub struct ApprovalsConfig {
    /// Unless it is set, a daemon has no approver, and `run` asks at its terminal.
    pub enabled: Option<bool>,
    pub asks_at_terminal: bool,
    /// For a rule that has none of its own.
    pub timeout: Duration,
}

impl From<&ApprovalsKeys> for ApprovalsConfig {
    fn from(section: &ApprovalsKeys) -> Self {
        let enabled = section.enabled.as_ref().map(|flag| flag.value.0.0);
        let is_api_only = section.mode.as_ref().is_some_and(|mode| mode.value.eq_ignore_ascii_case("api"));
        let timeout = section.timeout.map(|span| span.0.0).filter(|span| !span.is_zero());
        Self {
            enabled,
            asks_at_terminal: enabled != Some(false) && !is_api_only,
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
        }
    }
}
