//! Whether setuid programs may work in a user's session, under a policy with `sudo: true`.
//!
//! The user chooses the policy, and a rule could hide a file from a setuid program or show it another. So
//! they work only for a user who can become root at will anyway, which the machine's own `sudo` is asked.

use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use agentsh_broker::{Identity, root_can_change_user};
use rustix::thread::{CapabilitySet, capabilities};

use super::Mode;

const PATIENCE: Duration = Duration::from_secs(10);

pub fn can_work(owner: &Identity, mode: Mode) -> bool {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::SETPCAP;
    owner.uid != 0
        && mode.has_brokers()
        && root_can_change_user()
        && capabilities(None).is_ok_and(|sets| sets.permitted.contains(needed))
        && may_run_anything_as_root(owner)
}

/// `env` runs anything, and no rule of sudoers can have named these very arguments.
fn may_run_anything_as_root(owner: &Identity) -> bool {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let mut sudo = owner.command("/usr/bin/sudo");
    sudo.args(["-n", "-k", "-u", "root", "/usr/bin/env", &format!("AGENTSH_PROBE={now}"), "/bin/true"]);
    sudo.env_clear().current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let (Ok(mut child), began) = (sudo.spawn(), Instant::now()) else { return false };
    while began.elapsed() < PATIENCE {
        match child.try_wait() {
            Ok(None) => std::thread::sleep(Duration::from_millis(2)),
            outcome => return outcome.is_ok_and(|status| status.is_some_and(|it| it.success())),
        }
    }
    let _ = child.kill().and_then(|()| child.wait());
    false
}
