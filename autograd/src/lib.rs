//! Distributed backward passes, optimizers and remote modules for gradwire.
