//! The model gateway: what the proxy does to an agent's own requests to its model APIs.
//!
//! It adds the key, masks what the model would read, and restores the markers in the model's tool calls.
//! A request is read whole before any of it is sent. A reply is never held for longer than a marker takes.

mod api;
pub mod content;
mod events;
mod frames;
mod json;
mod literals;
pub mod masking;
pub mod mcp;
pub mod notes;
mod reply;
mod restore;

use std::sync::Arc;

use agentsh_policy::{Decision, Rule};
use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{
    ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, EXPECT, HeaderValue, TRANSFER_ENCODING, UPGRADE,
};
use hyper::{Request, Response, StatusCode};

pub use self::api::ModelApi;
use self::api::Purpose;
use self::content::{Coding, Unreadable};
use self::json::Json;
use self::masking::Masker;
use self::mcp::{Calls, ToolJudge};
use crate::agent::{Agent, ModelCall, ModelKey, ModelUrl};
use crate::credentials::replace;
use crate::listeners::Flow;
use crate::proxy::body::{self, Body};
use crate::proxy::plan::{DialError, Plan};
use crate::proxy::{scrub, services};

pub const UNREADABLE: &str = "model-request-unreadable";
/// A larger or a compressed body is masked on a thread of its own, so that other connections go on.
const MAX_INLINE: usize = 1 << 20;
const MAX_MODEL_NAME: usize = 200;

/// One request of an agent to one of its endpoints.
pub struct Exchange {
    agent: Arc<Agent>,
    pub api: ModelApi,
    /// The endpoints that the request lies beneath. Only their keys are added.
    endpoints: Vec<ModelUrl>,
    /// `None` until the body has been read, and if there is none.
    entry: Option<CallLog>,
    /// `None` until then too, and if there are no MCP rules.
    judge: Option<ToolJudge>,
}

/// A call's entry in the log. It is written when it is dropped at the latest.
struct CallLog {
    agent: Arc<Agent>,
    call: ModelCall,
    is_due: bool,
}

impl CallLog {
    fn write(&mut self) {
        if std::mem::take(&mut self.is_due) {
            (self.agent.config.log)(&self.call);
        }
    }
}

impl Drop for CallLog {
    fn drop(&mut self) {
        self.write();
    }
}

struct MaskedBody {
    /// `None` if the body goes as it came.
    body: Option<Vec<u8>>,
    model: Option<String>,
    count: u64,
    judge: Option<ToolJudge>,
}

impl Exchange {
    /// `None` for a request that is not the gateway's.
    pub fn of(caller: &Flow, plan: &Plan, secure: bool, request: &Request<Incoming>) -> Option<Self> {
        let (host, port) = (&plan.target.host, plan.target.port);
        let agent = caller.agent_at(host, port)?;
        let path = agentsh_policy::network::Request::normalize(request.uri().path());
        let is_beneath = |base: &str| agentsh_base::path::is_within(path.as_bytes(), base);
        let covering =
            agent.endpoints_at(host, port).filter(|it| it.secure == secure && is_beneath(&it.base));
        let (endpoints, api): (Vec<_>, _) =
            (covering.cloned().collect(), ModelApi::of(&path, request.headers()));
        // A login is refreshed at a token endpoint, with the refresh token in the body.
        let is_ours = api.purpose != Purpose::Unknown || !(endpoints.is_empty() || path.ends_with("/token"));
        is_ours.then(|| Self { agent: Arc::clone(agent), api, endpoints, entry: None, judge: None })
    }

