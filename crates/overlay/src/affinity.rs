//! Keeps the serving threads on the CPU of a broker that makes one request after another. The kernel
//! would wake them on an idle one, which in a virtual machine takes longer than the request.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const ANYWHERE: usize = usize::MAX;

thread_local! {
    static TAKEN: Cell<usize> = const { Cell::new(ANYWHERE) };
}

pub struct SharedAffinity {
    wanted: AtomicUsize,
}

impl Default for SharedAffinity {
    fn default() -> Self {
        Self { wanted: AtomicUsize::new(ANYWHERE) }
    }
}

impl SharedAffinity {
    pub fn want(&self, cpu: Option<usize>) {
        self.wanted.store(cpu.filter(|&cpu| cpu < CpuSet::MAX_CPU).unwrap_or(ANYWHERE), Relaxed);
    }

    /// Each thread moves itself, at its next request. If it cannot, it is only slower.
    pub fn take(&self) {
        let wanted = self.wanted.load(Relaxed);
        if TAKEN.replace(wanted) == wanted {
            return;
        }
        let cpus = if wanted == ANYWHERE {
            sched_getaffinity(Some(rustix::process::getpid()))
        } else {
            let mut one = CpuSet::new();
            one.set(wanted);
            Ok(one)
        };
        let _ = cpus.and_then(|cpus| sched_setaffinity(None, &cpus));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_goes_where_it_is_wanted_and_gets_its_cpus_back() {
        let (affinity, all) = (SharedAffinity::default(), sched_getaffinity(None).unwrap());
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| all.is_set(cpu)) {
            affinity.want(Some(cpu));
            affinity.take();
            assert_eq!((rustix::thread::sched_getcpu(), sched_getaffinity(None).unwrap().count()), (cpu, 1));
        }
        affinity.want(None);
        affinity.take();
        assert_eq!(sched_getaffinity(None).unwrap(), all);
    }
}
