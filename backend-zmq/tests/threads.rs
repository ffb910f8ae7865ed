//! Alone in its process, since it counts threads.
#![cfg(target_os = "linux")]

#[expect(dead_code)]
mod support;

use support::Site;

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn more_peers_need_no_more_threads() {
    let site = Site::new();
    let (mut listener, _) = site.listen_at_a_port();
    let _first = site.pair(&mut *listener);
    let with_one = threads();
    let _rest: Vec<_> = (0..64).map(|_| site.pair(&mut *listener)).collect();
    assert_eq!(threads(), with_one);
}
