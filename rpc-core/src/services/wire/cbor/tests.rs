//! All of serde's data model, alone and wherever serde buffers it.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fmt::Debug;

use ciborium::tag::{Accepted, Captured, Required};
use serde::de::IgnoredAny;
use serde::ser::SerializeSeq;
use serde::{Deserialize, Serializer};
use serde_bytes::ByteBuf;

use super::*;

trait Data: Serialize + DeserializeOwned + Clone + PartialEq + Debug {}
impl<T: Serialize + DeserializeOwned + Clone + PartialEq + Debug> Data for T {}

macro_rules! data {
    ($($item:item)*) => {$(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)] $item)*};
}

data! {
    struct Unit;
    struct Newtype<T>(T);
    struct Field<T> { value: T }
    enum External<T> { Unit, Newtype(T), Tuple(T, T), Struct { value: T } }
    #[serde(tag = "kind")]
    enum Internal<T> { Struct { value: T } }
    #[serde(tag = "kind", content = "data")]
    enum Adjacent<T> { Newtype(T) }
    #[serde(untagged)]
    enum Untagged<T> { Other { other: u8 }, Newtype(T) }
    struct Flat<T> { first: u8, #[serde(flatten)] rest: T }
    struct Chain(Option<Box<Chain>>);
    struct List { next: Option<Box<List>> }
}

/// Floats that are equal when their bits are.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Bits(f32, f64);

impl PartialEq for Bits {
    fn eq(&self, other: &Self) -> bool {
        (self.0.to_bits(), self.1.to_bits()) == (other.0.to_bits(), other.1.to_bits())
    }
}

#[track_caller]
fn survives<T: Data>(value: T) {
    let bytes = to_bytes(&value).unwrap();
    assert_eq!(from_bytes::<T>(&bytes).unwrap(), value);
    from_bytes::<IgnoredAny>(&bytes).unwrap();
}

#[track_caller]
fn survives_anywhere<T: Data>(value: T) {
    let it = || value.clone();
    survives(it());
    survives((Some(it()), Some(Some(it())), Some(Newtype(it())), vec![it(), it()]));
    survives([
        External::Newtype(it()),
        External::Tuple(it(), it()),
        External::Struct { value: it() },
    ]);
    survives((Internal::Struct { value: it() }, Adjacent::Newtype(it()), Untagged::Newtype(it())));
    survives(Flat { first: 1, rest: Field { value: it() } });
    survives(Flat { first: 1, rest: BTreeMap::from([("key".to_owned(), Some(it()))]) });
}

#[track_caller]
fn has_ciboriums_bytes<T: Data>(value: T) {
    let mut theirs = Vec::new();
    ciborium::into_writer(&value, &mut theirs).unwrap();
    assert_eq!(to_bytes(&value).unwrap(), theirs, "{value:?}");
    survives(value);
}

#[track_caller]
fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.message().contains(words), "{error}");
}

#[test]
fn options_and_units_are_told_apart() {
    for value in [None, Some(None), Some(Some(None)), Some(Some(Some(())))] {
        survives_anywhere(value);
    }
    survives_anywhere(());
    survives_anywhere((Unit, Some(Unit), Some(PhantomData::<u8>), Some(Newtype(None::<u8>))));
    survives_anywhere(Some(serde_json::Value::Null));
    survives(BTreeMap::from([(None, 0), (Some(None), 1), (Some(Some(0)), 2)]));
    assert_eq!(to_bytes(&Some(Some(()))).unwrap(), b"\xdaSome\xdaSome\xf6");
}

#[test]
fn floats_keep_every_bit() {
    let narrow = [0, 1, 0x7f80_0000, 0x7fc0_0000, 0x7fc0_1234, 0x7f80_0001, 0x7fa0_0000];
    let wide = [0, 1, 0x7ff0 << 48, 0x7ff8 << 48, 0x7ff8 << 48 | 5, 0x7ff0 << 48 | 1, 0x7ff4 << 48];
    for (narrow, wide) in narrow.map(f32::from_bits).into_iter().zip(wide.map(f64::from_bits)) {
        survives_anywhere([Bits(narrow, wide), Bits(-narrow, -wide)]);
    }
}

#[test]
fn text_and_names_may_have_any_length_and_keys_any_type() {
    let long = "é".repeat(5000);
    survives_anywhere((long.clone(), ByteBuf::from(long.clone()), ['\0', 'é', char::MAX]));
    survives(Flat { first: 1, rest: BTreeMap::from([(long.clone(), 2)]) });
    survives((CString::new(long.clone()).unwrap(), smol_str::SmolStr::new(long)));
    survives(Flat { first: 1, rest: BTreeMap::from([(-1, 2), (0, 3)]) });
    survives(Flat { first: 1, rest: BTreeMap::from([(true, 2)]) });
    survives_anywhere(BTreeMap::from([((1, 'a'), 2), ((-1, 'b'), 3)]));
}

