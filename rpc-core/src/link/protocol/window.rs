//! How much of the peer's credit large requests use: little on a short link, so that few wait in the
//! peer's memory, and on a long one enough to keep it full.

use std::time::Duration;

use crate::kernel::settings::base_credit;

/// A window that is the limit lets through at most itself in a round trip, so this makes it grow.
const HEADROOM: f64 = 4.0;
/// How many bytes a second a link is taken to carry, until the peer has been seen to take fewer.
const FIRST_RATE: f64 = 2e9;
/// A busy machine makes the handshake slow. So a wide window is checked by pings: so many, and more while it is used.
const FIRST_PINGS: u32 = 8;

#[derive(Clone, Copy)]
pub(super) struct Window {
    bytes: usize,
    credit: usize,
    round_trip: Duration,
    /// The credit that has come back since the window was last fitted.
    returned: usize,
    pings_due: u32,
}

impl Window {
    pub(super) fn new(credit: usize, round_trip: Duration) -> Self {
        let bytes =
            ((FIRST_RATE * round_trip.as_secs_f64()) as usize).clamp(base_credit(credit), credit);
        Self { bytes, credit, round_trip, returned: 0, pings_due: FIRST_PINGS }
    }

    /// The shortest counts, since any other has waited somewhere.
    pub(super) fn note_round_trip(&mut self, round_trip: Duration) {
        if round_trip < self.round_trip {
            let bytes = self.bytes as f64 * round_trip.div_duration_f64(self.round_trip);
            (self.bytes, self.round_trip) =
                ((bytes as usize).max(base_credit(self.credit)), round_trip);
        }
    }

    pub(super) fn bytes(&self, is_large: bool) -> usize {
        if is_large { self.bytes } else { base_credit(self.credit) }
    }

    pub(super) fn count_return(&mut self, bytes: usize) {
        self.returned = self.returned.saturating_add(bytes);
    }

    /// Fits it to the rate at which the peer has taken requests. It shrinks only while requests
    /// wait for it, and slowly, since credit comes back in lumps. Says whether a ping is due.
    pub(super) fn fit(&mut self, elapsed: Duration, is_full: bool) -> bool {
        let rate = std::mem::take(&mut self.returned) as f64 / elapsed.as_secs_f64();
        let wanted = (HEADROOM * rate * self.round_trip.as_secs_f64()) as usize;
        let least = if is_full { self.bytes / 16 * 15 } else { self.bytes };
        self.bytes = wanted.max(least).clamp(base_credit(self.credit), self.credit);
        let is_new = self.pings_due > 0;
        self.pings_due -= u32::from(is_new);
        self.bytes > base_credit(self.credit) && (is_new || is_full || rate > 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::settings::Limits;

    const MIB: usize = 1 << 20;

    /// In MiB, after five seconds in which the peer would take `rate` MiB a second.
    fn settled(window: &mut Window, rate: usize) -> usize {
        let tick = Duration::from_millis(50);
        for _ in 0..100 {
            let allowed = window.bytes(true) as f64 * tick.div_duration_f64(2 * window.round_trip);
            window.count_return((allowed as usize).min(rate * MIB / 20));
            window.fit(tick, true);
        }
        window.bytes(true) / MIB
    }

    #[test]
    fn it_grows_only_on_a_long_link_to_a_quick_peer_and_within_the_credit() {
        let (usual, long) = (Limits::default().credit_bytes, Duration::from_millis(40));
        assert_eq!(settled(&mut Window::new(usual, Duration::from_micros(500)), 5000), 16);
        assert_eq!(settled(&mut Window::new(16 * MIB, long), 5000), 16);
        let window = &mut Window::new(usual, long);
        window.fit(long, false);
        assert_eq!([true, false].map(|is_large| window.bytes(is_large) / MIB), [76, 16]);
        assert_eq!([10, 5000].map(|rate| settled(window, rate)), [16, 127]);
    }

    #[test]
    fn pings_correct_a_slow_handshake_and_cease_on_an_idle_link() {
        let (usual, slow) = (Limits::default().credit_bytes, Duration::from_millis(50));
        let pings = |window: &mut Window| (0..100).filter(|_| window.fit(slow, false)).count();
        let window = &mut Window::new(usual, slow);
        assert_eq!((pings(window), window.fit(slow, true)), (FIRST_PINGS as usize, true));
        [100, 90_000]
            .map(Duration::from_micros)
            .into_iter()
            .for_each(|it| window.note_round_trip(it));
        assert_eq!((window.bytes(true) / MIB, settled(window, 5000)), (16, 16));
        assert_eq!(pings(&mut Window::new(usual, Duration::from_millis(1))), 0);
    }
}
