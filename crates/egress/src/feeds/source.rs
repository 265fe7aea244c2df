//! Reading a feed from its file or its server. Everything here blocks.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use agentsh_base::http;
use ureq::http::{StatusCode, Uri, header};

use super::cache::FeedCache;
use super::config::{FeedKey, KeyPlace, Location};
use super::list::{FeedFormat, FeedList};

const DEADLINE: Duration = Duration::from_secs(30);
/// Look-ups wait for the first download, and a host with no way out may drop packets.
const FIRST_REACH_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Refreshed {
    Unchanged,
    Loaded { list: FeedList, cache_error: Option<io::Error> },
}

#[derive(Clone)]
pub struct FeedSource {
    location: Location,
    format: FeedFormat,
    key: Option<FeedKey>,
    has_tried: bool,
    cache: Option<FeedCache>,
    /// Identifies the list in force: the server's ETag, or the file's inode, size and change time.
    version: Option<String>,
    pub refreshed: Option<SystemTime>,
}

impl FeedSource {
    pub(super) fn new(
        location: Location,
        format: FeedFormat,
        key: Option<FeedKey>,
        cache_dir: &Path,
    ) -> Self {
        let cache = match &location {
            Location::Url(url) if !cache_dir.as_os_str().is_empty() => {
                Some(FeedCache::new(cache_dir, &url.to_string(), format))
            }
            _ => None,
        };
        Self { location, format, key, has_tried: false, cache, version: None, refreshed: None }
    }

    /// How long ago the list was known to be current.
    pub fn age(&self) -> Option<Duration> {
        self.refreshed?.elapsed().ok()
    }

    /// Loads what can be had without the network.
    pub fn read_disk(&mut self) -> io::Result<Refreshed> {
        if let Location::File(_) = self.location {
            return self.refresh();
        }
        let Some(cached) = self.cache.as_ref().and_then(FeedCache::load) else {
            return Ok(Refreshed::Unchanged);
        };
        self.version = cached.etag;
        self.refreshed = Some(cached.fetched);
        Ok(Refreshed::Loaded { list: cached.list, cache_error: None })
    }

    pub fn refresh(&mut self) -> io::Result<Refreshed> {
        let outcome = match self.location.clone() {
            Location::File(path) => {
                self.read_file(&path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))
            }
            // Only the host is named, because the rest of a URL may hold an access key.
            Location::Url(url) => self
                .fetch(&url)
                .map_err(|cause| format!("cannot fetch from {}: {cause}", url.host().unwrap_or_default())),
        };
        outcome.map_err(io::Error::other).inspect(|_| self.refreshed = Some(SystemTime::now()))
    }

    fn read_file(&mut self, path: &Path) -> io::Result<Refreshed> {
        let found = fs::metadata(path)?;
        // Opening a pipe would wait for a writer, and the first look-up with it.
        if !found.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let version =
            Some(format!("{} {} {}.{}", found.ino(), found.len(), found.ctime(), found.ctime_nsec()));
        if version == self.version {
            return Ok(Refreshed::Unchanged);
        }
        let list = FeedList::read(BufReader::new(File::open(path)?), self.format)?;
        if list.names.is_empty() && list.skipped > 0 {
            return Err(no_names(&list));
        }
        self.version = version;
        Ok(Refreshed::Loaded { list, cache_error: None })
    }

    fn fetch(&mut self, url: &Uri) -> io::Result<Refreshed> {
        let mut request = http::client(DEADLINE).get(url);
        if !std::mem::replace(&mut self.has_tried, true) && self.refreshed.is_none() {
            let limit = Some(FIRST_REACH_TIMEOUT);
            request = request.config().timeout_resolve(limit).timeout_connect(limit).build();
        }
        let secret = self.key.as_ref().and_then(|key| std::env::var(&key.variable).ok());
        let secret = secret.as_deref().map(str::trim).filter(|it| !it.is_empty());
        match self.key.as_ref().map(|key| &key.place).zip(secret) {
            // A redirect would take the header along, to any host.
            Some((KeyPlace::Header(name), secret)) => {
                request = request.header(name, secret).config().max_redirects(0).build();
            }
            Some((KeyPlace::Parameter(name), secret)) => request = request.query(name, secret),
            None => {}
        }
        if let Some(etag) = &self.version {
            request = request.header(header::IF_NONE_MATCH, etag);
        }
        let response = request.call().map_err(|cause| match (cause, &self.key) {
            (ureq::Error::StatusCode(status @ (401 | 403)), Some(FeedKey { variable, .. })) => {
                let state = if secret.is_some() { "was not accepted" } else { "is not set" };
                io::Error::other(format!("the server answered {status}: the key in ${variable} {state}"))
            }
            // Their text holds the URL.
            (ureq::Error::BadUri(_) | ureq::Error::RequireHttpsOnly(_), _) => {
                io::Error::other("its URL is not valid")
            }
            (cause, _) => cause.into_io(),
        })?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_MODIFIED if self.version.is_some() => {
                self.cache.iter().for_each(FeedCache::touch);
                return Ok(Refreshed::Unchanged);
            }
            status => return Err(io::Error::other(format!("the server answered {status}"))),
        }
        let etag =
            response.headers().get(header::ETAG).and_then(|etag| etag.to_str().ok()).map(str::to_owned);
        let list = FeedList::read(BufReader::new(response.into_body().into_reader()), self.format)?;
        // A login page or an empty answer must not switch the feed off.
        if list.names.is_empty() {
            return Err(no_names(&list));
        }
        let cache_error = self.cache.as_ref().and_then(|cache| cache.store(&list, etag.as_deref()).err());
        self.version = etag;
        Ok(Refreshed::Loaded { list, cache_error })
    }
}

fn no_names(list: &FeedList) -> io::Error {
    io::Error::other(format!("it holds no names in the feed's format ({} lines skipped)", list.skipped))
}
