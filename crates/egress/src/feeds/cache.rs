//! The last good download of a feed, on disk.
//!
//! Four lines of header (version, ETag, skipped lines, count) and then a name on each line.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::list::{FeedFormat, FeedList};

const VERSION: &str = "agentsh threat feed 1";
/// Room for the longest ETag that a reply can carry.
const MAX_HEADER: u64 = 256 << 10;

#[derive(Clone)]
pub struct FeedCache {
    folder: PathBuf,
    file: PathBuf,
}

pub struct CachedFeed {
    pub list: FeedList,
    pub etag: Option<String>,
    pub fetched: SystemTime,
}

impl FeedCache {
    pub fn new(folder: &Path, url: &str, format: FeedFormat) -> Self {
        // A hash keeps an access key in the URL off the disk.
        let hash = agentsh_base::digest::short(url.bytes().chain([format as u8]));
        Self { folder: folder.to_owned(), file: folder.join(format!("{hash}.feed")) }
    }

    /// A cache that is missing, damaged or of another version is no cache: the feed is fetched anew.
    pub fn load(&self) -> Option<CachedFeed> {
        let fetched = fs::metadata(&self.file).ok().filter(|found| found.is_file())?.modified().ok()?;
        let mut text = BufReader::new(File::open(&self.file).ok()?);
        let mut header = text.by_ref().take(MAX_HEADER).lines().map_while(Result::ok);
        header.next().filter(|version| version == VERSION)?;
        let etag = Some(header.next()?).filter(|etag| !etag.is_empty());
        let skipped = header.next()?.parse().ok()?;
        let count: usize = header.next()?.parse().ok()?;
        let FeedList { names, .. } = FeedList::read(text, FeedFormat::DomainList).ok()?;
        (names.len() == count).then_some(CachedFeed { list: FeedList { names, skipped }, etag, fetched })
    }

    pub fn store(&self, list: &FeedList, etag: Option<&str>) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        let mut text = BufWriter::new(draft.as_file());
        writeln!(text, "{VERSION}\n{}\n{}\n{}", etag.unwrap_or_default(), list.skipped, list.names.len())?;
        for name in list.names.iter() {
            text.write_all(name)?;
            text.write_all(b"\n")?;
        }
        text.into_inner()?.sync_all()?;
        draft.persist(&self.file)?;
        Ok(())
    }

    /// Notes that the server still has this list. Failing costs one more request after a restart.
    pub fn touch(&self) {
        let _ = File::open(&self.file).and_then(|file| file.set_modified(SystemTime::now()));
    }
}
