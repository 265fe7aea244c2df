//! The TCP ports that the session itself listens on.

use std::collections::VecDeque;

use agentsh_sys::procfs;
use rustix::fs::{self, CWD};
use rustix::io::{Errno, Result};

use super::Socket;

const MAX_REMEMBERED: usize = 4096;
const LISTEN_STATE: &[u8] = b"0A";

/// The inode numbers of the sockets that the session has listened on, oldest first.
#[derive(Default)]
pub struct Listening(VecDeque<u64>);

impl Listening {
    pub(super) fn add(&mut self, socket: &Socket) -> Result<()> {
        if self.0.len() == MAX_REMEMBERED {
            self.0.pop_front();
        }
        self.0.push_back(fs::fstat(&socket.file)?.st_ino);
        Ok(())
    }

    /// Whether something listens on `port`, and all that does, at any address, is the session's.
    pub(super) fn has_port(&self, port: u16) -> bool {
        let (port, mut found) = (format!(":{port:04X}"), false);
        for name in ["/proc/net/tcp", "/proc/net/tcp6"].iter().filter(|_| !self.0.is_empty()) {
            let table = match procfs::read_at(CWD, name) {
                Ok(table) => table,
                // The kernel has no IPv6.
                Err(Errno::NOENT) => continue,
                Err(_) => return false,
            };
            for line in table.split(|&byte| byte == b'\n') {
                let fields: Vec<&[u8]> =
                    line.split(|&byte| byte == b' ').filter(|it| !it.is_empty()).collect();
                if let [_, local, _, LISTEN_STATE, _, _, _, _, _, inode, ..] = fields[..]
                    && local.ends_with(port.as_bytes())
                {
                    if !procfs::number(inode).is_some_and(|inode| self.0.contains(&inode)) {
                        return false;
                    }
                    found = true;
                }
            }
        }
        found
    }
}
