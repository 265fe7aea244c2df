//! The calls that REST and the untyped gRPC service share, from JSON to JSON.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use agentsh_audit::{Event, EventFilter, EventKind, StoredEvent};
use agentsh_base::text::lossy;
use agentsh_policy::ValueError;
use agentsh_quarantine::Entry;
use agentsh_session::{Error, Peer, Session, SessionInfo, SessionRequest, blocking, workspace};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::arguments::Arguments;
use crate::server::ApiCall;
use crate::{envelope, parse_time, trace};

const TAIL_INTERVAL: Duration = Duration::from_millis(100);
const TAIL_PAGE: u32 = 1000;
const STREAM_BACKLOG: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    CreateSession,
    ListSessions,
    GetSession,
    PatchSession,
    DestroySession,
    ReloadSession,
    Exec,
    ExecStream,
    Kill,
    Output,
    Tail,
    History,
    Search,
    Report,
    SetTrace,
    ListTrash,
    RestoreTrash,
    ListApprovals,
    ResolveApproval,
    TestPolicy,
}

impl Operation {
    fn needs_running_session(self) -> bool {
        use Operation::*;
        matches!(
            self,
            PatchSession | Exec | ExecStream | Tail | SetTrace | ListTrash | RestoreTrash | TestPolicy
        )
    }
}

