//! CBOR as serde's data model.

use std::borrow::Cow;

use ciborium_ll::{Header, simple, tag};
use serde::de::value::SeqDeserializer;
use serde::de::{Deserialize, Deserializer, Error as _, Unexpected, Visitor};

use super::access::{Items, Tag, Variant};
use super::{
    BREAK, Depth, FLOAT_32, Fault, MAX_NESTING, MAX_OPTIONS, NULL, SOME, SOME_TAG, TAG_ENUM,
    UNDEFINED, head, is_signalling,
};

pub(super) type Result<T> = std::result::Result<T, Fault>;

pub(super) struct Reader<'de> {
    rest: &'de [u8],
    nesting: Depth<MAX_NESTING>,
    options: Depth<MAX_OPTIONS>,
}

impl<'de> Reader<'de> {
    /// Reads one value, which must take all of `bytes`.
    #[inline]
    pub(super) fn read_whole<T: Deserialize<'de>>(bytes: &'de [u8]) -> Result<T> {
        let mut reader = Self { rest: bytes, nesting: Depth::default(), options: Depth::default() };
        let value = T::deserialize(&mut reader)?;
        if reader.rest.is_empty() {
            Ok(value)
        } else {
            Err(Fault::custom("there is more than that"))
        }
    }

    /// No more items than this can follow.
    #[inline]
    pub(super) fn remaining(&self) -> usize {
        self.rest.len()
    }

    /// Passes `prefix`, if that comes next.
    #[inline]
    pub(super) fn skip(&mut self, prefix: &[u8]) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    #[inline]
    fn header(&mut self) -> Result<Header> {
        head::read(&mut self.rest)
    }

    /// Passes tags that a type has not asked for, and gives the header that follows without passing it.
    #[inline]
    fn peek(&mut self) -> Result<(Header, &'de [u8])> {
        loop {
            let mut after = self.rest;
            match head::read(&mut after)? {
                Header::Tag(number) if !matches!(number, tag::BIGPOS | tag::BIGNEG) => {
                    self.rest = after;
                }
                header => return Ok((header, after)),
            }
        }
    }

    #[inline]
    fn untagged_header(&mut self) -> Result<Header> {
        let (header, after) = self.peek()?;
        self.rest = after;
        Ok(header)
    }

    /// The contents of a string. One of no length comes in pieces, which have headers of its `kind`.
    #[inline]
    fn string(
        &mut self,
        length: Option<usize>,
        kind: fn(Option<usize>) -> Header,
    ) -> Result<Cow<'de, [u8]>> {
        if let Some(length) = length {
            return self.rest.split_off(..length).map(Cow::Borrowed).ok_or(Fault::Malformed);
        }
        let mut whole = Vec::new();
        while !self.skip(&[BREAK]) {
            match self.header()? {
                header @ (Header::Bytes(Some(length)) | Header::Text(Some(length)))
                    if header == kind(Some(length)) =>
                {
                    whole.extend(self.rest.split_off(..length).ok_or(Fault::Malformed)?);
                }
                _ => return Err(Fault::Malformed),
            }
        }
        Ok(Cow::Owned(whole))
    }

    #[inline]
    fn text<V: Visitor<'de>>(&mut self, length: Option<usize>, visitor: V) -> Result<V::Value> {
        let bytes = self.string(length, Header::Text)?;
        visitor.visit_str(str::from_utf8(&bytes).map_err(|_| Fault::Malformed)?)
    }

    /// The integer that `header` begins, as `T`.
    #[inline]
    fn integer<T: TryFrom<u128> + TryFrom<i128>>(&mut self, header: Header) -> Result<T> {
        let (is_negative, magnitude) = match header {
            Header::Positive(magnitude) => (false, magnitude.into()),
            Header::Negative(magnitude) => (true, magnitude.into()),
            Header::Tag(number) => (number == tag::BIGNEG, self.big_magnitude()?),
            header => return Err(unexpected(header, "integer")),
        };
        let integer = if is_negative {
            i128::try_from(magnitude).ok().and_then(|magnitude| T::try_from(!magnitude).ok())
        } else {
            T::try_from(magnitude).ok()
        };
        integer.ok_or_else(out_of_range)
    }

    fn big_magnitude(&mut self) -> Result<u128> {
        let digits = match self.header()? {
            Header::Bytes(length) => self.string(length, Header::Bytes)?,
            header => return Err(unexpected(header, "bytes")),
        };
        let append = |sum: u128, &digit| Some(sum.checked_mul(256)? | u128::from(digit));
        digits.iter().try_fold(0, append).ok_or_else(out_of_range)
    }

    /// Passes an `f32` if one comes next. A header would widen it, which changes a signalling NaN.
    #[inline]
    fn float_32(&mut self) -> Option<f32> {
        let &[FLOAT_32, a, b, c, d, ref after @ ..] = self.rest else { return None };
        self.rest = after;
        Some(f32::from_be_bytes([a, b, c, d]))
    }

    #[inline]
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.nesting.enter()?;
        let value = read(self);
        self.nesting.leave(1);
        value
    }

    #[inline]
    fn some<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        self.options.enter()?;
        let value = visitor.visit_some(&mut *self);
        self.options.leave(1);
        value
    }

    #[inline]
    fn array<V: Visitor<'de>>(&mut self, length: Option<usize>, visitor: V) -> Result<V::Value> {
        self.nested(|reader| Items::visit(reader, length, |items| visitor.visit_seq(items)))
    }

    #[inline]
    fn map<V: Visitor<'de>>(&mut self, length: Option<usize>, visitor: V) -> Result<V::Value> {
        self.nested(|reader| Items::visit(reader, length, |items| visitor.visit_map(items)))
    }

    /// Whether a string of bytes that fits in 128 bits comes next.
    fn has_short_bytes(&self) -> bool {
        matches!(head::read(&mut &*self.rest), Ok(Header::Bytes(Some(..=16))))
    }
}

