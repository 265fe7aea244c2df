//! `agentsh-benches DIST [FILTER [RUNNERS]]`: times the binaries in DIST against native, bubblewrap, sandlock and
//! the floors, taking turns so that all meet the same load. FILTER is parts of rows' labels, such as `grep|untar`,
//! and RUNNERS a list such as `default,full`. The shim is run through a link, so no shell of this machine is replaced.

mod footprint;
mod packages;
mod runner;
mod server;
mod table;
mod work;

use std::path::Path;

use anyhow::{Context, Result};

use crate::runner::Scratch;
use crate::table::Table;

const RUNNERS: &str = "default,fanotify,full,ptrace,fanotify-floor,broker-floor,sandlock,bubblewrap";

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let dist = arguments.next().context("usage: agentsh-benches DIST [FILTER [RUNNERS]]")?;
    let scratch = Scratch::new(&Path::new(&dist).canonicalize()?)?;
    let filter = arguments.next().unwrap_or_default();
    let names = arguments.next().unwrap_or_else(|| RUNNERS.to_owned());
    let runners = ["native"].into_iter().chain(names.split(',')).map(|name| scratch.runner(name));
    let table = Table::start(runners.collect::<Result<_>>()?, filter);
    work::commands(&table)?;
    work::small_files(&table)?;
    work::large_files(&table)?;
    work::builds(&table)?;
    work::network(&table)?;
    println!();
    footprint::report(&scratch, &table)?;
    footprint::marks(&scratch, &table)?;
    packages::report(&scratch, &table)
}
