//! Starts and ends sessions, and keeps the store in step with them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Instant, SystemTime};

use agentsh_audit::{Event, EventKind};
use agentsh_broker::Identity;
use agentsh_policy::Notice;

use super::pinned::PinnedPolicy;
use super::record::{Creation, SessionFile};
use super::resume::{ResumeCause, Resumed};
use super::selection::is_generated;
use super::store::{StoreWriter, Stored};
use super::{Engine, LifecycleLock, Peer, Running, SessionApi};
use crate::session::{DaemonContext, Session};
use crate::{Error, Reloaded, SessionInfo, SessionRequest};

const MAX_ID_LENGTH: usize = 128;
/// For each user, beyond `sessions.max_sessions`.
const MAX_SUSPENDED: usize = 512;

pub(super) enum StartKind {
    New(Creation),
    Resumed(Box<Resumed>),
}

impl Engine {
    /// A stored session that has the same id and is not running makes way for it.
    pub async fn create(
        self: &Arc<Self>,
        user: &Identity,
        request: SessionRequest,
    ) -> Result<SessionInfo, Error> {
        let turn = self.turn().await;
        let session =
            self.refreshed().await?.start(user, request, StartKind::New(Creation::Explicit), turn).await?;
        Ok(self.describe(&session))
    }

    pub(super) async fn start(
        self: &Arc<Self>,
        user: &Identity,
        mut request: SessionRequest,
        start_kind: StartKind,
        turn: LifecycleLock,
    ) -> Result<Arc<Session>, Error> {
        self.withhold_secrets(&mut request.environment);
        if request.id.is_empty() {
            request.id = format!("session-{}", uuid::Uuid::new_v4());
        }
        self.admit(user, &request.id)?;
        // Only what is on disk: no fetch is waited for. A `run` reads nothing before its first look-up.
        if let Some(feeds) = self.network.egress.feeds().filter(|_| self.is_daemon()) {
            feeds.loaded().await;
        }
        let (engine, owner) = (Arc::clone(self), user.clone());
        // It is listed by the same task, so a caller that gives up leaves no session unlisted.
        super::blocking(move || (engine.start_blocking(owner, &request, start_kind), turn).0).await
    }

    fn start_blocking(
        self: Arc<Self>,
        owner: Identity,
        request: &SessionRequest,
        start_kind: StartKind,
    ) -> Result<Arc<Session>, Error> {
        let (id, instance) = (request.id.clone(), uuid::Uuid::new_v4());
        let api = Arc::new(SessionApi {
            instance,
            engine: Arc::downgrade(&self),
            id: id.clone(),
            runtime: tokio::runtime::Handle::current(),
        });
        let (config, resumption, created) = match &start_kind {
            StartKind::New(_) => (&self.config, None, SystemTime::now()),
            StartKind::Resumed(resumed) => {
                (&resumed.config, Some(&resumed.resumption), resumed.record.created)
            }
        };
        let around = DaemonContext { config, resumption, ..self.surroundings() };
        let mut session = Session::start((id, instance), owner, request, api, &around)?;
        // What it has deleted is its own from that time on.
        session.created = created;
        session.approvals.reserve_for_operators(&session.policy);
        if let StartKind::Resumed(resumed) = &start_kind {
            let state = session.state.get_mut();
            state.exported.clone_from(&resumed.exported);
            if resumed.record.directory != resumed.record.workspace {
                state.directory = resumed.record.directory.path().to_owned();
            }
        }
        let mut register = || {
            let lost = session.sandbox.lost().map_err(Error::io("watch the session"))?;
            if let Some(writer) = &self.shared.store.writer() {
                let unstored = self.store_started(writer, &session, request, &start_kind)?;
                session.notices.extend(unstored);
            }
            Ok::<_, Error>(lost)
        };
        let lost = register().inspect_err(|_| session.end())?;
        let session = Arc::new(session);
        session.packages.attach(&session);
        self.shared.sessions.lock().push(Running {
            session: Arc::clone(&session),
            engine: Arc::clone(&self),
            last_used: Instant::now(),
        });
        self.shared.sessions_started.fetch_add(1, Ordering::Relaxed);
        tracing::debug!(
            session = session.id,
            policy = session.policy.name,
            mode = session.mode.name(),
            "session started"
        );
        self.watch_timeouts(&session);
        let watched = Arc::downgrade(&session);
        tokio::spawn(async move {
            lost.await;
            if let Some(session) = watched.upgrade() {
                self.suspend(session, "its helper processes were lost", false).await;
            }
        });
        Ok(session)
    }

