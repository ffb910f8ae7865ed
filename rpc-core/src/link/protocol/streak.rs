//! Tells whether a link is used for one call after another and nothing else.

/// How many such calls make a streak at first, and at most.
const SHORTEST: u32 = 4;
const LONGEST: u32 = 1024;

pub(super) struct Streak {
    calls: u32,
    needed: u32,
}

impl Default for Streak {
    fn default() -> Self {
        Self { calls: 0, needed: SHORTEST }
    }
}

impl Streak {
    pub(super) fn is_on(&self) -> bool {
        self.calls >= self.needed
    }

    pub(super) fn count(&mut self) {
        self.calls = self.calls.saturating_add(1);
    }

    pub(super) fn end(&mut self) {
        self.calls = 0;
    }

    /// A request that ends a streak may have had to wait, so the same pattern is not to start another.
    pub(super) fn interrupt(&mut self) {
        if self.is_on() {
            self.needed = if self.calls > LONGEST { SHORTEST } else { 2 * self.calls };
        }
        self.end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_that_come_regularly_meet_one_streak_at_most() {
        for (period, expected) in [(3, 0), (4, 1), (100, 1), (LONGEST, 1), (LONGEST + 1, 10)] {
            let mut streak = Streak::default();
            let is_met = |_: &u32| {
                (0..period).for_each(|_| streak.count());
                let is_on = streak.is_on();
                streak.interrupt();
                is_on
            };
            assert_eq!((0..10).filter(is_met).count(), expected, "{period}");
        }
    }
}
