//! `shim.conf`: lines of `key=value`, and `#` comments.

use alloc::vec::Vec;

pub const PATH: &str = "/etc/agentsh/shim.conf";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ShimSettings {
    /// Every shell goes through the daemon.
    pub force: bool,
    /// The `agentsh` that root starts when the daemon is down.
    pub binary: Option<Vec<u8>>,
    /// The daemon's address, as for `--server`.
    pub server: Option<Vec<u8>>,
}

/// A line that makes no sense.
#[derive(Debug, PartialEq, Eq)]
pub struct BadLine {
    pub number: usize,
    pub cause: &'static str,
}

impl ShimSettings {
    pub fn parse(text: &[u8]) -> Result<Self, BadLine> {
        let mut settings = Self::default();
        let lines = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).split(|&byte| byte == b'\n');
        for (index, line) in
            lines.map(<[u8]>::trim_ascii).enumerate().filter(|(_, line)| !matches!(line, [] | [b'#', ..]))
        {
            let bad = |cause| BadLine { number: index + 1, cause };
            let equals = line.iter().position(|&byte| byte == b'=').ok_or(bad("expected key=value"))?;
            let value = line[equals + 1..].trim_ascii();
            match (line[..equals].trim_ascii(), value.to_ascii_lowercase().as_slice()) {
                (b"force", b"true" | b"1") => settings.force = true,
                (b"force", b"false" | b"0") => settings.force = false,
                (b"binary", _) => settings.binary = Some(value.to_vec()),
                (b"server", _) => settings.server = Some(value.to_vec()),
                // These ask for what the shim does anyway.
                (b"ready_gate", b"false" | b"0") | (b"shim_install", b"auto" | b"on" | b"off") => {}
                (b"ready_gate", _) => {
                    return Err(bad("ready_gate must be false: no command runs unsupervised"));
                }
                (b"force", _) => return Err(bad("force must be true or false")),
                _ => return Err(bad("unknown setting; expected force, binary or server")),
            }
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untidy_lines_are_read() {
        let settings =
            ShimSettings::parse("\u{feff}# note\r\n\r\n force = TRUE \r\nbinary=/A/b\r\n".as_bytes())
                .unwrap();
        assert_eq!(settings, ShimSettings { force: true, binary: Some(b"/A/b".to_vec()), server: None });
    }

    #[test]
    fn a_misspelt_key_is_an_error_and_not_an_unarmed_host() {
        assert_eq!(ShimSettings::parse(b"\nforse=true\n").unwrap_err().number, 2);
    }
}
