//! The modes that a session can have.

mod forecast;
mod gaps;
mod negotiation;
mod sudo;

use std::str::FromStr;

use agentsh_broker::Interception;
use agentsh_policy::{ValueError, keywords};

pub use self::forecast::forecast;
pub(crate) use self::negotiation::{Negotiated, SandboxInputs, require_whole};

/// Which layers a session has, weakest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Minimal,
    LandlockOnly,
    Landlock,
    Ptrace,
    Full,
}

const MODES: [(&str, Mode); 5] = [
    ("full", Mode::Full),
    ("landlock", Mode::Landlock),
    ("ptrace", Mode::Ptrace),
    ("landlock-only", Mode::LandlockOnly),
    ("minimal", Mode::Minimal),
];

impl Mode {
    pub fn interception(self) -> Interception {
        match self {
            Self::Full | Self::Landlock => Interception::Notify,
            Self::Ptrace => Interception::Ptrace,
            Self::LandlockOnly => Interception::FilterOnly,
            Self::Minimal => Interception::Nothing,
        }
    }

    /// Its system calls reach the brokers, so every rule holds.
    pub fn has_brokers(self) -> bool {
        self >= Self::Landlock
    }

    pub fn name(self) -> &'static str {
        MODES.iter().find(|&&(_, mode)| mode == self).map_or("minimal", |&(name, _)| name)
    }
}

keywords!(Mode, "mode", MODES);

/// A `--mode` or `sandbox.mode` that sessions can be given. `None` is the fastest that keeps every rule.
#[derive(Debug, Clone, Copy, Default)]
pub struct ModeChoice(pub Option<Mode>);

agentsh_policy::scalars!(ModeChoice);

impl FromStr for ModeChoice {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        if word.eq_ignore_ascii_case("auto") {
            return Ok(Self(None));
        }
        Ok(Self(Some(word.parse()?)))
    }
}
