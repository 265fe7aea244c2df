//! What a daemon and its idle sessions take, whether they slow a command, and how many marks a walk leaves.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::runner::{Runner, Scratch, time};
use crate::table::{Table, median};

/// The megabytes under `key` in the memory map of a process, and with `deep` of those below it too.
fn megabytes(pid: &str, key: &str, deep: bool) -> Result<f64> {
    let map = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let line = map.lines().find_map(|line| line.strip_prefix(key)).context("no such line in smaps_rollup")?;
    let mut total = line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / 1e6;
    for thread in std::fs::read_dir(format!("/proc/{pid}/task"))?.filter(|_| deep) {
        let children = std::fs::read_to_string(thread?.path().join("children")).unwrap_or_default();
        total += children.split_whitespace().map(|child| megabytes(child, key, true)).sum::<Result<f64>>()?;
    }
    Ok(total)
}

fn with_sessions<'a>(scratch: &'a Scratch, mode: &str, count: usize) -> Result<(Runner<'a>, String)> {
    let runner = scratch.runner(mode)?;
    (1..count).try_for_each(|_| runner.new_session("agent-default"))?;
    time(&mut runner.script("true"))?;
    let pid = runner.daemon.as_ref().context("no daemon")?.id().to_string();
    Ok((runner, pid))
}

pub fn report(scratch: &Scratch, table: &Table<'_>) -> Result<()> {
    if !table.wants("footprint") {
        return Ok(());
    }
    println!("agentsh is {:.1} MB [20]", scratch.agentsh.metadata()?.len() as f64 / 1e6);
    for mode in table
        .runners
        .iter()
        .map(|runner| &runner.name)
        .filter(|name| ["default", "full"].contains(&name.as_str()))
    {
        let alone =
            with_sessions(scratch, mode, 1).and_then(|(_runner, pid)| megabytes(&pid, "Rss:", false))?;
        let (few, many) = (with_sessions(scratch, mode, 10)?, with_sessions(scratch, mode, 100)?);
        // Shared pages count in proportion, and a session's helper processes count too.
        let each = (megabytes(&many.1, "Pss:", true)? - megabytes(&few.1, "Pss:", true)?) / 90.0;
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..200 {
            for ((runner, _), samples) in [&few, &many].into_iter().zip(&mut samples) {
                samples.push(time(&mut runner.script("cat /etc/passwd"))?.as_secs_f64());
            }
        }
        let [among_few, among_many] = samples.map(|mut samples| median(&mut samples));
        println!(
            "{mode}: a daemon with one session has {alone:.1} MB resident [20], and each further one takes {each:.2} MB [2]; \
             a command takes {:.2} times as long among 100 sessions as among 10",
            among_many / among_few
        );
    }
    Ok(())
}

/// The most marks that a walk through a million files has in the kernel at once.
pub fn marks(scratch: &Scratch, table: &Table<'_>) -> Result<()> {
    if !table.wants("marks") {
        return Ok(());
    }
    // Inodes in memory are quick to make, and are never evicted, which would take their marks away.
    let tree = tempfile::tempdir_in("/dev/shm")?;
    for folder in (0..1000).map(|number| tree.path().join(number.to_string())) {
        std::fs::create_dir(&folder)?;
        (0..1000).try_for_each(|number| std::fs::File::create(folder.join(number.to_string())).map(drop))?;
    }
    let (runner, pid) = with_sessions(scratch, "fanotify", 1)?;
    let count = || -> Result<usize> {
        let files = std::fs::read_dir(format!("/proc/{pid}/fdinfo"))?.flatten();
        let texts = files.filter_map(|file| std::fs::read_to_string(file.path()).ok());
        Ok(texts.map(|text| text.matches("fanotify ino:").count()).sum())
    };
    let mut walk =
        runner.script(&format!("grep -r needle {}; test $? = 1", tree.path().display())).spawn()?;
    let mut most = 0;
    while walk.try_wait()?.is_none() {
        most = most.max(count()?);
        std::thread::sleep(Duration::from_millis(200));
    }
    ensure!(walk.wait()?.success(), "the walk failed");
    std::thread::sleep(Duration::from_secs(2));
    let resident = megabytes(&pid, "Rss:", false)?;
    println!(
        "A walk through a million files was seen with up to {most} marks. It left {}, and a daemon of {resident:.1} MB",
        count()?
    );
    Ok(())
}
