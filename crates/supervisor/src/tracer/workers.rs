//! The threads that judge, and make, the calls that may take long.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use agentsh_broker as broker;
use parking_lot::{Condvar, Mutex};
use rustix::io::{Errno, Result};

use super::Shared;
use super::held::{CallJob, HeldCall, TraceeAccess};

/// Beyond this many blocked operations, further calls wait for one to end.
const MAX_WORKERS: usize = 1024;
const SPARE_WORKERS: usize = 2;
const WORKER_STACK: usize = 512 << 10;

#[derive(Default)]
struct JobQueue {
    waiting: VecDeque<Arc<CallJob>>,
    workers: usize,
    idle: usize,
    is_dismissed: bool,
}

#[derive(Default)]
pub struct Workers {
    roster: Mutex<JobQueue>,
    work: Condvar,
}

impl Workers {
    pub fn dismiss(&self) {
        self.roster.lock().is_dismissed = true;
        self.work.notify_all();
    }
}

impl Shared {
    pub(super) fn delegate(self: &Arc<Self>, job: Arc<CallJob>) -> Result<()> {
        let mut roster = self.workers.roster.lock();
        if roster.idle <= roster.waiting.len() && roster.workers < MAX_WORKERS {
            let (shared, thread) = (Arc::clone(self), std::thread::Builder::new().name("broker".to_owned()));
            match thread.stack_size(WORKER_STACK).spawn(move || shared.work()) {
                Ok(_) => (roster.workers, roster.idle) = (roster.workers + 1, roster.idle + 1),
                Err(_) if roster.workers == 0 => return Err(Errno::AGAIN),
                Err(_) => {}
            }
        }
        roster.waiting.push_back(job);
        drop(roster);
        self.workers.work.notify_one();
        Ok(())
    }

    fn work(&self) {
        broker::prepare_thread();
        let own = rustix::thread::gettid().as_raw_pid();
        let mut roster = self.workers.roster.lock();
        loop {
            if let Some(job) = roster.waiting.pop_front() {
                roster.idle -= 1;
                drop(roster);
                job.worker.store(own, SeqCst);
                let verdict = loop {
                    match HeldCall::new(job.thread, job.entry, TraceeAccess::Worker(self, &job))
                        .judge(&self.session)
                    {
                        // The wake was meant for an earlier call.
                        (Err(Errno::INTR), _) if !job.should_give_up() => {}
                        verdict => break verdict,
                    }
                };
                job.worker.store(0, SeqCst);
                self.workers.roster.lock().idle += 1;
                self.send(Box::new(move |tracer| tracer.conclude(&job, verdict)));
                roster = self.workers.roster.lock();
            } else if roster.is_dismissed || roster.idle > SPARE_WORKERS {
                (roster.workers, roster.idle) = (roster.workers - 1, roster.idle - 1);
                return;
            } else {
                self.workers.work.wait(&mut roster);
            }
        }
    }
}
