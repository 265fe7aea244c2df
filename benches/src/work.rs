//! The work that is timed, and its goals.

use std::process::Command;

use anyhow::{Context, Result};

use crate::runner::time;
use crate::server;
use crate::table::{Row, Table};

/// Allows the name and not the address, so that every connection goes through the proxy.
const BY_NAME: &str = "{version: 1, name: by-name, extends: parts/scratch, network_rules: {domains: localhost, decision: allow}}";
const GIT: &str = "git -c user.name=T -c user.email=t@example.test -c gc.auto=0";

const fn goals(fanotify: f64, default: f64, full: f64) -> [(&'static str, f64); 3] {
    [("fanotify", fanotify), ("default", default), ("full", full)]
}

fn row<'a>(label: &'a str, rounds: usize, goals: &'a [(&'a str, f64)]) -> Row<'a> {
    Row { label, rounds, goals, before: "", without: &[] }
}

/// Work for which no floor is wanted.
fn other_row<'a>(label: &'a str, rounds: usize, goals: &'a [(&'a str, f64)]) -> Row<'a> {
    Row { without: &["fanotify-floor", "broker-floor"], ..row(label, rounds, goals) }
}

fn build_row<'a>(label: &'a str, before: &'a str, goals: &'a [(&'a str, f64)]) -> Row<'a> {
    Row {
        before,
        without: &["fanotify-floor", "broker-floor", "ptrace", "bubblewrap"],
        ..row(label, 5, goals)
    }
}

pub fn commands(table: &Table<'_>) -> Result<()> {
    table.script(row("`bash -c true` through the shim", 300, &[("default", 1.8)]), "true")?;
    let cold = row("Cold `run -- bash -c true`", 100, &[("default", 6.0), ("fanotify", 6.0)]);
    table.compare(cold, |runner| runner.cold("true"))?;
    let execs = [("default", 1.3), ("fanotify", 1.3), ("full", 1.4), ("ptrace", 2.0)];
    table.script(row("300 execs", 11, &execs), "for n in {1..300}; do /bin/true; done")?;
    let parallel = "for job in {1..8}; do for n in {1..2000}; do : < /etc/passwd; done & done; wait";
    table.script(row("8 jobs at once, of 2,000 opens each", 11, &[]), parallel)
}

pub fn small_files(table: &Table<'_>) -> Result<()> {
    const UNTAR: &str = "tar xf ../tree.tar";
    // Folders of 100 files, of about 1 KB each.
    let make = |folders: usize| {
        table.prepare(&format!(
            "rm -rf tree; mkdir tree; for n in {{1..{folders}}}; do mkdir tree/$n; seq 25000 | split -l 250 - tree/$n/; done
            tar cf ../tree.tar tree"
        ))
    };
    for (folders, files, without) in [(50, "5,000", &[][..]), (500, "50,000", &["ptrace", "bubblewrap"])] {
        let labels = [
            "`grep -r` three times over",
            "`git status` on",
            "Untar",
            "`cat` of",
            "`rm -rf` into the trash of",
        ];
        let labels = labels.map(|work| format!("{work} {files} files"));
        let [grep, status, untar, cat, remove] = &labels;
        if !labels.iter().any(|label| table.wants(label)) {
            continue;
        }
        make(folders)?;
        let search = "for n in 1 2 3; do grep -r needle tree; done; true";
        table.script(Row { without, ..row(grep, 11, &goals(1.5, 3.0, 4.5)) }, search)?;
        if table.wants(status) {
            // Files as new as the index would be read again each time.
            table.prepare(&format!(
                "git init -q && sleep 1 && git add tree && {GIT} commit -qm tree && git status"
            ))?;
            table.script(Row { without, ..row(status, 41, &goals(1.5, 2.0, 2.5)) }, "git status")?;
            table.prepare("rm -rf .git")?;
        }
        if folders == 50 {
            // Opens by path, which the broker makes in every mode.
            table.script(row(cat, 11, &[]), "cat tree/*/* >/dev/null")?;
            let before = &format!("rm -rf tree; {UNTAR}; sync -f .");
            table.script(Row { before, ..other_row(remove, 7, &goals(3.0, 3.0, 4.0)) }, "rm -rf tree")?;
        }
        let before = "rm -rf tree; sync -f .";
        table.script(Row { before, without, ..row(untar, 11, &goals(2.5, 2.8, 5.0)) }, UNTAR)?;
    }
    table.prepare("rm -rf tree")
}

pub fn large_files(table: &Table<'_>) -> Result<()> {
    const WRITE: &str = "dd if=/dev/zero of=big bs=1M count=500 status=none";
    let goals = goals(1.15, 1.15, 1.15);
    table.script(Row { before: "rm -f big; sync -f .", ..other_row("Write 500 MB", 11, &goals) }, WRITE)?;
    let before = &format!("test -e big || {WRITE}");
    table.script(
        Row { before, ..other_row("Read 500 MB", 21, &goals) },
        "dd if=big of=/dev/null bs=1M status=none",
    )?;
    table.prepare("rm -f big")
}

/// What these build and install is fetched once, with the caller's own settings, and then used offline.
pub fn builds(table: &Table<'_>) -> Result<()> {
    let scratch = table.runners[0].scratch;
    let fetch = |script: &str| {
        time(Command::new("bash").args(["-ec", script]).current_dir(scratch.path("workspace"))).map(drop)
    };
    let label = "`cargo build` of serde_json and regex";
    if table.wants(label) {
        fetch(
            "cargo init -q --vcs none --name bench; cargo add -q serde_json regex; cargo vendor -q ../vendor",
        )?;
        let sysroot = Command::new("rustc").args(["--print", "sysroot"]).output().context("no rustc")?.stdout;
        let build = format!(
            "PATH={}/bin:$PATH cargo build --offline --config 'source.crates-io.replace-with=\"vendor\"' --config 'source.vendor.directory=\"../vendor\"'",
            String::from_utf8(sysroot)?.trim()
        );
        table.script(build_row(label, "rm -rf target; sync -f .", &goals(1.1, 1.1, 1.1)), &build)?;
        table.prepare("rm -rf target src Cargo.*")?;
    }
    let labels =
        ["a folder", "a server"].map(|source| format!("`pip install` of flask and requests, from {source}"));
    if labels.iter().any(|label| table.wants(label)) {
        fetch("/usr/bin/python3 -m venv ../venv; ../venv/bin/pip download -q -d ../wheels flask requests")?;
        let served = format!("http://localhost:{}/", server::share(scratch.path("wheels"))?);
        for (label, source) in labels.iter().zip(["../wheels", &served]) {
            let pip = "../venv/bin/pip install -q --no-cache-dir --no-index --prefix scratch";
            let install = format!("{pip} --find-links {source} flask requests");
            table.script(build_row(label, "rm -rf scratch; sync -f .", &goals(1.3, 1.5, 2.0)), &install)?;
        }
        table.prepare("rm -rf scratch")?;
    }
    let label = "`npm ci` of express and eslint";
    if table.wants(label) {
        let npm = "npm --cache ../npm --no-audit --no-fund --no-update-notifier";
        fetch(&format!(
            "echo {{}} > package.json; {npm} install express@4 eslint@8; {npm} ci; npm config get registry > ../registry"
        ))?;
        let install = format!("{npm} ci --offline --registry $(< ../registry)");
        table.script(build_row(label, "rm -rf node_modules; sync -f .", &goals(1.3, 1.5, 2.0)), &install)?;
        table.prepare("rm -rf node_modules package*.json")?;
    }
    Ok(())
}

pub fn network(table: &Table<'_>) -> Result<()> {
    std::fs::write(table.runners[0].scratch.path("by-name.yml"), BY_NAME)?;
    for runner in table.runners.iter().filter(|runner| runner.daemon.is_some()) {
        runner.new_session("../by-name.yml")?;
    }
    let port = server::start()?;
    let fetch = |path: &str| format!("curl -4sSf 'http://localhost:{port}/{path}' >/dev/null");
    table.script(other_row("A 500 MB download", 9, &goals(1.6, 1.6, 1.6)), &fetch("500000000"))?;
    table.script(
        other_row("300 requests, a connection each", 21, &goals(2.0, 2.0, 2.0)),
        &fetch("100?[1-300]"),
    )
}
