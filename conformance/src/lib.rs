//! The suite that every gradwire backend, agent and runtime must pass.