    /// Returns a warning if it runs without being stored, as only one that has nothing to lose may.
    fn store_started(
        &self,
        writer: &StoreWriter<'_>,
        session: &Session,
        request: &SessionRequest,
        start_kind: &StartKind,
    ) -> Result<Option<Notice>, Error> {
        let store = &self.shared.store;
        let (record, selected) = match start_kind {
            StartKind::New(creation) => {
                self.make_room(writer, session.owner.uid)?;
                let record = SessionFile::new(session, request, &self.config, *creation);
                let selected = store.selects(&record).then(|| store.next_selection(record.owner));
                (record, selected)
            }
            StartKind::Resumed(it) => {
                (SessionFile::new(session, request, &it.config, it.record.creation), it.record.selected)
            }
        };
        let record = SessionFile { selected, ..record };
        let is_resumed = matches!(start_kind, StartKind::Resumed(_));
        let unstored = match writer.write(&record) {
            // The record that it was resumed from is still there.
            Err(_) if is_resumed => None,
            Err(cause) if record.is_plain() && store.get(&record.id).is_none() => {
                Some(Notice::warning(format!("{cause}; it will end with the daemon")))
            }
            outcome => outcome.map(|()| None)?,
        };
        if !is_resumed && selected.is_some() {
            session.recorder.record(session.recorder.event(EventKind::SessionSelected));
        }
        let variables = (request.environment.clone(), session.state.lock().exported.clone());
        writer.list(Stored { variables: Some(Arc::new(variables)), ..Stored::new(record) });
        Ok(unstored)
    }

    /// Forgets the oldest session whose loss cannot loosen anything: an id that a daemon made up is
    /// never created anew, and a plain session would come back the same.
    fn make_room(&self, writer: &StoreWriter<'_>, owner: u32) -> Result<(), Error> {
        let store = &self.shared.store;
        let running = self.sessions(|session| session.owner.uid == owner);
        let suspended =
            store.all(|it| it.owner == owner && !running.iter().any(|session| session.id == it.id));
        if suspended.len() < MAX_SUSPENDED {
            return Ok(());
        }
        let selected = store.selected(owner).map(|stored| stored.id);
        let can_go = |it: &&SessionFile| {
            Some(&it.id) != selected.as_ref() && (it.is_plain() || (is_generated(&it.id) && !it.review))
        };
        match suspended.iter().filter_map(Stored::record).filter(can_go).min_by_key(|it| it.created) {
            Some(oldest) => self.forget(writer, (&oldest.id, owner), "newer sessions took its place"),
            None => Err(Error::Conflict(format!(
                "you have {MAX_SUSPENDED} stored sessions; destroy some of those in `agentsh session list --all`"
            ))),
        }
    }

    fn forget(&self, writer: &StoreWriter<'_>, (id, owner): (&str, u32), reason: &str) -> Result<(), Error> {
        writer.remove(id)?;
        self.log.record(owner, Event::new(EventKind::SessionDestroyed, id).with("reason", reason));
        Ok(())
    }

    fn admit(&self, user: &Identity, id: &str) -> Result<(), Error> {
        let is_anothers = self.is_anothers(user.uid, id);
        let sessions = self.shared.sessions.lock();
        let daemon = rustix::process::geteuid();
        if id.len() > MAX_ID_LENGTH
            || !id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        {
            Err(Error::Invalid(format!("a session id is up to {MAX_ID_LENGTH} letters, digits, `_` and `-`")))
        } else if !daemon.is_root() && daemon.as_raw() != user.uid {
            Err(Error::Unsupported("a daemon without root serves only its own user".to_owned()))
        } else if is_anothers || sessions.iter().any(|it| it.session.id == id) {
            Err(Error::Duplicate(id.to_owned()))
        } else if sessions.len() >= self.config.max_sessions {
            Err(Error::TooManySessions(self.config.max_sessions))
        } else {
            Ok(())
        }
    }

    /// Stores a change to a session that is still running.
    pub(super) async fn store_change(
        &self,
        session: &Arc<Session>,
        change: impl Fn(&mut SessionFile, &Session) + Send + 'static,
    ) -> Result<(), Error> {
        let (shared, session) = (Arc::clone(&self.shared), Arc::clone(session));
        let storing = tokio::task::spawn_blocking(move || {
            let Some(writer) = shared.store.writer() else { return Ok(()) };
            if !shared.sessions.lock().iter().any(|it| Arc::ptr_eq(&it.session, &session)) {
                return Ok(());
            }
            writer.update(&session.id, |record| change(record, &session))
        });
        storing.await.map_err(Error::io("store the session"))?
    }

