//! Reads and writes the head of an item.
//!
//! Integers and lengths are most of a small payload, and ciborium's layer copies each through a buffer
//! by calls that cannot be inlined. So those are done here, and only the rest is left to it.

use ciborium_ll::{Decoder, Encoder, Header};
use serde::ser::Error as _;

use super::Fault;

/// An argument below this lies in the first byte. From it on, 1, 2, 4 or 8 bytes follow.
const FOLLOWS: u8 = 24;

/// Reads a head off the front of `bytes`.
#[inline]
pub(super) fn read(bytes: &mut &[u8]) -> Result<Header, Fault> {
    match read_common(bytes) {
        Some((header, rest)) => {
            *bytes = rest;
            Ok(header)
        }
        None => Decoder::from(bytes).pull().map_err(|_| Fault::Malformed),
    }
}

#[inline]
fn read_common(bytes: &[u8]) -> Option<(Header, &[u8])> {
    let (first, rest) = bytes.split_first()?;
    let (major, minor) = (first >> 5, first & 31);
    let (argument, rest) = match minor {
        ..FOLLOWS => (minor.into(), rest),
        FOLLOWS..=27 => {
            let (digits, rest) = rest.split_at_checked(1 << (minor - FOLLOWS))?;
            (digits.iter().fold(0, |sum: u64, &digit| sum << 8 | u64::from(digit)), rest)
        }
        _ => return None,
    };
    let header = match major {
        0 => Header::Positive(argument),
        1 => Header::Negative(argument),
        2 => Header::Bytes(Some(argument.try_into().ok()?)),
        3 => Header::Text(Some(argument.try_into().ok()?)),
        4 => Header::Array(Some(argument.try_into().ok()?)),
        5 => Header::Map(Some(argument.try_into().ok()?)),
        7 if minor < FOLLOWS => Header::Simple(minor),
        _ => return None,
    };
    Some((header, rest))
}

/// Appends `header` in its shortest form.
#[inline(always)]
pub(super) fn write(header: Header, bytes: &mut Vec<u8>) -> Result<(), Fault> {
    let (major, argument) = match header {
        Header::Positive(value) => (0, value),
        Header::Negative(value) => (1, value),
        Header::Bytes(Some(length)) => (2, length as u64),
        Header::Text(Some(length)) => (3, length as u64),
        Header::Array(Some(length)) => (4, length as u64),
        Header::Map(Some(length)) => (5, length as u64),
        Header::Simple(value @ ..FOLLOWS) => (7, value.into()),
        _ => return Encoder::from(bytes).push(header).map_err(Fault::custom),
    };
    match u8::try_from(argument) {
        Ok(small @ ..FOLLOWS) => bytes.push(major << 5 | small),
        _ => write_long(major << 5, argument, bytes),
    }
    Ok(())
}

fn write_long(first: u8, argument: u64, bytes: &mut Vec<u8>) {
    let [a, b, c, d, e, f, g, h] = argument.to_be_bytes();
    match argument {
        ..0x100 => bytes.extend_from_slice(&[first | FOLLOWS, h]),
        0x100..0x1_0000 => bytes.extend_from_slice(&[first | (FOLLOWS + 1), g, h]),
        0x1_0000..0x1_0000_0000 => bytes.extend_from_slice(&[first | (FOLLOWS + 2), e, f, g, h]),
        _ => bytes.extend_from_slice(&[first | (FOLLOWS + 3), a, b, c, d, e, f, g, h]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_head_is_read_as_ciborium_reads_it_however_it_is_cut_short() {
        for (first, length) in (0..=255).flat_map(|first| (0..=10).map(move |it| (first, it))) {
            let bytes = &[first, 1, 2, 3, 4, 5, 6, 7, 8, 9][..length];
            let (mut ours, mut theirs) = (bytes, bytes);
            let expected = Decoder::from(&mut theirs).pull().ok().map(|header| (header, theirs));
            assert_eq!(read(&mut ours).ok().map(|header| (header, ours)), expected, "{bytes:x?}");
        }
    }

    #[test]
    fn every_head_is_written_as_ciborium_writes_it() {
        let limits = [1, 24, 1 << 8, 1 << 16, 1 << 32, 0x0102_0304_0506_0708, u64::MAX];
        for number in limits.into_iter().flat_map(|limit| [limit - 1, limit]) {
            let lengths = [Header::Bytes, Header::Text, Header::Array, Header::Map];
            let lengths = lengths.map(|kind| kind(Some(number as usize)));
            let numbers = [Header::Positive, Header::Negative].map(|kind| kind(number));
            for header in lengths.into_iter().chain(numbers).chain([Header::Simple(number as u8)]) {
                let (mut ours, mut theirs) = (Vec::new(), Vec::new());
                write(header, &mut ours).unwrap();
                Encoder::from(&mut theirs).push(header).unwrap();
                assert_eq!(ours, theirs, "{header:?}");
            }
        }
    }
}
