//! Receives into a vector's spare room. Clearing that first takes a quarter of a large message's time on shared memory.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::task::Poll;

use bytemuck::Pod;

/// Fills the front of what it is given, and gives that part back.
pub(crate) trait Fill:
    FnOnce(&mut [MaybeUninit<u8>]) -> Poll<io::Result<&mut [u8]>>
{
}

impl<F: FnOnce(&mut [MaybeUninit<u8>]) -> Poll<io::Result<&mut [u8]>>> Fill for F {}

/// Has `fill` write from the start of `bytes`, and says how many it has written. That is zero unless the
/// start is the end of `elements` or lies in the last one. An element that is left partial is padded with zeros.
pub(super) fn extend<T: Pod>(
    elements: &mut Vec<T>,
    bytes: Range<usize>,
    fill: impl Fill,
) -> Poll<io::Result<usize>> {
    let size = size_of::<T>();
    if bytes.start.div_ceil(size) != elements.len() {
        return Poll::Ready(Ok(0));
    }
    // SAFETY: It only shrinks. The start of a partial element stays where it is, and is not lent below.
    unsafe { elements.set_len(bytes.start / size) };
    let (kept, spare) = (bytes.start % size, elements.spare_capacity_mut());
    // SAFETY: This is the same memory, in which any bytes or none are allowed either way.
    let spare: &mut [MaybeUninit<u8>] =
        unsafe { std::slice::from_raw_parts_mut(spare.as_mut_ptr().cast(), size_of_val(spare)) };
    let room = &mut spare[kept..][..bytes.len()];
    let front = room.as_ptr().cast::<u8>();
    let polled = fill(room).map(|filled| match filled? {
        filled if filled.is_empty() || filled.as_ptr() == front => Ok(filled.len()),
        _ => Err(io::Error::other("the transport gave back other memory than it was to fill")),
    });
    let end = kept + if let Poll::Ready(Ok(filled)) = polled { filled } else { 0 };
    spare[end..end.next_multiple_of(size)].fill(MaybeUninit::new(0));
    // SAFETY: Of these bytes the first were kept and the last have just been cleared. Those between were
    // given back as a `&mut [u8]`, which proves that they are initialised. Any bytes are a `T`.
    unsafe { elements.set_len(elements.len() + end.div_ceil(size)) };
    polled
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(elements: &mut Vec<u32>, start: usize, bytes: &[u8]) -> Poll<usize> {
        let polled = extend(elements, start..12, |room: &mut [MaybeUninit<u8>]| {
            room.fill(MaybeUninit::new(0xff));
            match bytes {
                [] => Poll::Pending,
                _ => Poll::Ready(Ok(room[..bytes.len()].write_copy_of_slice(bytes))),
            }
        });
        polled.map(Result::unwrap)
    }

    #[test]
    fn pieces_may_end_inside_an_element() {
        let mut elements = Vec::with_capacity(3);
        assert_eq!(write(&mut elements, 0, &[1, 2, 3, 4, 5]), Poll::Ready(5));
        assert_eq!(write(&mut elements, 5, &[]), Poll::Pending);
        assert_eq!(write(&mut elements, 3, &[9]), Poll::Ready(0));
        assert_eq!(write(&mut elements, 5, &[6, 7, 8, 9]), Poll::Ready(4));
        assert_eq!(bytemuck::cast_slice::<_, u8>(&elements), [1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 0, 0]);
    }

    #[test]
    fn memory_that_is_not_the_front_proves_nothing() {
        let mut elements = Vec::<u8>::with_capacity(4);
        let polled = extend(&mut elements, 0..4, |room: &mut [MaybeUninit<u8>]| {
            Poll::Ready(Ok(room[2..].write_copy_of_slice(&[1, 2])))
        });
        assert!(matches!(polled, Poll::Ready(Err(_))) && elements.is_empty());
    }
}
