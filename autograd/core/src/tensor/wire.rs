//! A tensor on the wire.

use std::cell::Cell;

use gradwire_core::{Buffer, Error, ErrorKind, Result, wire};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::description::{Buffers, Description, Device, Layout};
use super::element::ElementType;

/// A tensor is a map of this one key, by which a reader that has no types can tell it from other data.
pub const KEY: &str = "$tensor";

/// Its element type's code, its shape, the index of its values' buffer, and its layout unless that is
/// contiguous, with the index of its indices' buffer.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "a tensor")]
struct Form<S, L> {
    #[serde(rename = "$tensor")]
    parts: (u8, S, u32, Option<(L, Option<u32>)>),
}

/// Writes the tensor that `describe` describes, and attaches the buffers that `export` gives.
///
/// Tensors of one message with the same `identity` travel once, and `export` runs only for the first.
/// An error of either function fails the call, with its own kind. So do buffers of the wrong size,
/// with [`ErrorKind::Encode`].
pub fn serialize<S: Serializer>(
    serializer: S,
    identity: Option<u64>,
    describe: impl FnOnce() -> Result<Description>,
    export: impl FnOnce(&Description) -> Result<Buffers>,
) -> Result<S::Ok, S::Error> {
    let description = describe().map_err(|error| {
        // serde's errors are only text. One that has passed through `attach` keeps its kind.
        ser::Error::custom(wire::attach(None, || Err(error.clone())).err().unwrap_or(error))
    })?;
    // This form has no place for any other device.
    let (layout, Device::Cpu) = (description.layout(), description.device());
    let indices = Cell::new(None);
    let values = wire::attach(identity, || {
        let buffers = export(&description)?;
        description.check(&buffers, ErrorKind::Encode)?;
        indices.set(buffers.indices.map(|it| wire::attach(None, || Ok(it))).transpose()?);
        Ok(buffers.values)
    });
    let values = values.map_err(ser::Error::custom)?;
    let layout = (*layout != Layout::Contiguous).then_some((layout, indices.get()));
    let parts = (description.element_type().code(), description.shape(), values, layout);
    Form { parts }.serialize(serializer)
}

/// Reads a tensor, and has `import` make it from buffers that are known to fit its description.
///
/// If the message names a tensor again, that gets a clone and its `import` does not run. An unknown
/// element type or buffers of the wrong size fail the call with [`ErrorKind::Decode`], and an
/// impossible shape with [`ErrorKind::LimitExceeded`].
pub fn deserialize<'de, T: Clone + 'static, D: Deserializer<'de>>(
    deserializer: D,
    import: impl FnOnce(&Description, Buffers) -> Result<T>,
) -> Result<T, D::Error> {
    let (code, shape, index, layout) = Form::<Vec<usize>, Layout>::deserialize(deserializer)?.parts;
    let tensor = ElementType::from_code(code).and_then(|element_type| {
        let (tensor, first) = wire::adopt(index, |values| {
            let mut description = Description::contiguous(element_type, &shape)?;
            let mut buffers = Buffers::new(values);
            if let Some((layout, indices)) = layout {
                description = (description.with_layout(layout))
                    .map_err(|error| Error::new(ErrorKind::Decode, error.message()))?;
                buffers.indices = indices.map(|at| wire::adopt::<Buffer>(at, Ok)).transpose()?;
            }
            description.check(&buffers, ErrorKind::Decode)?;
            Ok((import(&description, buffers)?, description))
        })?;
        if (first.element_type(), first.shape()) != (element_type, &shape) {
            let message = "two tensors of different shapes or types share a buffer";
            return Err(Error::new(ErrorKind::Decode, message));
        }
        Ok(tensor)
    });
    tensor.map_err(de::Error::custom)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use gradwire_core::wire::Packed;
    use gradwire_core::{Bytes, Width};

    use super::*;

    /// A tensor of `f32`. Those with the same `Bytes` are the same tensor.
    #[derive(Clone, Debug)]
    struct Floats(Vec<usize>, Bytes);

    impl Serialize for Floats {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serialize(
                serializer,
                Some(self.1.as_ptr().addr() as u64),
                || Description::contiguous(ElementType::F32, &self.0),
                |_| Ok(Buffers::new(Buffer::from_bytes(self.1.clone(), Width::Four))),
            )
        }
    }

    impl<'de> Deserialize<'de> for Floats {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserialize(deserializer, |description, buffers| {
                Ok(Self(description.shape().into(), buffers.values.into_bytes()))
            })
        }
    }

    type Written = BTreeMap<String, (u8, Vec<usize>, u32, ())>;

    fn form(code: u8, shape: &[usize], index: u32) -> Written {
        [(KEY.into(), (code, shape.into(), index, ()))].into()
    }

    fn floats(shape: &[usize], bytes: usize) -> Floats {
        Floats(shape.into(), vec![0; bytes].into())
    }

    #[track_caller]
    fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
        let error = outcome.err().expect("it is refused");
        assert!(error.kind() == kind && error.message().contains(words), "{error}");
    }

    #[test]
    fn a_tensor_is_its_code_its_shape_and_an_index_and_travels_once_without_a_copy() -> Result<()> {
        let (matrix, scalar) = (floats(&[2, 3], 24), floats(&[], 4));
        let sent = vec![matrix.clone(), scalar, matrix];
        let packed = Packed::new(&sent)?;
        let written: Vec<Written> = packed.clone().unpack()?;
        assert_eq!(written, [form(7, &[2, 3], 0), form(7, &[], 1), form(7, &[2, 3], 0)]);
        let places =
            |all: Vec<Floats>| Vec::from_iter(all.into_iter().map(|it| (it.0, it.1.as_ptr())));
        assert_eq!(places(packed.unpack()?), places(sent));
        Ok(())
    }

    #[test]
    fn a_wrong_description_is_not_sent_and_its_error_keeps_its_kind() {
        let send = |shape: &[usize], bytes| Packed::new(&floats(shape, bytes));
        assert_fails(send(&[2, 3], 20), ErrorKind::Encode, "takes 24 bytes, but came with 20");
        assert_fails(send(&[1; 65], 4), ErrorKind::LimitExceeded, "limit of 64");
    }

    #[test]
    fn a_wrong_description_is_not_imported() -> Result<()> {
        // After a sound tensor with buffer 0, one that is written by hand. Buffer 1 has 8 bytes.
        let receive = |code: u8, shape: &[usize], index: u32| {
            let value = (floats(&[1], 4), form(code, shape, index), floats(&[2], 8));
            Packed::new(&value)?.unpack::<(Floats, Floats, Written), _>()
        };
        assert_eq!(receive(7, &[2, 1], 1)?.1.0, [2, 1]);
        assert_fails(receive(200, &[2], 1), ErrorKind::Decode, "200 names no element type");
        assert_fails(receive(7, &[3], 1), ErrorKind::Decode, "takes 12 bytes, but came with 8");
        assert_fails(receive(7, &[usize::MAX], 1), ErrorKind::LimitExceeded, "address space");
        assert_fails(receive(7, &[2], 2), ErrorKind::Decode, "no buffer 2");
        assert_fails(receive(7, &[9], 0), ErrorKind::Decode, "share a buffer");
        assert_fails(receive(3, &[1], 0), ErrorKind::Decode, "share a buffer");
        Ok(())
    }
}
