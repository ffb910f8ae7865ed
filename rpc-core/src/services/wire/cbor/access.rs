//! How a visitor reads what is inside an array, a map, a variant or a tag.

use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, EnumAccess, Error as _, IntoDeserializer,
    MapAccess, SeqAccess, Unexpected, VariantAccess, Visitor,
};

use super::reader::{Reader, Result};
use super::{BREAK, Fault, TAGGED, UNTAGGED};

/// The elements of an array, or the entries of a map.
pub(super) struct Items<'r, 'de> {
    reader: &'r mut Reader<'de>,
    /// Unknown until the break, if the header gave no length.
    left: Option<usize>,
}

impl<'r, 'de> Items<'r, 'de> {
    /// Has `visit` read all items. Any that it left would be taken for the values that follow.
    #[inline]
    pub(super) fn visit<T>(
        reader: &'r mut Reader<'de>,
        length: Option<usize>,
        visit: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut items = Self { reader, left: length };
        let value = visit(&mut items)?;
        if items.advance() { Err(Fault::custom("there is more than that")) } else { Ok(value) }
    }

    /// Whether another item follows.
    #[inline]
    fn advance(&mut self) -> bool {
        match &mut self.left {
            Some(0) => return false,
            Some(left) => *left -= 1,
            None if self.reader.skip(&[BREAK]) => {
                self.left = Some(0);
                return false;
            }
            None => {}
        }
        true
    }
}

impl<'de> SeqAccess<'de> for Items<'_, 'de> {
    type Error = Fault;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.advance() { seed.deserialize(&mut *self.reader).map(Some) } else { Ok(None) }
    }

    /// Never more than could be there, since visitors allocate by it.
    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.left.map(|left| left.min(self.reader.remaining()))
    }
}

impl<'de> MapAccess<'de> for Items<'_, 'de> {
    type Error = Fault;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next_element_seed(seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.reader)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        SeqAccess::size_hint(self)
    }
}

/// A variant's name, and its data if it came as a map of one key.
pub(super) struct Variant<'r, 'de> {
    pub(super) reader: &'r mut Reader<'de>,
    pub(super) has_data: bool,
}

impl<'r, 'de> Variant<'r, 'de> {
    #[inline]
    fn data(self) -> Result<&'r mut Reader<'de>> {
        let missing = || Fault::invalid_type(Unexpected::UnitVariant, &"a variant with data");
        self.has_data.then_some(self.reader).ok_or_else(missing)
    }
}

impl<'de> EnumAccess<'de> for Variant<'_, 'de> {
    type Error = Fault;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        Ok((seed.deserialize(&mut *self.reader)?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_, 'de> {
    type Error = Fault;

    #[inline]
    fn unit_variant(self) -> Result<()> {
        if self.has_data { <()>::deserialize(self.reader) } else { Ok(()) }
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.data()?)
    }

    #[inline]
    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.data()?.deserialize_any(visitor)
    }

    #[inline]
    fn struct_variant<V: Visitor<'de>>(
        self,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.data()?.deserialize_any(visitor)
    }
}

/// A value with or without a tag, as the enum that ciborium's types expect.
pub(super) struct Tag<'r, 'de> {
    pub(super) reader: &'r mut Reader<'de>,
    pub(super) number: Option<u64>,
}

impl<'de> EnumAccess<'de> for Tag<'_, 'de> {
    type Error = Fault;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        let name = if self.number.is_some() { TAGGED } else { UNTAGGED };
        Ok((seed.deserialize(IntoDeserializer::<Fault>::into_deserializer(name))?, self))
    }
}

impl<'de> VariantAccess<'de> for Tag<'_, 'de> {
    type Error = Fault;

    fn unit_variant(self) -> Result<()> {
        Err(Fault::invalid_type(Unexpected::Other("tag"), &"a unit variant"))
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.reader)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(self)
    }

    fn struct_variant<V: Visitor<'de>>(self, _: &'static [&'static str], _: V) -> Result<V::Value> {
        Err(Fault::invalid_type(Unexpected::Other("tag"), &"a struct variant"))
    }
}

/// The number, and then the value.
impl<'de> SeqAccess<'de> for Tag<'_, 'de> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        match self.number.take() {
            Some(number) => seed.deserialize(number.into_deserializer()).map(Some),
            None => seed.deserialize(&mut *self.reader).map(Some),
        }
    }
}
