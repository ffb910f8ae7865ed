//! Containers with a [`Foreign`] value inside are foreign themselves.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Foreign, Plain, Read, Via, Wire, writer};

impl<T: Foreign<M>, M> Foreign<Vec<M>> for Vec<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(writer::<T, Via<M>>))
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let items: Vec<Read<T, Via<M>>> = Deserialize::deserialize(deserializer)?;
        Ok(items.into_iter().map(|item| item.0).collect())
    }
}

impl<T: Foreign<M>, M> Foreign<Option<M>> for Option<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Serialize::serialize(&self.as_ref().map(writer::<T, Via<M>>), serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let item: Option<Read<T, Via<M>>> = Deserialize::deserialize(deserializer)?;
        Ok(item.map(|item| item.0))
    }
}

macro_rules! map {
    ($map:ident, $($key_bound:tt)*) => {
        impl<K, T: Foreign<M>, M> Foreign<$map<(), M>> for $map<K, T>
        where
            K: Serialize + serde::de::DeserializeOwned + Send + 'static + $($key_bound)*,
        {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_map(self.iter().map(|(key, item)| (key, writer::<T, Via<M>>(item))))
            }

            fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let items: $map<K, Read<T, Via<M>>> = Deserialize::deserialize(deserializer)?;
                Ok(items.into_iter().map(|(key, item)| (key, item.0)).collect())
            }
        }
    };
}

map!(BTreeMap, Ord);
map!(HashMap, Hash + Eq);

/// One impl for each position of the first foreign element, so that exactly one applies to any
/// tuple that has such an element, and none to a tuple that serde covers.
macro_rules! tuple {
    ($($plain:ident)* ;) => {};
    ($($plain:ident)* ; $first:ident $first_marker:ident $(, $rest:ident $marker:ident)*) => {
        #[allow(non_snake_case)]
        impl<$($plain: Wire<Plain>,)* $first: Foreign<$first_marker>, $first_marker, $($rest: Wire<$marker>, $marker),*>
            Foreign<($(tuple!(@plain $plain),)* Via<$first_marker>, $($marker,)*)>
            for ($($plain,)* $first, $($rest,)*)
        {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let ($($plain,)* $first, $($rest,)*) = self;
                let writers = (
                    $(writer::<$plain, Plain>($plain),)*
                    writer::<$first, Via<$first_marker>>($first),
                    $(writer::<$rest, $marker>($rest),)*
                );
                Serialize::serialize(&writers, serializer)
            }

            fn deserialize<'de, De: Deserializer<'de>>(deserializer: De) -> Result<Self, De::Error> {
                let ($($plain,)* $first, $($rest,)*): (
                    $(Read<$plain, Plain>,)* Read<$first, Via<$first_marker>>, $(Read<$rest, $marker>,)*
                ) = Deserialize::deserialize(deserializer)?;
                Ok(($($plain.0,)* $first.0, $($rest.0,)*))
            }
        }
        tuple!($($plain)* $first; $($rest $marker),*);
    };
    (@plain $element:ident) => { Plain };
}

tuple!(; A MA);
tuple!(; A MA, B MB);
tuple!(; A MA, B MB, C MC);
tuple!(; A MA, B MB, C MC, D MD);
tuple!(; A MA, B MB, C MC, D MD, E ME);
tuple!(; A MA, B MB, C MC, D MD, E ME, F MF);
