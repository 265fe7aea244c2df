//! The text of a feed, parsed as it streams in.

use std::io::{self, BufRead, BufReader, Read};
use std::net::IpAddr;

use agentsh_policy::keywords;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::names::{Builder, NameSet, canonical};

const MAX_BYTES: u64 = 100_000_000;
/// Room for a hosts line with hundreds of names.
const MAX_LINE: u64 = 64 << 10;

#[derive(Debug, Clone, Copy)]
pub enum FeedFormat {
    Hostfile,
    DomainList,
}

keywords!(FeedFormat, "format", [("hostfile", Self::Hostfile), ("domain-list", Self::DomainList)]);

#[derive(Default)]
pub struct FeedList {
    pub names: NameSet,
    /// Lines with something on them that is neither a name nor a comment.
    pub skipped: usize,
}

/// Ends a line at CR too. The empty line that this makes of CRLF is passed over like any other.
struct LineFeeds<R>(R);

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        buffer[..count].iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        Ok(count)
    }
}

impl FeedList {
    pub fn read(text: impl BufRead, format: FeedFormat) -> io::Result<Self> {
        let mut limited = text.take(MAX_BYTES + 1);
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(&mut limited);
        let mut text = BufReader::new(LineFeeds(decoded));
        let (mut names, mut skipped, mut line) = (Builder::default(), 0, Vec::new());
        while text.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
            if line.len() as u64 == MAX_LINE && !line.ends_with(b"\n") {
                text.skip_until(b'\n')?;
                skipped += 1;
            } else if !add_line(&mut names, &line, format) {
                skipped += 1;
            }
            line.clear();
        }
        if limited.limit() == 0 {
            return Err(io::Error::other("it is larger than 100 MB"));
        }
        Ok(Self { names: names.finish(), skipped })
    }
}

/// Says whether all of the line was understood.
fn add_line(names: &mut Builder, line: &[u8], format: FeedFormat) -> bool {
    // The comment goes first, so that it may be in any encoding.
    let content = line.split(|&byte| byte == b'#').next().unwrap_or_default();
    let Ok(content) = str::from_utf8(content) else { return false };
    let mut words = content.trim_start_matches('\u{feff}').split_ascii_whitespace();
    let Some(first) = words.next() else { return true };
    let mut add = |word: &str| {
        let name = canonical(word.strip_prefix("*.").unwrap_or(word));
        is_local(&name) || names.add(&name)
    };
    match format {
        FeedFormat::DomainList => words.next().is_none() && add(first),
        FeedFormat::Hostfile => {
            let address = first.split_once('%').map_or(first, |(address, _zone)| address);
            address.parse::<IpAddr>().is_ok() && words.map(add).reduce(|all, one| all && one).unwrap_or(false)
        }
    }
}

/// Hosts files open with the machine's own names, which are no threat.
fn is_local(name: &str) -> bool {
    matches!(
        name,
        "localhost" | "localhost.localdomain" | "local" | "broadcasthost" | "0.0.0.0" | "127.0.0.1"
    ) || (name.starts_with("ip6-") && !name.contains('.'))
}
