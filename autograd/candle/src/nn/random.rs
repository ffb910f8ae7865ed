//! Numbers that depend only on a seed and a name.

use std::f64::consts::TAU;

/// SplitMix64. It is written out so that no release of another crate can change a seed's numbers.
pub(super) struct Random(u64);

impl Random {
    pub(super) fn new(seed: u64, name: &str) -> Self {
        name.bytes().map(u64::from).fold(Self(seed), Self::with)
    }

    /// Another sequence for each `part`.
    pub(super) fn with(mut self, part: u64) -> Self {
        Self(self.next() ^ part)
    }

    pub(super) fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    }

    /// At least 0 and less than 1.
    pub(super) fn uniform(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// By the Box-Muller transform.
    pub(super) fn normal(&mut self) -> f64 {
        (-2.0 * (1.0 - self.uniform()).ln()).sqrt() * (TAU * self.uniform()).cos()
    }
}
