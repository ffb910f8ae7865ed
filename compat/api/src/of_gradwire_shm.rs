// Written by `cargo xtask freeze`. Do not edit.

use gradwire_shm::Shm as _;
const _: () = { fn read(it: &gradwire_shm::Shm) { match it { gradwire_shm::Shm { .. } => { } } } };
use gradwire_shm::ShmAgent as _;
const _: () = { fn same(it: gradwire_shm::ShmAgent) -> gradwire_core::link::LinkAgent<gradwire_shm::Shm> { it } };

const _: () = { fn call() -> gradwire_shm::Shm { <gradwire_shm::Shm>::new() } };

const _: () = { fn needs() where gradwire_shm::Shm: gradwire_core::link::Transport {} };
const _: () = { fn needs() where gradwire_shm::Shm: std::clone::Clone {} };
const _: () = { fn needs() where gradwire_shm::Shm: std::default::Default {} };
const _: () = { fn needs() where gradwire_shm::Shm: std::fmt::Debug {} };
const _: () = { fn needs() where gradwire_shm::Shm: std::marker::Send {} };
const _: () = { fn needs() where gradwire_shm::Shm: std::marker::Sync {} };
const _: () = { fn needs() where gradwire_shm::Shm: std::marker::Unpin {} };
const _: () = { fn needs() where gradwire_shm::Shm: std::panic::RefUnwindSafe {} };
const _: () = { fn needs() where gradwire_shm::Shm: std::panic::UnwindSafe {} };
