//! Tells from the bytes of a push what it does to each ref. The client is not trusted.

use std::io::{self, BufRead};

use agentsh_policy::git::RefOp;

use super::ancestry::CommitGraph;
use super::commands::{self, RefUpdate, RefUpdates};
use super::pack::{self, Pack};

/// How much of a push is read, and so held in memory, before it is judged.
pub const MAX_READ: u64 = 32 << 20;

/// None of these quotes the push.
#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("it is cut off or damaged: {0}")]
    Read(#[from] io::Error),
    #[error("a pkt-line has a bad length")]
    Length,
    #[error("a command is not `OLD NEW REF`")]
    Command,
    #[error("a ref's name is not valid")]
    RefName,
    #[error("it has more than {} refs, or {} MiB of commands", commands::MAX_COMMANDS, commands::MAX_BYTES >> 20)]
    TooLong,
    #[error("its certificate is not in git's format")]
    Certificate,
    #[error("it has no commands, and yet goes on")]
    Trailing,
    #[error("its pack is damaged")]
    Pack,
    #[error("its Content-Encoding is not gzip")]
    Encoding,
    #[error("its path does not name one repository")]
    Path,
}

/// Reads the beginning of a request to `git-receive-pack`, as far as it takes to tell each operation.
pub fn read(input: impl BufRead) -> Result<RefUpdates, Malformed> {
    let mut input = input.take(MAX_READ);
    let mut commands = commands::read(&mut input)?;
    if commands.list.iter().all(|it| it.operation == RefOp::Delete) {
        return Ok(commands);
    }
    let mut pack = Pack::open(&mut input, commands.list[0].new.len())?;
    let mut ancestry = CommitGraph::new(&commands.shallow);
    // git moves a tag only by force, whatever it points to.
    let mut open: Vec<&mut RefUpdate> = commands.list.iter_mut().collect();
    open.retain(|it| it.operation == RefOp::Force && !it.name.starts_with(b"refs/tags/"));
    // Each search waits until there are twice as many commits, which keeps the whole of them linear.
    let (mut is_over, mut wanted) = (false, 1);
    while !open.is_empty() && !is_over {
        match pack.next() {
            Ok(Some(pack::PackObject::Commit(id, content))) => ancestry.add(id, &content),
            // The commits come first, unless the pack is in an unusual order.
            Ok(Some(pack::PackObject::Other)) => wanted = wanted.min(ancestry.searched + 1),
            Ok(None) => is_over = true,
            Err(_) if pack.is_at_limit() => is_over = true,
            Err(cause) => return Err(cause),
        }
        if is_over || ancestry.len() >= wanted {
            ancestry.searched = ancestry.len();
            wanted = 2 * ancestry.len().max(1);
            for command in open.extract_if(.., |it| ancestry.leads(&it.new, &it.old)) {
                command.operation = RefOp::Update;
            }
        }
    }
    Ok(commands)
}
