// Written by `cargo xtask freeze`. Do not edit.

use gradwire_nng::Nng as _;
const _: () = { fn read(it: &gradwire_nng::Nng) { match it { gradwire_nng::Nng { .. } => { } } } };
use gradwire_nng::NngAgent as _;
const _: () = { fn same(it: gradwire_nng::NngAgent) -> gradwire_core::link::LinkAgent<gradwire_nng::Nng> { it } };

const _: () = { fn call() -> gradwire_nng::Nng { <gradwire_nng::Nng>::new() } };

const _: () = { fn needs() where gradwire_nng::Nng: gradwire_core::link::Transport {} };
const _: () = { fn needs() where gradwire_nng::Nng: std::clone::Clone {} };
const _: () = { fn needs() where gradwire_nng::Nng: std::default::Default {} };
const _: () = { fn needs() where gradwire_nng::Nng: std::fmt::Debug {} };
const _: () = { fn needs() where gradwire_nng::Nng: std::marker::Send {} };
const _: () = { fn needs() where gradwire_nng::Nng: std::marker::Sync {} };
const _: () = { fn needs() where gradwire_nng::Nng: std::marker::Unpin {} };
const _: () = { fn needs() where gradwire_nng::Nng: std::panic::RefUnwindSafe {} };
const _: () = { fn needs() where gradwire_nng::Nng: std::panic::UnwindSafe {} };
