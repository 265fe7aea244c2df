//! Gives a package client the grant by which it reads its own token.
//!
//! Anybody may start a client, so its name proves nothing. Its program, and each file that its command line or
//! its variables make it load, must be an installed one that no session has made. The grant is given once the
//! exec is confirmed, when no thread of the former program is left.

use std::os::fd::OwnedFd;

use agentsh_policy::clients::{self, Proof};
use agentsh_policy::files::{Anyone, Ops};
use agentsh_policy::stand_in::MAX_BYTES;
use agentsh_sys::{Pid, procfs};
use rustix::io::Errno;

use super::ExecBroker;
use crate::exec::Program;
use crate::files::{Last, Place};
use crate::lineage::grants::Grant;

const SHADOWS: [&str; 8] = [
    "pip.py",
    "pip.pyc",
    "pip/__init__.py",
    "pip/__init__.pyc",
    "sitecustomize.py",
    "sitecustomize",
    "usercustomize.py",
    "usercustomize",
];

/// A program that is about to start, and will have a grant if its variables allow it.
pub struct GrantCandidate {
    grant: &'static str,
    program: Vec<u8>,
}

impl ExecBroker<'_> {
    /// `loaded` is the program that the kernel loads: for a script, its interpreter.
    pub(crate) fn client(&self, loaded: &Program) -> Option<GrantCandidate> {
        if !self.session.policy.files.grants_to_clients() {
            return None;
        }
        let resolve = |path: &[u8]| Some(self.find(path, Last::Follow)?.path);
        let client = clients::recognise(&loaded.place.path, &loaded.argv, &resolve)?;
        (self.is_installed_file(&loaded.place.path) && client.proofs.iter().all(|proof| self.holds(proof)))
            .then(|| GrantCandidate { grant: client.grant, program: loaded.place.path.clone() })
    }

    /// For the caller's process, which has just become that program. `handle` is its folder in `/proc`.
    pub(crate) fn admit_client(
        &self,
        GrantCandidate { grant, program }: GrantCandidate,
        pid: Pid,
        handle: &OwnedFd,
    ) {
        let grants = &self.session.lineage.grants;
        let (Ok(variables), Ok(stat)) = (procfs::read_at(handle, "environ"), procfs::Stat::of(pid)) else {
            return;
        };
        let variables: Vec<Vec<u8>> = variables.split(|&byte| byte == 0).map(<[u8]>::to_vec).collect();
        if clients::proofs_for(&program, &variables)
            .is_some_and(|all| all.iter().all(|proof| self.holds(proof)))
            && grants.held_by(pid, stat.started).is_none()
        {
            self.processes.entrust(&program, || {
                grants.give(pid, stat.started, Grant { name: grant, passes_on: false });
                true
            });
        }
    }

    fn find(&self, path: &[u8], last: Last) -> Option<Place> {
        self.files.resolve(libc::AT_FDCWD, path, last).ok().filter(|place| place.node.is_some())
    }

    fn holds(&self, proof: &Proof) -> bool {
        let has_no_shadows = |folder: &[u8]| {
            SHADOWS
                .iter()
                .all(|name| self.find(&[folder, b"/", name.as_bytes()].concat(), Last::Follow).is_none())
        };
        match proof {
            Proof::Installed(path) => self.is_installed(path),
            Proof::NoShadows(folder) => has_no_shadows(folder),
            Proof::PipScript(path) => self.find(path, Last::Follow).is_some_and(|place| {
                let folder = place.path.rsplitn(2, |&byte| byte == b'/').last().unwrap_or_default();
                let script = place.node.as_ref().and_then(|node| node.read(MAX_BYTES));
                script.is_some_and(|script| clients::is_pip_script(&script)) && has_no_shadows(folder)
            }),
            Proof::StartedByPip => {
                self.ancestry().and_then(|it| it.chain.get(1)).is_some_and(|(pid, stat)| {
                    self.session
                        .lineage
                        .grants
                        .held_by(*pid, stat.started)
                        .is_some_and(|it| it.name == clients::PIP)
                })
            }
        }
    }

    /// The program opens this path itself, later. So no step of it may be in a place where the session works.
    fn is_installed(&self, path: &[u8]) -> bool {
        let files = &self.session.policy.files;
        let place = match self.files.resolve(libc::AT_FDCWD, path, Last::Follow) {
            Ok(place) if path.starts_with(b"/") && !place.through_proc => place,
            // Search paths name folders that this machine lacks.
            Err(Errno::NOENT) => {
                return path.starts_with(b"/")
                    && files.is_for_programs(path)
                    && !files.decide(path, Ops::MKDIR, &Anyone).permits();
            }
            _ => return false,
        };
        let is_safe =
            |step: &[u8]| files.is_for_programs(step) || place.path.starts_with(&[step, b"/"].concat());
        let mut folders = agentsh_base::path::above(path).map(|it| self.find(it, Last::Entry));
        folders.all(|step| step.is_some_and(|step| is_safe(&step.path)))
            && place.links.iter().all(|link| files.is_for_programs(link))
            && self.is_installed_file(&place.path)
    }

    /// `path` is free of symlinks.
    fn is_installed_file(&self, path: &[u8]) -> bool {
        let files = &self.session.policy.files;
        let may_change = files.decide(path, Ops::MODIFY, &Anyone).permits();
        files.is_for_programs(path)
            && self.files.tracker().is_some_and(|tracker| {
                !tracker.has_known(path) && (!may_change || tracker.is_as_at_start(path))
            })
    }
}
