//! Whether a function's handler may start on the task that reads its link.
//!
//! That spares a quick handler a hop, which is much of a small call's cost. Nothing tells beforehand
//! that a call will be heavy, so each that was is paid for by quick ones in proportion, and the watchdog
//! gives a link that is held up a new task.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use super::function::Class;
use crate::kernel::message::Message;

const QUICK_POLL: Duration = Duration::from_micros(50);
const QUICK_PAYLOAD_BYTES: usize = 16 << 10;

/// How many more quick first polls the function must show.
pub(super) struct Inlining(AtomicU32);

impl Inlining {
    pub(super) fn new(class: Class) -> Self {
        Self(u32::from(class == Class::Ordinary).into())
    }

    pub(super) fn allows(&self, request: &Message) -> bool {
        self.0.load(Relaxed) == 0 && request.payload.len() <= QUICK_PAYLOAD_BYTES
    }

    pub(super) fn record_first_poll(&self, took: Duration) {
        let owed = self.0.load(Relaxed);
        if took >= QUICK_POLL {
            self.0.store(owed.max(took.div_duration_f32(QUICK_POLL) as u32), Relaxed);
        } else if owed > 0 {
            self.0.store(owed - 1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heavy_call_is_paid_for_in_proportion() {
        let (inlining, request) = (Inlining::new(Class::Ordinary), Message::default());
        let quick_polls_needed = || {
            let refused =
                std::iter::repeat_with(|| inlining.allows(&request)).take_while(|allows| !allows);
            refused.map(|_| inlining.record_first_poll(Duration::ZERO)).count()
        };
        assert_eq!(quick_polls_needed(), 1);
        inlining.record_first_poll(QUICK_POLL * 2048);
        assert!((2047..=2048).contains(&quick_polls_needed()));
    }
}
