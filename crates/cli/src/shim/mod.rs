//! `agentsh shim`.

mod diversions;
mod shell;

use std::path::{Path, PathBuf};

use agentsh_base::files::replace;
use agentsh_shell_shim::settings::{self, ShimSettings};
use anyhow::{Context, Result, anyhow, bail};
use serde_json::json;

use self::shell::Shell;
use crate::args::{ExecFormat, ShimAction, ShimChange, ShimTarget};

const SHIM_NAME: &str = "agentsh-shell-shim";
/// For an `agentsh` that was installed alone, as `cargo install` does it.
const BUILT_IN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agentsh-shell-shim"));

pub fn manage(action: ShimAction) -> Result<()> {
    match action {
        ShimAction::InstallShell { change, shim, bash_only, force } => {
            let shim = read_shim(shim)?;
            let shells = shells(&change, !bash_only, change.target.bash || bash_only)?;
            let shells: Vec<Shell> = shells.into_iter().filter(Shell::exists).collect();
            if shells.is_empty() {
                bail!("there is no such shell in {}", change.target.root.join("bin").display());
            }
            if !change.dry_run {
                // First, so that there is no moment at which the shim is in place and not armed.
                write_settings(&change.target.root, force)?;
                for shell in &shells {
                    shell
                        .install(&shim)
                        .with_context(|| format!("cannot replace {}", shell.path.display()))?;
                }
                if let Err(error) = diversions::add(&change.target.root, &shells) {
                    say!("warning: upgrading a shell will overwrite the shim: {error:#}");
                }
            }
            report_change(&change, "install", &shells, Some(force))
        }
        ShimAction::UninstallShell(change) => {
            let shells = shells(&change, true, change.target.bash)?;
            if let Some(lost) = shells.iter().find(|shell| shell.is_shim() && !shell.has_original()) {
                bail!("cannot restore {}: {} is missing", lost.path.display(), lost.real.display());
            }
            let shells: Vec<Shell> = shells.into_iter().filter(Shell::has_original).collect();
            if !change.dry_run {
                // First, since dpkg would otherwise go on writing upgrades beside the shell.
                diversions::remove(&change.target.root, &shells)
                    .context("cannot remove dpkg's diversions")?;
                for shell in &shells {
                    shell.uninstall().with_context(|| format!("cannot restore {}", shell.path.display()))?;
                }
                let root = &change.target.root;
                if settings_file(root).exists()
                    && !["sh", "bash"].iter().any(|name| Shell::find(root, name).is_shim())
                {
                    write_settings(root, false)?;
                }
            }
            report_change(&change, "restore", &shells, None)
        }
        ShimAction::Status { target, shim } => {
            status(&target, shim.map(|file| read_shim(Some(file))).transpose()?)
        }
    }
}

/// Whether a shell of this system is the shim.
pub fn is_installed() -> bool {
    ["sh", "bash"].iter().any(|name| Shell::find(Path::new("/"), name).is_shim())
}

fn lost_in(root: &Path) -> Vec<PathBuf> {
    let shells = ["sh", "bash"].map(|name| Shell::find(root, name)).into_iter();
    shells.filter(|shell| settings_file(root).exists() && shell.is_overwritten()).map(|it| it.path).collect()
}

/// The shells of this system that were the shim, and have been overwritten.
pub fn lost() -> Vec<PathBuf> {
    lost_in(Path::new("/"))
}

fn read_shim(given: Option<PathBuf>) -> Result<Vec<u8>> {
    let beside =
        std::env::current_exe().ok().map(|own| own.with_file_name(SHIM_NAME)).filter(|file| file.exists());
    let Some(file) = given.or(beside) else { return Ok(BUILT_IN.to_vec()) };
    let shim = std::fs::read(&file)
        .with_context(|| format!("cannot read the shim at {}; name it with --shim", file.display()))?;
    if !shim.starts_with(b"\x7fELF") && !shim.starts_with(b"#!") {
        bail!("{} is not a program, and a system cannot do without its shell", file.display());
    }
    Ok(shim)
}

fn shells(change: &ShimChange, sh: bool, bash: bool) -> Result<Vec<Shell>> {
    let root = change
        .target
        .root
        .canonicalize()
        .with_context(|| format!("cannot use {} as the root", change.target.root.display()))?;
    if root == Path::new("/") && !change.consent && !change.dry_run {
        bail!("this changes the shells of the running system; add --i-understand-this-modifies-the-host");
    }
    Ok([("sh", sh), ("bash", bash)]
        .into_iter()
        .filter(|&(_, wanted)| wanted)
        .map(|(name, _)| Shell::find(&root, name))
        .collect())
}

