//! Everything that needs both the facade and the suite, so that the facade need not know the suite.
//!
//! The matrix's runner is `tests/conformance.rs`.

#[cfg(all(doctest, feature = "candle", feature = "tcp", feature = "tokio"))]
#[doc = include_str!("../../../docs/backends.md")]
mod backends {}
