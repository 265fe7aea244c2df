//! `agentsh.v1.Agentsh`: the REST calls as gRPC, with their JSON in `Struct` messages.

use std::pin::Pin;

use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde_json::{Map, Value, json};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status};

use crate::arguments::Arguments;
use crate::calls::{Operation, Reply};
use crate::proto::agentsh_server::Agentsh;
use crate::server::ApiCall;

type Items = Pin<Box<dyn Stream<Item = Result<Struct, Status>> + Send>>;

/// Anything but an object gives an empty message.
pub fn to_struct(object: Value) -> Struct {
    fn convert(value: Value) -> prost_types::Value {
        let kind = match value {
            Value::Null => Kind::NullValue(0),
            Value::Bool(flag) => Kind::BoolValue(flag),
            Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
            Value::String(text) => Kind::StringValue(text),
            Value::Array(items) => {
                Kind::ListValue(ListValue { values: items.into_iter().map(convert).collect() })
            }
            object @ Value::Object(_) => Kind::StructValue(to_struct(object)),
        };
        prost_types::Value { kind: Some(kind) }
    }
    let Value::Object(fields) = object else { return Struct::default() };
    Struct { fields: fields.into_iter().map(|(name, value)| (name, convert(value))).collect() }
}

pub fn from_struct(message: Struct) -> Map<String, Value> {
    fn convert(value: prost_types::Value) -> Value {
        match value.kind {
            None | Some(Kind::NullValue(_)) => Value::Null,
            Some(Kind::BoolValue(flag)) => flag.into(),
            Some(Kind::NumberValue(number)) if number == (number as i64) as f64 => (number as i64).into(),
            Some(Kind::NumberValue(number)) => number.into(),
            Some(Kind::StringValue(text)) => text.into(),
            Some(Kind::ListValue(list)) => list.values.into_iter().map(convert).collect(),
            Some(Kind::StructValue(object)) => from_struct(object).into(),
        }
    }
    message.fields.into_iter().map(|(name, value)| (name, convert(value))).collect()
}

impl ApiCall {
    async fn reply(&self, operation: Operation, request: Request<Struct>) -> Result<Reply, Status> {
        let mut fields = from_struct(request.into_inner());
        if matches!(operation, Operation::GetSession | Operation::DestroySession | Operation::PatchSession) {
            let id = fields.remove("id");
            fields.extend(id.map(|id| ("session_id".to_owned(), id)));
        }
        self.perform(operation, Arguments(fields)).await.map_err(crate::grpc::status)
    }

    async fn single(
        &self,
        operation: Operation,
        request: Request<Struct>,
    ) -> Result<Response<Struct>, Status> {
        Ok(Response::new(to_struct(match self.reply(operation, request).await? {
            Reply::Json(object) | Reply::Created(object) | Reply::Denied(object) => object,
            Reply::List(name, items) => json!({ name: items }),
            Reply::Nothing => json!({ "ok": true }),
            Reply::Stream(_) => return Err(Status::internal("this call answers with a stream")),
        })))
    }

    async fn many(&self, operation: Operation, request: Request<Struct>) -> Result<Response<Items>, Status> {
        let Reply::Stream(items) = self.reply(operation, request).await? else {
            return Err(Status::internal("this call does not answer with a stream"));
        };
        Ok(Response::new(Box::pin(ReceiverStream::new(items).map(|(kind, mut item)| {
            item["event"] = kind.into();
            Ok(to_struct(item))
        }))))
    }
}

macro_rules! service {
    ($($method:ident => $operation:ident,)*) => {
        #[tonic::async_trait]
        impl Agentsh for ApiCall {
            type ExecStreamStream = Items;
            type EventsTailStream = Items;

            async fn exec_stream(&self, request: Request<Struct>) -> Result<Response<Items>, Status> {
                self.many(Operation::ExecStream, request).await
            }

            async fn events_tail(&self, request: Request<Struct>) -> Result<Response<Items>, Status> {
                self.many(Operation::Tail, request).await
            }

            $(async fn $method(&self, request: Request<Struct>) -> Result<Response<Struct>, Status> {
                self.single(Operation::$operation, request).await
            })*
        }
    };
}

service! {
    create_session => CreateSession,
    list_sessions => ListSessions,
    get_session => GetSession,
    destroy_session => DestroySession,
    patch_session => PatchSession,
    exec => Exec,
    kill_command => Kill,
    query_events => History,
    search_events => Search,
    output_chunk => Output,
    list_approvals => ListApprovals,
    resolve_approval => ResolveApproval,
    policy_test => TestPolicy,
}
