//! Masks one stream of a command's output unless it is data, and restores markers that come back.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use agentsh_broker::{Observer, Record};
use agentsh_dlp::{ARCHIVE_HEAD, Secrets, Stream, Unrestorable, is_archive};
use agentsh_policy::{Decision, Rule};
use agentsh_supervisor::launch::Spawn;

use super::journal::Journal;
use super::reader::{Consumer, Pipe};

pub struct Masking {
    secrets: Arc<Secrets>,
    stream: Stream,
    /// The beginning of the stream, until it is known to be no archive.
    head: Option<Vec<u8>>,
    /// Until it is known to lead to a reader.
    pipe: Option<Pipe>,
}

/// The stream has turned out to be data. Nothing in it has been masked, and nothing is held back.
pub struct IsData;

impl Masking {
    pub fn new(secrets: &Arc<Secrets>, destination: Consumer) -> Option<Self> {
        let pipe = match destination {
            Consumer::Data => return None,
            Consumer::Reader => None,
            Consumer::Pipe(pipe) => Some(pipe),
        };
        Some(Self { secrets: Arc::clone(secrets), stream: secrets.stream(), head: Some(Vec::new()), pipe })
    }

    /// Puts in the empty `output` what may be delivered now. With no `input`, the stream has ended.
    pub async fn pass(&mut self, input: Option<&[u8]>, output: &mut Vec<u8>) -> Result<(), IsData> {
        let bytes = input.unwrap_or_default();
        self.stream.renew(self.secrets.current());
        let held = (self.head.is_some() || self.pipe.is_some()).then(|| self.stream.held_bytes());
        if let Some(head) = &mut self.head {
            head.extend(bytes.iter().take(ARCHIVE_HEAD - head.len()));
        }
        let mut is_data = self.head.as_deref().is_some_and(is_archive);
        if !is_data {
            match input {
                Some(input) => self.stream.push(input, output),
                None => self.stream.finish(output),
            }
        }
        // A pipeline must not wait for bytes that are held back, either.
        if !is_data && (!self.stream.found().is_empty() || self.stream.holds_secret()) {
            is_data = match self.pipe.take() {
                Some(pipe) => pipe.carries_data().await,
                None => false,
            };
        }
        self.head.take_if(|head| head.len() == ARCHIVE_HEAD || !self.stream.found().is_empty());
        if is_data {
            *output = [&held.unwrap_or_default(), bytes].concat();
            return Err(IsData);
        }
        Ok(())
    }

    /// For a stream gone idle.
    pub fn release(&mut self, output: &mut Vec<u8>) {
        self.stream.release(output);
        self.head.take_if(|_| !self.stream.found().is_empty());
    }

    pub fn is_holding(&self) -> bool {
        self.stream.held() > 0
    }

    pub fn found(&self) -> &BTreeMap<String, u64> {
        self.stream.found()
    }
}

/// For a caller that may be a program, and would take the markers for data.
pub fn notice(found: &BTreeMap<String, u64>) -> String {
    let (count, kinds) = (found.values().sum::<u64>(), found.keys().map(String::as_str).take(8));
    format!(
        "agentsh: masked {count} secret{} in the output ({}); to keep the real bytes, send it to a file or a pipeline\n",
        if count == 1 { "" } else { "s" },
        kinds.collect::<Vec<_>>().join(", ")
    )
}

/// Puts the values back in a command that the caller built from masked output. The result is a warning
/// about a marker that is left, or else empty. `None` if the command is refused, which `journal` is told.
pub fn restore(
    secrets: &Secrets,
    spawn: &mut Spawn,
    stdin: &mut Vec<u8>,
    journal: &Journal,
) -> Option<String> {
    let refuse = |cause: &Unrestorable, spawn: &Spawn| {
        let rule = Rule::built_in("dlp-marker", Decision::Deny, &format!("{cause}."));
        journal.record(Record::of_command(&spawn.program, &spawn.argv, &rule));
    };
    restore_all(secrets, spawn, stdin).inspect_err(|cause| refuse(cause, spawn)).ok()
}

fn restore_all(secrets: &Secrets, spawn: &mut Spawn, stdin: &mut Vec<u8>) -> Result<String, Unrestorable> {
    let mut left = spawn.argv.iter().find_map(|word| secrets.check_ids(word).err());
    secrets.restore_argv(&mut spawn.argv)?;
    if let Cow::Owned(restored) = secrets.restore_file(stdin)? {
        *stdin = restored;
    }
    // A variable is inherited by commands that never use it, so it does not stop one.
    for entry in &mut spawn.environment {
        match secrets.restore_bytes(entry) {
            Ok(Cow::Owned(restored)) => *entry = restored,
            Ok(Cow::Borrowed(_)) => {}
            Err(cause) => left = Some(cause),
        }
    }
    Ok(left.map(|cause| format!("agentsh: warning: {cause}\n")).unwrap_or_default())
}
