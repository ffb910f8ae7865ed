//! serde's data model as CBOR.

use ciborium_ll::{Header, simple, tag};
use serde::ser::{self, Error as _, Serialize, Serializer};

use super::reader::Reader;
use super::{
    BREAK, Depth, FLOAT_32, Fault, MAX_NESTING, MAX_OPTIONS, NULL, SOME, SOME_TAG, TAG_ENUM,
    TAGGED, UNTAGGED, head, is_signalling,
};

type Result<T = ()> = std::result::Result<T, Fault>;

pub(super) struct Writer<'a> {
    bytes: &'a mut Vec<u8>,
    nesting: Depth<MAX_NESTING>,
    options: Depth<MAX_OPTIONS>,
}

impl<'a> Writer<'a> {
    #[inline]
    pub(super) fn new(bytes: &'a mut Vec<u8>) -> Self {
        Self { bytes, nesting: Depth::default(), options: Depth::default() }
    }

    #[inline]
    fn header(&mut self, header: Header) -> Result {
        head::write(header, self.bytes)
    }

    /// Writes the magnitude of an integer that does not fit in a header.
    fn big_integer(&mut self, tag: u64, magnitude: u128) -> Result {
        self.header(Header::Tag(tag))?;
        self.serialize_bytes(&magnitude.to_be_bytes()[magnitude.leading_zeros() as usize / 8..])
    }

    /// Begins the map of one key that holds a variant's data.
    #[inline]
    fn variant(&mut self, name: &str) -> Result {
        self.nesting.enter()?;
        self.header(Header::Map(Some(1)))?;
        self.serialize_str(name)
    }

    /// Begins an array or a map, whose end leaves `levels` of nesting.
    #[inline]
    fn items<'w>(
        &'w mut self,
        header: impl FnOnce(Option<usize>) -> Header,
        length: Option<usize>,
        levels: usize,
    ) -> Result<Items<'w, 'a>> {
        self.nesting.enter()?;
        self.header(header(length))?;
        Ok(Items { writer: self, length, written: 0, levels, is_tag: false })
    }

    fn tag(&mut self, number: &(impl Serialize + ?Sized)) -> Result {
        let mut encoded = Vec::new();
        number.serialize(&mut Writer::new(&mut encoded))?;
        match Reader::read_whole(&encoded)? {
            SOME_TAG => Err(Fault::custom(format_args!("the CBOR tag {SOME_TAG} is reserved"))),
            number => self.header(Header::Tag(number)),
        }
    }
}

macro_rules! widen {
    ($wide:ident: $($method:ident $narrow:ty),*) => {$(
        #[inline]
        fn $method(self, value: $narrow) -> Result {
            self.$wide(value.into())
        }
    )*};
}

impl<'w, 'a> Serializer for &'w mut Writer<'a> {
    type Ok = ();
    type Error = Fault;
    type SerializeSeq = Items<'w, 'a>;
    type SerializeTuple = Items<'w, 'a>;
    type SerializeTupleStruct = Items<'w, 'a>;
    type SerializeTupleVariant = Items<'w, 'a>;
    type SerializeMap = Items<'w, 'a>;
    type SerializeStruct = Items<'w, 'a>;
    type SerializeStructVariant = Items<'w, 'a>;

    widen!(serialize_i64: serialize_i8 i8, serialize_i16 i16, serialize_i32 i32);
    widen!(serialize_u64: serialize_u8 u8, serialize_u16 u16, serialize_u32 u32);

    #[inline]
    fn serialize_bool(self, value: bool) -> Result {
        self.header(Header::Simple(if value { simple::TRUE } else { simple::FALSE }))
    }

    #[inline]
    fn serialize_i64(self, value: i64) -> Result {
        self.header(u64::try_from(value).map_or(Header::Negative(!value as u64), Header::Positive))
    }

    #[inline]
    fn serialize_u64(self, value: u64) -> Result {
        self.header(Header::Positive(value))
    }

    fn serialize_i128(self, value: i128) -> Result {
        match (u128::try_from(value), u64::try_from(!value)) {
            (Ok(positive), _) => self.serialize_u128(positive),
            (_, Ok(small)) => self.header(Header::Negative(small)),
            _ => self.big_integer(tag::BIGNEG, !value as u128),
        }
    }

    fn serialize_u128(self, value: u128) -> Result {
        match u64::try_from(value) {
            Ok(small) => self.serialize_u64(small),
            Err(_) => self.big_integer(tag::BIGPOS, value),
        }
    }

    #[inline]
    fn serialize_f32(self, value: f32) -> Result {
        // A header tries a narrower float, which has no room for these bits.
        const LOW_BITS: u32 = (1 << 13) - 1;
        if value.to_bits() & LOW_BITS == 0 && !is_signalling(value) {
            return self.serialize_f64(value.into());
        }
        let [a, b, c, d] = value.to_be_bytes();
        self.bytes.extend_from_slice(&[FLOAT_32, a, b, c, d]);
        Ok(())
    }

