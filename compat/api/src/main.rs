// Written by `cargo xtask freeze`. Do not edit.

mod of_gradwire;
mod of_gradwire_autograd;
mod of_gradwire_conformance;
mod of_gradwire_core;
mod of_gradwire_nng;
mod of_gradwire_shm;
mod of_gradwire_tcp;
mod of_gradwire_zmq;

fn main() {}
