//! Keeps a worker and the overlay's threads on one CPU through a run of opens.
//!
//! A worker wakes on its caller's CPU, but a caller that gets a descriptor wakes on an idle one. Left
//! alone, the two swap CPUs at every `open`, and neither finds its caches warm. It pays only with the overlay.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use agentsh_broker::OverlayControl;
use agentsh_sys::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

const RUN: u32 = 8;

/// Where a call fails, as on a host that forbids it, the worker is only slower.
#[derive(Default)]
pub struct CpuAffinity {
    last_caller: AtomicI32,
    run: AtomicU32,
    is_taken: AtomicBool,
}

impl CpuAffinity {
    /// For the worker, as it answers a call. Callers that take turns are better met on their own CPUs,
    /// and they show as an id that falls. A script's programs, one after another, make a run.
    pub fn note(&self, caller: Pid, is_open: bool, overlay: Option<&dyn OverlayControl>) {
        if caller < self.last_caller.swap(caller, SeqCst) {
            return self.leave(0, overlay);
        }
        let Some(overlay) = overlay.filter(|_| is_open) else { return };
        if self.run.fetch_add(1, SeqCst) != RUN {
            return;
        }
        let (cpu, mut cpus) = (sched_getcpu(), CpuSet::new());
        if cpu < CpuSet::MAX_CPU {
            cpus.set(cpu);
            let is_taken = sched_setaffinity(None, &cpus).is_ok();
            overlay.serve_on(is_taken.then_some(cpu));
            self.is_taken.store(is_taken, SeqCst);
        }
    }

    /// Gives `worker` the daemon's CPUs again. A `worker` of 0 is this thread.
    pub fn leave(&self, worker: Pid, overlay: Option<&dyn OverlayControl>) {
        if self.is_taken.swap(false, SeqCst) {
            overlay.into_iter().for_each(|overlay| overlay.serve_on(None));
            let _ = sched_getaffinity(Some(rustix::process::getpid()))
                .and_then(|cpus| sched_setaffinity(rustix::process::Pid::from_raw(worker), &cpus));
        }
        self.run.store(0, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Unmounted;

    impl OverlayControl for Unmounted {
        fn behind(&self, _: u64) -> Option<std::os::fd::OwnedFd> {
            None
        }
        fn changed(&self, _: u64) {}
        fn watch(&self, _: u64) {}
        fn refresh(&self) {}
        fn serve_on(&self, _: Option<usize>) {}
    }

    fn cpus() -> u32 {
        sched_getaffinity(None).unwrap().count()
    }

    #[test]
    fn a_run_of_opens_keeps_a_worker_on_one_cpu_until_callers_take_turns_or_it_is_let_go() {
        let (affinity, all, worker) = (CpuAffinity::default(), cpus(), rustix::thread::gettid().as_raw_pid());
        let run = || (100..120).for_each(|caller| affinity.note(caller, true, Some(&Unmounted)));
        (0..20).for_each(|caller| affinity.note(caller, true, None));
        assert_eq!(cpus(), all);
        run();
        assert_eq!(cpus(), 1);
        [7, 8].repeat(20).into_iter().for_each(|caller| affinity.note(caller, true, None));
        assert_eq!(cpus(), all);

        run();
        assert_eq!(cpus(), 1);
        std::thread::scope(|scope| scope.spawn(|| affinity.leave(worker, None)).join().unwrap());
        assert_eq!(cpus(), all);
    }
}
