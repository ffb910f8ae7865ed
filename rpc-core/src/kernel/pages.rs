//! Asks the kernel for huge pages. Faulting small pages in is most of the cost of a large message.

/// Advises that `bytes`, freshly allocated and about to be filled, be backed by huge pages.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub(super) fn advise_huge(bytes: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let skip = bytes.as_ptr().align_offset(HUGE_PAGE).min(bytes.len());
    let aligned = &mut bytes[skip..];
    let length = aligned.len() - aligned.len() % HUGE_PAGE;
    if length > 0 {
        // SAFETY: the range lies within memory that is borrowed exclusively, and this advice changes
        // neither its contents nor its validity. Failure only means that the pages stay small.
        unsafe { libc::madvise(aligned.as_mut_ptr().cast(), length, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn advise_huge(_: &mut [u8]) {}
