//! The messaging libraries give some paths a meaning, or panic on them, so their backends check first.
#![cfg(all(feature = "tokio", any(feature = "zmq", feature = "nng")))]

use std::io::ErrorKind;

use gradwire::Endpoint;
use gradwire::link::Transport;
use gradwire::runtime::Tokio;
use gradwire_conformance::Workbench;

fn assert_refuses_unusable_paths(transport: impl Transport) {
    let bench = Workbench::new(transport, Tokio::start().unwrap());
    for path in ["", "/a\0b", &"/long".repeat(30)] {
        let endpoint = Endpoint::Local(path.to_owned());
        assert_eq!(bench.listen(&endpoint).err().unwrap().kind(), ErrorKind::InvalidInput);
        assert_eq!(bench.connect(&endpoint).err().unwrap().kind(), ErrorKind::InvalidInput);
    }
}

#[cfg(feature = "zmq")]
#[test]
fn zmq_refuses_unusable_paths() {
    assert_refuses_unusable_paths(gradwire::zmq::Zmq::new());
}

#[cfg(feature = "nng")]
#[test]
fn nng_refuses_unusable_paths() {
    assert_refuses_unusable_paths(gradwire::nng::Nng::new());
}
