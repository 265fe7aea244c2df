//! What a session would be told of its mode, without starting one. It is for `policy check`.

use std::path::Path;

use agentsh_landlock::{SessionPaths, Version};
use agentsh_policy::{Notice, Policy};

use super::{Mode, gaps};
use crate::Error;
use crate::config::Config;

/// The rules that would not hold. There are none where the brokers run.
pub async fn forecast(config: &Config, policy: &Policy, workspace: &Path) -> Result<Vec<Notice>, Error> {
    let best = crate::detect::best_plain_mode().await;
    let mode = config.mode.0.map_or(best, |asked| asked.min(best));
    if mode.has_brokers() {
        return Ok(Vec::new());
    }
    let checks_packages = !policy.packages.written().is_empty();
    let gaps = match (mode, Version::proved()?) {
        (Mode::LandlockOnly, Ok(version)) => {
            let session_paths = SessionPaths { workspace, proxy_port: None, api_ports: &[] };
            let (_, shortfall) = agentsh_landlock::alone(version, policy, &session_paths)?;
            gaps::of_landlock_only(policy, checks_packages, version, &shortfall)
        }
        _ => gaps::of_minimal(policy, checks_packages),
    };
    Ok(gaps::headline(mode, "").into_iter().chain(gaps).collect())
}
