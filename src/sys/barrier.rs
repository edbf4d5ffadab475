//! Ordering that a NIC observes too.

/// Puts this thread's earlier loads and stores before its later stores, as a device that reads memory sees them.
#[inline(always)]
pub fn release_to_device() {
    // A release fence covers only the inner shareable domain, and a device may be outside it.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no register and no memory.
    unsafe {
        std::arch::asm!("dmb osh", options(nostack, preserves_flags))
    };
    #[cfg(not(target_arch = "aarch64"))]
    std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
}
