//! Makes a mount namespace of the session's own, which ends with the session. So no crash leaves a
//! mount on the user's folder, or a mark on the machine's mounts.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use agentsh_sys as sys;
use agentsh_sys::fanotify::Group;
use rustix::fs::{self, Mode, OFlags, StatVfsMountFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{self, DumpableBehavior, set_dumpable_behavior};

use super::{MountPlan, Mounted, OverlayPlan, channel};
use crate::fanotify::{self, mounts};

#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct MountStepError {
    step: &'static str,
    cause: std::io::Error,
}

fn step<E: Into<std::io::Error>>(step: &'static str) -> impl Fn(E) -> MountStepError {
    move |cause| MountStepError { step, cause: cause.into() }
}

pub struct Mounts {
    pub mounted: Mounted,
    /// For the daemon.
    pub files: Vec<OwnedFd>,
    /// With fanotify, where the listener must go too.
    pub holder: Option<UnixStream>,
}

/// `warden` is a socket whose queue lasts as long as the warden.
pub fn mount(plan: &MountPlan, warden: &UnixStream) -> Result<Mounts, MountStepError> {
    let marking = plan.marks.then(prepare_marks).flatten();
    if marking.is_none() && plan.overlay.is_none() && plan.alias.is_none() {
        return Ok(Mounts { mounted: Mounted::Nothing, files: Vec::new(), holder: None });
    }
    let (uid, gid) = (process::geteuid().as_raw(), process::getegid().as_raw());
    let is_unprivileged = plan.overlay.as_ref().is_some_and(|overlay| overlay.is_unprivileged);
    let namespace = if is_unprivileged { "make a user namespace" } else { "make a mount namespace" };
    sys::process::unshare_mounts(is_unprivileged).map_err(step(namespace))?;
    if is_unprivileged {
        map_own_ids(uid, gid).map_err(step("use a user namespace"))?;
    }
    let spread =
        if marking.is_some() { MountPropagationFlags::PRIVATE } else { MountPropagationFlags::DOWNSTREAM };
    mount::mount_change("/", spread | MountPropagationFlags::REC)
        .map_err(step("keep mounts from spreading"))?;
    let device =
        plan.overlay.as_ref().map(|overlay| mount_overlay(&plan.path, overlay, (uid, gid))).transpose()?;
    if let Some(alias) = &plan.alias {
        mount::mount_bind_recursive(plan.path.as_slice(), alias.as_slice())
            .map_err(step("mount the workspace's alias"))?;
    }
    let root = fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map_err(step("open the root"))?;
    let Some((group, [first, second])) = marking else {
        let mounted = if device.is_some() { Mounted::Overlay } else { Mounted::Alias };
        return Ok(Mounts { mounted, files: device.into_iter().chain([root]).collect(), holder: None });
    };
    // A closed group allows everything, so it must outlast the session even if the daemon does not.
    channel::send(warden, &(), &[group.0.as_fd()])
        .map_err(step("leave the fanotify group with the warden"))?;
    let namespace = File::open("/proc/self/ns/mnt").map_err(step("open the mount namespace"))?;
    let table = File::open(mounts::TABLE).map_err(step("open the mount table"))?;
    let overlays = device.iter().flat_map(|_| plan.alias.iter().chain([&plan.path])).map(Vec::as_slice);
    let hidden = mounts::mark_all(root.as_fd(), &table, &group, &overlays.collect::<Vec<_>>())
        .map_err(step("mark the mounts"))?;
    fanotify::try_out(&group).map_err(step("use fanotify"))?;
    let holder =
        fanotify::holder::start(&group, namespace.as_fd()).map_err(step("start the group's holder"))?;
    let files = [group.0, namespace.into(), first.into(), second.into(), table.into(), root];
    let files = device.into_iter().chain(files).collect();
    Ok(Mounts { mounted: Mounted::Marked { hidden }, files, holder: Some(holder) })
}

/// A group and the daemon's mount table twice, unless this host or its mounts rule fanotify out.
fn prepare_marks() -> Option<(Group, [File; 2])> {
    let tables = [File::open(mounts::TABLE).ok()?, File::open(mounts::TABLE).ok()?];
    mounts::can_be_marked(&mounts::read_table(&tables[0]).ok()?).then_some(())?;
    Some((Group::new().ok()?, tables))
}

/// Returns `/dev/fuse`.
fn mount_overlay(path: &[u8], plan: &OverlayPlan, (uid, gid): (u32, u32)) -> Result<OwnedFd, MountStepError> {
    // The kernel wants it opened in the user namespace that mounts it.
    let device = fs::open("/dev/fuse", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
        .map_err(step("open /dev/fuse"))?;

    let mut options = format!("fd={},rootmode=40000,user_id={uid},group_id={gid}", device.as_raw_fd());
    // In a user namespace this option would keep the daemon out, which is in the one above.
    options += if plan.is_unprivileged { "" } else { ",allow_other" };
    options += if plan.kernel_checks_access { ",default_permissions" } else { "" };
    let options = CString::new(options).map_err(step("spell the mount options"))?;
    let real = fs::statvfs(path).map_err(step("look at the workspace"))?.f_flag;
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::NOEXEC, real.contains(StatVfsMountFlags::NOEXEC));
    mount::mount("agentsh", path, "fuse.agentsh", flags, options.as_c_str()).map_err(step("mount FUSE"))?;
    Ok(device)
}

fn map_own_ids(uid: u32, gid: u32) -> std::io::Result<()> {
    // These files belong to root while we are not dumpable.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    std::fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