    /// The gateway reads no WebSocket frames. On this status, clients go back to HTTP.
    pub fn declined_upgrade(&self, request: &Request<Incoming>) -> Option<Response<Body>> {
        let message = "agentsh: the model gateway takes HTTP requests, and no WebSocket";
        let mut offered = request.headers().get_all(UPGRADE).iter();
        let is_websocket = offered.any(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"));
        is_websocket.then(|| self.api.error(StatusCode::UPGRADE_REQUIRED, message))
    }

    /// The request as it may be sent.
    pub async fn request(
        &mut self,
        request: Request<Body>,
        caller: &Flow,
        plan: &Plan,
    ) -> Result<Request<Body>, DialError> {
        let refuse = |cause: Unreadable| {
            let message = format!("The request cannot be searched for secrets, so it was not sent: {cause}.");
            plan.refuse(caller, Rule::built_in(UNREADABLE, Decision::Deny, &message))
        };
        let (mut head, incoming) = request.into_parts();
        let mut bytes = content::read(incoming).await.map_err(refuse)?;
        if !bytes.is_empty() {
            let coding = Coding::of(&head.headers).map_err(refuse)?;
            let (agent, purpose, sent) = (Arc::clone(&self.agent), self.api.purpose, bytes.clone());
            let judge = ToolJudge::new(&self.agent, &caller.observer);
            // Pins are read from the disk.
            let is_quick = coding == Coding::Identity && bytes.len() <= MAX_INLINE && judge.is_none();
            let work = move || mask(&agent, purpose, &coding.decode(&sent)?, judge);
            let masked = if is_quick {
                work()
            } else {
                tokio::task::spawn_blocking(work).await.map_err(DialError::other)?
            };
            let MaskedBody { body, model, count, judge } = masked.map_err(refuse)?;
            self.judge = judge;
            if let Some(body) = body {
                bytes = body.into();
                head.headers.remove(CONTENT_ENCODING);
            }
            head.headers.insert(CONTENT_LENGTH, bytes.len().into());
            head.headers.remove(TRANSFER_ENCODING);
            let model = model.or_else(|| api::model_in(head.uri.path()).map(str::to_owned));
            let is_due = model.is_some() || purpose != Purpose::Unknown;
            let (api, host) = (self.api.name, plan.target.host.to_string());
            let call = ModelCall { api, host, model, masked: count, ..ModelCall::default() };
            self.entry = Some(CallLog { agent: Arc::clone(&self.agent), call, is_due });
        }
        head.headers.remove(EXPECT);
        head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let mut request = Request::from_parts(head, body::whole(bytes));
        let keys = self.agent.config.keys.iter();
        for key in keys.filter(|key| key.endpoints.iter().any(|endpoint| self.endpoints.contains(endpoint))) {
            add_key(key, &mut request).map_err(DialError::other)?;
        }
        Ok(request)
    }

    pub fn reply(self, response: Response<Body>) -> Result<Response<Body>, DialError> {
        let status = response.status();
        let entry = self.entry.map(|mut entry| {
            entry.call.status = Some(status.as_u16());
            entry
        });
        let mut response =
            scrub::reply(response, Arc::clone(&self.agent.masks)).map_err(DialError::Unreachable)?;
        let Some(entry) = entry.filter(|_| status == StatusCode::OK) else { return Ok(response) };
        response.headers_mut().remove(CONTENT_LENGTH);
        let response = response.map(|inner| body::filtered(inner, reply::ModelReply::new(entry)));
        Ok(match self.judge {
            Some(judge) => response.map(|inner| body::filtered(inner, Calls::new(judge))),
            None => response,
        })
    }
}

fn mask(
    agent: &Agent,
    purpose: Purpose,
    text: &Bytes,
    mut judge: Option<ToolJudge>,
) -> Result<MaskedBody, Unreadable> {
    let edits = match &mut judge {
        Some(judge) => judge.request(Json::parse(text)?.root()),
        None => Vec::new(),
    };
    let filtered = (!edits.is_empty()).then(|| json::apply(text, edits));
    let text = filtered.as_deref().unwrap_or(text);
    let json = Json::parse(text)?;
    (agent.config.before_request)();
    let (root, mut masker) = (json.root(), Masker::new(&agent.config.secrets, agent.restored()));
    let mut edits = masker.request(root);
    let results = notes::tool_results(root);
    results.iter().for_each(|result| agent.learn_literal_markers(result.node.raw()));
    edits.extend(
        agent.notes.lock().edits(
            &results,
            purpose == Purpose::Generate || !results.is_empty() && purpose == Purpose::Unknown,
        ),
    );
    let model: String = root.get("model").text().chars().take(MAX_MODEL_NAME).collect();
    let masked = (!edits.is_empty()).then(|| json::apply(text, edits));
    Ok(MaskedBody {
        body: masked.or(filtered),
        judge,
        model: (!model.is_empty()).then_some(model),
        count: masker.count,
    })
}

/// Never in the body, where the model would read it.
fn add_key(key: &ModelKey, request: &mut Request<Body>) -> Result<(), hyper::http::Error> {
    let (placeholder, value) = (key.placeholder.as_bytes(), key.value.trim_ascii());
    let has_placeholder =
        |text: &[u8]| !placeholder.is_empty() && memchr::memmem::find(text, placeholder).is_some();
    for header in request.headers_mut().values_mut().filter(|header| has_placeholder(header.as_bytes())) {
        *header = HeaderValue::from_bytes(&replace(header.as_bytes(), placeholder, value))?;
        header.set_sensitive(true);
    }
    if let Some(query) = request.uri().query().filter(|query| has_placeholder(query.as_bytes())) {
        let value = percent_encoding::percent_encode(value, RESERVED).to_string();
        let query = replace(query.as_bytes(), placeholder, value.as_bytes());
        services::set_path_and_query(request, &[request.uri().path().as_bytes(), b"?", &query].concat())?;
    }
    Ok(())
}

const RESERVED: &percent_encoding::AsciiSet =
    &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
