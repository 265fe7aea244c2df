//! Serves a stand-in to a program that loads a secret file, where the rule that refuses the file offers one.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use agentsh_base::path::basename;
use agentsh_policy::files::{Actor, Anyone, Ops};
use agentsh_policy::packages::RESOLVER_ARGUMENT;
use agentsh_policy::stand_in::{self, EXAMPLES, Format, HEADER, MAX_BYTES, StandIn};
use agentsh_policy::{Decision, Rule, clients};
use agentsh_sys::procfs;
use rustix::fs::{self, FileType, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Result;

use super::resolve::{Last, Node, Place};
use super::{FileBroker, pin_path};
use crate::caller::Act;
use crate::interfaces::record::Subject;

/// Bounds the memory that a session can take by having files served.
const MAX_ANNOUNCED: usize = 256;

impl Node {
    /// The content of a regular file of no more than `limit` bytes.
    pub(crate) fn read(&self, limit: u64) -> Option<Vec<u8>> {
        self.head(limit + 1).filter(|content| content.len() as u64 <= limit)
    }

    fn head(&self, length: u64) -> Option<Vec<u8>> {
        let open = || std::fs::File::open(pin_path(&self.pin)).ok();
        let (file, mut content) = ((self.file_type() == FileType::RegularFile).then(open)??, Vec::new());
        file.take(length).read_to_end(&mut content).ok().map(|_| content)
    }
}

impl FileBroker<'_> {
    /// For an open that only reads. `None` leaves it to the rules.
    pub(super) fn serve_stand_in(
        &self,
        place: &Place,
        node: &Node,
        flags: OFlags,
    ) -> Result<Option<OwnedFd>> {
        let mut names = std::iter::once(&place.path).chain(&place.links);
        let is_secret_file = names.any(|path| self.session.policy.files.may_have_stand_in(path));
        if !is_secret_file || flags.contains(OFlags::DIRECTORY) || place.held.is_some() {
            return Ok(None);
        }
        let rule = self.verdict(place, Ops::OPEN);
        if rule.permits() {
            return self.before_secret_is_read(place, node).map(|()| None);
        }
        let Some((format, stand_in)) = self.stand_in(place, node, rule) else { return Ok(None) };
        let mut memory = std::fs::File::from(fs::memfd_create(
            "stand-in",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        memory.write_all(stand_in.text.as_bytes()).map_err(|cause| agentsh_sys::errno(&cause))?;
        let memory = OwnedFd::from(memory);
        fs::fcntl_add_seals(
            &memory,
            SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL,
        )?;
        fs::fchmod(&memory, Mode::from_raw_mode(node.stat.st_mode & 0o666 | 0o400))?;
        let file = fs::open(pin_path(&memory), (flags & OFlags::NONBLOCK) | OFlags::CLOEXEC, Mode::empty())?;
        self.learn(&stand_in);
        self.announce(place, rule, format);
        Ok(Some(file))
    }

    /// Whether an open would get a stand-in, so that `access` can agree with it.
    pub(super) fn has_stand_in(&self, place: &Place, node: &Node) -> bool {
        self.session.policy.files.may_have_stand_in(&place.path)
            && self.stand_in(place, node, self.verdict(place, Ops::OPEN)).is_some()
    }

    /// What the caller gets in place of a file that `rule` refuses.
    fn stand_in(&self, place: &Place, node: &Node, rule: &Rule) -> Option<(Format, StandIn)> {
        let format =
            self.session.policy.files.stand_in(rule).filter(|_| !place.is_deleted && self.is_loader())?;
        let content = node.read(MAX_BYTES)?;
        let stand_in = match format {
            Format::Netrc if !self.holds_client_grant() => return None,
            Format::Netrc => stand_in::netrc(&content, &|host| {
                self.session.secrets.get().is_some_and(|secrets| secrets.is_package_host(host))
            }),
            // A program that could write the file would save the placeholders over the secrets.
            _ if self.verdict(place, Ops::MODIFY).permits() => return None,
            Format::Dotenv => stand_in::dotenv(&content, &self.examples_for(&place.path))?,
            Format::Settings => {
                let mut stand_in = stand_in::settings(&content)?;
                if !stand_in.is_whole && self.checks_packages() {
                    stand_in.text += "\n# A credential is left out.\n";
                }
                stand_in
            }
        };
        Some((format, stand_in))
    }

    fn holds_client_grant(&self) -> bool {
        self.grant().is_some_and(|grant| clients::GRANTS.contains(&grant))
    }

    /// Whether the caller is our own resolver, which reads a client's settings to learn which names are private.
    fn checks_packages(&self) -> bool {
        let line = procfs::read_at(fs::CWD, &format!("/proc/{}/cmdline", self.call.thread()));
        line.is_ok_and(|line| line.split(|&byte| byte == 0).nth(1) == Some(RESOLVER_ARGUMENT.as_bytes()))
    }

    /// An agent's own file tools run in its process, so it counts as a viewer.
    fn is_loader(&self) -> bool {
        self.program().is_some_and(|program| !stand_in::is_viewer(program) || self.checks_packages())
            && (self.grant().is_none() || self.holds_client_grant())
    }

    /// Those that the session can read, and has not written: with one of its own it could try out guesses.
    fn examples_for(&self, path: &[u8]) -> Vec<Vec<u8>> {
        let (files, plain) =
            (&self.session.policy.files, [&path[..path.len() - basename(path).len()], b".env"].concat());
        let stems = std::iter::once(path).chain((plain != path).then_some(&plain[..]));
        let read = |path: Vec<u8>| {
            let place = self.resolve(libc::AT_FDCWD, &path, Last::NoFollow).ok()?;
            let node = place.node.as_ref()?;
            let is_users =
                self.tracker()?.is_as_at_start(&path) || files.is_tracked(&path, self.real_inode(node));
            (is_users && files.decide(&path, Ops::OPEN, &Anyone).permits()).then(|| node.read(MAX_BYTES))?
        };
        stems.flat_map(|stem| EXAMPLES.map(|end| [stem, end.as_bytes()].concat())).filter_map(read).collect()
    }

    /// The rules let the caller read a file that they keep from some.
    fn before_secret_is_read(&self, place: &Place, node: &Node) -> Result<()> {
        if self.holds_client_grant()
            && self.session.policy.files.client_settings().any(|it| it.0 == place.path)
        {
            node.read(MAX_BYTES)
                .and_then(|content| stand_in::settings(&content))
                .inspect(|it| self.learn(it));
        }
        let is_git = self.program().is_some_and(|program| basename(program) == b"git");
        if is_git && node.head(HEADER.len() as u64).is_some_and(|head| head == HEADER.as_bytes()) {
            let message =
                "This file is a copy of a stand-in, and must not be committed as the real one. Delete it.";
            return Err(self.refuse(
                Act::new(Subject::File, Ops::OPEN.name(), &place.path),
                "stand-in",
                message,
            ));
        }
        Ok(())
    }

    fn learn(&self, stand_in: &StandIn) {
        if let Some(known) = self.session.secrets.get() {
            stand_in.secrets.iter().for_each(|(name, value)| known.learn(name, value));
        }
    }

    /// Logs each stand-in, and says so on the program's stderr the first time.
    fn announce(&self, place: &Place, rule: &Rule, format: Format) {
        let message = match format {
            Format::Dotenv => {
                "Its secret values are placeholders. Ask the user to run a step that needs the real ones."
            }
            Format::Settings => {
                "It has the settings but no credentials, which only an installed package client gets, and only to fetch."
            }
            Format::Netrc => "It has only the logins for package registries.",
        };
        let mut logged = rule.clone();
        (logged.decision, logged.message) = (Decision::Audit, format!("A stand-in was served. {message}"));
        self.record(Act::new(Subject::File, Ops::OPEN.name(), &place.path), &logged, None);
        let is_first = || {
            let mut announced = self.session.announced_stand_ins.lock();
            announced.len() < MAX_ANNOUNCED && announced.insert(place.path.clone())
        };
        let is_our_own = self.program().is_some_and(stand_in::is_viewer);
        if format != Format::Netrc
            && !is_our_own
            && is_first()
            && let Ok(stderr) = self.descriptor_of(self.call.thread(), libc::STDERR_FILENO)
        {
            let shown = |text: &[u8]| agentsh_base::text::printable_name(text);
            let (program, path) = (shown(basename(self.program().unwrap_or_default())), shown(&place.path));
            let line =
                format!("agentsh: {program} got a stand-in for {path} (rule={}): {message}\n", rule.name);
            let owner = &self.session.owner;
            let _ = owner.without_inspection(|| owner.write(stderr.as_fd(), line.as_bytes()));
        }
    }
}
