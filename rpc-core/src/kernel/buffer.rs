//! The large parts of a message, which never pass through the serializer.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use std::{fmt, io};

use bytemuck::Pod;
use bytemuck::allocation::{try_cast_vec, try_zeroed_vec};
use bytes::Bytes;

use super::deferral::Deferred;
use super::error::{Error, ErrorKind, Result};
use super::pages;
use super::uninit::{self, Fill};

/// The size of one element of a [`Buffer`], which is all that a receiver needs to align it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Width {
    /// Such as `u8`.
    One = 1,
    /// Such as `f16`.
    Two = 2,
    /// Such as `f32`.
    Four = 4,
    /// Such as `f64`.
    Eight = 8,
}

impl Width {
    /// The width of that many bytes, if there is one.
    pub const fn from_bytes(bytes: usize) -> Option<Self> {
        match bytes {
            1 => Some(Self::One),
            2 => Some(Self::Two),
            4 => Some(Self::Four),
            8 => Some(Self::Eight),
            _ => None,
        }
    }

    /// Its size in bytes.
    pub const fn bytes(self) -> usize {
        self as usize
    }
}

/// The elements of a tensor, or any other large run of bytes.
///
/// It is sent from where it lies, and received into an allocation that a `Vec` of the element
/// type adopts without copying.
///
/// ```
/// # use gradwire_core::Buffer;
/// let buffer = Buffer::from_vec(vec![1f32, 2.0]);
/// assert_eq!((buffer.as_bytes().len(), buffer.width().bytes()), (8, 4));
/// assert_eq!(buffer.into_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), gradwire_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Buffer {
    storage: Storage,
    tag: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Clone)]
enum Storage {
    /// The owner of the bytes may be foreign.
    Shared(Deferred<Bytes>, Width),
    One(Vec<u8>),
    Two(Vec<u16>),
    Four(Vec<u32>),
    Eight(Vec<u64>),
}

impl Buffer {
    /// Shares `bytes`, which hold elements of `width`. [`Bytes::from_owner`] lends any storage.
    pub fn from_bytes(bytes: Bytes, width: Width) -> Self {
        Self { storage: Storage::Shared(Deferred(bytes), width), tag: None }
    }

    /// Takes `elements` over. Numbers are not copied.
    pub fn from_vec<T: Pod>(elements: Vec<T>) -> Self {
        let storage = (try_cast_vec(elements).map(Storage::Four))
            .or_else(|(_, elements)| try_cast_vec(elements).map(Storage::Eight))
            .or_else(|(_, elements)| try_cast_vec(elements).map(Storage::Two))
            .or_else(|(_, elements)| try_cast_vec(elements).map(Storage::One))
            .unwrap_or_else(|(_, elements)| Storage::One(bytemuck::cast_slice(&elements).to_vec()));
        Self { storage, tag: None }
    }

    /// Allocates `bytes` zeros for an agent to receive into, or fails if there is no such memory.
    pub fn zeroed(bytes: usize, width: Width) -> Result<Self> {
        let count = elements_in(bytes, width.bytes())?;
        let storage = match width {
            Width::One => try_zeroed_vec(count).map(Storage::One),
            Width::Two => try_zeroed_vec(count).map(Storage::Two),
            Width::Four => try_zeroed_vec(count).map(Storage::Four),
            Width::Eight => try_zeroed_vec(count).map(Storage::Eight),
        };
        let mut buffer = Self { storage: storage.map_err(|()| no_memory(bytes))?, tag: None };
        pages::advise_huge(buffer.as_mut_bytes());
        Ok(buffer)
    }

    /// An empty buffer with room to [grow](Self::grow_to) to `bytes`.
    pub(crate) fn reserved(bytes: usize, width: Width) -> Result<Self> {
        fn reserve<T>(count: usize) -> Option<Vec<T>> {
            let mut elements = Vec::new();
            elements.try_reserve_exact(count).ok()?;
            pages::advise_huge(elements.spare_capacity_mut());
            Some(elements)
        }
        let count = elements_in(bytes, width.bytes())?;
        let storage = match width {
            Width::One => reserve(count).map(Storage::One),
            Width::Two => reserve(count).map(Storage::Two),
            Width::Four => reserve(count).map(Storage::Four),
            Width::Eight => reserve(count).map(Storage::Eight),
        };
        Ok(Self { storage: storage.ok_or_else(|| no_memory(bytes))?, tag: None })
    }

    /// Adds zeros to a [reserved](Self::reserved) buffer until it has at least `bytes`.
    pub(crate) fn grow_to(&mut self, bytes: usize) {
        // `resize` would take seconds for each gigabyte in an unoptimised build.
        fn grow<T: Pod>(elements: &mut Vec<T>, bytes: usize) {
            let zeros: &[T] = bytemuck::cast_slice(&[0u64; 256]);
            while let missing @ 1.. = bytes.div_ceil(size_of::<T>()).saturating_sub(elements.len())
            {
                elements.extend_from_slice(&zeros[..missing.min(zeros.len())]);
            }
        }
        match &mut self.storage {
            Storage::Shared(..) => {}
            Storage::One(elements) => grow(elements, bytes),
            Storage::Two(elements) => grow(elements, bytes),
            Storage::Four(elements) => grow(elements, bytes),
            Storage::Eight(elements) => grow(elements, bytes),
        }
    }

