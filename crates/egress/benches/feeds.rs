//! What a feed of a million names costs. The goals are 40 MB, and 2 µs a look-up.

use std::error::Error;
use std::fs;
use std::hint::black_box;
use std::io::{BufWriter, Write};
use std::time::Instant;

use agentsh_egress::feeds::Feeds;
use agentsh_policy::yaml;

const NAMES: u64 = 1_000_000;

/// About 25 bytes long.
fn name(number: u64) -> String {
    format!("{:012x}.login{}.test", number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16, number % 1000)
}

fn megabytes(field: &str) -> Result<f64, Box<dyn Error>> {
    let status = fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)).ok_or("no such field")?;
    Ok(value.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / 1e6)
}

fn main() -> Result<(), Box<dyn Error>> {
    let file = tempfile::NamedTempFile::new()?;
    let mut text = BufWriter::new(file.as_file());
    (0..NAMES).try_for_each(|number| writeln!(text, "{}", name(number)))?;
    text.flush()?;
    let config = format!("feeds: {{name: big, file: {:?}, format: domain-list}}", file.path());
    let config = yaml::parse("bench", config.as_bytes())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;

    let (before, started) = (megabytes("VmRSS:")?, Instant::now());
    let feeds = Feeds::start(config, runtime.handle());
    runtime.block_on(feeds.loaded());
    println!("load: {} names in {:.0?}", feeds.status()[0].count, started.elapsed());
    let (held, peak) = (megabytes("VmRSS:")? - before, megabytes("VmHWM:")? - before);
    println!("memory: {held:.1} MB, {peak:.1} MB at the peak");

    for (case, first, listed) in [("listed", 0, NAMES), ("not listed", NAMES, 0)] {
        let names: Vec<String> =
            (first..first + NAMES).map(|number| format!("www.{}", name(number))).collect();
        let started = Instant::now();
        let found = names.iter().filter(|name| feeds.check(black_box(name)).is_some()).count();
        println!("look-up, {case}: {:.2} µs", started.elapsed().as_secs_f64() * 1e6 / NAMES as f64);
        assert_eq!(found as u64, listed);
    }
    Ok(())
}
