//! The typed gRPC service, made anew for each call so that it knows who is calling.

use std::pin::Pin;
use std::sync::Arc;

use agentsh_audit::EventFilter;
use agentsh_session::{Error, Peer, Session, blocking, workspace};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Code, Request, Response, Status, Streaming};

use crate::proto::sessions_server::Sessions;
use crate::proto::{self, Empty};
use crate::server::ApiCall;

type GrpcReply<T> = Result<Response<T>, Status>;

pub fn status(error: Error) -> Status {
    use Error::*;
    let code = match error {
        Load(_) | Invalid(_) | Value(_) | Oracle(_) => Code::InvalidArgument,
        NoSession(_) | NotFound(_) => Code::NotFound,
        Duplicate(_) => Code::AlreadyExists,
        TooManySessions(_) | TooLarge(_) => Code::ResourceExhausted,
        Forbidden(_) | Refused(_) => Code::PermissionDenied,
        Unauthenticated(_) => Code::Unauthenticated,
        Unsupported(_) | Conflict(_) | NotResumed { .. } => Code::FailedPrecondition,
        _ => Code::Internal,
    };
    Status::new(code, error.to_string())
}

fn reply<T>(outcome: Result<impl Into<T>, Error>) -> GrpcReply<T> {
    outcome.map(|value| Response::new(value.into())).map_err(status)
}

impl ApiCall {
    fn own_session(&self) -> Result<Arc<Session>, Error> {
        match &self.peer {
            Peer::Session(own, _) => self.engine.find(&self.peer, own),
            _ => Err(Error::Invalid("outside a session, `agentsh trash` needs no daemon".to_owned())),
        }
    }
}

#[tonic::async_trait]
impl Sessions for ApiCall {
    type ExecStream = Pin<Box<dyn Stream<Item = Result<proto::ExecOutput, Status>> + Send>>;

    async fn health(&self, _: Request<Empty>) -> GrpcReply<proto::HealthReply> {
        Ok(Response::new(proto::HealthReply { version: env!("CARGO_PKG_VERSION").to_owned() }))
    }

    async fn create_session(
        &self,
        request: Request<proto::CreateSessionRequest>,
    ) -> GrpcReply<proto::Session> {
        reply(self.engine.create(self.peer.user().map_err(status)?, request.into_inner().into()).await)
    }

    async fn list_sessions(&self, _: Request<Empty>) -> GrpcReply<proto::SessionList> {
        let all = self.describe_sessions().map_err(status)?.into_iter().map(proto::Session::from);
        let (expired, sessions) = all.partition(|it| it.state == "expired");
        Ok(Response::new(proto::SessionList { sessions, expired }))
    }

    async fn get_session(&self, request: Request<proto::SessionRef>) -> GrpcReply<proto::Session> {
        reply(self.describe_session(&request.get_ref().id).await)
    }

    async fn reload_session(&self, request: Request<proto::SessionRef>) -> GrpcReply<proto::Reloaded> {
        reply(self.engine.reload(&self.peer, &request.get_ref().id).await)
    }

    async fn select_session(&self, request: Request<proto::SessionRef>) -> GrpcReply<proto::Session> {
        reply(self.engine.select(&self.peer, &request.get_ref().id).await)
    }

    async fn destroy_session(&self, request: Request<proto::SessionRef>) -> GrpcReply<Empty> {
        reply(self.engine.destroy(&self.peer, &request.get_ref().id).await.map(|()| Empty {}))
    }

    async fn exec(&self, request: Request<Streaming<proto::ExecInput>>) -> GrpcReply<Self::ExecStream> {
        let mut inputs = request.into_inner();
        let Some(proto::exec_input::Input::Start(start)) =
            inputs.message().await?.and_then(|first| first.input)
        else {
            return Err(Status::invalid_argument("the first input must be a Start"));
        };
        let files = std::mem::take(&mut *self.connection.files.lock());
        let inputs = inputs.map_while(Result::ok).filter_map(proto::ExecInput::into_command_input);
        let outputs = ReceiverStream::new(self.launch(start.into(), files, Box::pin(inputs)));
        Ok(Response::new(Box::pin(outputs.map(|output| Ok(output.into())))))
    }

    async fn list_trash(&self, _: Request<Empty>) -> GrpcReply<proto::TrashList> {
        let session = self.own_session().map_err(status)?;
        reply(blocking(move || workspace::list_trash(&session)).await)
    }

    async fn restore_trash(&self, request: Request<proto::RestoreRequest>) -> GrpcReply<proto::TrashList> {
        let (session, request) = (self.own_session().map_err(status)?, request.into_inner());
        reply(blocking(move || workspace::restore(&session, &request.token, request.force)).await)
    }

    async fn kill(&self, request: Request<proto::KillRequest>) -> GrpcReply<Empty> {
        let proto::KillRequest { session_id, command_id } = request.get_ref();
        reply(self.engine.kill(&self.peer, session_id, command_id).map(|()| Empty {}))
    }

    async fn query_events(&self, request: Request<proto::EventQuery>) -> GrpcReply<proto::EventList> {
        let mut query = EventFilter::from(request.into_inner());
        let peer = match &self.peer {
            // Beside its refusals a session may know which policy it has, as `agentsh why` needs to.
            Peer::Session(own, _) if query.types == ["session_created"] => {
                (query.session_id, query.limit, query.ascending) = (Some(own.clone()), 1, false);
                query.offset = 0;
                Peer::User(self.own_session().map_err(status)?.owner.clone())
            }
            peer => peer.clone(),
        };
        let events = self.engine.events(&peer, query).await.map_err(status)?;
        Ok(Response::new(proto::EventList { events: events.into_iter().map(Into::into).collect() }))
    }
}
