//! What both messaging libraries would get wrong if their backends let them.
#![cfg(all(feature = "tokio", any(feature = "zmq", feature = "nng")))]

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use gradwire::Endpoint;
use gradwire::runtime::Tokio;
use gradwire_conformance::Workbench;

fn benches() -> Vec<Workbench> {
    vec![
        #[cfg(feature = "zmq")]
        Workbench::new(gradwire::zmq::Zmq::new(), Tokio::start().unwrap()),
        #[cfg(feature = "nng")]
        Workbench::new(gradwire::nng::Nng::new(), Tokio::start().unwrap()),
    ]
}

/// The libraries give some a meaning, or panic on them.
#[test]
fn unusable_paths_are_refused() {
    for bench in benches() {
        for path in ["", "/a\0b", &"/long".repeat(30)] {
            let endpoint = Endpoint::Local(path.to_owned());
            assert_eq!(bench.listen(&endpoint).err().unwrap().kind(), ErrorKind::InvalidInput);
            assert_eq!(bench.connect(&endpoint).err().unwrap().kind(), ErrorKind::InvalidInput);
        }
    }
}

#[test]
fn a_listener_removes_its_own_file_and_no_other() {
    for bench in benches() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a job #1?%20");
        let endpoint = Endpoint::Local(path.display().to_string());
        let mut listener = bench.listen(&endpoint).unwrap();
        bench.pair(&mut *listener);
        assert!(path.exists());
        drop(listener);
        assert!(!path.exists());

        fs::write(&path, "precious").unwrap();
        assert_eq!(bench.listen(&endpoint).err().unwrap().kind(), ErrorKind::AddrInUse);
        assert_eq!(fs::read(&path).unwrap(), b"precious");
    }
}

#[test]
fn bytes_that_are_not_the_protocol_close_their_connection() {
    for bench in benches() {
        let (mut listener, address) = bench.listen_at_a_port();
        // The first would pass for ZMTP 1.0, and the second has the signature of a later version.
        for garbage in [[2; 100], [0xff; 100]] {
            let mut stranger = TcpStream::connect(address).unwrap();
            stranger.set_read_timeout(Some(Workbench::LIMIT)).unwrap();
            stranger.write_all(&garbage).unwrap();
            let ended = stranger.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
            assert!(matches!(ended, Ok(_) | Err(ErrorKind::ConnectionReset)), "{ended:?}");
        }
        bench.pair(&mut *listener);
    }
}
