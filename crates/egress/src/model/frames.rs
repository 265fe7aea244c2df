//! Cuts a reply into server-sent events, or into the objects of a JSON stream.

use std::borrow::Cow;

/// It goes by the first byte, since ChatGPT's backend streams events without a `Content-Type`.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Framing {
    #[default]
    Unknown,
    Events,
    Object,
    Array,
    Other,
}

#[derive(Default)]
pub struct Frames {
    format: Framing,
    buffer: Vec<u8>,
    /// Where the unfinished frame begins in `buffer`, and how far it has been read.
    start: usize,
    at: usize,
    /// Of events: the line so far has text, and the last byte was a carriage return.
    in_line: bool,
    after_return: bool,
    /// Of JSON: the open braces, and where the open string begins within the frame.
    depth: usize,
    string: Option<usize>,
}

impl Frames {
    pub fn push(&mut self, input: &[u8]) {
        self.buffer.drain(..self.start);
        self.at -= std::mem::take(&mut self.start);
        self.buffer.extend_from_slice(input);
        if self.format == Framing::Unknown {
            self.format = match input.trim_ascii_start().first() {
                None => Framing::Unknown,
                Some(b'{') => Framing::Object,
                Some(b'[') => Framing::Array,
                // The last begins a byte order mark.
                Some(b'a'..=b'z' | b':' | 0xef) => Framing::Events,
                Some(_) => Framing::Other,
            };
        }
    }

    /// Every byte comes out in some frame, and what lies between two events or objects in one of its own.
    pub fn next(&mut self) -> Option<Vec<u8>> {
        let end = match self.format {
            Framing::Events => self.end_of_event()?,
            Framing::Object | Framing::Array => self.end_of_object()?,
            Framing::Unknown | Framing::Other => self.buffer.len(),
        };
        self.cut(end)
    }

    /// What is left when the reply has ended.
    pub fn rest(&mut self) -> Option<Vec<u8>> {
        self.cut(self.buffer.len())
    }

    /// Fails if the unfinished frame, with `queued` bytes that wait for it, is too long to hold.
    pub fn check_length(&self, queued: usize) -> std::io::Result<()> {
        let fits = queued + self.buffer.len() - self.start <= super::content::MAX_BODY;
        fits.then_some(()).ok_or_else(|| std::io::Error::other("an event of the model's reply is too long"))
    }

    /// Of a reply that is a single object: its beginning, as far as its strings are whole.
    pub fn beginning(&self) -> &[u8] {
        let frame = if self.format == Framing::Object { &self.buffer[self.start..] } else { &[] };
        &frame[..self.string.unwrap_or(usize::MAX).min(frame.len())]
    }

    /// The JSON in `frame`, at the positions that it has there.
    pub fn payload<'a>(&self, frame: &'a [u8]) -> Cow<'a, [u8]> {
        if self.format != Framing::Events {
            return Cow::Borrowed(frame);
        }
        let mut payload = Vec::with_capacity(frame.len());
        for line in frame.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')) {
            let field = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
            let data = field.strip_prefix(b"data:").unwrap_or_default();
            payload.resize(payload.len() + line.len() - data.len(), b' ');
            payload.extend_from_slice(data);
        }
        Cow::Owned(payload)
    }

    fn cut(&mut self, end: usize) -> Option<Vec<u8>> {
        let frame = self.buffer[self.start..end].to_vec();
        (self.start, self.at) = (end, end);
        (!frame.is_empty()).then_some(frame)
    }

    fn end_of_event(&mut self) -> Option<usize> {
        while let Some(&byte) = self.buffer.get(self.at) {
            self.at += 1;
            let completes_pair = std::mem::replace(&mut self.after_return, byte == b'\r') && byte == b'\n';
            let is_end = match byte {
                _ if completes_pair => self.at == self.start + 1,
                b'\r' | b'\n' => !std::mem::take(&mut self.in_line),
                _ => {
                    self.in_line = true;
                    false
                }
            };
            if is_end {
                return Some(self.at);
            }
        }
        None
    }

    fn end_of_object(&mut self) -> Option<usize> {
        while let Some(&byte) = self.buffer.get(self.at) {
            match (self.string, byte) {
                (Some(_), b'\\') => self.at += 1,
                (Some(_), b'"') => self.string = None,
                (None, b'"') if self.depth > 0 => self.string = Some(self.at - self.start),
                (None, b'{') if self.depth == 0 && self.at > self.start => return Some(self.at),
                (None, b'{') => self.depth += 1,
                (None, b'}') if self.depth > 0 => {
                    self.depth -= 1;
                    if self.depth == 0 {
                        return Some(self.at + 1);
                    }
                }
                _ => {}
            }
            self.at += 1;
        }
        (self.depth == 0).then_some(self.at)
    }
}
