//! Listing and answering the questions of `approve` rules.

use agentsh_session::approvals::{ApprovalReply, Pending};
use agentsh_session::{Error, Peer, Role};
use serde_json::Value;

use crate::access::PeerOrigin;
use crate::arguments::Arguments;
use crate::server::ApiCall;

const MAX_REASON_CHARS: usize = 500;

impl ApiCall {
    /// Those that this caller may answer, and the caller's user id.
    fn questions(&self) -> Result<(Vec<Pending>, u32), Error> {
        let user = self.peer.reader()?.uid;
        // The port is what an agent's own harness is given, so there it takes a key that says so.
        let is_on_socket = matches!(self.connection.origin, PeerOrigin::Known(_));
        if !is_on_socket && !matches!(self.peer, Peer::Keyed(_, Role::Approver | Role::Admin)) {
            return Err(Error::Refused("approvals need an approver's or an admin's API key".to_owned()));
        }
        let mut questions = self.engine.approval_queue().pending();
        questions.retain(|it| it.owner == user || self.peer.sees_all());
        Ok((questions, user))
    }

    pub fn list_approvals(&self) -> Result<Vec<Value>, Error> {
        Ok(self.questions()?.0.iter().map(Pending::to_json).collect())
    }

    pub fn resolve_approval(&self, arguments: &Arguments) -> Result<(), Error> {
        let ((questions, user), id) = (self.questions()?, arguments.required("id")?);
        let gone = || Error::NotFound(format!("approval not found: {id}"));
        let question = questions.iter().find(|it| it.id == id).ok_or_else(gone)?;
        let allow = match arguments.required("decision")?.to_lowercase().as_str() {
            "approve" | "allow" => true,
            "deny" => false,
            _ => return Err(Error::Invalid("`decision` must be approve, allow or deny".to_owned())),
        };
        // An approver's key is one that the operator has given out.
        if allow
            && question.is_operators
            && matches!(&self.peer, Peer::User(user) if user.uid == question.owner)
        {
            return Err(Error::Refused(format!(
                "rule {} is the operator's, so only root or the holder of an approver's key can approve this",
                question.rule
            )));
        }
        let for_session = match arguments.text("scope")? {
            None | Some("once") => false,
            Some("session") => true,
            Some(_) => return Err(Error::Invalid("`scope` must be once or session".to_owned())),
        };
        let reason = arguments.text("reason")?.unwrap_or_default();
        if reason.chars().count() > MAX_REASON_CHARS || reason.contains(char::is_control) {
            return Err(Error::Invalid(format!(
                "`reason` is one line of up to {MAX_REASON_CHARS} characters"
            )));
        }
        let resolution =
            ApprovalReply { allow, for_session, reason: reason.to_owned(), by: format!("uid {user}") };
        self.engine.approval_queue().resolve(question, &resolution).then_some(()).ok_or_else(gone)
    }
}
