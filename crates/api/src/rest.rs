//! The REST routes.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::LazyLock;

use agentsh_session::Error;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Path, Query, Request, WebSocketUpgrade};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use axum::{Extension, Router};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::StatusCode;
use hyper::body::{Body as _, Incoming};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::http::request::Parts;
use serde_json::{Map, Value, json};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tower::ServiceExt;

use crate::arguments::Arguments;
use crate::calls::{Operation, Reply};
use crate::server::ApiCall;

const JSON: &str = "application/json";
const OPENAPI: &str = include_str!("../../../proto/openapi.json");

#[derive(Clone, Copy)]
enum Handler {
    Json(Operation),
    Download,
    Upload,
    Terminal,
    Description,
}

#[rustfmt::skip]
const ROUTES: [(MethodFilter, &str, Handler); 25] = {
    use self::Handler::{Description, Download, Json, Terminal, Upload};
    use crate::calls::Operation::*;
    [
        (MethodFilter::POST, "/api/v1/sessions", Json(CreateSession)),
        (MethodFilter::GET, "/api/v1/sessions", Json(ListSessions)),
        (MethodFilter::GET, "/api/v1/sessions/{session_id}", Json(GetSession)),
        (MethodFilter::PATCH, "/api/v1/sessions/{session_id}", Json(PatchSession)),
        (MethodFilter::DELETE, "/api/v1/sessions/{session_id}", Json(DestroySession)),
        (MethodFilter::POST, "/api/v1/sessions/{session_id}/reload", Json(ReloadSession)),
        (MethodFilter::POST, "/api/v1/sessions/{session_id}/exec", Json(Exec)),
        (MethodFilter::POST, "/api/v1/sessions/{session_id}/exec/stream", Json(ExecStream)),
        (MethodFilter::GET, "/api/v1/sessions/{session_id}/pty", Terminal),
        (MethodFilter::POST, "/api/v1/sessions/{session_id}/kill/{command_id}", Json(Kill)),
        (MethodFilter::GET, "/api/v1/sessions/{session_id}/output/{command_id}", Json(Output)),
        (MethodFilter::GET, "/api/v1/sessions/{session_id}/events", Json(Tail)),
        (MethodFilter::GET, "/api/v1/sessions/{session_id}/history", Json(History)),
        (MethodFilter::GET, "/api/v1/sessions/{session_id}/files", Download),
        (MethodFilter::PUT, "/api/v1/sessions/{session_id}/files", Upload),
        (MethodFilter::GET, "/api/v1/sessions/{session_id}/trash", Json(ListTrash)),
        (MethodFilter::POST, "/api/v1/sessions/{session_id}/trash/{token}/restore", Json(RestoreTrash)),
        (MethodFilter::PUT, "/api/v1/sessions/{session_id}/trace-context", Json(SetTrace)),
        // Where the SDKs look for it.
        (MethodFilter::PUT, "/sessions/{session_id}/trace-context", Json(SetTrace)),
        (MethodFilter::POST, "/api/v1/events", Json(Report)),
        (MethodFilter::GET, "/api/v1/events/search", Json(Search)),
        (MethodFilter::GET, "/api/v1/approvals", Json(ListApprovals)),
        (MethodFilter::POST, "/api/v1/approvals/{id}", Json(ResolveApproval)),
        (MethodFilter::POST, "/api/v1/policy/test", Json(TestPolicy)),
        (MethodFilter::GET, "/api/v1/openapi.json", Description),
    ]
};

