//! How much of the peer's credit large requests use: little on a short link, so that few wait in the
//! peer's memory, and on a long one enough to keep it full.

use std::time::Duration;

use crate::kernel::settings::base_credit;

/// A window that is the limit lets through at most itself in a round trip, so this makes it grow.
const HEADROOM: f64 = 4.0;
/// How many bytes a second a link is taken to carry, until the peer has been seen to take fewer.
const FIRST_RATE: f64 = 2e9;

#[derive(Clone, Copy)]
pub(super) struct Window {
    bytes: usize,
    credit: usize,
    round_trip: Duration,
    /// The credit that has come back since the window was last fitted.
    returned: usize,
}

impl Window {
    pub(super) fn new(credit: usize, round_trip: Duration) -> Self {
        let bytes =
            ((FIRST_RATE * round_trip.as_secs_f64()) as usize).clamp(base_credit(credit), credit);
        Self { bytes, credit, round_trip, returned: 0 }
    }

    pub(super) fn bytes(&self, is_large: bool) -> usize {
        if is_large { self.bytes } else { base_credit(self.credit) }
    }

    pub(super) fn count_return(&mut self, bytes: usize) {
        self.returned = self.returned.saturating_add(bytes);
    }

    /// Fits it to the rate at which the peer has taken requests. It shrinks only while requests
    /// wait for it, and slowly, since credit comes back in lumps.
    pub(super) fn fit(&mut self, elapsed: Duration, is_full: bool) {
        let rate = std::mem::take(&mut self.returned) as f64 / elapsed.as_secs_f64();
        let wanted = (HEADROOM * rate * self.round_trip.as_secs_f64()) as usize;
        let least = if is_full { self.bytes / 16 * 15 } else { self.bytes };
        self.bytes = wanted.max(least).clamp(base_credit(self.credit), self.credit);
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
        assert_eq!([10, 5000].map(|rate| settled(window, rate)), [16, 128]);
    }
}
