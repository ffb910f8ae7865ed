//! The ZeroMQ backend of gradwire.