/// Takes the items of a stream, each with its kind.
pub type ItemSender = mpsc::Sender<(&'static str, Value)>;

pub enum Reply {
    Json(Value),
    Created(Value),
    /// The whole result of a command that the policy refused.
    Denied(Value),
    /// Its name, where a list cannot stand alone, and its items.
    List(&'static str, Vec<Value>),
    Nothing,
    Stream(mpsc::Receiver<(&'static str, Value)>),
}

impl Reply {
    fn ok() -> Self {
        Self::Json(json!({ "ok": true }))
    }

    /// The producer is dropped when the caller leaves.
    pub fn stream<F: Future<Output: Send> + Send + 'static>(produce: impl FnOnce(ItemSender) -> F) -> Self {
        let (feed, items) = mpsc::channel(STREAM_BACKLOG);
        let producing = produce(feed.clone());
        tokio::spawn(async move {
            tokio::select! {
                _ = producing => {}
                () = feed.closed() => {}
            }
        });
        Self::Stream(items)
    }
}

fn added_folders(arguments: &Arguments) -> Result<Vec<Vec<u8>>, Error> {
    let given = serde_json::from_value(arguments.0.get("added_folders").cloned().unwrap_or_default());
    let folders: Option<Vec<String>> =
        given.map_err(|cause| Error::Invalid(format!("bad request: {cause}")))?;
    Ok(folders.into_iter().flatten().map(String::into_bytes).collect())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Patch {
    cwd: String,
    env: BTreeMap<String, String>,
    unset: Vec<String>,
}

impl ApiCall {
    pub async fn perform(&self, operation: Operation, arguments: Arguments) -> Result<Reply, Error> {
        let (engine, peer) = (&self.engine, &self.peer);
        if operation.needs_running_session() {
            self.wake(&arguments).await?;
        }
        Ok(match operation {
            Operation::CreateSession => {
                let created = engine.create(peer.user()?, session_request(&arguments)?).await?;
                Reply::Created(envelope::session(&created))
            }
            Operation::ListSessions => {
                let all = self.describe_sessions()?;
                Reply::List(
                    "sessions",
                    all.iter().filter(|it| it.state != "expired").map(envelope::session).collect(),
                )
            }
            Operation::GetSession => Reply::Json(envelope::session(
                &self.describe_session(arguments.required("session_id")?).await?,
            )),
            Operation::PatchSession => {
                peer.user()?;
                let (session, folders) = (self.session(&arguments)?, added_folders(&arguments)?);
                let session = engine.add_folders(peer, session, &folders).await?;
                patch(&session, arguments.parse()?)?;
                engine.store_state(&session).await?;
                Reply::Json(envelope::session(&engine.describe(&session)))
            }
            Operation::DestroySession => {
                engine.destroy(peer, arguments.required("session_id")?).await?;
                Reply::Nothing
            }
            Operation::ReloadSession => {
                let it = engine.reload(peer, arguments.required("session_id")?).await?;
                let notices: Vec<String> = it.notices.into_iter().map(|notice| notice.text).collect();
                Reply::Json(
                    json!({ "applied": it.applied, "needs_new_session": it.needs_new_session, "notices": notices }),
                )
            }
            Operation::Exec => self.run_command(arguments).await?,
            Operation::ExecStream => self.stream_command(arguments)?,
            Operation::Kill => {
                engine.kill(peer, arguments.required("session_id")?, arguments.required("command_id")?)?;
                Reply::ok()
            }
            Operation::Output => {
                peer.reader()?;
                Reply::Json(self.connection.server.output.page(&*self.session(&arguments)?, &arguments)?)
            }
            Operation::Tail => {
                let (call, session, since) =
                    (self.clone(), self.session(&arguments)?, Event::time(SystemTime::now()));
                Reply::stream(|feed| call.tail(session, since, feed))
            }
            // A session's history outlasts it.
            Operation::History | Operation::Search => {
                if operation == Operation::History {
                    arguments.required("session_id")?;
                }
                let found = engine.events(peer, event_query(&arguments)?).await?;
                Reply::List("events", found.iter().map(parse_event).collect::<Result<_, _>>()?)
            }
            Operation::Report => self.take_report(arguments).await.map(|()| Reply::ok())?,
            Operation::SetTrace => {
                peer.may_act()?;
                self.session(&arguments)?.recorder.set_trace(trace::from_arguments(&arguments)?);
                Reply::ok()
            }
            Operation::ListTrash => {
                let session = self.session(&arguments)?;
                trash_entries(blocking(move || workspace::list_trash(&session)).await?)
            }
            Operation::RestoreTrash => {
                peer.may_act()?;
                let (session, token) = (self.session(&arguments)?, arguments.required("token")?.to_owned());
                let force = arguments.flag("force")?.unwrap_or(false);
                trash_entries(blocking(move || workspace::restore(&session, &token, force)).await?)
            }
            Operation::ListApprovals => Reply::List("approvals", self.list_approvals()?),
            Operation::ResolveApproval => self.resolve_approval(&arguments).map(|()| Reply::ok())?,
            Operation::TestPolicy => Reply::Json(self.test_policy(&arguments).await?),
        })
    }

    /// Resumes the session that the call is about, if that is stored and not running.
    pub async fn wake(&self, arguments: &Arguments) -> Result<(), Error> {
        self.engine.wake(&self.peer, arguments.text("session_id")?.unwrap_or_default(), true).await
    }

    pub fn session(&self, arguments: &Arguments) -> Result<Arc<Session>, Error> {
        let id = arguments.required("session_id")?;
        if matches!(&self.peer, Peer::Session(own, _) if own != id) {
            self.peer.reader()?;
        }
        self.engine.find(&self.peer, id)
    }

    pub fn describe_sessions(&self) -> Result<Vec<SessionInfo>, Error> {
        self.peer.reader()?;
        Ok(self.engine.list(&self.peer))
    }

    pub async fn describe_session(&self, id: &str) -> Result<SessionInfo, Error> {
        self.peer.reader()?;
        self.engine.wake(&self.peer, id, false).await?;
        let session = self.engine.find(&self.peer, id)?;
        let proxy_url = session.egress.proxy_url().map_err(Error::io("start the session's proxy"))?;
        Ok(SessionInfo { proxy_url, ..self.engine.describe(&session) })
    }

    /// Follows the session's events until it has ended.
    async fn tail(self, session: Arc<Session>, since: String, feed: ItemSender) -> Option<()> {
        let mut query = EventFilter {
            session_id: Some(session.id.clone()),
            since: Some(since),
            ascending: true,
            limit: TAIL_PAGE,
            ..Default::default()
        };
        // A reader that stalls must not keep the session's sandbox open.
        let session = Arc::downgrade(&{ session });
        feed.send(("ready", json!({}))).await.ok()?;
        loop {
            let has_ended = session.strong_count() == 0;
            let page = self.engine.events(&self.peer, query.clone()).await.ok()?;
            for stored in &page {
                let event = parse_event(stored).ok()?;
                let is_last = event["type"] == "session_destroyed";
                feed.send(("event", event)).await.ok().filter(|()| !is_last)?;
                query.after = stored.sequence;
            }
            if page.len() < TAIL_PAGE as usize {
                if has_ended {
                    return None;
                }
                tokio::time::sleep(TAIL_INTERVAL).await;
            }
        }
    }
}

fn session_request(arguments: &Arguments) -> Result<SessionRequest, Error> {
    if arguments.text("profile")?.is_some() {
        return Err(Error::Unsupported("this build has no mount profiles".to_owned()));
    }
    // Other unknown fields are ignored, but one of these misspelt would give a laxer session.
    const RESTRICTING: [&str; 2] = ["policy", "review"];
    for name in arguments.0.keys().filter(|name| !RESTRICTING.contains(&name.as_str())) {
        if agentsh_policy::correction(name, &RESTRICTING).is_some()
            || name.to_lowercase().starts_with("policy")
        {
            return Err(ValueError::unknown("field", name, &RESTRICTING).into());
        }
    }
    let given = |name| Ok::<_, Error>(arguments.text(name)?.unwrap_or_default().to_owned());
    let root = match (arguments.text("project_root")?, arguments.flag("detect_project_root")?) {
        (None, Some(false)) => "workspace",
        _ => "project_root",
    };
    Ok(SessionRequest {
        id: given("id")?,
        workspace: given("workspace")?.into_bytes(),
        policy: given("policy")?,
        environment: arguments.text("home")?.iter().map(|home| format!("HOME={home}").into_bytes()).collect(),
        real_paths: arguments.flag("real_paths")?.unwrap_or(false),
        project_root: given(root)?.into_bytes(),
        review: arguments.flag("review")?.unwrap_or(false),
        added_folders: added_folders(arguments)?,
    })
}

/// Changes the working folder and the variables, or nothing.
fn patch(session: &Session, Patch { cwd, env, unset }: Patch) -> Result<(), Error> {
    agentsh_policy::environment::check_names(&env)?;
    let directory = (!cwd.is_empty()).then(|| session.directory(cwd.as_bytes())).transpose()?;
    // The values may be secrets.
    let event = session
        .recorder
        .event(EventKind::SessionUpdated)
        .with("set", env.keys().cloned().collect::<Vec<_>>());
    session.recorder.record(event.with("unset", unset.clone()).with("cwd", cwd));
    let mut state = session.state.lock();
    if let Some(directory) = directory {
        state.directory = directory;
    }
    state.exported.extend(env.into_iter().map(|(name, value)| (name.into_bytes(), Some(value.into_bytes()))));
    state.exported.extend(unset.into_iter().map(|name| (name.into_bytes(), None)));
    Ok(())
}

fn event_query(arguments: &Arguments) -> Result<EventFilter, Error> {
    let given = |name| Ok::<_, Error>(arguments.text(name)?.map(str::to_owned));
    let time = |name| {
        let parsed = arguments.text(name)?.map(parse_time).transpose();
        parsed.map_err(|cause| Error::Invalid(format!("`{name}`: {cause}")))
    };
    Ok(EventFilter {
        session_id: given("session_id")?,
        command_id: given("command_id")?,
        types: arguments
            .text("type")?
            .iter()
            .flat_map(|list| list.split(','))
            .map(|it| it.trim().to_owned())
            .collect(),
        decision: given("decision")?.map(|word| word.to_lowercase()),
        since: time("since")?,
        until: time("until")?,
        path_like: given("path_like")?,
        domain_like: given("domain_like")?,
        text_like: given("text_like")?,
        limit: arguments.number("limit")?.unwrap_or(0),
        offset: arguments.number("offset")?.unwrap_or(0),
        ascending: match arguments.text("order")? {
            Some("asc") => true,
            Some("desc") | None => false,
            Some(_) => return Err(Error::Invalid("`order` must be asc or desc".to_owned())),
        },
        ..Default::default()
    })
}

fn parse_event(stored: &StoredEvent) -> Result<Value, Error> {
    serde_json::from_str(&stored.json)
        .map_err(Error::io(format!("read event {} of the audit log", stored.sequence)))
}

fn trash_entries(entries: Vec<Entry>) -> Reply {
    let describe = |it: Entry| json!({ "token": it.token.to_string(), "path": lossy(&it.path), "size": it.size, "kept_at": Event::time(it.kept_at), "command_id": it.command });
    Reply::List("entries", entries.into_iter().map(describe).collect())
}
