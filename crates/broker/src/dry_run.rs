//! Asks the file and exec brokers what they would say to a call that nobody has made.
//!
//! This process stands in for the caller, so paths resolve from its folder and with its rights.
//! Nothing is opened for its content but the first line of a script, and nothing is changed.

use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use agentsh_policy::files::{Kind, Ops};
use agentsh_policy::wrappers::Launch;
use agentsh_policy::{Policy, Rule};
use agentsh_quarantine::{Batches, Label, Settings, Trash};
use agentsh_sys::procfs::Stat;
use parking_lot::Mutex;
use rustix::io::{Errno, Result};

use crate::broker::{BrokerSpec, Supervised};
use crate::call::NoCall;
use crate::caller::Caller;
use crate::exec::{ExecBroker, ExecOutcome, Program};
use crate::files::{FileBroker, Last, OwnerView, Place, lexical};
use crate::lineage::grants::Grant;
use crate::wiring::Wiring;
use crate::{Api, Blocklist, Callers, Egress, Identity, Interception, Observer, Outgoing, Record, Routing};

/// Stands for the program of a caller that no rule singles out.
const ANY_PROGRAM: &[u8] = b"/any/program";

/// The verdict on one file.
pub struct FileVerdict {
    pub op: Ops,
    /// Where the path leads.
    pub path: Vec<u8>,
    pub exists: bool,
    /// `None` for a pipe or a socket, which has no path to judge.
    pub rule: Option<Rule>,
    /// The rules that would still look at the new content.
    pub guards: Vec<Rule>,
    /// The rule that sent the call to `path`, and the path that it was for.
    pub redirect: Option<(Rule, Vec<u8>)>,
}

/// The verdict on one exec.
pub struct ExecVerdict {
    /// `None` for a wrapper, whose turn comes when it starts something.
    pub rule: Option<Rule>,
    /// The program and its interpreters, each as it was named and as a file to be read.
    pub files: Vec<(Vec<u8>, FileVerdict)>,
    /// What starts instead.
    pub redirect: Option<Vec<Vec<u8>>>,
    /// The argv of the wrapper that then runs, if it is one or its script names one.
    pub wrapper: Option<Vec<Vec<u8>>>,
}

pub struct DryRun {
    session: Supervised,
    no_session: Arc<NoSession>,
    call: NoCall,
}

/// Stands for all of a session beyond its policy. It keeps the last refusal that is recorded.
#[derive(Default)]
struct NoSession(Mutex<Option<Rule>>);

impl DryRun {
    pub fn new(policy: Arc<Policy>) -> std::io::Result<Self> {
        let (no_session, grant) = (Arc::new(NoSession::default()), policy.grant);
        let spec = BrokerSpec {
            policy: Arc::new(policy.into()),
            egress: no_session.clone(),
            owner: Identity::current()?,
            has_setuid: false,
            blocklist: Blocklist::default(),
            callers: Callers::new(no_session.clone(), Label::default()),
            mount: None,
            batches: Arc::new(Batches::new(Trash::new(Settings::in_state(Path::new("/nonexistent"))))),
            shows_trash: None,
            api: no_session.clone(),
            vetter: None,
        };
        if let Some(name) = grant {
            let pid = std::process::id().cast_signed();
            spec.callers.lineage.grants.give(pid, Stat::of(pid)?.started, Grant { name, passes_on: false });
        }
        Ok(Self {
            session: Supervised::new(spec, (None, None), Wiring::of(Interception::Notify, true), true)?,
            no_session,
            call: NoCall(rustix::thread::gettid().as_raw_pid(), None),
        })
    }