    /// Stores the session's working folder and variables.
    pub async fn store_state(&self, session: &Arc<Session>) -> Result<(), Error> {
        self.store_change(session, SessionFile::follow).await
    }

    /// One that is not running starts under the whole of its policy as that is now.
    pub async fn reload(self: &Arc<Self>, peer: &Peer, id: &str) -> Result<Reloaded, Error> {
        let user = peer.user()?;
        let turn = self.turn().await;
        if let Some(stored) = self.stored(peer, id).filter(|_| self.find(peer, id).is_err()) {
            let notices = self.resume(user, stored, ResumeCause::Reload, turn).await?.describe().notices;
            return Ok(Reloaded { applied: vec!["all".to_owned()], notices, ..Default::default() });
        }
        drop(turn);
        let session = self.find(peer, id)?;
        let engine = self.with_running(&session, |it| Arc::clone(&it.engine));
        let (engine, reloaded) =
            (engine.ok_or_else(|| Error::NoSession(id.to_owned()))?, Arc::clone(&session));
        let default = self.shared.store.get(id).and_then(|it| Some(it.record()?.policy.default.clone()));
        let reloading = tokio::task::spawn_blocking(move || {
            // It may have resumed under a default policy that is no longer the daemon's.
            let mut config = engine.config.clone();
            config.default_policy = default.unwrap_or(config.default_policy);
            reloaded.reload(&DaemonContext { config: &config, ..engine.surroundings() })
        });
        let outcome = reloading.await.map_err(Error::io("reload the policy"))??;
        let pin = |record: &mut SessionFile, session: &Session| {
            let policy = Arc::clone(&session.live.read());
            record.policy = PinnedPolicy::new(&record.policy.requested, &record.policy.default, &policy);
        };
        self.store_change(&session, pin).await.map(|()| outcome)
    }

    /// Ends the session's processes, and keeps the session for its next command.
    pub(super) async fn suspend(&self, session: Arc<Session>, reason: &'static str, has_expired: bool) {
        // It does not resume while its old processes are still there.
        let turn = self.turn().await;
        let Some(running) = self.unlist(&session) else { return };
        let shared = Arc::clone(&self.shared);
        let ending = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            if let Some((writer, stored)) = shared.store.writer().zip(shared.store.get(&session.id)) {
                let environment = stored.variables.as_ref().map(|it| it.0.clone()).unwrap_or_default();
                let variables = Some(Arc::new((environment, session.state.lock().exported.clone())));
                writer.list(Stored { variables, ..stored });
                // If this fails it is listed as suspended, and resumes all the same.
                let _ = has_expired.then(|| writer.update(&session.id, |record| record.expired = true));
            }
            running.end(reason, shared.socket.is_some());
        });
        let _ = ending.await;
    }

    /// Ends the session for good, whether or not it is running. Returns when its processes are gone.
    pub async fn destroy(self: &Arc<Self>, peer: &Peer, id: &str) -> Result<(), Error> {
        const REASON: &str = "it was asked for";
        peer.user()?;
        let turn = self.turn().await;
        let (session, stored) = (self.find(peer, id).ok(), self.stored(peer, id));
        let (engine, id) = (Arc::clone(self), id.to_owned());
        let ending = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            let writer = engine.shared.store.writer();
            let Some(session) = session else {
                let (writer, stored) = writer.zip(stored).ok_or_else(|| Error::NoSession(id.clone()))?;
                return engine.forget(&writer, (&id, stored.owner), REASON);
            };
            // Its processes end even if its record cannot be removed.
            let (removed, running) =
                (writer.map_or(Ok(()), |writer| writer.remove(&id)), engine.unlist(&session));
            running.into_iter().for_each(|running| running.end(REASON, removed.is_err()));
            removed
        });
        ending.await.map_err(Error::io("end the session"))?
    }

    fn unlist(&self, session: &Arc<Session>) -> Option<Running> {
        let running =
            self.shared.sessions.lock().extract_if(.., |it| Arc::ptr_eq(&it.session, session)).next();
        running.inspect(|_| self.frontend().iter().for_each(|frontend| frontend.session_ended(session)))
    }
}

impl Running {
    /// Blocks until its processes are gone. Its engine keeps its proxy running until then.
    fn end(self, reason: &str, is_stored: bool) {
        self.session.end();
        tracing::debug!(session = self.session.id, reason, "session ended");
        let event = self.session.recorder.event(EventKind::SessionDestroyed).with("reason", reason);
        self.session.recorder.record(event.with("stored", is_stored.then_some(true)));
    }
}
