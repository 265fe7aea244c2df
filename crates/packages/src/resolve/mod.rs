//! Works out what an install would bring.
//!
//! This runs in a process of the session, which the daemon starts and talks to over its stdin. So the
//! policy governs every file that is read and every client that is run, a hostile lock file cannot hurt
//! the daemon, and the clients use the session's own settings. Nothing it says is trusted further than
//! the session's own files are.

mod cargo;
mod context;
mod link;
mod node;
mod origin;
mod pip;
mod poetry;
mod python;
mod shadow;
mod uv;
mod wheelhouse;

use std::path::{Path, PathBuf};

use agentsh_base::stamp::FileStamp;
use serde::{Deserialize, Serialize};

use self::context::ResolveCtx;
use self::link::Link;
use crate::ResolveError;
use crate::commands::{Client, Install, Parsed, Task};
use crate::package::Package;

/// The held process, as it was about to start.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub install: Install,
    pub program: Vec<u8>,
    pub argv: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
}

/// From the daemon, as a line of JSON.
#[derive(Debug, Serialize, Deserialize)]
pub enum DaemonMessage {
    Start(Job),
    /// The answer to [`ResolverMessage::Running`] and [`ResolverMessage::AtMost`].
    Proceed,
    /// Python is about to start in this folder, maybe to build a package, and is held.
    Identify(Vec<u8>),
}

/// To the daemon, which hangs up if it objects.
#[derive(Debug, Serialize, Deserialize)]
pub enum ResolverMessage {
    /// What the command itself names.
    Named(Vec<Package>),
    /// It can install nothing but these. If all pass, the daemon needs to know no more.
    AtMost(Vec<Package>),
    /// The client is to be run with these arguments, which install nothing.
    Running(Vec<String>),
    /// The answer to [`DaemonMessage::Identify`].
    Building(Vec<Package>),
    Done(Resolution),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Resolution {
    pub packages: Vec<Package>,
    /// Why there may be more.
    pub failure: Option<String>,
    /// What the client said, if that is why.
    pub complaint: String,
    /// It may rest on other files than those in `stamps`.
    pub is_unrepeatable: bool,
    /// The files that it rests on, each as it was before it was read.
    pub stamps: Vec<(PathBuf, FileStamp)>,
}

/// `agentsh --resolve-packages`.
pub fn main() -> i32 {
    let Ok((link, job)) = Link::open() else { return 2 };
    let resolution = match ResolveCtx::new(job, &link) {
        Ok(mut cx) => {
            let outcome = resolve_each_reading(&mut cx);
            cx.conclude(outcome)
        }
        Err(cause) => Resolution { failure: Some(cause.to_string()), ..Resolution::default() },
    };
    i32::from(link.tell(&ResolverMessage::Done(resolution)).is_err())
}

/// Only one reading is the client's own, so it is enough that one can be worked out.
fn resolve_each_reading(cx: &mut ResolveCtx<'_>) -> Result<(), ResolveError> {
    let readings = cx.job.install.readings();
    let readings = readings.map_err(|_| {
        ResolveError::Unclear(
            "too many unknown options stand before its verb or program; write them as --name=value",
        )
    })?;
    let outcomes: Vec<_> = readings.iter().map(|parsed| resolve(cx, parsed)).collect();
    cx.keeps_names |= outcomes.iter().any(Result::is_err);
    outcomes
        .into_iter()
        .reduce(|first, next| first.or_else(|cause| next.map_err(|_| cause)))
        .unwrap_or(Ok(()))
}

fn resolve(cx: &mut ResolveCtx<'_>, parsed: &Parsed) -> Result<(), ResolveError> {
    cx.read_settings(&parsed.line);
    match cx.job.install.client {
        _ if parsed.task == Task::Environment => {
            let folder = cx.job.install.environment.clone().unwrap_or_default();
            python::filled_environment(cx, Path::new(&folder))
        }
        Client::Npm | Client::Pnpm | Client::Yarn | Client::Bun => node::resolve(cx, parsed),
        Client::Pip => pip::resolve(cx, parsed),
        Client::Uv => uv::resolve(cx, parsed),
        Client::Poetry => poetry::resolve(cx, parsed),
        Client::Cargo => cargo::resolve(cx, parsed),
    }
}
