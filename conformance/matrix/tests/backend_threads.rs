//! Neither messaging library needs a thread for each peer. The test is alone in its process, since it counts threads.
#![cfg(all(target_os = "linux", feature = "tokio", any(feature = "zmq", feature = "nng")))]

use gradwire::link::Transport;
use gradwire::runtime::Tokio;
use gradwire_conformance::Workbench;

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

fn threads_for_64_more_peers(transport: impl Transport) -> usize {
    let bench = Workbench::new(transport, Tokio::start().unwrap());
    let (mut listener, _) = bench.listen_at_a_port();
    let _first = bench.pair(&mut *listener);
    let with_one = threads();
    let _rest: Vec<_> = (0..64).map(|_| bench.pair(&mut *listener)).collect();
    threads().saturating_sub(with_one)
}

#[test]
fn more_peers_need_no_more_threads() {
    #[cfg(feature = "zmq")]
    assert_eq!(threads_for_64_more_peers(gradwire::zmq::Zmq::new()), 0);
    #[cfg(feature = "nng")]
    {
        // Dialling borrows a thread for a moment, and the next dial may start before it is back.
        let added = threads_for_64_more_peers(gradwire::nng::Nng::new());
        assert!(added < 16, "{added} more threads");
    }
}
