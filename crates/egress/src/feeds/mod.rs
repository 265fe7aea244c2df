//! Threat feeds: lists of bad names, kept fresh in the background and asked on every look-up.
//!
//! The operator's config is trusted. What a feed holds is not: it is bounded, and junk is skipped.
#![forbid(unsafe_code)]

mod cache;
mod config;
mod list;
mod names;
mod source;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use agentsh_policy::{Decision, Rule};
use config::Allowed;
pub use config::FeedsConfig;
pub use list::{FeedFormat, FeedList};
use parking_lot::RwLock;
use source::{FeedSource, Refreshed};
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

/// The wait after a failure, which doubles until it reaches the feed's interval.
const FIRST_RETRY: Duration = Duration::from_secs(30);
/// How long after the start a look-up may wait for a feed's first download.
const FIRST_DOWNLOAD_WAIT: Duration = Duration::from_secs(10);

pub struct Feeds {
    /// Those that deny come first, so the first match is the one to act on.
    feeds: Vec<Arc<Feed>>,
    allowlist: Vec<Allowed>,
    /// Each feed's task holds a receiver until it has read what is on disk.
    loading: watch::Sender<()>,
    /// And one of these until it has a list, or has failed to download one.
    fetching: watch::Sender<()>,
    /// When the feeds began to load, which on demand is at the first look-up.
    started: watch::Sender<Option<Instant>>,
    _refreshers: JoinSet<()>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FeedStatus {
    pub name: String,
    pub count: usize,
    pub skipped: usize,
    /// Why the latest refresh failed. The counts are then those of the last good list.
    pub last_error: Option<String>,
    /// The list was last known to be current over twice the feed's interval ago.
    pub is_stale: bool,
}

impl FeedStatus {
    /// What is wrong with it, in words that give away no path or address.
    pub fn troubles(&self) -> Vec<&'static str> {
        let all =
            [(self.last_error.is_some(), "failing"), (self.count == 0, "empty"), (self.is_stale, "stale")];
        all.into_iter().filter_map(|(holds, word)| holds.then_some(word)).collect()
    }
}

impl Feeds {
    /// Returns at once. Refreshing needs the runtime's timers, and ends when the feeds are dropped.
    pub fn start(config: FeedsConfig, runtime: &Handle) -> Arc<Self> {
        let (loading, fetching) = (watch::Sender::new(()), watch::Sender::new(()));
        let started = watch::Sender::new((!config.is_on_demand).then(Instant::now));
        let mut refreshers = JoinSet::new();
        let mut feeds = Vec::new();
        for written in config.feeds {
            let message = format!("This name is listed in the threat feed {}.", written.name);
            let rule = Rule::built_in(&format!("threat-feed:{}", written.name), written.action, &message);
            let feed = Arc::new(Feed {
                name: written.name,
                rule: Arc::new(rule),
                interval: written.interval,
                is_quiet: config.is_on_demand,
                refreshed: RwLock::default(),
                state: RwLock::default(),
            });
            let source = FeedSource::new(written.location, written.format, written.key, &config.cache_dir);
            let refresher = keep_fresh(feed.clone(), source, loading.subscribe(), fetching.subscribe());
            let mut start = started.subscribe();
            let once_started = async move {
                if start.wait_for(Option::is_some).await.is_ok() {
                    refresher.await;
                }
            };
            refreshers.spawn_on(once_started, runtime);
            feeds.push(feed);
        }
        feeds.sort_by_key(|feed| feed.rule.decision != Decision::Deny);
        Arc::new(Self {
            feeds,
            allowlist: config.allowlist,
            loading,
            fetching,
            started,
            _refreshers: refreshers,
        })
    }

    /// The rule of the feed that lists `name` or a parent of it, unless the allowlist covers it.
    pub fn check(&self, name: &str) -> Option<Arc<Rule>> {
        if self.feeds.is_empty() {
            return None;
        }
        let name = names::canonical(name);
        let feed = self.feeds.iter().find(|feed| feed.state.read().list.names.covers(&name))?;
        let allowed = self.allowlist.iter().any(|entry| entry.covers(&name));
        (!allowed).then(|| feed.rule.clone())
    }

    /// Resolves once local files and disk caches have been read. It never waits for a download.
    pub async fn loaded(&self) {
        self.loading.closed().await;
    }