#[test]
fn what_ciborium_carries_keeps_its_bytes() {
    for shift in 0..128 {
        let edge = 1u128 << shift;
        has_ciboriums_bytes((edge, edge - 1, edge as i128, !(edge as i128), (edge as i128) ^ -2));
        has_ciboriums_bytes((
            edge as u64,
            (edge - 1) as u32,
            edge as i64,
            !(edge as i64),
            edge as i8,
        ));
    }
    for bits in (0..23)
        .flat_map(|low| [0, 0x3380_0000, 0x3f80_0000, 0x7fc0_0000].map(|high| high | 1 << low))
    {
        has_ciboriums_bytes(Bits(f32::from_bits(bits), f32::from_bits(bits).into()));
    }
    has_ciboriums_bytes((
        u128::MAX,
        i128::MAX,
        true,
        false,
        'é',
        (),
        Unit,
        None::<()>,
        Some(Some(1)),
    ));
    has_ciboriums_bytes([
        Bits(1.5, 1.5),
        Bits(0.1, 0.1),
        Bits(f32::NAN, f64::NAN),
        Bits(-0.0, 1e300),
    ]);
    has_ciboriums_bytes((String::from("text"), ByteBuf::from([1, 2]), Some(vec![None::<u8>])));
    has_ciboriums_bytes([External::Unit, External::Tuple(1, 2), External::Struct { value: 3 }]);
    has_ciboriums_bytes((
        External::Newtype(()),
        Internal::Struct { value: 1 },
        Adjacent::Newtype(1),
    ));
    has_ciboriums_bytes(Flat { first: 1, rest: Field { value: 2 } });
    has_ciboriums_bytes((Required::<_, 7>(1), Accepted::<_, 8>(2), Captured(None, 3)));
    has_ciboriums_bytes(ciborium::Value::Tag(9, Box::new(ciborium::Value::Null)));
}

#[test]
fn what_is_too_deep_to_read_is_not_written() {
    let list =
        |depth| (1..depth).fold(List { next: None }, |rest, _| List { next: Some(rest.into()) });
    let chain = |depth| (0..depth).fold(Chain(None), |rest, _| Chain(Some(rest.into())));
    survives(list(MAX_NESTING));
    survives(chain(MAX_OPTIONS));
    assert_fails(to_bytes(&list(MAX_NESTING + 1)), ErrorKind::LimitExceeded, "limit of 256");
    assert_fails(to_bytes(&chain(MAX_OPTIONS + 1)), ErrorKind::LimitExceeded, "limit of 1024");
    for level in [&b"\x81"[..], b"\xa1\x00", b"\xc7", SOME] {
        let endless = from_bytes::<IgnoredAny>(&level.repeat(100_000));
        assert_fails(endless, ErrorKind::LimitExceeded, "nesting limit");
    }
    // No byte is passed on the way down.
    assert_fails(from_bytes::<Chain>(&[1]), ErrorKind::LimitExceeded, "nesting limit");
}

#[test]
fn items_never_slide_into_their_neighbours() {
    struct Miscounted;
    impl Serialize for Miscounted {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_seq(Some(1))?.end()
        }
    }
    assert_fails(to_bytes(&Miscounted), ErrorKind::Encode, "announced 1 items, and gave 0");
    let longer = to_bytes(&((1, 2),)).unwrap();
    assert_fails(from_bytes::<((u8,),)>(&longer), ErrorKind::Decode, "more than that");
    let longer = [0x82, 0x82, 1, 2];
    assert_fails(from_bytes::<((u8,), u8)>(&longer), ErrorKind::Decode, "more than that");
    assert_fails(from_bytes::<External<u8>>(b"\x67Newtype\x01"), ErrorKind::Decode, "unit variant");
    assert_fails(to_bytes(&Required::<_, SOME_TAG>(())), ErrorKind::Encode, "reserved");
}

#[test]
fn items_of_no_stated_length_are_read() {
    let bytes = b"\x9f\x7f\x61a\x61b\xff\x5f\x41\x01\x41\x02\xff\xff";
    assert_eq!(from_bytes::<(String, Vec<u8>)>(bytes).unwrap(), ("ab".into(), vec![1, 2]));
}

#[test]
fn bytes_that_are_cut_short_are_refused() {
    type Mixed = (Flat<Field<Option<()>>>, i128, Bits, String, External<ByteBuf>);
    let flat = Flat { first: 1, rest: Field { value: Some(()) } };
    let floats = Bits(f32::from_bits(0x7f80_0001), 0.1);
    let value: Mixed = (flat, i128::MIN, floats, "é".into(), External::Newtype(ByteBuf::from([1])));
    let bytes = to_bytes(&value).unwrap();
    for length in 0..bytes.len() {
        assert_fails(from_bytes::<Mixed>(&bytes[..length]), ErrorKind::Decode, "does not fit");
    }
    let huge = [0x7b, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff];
    assert_fails(from_bytes::<String>(&huge), ErrorKind::Decode, "malformed");
}
