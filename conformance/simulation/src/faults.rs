//! What goes wrong, and when.

use std::time::Duration;

use fastrand::Rng;

use crate::network::Network;
use crate::scenario::SILENCE_LIMIT;
use crate::witness::Witness;

/// How hard a run is. Delays are part of every one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Weather {
    Calm,
    /// Links break, and hosts are cut off or frozen, but never for long enough to be taken for dead.
    Rough,
    /// Those may also outlast the silence limit, and workers crash.
    Deadly,
}

/// Makes trouble, a bounded number of times.
pub(crate) async fn inflict(weather: Weather, witness: &Witness, network: &Network, mut rng: Rng) {
    let hosts = witness.workers().len();
    let count = if weather == Weather::Calm { 0 } else { rng.u32(1..10) };
    for _ in 0..count {
        witness.executor.sleep(Duration::from_micros(rng.u64(..60_000))).await;
        let is_deadly = weather == Weather::Deadly && rng.u8(..3) == 0;
        let duration = SILENCE_LIMIT.mul_f64(rng.f64() * if is_deadly { 3.0 } else { 0.1 });
        let host = rng.usize(..hosts);
        match rng.u8(..6) {
            0 => network.partition([host, rng.usize(..hosts)], duration),
            1 => witness.executor.freeze(host, duration),
            2 if is_deadly => {
                witness.record.lock().stopped.insert(host);
                witness.workers()[host].stop();
            }
            _ => network.break_any(&mut rng),
        }
        witness.record.lock().summary.faults += 1;
    }
}
