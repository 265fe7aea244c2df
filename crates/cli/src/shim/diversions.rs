//! Has dpkg write a shell's upgrades to `NAME.real`, and so leave the shim in place.

use std::path::{Path, PathBuf};
use std::process::Command;

use agentsh_base::files::replace;
use anyhow::{Context, Result, bail};

use super::shell::Shell;

const ADMIN_DIR: &str = "var/lib/dpkg";
/// The diversions that ours took the place of, such as dash's of `/bin/sh`, as `dpkg-divert` listed them.
const DISPLACED: &str = "etc/agentsh/shim.diversions";

struct Diversion<'a> {
    path: &'a str,
    to: &'a str,
    /// `None` for a local one.
    package: Option<&'a str>,
}

impl<'a> Diversion<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (rest, package) = match line.strip_prefix("local ") {
            Some(rest) => (rest, None),
            None => line.rsplit_once(" by ").map(|(rest, package)| (rest, Some(package)))?,
        };
        let (path, to) = rest.strip_prefix("diversion of ")?.split_once(" to ")?;
        Some(Self { path, to, package })
    }
}

struct Dpkg<'a>(&'a Path);

impl Dpkg<'_> {
    fn run(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new("dpkg-divert");
        command.env_clear().env("PATH", "/usr/bin:/usr/sbin:/bin:/sbin");
        let output = command.arg("--admindir").arg(self.0.join(ADMIN_DIR)).args(arguments).output();
        let output = output.context("cannot run dpkg-divert")?;
        if !output.status.success() {
            bail!("{}", String::from_utf8_lossy(&output.stderr).trim());
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn change(&self, action: &str, Diversion { path, to, package }: &Diversion<'_>) -> Result<()> {
        let holder = package.map_or(vec!["--local"], |package| vec!["--package", package]);
        self.run(&[&holder[..], &["--no-rename", "--divert", to, action, path]].concat()).map(drop)
    }

    /// The names by which a package may ship this shell, each with where it is to go instead.
    fn names(&self, shell: &Shell) -> Vec<[String; 2]> {
        let is_merged = self.0.join("bin").is_symlink();
        let folders = ["/bin"].into_iter().chain(is_merged.then_some("/usr/bin"));
        folders.map(|folder| ["", ".real"].map(|ending| format!("{folder}/{}{ending}", shell.name))).collect()
    }

    fn displaced(&self) -> (PathBuf, String) {
        let file = self.0.join(DISPLACED);
        let text = std::fs::read_to_string(&file).unwrap_or_default();
        (file, text)
    }
}

fn find(root: &Path) -> Option<Dpkg<'_>> {
    root.join(ADMIN_DIR).join("status").exists().then_some(Dpkg(root))
}

/// It does nothing on a system without dpkg.
pub fn add(root: &Path, shells: &[Shell]) -> Result<()> {
    let Some(dpkg) = find(root) else { return Ok(()) };
    let listed = dpkg.run(&["--list"])?;
    for [path, to] in shells.iter().flat_map(|shell| dpkg.names(shell)) {
        match listed
            .lines()
            .filter_map(|line| Some((line, Diversion::parse(line)?)))
            .find(|it| it.1.path == path)
        {
            // Ours, or the operator's own. Either way no package writes there.
            Some((_, Diversion { package: None, .. })) => continue,
            Some((line, earlier)) => {
                let (file, text) = dpkg.displaced();
                replace(&file, format!("{text}{line}\n").as_bytes(), 0o644)?;
                dpkg.change("--remove", &earlier)?;
            }
            None => {}
        }
        dpkg.change("--add", &Diversion { path: &path, to: &to, package: None })?;
    }
    Ok(())
}

/// Puts dpkg's diversions back as they were.
pub fn remove(root: &Path, shells: &[Shell]) -> Result<()> {
    let Some(dpkg) = find(root) else { return Ok(()) };
    let (listed, (file, text)) = (dpkg.run(&["--list"])?, dpkg.displaced());
    let mut displaced: Vec<_> =
        text.lines().filter_map(|line| Some((line, Diversion::parse(line)?))).collect();
    for [path, to] in shells.iter().flat_map(|shell| dpkg.names(shell)) {
        let is_ours = |it: &Diversion<'_>| it.path == path && it.to == to && it.package.is_none();
        let Some(ours) = listed.lines().filter_map(Diversion::parse).find(is_ours) else { continue };
        dpkg.change("--remove", &ours)?;
        if let Some((_, earlier)) = displaced.extract_if(.., |it| it.1.path == path).last() {
            dpkg.change("--add", &earlier)?;
        }
    }
    let rest: String = displaced.iter().map(|(line, _)| format!("{line}\n")).collect();
    match (text.is_empty(), rest.is_empty()) {
        (true, _) => Ok(()),
        (false, true) => Ok(std::fs::remove_file(file)?),
        (false, false) => Ok(replace(&file, rest.as_bytes(), 0o644)?),
    }
}
