//! What a caller needs to hear, beside a rule's own message, to understand a failure.

use agentsh_base::text::lossy;
use agentsh_broker::{Record, Subject, root_can_change_user};
use agentsh_policy::Policy;
use agentsh_policy::files::{Anyone, Ops};

use super::journal::printable;

const MAX_PLACES: usize = 5;
const SYSTEM_FOLDERS: [&str; 6] = ["/usr", "/etc", "/opt", "/srv", "/run", "/var"];
const DISPOSABLE: &str = "agent-disposable";
pub const USER_CHANGERS: [&str; 4] = ["runuser", "setpriv", "su", "sudo"];

/// For a refusal by a default: where the policy does allow such a thing.
pub fn way_forward(record: &Record<'_>, policy: &Policy, session_id: &str) -> Option<String> {
    let target = std::path::PathBuf::from(lossy(record.target));
    let needs_disposable = match record.subject {
        Subject::File => {
            record.rule.is_default()
                && !matches!(record.operation, "read" | "list")
                && SYSTEM_FOLDERS.iter().any(|folder| target.starts_with(folder))
        }
        Subject::Command => {
            record.rule.origin.built_in && USER_CHANGERS.iter().any(|name| target.ends_with(name))
        }
        _ => false,
    };
    let preset = (needs_disposable && !policy.sudo).then(|| {
        format!(" On a machine that will be thrown away, the user can choose the policy {DISPOSABLE}.")
    });
    let places = allowed_places(record, policy, session_id);
    (places.is_some() || preset.is_some()).then(|| places.unwrap_or_default() + &preset.unwrap_or_default())
}

fn allowed_places(record: &Record<'_>, policy: &Policy, session_id: &str) -> Option<String> {
    let (verb, places) = match record.subject {
        _ if !record.rule.is_default() => return None,
        Subject::File if matches!(record.operation, "read" | "list" | "access") => {
            ("read in", trees(policy, Ops::OPEN))
        }
        Subject::File => ("write in", trees(policy, Ops::MKFILE)),
        Subject::Network | Subject::Dns => ("connect to", policy.network.destinations()),
        Subject::UnixSocket if record.operation == "connect" => {
            return Some(" It leads out of the session. Use your own server, such as `tmux -L NAME`.".into());
        }
        _ => return None,
    };
    let mut named: Vec<String> = places.iter().take(MAX_PLACES).map(|place| printable(place)).collect();
    named.extend((places.len() > MAX_PLACES).then(|| format!("and {} more", places.len() - MAX_PLACES)));
    let allowed = if named.is_empty() {
        String::new()
    } else {
        format!(" The session may {verb} {}.", named.join(", "))
    };
    let adding = if verb == "write in" {
        format!(
            " The user can add a folder with `agentsh run --add-dir DIR` or `agentsh session update {session_id} --add-dir DIR`."
        )
    } else {
        String::new()
    };
    Some(format!("{allowed}{adding} `agentsh why` shows the rule that the user could add."))
}

/// The folders in which `op` is allowed. Hidden ones, which are mostly caches, come last.
fn trees(policy: &Policy, op: Ops) -> Vec<String> {
    let mut trees: Vec<String> = Vec::new();
    for reach in
        policy.files.reaches().filter(|reach| reach.whole && reach.rule.permits() && reach.ops.intersects(op))
    {
        let (root, example) = (lossy(&reach.root), [&reach.root, &b"/example"[..]].concat());
        let is_covered = trees.iter().any(|tree| std::path::Path::new(&root).starts_with(tree));
        if !is_covered && policy.files.decide(&example, op, &Anyone).permits() {
            trees.push(root);
        }
    }
    trees.sort_by_key(|tree| tree.contains("/."));
    trees
}

/// The kernel refuses these by itself, so the command's own words are all that we have to go by.
pub fn missing_capability(said: &str) -> Option<&'static str> {
    let said = said.to_ascii_lowercase();
    ["operation not permitted", "eperm:"].iter().any(|words| said.contains(words)).then(|| {
        if root_can_change_user() {
            "agentsh: root in a session lacks the capabilities to configure the machine, such as its network, \
             clock and limits (rule=no-capabilities); ask the user to run this step\n"
        } else {
            "agentsh: root in a session cannot configure the machine, nor change its user while agentsh lacks \
             CAP_SYS_PTRACE (rule=no-capabilities); ask the user to run this step, or to add that capability\n"
        }
    })
}
