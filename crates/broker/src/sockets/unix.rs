//! Unix sockets: who bound a name decides whether it lies within the session.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use agentsh_base::path::basename;
use agentsh_policy::files::Ops;
use agentsh_policy::sockets::{SocketName, SocketOps};
use agentsh_sys as sys;
use agentsh_sys::procfs::{self, Fields};
use rustix::fs::{self, CWD, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};

use super::{Destination, Socket, SocketBroker, family_of};
use crate::caller::Act;
use crate::files::{Last, Node, has_own_directories, lexical, pin_path};
use crate::interfaces::api::{PortMarker, SESSION_API_NAME};
use crate::interfaces::record::Subject;

/// The file name of every agentsh daemon's socket, unless its operator chose another.
const DAEMON_SOCKET: &[u8] = b"/agentsh.sock";
const MAX_REMEMBERED: usize = 1024;

/// The names that the session has bound, oldest first.
#[derive(Default)]
pub struct Bound(std::collections::VecDeque<Binding>);

struct Binding {
    /// The socket's inode number.
    socket: u64,
    /// The resolved path, or the abstract name.
    name: Vec<u8>,
    /// Held so that the file's inode number cannot pass to someone else's socket.
    file: Option<Node>,
}

impl Binding {
    fn name(&self) -> SocketName<'_> {
        if self.file.is_some() { SocketName::Path(&self.name) } else { SocketName::Abstract(&self.name) }
    }
}

impl Bound {
    fn add(&mut self, socket: &Socket, name: Vec<u8>, file: Option<Node>) -> Result<()> {
        let unlinked = |old: &Binding| {
            old.file.as_ref().is_some_and(|file| fs::fstat(&file.pin).is_ok_and(|now| now.st_nlink == 0))
        };
        self.0.retain(|old| !unlinked(old) && (old.file.is_some() || old.name != name));
        super::remember(
            &mut self.0,
            MAX_REMEMBERED,
            Binding { socket: fs::fstat(&socket.file)?.st_ino, name, file },
        );
        Ok(())
    }

    fn has_file(&self, node: &Node) -> bool {
        self.0.iter().any(|binding| binding.file.as_ref().is_some_and(|file| file.is(&node.stat)))
    }

    /// An abstract name is free for anyone once its socket closes, so that must still be open.
    fn has_abstract(&self, name: &[u8]) -> bool {
        let Some(binding) = self.0.iter().find(|binding| binding.file.is_none() && binding.name == name)
        else {
            return false;
        };
        let inode_of = |line: &[u8]| {
            procfs::number(line.split(|&byte| byte == b' ').filter(|field| !field.is_empty()).nth(6)?)
        };
        is_listed(|line| inode_of(line) == Some(binding.socket)) == Ok(true)
    }
}

/// Whether the kernel's table of unix sockets has such a line.
fn is_listed(wanted: impl Fn(&[u8]) -> bool) -> Result<bool> {
    Ok(procfs::read_at(CWD, "/proc/net/unix")?.split(|&byte| byte == b'\n').any(wanted))
}

/// Whether no socket has this name any more. The table lacks those of other network namespaces, so a file is
/// also tried with a datagram socket, whose `connect` reaches no server.
fn is_unbound(name: SocketName<'_>, file: Option<&Node>) -> bool {
    let tried = |file: &Node| {
        let probe = socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        rustix::net::connect(probe, &SocketAddrUnix::new(pin_path(&file.pin))?)
    };
    let (SocketName::Path(name) | SocketName::Abstract(name)) = name;
    let ending: Vec<u8> = basename(name).iter().map(|&byte| if byte == 0 { b'@' } else { byte }).collect();
    file.is_none_or(|file| tried(file) == Err(Errno::CONNREFUSED))
        && is_listed(|line| line.ends_with(&ending)) == Ok(false)
}

fn parse(address: &[u8]) -> Result<SocketName<'_>> {
    if family_of(address)? != libc::AF_UNIX || address.len() > size_of::<libc::sockaddr_un>() {
        return Err(Errno::INVAL);
    }
    Ok(match &address[2..] {
        [] => SocketName::Abstract(&[]),
        [0, name @ ..] => SocketName::Abstract(name),
        path => SocketName::Path(path.split(|&byte| byte == 0).next().unwrap_or_default()),
    })
}

fn path_address(path: &[u8]) -> Vec<u8> {
    [&(libc::AF_UNIX as u16).to_ne_bytes(), path].concat()
}

fn shown(name: SocketName<'_>) -> Vec<u8> {
    match name {
        SocketName::Path(path) => path.to_vec(),
        SocketName::Abstract(name) => [b"@", name].concat(),
    }
}

