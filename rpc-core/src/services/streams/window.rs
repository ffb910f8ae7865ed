//! The items that have been made and not yet taken. This does no I/O: it is told of items and pulls,
//! and says whether to make another and what to send.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::item::Item;
use crate::kernel::error::{Error, Result};
use crate::kernel::settings::{Limits, REQUEST_OVERHEAD};
use crate::services::wire::coding::Reference;

/// No less than a batch takes besides its items and its error.
const BATCH_FRAMING: usize = 64;

/// Asks for items. They are numbered from 0.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Pull {
    /// How many the reader's program has taken.
    pub(super) taken: u64,
    /// How many the reader has, those included.
    pub(super) received: u64,
    /// How many may be made and not taken.
    pub(super) window: NonZeroUsize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Batch {
    pub(super) items: Vec<Item>,
    pub(super) then: Then,
}

/// What follows a batch.
#[derive(Serialize, Deserialize)]
pub(super) enum Then {
    /// The reader is to pull again once this many items have been taken.
    PullAt(u64),
    End,
    Fail(Error),
}

/// An item, with the references inside it. The reader has claimed its own by the time that it is taken.
pub(super) struct Kept {
    pub(super) item: Item,
    pub(super) _references: Vec<Arc<dyn Reference>>,
}

impl Kept {
    fn cost(&self) -> usize {
        self.item.size() + REQUEST_OVERHEAD
    }
}

pub(super) struct Window {
    limits: Limits,
    kept: VecDeque<Kept>,
    bytes: usize,
    /// The furthest that any pull has got. Those of an earlier reader or link may come late.
    taken: u64,
    received: u64,
    most_items: usize,
    end: Option<Result<()>>,
}

impl Window {
    pub(super) fn new(limits: Limits) -> Self {
        let kept = VecDeque::new();
        Self { limits, kept, bytes: 0, taken: 0, received: 0, most_items: 0, end: None }
    }

    fn made(&self) -> u64 {
        self.taken + self.kept.len() as u64
    }

    /// A reader that has every item gets another in any case, since it will not pull until then.
    pub(super) fn has_room(&self) -> bool {
        self.made() == self.received
            || (self.kept.len() < self.most_items && self.bytes < self.limits.base_credit())
    }

    pub(super) fn push(&mut self, kept: Kept) {
        self.bytes += kept.cost();
        self.kept.push_back(kept);
    }

    pub(super) fn end(&mut self, outcome: Result<()>) {
        self.end = Some(outcome);
    }

    /// Gives the items that are no longer needed.
    pub(super) fn note(&mut self, pull: Pull) -> Result<Vec<Kept>> {
        if !(pull.taken..=self.made()).contains(&pull.received) {
            return Err(Error::invalid("the pull counts items that it cannot have had"));
        }
        let Some(count) = pull.taken.checked_sub(self.taken) else { return Ok(Vec::new()) };
        self.received = self.received.max(pull.received);
        (self.taken, self.most_items) = (pull.taken, pull.window.get());
        let taken = Vec::from_iter(self.kept.drain(..count as usize));
        self.bytes -= taken.iter().map(Kept::cost).sum::<usize>();
        Ok(taken)
    }

    pub(super) fn clear(&mut self) -> VecDeque<Kept> {
        std::mem::replace(self, Self::new(self.limits)).kept
    }

    /// The answer to a pull that has been noted, once there is one.
    pub(super) fn batch(&self, pull: Pull) -> Option<Result<Batch>> {
        let Some(first) = pull.received.checked_sub(self.taken) else {
            return Some(Err(Error::invalid("the stream has gone on to another reader")));
        };
        let (first, mut bytes, mut buffers) = (first as usize, BATCH_FRAMING, 0);
        let fits = |(index, kept): &(usize, &Kept)| {
            (bytes, buffers) = (bytes + kept.item.size(), buffers + kept.item.buffers());
            *index == 0 || self.limits.check_sizes(bytes, buffers).is_ok()
        };
        let items = self.kept.iter().skip(first).enumerate().take_while(fits);
        let items = Vec::from_iter(items.map(|(_, kept)| kept.item.clone()));
        let sent = first + items.len();
        let then = match &self.end {
            Some(Ok(())) if sent == self.kept.len() => Then::End,
            // An error goes alone, so that its text cannot take the items over a limit.
            Some(Err(error)) if items.is_empty() => Then::Fail(error.clone()),
            _ if items.is_empty() => return None,
            _ => Then::PullAt(self.half_empty_at(sent, pull.window)),
        };
        Some(Ok(Batch { items, then }))
    }

    /// The position from which the first `sent` kept items fill no more than half of the window.
    fn half_empty_at(&self, sent: usize, window: NonZeroUsize) -> u64 {
        let mut bytes = 0;
        let fits = |kept: &&Kept| {
            bytes += kept.cost();
            bytes <= self.limits.base_credit() / 2
        };
        let left = self.kept.range(..sent).rev().take(window.get() / 2).take_while(fits).count();
        self.taken + (sent - left) as u64
    }
}

/// Fails if `item` would pass a limit even in a batch of its own.
pub(super) fn check_size(limits: &Limits, item: &Item) -> Result<()> {
    limits.check_sizes(BATCH_FRAMING + item.size(), item.buffers())
}
