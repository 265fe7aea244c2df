//! Answers that came too late.
//!
//! Before Linux 5.19 a signal takes a thread out of a call that a broker is making for it, and the
//! thread then makes the call again. Done twice, a `mkdir` would fail and a message would arrive twice.
//! So the first answer is kept for a moment, for a call with the same registers and memory.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use agentsh_broker::{Call, Reply};
use agentsh_sys::arch;
use parking_lot::{Condvar, Mutex};

const KEPT_FOR: Duration = Duration::from_secs(1);
const MAX_KEPT: usize = 64;

/// A reply, or the number of an error.
pub type CallResult = Result<Reply, i32>;

/// What a broker has read of its caller's memory, and where.
#[derive(Default)]
pub struct Reads(RefCell<Vec<(u64, Vec<u8>)>>);

impl Reads {
    const MAX_READS: usize = 32;
    const MAX_BYTES: usize = 4096;

    pub fn note(&self, call: &dyn Call, address: u64, bytes: &[u8]) {
        const ON_SOCKETS: [i64; 4] = [libc::SYS_connect, libc::SYS_bind, libc::SYS_sendto, libc::SYS_sendmsg];
        // A path is read with whatever follows it.
        let is_path = !call.number().is_some_and(|number| ON_SOCKETS.contains(&number));
        let end = bytes.iter().position(|&byte| is_path && byte == 0).map_or(bytes.len(), |at| at + 1);
        let mut reads = self.0.borrow_mut();
        if reads.len() < Self::MAX_READS {
            reads.push((address, bytes[..end.min(Self::MAX_BYTES)].to_vec()));
        }
    }
}

struct CachedReply {
    call: (i32, Option<i64>, [u64; 6]),
    reads: Vec<(u64, Vec<u8>)>,
    outcome: CallResult,
    at: Instant,
}

#[derive(Default)]
pub struct Unanswered {
    kept: Mutex<Vec<CachedReply>>,
    /// The threads for which a broker is at work.
    served: Mutex<Vec<i32>>,
    finished: Condvar,
}

pub struct CallGuard<'a>(&'a Unanswered, i32);

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.0.served.lock().retain(|&thread| thread != self.1);
        self.0.finished.notify_all();
    }
}

fn registers(call: &dyn Call) -> (i32, Option<i64>, [u64; 6]) {
    (call.thread(), call.number(), call.arguments())
}

impl Unanswered {
    /// Waits until the thread's last call is over, since this one may be the same.
    pub fn turn(&self, thread: i32) -> CallGuard<'_> {
        let mut served = self.served.lock();
        self.finished.wait_while(&mut served, |served| served.contains(&thread));
        served.push(thread);
        CallGuard(self, thread)
    }

    pub fn keep(&self, call: &dyn Call, reads: &Reads, outcome: CallResult) {
        let flags =
            call.number().and_then(arch::open_flags).map_or(0, |index| call.arguments()[index] as i32);
        let has_had_effect = match outcome {
            Ok(Reply::Value(_)) | Err(libc::EINPROGRESS) => true,
            Ok(Reply::Descriptor { .. }) => flags & libc::O_EXCL != 0,
            _ => false,
        };
        let mut kept = self.kept.lock();
        if has_had_effect && kept.len() < MAX_KEPT {
            kept.push(CachedReply {
                call: registers(call),
                reads: reads.0.take(),
                outcome,
                at: Instant::now(),
            });
        }
    }

    pub fn take(&self, call: &dyn Call) -> Option<CallResult> {
        let found = {
            let mut kept = self.kept.lock();
            kept.retain(|it| it.at.elapsed() < KEPT_FOR);
            let index = kept.iter().position(|it| it.call == registers(call))?;
            kept.swap_remove(index)
        };
        let is_unchanged = |(address, bytes): &(u64, Vec<u8>)| {
            let mut now = vec![0; bytes.len()];
            call.read(*address, &mut now).is_ok() && now == *bytes
        };
        found.reads.iter().all(is_unchanged).then_some(found.outcome)
    }
}
