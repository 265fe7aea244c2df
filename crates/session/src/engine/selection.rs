//! Which session a command runs in, and above all a shell that names none.
//!
//! Such a shell goes to the session that its user last selected. Only these select one: `session use`,
//! the creation of a session with a policy or for review, and any creation while nothing of that
//! kind is selected. So the default policy never takes the place of a chosen one by accident.

use std::sync::Arc;
use std::time::Instant;

use agentsh_audit::EventKind;
use agentsh_broker::Identity;

use super::record::{Creation, SessionFile};
use super::resume::ResumeCause;
use super::store::{SessionStore, Stored};
use super::{Engine, Peer, StartKind};
use crate::command::CommandRequest;
use crate::session::{Session, implicit_request};
use crate::{Error, SessionInfo, SessionRequest};

pub(super) fn is_generated(id: &str) -> bool {
    id.strip_prefix("session-").is_some_and(|rest| rest.parse::<uuid::Uuid>().is_ok())
}

impl SessionStore {
    /// Whether its owner's shells move to this new session.
    pub(super) fn selects(&self, new: &SessionFile) -> bool {
        let is_plain = |stored: Stored| stored.record().is_some_and(SessionFile::is_plain);
        new.creation != Creation::OnDemand
            && (!new.is_plain() || self.selected(new.owner).is_none_or(is_plain))
    }
}

enum Selected {
    Running(Arc<Session>),
    Stored(Stored),
    Nothing,
}

impl Engine {
    /// The session that a command is to run in, and whether it had to be started.
    pub async fn session_for(
        self: &Arc<Self>,
        peer: &Peer,
        start: &CommandRequest,
    ) -> Result<(Arc<Session>, bool), Error> {
        let id = start.session_id.as_str();
        let user = match peer {
            Peer::Session(own, _) if id.is_empty() || id == own => return Ok((self.find(peer, own)?, false)),
            _ => peer.user()?,
        };
        if let Selected::Running(session) = self.look_up(peer, user, start) {
            return Ok((session, false));
        }
        let turn = self.turn().await;
        match self.look_up(peer, user, start) {
            Selected::Running(session) => return Ok((session, false)),
            Selected::Stored(stored) => {
                return Ok((self.resume(user, stored, ResumeCause::Command(start), turn).await?, true));
            }
            Selected::Nothing => {}
        }
        let engine = self.refreshed().await?;
        let (request, creation) = match &start.create {
            _ if id.is_empty() => (engine.unnamed_request(user, start), Creation::Implicit),
            // An id that a daemon made up stood for a policy, which the default must not replace.
            Some(request) if !is_generated(id) => {
                (SessionRequest { id: id.to_owned(), ..request.clone() }, Creation::OnDemand)
            }
            _ => return Err(Error::NoSession(id.to_owned())),
        };
        Ok((engine.start(user, request, StartKind::New(creation), turn).await?, true))
    }

    /// The request for a session that a command needs and has not named.
    pub(super) fn unnamed_request(&self, user: &Identity, start: &CommandRequest) -> SessionRequest {
        let caller = start.caller.clone().unwrap_or_default();
        match &start.create {
            Some(request) => SessionRequest { id: String::new(), ..request.clone() },
            None => implicit_request(user, &self.config, &caller.directory, &caller.environment),
        }
    }

    fn look_up(&self, peer: &Peer, user: &Identity, start: &CommandRequest) -> Selected {
        let store = &self.shared.store;
        let stored = match start.session_id.as_str() {
            "" if start.in_place => store.selected(user.uid),
            "" => store.best(user.uid, |stored| Some((!stored.is_on_demand(), stored.chosen()))),
            id => self.stored(peer, id),
        };
        let id = stored.as_ref().map_or(&start.session_id, |stored| &stored.id);
        // Another user may have taken a name that root was about to create, to be handed its files.
        let is_meant = |owner: u32| owner == user.uid || start.create.is_none() || is_generated(id);
        if let Some(session) = self.find(peer, id).ok().filter(|session| is_meant(session.owner.uid)) {
            self.with_running(&session, |running| running.last_used = Instant::now());
            return Selected::Running(session);
        }
        stored.clone().filter(|stored| is_meant(stored.owner)).map_or(Selected::Nothing, Selected::Stored)
    }

    /// Sends the shells of the session's owner to it.
    pub async fn select(self: &Arc<Self>, peer: &Peer, id: &str) -> Result<SessionInfo, Error> {
        peer.user()?;
        self.wake(peer, id, true).await?;
        let (engine, session) = (Arc::clone(self), self.find(peer, id)?);
        let selecting = tokio::task::spawn_blocking(move || {
            let store = &engine.shared.store;
            if let Some(writer) = store.writer() {
                let now = store.next_selection(session.owner.uid);
                writer.update(&session.id, |record| record.selected = Some(now))?;
                session.recorder.record(session.recorder.event(EventKind::SessionSelected));
            }
            Ok(engine.describe(&session))
        });
        selecting.await.map_err(Error::io("select the session"))?
    }

    pub fn describe(&self, session: &Session) -> SessionInfo {
        self.mark_selected(session.describe())
    }

    fn mark_selected(&self, session: SessionInfo) -> SessionInfo {
        let selected = self.shared.store.selected(session.owner).is_some_and(|it| it.id == session.id);
        SessionInfo { selected, ..session }
    }

    /// The sessions that `peer` may see, running or not, oldest first.
    pub fn list(&self, peer: &Peer) -> Vec<SessionInfo> {
        let mut all: Vec<_> = self.sessions(|it| peer.may_use(it)).iter().map(|it| it.describe()).collect();
        let is_running = |id: &str| all.iter().any(|session| session.id == id);
        let stored = self.shared.store.all(|it| peer.may_use_stored(it.owner) && !is_running(&it.id));
        all.extend(stored.iter().map(Stored::describe));
        all.sort_by(|a, b| a.created_at.cmp(&b.created_at));
        all.into_iter().map(|it| self.mark_selected(it)).collect()
    }
}
