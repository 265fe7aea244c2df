//! What the C library and the standard library would have provided.

use alloc::vec::Vec;
use core::alloc::{GlobalAlloc, Layout};
use core::arch::global_asm;
use core::ffi::{CStr, c_char};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use agentsh_shell_shim::sys;

// The compiler calls the string functions by name, and would turn a loop in Rust back into a call.
// Nothing unwinds, but the precompiled `core` and `alloc` refer to the last two symbols.
#[cfg(target_arch = "x86_64")]
global_asm!(
    ".globl _start, memcpy, memmove, memset, memcmp, bcmp, strlen, rust_eh_personality, _Unwind_Resume",
    "_start: mov rdi, rsp; and rsp, -16; call {enter}",
    "memmove: mov rax, rdi; sub rax, rsi; cmp rax, rdx; jae 2f",
    "    mov rax, rdi; lea rsi, [rsi + rdx - 1]; lea rdi, [rdi + rdx - 1]; mov rcx, rdx; std; rep movsb; cld; ret",
    "memcpy: 2: mov rax, rdi; mov rcx, rdx; rep movsb; ret",
    "memset: mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
    "memcmp: bcmp: xor eax, eax; mov rcx, rdx; repe cmpsb; je 3f",
    "    movzx eax, byte ptr [rdi - 1]; movzx ecx, byte ptr [rsi - 1]; sub eax, ecx; 3: ret",
    "strlen: mov rax, -1; 4: inc rax; cmp byte ptr [rdi + rax], 0; jne 4b; ret",
    "rust_eh_personality: _Unwind_Resume: ud2",
    enter = sym enter,
);

#[cfg(target_arch = "aarch64")]
global_asm!(
    ".globl _start, memcpy, memmove, memset, memcmp, bcmp, strlen, rust_eh_personality, _Unwind_Resume",
    ".balign 4",
    "_start: mov x0, sp; bl {enter}",
    "memmove: sub x3, x0, x1; cmp x3, x2; b.hs 3f",
    "    2: subs x2, x2, 1; ldrb w4, [x1, x2]; strb w4, [x0, x2]; b.ne 2b; ret",
    "memcpy: 3: mov x3, x0",
    "    4: cbz x2, 9f; ldrb w4, [x1], 1; strb w4, [x3], 1; sub x2, x2, 1; b 4b",
    "memset: 5: cbz x2, 9f; sub x2, x2, 1; strb w1, [x0, x2]; b 5b",
    "memcmp: bcmp: mov x3, x0; mov w0, 0",
    "    6: cbz x2, 9f; ldrb w4, [x3], 1; ldrb w5, [x1], 1; sub x2, x2, 1; subs w0, w4, w5; b.eq 6b; ret",
    "strlen: mov x1, x0; mov x0, -1; 7: add x0, x0, 1; ldrb w2, [x1, x0]; cbnz w2, 7b",
    "9: ret",
    "rust_eh_personality: _Unwind_Resume: udf 0",
    enter = sym enter,
);

/// # Safety
/// `stack` is as the kernel leaves it: a count, then two lists of strings that each end in a null.
unsafe extern "C" fn enter(stack: *const *const c_char) -> ! {
    let mut next = stack;
    let mut list = || -> Vec<&'static CStr> {
        // SAFETY: see above; those strings last as long as the process.
        core::iter::from_fn(|| unsafe {
            next = next.add(1);
            (!(*next).is_null()).then(|| CStr::from_ptr(*next))
        })
        .collect()
    };
    let (argv, environment) = (list(), list());
    crate::main(&argv, &environment)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    crate::fail(126, &[b"internal error in the shim"])
}

/// Hands out memory in order. Only the latest block is taken back, which is all that the
/// short-lived buffers of a long-running command need.
struct Arena {
    next: AtomicUsize,
    end: AtomicUsize,
}

#[global_allocator]
static ARENA: Arena = Arena { next: AtomicUsize::new(0), end: AtomicUsize::new(0) };

// SAFETY: the shim has one thread, and blocks never overlap: `next` only passes back over the
// block that is being freed.
unsafe impl GlobalAlloc for Arena {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut start = self.next.load(Relaxed).next_multiple_of(layout.align());
        if start + layout.size() > self.end.load(Relaxed) {
            let length = layout.size().max(256 << 10);
            let Ok(pages) = sys::map(length) else { return core::ptr::null_mut() };
            self.end.store(pages + length, Relaxed);
            start = pages;
        }
        self.next.store(start + layout.size(), Relaxed);
        start as *mut u8
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if block as usize + layout.size() == self.next.load(Relaxed) {
            self.next.store(block as usize, Relaxed);
        }
    }
}
