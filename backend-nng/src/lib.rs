//! The NNG backend of gradwire.