/// It may have been sent as an `f64`, and a visitor need not take anything else.
#[inline]
fn visit_float_32<'de, V: Visitor<'de>>(value: f32, visitor: V) -> Result<V::Value> {
    if is_signalling(value) { visitor.visit_f32(value) } else { visitor.visit_f64(value.into()) }
}

fn out_of_range() -> Fault {
    Fault::custom("an integer is out of range")
}

fn unexpected(header: Header, expected: &'static str) -> Fault {
    let found = match header {
        Header::Positive(value) => Unexpected::Unsigned(value),
        Header::Negative(value) => match i64::try_from(value) {
            Ok(value) => Unexpected::Signed(!value),
            Err(_) => Unexpected::Other("negative integer"),
        },
        Header::Float(value) => Unexpected::Float(value),
        Header::Simple(simple::FALSE) => Unexpected::Bool(false),
        Header::Simple(simple::TRUE) => Unexpected::Bool(true),
        Header::Simple(simple::NULL | simple::UNDEFINED) => Unexpected::Other("null"),
        Header::Bytes(_) => Unexpected::Other("bytes"),
        Header::Text(_) => Unexpected::Other("string"),
        Header::Array(_) => Unexpected::Seq,
        Header::Map(_) => Unexpected::Map,
        Header::Tag(_) => Unexpected::Other("tag"),
        Header::Simple(_) | Header::Break => return Fault::Malformed,
    };
    Fault::invalid_type(found, &expected)
}

macro_rules! integers {
    ($($visit:ident: $($method:ident)*;)*) => {$($(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            let header = self.untagged_header()?;
            visitor.$visit(self.integer(header)?)
        }
    )*)*};
}

