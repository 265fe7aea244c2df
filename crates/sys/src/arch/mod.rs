//! What differs between the processors that we run on.

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    target_pointer_width = "64",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("agentsh runs on 64-bit Linux, on x86-64 or AArch64");

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;

/// `None` for a call that was made through another architecture's interface.
pub fn native_number(architecture: u32, number: i64) -> Option<i64> {
    (architecture == AUDIT_ARCH && number & i64::from(FOREIGN_BIT) == 0).then_some(number)
}
