//! One streaming gRPC call over HTTP/2, on a connection of its own.
//!
//! Replies' headers are never decoded: the daemon puts every outcome, errors too, in the stream's
//! last message.

use alloc::vec::Vec;

use crate::sys::{
    Fd, {self},
};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const WINDOW_UPDATE: u8 = 8;
/// END_STREAM on data and headers, ACK on settings and pings.
const END_OR_ACK: u8 = 1;
const END_HEADERS: u8 = 4;

const STREAM: u32 = 1;
/// HTTP/2's default, which holds in both directions since we ask for no other.
const MAX_FRAME: usize = 16_384;
const MAX_MESSAGE: usize = 16 << 20;
const FIRST_WINDOW: i64 = 65_535;
const MAX_WINDOW: u32 = 0x7fff_ffff;
const SETTING_WINDOW: [u8; 2] = [0, 4];

/// The connection has closed or failed. If the server went past a limit, this says which.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Closed(pub Option<&'static str>);

pub struct Call {
    pub socket: Fd,
    /// Frames that are ready to go.
    outgoing: Vec<u8>,
    /// Message bytes that wait for the server to have room.
    unsent: Vec<u8>,
    connection_window: i64,
    stream_window: i64,
    initial_window: i64,
    /// Bytes of frames, and then of messages, that are not yet whole.
    frames: Vec<u8>,
    messages: Vec<u8>,
    /// Why nothing more is read. The messages that came before still count.
    ended: Option<Closed>,
    is_pinged: bool,
}

