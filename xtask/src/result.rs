//! A command's result.

/// The error is printed, and the exit status says that the command failed.
pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