    /// Starts the feeds if they have not started.
    fn started(&self) -> Instant {
        self.started
            .send_if_modified(|started| started.is_none() && started.replace(Instant::now()).is_none());
        self.started.borrow().unwrap_or_else(Instant::now)
    }

    /// Whether a feed that has no list yet may be about to get one.
    pub fn is_fetching(&self) -> bool {
        !self.fetching.is_closed() && self.started().elapsed() < FIRST_DOWNLOAD_WAIT
    }

    /// Resolves once [`Self::is_fetching`] is false.
    pub async fn fetched(&self) {
        let _ =
            tokio::time::timeout_at((self.started() + FIRST_DOWNLOAD_WAIT).into(), self.fetching.closed())
                .await;
    }

    pub fn status(&self) -> Vec<FeedStatus> {
        self.feeds.iter().map(|feed| feed.status()).collect()
    }
}

struct Feed {
    name: String,
    rule: Arc<Rule>,
    interval: Duration,
    /// Stderr is a command's, which hears only that a feed is not in force at all.
    is_quiet: bool,
    /// When the list was last known to be current.
    refreshed: RwLock<Option<SystemTime>>,
    state: RwLock<FeedState>,
}

#[derive(Default)]
struct FeedState {
    list: FeedList,
    last_error: Option<String>,
}

impl Feed {
    fn status(&self) -> FeedStatus {
        let state = self.state.read();
        FeedStatus {
            name: self.name.clone(),
            count: state.list.names.len(),
            skipped: state.list.skipped,
            last_error: state.last_error.clone(),
            is_stale: self
                .refreshed
                .read()
                .and_then(|it| it.elapsed().ok())
                .is_some_and(|age| age / 2 > self.interval),
        }
    }

    /// Puts the result of a refresh in force, and says whether it was a success.
    fn apply(&self, outcome: io::Result<Refreshed>) -> bool {
        match outcome {
            Ok(Refreshed::Unchanged) => self.state.write().last_error = None,
            Ok(Refreshed::Loaded { list, cache_error }) => {
                if list.skipped > 0 && !self.is_quiet {
                    self.report(&format!(
                        "{} names loaded, {} lines skipped",
                        list.names.len(),
                        list.skipped
                    ));
                }
                if let Some(cause) = cache_error.filter(|_| !self.is_quiet) {
                    self.report(&format!("cannot write the cache: {cause}"));
                }
                // The old list is freed after the lock is released, so no look-up waits for that.
                let old = std::mem::replace(&mut *self.state.write(), FeedState { list, last_error: None });
                drop(old);
            }
            Err(cause) => {
                let is_first = self.state.write().last_error.replace(cause.to_string()).is_none();
                let count = self.status().count;
                if !self.is_quiet || (is_first && count == 0) {
                    self.report(&format!("{cause}; {count} names stay in force"));
                }
                return false;
            }
        }
        true
    }

    fn report(&self, text: &str) {
        tracing::warn!("threat feed {}: {text}", self.name);
    }
}

async fn keep_fresh(
    feed: Arc<Feed>,
    mut source: FeedSource,
    loading: watch::Receiver<()>,
    fetching: watch::Receiver<()>,
) {
    let (mut loading, mut fetching, interval) = (Some(loading), Some(fetching), feed.interval);
    let mut retry = FIRST_RETRY;
    loop {
        let first = loading.is_some();
        let (sender, receiver) = oneshot::channel();
        let mut working = source.clone();
        // Not `spawn_blocking`: a runtime waits for those when it shuts down, and a fetch may take 30 s.
        let spawned = std::thread::Builder::new().name("threat-feed".to_owned()).spawn(move || {
            let outcome = if first { working.read_disk() } else { working.refresh() };
            let _ = sender.send((working, outcome));
        });
        let outcome = match receiver.await {
            Ok((advanced, outcome)) => {
                source = advanced;
                outcome
            }
            Err(gone) => Err(spawned.err().unwrap_or_else(|| io::Error::other(gone))),
        };
        *feed.refreshed.write() = source.refreshed;
        let has_succeeded = feed.apply(outcome);
        fetching.take_if(|_| !first || !has_succeeded || source.refreshed.is_some());
        let wait = if has_succeeded {
            retry = FIRST_RETRY;
            source.age().map_or(Duration::ZERO, |age| interval.saturating_sub(age))
        } else {
            let wait = retry.min(interval);
            retry = wait * 2;
            wait
        };
        loading = None;
        tokio::time::sleep(wait).await;
    }
}
