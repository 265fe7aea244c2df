//! The TCP ports that the session itself listens on.

use std::collections::VecDeque;

use agentsh_sys::tcp_table;
use rustix::fs::{self};
use rustix::io::Result;

use super::Socket;

const MAX_REMEMBERED: usize = 4096;

/// The inode numbers of the sockets that the session has listened on, oldest first.
#[derive(Default)]
pub struct Listening(VecDeque<u64>);

impl Listening {
    pub(super) fn add(&mut self, socket: &Socket) -> Result<()> {
        super::remember(&mut self.0, MAX_REMEMBERED, fs::fstat(&socket.file)?.st_ino);
        Ok(())
    }

    /// Whether something listens on `port`, and all that does, at any address, is the session's.
    pub(super) fn has_port(&self, port: u16) -> bool {
        let table = if self.0.is_empty() { Vec::new() } else { tcp_table::read().unwrap_or_default() };
        let mut listeners =
            table.iter().filter(|it| it.state == tcp_table::LISTEN && it.local.port() == port).peekable();
        listeners.peek().is_some() && listeners.all(|it| self.0.contains(&it.inode))
    }
}
