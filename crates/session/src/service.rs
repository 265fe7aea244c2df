//! The typed gRPC service, made anew for each call so that it knows who is calling.

use std::sync::Arc;

use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::api::Call;
use crate::engine::Peer;
use crate::proto::sessions_server::Sessions;
use crate::proto::{self, Empty};
use crate::session::Session;
use crate::{Error, workspace};

type Reply<T> = Result<Response<T>, Status>;

impl Call {
    fn own_session(&self) -> Result<Arc<Session>, Error> {
        match &self.peer {
            Peer::Session(own, _) => self.engine.find(&self.peer, own),
            _ => Err(Error::Invalid("outside a session, `agentsh trash` needs no daemon".to_owned())),
        }
    }
}

#[tonic::async_trait]
impl Sessions for Call {
    type ExecStream = ReceiverStream<Result<proto::ExecOutput, Status>>;

    async fn health(&self, _: Request<Empty>) -> Reply<proto::HealthReply> {
        Ok(Response::new(proto::HealthReply { version: env!("CARGO_PKG_VERSION").to_owned() }))
    }

    async fn create_session(&self, request: Request<proto::CreateSessionRequest>) -> Reply<proto::Session> {
        Ok(Response::new(self.engine.create(self.peer.user()?, request.into_inner()).await?))
    }

    async fn list_sessions(&self, _: Request<Empty>) -> Reply<proto::SessionList> {
        Ok(Response::new(self.describe_sessions()?))
    }

    async fn get_session(&self, request: Request<proto::SessionRef>) -> Reply<proto::Session> {
        Ok(Response::new(self.describe_session(&request.get_ref().id).await?))
    }

    async fn reload_session(&self, request: Request<proto::SessionRef>) -> Reply<proto::Reloaded> {
        Ok(Response::new(self.engine.reload(&self.peer, &request.get_ref().id).await?))
    }

    async fn select_session(&self, request: Request<proto::SessionRef>) -> Reply<proto::Session> {
        Ok(Response::new(self.engine.select(&self.peer, &request.get_ref().id).await?))
    }

    async fn destroy_session(&self, request: Request<proto::SessionRef>) -> Reply<Empty> {
        self.engine.destroy(&self.peer, &request.get_ref().id).await?;
        Ok(Response::new(Empty {}))
    }

    async fn exec(&self, request: Request<Streaming<proto::ExecInput>>) -> Reply<Self::ExecStream> {
        let mut inputs = request.into_inner();
        let Some(proto::exec_input::Input::Start(start)) =
            inputs.message().await?.and_then(|first| first.input)
        else {
            return Err(Status::invalid_argument("the first input must be a Start"));
        };
        let files = std::mem::take(&mut *self.connection.files.lock());
        Ok(Response::new(ReceiverStream::new(self.launch(start, files, Box::pin(inputs)))))
    }

    async fn list_trash(&self, _: Request<Empty>) -> Reply<proto::TrashList> {
        let session = self.own_session()?;
        let listing = tokio::task::spawn_blocking(move || workspace::list_trash(&session));
        Ok(Response::new(listing.await.map_err(Error::io("read the trash"))??))
    }

    async fn restore_trash(&self, request: Request<proto::RestoreRequest>) -> Reply<proto::TrashList> {
        let session = self.own_session()?;
        let restoring = tokio::task::spawn_blocking(move || workspace::restore(&session, request.get_ref()));
        Ok(Response::new(restoring.await.map_err(Error::io("restore from the trash"))??))
    }

    async fn kill(&self, request: Request<proto::KillRequest>) -> Reply<Empty> {
        self.engine.kill(&self.peer, &request.get_ref().session_id, &request.get_ref().command_id)?;
        Ok(Response::new(Empty {}))
    }

    async fn query_events(&self, request: Request<proto::EventQuery>) -> Reply<proto::EventList> {
        let mut query = request.into_inner();
        let peer = match &self.peer {
            // Beside its refusals a session may know which policy it has, as `agentsh why` needs to.
            Peer::Session(own, _) if query.types == ["session_created"] => {
                (query.session_id, query.limit, query.ascending) = (Some(own.clone()), 1, false);
                query.offset = 0;
                Peer::User(self.own_session()?.owner.clone())
            }
            peer => peer.clone(),
        };
        Ok(Response::new(proto::EventList { events: self.engine.events(&peer, query).await? }))
    }
}