impl SocketBroker<'_> {
    fn judge_name(&self, name: SocketName<'_>, file: Option<&Node>, op: SocketOps, own: bool) -> Result<()> {
        let rule = self.session.policy.sockets.decide(name, op, own);
        // A server such as tmux starts only once it has learnt that the socket of an earlier one is dead.
        if rule.is_default() && rule.refuses() && is_unbound(name, file) {
            return Err(Errno::CONNREFUSED);
        }
        self.enforce(Act::new(Subject::UnixSocket, op.name(), &shown(name)), rule)
    }

    pub(super) fn unix_destination(&self, address: Vec<u8>, op: SocketOps) -> Result<Destination> {
        let path = match parse(&address)? {
            SocketName::Abstract(SESSION_API_NAME) => return Ok(Destination::OurApi),
            name @ SocketName::Abstract(bytes) => {
                let in_session = self.session.sockets.bound.lock().has_abstract(bytes);
                self.judge_name(name, None, op, in_session)?;
                return Ok(Destination::as_given(address));
            }
            SocketName::Path(path) => path,
        };
        let _layout = self.session.layout.read();
        let place = self.files.resolve(libc::AT_FDCWD, path, Last::Follow)?;
        let node = place.node.ok_or(Errno::NOENT)?;
        let node = self.files.behind(&node).map_or(Ok(node), Node::new)?;
        if node.file_type() != FileType::Socket {
            return Err(Errno::CONNREFUSED);
        }
        if self.session.api.listens_at(&place.path) {
            return Ok(Destination::OurApi);
        }
        let in_session = self.session.sockets.bound.lock().has_file(&node);
        if !in_session && place.path.ends_with(DAEMON_SOCKET) {
            let act = Act::new(Subject::UnixSocket, op.name(), &place.path);
            return Err(self.refuse(
                act,
                "self-protection",
                "A session cannot reach another agentsh daemon.",
            ));
        }
        self.judge_name(SocketName::Path(&place.path), Some(&node), op, in_session)?;
        Ok(Destination::Address {
            address: path_address(pin_path(&node.pin).as_bytes()),
            _pin: Some(node.pin),
        })
    }

    pub(super) fn connect_to_api(&self, number: i32, blocks: bool) -> Result<()> {
        let (ours, theirs) = UnixStream::pair().map_err(|cause| sys::errno(&cause))?;
        rustix::io::ioctl_fionbio(&theirs, !blocks)?;
        let flags =
            Fields::descriptor(self.call.thread(), number).and_then(|described| described.get("flags", 8));
        self.call.replace_descriptor(
            number,
            theirs.as_fd(),
            flags.map_or(true, |flags| flags & libc::O_CLOEXEC as u64 != 0),
        )?;
        self.session.api.serve(ours);
        Ok(())
    }

    pub(super) fn bind_unix(&self, socket: &Socket, address: &[u8]) -> Result<()> {
        let (name, file) = match parse(address)? {
            SocketName::Path(path) => self.bind_path(socket, path).map(|(path, node)| (path, Some(node)))?,
            name @ SocketName::Abstract(bytes) if bytes.starts_with(PortMarker::PREFIX.as_bytes()) => {
                let shown = shown(name);
                let act = Act::new(Subject::UnixSocket, SocketOps::BIND.name(), &shown);
                return Err(self.refuse(act, "self-protection", "This name marks a daemon's port."));
            }
            name @ SocketName::Abstract(_) => {
                self.judge_name(name, None, SocketOps::BIND, true)?;
                sys::sockets::bind(socket.file.as_fd(), address)?;
                // Given no name, the kernel has picked one.
                let bound = SocketAddrUnix::try_from(rustix::net::getsockname(&socket.file)?)?;
                (bound.abstract_name().unwrap_or_default().to_vec(), None)
            }
        };
        self.session.sockets.bound.lock().add(socket, name, file)
    }

    fn bind_path(&self, socket: &Socket, path: &[u8]) -> Result<(Vec<u8>, Node)> {
        // A socket remembers its path as it was given, so the kernel has to walk it once more,
        // and nothing may move meanwhile.
        let _layout = self.session.layout.write();
        let start = self.files.start(libc::AT_FDCWD, path)?;
        let origin =
            start.folder.as_ref().map(|folder| rustix::io::fcntl_dupfd_cloexec(folder, 0)).transpose()?;
        let spelt = lexical(&start.path, path);
        let place = self.files.walk(start, path, Last::Entry)?;
        if place.node.is_some() {
            return Err(Errno::ADDRINUSE);
        }
        self.judge_name(SocketName::Path(&place.path), None, SocketOps::BIND, true)?;
        self.files.judge(&place, Ops::MKNOD)?;
        let bind = |path: &[u8]| {
            self.files.with_umask(|| sys::sockets::bind(socket.file.as_fd(), &path_address(path)))
        };
        let pin = |folder, path: &[u8]| {
            fs::openat(folder, path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
        };
        let real =
            |pin: OwnedFd| self.files.node(pin).map(|node| self.files.behind(&node).unwrap_or(node.pin));
        let folder = Node::new(real(pin(self.files.folder_of(&place), b".")?)?)?;
        // Our own walk would not meet the overlay, so it must be one on which that makes no difference.
        let is_walkable = !place.through_proc
            && (!self.session.has_own_workspace()
                || (spelt.as_ref() == Some(&place.path) && self.files.mount_of(&folder).is_none()));
        let bind_from = |origin: &OwnedFd, path: &[u8]| {
            rustix::process::fchdir(origin)?;
            let bound = bind(path);
            rustix::process::chdir("/").and(bound)
        };
        let folder = folder.pin;
        match origin.map(real).transpose()? {
            None if is_walkable => bind(path)?,
            Some(origin) if is_walkable && has_own_directories() => bind_from(&origin, path)?,
            _ if self.session.has_own_workspace() && has_own_directories() => {
                bind_from(&folder, &place.name)?
            }
            _ => bind(&[pin_path(&folder).as_bytes(), b"/", &place.name].concat())?,
        }
        self.session
            .mount
            .iter()
            .filter(|mount| mount.covers(&place.path))
            .for_each(|it| it.overlay.refresh());
        self.files.owns_new(&place, false);
        Ok((place.path.clone(), Node::new(pin(folder.as_fd(), &place.name)?)?))
    }

    pub(super) fn judge_listen(&self, socket: &Socket) -> Result<()> {
        let inode = fs::fstat(&socket.file)?.st_ino;
        let bound = self.session.sockets.bound.lock();
        // A socket that we did not bind was handed in from outside.
        let binding = bound.0.iter().find(|binding| binding.socket == inode);
        binding.map_or(Ok(()), |binding| self.judge_name(binding.name(), None, SocketOps::LISTEN, true))
    }
}