static ROUTER: LazyLock<Router> = LazyLock::new(|| {
    let router = ROUTES.into_iter().fold(Router::new(), |router, (method, path, handler)| {
        let serve =
            async move |Extension(call), request| handle(call, handler, request).await.map_err(refusal);
        router.route(path, on(method, serve))
    });
    router
        .fallback(async || failure(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async || {
            failure(StatusCode::METHOD_NOT_ALLOWED, "this route has no such method")
        })
});

pub async fn answer(call: ApiCall, mut request: hyper::Request<Incoming>) -> Response {
    request.extensions_mut().insert(call);
    let Ok(mut response) = ROUTER.clone().oneshot(request).await;
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn json(status: StatusCode, value: &Value) -> Response {
    (status, [(CONTENT_TYPE, JSON)], format!("{value}\n")).into_response()
}

fn failure(status: StatusCode, cause: impl ToString) -> Response {
    json(status, &json!({ "error": cause.to_string() }))
}

pub fn refusal(error: Error) -> Response {
    use Error::*;
    let status = match error {
        Load(_) | Invalid(_) | Value(_) | Oracle(_) | Unsupported(_) => StatusCode::BAD_REQUEST,
        Unauthenticated(_) => StatusCode::UNAUTHORIZED,
        Forbidden(_) | Refused(_) => StatusCode::FORBIDDEN,
        NoSession(_) | NotFound(_) => StatusCode::NOT_FOUND,
        Duplicate(_) | Conflict(_) | NotResumed { .. } => StatusCode::CONFLICT,
        TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
        TooManySessions(_) => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    failure(status, error)
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        match self {
            Self::Json(value) => json(StatusCode::OK, &value),
            Self::Created(value) => json(StatusCode::CREATED, &value),
            Self::Denied(value) => json(StatusCode::FORBIDDEN, &value),
            Self::List(_, items) => json(StatusCode::OK, &items.into()),
            Self::Nothing => StatusCode::NO_CONTENT.into_response(),
            Self::Stream(items) => {
                let events = ReceiverStream::new(items).map(|(kind, item)| {
                    let name = if kind == "event" { String::new() } else { format!("event: {kind}\n") };
                    Ok::<_, Infallible>(format!("{name}data: {item}\n\n"))
                });
                ([(CONTENT_TYPE, "text/event-stream")], Body::from_stream(events)).into_response()
            }
        }
    }
}

async fn handle(call: ApiCall, handler: Handler, request: Request) -> Result<Response, Error> {
    let (mut head, body) = request.into_parts();
    let mut arguments = from_address(&mut head).await?;
    let Ok(body) = tokio::time::timeout(call.engine.config.api.read_timeout, read(&call, body)).await else {
        return Ok(failure(StatusCode::REQUEST_TIMEOUT, "the request did not arrive in time"));
    };
    let body = body?;
    if matches!(handler, Handler::Download | Handler::Upload | Handler::Terminal) {
        call.wake(&arguments).await?;
    }
    Ok(match handler {
        Handler::Json(_) if !body.is_empty() && !is_json(&head) => {
            // A page can have any other kind sent without asking us first.
            failure(StatusCode::UNSUPPORTED_MEDIA_TYPE, format!("send the body with `Content-Type: {JSON}`"))
        }
        Handler::Json(operation) => {
            if !body.is_empty() {
                let mut fields: Map<String, Value> = serde_json::from_slice(&body)
                    .map_err(|cause| Error::Invalid(format!("the body is not a JSON object: {cause}")))?;
                fields.append(&mut arguments.0);
                arguments.0 = fields;
            }
            call.perform(operation, arguments).await?.into_response()
        }
        Handler::Download => {
            let (content, is_redacted) = call.download(&arguments).await?;
            let redacted = [("x-agentsh-redacted", is_redacted.to_string())];
            ([(CONTENT_TYPE, "application/octet-stream")], redacted, content).into_response()
        }
        Handler::Upload => json(StatusCode::OK, &call.upload(&arguments, body.into()).await?),
        Handler::Terminal => {
            call.peer.may_act()?;
            let session_id = call.session(&arguments)?.id.clone();
            let upgrade = WebSocketUpgrade::from_request_parts(&mut head, &()).await;
            let upgrade = upgrade.map_err(|cause| Error::Invalid(cause.body_text()))?;
            let limit = call.engine.config.api.max_request_bytes;
            upgrade
                .max_message_size(limit)
                .max_frame_size(limit)
                .on_upgrade(|socket| call.terminal(session_id, socket))
        }
        Handler::Description => {
            call.peer.reader()?;
            ([(CONTENT_TYPE, JSON)], OPENAPI).into_response()
        }
    })
}

/// The path outranks the query.
async fn from_address(head: &mut Parts) -> Result<Arguments, Error> {
    type Fields = HashMap<String, String>;
    let Query(query) =
        Query::<Fields>::try_from_uri(&head.uri).map_err(|cause| Error::Invalid(cause.body_text()))?;
    let Path(path) = Path::<Fields>::from_request_parts(head, &())
        .await
        .map_err(|cause| Error::Invalid(cause.body_text()))?;
    Ok(Arguments(query.into_iter().chain(path).map(|(name, value)| (name, value.into())).collect()))
}

fn is_json(head: &Parts) -> bool {
    let kind = head.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()?.split(';').next());
    kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case(JSON))
}

async fn read(call: &ApiCall, body: Body) -> Result<Bytes, Error> {
    let limit = call.engine.config.api.max_request_bytes;
    let too_large =
        || Error::TooLarge(format!("the request is over server.http.max_request_size, {limit} bytes"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    match Limited::new(body, limit).collect().await {
        Ok(whole) => Ok(whole.to_bytes()),
        Err(cause) if cause.is::<LengthLimitError>() => Err(too_large()),
        Err(cause) => Err(Error::Invalid(format!("cannot read the request: {cause}"))),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_openapi_document_has_exactly_the_routes() {
        let names = [
            (MethodFilter::GET, "get"),
            (MethodFilter::POST, "post"),
            (MethodFilter::PUT, "put"),
            (MethodFilter::PATCH, "patch"),
            (MethodFilter::DELETE, "delete"),
        ];
        let name = |method| names.iter().find(|(known, _)| *known == method).unwrap().1;
        let mut served: BTreeSet<_> = ROUTES.iter().map(|&(method, path, _)| (path, name(method))).collect();
        let config = agentsh_session::config::Config::default().api;
        let probes = [config.health_path, config.readiness_path, config.metrics_path.unwrap()];
        served.extend(probes.iter().map(|path| (path.as_str(), "get")));

        let document: Value = serde_json::from_str(OPENAPI).unwrap();
        let mut described = BTreeSet::new();
        for (path, methods) in document["paths"].as_object().unwrap() {
            for (method, operation) in methods.as_object().unwrap() {
                described.insert((path.as_str(), method.as_str()));
                for name in path.split('{').filter_map(|part| Some(part.split_once('}')?.0)) {
                    let reference = json!({ "$ref": format!("#/components/parameters/{name}") });
                    assert!(
                        operation["parameters"].as_array().unwrap().contains(&reference),
                        "{path}: {name}"
                    );
                }
            }
        }
        assert_eq!(described, served);
        for reference in OPENAPI.split("\"#").skip(1).map(|rest| rest.split('"').next().unwrap()) {
            assert!(document.pointer(reference).is_some(), "{reference}");
        }
    }
}