fn settings_file(root: &Path) -> PathBuf {
    root.join(settings::PATH.trim_start_matches('/'))
}

fn read_settings(root: &Path) -> Result<String> {
    let file = settings_file(root);
    match std::fs::read_to_string(&file) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(String::new()),
        outcome => outcome.with_context(|| format!("cannot read {}", file.display())),
    }
}

fn parse_settings(root: &Path, text: &str) -> Result<ShimSettings> {
    ShimSettings::parse(text.as_bytes())
        .map_err(|bad| anyhow!("{}:{}: {}", settings_file(root).display(), bad.number, bad.cause))
}

/// Sets `force`, and on the running system `binary`, keeping the operator's other lines.
fn write_settings(root: &Path, force: bool) -> Result<()> {
    let binary =
        std::env::current_exe().ok().filter(|_| root.canonicalize().is_ok_and(|root| root == Path::new("/")));
    let is_ours = |line: &&str| match line.split('=').next().map(str::trim) {
        Some("force") => true,
        key => key == Some("binary") && binary.is_some(),
    };
    let mut text: String =
        read_settings(root)?.lines().filter(|line| !is_ours(line)).map(|line| format!("{line}\n")).collect();
    text.extend(force.then_some("force=true\n"));
    text.extend(binary.map(|binary| format!("binary={}\n", binary.display())));
    // A file that the shim rejects would take every shell away.
    parse_settings(root, &text)?;
    let file = settings_file(root);
    file.parent().map_or(Ok(()), |folder| agentsh_session::places::make_own_dir(folder, 0o755))?;
    replace(&file, text.as_bytes(), 0o644).with_context(|| format!("cannot write {}", file.display()))
}

fn arming(armed: bool) -> &'static str {
    if armed {
        "The host is armed: every shell that is the shim goes through the daemon."
    } else {
        "The host is NOT armed: a shell with no terminal and no session runs unsupervised. Install with --force to arm it."
    }
}

fn report_change(change: &ShimChange, verb: &str, shells: &[Shell], armed: Option<bool>) -> Result<()> {
    if change.target.output == ExecFormat::Json {
        let actions: Vec<_> = shells
            .iter()
            .map(|shell| json!({ "action": verb, "path": shell.path, "real": shell.real }))
            .collect();
        return crate::print_json(&json!({ "dry_run": change.dry_run, "actions": actions, "armed": armed }));
    }
    for shell in shells {
        let done = if change.dry_run {
            format!("would {verb}")
        } else {
            format!("{}ed", verb.trim_end_matches('e'))
        };
        out!("{done} {} (original: {})", shell.path.display(), shell.real.display())?;
    }
    match armed {
        Some(armed) if !change.dry_run => crate::print(arming(armed)),
        None if shells.is_empty() => crate::print("nothing to restore"),
        _ => Ok(()),
    }
}

fn status(target: &ShimTarget, shim: Option<Vec<u8>>) -> Result<()> {
    let shells = ["sh", "bash"].map(|name| Shell::find(&target.root, name));
    let lost = lost_in(&target.root);
    let state = |shell: &Shell| match (
        shell.is_shim() || shim.as_ref().is_some_and(|shim| shell.is(shim)),
        shell.has_original(),
    ) {
        (true, true) if shim.as_ref().is_some_and(|shim| !shell.is(shim)) => "installed, but another build",
        (true, true) => "installed",
        (true, false) => "broken: the original is missing",
        _ if lost.contains(&shell.path) => "gone: another program has taken the shim's place",
        _ if shell.exists() => "not installed",
        _ => "missing",
    };
    let armed = parse_settings(&target.root, &read_settings(&target.root)?)?.force
        && shells.iter().any(|shell| state(shell).starts_with("installed"))
        && !shells.iter().any(|shell| state(shell).starts_with("gone"));
    if target.output == ExecFormat::Json {
        let shells = shells
            .each_ref()
            .map(|shell| json!({ "name": shell.name, "path": shell.path, "state": state(shell) }));
        return crate::print_json(&json!({ "shells": shells, "armed": armed }));
    }
    shells.iter().try_for_each(|shell| out!("{}: {}", shell.path.display(), state(shell)))?;
    if shells.iter().any(|shell| state(shell).starts_with("gone")) {
        return crate::print(
            "The host is NOT armed: that shell runs unsupervised until the shim is installed again.",
        );
    }
    crate::print(arming(armed))
}
