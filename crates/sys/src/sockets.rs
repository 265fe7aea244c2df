//! Socket calls on addresses and control data that are kept as the bytes a caller gave.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};

use super::check;

pub fn connect(socket: BorrowedFd<'_>, address: &[u8]) -> Result<()> {
    // SAFETY: the kernel copies `address.len()` bytes, and needs no alignment.
    check(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) })
        .map(drop)
}

pub fn bind(socket: BorrowedFd<'_>, address: &[u8]) -> Result<()> {
    // SAFETY: as for `connect`.
    check(unsafe { libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) }).map(drop)
}

/// `flags` must not hold MSG_ZEROCOPY, with which the kernel would go on reading `data` afterwards.
pub fn send(
    socket: BorrowedFd<'_>,
    address: &[u8],
    data: &[u8],
    control: &[u8],
    flags: i32,
) -> Result<usize> {
    if flags & libc::MSG_ZEROCOPY != 0 {
        return Err(Errno::NOBUFS);
    }
    let pointer =
        |bytes: &[u8]| if bytes.is_empty() { std::ptr::null_mut() } else { bytes.as_ptr().cast_mut().cast() };
    let mut part = libc::iovec { iov_base: pointer(data), iov_len: data.len() };
    let message = libc::msghdr {
        msg_name: pointer(address),
        msg_namelen: address.len() as u32,
        msg_iov: &raw mut part,
        msg_iovlen: 1,
        msg_control: pointer(control),
        msg_controllen: control.len(),
        msg_flags: 0,
    };
    // SAFETY: each pointer comes with the length of its slice, and the kernel only reads them.
    check(unsafe { libc::sendmsg(socket.as_raw_fd(), &message, flags) }).map(|sent| sent as usize)
}

/// Whether `SO_PEERCRED` can be believed. gVisor names whoever asks, even for a socket with no peer.
pub fn peer_credentials_are_real() -> bool {
    let Ok(socket) = std::os::unix::net::UnixDatagram::unbound() else { return false };
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut bytes = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `bytes` bytes.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut bytes,
        )
    };
    status == 0 && peer.pid == 0
}

/// Who sent the bytes that are next on a unix socket with `SO_PASSCRED`, if the kernel knows.
pub fn next_sender(socket: BorrowedFd<'_>) -> Result<Option<libc::ucred>> {
    /// No room is left for descriptors, so none is received.
    #[repr(C)]
    struct CmsgBuffer(libc::cmsghdr, libc::ucred);
    let mut byte = 0_u8;
    let mut part = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    // SAFETY: all zeroes is valid for both.
    let (mut message, mut control): (libc::msghdr, CmsgBuffer) = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
    (message.msg_control, message.msg_controllen) = ((&raw mut control).cast(), size_of::<CmsgBuffer>());
    // SAFETY: each pointer comes with the length of what it points to.
    check(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_PEEK | libc::MSG_DONTWAIT) })?;
    let CmsgBuffer(header, sender) = control;
    Ok(Some(sender).filter(|it| header.cmsg_type == libc::SCM_CREDENTIALS && it.pid != 0))
}

/// The supplementary groups that the peer of a unix socket had when it connected.
pub fn peer_groups(socket: BorrowedFd<'_>) -> Result<Vec<u32>> {
    let mut groups = vec![0_u32; 64];
    loop {
        let mut bytes = size_of_val(groups.as_slice()) as libc::socklen_t;
        // SAFETY: the kernel writes at most `bytes` bytes, and reports how many it needs.
        let status = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &mut bytes,
            )
        };
        let outcome = check(status);
        groups.resize(bytes as usize / size_of::<u32>(), 0);
        if outcome != Err(Errno::RANGE) {
            return outcome.map(|_| groups);
        }
    }
}

/// The kernel's limit for one message.
pub const MAX_DESCRIPTORS: usize = 253;
