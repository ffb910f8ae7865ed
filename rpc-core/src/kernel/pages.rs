//! Asks the kernel for huge pages. Faulting small pages in is most of the cost of a large message.

/// Advises that `memory`, freshly allocated and about to be filled, be backed by huge pages.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub(super) fn advise_huge<T>(memory: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let (bytes, start) = (size_of_val(memory), memory.as_mut_ptr().cast::<u8>());
    let skip = start.align_offset(HUGE_PAGE).min(bytes);
    let length = (bytes - skip) / HUGE_PAGE * HUGE_PAGE;
    if length > 0 {
        // SAFETY: the range lies within memory that is borrowed exclusively, and this advice changes
        // neither its contents nor its validity. Failure only means that the pages stay small.
        unsafe { libc::madvise(start.add(skip).cast(), length, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn advise_huge<T>(_: &mut [T]) {}
