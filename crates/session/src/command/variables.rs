//! Finds the variables whose value gives a secret away, and tells the caller which secrets were hidden.

use std::sync::LazyLock;

use agentsh_dlp::{Detection, DlpConfig, Redactor, Scope};
use agentsh_policy::environment::{name_of, value_of};

/// No detector matches less: `a://:pw1@h`.
const MIN_BYTES: usize = 10;
/// A password for this machine that is shorter than this is a development setting.
const WEAK_PASSWORD_BYTES: usize = 16;
const MAX_NAMED: usize = 40;

/// Parts of the names by which clients find their proxy or their mirror, with the login in the URL. Hiding
/// one would send them elsewhere. The login is masked when it is printed.
const CLIENT_SETTINGS: [&str; 7] =
    ["_CHANNEL", "_FIND_LINKS", "_INDEX", "_MIRROR", "_REGISTRY", "_REPOSITORY", "PROXY"];

/// Whether `entry`'s value has a vendor's token, a private key or a password in it. The config's `dlp`
/// section has no say: it is about masking.
pub fn has_secret_value(entry: &[u8]) -> bool {
    static DETECTORS: LazyLock<Redactor> =
        LazyLock::new(|| Redactor::new(&DlpConfig::default(), Scope::Output));
    let (name, value) = (name_of(entry), value_of(entry));
    // These are long or many, and every start would pay for reading them.
    if value.len() < MIN_BYTES
        || value.starts_with(b"/")
        || name == b"LS_COLORS"
        || name.starts_with(b"BASH_FUNC_")
    {
        return false;
    }
    let name = String::from_utf8_lossy(name).to_ascii_uppercase();
    let is_needed = |finding: &Detection| {
        let host = value[finding.at.end..]
            .strip_prefix(b"@")
            .and_then(|rest| rest.split(|byte| b":/".contains(byte)).next());
        name.starts_with("GIT_CONFIG_")
            || host.is_some() && CLIENT_SETTINGS.iter().any(|part| name.contains(part))
            || matches!(host, Some(b"localhost" | b"127.0.0.1")) && finding.at.len() < WEAK_PASSWORD_BYTES
    };
    !DETECTORS.findings(value).iter().all(is_needed)
}

/// The line that names them, or nothing if there are none.
pub fn notice(names: &[String]) -> String {
    if names.is_empty() {
        return String::new();
    }
    let mut named: Vec<String> =
        names.iter().take(MAX_NAMED).map(|name| super::journal::printable(name)).collect();
    named.extend((names.len() > MAX_NAMED).then(|| format!("and {} more", names.len() - MAX_NAMED)));
    format!(
        "agentsh: secret variables are hidden from the session: {} (`env_policy.except` in the policy lets one through)\n",
        named.join(", ")
    )
}
