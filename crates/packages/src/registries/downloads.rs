//! Where Gradle and the toolchain managers download from. Neither has one client that knows it all.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use super::machine::Machine;

/// An init script that has Gradle print where its three well-known repositories are.
const GRADLE_QUESTION: &str = "initscript {
    [repositories.mavenCentral(), repositories.gradlePluginPortal(), repositories.google()].each { println it.url }
}";

/// Each names a mirror for a toolchain manager.
const MIRROR_VARIABLES: [&str; 9] = [
    "RUSTUP_DIST_SERVER",
    "RUSTUP_UPDATE_ROOT",
    "NVM_NODEJS_ORG_MIRROR",
    "NODEJS_ORG_MIRROR",
    "FNM_NODE_DIST_MIRROR",
    "UV_PYTHON_INSTALL_MIRROR",
    "PYTHON_BUILD_MIRROR_URL",
    "RUBY_BUILD_MIRROR_URL",
    "PLAYWRIGHT_DOWNLOAD_HOST",
];

/// The folder that `variable` names, or else `usual` in the home folder.
fn tool_home(machine: &Machine, variable: &str, usual: &str) -> Option<PathBuf> {
    machine.folder(variable).or_else(|| Some(machine.folder("HOME")?.join(usual)))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The URLs that a line has in quotes, unless it is a comment.
fn quoted_urls(line: &str) -> impl Iterator<Item = String> {
    let is_comment = ["//", "/*", "*", "#"].iter().any(|mark| line.trim_start().starts_with(mark));
    let quoted = line.split(['"', '\'']).skip(1).step_by(2);
    quoted.filter(move |text| !is_comment && text.starts_with("http")).map(str::to_owned)
}

pub fn gradle(machine: &Machine, urls: &mut Vec<String>) -> io::Result<()> {
    if let Some(home) = tool_home(machine, "GRADLE_USER_HOME", ".gradle") {
        let scripts = ["init.gradle", "init.gradle.kts"].map(|name| home.join(name));
        for script in scripts.into_iter().chain(entries(&home.join("init.d"))) {
            urls.extend(fs::read_to_string(script).unwrap_or_default().lines().flat_map(quoted_urls));
        }
    }
    let Some(gradle) = machine.find(&["gradle"]) else { return Ok(()) };
    let mut script = tempfile::Builder::new().suffix(".gradle").tempfile()?;
    script.write_all(GRADLE_QUESTION.as_bytes())?;
    let cache = tempfile::tempdir()?;
    let [script_path, cache_path] = [script.path(), cache.path()].map(Path::to_string_lossy);
    let arguments = [
        "--offline",
        "--no-daemon",
        "--quiet",
        "--project-cache-dir",
        &cache_path,
        "--init-script",
        &script_path,
        "help",
    ];
    let output = machine.run(&gradle, &arguments)?;
    urls.extend(output.lines().filter(|line| line.starts_with("http")).map(str::to_owned));
    Ok(())
}

pub fn toolchains(machine: &Machine, urls: &mut Vec<String>) -> io::Result<()> {
    let mirrors = machine.variables().filter(|(name, _)| MIRROR_VARIABLES.contains(name));
    urls.extend(mirrors.map(|(_, url)| url.to_owned()));
    // Each of rustup's toolchains has the manifest that it was installed from.
    for toolchain in
        tool_home(machine, "RUSTUP_HOME", ".rustup").iter().flat_map(|it| entries(&it.join("toolchains")))
    {
        let Ok(manifest) = File::open(toolchain.join("lib/rustlib/multirust-channel-manifest.toml")) else {
            continue;
        };
        let first =
            BufReader::new(manifest).lines().map_while(Result::ok).find(|line| line.starts_with("url = "));
        urls.extend(first.iter().flat_map(|line| quoted_urls(line)));
    }
    // node-gyp fetches its headers from there, and version managers fetch Node.
    if let Some(node) = machine.find(&["node"]) {
        urls.push(machine.run(&node, &["--print", "process.release.headersUrl"])?);
    }
    Ok(())
}