impl Call {
    pub fn new(socket: Fd, path: &str) -> Self {
        let mut call = Self {
            socket,
            outgoing: b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
            unsent: Vec::new(),
            connection_window: FIRST_WINDOW,
            stream_window: FIRST_WINDOW,
            initial_window: FIRST_WINDOW,
            frames: Vec::new(),
            messages: Vec::new(),
            ended: None,
            is_pinged: false,
        };
        // Output does not come this way, so the largest window is never used up.
        frame(&mut call.outgoing, SETTINGS, 0, 0, &[&SETTING_WINDOW[..], &MAX_WINDOW.to_be_bytes()].concat());
        frame(&mut call.outgoing, WINDOW_UPDATE, 0, 0, &(MAX_WINDOW - FIRST_WINDOW as u32).to_be_bytes());
        let headers = [
            (":method", "POST"),
            (":scheme", "http"),
            (":authority", "localhost"),
            (":path", path),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
        ];
        // HPACK's plainest form: a literal name and value, each shorter than 127 bytes.
        let literal = |(name, value): (&str, &str)| {
            [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
        };
        frame(&mut call.outgoing, HEADERS, END_HEADERS, STREAM, &headers.map(literal).concat());
        call
    }

    pub fn send(&mut self, message: &[u8], files: &[Fd]) -> Result<(), Closed> {
        self.unsent.push(0);
        self.unsent.extend((message.len() as u32).to_be_bytes());
        self.unsent.extend(message);
        self.flush(files)
    }

    /// Sends what opens the call, to which the server answers at once.
    pub fn greet(&mut self) -> Result<(), Closed> {
        self.flush(&[])
    }

    /// Asks the server for a sign of life.
    pub fn ping(&mut self) -> Result<(), Closed> {
        frame(&mut self.outgoing, PING, 0, 0, &[0; 8]);
        self.flush(&[])
    }

    fn flush(&mut self, mut files: &[Fd]) -> Result<(), Closed> {
        let allowed = self.connection_window.min(self.stream_window).clamp(0, self.unsent.len() as i64);
        for chunk in self.unsent[..allowed as usize].chunks(MAX_FRAME) {
            frame(&mut self.outgoing, DATA, 0, STREAM, chunk);
        }
        self.unsent.drain(..allowed as usize);
        self.connection_window -= allowed;
        self.stream_window -= allowed;
        while !self.outgoing.is_empty() {
            let sent = sys::send(self.socket, &self.outgoing, core::mem::take(&mut files))
                .map_err(|_| Closed(None))?;
            self.outgoing.drain(..sent);
        }
        Ok(())
    }

    /// Takes in what has arrived. Call it when the socket is readable.
    pub fn receive(&mut self) -> Result<(), Closed> {
        let mut chunk = [0; 4096];
        let count = sys::read(self.socket, &mut chunk).ok().filter(|&count| count > 0).ok_or(Closed(None))?;
        self.take_in(&chunk[..count]);
        // Acknowledgements wait for other traffic, which a short command never has. A failure
        // here shows as the end of the connection, after the messages that came before it.
        if core::mem::take(&mut self.is_pinged) || !self.unsent.is_empty() || self.outgoing.len() > MAX_FRAME
        {
            let _ = self.flush(&[]);
        }
        Ok(())
    }

    /// Takes in the server's next bytes. It does no I/O.
    pub fn take_in(&mut self, bytes: &[u8]) {
        let mut frames = core::mem::take(&mut self.frames);
        frames.extend(bytes);
        while self.ended.is_none()
            && let [a, b, c, kind, flags, _, _, _, stream, ref rest @ ..] = *frames.as_slice()
        {
            let length = u32::from_be_bytes([0, a, b, c]) as usize;
            if length > MAX_FRAME {
                self.ended = Some(Closed(Some("the daemon sent a frame larger than 16 KiB")));
                break;
            }
            let Some(payload) = rest.get(..length) else { break };
            self.handle(kind, flags, stream.into(), payload);
            frames.drain(..9 + length);
        }
        self.frames = frames;
    }

    fn handle(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        let number = |bytes: &[u8]| {
            bytes.first_chunk().map_or(0, |&word| i64::from(u32::from_be_bytes(word) & MAX_WINDOW))
        };
        let flagged = flags & END_OR_ACK != 0;
        match kind {
            DATA | HEADERS => {
                self.messages.extend(if kind == DATA { payload } else { &[] });
                self.ended = flagged.then_some(Closed(None));
            }
            RESET => self.ended = Some(Closed(None)),
            SETTINGS if !flagged => {
                for window in
                    payload.chunks(6).filter_map(|setting| setting.strip_prefix(&SETTING_WINDOW)).map(number)
                {
                    self.stream_window += window - core::mem::replace(&mut self.initial_window, window);
                }
                frame(&mut self.outgoing, SETTINGS, END_OR_ACK, 0, &[]);
            }
            PING if !flagged => {
                frame(&mut self.outgoing, PING, END_OR_ACK, 0, payload);
                self.is_pinged = true;
            }
            WINDOW_UPDATE if stream == 0 => self.connection_window += number(payload),
            WINDOW_UPDATE => self.stream_window += number(payload),
            _ => {}
        }
    }

    /// The next whole message that has arrived.
    pub fn message(&mut self) -> Result<Option<Vec<u8>>, Closed> {
        if let [_, a, b, c, d, ref rest @ ..] = *self.messages.as_slice() {
            let length = u32::from_be_bytes([a, b, c, d]) as usize;
            if length > MAX_MESSAGE {
                return Err(Closed(Some("the daemon sent a message larger than 16 MiB")));
            }
            if let Some(message) = rest.get(..length).map(<[u8]>::to_vec) {
                self.messages.drain(..5 + length);
                return Ok(Some(message));
            }
        }
        self.ended.map_or(Ok(None), Err)
    }
}

fn frame(outgoing: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    outgoing.extend(&(payload.len() as u32).to_be_bytes()[1..]);
    outgoing.extend([kind, flags]);
    outgoing.extend(stream.to_be_bytes());
    outgoing.extend(payload);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn data(payload: &[u8], size: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        payload.chunks(size).for_each(|chunk| frame(&mut bytes, DATA, 0, STREAM, chunk));
        bytes
    }

    fn prefixed(message: &[u8]) -> Vec<u8> {
        [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
    }

    fn first(bytes: &[u8]) -> Result<Option<usize>, Closed> {
        let mut call = Call::new(-1, "/");
        bytes.chunks(4096).for_each(|chunk| call.take_in(chunk));
        call.message().map(|message| message.map(|it| it.len()))
    }

    #[test]
    fn a_frame_past_the_limit_is_refused_at_its_header() {
        let message = prefixed(&[7; 20_000]);
        assert_eq!(first(&data(&message, MAX_FRAME)), Ok(Some(20_000)));
        let refusal = first(&data(&message, MAX_FRAME + 1)[..9]);
        assert_eq!(refusal, Err(Closed(Some("the daemon sent a frame larger than 16 KiB"))));
    }

    #[test]
    fn a_message_past_the_limit_is_refused_at_its_header() {
        assert_eq!(first(&data(&prefixed(&vec![7; MAX_MESSAGE]), MAX_FRAME)), Ok(Some(MAX_MESSAGE)));
        let refusal = first(&data(&prefixed(&vec![7; MAX_MESSAGE + 1])[..5], MAX_FRAME));
        assert_eq!(refusal, Err(Closed(Some("the daemon sent a message larger than 16 MiB"))));
    }

    #[test]
    fn nothing_counts_after_the_end_of_the_stream() {
        let (mut ended, message) = (Vec::new(), data(&prefixed(b"a"), MAX_FRAME));
        frame(&mut ended, RESET, 0, STREAM, &[0; 4]);
        assert_eq!(first(&[message.as_slice(), &ended].concat()), Ok(Some(1)));
        assert_eq!(first(&[ended, message].concat()), Err(Closed(None)));
    }

    #[test]
    fn messages_come_whole_however_they_are_framed_and_split() {
        for mut state in 0..500_u64 {
            let seed = state;
            let mut below = |end: usize| {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                (state >> 33) as usize % end
            };
            let sent: Vec<Vec<u8>> =
                (0..4).map(|_| (0..below(40)).map(|_| below(256) as u8).collect()).collect();
            let mut bytes = Vec::new();
            for chunk in sent.iter().flat_map(|it| prefixed(it)).collect::<Vec<u8>>().chunks(1 + below(30)) {
                frame(&mut bytes, DATA, 0, STREAM, chunk);
                frame(&mut bytes, SETTINGS + below(8) as u8, below(256) as u8, below(2) as u32, chunk);
            }
            let (mut call, mut received) = (Call::new(-1, "/"), Vec::new());
            for piece in bytes.chunks(1 + below(50)) {
                call.take_in(piece);
                received.extend(core::iter::from_fn(|| call.message().unwrap()));
            }
            assert_eq!(received, sent, "seed {seed}");
            for message in received {
                assert!(
                    crate::wire::fields(&message).map(|it| it.bytes.len()).sum::<usize>() <= message.len()
                );
            }
        }
    }
}
