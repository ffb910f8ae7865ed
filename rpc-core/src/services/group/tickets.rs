//! Makes it safe to arrive at a collective again after a broken link.
//!
//! A participant numbers its arrivals, and the coordinator answers a number that it has seen with the
//! outcome that it gave before. Each ticket also lists the earlier ones that are still awaited. The
//! coordinator forgets its answers to all others, and refuses a copy of those that comes late.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Ticket {
    number: u64,
    /// In ascending order.
    awaited: Vec<Range<u64>>,
}

impl Ticket {
    /// Whether the ticket `number` had ceased to be awaited when this one was drawn.
    fn ends(&self, number: u64) -> bool {
        let place = self.awaited.partition_point(|run| run.end <= number);
        number < self.number && self.awaited.get(place).is_none_or(|run| !run.contains(&number))
    }
}

/// The participant's side: the last number, and those that are awaited.
#[derive(Default)]
pub(super) struct Tickets(Mutex<(u64, BTreeSet<u64>)>);

/// A ticket that is awaited until this is dropped.
pub(super) struct Awaited<'a>(pub(super) Ticket, &'a Tickets);

impl Tickets {
    pub(super) fn draw(&self) -> Awaited<'_> {
        let (last, numbers) = &mut *self.0.lock();
        let mut awaited: Vec<Range<u64>> = Vec::new();
        for &number in &*numbers {
            match awaited.last_mut() {
                Some(run) if run.end == number => run.end += 1,
                _ => awaited.push(number..number + 1),
            }
        }
        *last += 1;
        numbers.insert(*last);
        Awaited(Ticket { number: *last, awaited }, self)
    }

    /// A ticket that only tells which are still awaited.
    pub(super) fn receipt(&self) -> Ticket {
        self.draw().0.clone()
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.1.0.lock().1.remove(&self.0.number);
    }
}

/// The coordinator's side: what one participant's tickets have been answered with.
pub(super) struct Answers<T> {
    given: BTreeMap<u64, T>,
    latest: Ticket,
}

impl<T> Default for Answers<T> {
    fn default() -> Self {
        Self { given: BTreeMap::new(), latest: Ticket::default() }
    }
}

impl<T: Clone> Answers<T> {
    /// Forgets the answers that `ticket` shows to be awaited no more.
    pub(super) fn learn(&mut self, ticket: &Ticket) {
        if ticket.number > self.latest.number {
            self.given.retain(|&number, _| !ticket.ends(number));
            self.latest = ticket.clone();
        }
    }

    pub(super) fn has_ended(&self, ticket: &Ticket) -> bool {
        self.latest.ends(ticket.number)
    }

    pub(super) fn given(&self, ticket: &Ticket) -> Option<T> {
        self.given.get(&ticket.number).cloned()
    }

    pub(super) fn give(&mut self, ticket: &Ticket, answer: T) {
        self.given.insert(ticket.number, answer);
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &T> {
        self.given.values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_kept_for_as_long_as_it_may_be_asked_for() {
        let (tickets, mut answers) = (Tickets::default(), Answers::default());
        let [first, second, third] = [(); 3].map(|()| tickets.draw());
        let drawn = [&first, &second, &third].map(|awaited| awaited.0.clone());
        for (ticket, answer) in drawn.iter().zip('a'..).collect::<Vec<_>>().into_iter().rev() {
            answers.learn(ticket);
            assert!(!answers.has_ended(ticket), "a ticket may be overtaken by a later one");
            answers.give(ticket, answer);
        }
        drop(second);
        answers.learn(&tickets.receipt());
        // A copy that comes late changes nothing.
        answers.learn(&drawn[1]);
        assert_eq!(drawn.each_ref().map(|it| answers.given(it)), [Some('a'), None, Some('c')]);
        assert_eq!(drawn.each_ref().map(|it| answers.has_ended(it)), [false, true, false]);
    }
}
