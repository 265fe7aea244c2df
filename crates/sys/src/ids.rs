//! User and group ids.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::{Errno, Result};
use rustix::process::{Gid, Uid};
use rustix::thread;

/// For the calling thread alone.
pub fn set_filesystem_ids(user: u32, group: u32) -> Result<()> {
    // SAFETY: no memory is passed.
    let set = || unsafe { (libc::setfsuid(user).cast_unsigned(), libc::setfsgid(group).cast_unsigned()) };
    // They report no error, only what the id was before.
    set();
    if set() == (user, group) { Ok(()) } else { Err(Errno::PERM) }
}

/// Has `command` start as this user, in these groups.
pub fn start_as(command: &mut Command, (user, group): (Uid, Gid), groups: Vec<Gid>) {
    let change = move || -> std::io::Result<()> {
        thread::set_thread_groups(&groups)?;
        thread::set_thread_res_gid(group, group, group)?;
        Ok(thread::set_thread_res_uid(user, user, user)?)
    };
    // SAFETY: it makes three system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(change) };
}
