// Written by `cargo xtask freeze`. Do not edit.

use gradwire_tcp::Tcp as _;
const _: () = { fn read(it: &gradwire_tcp::Tcp) { match it { gradwire_tcp::Tcp { .. } => { } } } };
use gradwire_tcp::TcpAgent as _;
const _: () = { fn same(it: gradwire_tcp::TcpAgent) -> gradwire_core::link::LinkAgent<gradwire_tcp::Tcp> { it } };
use gradwire_tcp::Tls as _;
const _: () = { fn read(it: &gradwire_tcp::Tls) { match it { gradwire_tcp::Tls { .. } => { } } } };

const _: () = { fn call() -> gradwire_tcp::Tcp { <gradwire_tcp::Tcp>::new() } };
const _: () = { fn call(_0: &[u8], _1: &[u8], _2: &[u8]) -> gradwire_core::Result<gradwire_tcp::Tls> { <gradwire_tcp::Tls>::from_pem(_0, _1, _2) } };
const _: () = { fn call(_0: impl std::convert::AsRef<std::path::Path>, _1: impl std::convert::AsRef<std::path::Path>, _2: impl std::convert::AsRef<std::path::Path>) -> gradwire_core::Result<gradwire_tcp::Tls> { <gradwire_tcp::Tls>::from_files(_0, _1, _2) } };
const _: () = { fn call(_0: impl std::convert::AsRef<std::path::Path>) -> gradwire_core::Result<gradwire_tcp::Tls> { <gradwire_tcp::Tls>::from_dir(_0) } };
const _: () = { fn call(_0: gradwire_tcp::Tls, _1: &str) -> gradwire_core::Result<gradwire_tcp::Tls> { <gradwire_tcp::Tls>::peer_name(_0, _1) } };

const _: () = { fn needs() where gradwire_tcp::Tcp: gradwire_core::link::Transport {} };
const _: () = { fn needs() where gradwire_tcp::Tcp: std::clone::Clone {} };
const _: () = { fn needs() where gradwire_tcp::Tcp: std::default::Default {} };
const _: () = { fn needs() where gradwire_tcp::Tcp: std::fmt::Debug {} };
const _: () = { fn needs() where gradwire_tcp::Tcp: std::marker::Send {} };
const _: () = { fn needs() where gradwire_tcp::Tcp: std::marker::Sync {} };
const _: () = { fn needs() where gradwire_tcp::Tcp: std::marker::Unpin {} };
const _: () = { fn needs() where gradwire_tcp::Tcp: std::panic::RefUnwindSafe {} };
const _: () = { fn needs() where gradwire_tcp::Tcp: std::panic::UnwindSafe {} };
const _: () = { fn needs() where gradwire_tcp::Tls: gradwire_core::link::Transport {} };
const _: () = { fn needs() where gradwire_tcp::Tls: std::clone::Clone {} };
const _: () = { fn needs() where gradwire_tcp::Tls: std::fmt::Debug {} };
const _: () = { fn needs() where gradwire_tcp::Tls: std::marker::Send {} };
const _: () = { fn needs() where gradwire_tcp::Tls: std::marker::Sync {} };
const _: () = { fn needs() where gradwire_tcp::Tls: std::marker::Unpin {} };
