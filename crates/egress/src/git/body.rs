//! Reads the beginning of a request's body on a thread that may block, and keeps it to be sent on.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http_body_util::{BodyExt, Either};
use hyper::body::{Frame, Incoming, SizeHint};
use tokio::runtime::Handle;
use tokio::time::timeout;

use crate::proxy::body::Body;

/// For each piece of the body.
const PATIENCE: Duration = Duration::from_secs(300);
/// Pieces are joined into blocks of about this size, so that tiny ones cost no more than their bytes.
const BLOCK: usize = 64 << 10;

pub struct BodyReader {
    runtime: Handle,
    rest: Incoming,
    held: VecDeque<Vec<u8>>,
    unread: Bytes,
    /// How many more bytes may be held.
    room: u64,
}

impl BodyReader {
    pub fn new(body: Incoming, room: u64) -> Self {
        Self { runtime: Handle::current(), rest: body, held: VecDeque::new(), unread: Bytes::new(), room }
    }

    /// The whole body, from its start.
    pub fn replay(self) -> Body {
        Either::Right(ReplayBody { held: self.held, rest: self.rest }.boxed_unsync())
    }

    pub async fn discard(self) {
        let mut rest = self.rest;
        drop(self.held);
        while let Ok(Some(Ok(_))) = timeout(PATIENCE, rest.frame()).await {}
    }
}

impl BufRead for BodyReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() {
            let frame = self.runtime.block_on(async { timeout(PATIENCE, self.rest.frame()).await })?;
            let Some(Ok(data)) = frame.transpose().map_err(io::Error::other)?.map(Frame::into_data) else {
                break;
            };
            self.room = self.room.checked_sub(data.len() as u64).ok_or(io::ErrorKind::FileTooLarge)?;
            match self.held.back_mut() {
                Some(block) if block.len() + data.len() <= BLOCK => block.extend_from_slice(&data),
                _ => self.held.push_back(data.to_vec()),
            }
            self.unread = data;
        }
        Ok(&self.unread)
    }

    fn consume(&mut self, amount: usize) {
        self.unread.advance(amount);
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

struct ReplayBody {
    held: VecDeque<Vec<u8>>,
    rest: Incoming,
}

impl hyper::body::Body for ReplayBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.held.pop_front() {
            Some(block) => Poll::Ready(Some(Ok(Frame::data(block.into())))),
            None => Pin::new(&mut self.rest).poll_frame(cx).map_err(io::Error::other),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let held = || self.held.iter().map(Vec::len).sum::<usize>() as u64;
        self.rest.size_hint().exact().map_or_else(SizeHint::new, |rest| SizeHint::with_exact(held() + rest))
    }
}
