//! Runs a loop with wider vectors than the build may assume.
//!
//! Adam is bound by its roots and divisions, and takes half the time with AVX2 that it does with the
//! baseline of x86-64. The results are the same to the bit, since Rust fuses and reorders nothing.

#![allow(unsafe_code)]

/// Calls `work`, which must be inlined to gain anything.
#[inline]
pub(super) fn with_wide_vectors(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: All that the function needs is AVX2, which this processor has.
        return unsafe { with_avx2(work) };
    }
    work();
}
