// Written by `cargo xtask freeze`. Do not edit.

use gradwire_zmq::Zmq as _;
const _: () = { fn read(it: &gradwire_zmq::Zmq) { match it { gradwire_zmq::Zmq { .. } => { } } } };
use gradwire_zmq::ZmqAgent as _;
const _: () = { fn same(it: gradwire_zmq::ZmqAgent) -> gradwire_core::link::LinkAgent<gradwire_zmq::Zmq> { it } };

const _: () = { fn call() -> gradwire_zmq::Zmq { <gradwire_zmq::Zmq>::new() } };

const _: () = { fn needs() where gradwire_zmq::Zmq: gradwire_core::link::Transport {} };
const _: () = { fn needs() where gradwire_zmq::Zmq: std::clone::Clone {} };
const _: () = { fn needs() where gradwire_zmq::Zmq: std::default::Default {} };
const _: () = { fn needs() where gradwire_zmq::Zmq: std::fmt::Debug {} };
const _: () = { fn needs() where gradwire_zmq::Zmq: std::marker::Send {} };
const _: () = { fn needs() where gradwire_zmq::Zmq: std::marker::Sync {} };
const _: () = { fn needs() where gradwire_zmq::Zmq: std::marker::Unpin {} };
