//! Bodies of requests and replies, passed on as they come or through a filter.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Response, StatusCode};

pub type Body = Either<Incoming, UnsyncBoxBody<Bytes, io::Error>>;

pub fn unchanged(body: Incoming) -> Body {
    Either::Left(body)
}

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Either::Right(Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync())
}

/// A reply of our own.
pub fn reply(status: StatusCode, kind: &'static str, bytes: impl Into<Bytes>) -> Response<Body> {
    let mut reply = Response::new(whole(bytes));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    reply
}

/// An error from `filter` breaks the body off, so that its receiver does not take it for whole.
pub fn filtered(inner: impl BodySource, filter: impl BodyFilter) -> Body {
    let body =
        FilteredBody { inner, filter, pending: Bytes::new(), trailers: None, state: BodyState::Reading };
    Either::Right(body.boxed_unsync())
}

pub trait BodySource:
    hyper::body::Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>>
    + Send
    + Unpin
    + 'static
{
}

impl BodySource for Incoming {}

impl BodySource for Body {}

pub trait BodyFilter: Send + Unpin + 'static {
    /// Takes some of `input`, and adds what may pass to `output`.
    fn push(&mut self, input: &mut Bytes, output: &mut Vec<u8>) -> io::Result<()>;
    fn finish(&mut self, output: &mut Vec<u8>, trailers: Option<&mut HeaderMap>) -> io::Result<()>;
}

#[derive(PartialEq, Eq)]
enum BodyState {
    Reading,
    Drained,
    Finished,
}

struct FilteredBody<B, F> {
    inner: B,
    filter: F,
    pending: Bytes,
    trailers: Option<HeaderMap>,
    state: BodyState,
}

impl<B: BodySource, F: BodyFilter> hyper::body::Body for FilteredBody<B, F> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { inner, filter, pending, trailers, state } = self.get_mut();
        let mut output = Vec::new();
        while output.is_empty() {
            if *state == BodyState::Finished {
                return Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(trailers))));
            }
            if pending.is_empty() {
                let frame =
                    ready!(Pin::new(&mut *inner).poll_frame(cx)).transpose().map_err(io::Error::other)?;
                match frame.map(Frame::into_data) {
                    Some(Ok(data)) => *pending = data,
                    Some(Err(last)) => (*trailers, *state) = (last.into_trailers().ok(), BodyState::Drained),
                    None => *state = BodyState::Drained,
                }
            }
            if !pending.is_empty() {
                filter.push(pending, &mut output)?;
            }
            // A body of known length is not asked for more once it has given that much.
            if pending.is_empty() && (*state == BodyState::Drained || inner.is_end_stream()) {
                *state = BodyState::Finished;
                filter.finish(&mut output, trailers.as_mut())?;
            }
        }
        Poll::Ready(Some(Ok(Frame::data(output.into()))))
    }
}