    #[inline]
    fn serialize_f64(self, value: f64) -> Result {
        self.header(Header::Float(value))
    }

    fn serialize_char(self, value: char) -> Result {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Result {
        self.header(Header::Text(Some(value.len())))?;
        self.bytes.extend_from_slice(value.as_bytes());
        Ok(())
    }

    #[inline]
    fn serialize_bytes(self, value: &[u8]) -> Result {
        self.header(Header::Bytes(Some(value.len())))?;
        self.bytes.extend_from_slice(value);
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Result {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        let start = self.bytes.len();
        self.options.enter()?;
        value.serialize(&mut *self)?;
        self.options.leave(1);
        let written = &self.bytes[start..];
        if written == [NULL] || written.starts_with(SOME) {
            self.bytes.splice(start..start, SOME.iter().copied());
        }
        Ok(())
    }

    #[inline]
    fn serialize_unit(self) -> Result {
        self.bytes.push(NULL);
        Ok(())
    }

    #[inline]
    fn serialize_unit_struct(self, _: &'static str) -> Result {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result {
        self.serialize_str(variant)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result {
        value.serialize(self)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result {
        match (name, variant) {
            (TAG_ENUM, UNTAGGED) => self.nesting.enter()?,
            _ => self.variant(variant)?,
        }
        value.serialize(&mut *self)?;
        self.nesting.leave(1);
        Ok(())
    }

    #[inline]
    fn serialize_seq(self, length: Option<usize>) -> Result<Items<'w, 'a>> {
        self.items(Header::Array, length, 1)
    }

    #[inline]
    fn serialize_tuple(self, length: usize) -> Result<Items<'w, 'a>> {
        self.serialize_seq(Some(length))
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &'static str, length: usize) -> Result<Items<'w, 'a>> {
        self.serialize_seq(Some(length))
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        length: usize,
    ) -> Result<Items<'w, 'a>> {
        if (name, variant) == (TAG_ENUM, TAGGED) {
            self.nesting.enter()?;
            return Ok(Items {
                writer: self,
                length: Some(1),
                written: 0,
                levels: 1,
                is_tag: true,
            });
        }
        self.variant(variant)?;
        self.items(Header::Array, Some(length), 2)
    }

    #[inline]
    fn serialize_map(self, length: Option<usize>) -> Result<Items<'w, 'a>> {
        self.items(Header::Map, length, 1)
    }

    #[inline]
    fn serialize_struct(self, _: &'static str, length: usize) -> Result<Items<'w, 'a>> {
        self.serialize_map(Some(length))
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        length: usize,
    ) -> Result<Items<'w, 'a>> {
        self.variant(variant)?;
        self.items(Header::Map, Some(length), 2)
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

/// An array or a map that is being written.
pub(super) struct Items<'w, 'a> {
    writer: &'w mut Writer<'a>,
    length: Option<usize>,
    written: usize,
    levels: usize,
    /// The next item is the number of a tag.
    is_tag: bool,
}

impl Items<'_, '_> {
    #[inline]
    fn item(&mut self, value: &(impl Serialize + ?Sized)) -> Result {
        self.written += 1;
        value.serialize(&mut *self.writer)
    }

    #[inline]
    fn finish(self) -> Result {
        self.writer.nesting.leave(self.levels);
        match (self.length, self.written) {
            (None, _) => self.writer.bytes.push(BREAK),
            // The items that follow would be read in the wrong places.
            (Some(length), written) if written != length => {
                let cause = format_args!("it announced {length} items, and gave {written}");
                return Err(Fault::custom(cause));
            }
            _ => {}
        }
        Ok(())
    }
}

macro_rules! sequence {
    ($($kind:ident $method:ident),*) => {$(
        impl ser::$kind for Items<'_, '_> {
            type Ok = ();
            type Error = Fault;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
                if self.is_tag {
                    self.is_tag = false;
                    return self.writer.tag(value);
                }
                self.item(value)
            }

            #[inline]
            fn end(self) -> Result {
                self.finish()
            }
        }
    )*};
}

sequence!(SerializeSeq serialize_element, SerializeTuple serialize_element);
sequence!(SerializeTupleStruct serialize_field, SerializeTupleVariant serialize_field);

macro_rules! fields {
    ($($kind:ident),*) => {$(
        impl ser::$kind for Items<'_, '_> {
            type Ok = ();
            type Error = Fault;

            #[inline]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result {
                self.writer.serialize_str(name)?;
                self.item(value)
            }

            #[inline]
            fn end(self) -> Result {
                self.finish()
            }
        }
    )*};
}

fields!(SerializeStruct, SerializeStructVariant);

impl ser::SerializeMap for Items<'_, '_> {
    type Ok = ();
    type Error = Fault;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result {
        key.serialize(&mut *self.writer)
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        self.item(value)
    }

    #[inline]
    fn end(self) -> Result {
        self.finish()
    }
}
