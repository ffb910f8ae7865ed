//! What a call between Python and Rust carries: serde's data, with tensors anywhere inside.

use std::fmt;

use gradwire_autograd_core::engine::Wired;
use gradwire_autograd_core::tensor::KEY;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::engine::{Tensor, Torch};

/// The core refuses deeper values too, and a list may contain itself.
const MAX_NESTING: usize = 256;

#[derive(Clone)]
pub(crate) enum Data {
    None,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Data>),
    Map(Vec<(Data, Data)>),
    Tensor(Wired<Torch>),
}

impl Data {
    /// `export` makes a [`Tensor`] of a value of any other type than the plain ones, or gives `None`.
    fn read(object: &Bound<'_, PyAny>, export: &Bound<'_, PyAny>, depth: usize) -> PyResult<Self> {
        if depth > MAX_NESTING {
            return Err(PyValueError::new_err(format!(
                "a value nests more than {MAX_NESTING} deep"
            )));
        }
        let read = |part: Bound<'_, PyAny>| Self::read(&part, export, depth + 1);
        Ok(if object.is_none() {
            Self::None
        } else if let Ok(flag) = object.cast::<PyBool>() {
            Self::Bool(flag.is_true())
        } else if object.is_instance_of::<PyInt>() {
            Self::Integer(object.extract()?)
        } else if let Ok(number) = object.cast::<PyFloat>() {
            Self::Float(number.value())
        } else if object.is_instance_of::<PyString>() {
            Self::Text(object.extract()?)
        } else if let Ok(bytes) = object.cast::<PyBytes>() {
            Self::Bytes(bytes.as_bytes().into())
        } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            Self::List(object.try_iter()?.map(|item| read(item?)).collect::<PyResult<_>>()?)
        } else if let Ok(map) = object.cast::<PyDict>() {
            let entries =
                map.copy()?.into_iter().map(|(key, value)| Ok((read(key)?, read(value)?)));
            Self::Map(entries.collect::<PyResult<_>>()?)
        } else if let Some(tensor) = export.call1((object,))?.extract::<Option<Tensor>>()? {
            Self::Tensor(Wired(tensor))
        } else {
            return Err(PyTypeError::new_err(format!(
                "a `{}` cannot be sent to Rust: send None, bool, int, float, str, bytes, tensors, \
                 and lists, tuples and dicts of those",
                object.get_type().name()?
            )));
        })
    }

    /// `import` makes torch's tensor of a [`Tensor`].
    fn write<'py>(self, import: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = import.py();
        match self {
            Self::None => Ok(py.None().into_bound(py)),
            Self::Bool(flag) => flag.into_bound_py_any(py),
            Self::Integer(number) => number.into_bound_py_any(py),
            Self::Float(number) => number.into_bound_py_any(py),
            Self::Text(text) => text.into_bound_py_any(py),
            Self::Bytes(bytes) => PyBytes::new(py, &bytes).into_bound_py_any(py),
            Self::List(items) => Self::write_all(items, import)?.into_bound_py_any(py),
            Self::Map(entries) => {
                let map = PyDict::new(py);
                for (key, value) in entries {
                    let key = match key {
                        Self::List(items) => {
                            PyTuple::new(py, Self::write_all(items, import)?)?.into_any()
                        }
                        key => key.write(import)?,
                    };
                    map.set_item(key, value.write(import)?)?;
                }
                Ok(map.into_any())
            }
            Self::Tensor(tensor) => import.call1((tensor.0,)),
        }
    }

    fn write_all<'py>(
        items: Vec<Self>,
        import: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        items.into_iter().map(|item| item.write(import)).collect()
    }
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::None => serializer.serialize_unit(),
            Self::Bool(flag) => serializer.serialize_bool(*flag),
            Self::Integer(number) => serializer.serialize_i128(*number),
            Self::Float(number) => serializer.serialize_f64(*number),
            Self::Text(text) => serializer.serialize_str(text),
            Self::Bytes(bytes) => serializer.serialize_bytes(bytes),
            Self::List(items) => serializer.collect_seq(items),
            Self::Map(entries) => {
                serializer.collect_map(entries.iter().map(|(key, value)| (key, value)))
            }
            Self::Tensor(tensor) => tensor.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Reader)
    }
}

struct Reader;

macro_rules! plain {
    ($($method:ident($type:ty) => $variant:ident),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Data, E> {
            Ok(Data::$variant(value.into()))
        })*
    };
}

impl<'de> Visitor<'de> for Reader {
    type Value = Data;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("data that Python can take")
    }

    plain!(
        visit_bool(bool) => Bool, visit_i64(i64) => Integer, visit_u64(u64) => Integer,
        visit_i128(i128) => Integer, visit_f64(f64) => Float, visit_str(&str) => Text,
        visit_bytes(&[u8]) => Bytes
    );

    fn visit_unit<E>(self) -> Result<Data, E> {
        Ok(Data::None)
    }

    fn visit_none<E>(self) -> Result<Data, E> {
        Ok(Data::None)
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Data, D::Error> {
        Data::deserialize(deserializer)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Data, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Data::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Data, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = map.next_key()? {
            if entries.is_empty() && matches!(&key, Data::Text(key) if key == KEY) {
                let whole = MapAccessDeserializer::new(AfterKey { key: Some(KEY), map });
                return Wired::deserialize(whole).map(Data::Tensor);
            }
            entries.push((key, map.next_value()?));
        }
        Ok(Data::Map(entries))
    }
}

/// A map whose first key has been read already, as if it had not.
struct AfterKey<A> {
    key: Option<&'static str>,
    map: A,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for AfterKey<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        match self.key.take() {
            Some(key) => seed.deserialize(StrDeserializer::new(key)).map(Some),
            None => self.map.next_key_seed(seed),
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.map.next_value_seed(seed)
    }
}

/// Data on its way, as Python holds it.
#[pyclass(frozen, name = "Data", module = "gradwire._native")]
pub(crate) struct PyData(pub(crate) Data);

#[pymethods]
impl PyData {
    #[new]
    fn new(value: &Bound<'_, PyAny>, export: &Bound<'_, PyAny>) -> PyResult<Self> {
        Data::read(value, export, 0).map(Self)
    }

    fn value<'py>(&self, import: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.0.clone().write(import)
    }
}
