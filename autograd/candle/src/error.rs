//! candle's errors as gradwire's.

use gradwire_core::{Error, ErrorKind};

/// Turns one of candle's errors into one of gradwire's, of kind [`ErrorKind::Failed`].
pub(crate) fn error(cause: candle_core::Error) -> Error {
    Error::new(ErrorKind::Failed, cause.to_string()).with_source(cause)
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
