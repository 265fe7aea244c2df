//! Refusals that a caller need not hear of, because the program was only finding out what works.

use agentsh_broker::{Record, Subject};

use super::Denial;
use super::explanation::USER_CHANGERS;
use agentsh_base::text::lossy;

/// They look into every process, and list it just as well without.
const PROCESS_LISTERS: [&str; 15] = [
    "btop", "fuser", "htop", "jcmd", "jps", "killall", "lsns", "lsof", "netstat", "pgrep", "pidof", "ps",
    "pstree", "ss", "top",
];
const BROWSERS: [&str; 5] =
    ["chrome", "chrome-headless-shell", "chrome_crashpad_handler", "chromium", "headless_shell"];
/// What Chromium calls by itself, whatever page it shows.
const BROWSER_SERVICES: [&str; 13] = [
    "[2001:4860:4860::8888]:443",
    "accounts.google.com",
    "android.clients.google.com",
    "clients2.google.com",
    "clientservices.googleapis.com",
    "content-autofill.googleapis.com",
    "edgedl.me.gvt1.com",
    "mtalk.google.com",
    "optimizationguide-pa.googleapis.com",
    "redirector.gvt1.com",
    "safebrowsing.googleapis.com",
    "update.googleapis.com",
    "www.google.com",
];
/// These refresh git's index if they can.
const GIT_QUERIES: [&str; 3] = ["describe", "diff", "status"];

fn last_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// Whether the program goes on without.
pub fn is_harmless(record: &Record<'_>) -> bool {
    let (target, program) = (lossy(record.target), lossy(record.program));
    let program = last_name(&program);
    match record.subject {
        // PAM gives each login a key ring if it can.
        Subject::Syscall => target == "keyctl" && USER_CHANGERS.contains(&program),
        Subject::Network | Subject::Dns => {
            record.rule.is_default()
                && BROWSERS.contains(&program)
                && BROWSER_SERVICES.contains(&record.domain.unwrap_or(&target))
        }
        Subject::File => {
            (record.rule.origin.built_in && is_extra(&target, program))
                || match record.operation {
                    "read" | "open" | "list" => is_idle_look(&target, program),
                    _ => record.rule.is_default() && is_optional_write(record, &target, program),
                }
        }
        _ => false,
    }
}

/// Shells, pagers and database clients keep a history if they can, and a browser its crash reports.
fn is_extra(path: &str, program: &str) -> bool {
    let name = last_name(path);
    let is_for_crashes = || {
        let mut folders = ["/.config/chromium", "/.config/google-chrome"].iter();
        let rest = folders.find_map(|folder| Some(path.split_once(folder)?.1));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with("/Crash Reports"))
    };
    name.starts_with('.') && ["history", "hst", "-hsts", "viminfo"].iter().any(|it| name.ends_with(it))
        || BROWSERS.contains(&program) && is_for_crashes()
}

fn is_idle_look(path: &str, program: &str) -> bool {
    // Perl's `getpwuid` tries the shadow file too.
    path == "/etc/shadow" && program.starts_with("perl")
        || path.starts_with("/proc/") && PROCESS_LISTERS.contains(&program)
}

fn is_optional_write(record: &Record<'_>, path: &str, program: &str) -> bool {
    let name = last_name(path);
    let is_bytecode = name == "__pycache__"
        || path.contains("/__pycache__/")
            && name.trim_end_matches(|it: char| it.is_ascii_digit()).ends_with(".pyc.");
    // pnpm tries each folder above the project for its store.
    let is_for_store = path.contains("/_tmp_") || name == ".pnpm-store";
    // RubyGems lays out the system's folder even for an install elsewhere.
    let is_for_gems = program.starts_with("ruby")
        && path.contains("/gems/")
        && (record.operation == "mkdir" || name == "bundler.lock");
    is_bytecode
        || is_for_store
        || is_for_gems
        || path.starts_with("/var/cache/fontconfig")
        || BROWSERS.contains(&program)
            && (name == "oom_score_adj" || record.operation == "mkdir" && name == "extensions")
        || name == "index.lock" && program == "git" && record.pid.is_some_and(is_git_query)
}

fn is_git_query(pid: i32) -> bool {
    let line = lossy(&std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default());
    let mut words = line.split('\0').skip(1);
    while let Some(word) = words.next() {
        match word {
            "-C" | "-c" | "--git-dir" | "--work-tree" => drop(words.next()),
            _ if word.starts_with('-') => {}
            _ => return GIT_QUERIES.contains(&word),
        }
    }
    false
}

/// The latest of `probes` whose path or host the command names in `said`, the end of its stderr.
pub fn fatal(mut probes: Vec<Denial>, said: &str) -> Option<Denial> {
    let is_named = |target: &str| {
        let goes_on = |next: char| next.is_alphanumeric() || next == '/' && target.starts_with('/');
        target.len() > 1
            && said.match_indices(target).any(|(at, _)| !said[at + target.len()..].starts_with(goes_on))
    };
    probes.retain(|probe| is_named(&probe.target));
    probes.pop()
}
