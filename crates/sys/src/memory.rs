//! Another process's memory.

use std::cell::OnceCell;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use super::{Pid, check};

/// Where a traced process has the arguments of calls that we have it make.
#[derive(Clone, Copy)]
pub struct FixedPage {
    /// A page that it can read but not change. No range can cover it without starting below `end`,
    /// which the filter checks.
    pub page: u64,
    /// Where that ends, and a page that it can write begins.
    pub end: u64,
}

/// On AArch64, Go links programs at 0x10000, so the pages go below that wherever they can.
pub static FIXED: LazyLock<FixedPage> = LazyLock::new(|| {
    const LOW: FixedPage = FixedPage { page: 0x8000, end: 0xc000 };
    let fits_low = || {
        let lowest = std::fs::read_to_string("/proc/sys/vm/mmap_min_addr").unwrap_or_default();
        // SAFETY: it takes no pointer.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        lowest.trim().parse().is_ok_and(|lowest: u64| lowest <= LOW.page) && page_size <= LOW.end - LOW.page
    };
    if cfg!(target_arch = "aarch64") && fits_low() {
        LOW
    } else {
        FixedPage { page: 0x1_0000, end: 0x2_0000 }
    }
});

/// The kernel has no `process_vm_readv`.
static IS_ABSENT: AtomicBool = AtomicBool::new(false);

/// Good for one held call, since it may go on naming the memory that an exec leaves behind.
pub struct Memory {
    thread: Pid,
    file: OnceCell<Result<OwnedFd>>,
}

impl Memory {
    pub fn of(thread: Pid) -> Self {
        Self { thread, file: OnceCell::new() }
    }

    /// Reads up to the first unmapped page.
    pub fn read(&self, address: u64, buffer: &mut [u8]) -> Result<usize> {
        self.directly(|| read(self.thread, address, buffer))
            .unwrap_or_else(|| rustix::io::pread(self.file()?, buffer, address).map_err(|_| Errno::FAULT))
    }

    /// It fails with ENOSYS under gVisor, where only a tracer can write.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<usize> {
        // `/proc/PID/mem` writes to read-only pages too.
        if address < FIXED.end {
            return if bytes.is_empty() { Ok(0) } else { Err(Errno::FAULT) };
        }
        self.directly(|| write(self.thread, address, bytes)).unwrap_or_else(|| {
            match self.open(OFlags::WRONLY).and_then(|file| rustix::io::pwrite(file, bytes, address)) {
                Err(Errno::INVAL | Errno::ACCESS) if i64::try_from(address).is_ok() => Err(Errno::NOSYS),
                outcome => outcome.map_err(|_| Errno::FAULT),
            }
        })
    }

    /// `None` if the host refuses. The file goes by our effective user and not our real one, so it
    /// also serves a root daemon that lacks `CAP_SYS_PTRACE`.
    fn directly(&self, transfer: impl FnOnce() -> Result<usize>) -> Option<Result<usize>> {
        if IS_ABSENT.load(Relaxed) || self.file.get().is_some() {
            return None;
        }
        let outcome = transfer();
        if outcome == Err(Errno::NOSYS) {
            IS_ABSENT.store(true, Relaxed);
        }
        Some(outcome).filter(|outcome| !matches!(outcome, Err(Errno::NOSYS | Errno::PERM | Errno::ACCESS)))
    }

    fn file(&self) -> Result<&OwnedFd> {
        self.file.get_or_init(|| self.open(OFlags::RDONLY)).as_ref().map_err(|&errno| errno)
    }

    fn open(&self, access: OFlags) -> Result<OwnedFd> {
        rustix::fs::open(format!("/proc/{}/mem", self.thread), access | OFlags::CLOEXEC, Mode::empty())
            .map_err(|errno| if errno == Errno::NOENT { Errno::SRCH } else { errno })
    }
}

fn read(pid: Pid, address: u64, buffer: &mut [u8]) -> Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: buffer.len() };
    // SAFETY: the kernel writes only within `buffer`; `remote` is never used as a pointer here.
    check(unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) }).map(|count| count as usize)
}

fn write(pid: Pid, address: u64, bytes: &[u8]) -> Result<usize> {
    let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
    // SAFETY: the kernel only reads `bytes`, and what it writes belongs to the other process.
    check(unsafe { libc::process_vm_writev(pid, &local, 1, &remote, 1, 0) }).map(|count| count as usize)
}

/// Gives the free pages of our own heap back to the kernel.
pub fn trim_heap() {
    // SAFETY: it touches only memory that is not allocated.
    unsafe { libc::malloc_trim(0) };
}

/// Left to itself, the C library comes to take the overlay's 16 MB buffers from a heap, where zeroing
/// makes all of them resident. One heap for all threads starts faster, since a thread's own grows a page at a time.
pub fn tune_heap(has_one_heap: bool) {
    let settings = [(libc::M_MMAP_THRESHOLD, 4 << 20), (libc::M_TRIM_THRESHOLD, 2 << 20)];
    for (name, value) in settings.into_iter().chain(has_one_heap.then_some((libc::M_ARENA_MAX, 1))) {
        // SAFETY: no memory is passed, and there is no other thread yet.
        unsafe { libc::mallopt(name, value) };
    }
}
