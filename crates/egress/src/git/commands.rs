//! The commands at the start of a push, as in gitprotocol-pack(5). What git would not write is refused,
//! since a server might read it otherwise.

use std::io::{BufRead, Read};

use agentsh_policy::git::{RefOp, is_ref_name};

use super::Malformed;

pub const MAX_COMMANDS: usize = 100_000;
pub const MAX_BYTES: u64 = 16 << 20;
pub const MAX_LINE: usize = 65520;

/// The 20 bytes of SHA-1, or the 32 of SHA-256.
pub type ObjectId = Vec<u8>;

#[derive(Debug, PartialEq, Eq)]
pub struct RefUpdate {
    pub old: ObjectId,
    pub new: ObjectId,
    pub name: Vec<u8>,
    /// `Force` for an update, until it is shown to be a fast-forward.
    pub operation: RefOp,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct RefUpdates {
    /// Empty in the request by which git finds out whether it has to log in.
    pub list: Vec<RefUpdate>,
    /// The commits whose parents the client lacks.
    pub(super) shallow: Vec<ObjectId>,
    capabilities: Vec<u8>,
}

pub fn object_id(hex: &[u8]) -> Option<ObjectId> {
    data_encoding::HEXLOWER_PERMISSIVE.decode(hex).ok().filter(|id| matches!(id.len(), 20 | 32))
}

/// One pkt-line, or `None` for a flush.
fn line(input: &mut impl Read) -> Result<Option<Vec<u8>>, Malformed> {
    let mut digits = [0; 4];
    input.read_exact(&mut digits)?;
    let length = digits.iter().try_fold(0, |sum, &it| Some(sum << 4 | char::from(it).to_digit(16)? as usize));
    match length {
        Some(0) => Ok(None),
        Some(length @ 4..=MAX_LINE) => {
            let mut line = vec![0; length - 4];
            input.read_exact(&mut line)?;
            Ok(Some(line))
        }
        _ => Err(Malformed::Length),
    }
}

impl RefUpdates {
    pub(super) fn has(&self, capability: &str) -> bool {
        self.capabilities.split(|&byte| byte == b' ').any(|it| it == capability.as_bytes())
    }

    fn add(&mut self, line: &[u8]) -> Result<(), Malformed> {
        let mut words = line.splitn(3, |&byte| byte == b' ');
        let mut id = || words.next().and_then(object_id).ok_or(Malformed::Command);
        let (old, new) = (id()?, id()?);
        let name = words.next().filter(|name| is_ref_name(name)).ok_or(Malformed::RefName)?.to_vec();
        if old.len() != new.len() || self.list.first().is_some_and(|first| first.old.len() != old.len()) {
            return Err(Malformed::Command);
        }
        if self.list.len() == MAX_COMMANDS {
            return Err(Malformed::TooLong);
        }
        let operation = match [&old, &new].map(|id| id.iter().all(|&byte| byte == 0)) {
            [_, true] => RefOp::Delete,
            [true, _] => RefOp::Create,
            _ => RefOp::Force,
        };
        self.list.push(RefUpdate { old, new, name, operation });
        Ok(())
    }

    /// A signed push has its commands between the certificate's header and its signature.
    fn add_certificate(&mut self, input: &mut impl Read) -> Result<(), Malformed> {
        let (mut is_past_header, mut is_in_signature) = (false, false);
        loop {
            let line = line(input)?.ok_or(Malformed::Certificate)?;
            let is_one_line = |text: &&[u8]| !text.contains(&b'\n') && !text.contains(&0);
            match line.strip_suffix(b"\n").filter(is_one_line).ok_or(Malformed::Certificate)? {
                b"push-cert-end" if is_in_signature => return Ok(()),
                b"push-cert-end" => return Err(Malformed::Certificate),
                // git goes by the last line that begins a signature, so a command could hide behind the first.
                text if is_in_signature && memchr::memmem::find(text, b" refs/").is_some() => {
                    return Err(Malformed::Certificate);
                }
                _ if is_in_signature => {}
                text if !is_past_header => is_past_header = text.trim_ascii().is_empty(),
                text if text.starts_with(b"-----BEGIN ") => is_in_signature = true,
                text => self.add(text)?,
            }
        }
    }

    fn fill(&mut self, input: &mut impl BufRead) -> Result<(), Malformed> {
        while let Some(line) = line(input)? {
            let line = line.strip_suffix(b"\n").unwrap_or(&line);
            if let Some(id) = line.strip_prefix(b"shallow ") {
                self.shallow.push(object_id(id).ok_or(Malformed::Command)?);
                continue;
            }
            let (text, capabilities) = line.split_at(memchr::memchr(0, line).unwrap_or(line.len()));
            if let [_, capabilities @ ..] = capabilities {
                self.capabilities.push(b' ');
                self.capabilities.extend_from_slice(capabilities);
            }
            if text == b"push-cert" { self.add_certificate(input)? } else { self.add(text)? }
        }
        if self.list.is_empty() {
            return if input.fill_buf()?.is_empty() { Ok(()) } else { Err(Malformed::Trailing) };
        }
        let has_options = self.has("push-options");
        while has_options && line(input)?.is_some() {}
        Ok(())
    }
}

/// Leaves `input` where the pack begins.
pub fn read(input: impl BufRead) -> Result<RefUpdates, Malformed> {
    let (mut input, mut commands) = (input.take(MAX_BYTES), RefUpdates::default());
    match commands.fill(&mut input) {
        _ if input.limit() == 0 => Err(Malformed::TooLong),
        outcome => outcome.map(|()| commands),
    }
}
