//! Makes it safe to arrive at a collective again after a broken link.
//!
//! A participant numbers its arrivals, and the coordinator answers a number that it has seen with the
//! outcome that it gave before. Each arrival also says which is the oldest that is still awaited, so
//! the coordinator keeps an outcome only until its participants come again.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Ticket {
    number: u64,
    oldest_awaited: u64,
}

/// The participant's side: the last number, and those that are awaited.
#[derive(Default)]
pub(super) struct Tickets(Mutex<(u64, BTreeSet<u64>)>);

/// A ticket that is awaited until this is dropped.
pub(super) struct Awaited<'a>(pub(super) Ticket, &'a Tickets);

impl Tickets {
    pub(super) fn draw(&self) -> Awaited<'_> {
        let (last, awaited) = &mut *self.0.lock();
        *last += 1;
        let oldest_awaited = awaited.first().copied().unwrap_or(*last);
        awaited.insert(*last);
        Awaited(Ticket { number: *last, oldest_awaited }, self)
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.1.0.lock().1.remove(&self.0.number);
    }
}

/// The coordinator's side: what one participant's tickets have been answered with.
#[derive(Default)]
pub(super) struct Answers<T>(BTreeMap<u64, T>);

impl<T: Clone> Answers<T> {
    pub(super) fn given(&self, ticket: Ticket) -> Option<T> {
        self.0.get(&ticket.number).cloned()
    }

    pub(super) fn give(&mut self, ticket: Ticket, answer: T) {
        self.0 = self.0.split_off(&ticket.oldest_awaited);
        self.0.insert(ticket.number, answer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_kept_for_as_long_as_it_may_be_asked_for() {
        let (tickets, mut answers) = (Tickets::default(), Answers::default());
        let (first, second) = (tickets.draw(), tickets.draw());
        let numbers = [first.0, second.0];
        answers.give(first.0, 'a');
        answers.give(second.0, 'b');
        assert_eq!(numbers.map(|ticket| answers.given(ticket)), [Some('a'), Some('b')]);
        drop(first);
        answers.give(tickets.draw().0, 'c');
        assert_eq!(numbers.map(|ticket| answers.given(ticket)), [None, Some('b')]);
    }
}
