//! The shared-memory backend of gradwire.
