//! A description of a tensor that belongs to no engine, and its form on the wire.
//!
//! A tensor is a [`Description`] and the [`Buffers`] that hold its elements. An engine that sends its
//! tensors through [`serialize`] and [`deserialize`] writes the same bytes as any other that does, and
//! is handed only shapes that fit their buffers. Neither function copies a buffer.
//!
//! ```
//! use gradwire_autograd_core::tensor::{self, Buffers, Description, ElementType, Layout};
//! use gradwire_core::wire::Packed;
//! use gradwire_core::{Buffer, Error, ErrorKind};
//! use serde::{Deserialize, Deserializer, Serialize, Serializer};
//!
//! #[derive(Clone, Debug, PartialEq)]
//! struct Array {
//!     shape: Vec<usize>,
//!     elements: Vec<f32>,
//! }
//!
//! impl Serialize for Array {
//!     fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
//!         let describe = || Description::contiguous(ElementType::F32, &self.shape);
//!         let export = |_: &_| Ok(Buffers::new(Buffer::from_vec(self.elements.clone())));
//!         tensor::serialize(serializer, None, describe, export)
//!     }
//! }
//!
//! impl<'de> Deserialize<'de> for Array {
//!     fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
//!         tensor::deserialize(deserializer, |description, buffers| {
//!             let (ElementType::F32, Layout::Contiguous) = (description.element_type(), description.layout())
//!             else {
//!                 return Err(Error::new(ErrorKind::Decode, "an array is contiguous, and of f32"));
//!             };
//!             Ok(Self { shape: description.shape().into(), elements: buffers.values.into_vec()? })
//!         })
//!     }
//! }
//!
//! let array = Array { shape: vec![2, 2], elements: vec![1.0, 2.0, 3.0, 4.0] };
//! assert_eq!(Packed::new(&array)?.unpack::<Array, _>()?, array);
//! # Ok::<(), Error>(())
//! ```
//!
//! For a tensor to take part in gradients, its engine also hands [`Buffers::values`] to
//! [`mark_outgoing`](crate::engine::mark_outgoing) and [`adopt_incoming`](crate::engine::adopt_incoming).

mod description;
mod element;
mod wire;

pub use self::description::{Buffers, Description, Device, Layout};
pub use self::element::ElementType;
pub use self::wire::{KEY, deserialize, serialize};
