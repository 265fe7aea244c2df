//! Takes the commits out of a pack as it arrives, as in gitformat-pack(5). Each gets its id from its own
//! content, so a client cannot make one up.

use std::collections::HashMap;
use std::io::{self, BufRead, Read, Take};
use std::rc::Rc;

use flate2::bufread::ZlibDecoder;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::Malformed;
use super::commands::ObjectId;

const COMMIT: u8 = 1;
const OFFSET_DELTA: u8 = 6;
const REF_DELTA: u8 = 7;
/// Past either, the pack is not read further: the memory for commits, and what is inflated in all.
const MAX_KEPT: u64 = 48 << 20;
const MAX_INFLATED: u64 = 256 << 20;
/// What an object costs beyond its content, against each of those.
const OVERHEAD: u64 = 256;

pub enum PackObject {
    Commit(ObjectId, Rc<[u8]>),
    Other,
}

pub struct Pack<'a, R> {
    input: &'a mut Take<R>,
    id_length: usize,
    /// How many objects are still to come.
    left: u32,
    /// The commits, which later ones may be deltas of. Places count down, as the limit of `input` does.
    by_place: HashMap<u64, Rc<[u8]>>,
    by_id: HashMap<ObjectId, Rc<[u8]>>,
    kept: u64,
    inflated: u64,
}

fn byte(input: &mut impl Read) -> io::Result<u8> {
    let mut byte = [0];
    input.read_exact(&mut byte).map(|()| byte[0])
}

/// Seven bits a byte, the lowest first.
fn varint(input: &mut impl Read) -> Result<u64, Malformed> {
    let mut number = 0;
    for shift in (0..56).step_by(7) {
        let byte = byte(input)?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Ok(number);
        }
    }
    Err(Malformed::Pack)
}

/// How far before a delta its base lies.
fn distance(input: &mut impl Read) -> Result<u64, Malformed> {
    let mut number = 0;
    for _ in 0..8 {
        let byte = byte(input)?;
        number = number << 7 | u64::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Ok(number);
        }
        number += 1;
    }
    Err(Malformed::Pack)
}

/// `None` if the result would be longer than `most`.
fn apply_delta(base: &[u8], mut delta: &[u8], most: u64) -> Result<Option<Vec<u8>>, Malformed> {
    let (base_length, length) = (varint(&mut delta)?, varint(&mut delta)?);
    if length > most {
        return Ok(None);
    }
    let mut result = Vec::new();
    while let Some(&instruction) = delta.split_off_first() {
        let piece = if instruction & 0x80 == 0 {
            delta.split_off(..usize::from(instruction)).filter(|piece| !piece.is_empty())
        } else {
            let mut fields = [0; 8];
            for bit in (0..7).filter(|bit| instruction & 1 << bit != 0) {
                fields[bit] = byte(&mut delta)?;
            }
            let fields = u64::from_le_bytes(fields);
            let (start, size) = (fields as u32 as usize, (fields >> 32) as usize);
            base.get(start..start + if size == 0 { 0x10000 } else { size })
        };
        let piece = piece.filter(|piece| (result.len() + piece.len()) as u64 <= length);
        result.extend_from_slice(piece.ok_or(Malformed::Pack)?);
    }
    let is_whole = base_length == base.len() as u64 && length == result.len() as u64;
    if is_whole { Ok(Some(result)) } else { Err(Malformed::Pack) }
}

impl<'a, R: BufRead> Pack<'a, R> {
    pub fn open(input: &'a mut Take<R>, id_length: usize) -> Result<Self, Malformed> {
        let mut header = [0; 12];
        input.read_exact(&mut header)?;
        let [b'P', b'A', b'C', b'K', 0, 0, 0, 2 | 3, count @ ..] = header else {
            return Err(Malformed::Pack);
        };
        let (left, by_place, by_id) = (u32::from_be_bytes(count), HashMap::new(), HashMap::new());
        Ok(Self { input, id_length, left, by_place, by_id, kept: 0, inflated: 0 })
    }

    /// Whether the input has ended only because no more of it may be read.
    pub fn is_at_limit(&self) -> bool {
        self.input.limit() == 0
    }

    /// `None` at the end of the pack, and at a limit.
    pub fn next(&mut self) -> Result<Option<PackObject>, Malformed> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        let (place, first) = (self.input.limit(), byte(self.input)?);
        let kind = first >> 4 & 7;
        let size = u64::from(first & 15) | if first & 0x80 == 0 { 0 } else { varint(self.input)? << 4 };
        let base = match kind {
            OFFSET_DELTA => self.by_place.get(&(place + distance(self.input)?)).cloned(),
            REF_DELTA => {
                let mut id = vec![0; self.id_length];
                self.input.read_exact(&mut id)?;
                self.by_id.get(&id).cloned()
            }
            1..=4 => None,
            _ => return Err(Malformed::Pack),
        };
        let (is_commit, room) = (kind == COMMIT || base.is_some(), MAX_KEPT.saturating_sub(self.kept));
        self.inflated += size + OVERHEAD;
        if self.inflated > MAX_INFLATED || is_commit && size > room {
            return Ok(None);
        }
        let (mut inflater, mut content) = (ZlibDecoder::new(&mut *self.input).take(size + 1), Vec::new());
        let length = if is_commit {
            io::copy(&mut inflater, &mut content)?
        } else {
            io::copy(&mut inflater, &mut io::sink())?
        };
        if length != size {
            return Err(Malformed::Pack);
        }
        Ok(match base {
            Some(base) => apply_delta(&base, &content, room)?.map(|content| self.keep(place, content)),
            None if is_commit => Some(self.keep(place, content)),
            None => Some(PackObject::Other),
        })
    }

    fn keep(&mut self, place: u64, content: Vec<u8>) -> PackObject {
        let mut hash = Context::new(if self.id_length == 20 { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
        hash.update(format!("commit {}\0", content.len()).as_bytes());
        hash.update(&content);
        let (id, content) = (hash.finish().as_ref().to_vec(), Rc::<[u8]>::from(content));
        self.kept += content.len() as u64 + OVERHEAD;
        self.by_place.insert(place, Rc::clone(&content));
        self.by_id.insert(id.clone(), Rc::clone(&content));
        PackObject::Commit(id, content)
    }
}
