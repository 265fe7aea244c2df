//! Suspends sessions that have grown too old, or have had no process for too long.

use std::sync::Arc;
use std::time::{Duration, Instant};

use agentsh_audit::EventKind;

use super::Engine;
use crate::limits::spell;
use crate::session::Session;

const TICK: Duration = Duration::from_secs(1);

impl Engine {
    pub(super) fn watch_timeouts(self: &Arc<Self>, session: &Arc<Session>) {
        let (lifetime, idle) = (session.limits.values.session_timeout, session.limits.values.idle_timeout);
        if lifetime.is_none() && idle.is_none() {
            return;
        }
        let (engine, watched, began) = (Arc::clone(self), Arc::downgrade(session), Instant::now());
        tokio::spawn(async move {
            let (session, (key, limit), reason) = loop {
                tokio::time::sleep(TICK).await;
                let Some(session) = watched.upgrade() else { return };
                let is_busy = !session.state.lock().commands.is_empty();
                let unused_for = engine.with_running(&session, |running| {
                    if is_busy {
                        running.last_used = Instant::now();
                    }
                    running.last_used.elapsed()
                });
                let Some(unused_for) = unused_for else { return };
                if let Some(limit) = lifetime.filter(|&limit| began.elapsed() >= limit) {
                    break (session, ("session_timeout", limit), "it reached its session timeout");
                }
                // Its last command may have ended up to a tick after it was last seen.
                if let Some(limit) = idle.filter(|&limit| unused_for >= limit.saturating_add(TICK)) {
                    break (session, ("idle_timeout", limit), "it reached its idle timeout");
                }
            };
            session.limits.hit(&session.recorder, key, spell(limit));
            session.recorder.record(session.recorder.event(EventKind::SessionExpired).with("reason", reason));
            engine.suspend(session, reason, true).await;
        });
    }
}