    fn caller(&self, program: Option<&[u8]>) -> Caller<'_> {
        Caller::new(&self.session, &self.call).posing_as(program.unwrap_or(ANY_PROGRAM))
    }

    /// With `as_found`, reading a folder is listing it, writing a missing file is making it, and so on.
    pub fn file(
        &self,
        path: &[u8],
        op: Ops,
        as_found: bool,
        program: Option<&[u8]>,
    ) -> std::io::Result<FileVerdict> {
        let caller = self.caller(program);
        let files = FileBroker::new(&caller);
        let on_name = Ops::DELETE | Ops::RENAME | (Ops::CREATE - Ops::MKFILE);
        let last = if on_name.contains(op) { Last::Entry } else { Last::Follow };
        let writing = Ops::MKFILE | Ops::MODIFY;
        let mut place = self.place(&files, path, last)?;
        let redirect = self.session.policy.files.redirect(
            &place.path,
            if writing.contains(op) { writing } else { op },
            &caller,
        );
        let redirect = match redirect {
            Some((rule, target)) => {
                Some((rule.clone(), std::mem::replace(&mut place, self.place(&files, &target, last)?).path))
            }
            None => None,
        };
        let op = match (op, place.node.as_ref().map(|node| node.kind())) {
            _ if !as_found => op,
            (Ops::OPEN, Some(Kind::Directory)) => Ops::LIST,
            (Ops::UNLINK, Some(Kind::Directory)) => Ops::RMDIR,
            (Ops::MODIFY, None) => Ops::MKFILE,
            _ => op,
        };
        if let Some(node) = place.node.as_ref().filter(|_| last == Last::Follow) {
            // Only a refusal is of interest, and that is heard.
            let _ = files.device(&place, node);
        }
        Ok(FileVerdict { redirect, ..self.verdict(&files, &place, op) })
    }

    /// `typed` has a slash, and need not exist. A program that was redirected to is not redirected again.
    pub fn exec(
        &self,
        typed: &[u8],
        argv: Vec<Vec<u8>>,
        depth: u32,
        redirects: bool,
    ) -> std::io::Result<ExecVerdict> {
        let caller = self.caller(None);
        let (files, exec) = (FileBroker::new(&caller), ExecBroker::new(&caller));
        let mut place = self.place(&files, typed, Last::Follow)?;
        let exists = place.node.is_some();
        // Any node that is no script will do for a program that is not there.
        let node = place.node.take().or(self.place(&files, b"/", Last::Follow)?.node).ok_or(Errno::NOENT)?;
        let program = Program::new(typed.to_vec(), place, node, argv);
        let interpreters = exec.interpreters(&program)?;
        let outcome = exec.judge_program(&program, &interpreters, depth, redirects);
        let file = |it: &Program| {
            (it.typed.clone(), FileVerdict { exists, ..self.verdict(&files, &it.place, Ops::OPEN) })
        };
        let loaded = interpreters.last().unwrap_or(&program);
        Ok(ExecVerdict {
            rule: outcome.rule().cloned(),
            files: std::iter::once(&program).chain(&interpreters).map(file).collect(),
            redirect: match outcome {
                ExecOutcome::Ruled(verdict) => {
                    verdict.redirect.as_ref().map(|to| to.argv(&program.argv[1..]))
                }
                _ => None,
            },
            wrapper: (loaded.launch() == Launch::Exec).then(|| loaded.argv.clone()),
        })
    }

    fn verdict(&self, files: &FileBroker<'_>, place: &Place, op: Ops) -> FileVerdict {
        let by_policy =
            || (!place.is_anonymous).then(|| files.verdict(place, op).unredirected().into_owned());
        let mut guards =
            if Ops::READ.union(Ops::MKDIR).contains(op) { Vec::new() } else { files.guards_at(place, op) };
        guards.retain(|guard| !Ops::DELETE.contains(op) || guard.minds_removal());
        let by_name = || guards.iter().find_map(|guard| guard.by_name(&OwnerView));
        let rule = self.no_session.0.lock().take().or_else(by_name).or_else(by_policy);
        let guards = guards.into_iter().filter(|it| it.reads_content()).map(|it| it.rule).collect();
        FileVerdict {
            op,
            path: place.path.clone(),
            exists: place.node.is_some(),
            rule,
            guards,
            redirect: None,
        }
    }

    /// Where `path` leads, or would if the folders that it lacks were made.
    fn place(&self, files: &FileBroker<'_>, path: &[u8], last: Last) -> Result<Place> {
        let mut missing = match files.resolve(libc::AT_FDCWD, path, last) {
            Err(errno @ (Errno::NOENT | Errno::NOTDIR | Errno::ACCESS)) if !path.is_empty() => errno,
            found => return found,
        };
        let cuts = (0..path.len()).rev().filter(|&at| path[at] == b'/');
        let splits = cuts.map(|at| (&path[..at.max(1)], &path[at..])).chain([(&b"."[..], path)]);
        for (folder, rest) in splits {
            match files.resolve(libc::AT_FDCWD, folder, Last::Follow) {
                Ok(above) => return Ok(Place::vacant(lexical(&above.path, rest).ok_or(missing)?)),
                Err(errno) => missing = errno,
            }
        }
        Err(missing)
    }
}

impl Observer for NoSession {
    fn record(&self, record: Record<'_>) {
        *self.0.lock() = Some(record.rule.clone()).filter(Rule::refuses);
    }
}

impl Api for NoSession {
    fn listens_at(&self, _: &[u8]) -> bool {
        false
    }

    fn serve(&self, _: UnixStream) {}
}

impl Egress for NoSession {
    fn route(&self, _: SocketAddr, _: bool) -> Routing {
        Routing::Forbidden
    }

    fn divert(&self, _: Outgoing) -> std::io::Result<SocketAddr> {
        Err(Errno::NOSYS.into())
    }
}
