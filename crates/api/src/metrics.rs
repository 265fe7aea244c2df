//! Figures for Prometheus. They are totals, and name no user, session or path.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use agentsh_session::Engine;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Default)]
pub struct Metrics {
    pub commands: AtomicU64,
    pub requests: AtomicU64,
    pub requests_refused: AtomicU64,
    pub connections_refused: AtomicU64,
}

pub fn report(engine: &Engine, counts: &Metrics) -> String {
    let sessions = engine.sessions(|_| true);
    let running: usize = sessions.iter().map(|session| session.state.lock().commands.len()).sum();
    let feeds = engine.feeds();
    #[rustfmt::skip]
    let figures = [
        ("up", "The daemon is answering.", 1),
        ("sessions_active", "Sessions that exist.", sessions.len() as u64),
        ("sessions_created_total", "Sessions started.", engine.sessions_started()),
        ("commands_running", "Commands that still have a process.", running as u64),
        ("commands_total", "Commands asked for.", counts.commands.load(Relaxed)),
        ("api_requests_total", "Requests on all listeners.", counts.requests.load(Relaxed)),
        ("api_requests_refused_total", "Requests whose caller was not let in.", counts.requests_refused.load(Relaxed)),
        ("api_connections_refused_total", "Connections over a caller's limit.", counts.connections_refused.load(Relaxed)),
        ("threat_feed_names", "Names on all threat feeds.", feeds.iter().map(|feed| feed.count as u64).sum()),
        ("threat_feeds_failing", "Feeds whose last refresh failed.", feeds.iter().filter(|feed| feed.last_error.is_some()).count() as u64),
    ];
    let lines = figures.map(|(name, help, value)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP agentsh_{name} {help}\n# TYPE agentsh_{name} {kind}\nagentsh_{name} {value}\n")
    });
    lines.concat() + &engine.sink_metrics()
}