    /// Has `fill` write to those `bytes` of a [reserved](Self::reserved) buffer, unless it has grown past their start.
    pub(crate) fn extend(
        &mut self,
        bytes: Range<usize>,
        fill: impl Fill,
    ) -> Poll<io::Result<usize>> {
        match &mut self.storage {
            Storage::Shared(..) => Poll::Ready(Ok(0)),
            Storage::One(elements) => uninit::extend(elements, bytes, fill),
            Storage::Two(elements) => uninit::extend(elements, bytes, fill),
            Storage::Four(elements) => uninit::extend(elements, bytes, fill),
            Storage::Eight(elements) => uninit::extend(elements, bytes, fill),
        }
    }

    /// The size of one element.
    pub fn width(&self) -> Width {
        match self.storage {
            Storage::Shared(_, width) => width,
            Storage::One(_) => Width::One,
            Storage::Two(_) => Width::Two,
            Storage::Four(_) => Width::Four,
            Storage::Eight(_) => Width::Eight,
        }
    }

    /// The contents.
    pub fn as_bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Shared(bytes, _) => &bytes.0,
            Storage::One(elements) => elements,
            Storage::Two(elements) => bytemuck::cast_slice(elements),
            Storage::Four(elements) => bytemuck::cast_slice(elements),
            Storage::Eight(elements) => bytemuck::cast_slice(elements),
        }
    }

    /// The contents, to write to. Shared bytes are copied first, and lose their width.
    pub fn as_mut_bytes(&mut self) -> &mut [u8] {
        if let Storage::Shared(bytes, _) = &self.storage {
            self.storage = Storage::One(bytes.0.to_vec());
        }
        match &mut self.storage {
            Storage::Shared(..) => &mut [],
            Storage::One(elements) => elements,
            Storage::Two(elements) => bytemuck::cast_slice_mut(elements),
            Storage::Four(elements) => bytemuck::cast_slice_mut(elements),
            Storage::Eight(elements) => bytemuck::cast_slice_mut(elements),
        }
    }

    /// The contents as shared bytes, without copying.
    pub fn into_bytes(mut self) -> Bytes {
        self.tag = None;
        match &mut self.storage {
            Storage::Shared(bytes, _) => std::mem::take(&mut bytes.0),
            _ => Bytes::from_owner(self),
        }
    }

    /// The same contents, which clones then share.
    pub(crate) fn into_shared(self) -> Self {
        let width = self.width();
        Self::from_bytes(self.into_bytes(), width)
    }

    /// The contents as elements. A received buffer is not copied if `T` has its width.
    pub fn into_vec<T: Pod>(self) -> Result<Vec<T>> {
        fn copy<T: Pod>(bytes: &[u8]) -> Result<Vec<T>> {
            let count = elements_in(bytes.len(), size_of::<T>())?;
            let mut elements = try_zeroed_vec(count).map_err(|()| no_memory(bytes.len()))?;
            bytemuck::cast_slice_mut(&mut elements).copy_from_slice(bytes);
            Ok(elements)
        }
        fn adopt<A: Pod, T: Pod>(elements: Vec<A>) -> Result<Vec<T>> {
            try_cast_vec(elements).or_else(|(_, elements)| copy(bytemuck::cast_slice(&elements)))
        }
        match self.storage {
            Storage::Shared(bytes, _) => copy(&bytes.0),
            Storage::One(elements) => adopt(elements),
            Storage::Two(elements) => adopt(elements),
            Storage::Four(elements) => adopt(elements),
            Storage::Eight(elements) => adopt(elements),
        }
    }

    /// Leaves a note that stays on this worker.
    ///
    /// On the way out, a value's `Serialize` tells an [`Extension`](crate::Extension) where the
    /// bytes came from. On the way in, an extension tells `Deserialize` what they belong to.
    pub fn set_tag(&mut self, tag: Arc<dyn Any + Send + Sync>) {
        self.tag = Some(tag);
    }

    /// The note left by [`set_tag`](Self::set_tag), if it is a `T`.
    pub fn tag<T: Any>(&self) -> Option<&T> {
        self.tag.as_ref()?.downcast_ref()
    }

    pub(crate) fn take_tag(&mut self) -> Option<Arc<dyn Any + Send + Sync>> {
        self.tag.take()
    }
}

fn elements_in(bytes: usize, width: usize) -> Result<usize> {
    if bytes.checked_rem(width) != Some(0) {
        let message = format!("a buffer of {bytes} bytes does not hold elements of {width} bytes");
        return Err(Error::new(ErrorKind::Decode, message));
    }
    Ok(bytes / width)
}

fn no_memory(bytes: usize) -> Error {
    Error::new(ErrorKind::LimitExceeded, format!("there is no memory for {bytes} bytes"))
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes, width {})", self.as_bytes().len(), self.width().bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_received_buffer_becomes_a_typed_vec_in_place() {
        let mut buffer = Buffer::zeroed(8, Width::Four).unwrap();
        buffer.as_mut_bytes().copy_from_slice(bytemuck::cast_slice(&[1.5f32, -2.0]));
        let place = buffer.as_bytes().as_ptr();
        let elements = buffer.into_vec::<f32>().unwrap();
        assert_eq!((elements.as_ptr().cast(), &elements[..]), (place, &[1.5, -2.0][..]));
    }

    #[test]
    fn ragged_and_impossible_sizes_are_errors() {
        assert_eq!(Buffer::zeroed(6, Width::Four).unwrap_err().kind(), ErrorKind::Decode);
        let impossible = Buffer::zeroed(usize::MAX, Width::One).unwrap_err();
        assert_eq!(impossible.kind(), ErrorKind::LimitExceeded);
        assert!(Buffer::from_vec(vec![0u8; 3]).into_vec::<u16>().is_err());
    }
}
