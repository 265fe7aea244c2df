//! The launcher's way into the sandbox, which ends with a trial of the brokers.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use agentsh_broker::Wiring;
use agentsh_sys as sys;
use agentsh_sys::seccomp;
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, getpid, set_child_subreaper, set_dumpable_behavior};

use super::{Confined, Confinement, Failure, LauncherReport, channel};
use crate::filter::{self, TRIAL_OPTION};

fn step(name: &'static str) -> impl Fn(Errno) -> Failure {
    move |cause| format!("cannot {name}: {cause}").into()
}

/// Confines this process, and tells the daemon how that went. `holder` gets the listener too.
pub fn confine(
    mut control: &UnixStream,
    confinement: &Confinement,
    files: Vec<OwnedFd>,
    holder: Option<UnixStream>,
) -> io::Result<()> {
    let wiring = confinement.wiring;
    let enter = || -> LauncherReport<_> {
        let confined = enter(confinement, files).and_then(|()| load_filter(confinement))?;
        if confinement.has_setuid {
            confinement.owner.finish_assuming().map_err(step("drop the last capability"))?;
        }
        Ok(confined)
    };
    if wiring.has_listener() {
        // The filter traps `sendmsg`, and nobody can answer until the listener has been sent. A thread
        // that starts before the filter is not under it.
        std::thread::scope(|scope| {
            let (sender, receiver) = std::sync::mpsc::sync_channel(1);
            let fd_passing = std::thread::Builder::new().spawn_scoped(scope, move || {
                let outcome: LauncherReport<(_, Option<OwnedFd>)> =
                    receiver.recv().map_err(io::Error::other)?;
                if let (Some(holder), Ok((_, Some(listener)))) = (holder, &outcome) {
                    channel::send(&holder, &(), &[listener.as_fd()])?;
                }
                report(control, outcome)
            })?;
            sender
                .send(enter())
                .map_err(|_| io::Error::other("the thread that sends the listener has gone"))?;
            fd_passing.join().map_err(|_| io::Error::other("the listener was not sent"))?
        })?;
    } else {
        report(control, enter())?;
    }
    if wiring.has_tracer() {
        // The tracer has attached.
        control.read_exact(&mut [0])?;
    }
    if wiring.intercepts() {
        report(control, try_out(control, wiring).map(|()| ((), None)))?;
    }
    Ok(())
}

fn report<T: serde::Serialize>(
    control: &UnixStream,
    outcome: LauncherReport<(T, Option<OwnedFd>)>,
) -> io::Result<()> {
    match outcome {
        Ok((news, file)) => {
            channel::send(control, &LauncherReport::Ok(news), file.as_ref().map(AsFd::as_fd).as_slice())
        }
        Err(cause) => channel::send(control, &LauncherReport::<T>::Err(cause.clone()), &[])
            .and(Err(io::Error::other(cause.text))),
    }
}

fn enter(confinement: &Confinement, mut cgroups: Vec<OwnedFd>) -> LauncherReport {
    let ruleset = cgroups.split_off(confinement.cgroups.min(cgroups.len()));
    cgroups
        .into_iter()
        .try_for_each(|it| rustix::io::write(it, b"0").map(drop))
        .map_err(step("enter a cgroup"))?;
    let owner = &confinement.owner;
    let assumed = if confinement.has_setuid { owner.assume_with_setuid() } else { owner.assume() };
    assumed.map_err(step("become the session's user"))?;
    ruleset
        .into_iter()
        .try_for_each(|it| sys::landlock::restrict_self(it.as_fd()))
        .map_err(step("enter Landlock"))?;
    // A daemon without root must be able to look into us for the trial. No command runs before its end.
    let behavior = if confinement.wiring.intercepts() {
        DumpableBehavior::Dumpable
    } else {
        DumpableBehavior::NotDumpable
    };
    set_dumpable_behavior(behavior).map_err(step("shield the launcher"))
}

fn load_filter(
    Confinement { filter, wiring, .. }: &Confinement,
) -> LauncherReport<(Confined, Option<OwnedFd>)> {
    let has_subreapers = set_child_subreaper(Some(getpid())).and_then(|()| set_child_subreaper(None)).is_ok();
    let confined = |is_filtered| Confined {
        pid: std::process::id().cast_signed(),
        is_filtered,
        is_shielded: false,
        has_subreapers,
    };
    let install = || seccomp::install(filter, 0);
    match wiring {
        Wiring::Listener | Wiring::Both => match seccomp::load(filter) {
            Ok((listener, is_shielded)) => Ok((Confined { is_shielded, ..confined(true) }, Some(listener))),
            Err(Errno::BUSY) => Err(Failure {
                text: "cannot install a seccomp listener: the host has taken it".to_owned(),
                is_lack: true,
            }),
            Err(cause) => Err(Failure::to_intercept("install a seccomp listener", cause)),
        },
        Wiring::Tracer => Ok((confined(!filter::is_listener_taken() && install().is_ok()), None)),
        Wiring::FilterOnly => install()
            .map(|_| (confined(true), None))
            .map_err(|cause| Failure::to_intercept("install a seccomp filter", cause)),
        // That filter only tells the shim that it is in a session.
        Wiring::Nothing => Ok((confined(install().is_ok()), None)),
    }
}

fn try_out(control: &UnixStream, wiring: Wiring) -> LauncherReport {
    let trial = |way: u64, name| {
        seccomp::trial(TRIAL_OPTION, way, control.as_fd()).map_err(|cause| Failure::to_intercept(name, cause))
    };
    const BY_LISTENER: &str = "judge a trial call through the seccomp listener";
    if wiring == Wiring::Both {
        trial(0, BY_LISTENER)?;
    }
    trial(1, if wiring.has_tracer() { "judge a trial call through ptrace" } else { BY_LISTENER })?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(step("shield the launcher"))
}