macro_rules! forward {
    ($($method:ident($($unused:ty),*) => $to:ident;)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $(_: $unused,)* visitor: V) -> Result<V::Value> {
            self.$to(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Reader<'de> {
    type Error = Fault;

    integers! {
        visit_i64: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64;
        visit_u64: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64;
        visit_i128: deserialize_i128;
        visit_u128: deserialize_u128;
    }

    forward! {
        deserialize_f32() => deserialize_f64;
        deserialize_string() => deserialize_str;
        deserialize_unit_struct(&'static str) => deserialize_unit;
        deserialize_tuple(usize) => deserialize_seq;
        deserialize_tuple_struct(&'static str, usize) => deserialize_seq;
        deserialize_struct(&'static str, &'static [&'static str]) => deserialize_map;
        deserialize_ignored_any() => deserialize_any;
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if let Some(value) = self.float_32() {
            return visit_float_32(value, visitor);
        }
        let header = self.header()?;
        match header {
            Header::Positive(value) => visitor.visit_u64(value),
            Header::Negative(magnitude) => match i64::try_from(magnitude) {
                Ok(magnitude) => visitor.visit_i64(!magnitude),
                Err(_) => visitor.visit_i128(!i128::from(magnitude)),
            },
            Header::Float(value) => visitor.visit_f64(value),
            Header::Simple(simple::FALSE) => visitor.visit_bool(false),
            Header::Simple(simple::TRUE) => visitor.visit_bool(true),
            // What serde has buffered as a unit can still become `None`, but not the other way round.
            Header::Simple(simple::NULL | simple::UNDEFINED) => visitor.visit_unit(),
            Header::Bytes(length) => visitor.visit_bytes(&self.string(length, Header::Bytes)?),
            Header::Text(length) => self.text(length, visitor),
            Header::Array(length) => self.array(length, visitor),
            Header::Map(length) => self.map(length, visitor),
            Header::Tag(SOME_TAG) => self.some(visitor),
            Header::Tag(tag::BIGPOS) if self.has_short_bytes() => {
                visitor.visit_u128(self.integer(header)?)
            }
            Header::Tag(tag::BIGNEG) if self.has_short_bytes() => {
                visitor.visit_i128(self.integer(header)?)
            }
            Header::Tag(number) => {
                self.nested(|reader| visitor.visit_enum(Tag { reader, number: Some(number) }))
            }
            Header::Simple(_) | Header::Break => Err(Fault::Malformed),
        }
    }

    #[inline]
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.untagged_header()? {
            Header::Simple(simple::FALSE) => visitor.visit_bool(false),
            Header::Simple(simple::TRUE) => visitor.visit_bool(true),
            header => Err(unexpected(header, "bool")),
        }
    }

    #[inline]
    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if let Some(value) = self.float_32() {
            return visit_float_32(value, visitor);
        }
        match self.untagged_header()? {
            Header::Float(value) => visitor.visit_f64(value),
            header => Err(unexpected(header, "float")),
        }
    }

    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_char(String::deserialize(self)?.parse().map_err(Fault::custom)?)
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.untagged_header()? {
            Header::Text(length) => self.text(length, visitor),
            header => Err(unexpected(header, "string")),
        }
    }

    #[inline]
    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.untagged_header()? {
            Header::Bytes(length) => visitor.visit_bytes(&self.string(length, Header::Bytes)?),
            Header::Array(length) => self.array(length, visitor),
            header => Err(unexpected(header, "bytes")),
        }
    }

    #[inline]
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.untagged_header()? {
            Header::Bytes(length) => {
                visitor.visit_byte_buf(self.string(length, Header::Bytes)?.into_owned())
            }
            Header::Array(length) => self.array(length, visitor),
            header => Err(unexpected(header, "bytes")),
        }
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.skip(&[NULL]) || self.skip(&[UNDEFINED]) {
            return visitor.visit_none();
        }
        self.skip(SOME);
        self.some(visitor)
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.untagged_header()? {
            Header::Simple(simple::NULL | simple::UNDEFINED) => visitor.visit_unit(),
            header => Err(unexpected(header, "unit")),
        }
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.untagged_header()? {
            Header::Array(length) => self.array(length, visitor),
            Header::Bytes(length) => {
                let bytes = self.string(length, Header::Bytes)?;
                SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor)
            }
            header => Err(unexpected(header, "array")),
        }
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.untagged_header()? {
            Header::Map(length) => self.map(length, visitor),
            header => Err(unexpected(header, "map")),
        }
    }

    /// The keys of a flattened map come this way too, and need not be text.
    #[inline]
    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.peek()? {
            (Header::Text(length), after) => {
                self.rest = after;
                self.text(length, visitor)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        if name == TAG_ENUM {
            let start = self.rest;
            let number = match self.header()? {
                Header::Tag(number) if number != SOME_TAG => Some(number),
                _ => None,
            };
            if number.is_none() {
                self.rest = start;
            }
            return self.nested(|reader| visitor.visit_enum(Tag { reader, number }));
        }
        match self.peek()? {
            (Header::Text(_), _) => visitor.visit_enum(Variant { reader: self, has_data: false }),
            (Header::Map(Some(1)), after) => {
                self.rest = after;
                self.nested(|reader| visitor.visit_enum(Variant { reader, has_data: true }))
            }
            (header, _) => Err(unexpected(header, "enum")),
        }
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}
