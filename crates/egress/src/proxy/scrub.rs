//! Takes an injected secret out of a reply. Each byte of it becomes a `*`, so that every length
//! in the reply, and in a format inside it, still holds.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use hyper::body::Body as _;
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderValue, TRANSFER_ENCODING};
use hyper::{HeaderMap, Response};

use super::body::{self, Body, BodyFilter};
use crate::credentials::Masks;

/// Deflate grows its input at most a thousandfold.
const COMPRESSED_STEP: usize = 1024;

pub fn reply(response: Response<Body>, masks: Arc<Masks>) -> io::Result<Response<Body>> {
    let (mut head, body) = response.into_parts();
    head.extensions.remove::<ReasonPhrase>();
    scrub_headers(&masks, &mut head.headers);
    if body.is_end_stream() {
        return Ok(Response::from_parts(head, body));
    }
    let headers = &mut head.headers;
    let values = headers.get_all(CONTENT_ENCODING).iter().chain(headers.get_all(TRANSFER_ENCODING));
    let codings: Vec<Vec<u8>> = values
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
        .map(|coding| coding.trim_ascii().to_ascii_lowercase())
        .filter(|coding| !matches!(coding.as_slice(), b"" | b"identity" | b"chunked"))
        .collect();
    let decoder = match codings.as_slice() {
        [] => None,
        [only] if only == b"gzip" || only == b"x-gzip" => {
            Some(Decoder::Gzip(MultiGzDecoder::new(Vec::new())))
        }
        [only] if only == b"deflate" => Some(Decoder::Zlib(ZlibDecoder::new(Vec::new()))),
        _ => {
            return Err(io::Error::other(
                "its reply is in an encoding that cannot be searched for the secret",
            ));
        }
    };
    if decoder.is_some() {
        for name in [CONTENT_ENCODING, TRANSFER_ENCODING, CONTENT_LENGTH] {
            headers.remove(name);
        }
    }
    let scrubber = Scrubber { masks, decoder, held: Vec::new(), masked: 0 };
    Ok(Response::from_parts(head, body::filtered(body, scrubber)))
}

fn scrub_headers(masks: &Masks, headers: &mut HeaderMap) {
    for value in headers.values_mut() {
        let mut bytes = value.as_bytes().to_vec();
        masks.find(value.as_bytes()).for_each(|found| bytes[found].fill(b'*'));
        *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
    }
}

enum Decoder {
    Gzip(MultiGzDecoder<Vec<u8>>),
    Zlib(ZlibDecoder<Vec<u8>>),
}

impl Decoder {
    /// With `None`, checks that the stream is whole.
    fn decode(&mut self, input: Option<&[u8]>) -> io::Result<Vec<u8>> {
        match (&mut *self, input) {
            (Self::Gzip(it), Some(input)) => it.write_all(input).and_then(|()| it.flush()),
            (Self::Zlib(it), Some(input)) => it.write_all(input).and_then(|()| it.flush()),
            (Self::Gzip(it), None) => it.try_finish(),
            (Self::Zlib(it), None) => it.try_finish(),
        }?;
        Ok(std::mem::take(match self {
            Self::Gzip(it) => it.get_mut(),
            Self::Zlib(it) => it.get_mut(),
        }))
    }
}

struct Scrubber {
    masks: Arc<Masks>,
    decoder: Option<Decoder>,
    /// The end of the text so far, as it came, if the secret might start there.
    held: Vec<u8>,
    /// How much of `held` belongs to a secret that started earlier.
    masked: usize,
}

impl Scrubber {
    fn pass(&mut self, text: &[u8], is_last: bool, output: &mut Vec<u8>) {
        self.held.extend_from_slice(text);
        let passing = self.held.len() - if is_last { 0 } else { self.masks.unfinished(&self.held) };
        let start = output.len();
        output.extend_from_slice(&self.held[..passing]);
        let earlier = 0..std::mem::take(&mut self.masked);
        for found in self.masks.find(&self.held).chain([earlier]).filter(|found| found.start <= passing) {
            output[start + found.start..start + found.end.min(passing)].fill(b'*');
            self.masked = self.masked.max(found.end.saturating_sub(passing));
        }
        self.held.drain(..passing);
    }
}

impl BodyFilter for Scrubber {
    fn push(&mut self, input: &mut Bytes, output: &mut Vec<u8>) -> io::Result<()> {
        let text = match &mut self.decoder {
            Some(decoder) => decoder.decode(Some(&input.split_to(input.len().min(COMPRESSED_STEP))))?.into(),
            None => std::mem::take(input),
        };
        self.pass(&text, false, output);
        Ok(())
    }

    fn finish(&mut self, output: &mut Vec<u8>, trailers: Option<&mut HeaderMap>) -> io::Result<()> {
        let rest = self.decoder.as_mut().map_or(Ok(Vec::new()), |decoder| decoder.decode(None))?;
        self.pass(&rest, true, output);
        trailers.into_iter().for_each(|trailers| scrub_headers(&self.masks, trailers));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_wherever_the_reply_is_split_and_other_text_is_not_held() {
        let masks = Arc::new(Masks::of(b"abcd/abcd"));
        let text = b"abc abcd/abcd/abcd, abcd%2Fabcd abcd\\/abcd YWJjZC9hYmNk\n";
        let expected = "abc **************, *********** ********** ************\n";
        for size in 1..=text.len() {
            let mut scrubber =
                Scrubber { masks: Arc::clone(&masks), decoder: None, held: Vec::new(), masked: 0 };
            let mut output = Vec::new();
            text.chunks(size).for_each(|chunk| scrubber.pass(chunk, false, &mut output));
            assert_eq!(String::from_utf8_lossy(&output), expected, "in chunks of {size}");
        }
    }
}
