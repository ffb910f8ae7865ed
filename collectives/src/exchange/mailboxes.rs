//! Where messages wait for their operations. It does no I/O, reads no clock, and wakes nobody itself.

use std::collections::{BTreeMap, VecDeque};
use std::task::{Poll, Waker};

use gradwire_core::{Error, WorkerInfo};
use rustc_hash::FxHashMap;

use super::protocol::{Body, Message, OperationId, Receipt, WINDOW};

/// How much may wait for operations that have not begun here.
const EARLY_BYTES: usize = 8 << 20;
/// About what it takes to keep a message, beyond its data.
const MESSAGE_OVERHEAD: usize = 512;
/// For how many failed operations the cause is kept, to tell members that come late.
const FAILURES_KEPT: usize = 256;
/// For how many ended views it is still known which operations began.
const ENDED_VIEWS_KEPT: usize = 8;

#[derive(Default)]
pub(super) struct Mailboxes {
    views: BTreeMap<u64, ViewState>,
    running: BTreeMap<OperationId, Mailbox>,
    early: BTreeMap<OperationId, Mailbox>,
    early_bytes: usize,
    failures: VecDeque<(OperationId, Error)>,
}

#[derive(Default)]
struct ViewState {
    /// Whether this worker has it, rather than only messages for it.
    is_installed: bool,
    ended: Option<Error>,
    /// How many operations have begun on each channel.
    begun: FxHashMap<u64, u64>,
}

#[derive(Default)]
struct Mailbox {
    senders: BTreeMap<u32, Sender>,
    failure: Option<Error>,
    reader: Option<Waker>,
}

/// What one member has sent to an operation.
struct Sender {
    worker: WorkerInfo,
    taken: u64,
    waiting: Vec<(u64, Body)>,
    /// The handlers that hold a receipt back, by the index of its message.
    held: Vec<(u64, Waker)>,
}

/// What is to be done once the lock has been released.
#[derive(Default)]
#[must_use]
pub(super) struct Effects {
    pub(super) wake: Vec<Waker>,
    pub(super) abort: Vec<(WorkerInfo, OperationId, Error)>,
    /// A view that has messages, and is not known to be installed.
    pub(super) look_for: Option<u64>,
}

fn cost(Body(claim, data): &Body) -> usize {
    let conflict = claim.as_ref().and_then(|claim| claim.as_ref().err());
    let text = conflict.map_or(0, |conflict| conflict.message().len());
    MESSAGE_OVERHEAD + text + data.as_ref().map_or(0, |data| data.len())
}

impl Sender {
    fn cost(&self) -> usize {
        self.waiting.iter().map(|(_, body)| cost(body)).sum()
    }
}

impl Mailbox {
    /// Says whether the message was new.
    fn put(&mut self, from: &WorkerInfo, index: u64, body: Body) -> bool {
        let sender = self.senders.entry(from.rank()).or_insert_with(|| Sender {
            worker: from.clone(),
            taken: 0,
            waiting: Vec::new(),
            held: Vec::new(),
        });
        let is_expected = (sender.taken..sender.taken + 2 * WINDOW).contains(&index);
        let is_new = is_expected && sender.waiting.iter().all(|(known, _)| *known != index);
        sender.waiting.extend(is_new.then_some((index, body)));
        is_new
    }

    fn cost(&self) -> usize {
        self.senders.values().map(Sender::cost).sum()
    }
}

impl Mailboxes {
    /// Notes that this worker has the view. Says whether that is news.
    pub(super) fn install(&mut self, view: u64) -> bool {
        !std::mem::replace(&mut self.views.entry(view).or_default().is_installed, true)
    }

    /// Draws the channel's next number, and opens that operation's mailbox.
    pub(super) fn begin(&mut self, view: u64, channel: u64) -> OperationId {
        let begun = self.views.entry(view).or_default().begun.entry(channel).or_default();
        let id = OperationId { view, channel, sequence: *begun };
        *begun += 1;
        let mailbox = self.early.remove(&id).unwrap_or_default();
        self.early_bytes -= mailbox.cost();
        self.running.insert(id, mailbox);
        id
    }

    /// Closes an operation's mailbox.
    pub(super) fn end(&mut self, id: OperationId, failure: Option<&Error>, effects: &mut Effects) {
        let senders = self.running.remove(&id).into_iter().flat_map(|ended| ended.senders);
        effects.wake.extend(senders.flat_map(|(_, sender)| sender.held).map(|(_, waker)| waker));
        self.failures.extend(failure.map(|failure| (id, failure.clone())));
        if self.failures.len() > FAILURES_KEPT {
            self.failures.pop_front();
        }
    }

    /// Takes a message in. Without a receipt, that is to be [waited for](Self::poll_receipt).
    pub(super) fn post(
        &mut self,
        from: &WorkerInfo,
        Message(id, index, body): Message,
        effects: &mut Effects,
    ) -> Option<Receipt> {
        if let Some(mailbox) = self.running.get_mut(&id) {
            mailbox.put(from, index, body);
            effects.wake.extend(mailbox.reader.take());
            let taken = mailbox.senders.get(&from.rank()).map_or(0, |sender| sender.taken);
            return (index < taken + WINDOW).then_some(Receipt::Accepted);
        }
        if let Some(view) = self.views.get(&id.view) {
            if view.begun.get(&id.channel).is_some_and(|begun| id.sequence < *begun) {
                return Some(self.over(id));
            }
            if let Some(cause) = &view.ended {
                return Some(Receipt::Over(Some(cause.clone())));
            }
        }
        let cost = cost(&body);
        // Only the agreement can be early, and its first message at that.
        if index > 0 || self.early_bytes + cost > EARLY_BYTES {
            return Some(Receipt::Full);
        }
        if self.early.entry(id).or_default().put(from, index, body) {
            self.early_bytes += cost;
        }
        self.views.entry(id.view).or_insert_with(|| {
            effects.look_for = Some(id.view);
            ViewState::default()
        });
        Some(Receipt::Accepted)
    }

    fn over(&self, id: OperationId) -> Receipt {
        let failure = self.failures.iter().find(|(failed, _)| *failed == id);
        Receipt::Over(failure.map(|(_, cause)| cause.clone()))
    }

    /// Ready once the operation has come within a window of that message.
    pub(super) fn poll_receipt(
        &mut self,
        id: OperationId,
        from: &WorkerInfo,
        index: u64,
        waker: &Waker,
    ) -> Poll<Receipt> {
        let Some(mailbox) = self.running.get_mut(&id) else {
            let is_failure = |receipt: &Receipt| matches!(receipt, Receipt::Over(Some(_)));
            return Poll::Ready(
                Some(self.over(id)).filter(is_failure).unwrap_or(Receipt::Accepted),
            );
        };
        match mailbox.senders.get_mut(&from.rank()) {
            Some(sender) if sender.waiting.iter().all(|(known, _)| *known != index) => {
                Poll::Ready(if index < sender.taken { Receipt::Accepted } else { Receipt::Full })
            }
            Some(sender) if index >= sender.taken + WINDOW => {
                sender.held.retain(|(held, _)| *held != index);
                sender.held.push((index, waker.clone()));
                Poll::Pending
            }
            _ => Poll::Ready(Receipt::Accepted),
        }
    }

    /// Takes the next message of `from`, if it has come.
    pub(super) fn take(
        &mut self,
        id: OperationId,
        from: &WorkerInfo,
        effects: &mut Effects,
    ) -> Option<Body> {
        let sender = self.running.get_mut(&id)?.senders.get_mut(&from.rank())?;
        let place = sender.waiting.iter().position(|(index, _)| *index == sender.taken)?;
        sender.taken += 1;
        let released = sender.held.extract_if(.., |(index, _)| *index < sender.taken + WINDOW);
        effects.wake.extend(released.map(|(_, waker)| waker));
        Some(sender.waiting.swap_remove(place).1)
    }

    /// Has `waker` woken when anything happens to the operation, unless it has failed already.
    pub(super) fn watch(&mut self, id: OperationId, waker: &Waker) -> Result<(), Error> {
        let Some(mailbox) = self.running.get_mut(&id) else { return Ok(()) };
        mailbox.reader = Some(waker.clone());
        mailbox.failure.clone().map_or(Ok(()), Err)
    }

    /// Hears that the operation has failed on `from`.
    pub(super) fn abort(
        &mut self,
        from: &WorkerInfo,
        id: OperationId,
        cause: Error,
        effects: &mut Effects,
    ) {
        if let Some(mailbox) = self.running.get_mut(&id) {
            mailbox.failure.get_or_insert(cause);
            effects.wake.extend(mailbox.reader.take());
        } else if let Some(mailbox) = self.early.get_mut(&id) {
            // Should it begin here yet, it learns the cause from the receipt of its message to `from`.
            self.early_bytes -= mailbox.senders.remove(&from.rank()).map_or(0, |gone| gone.cost());
            if mailbox.senders.is_empty() {
                self.early.remove(&id);
            }
        }
    }

    /// Refuses the view's operations that have not begun, from now on.
    pub(super) fn end_view(&mut self, view: u64, cause: &Error, effects: &mut Effects) {
        self.views.entry(view).or_default().ended = Some(cause.clone());
        self.refuse_early(view, cause, effects);
        self.wake_all(effects);
        let ended = self.views.iter().filter(|(_, state)| state.ended.is_some());
        let forgotten = Vec::from_iter(ended.rev().skip(ENDED_VIEWS_KEPT).map(|(old, _)| *old));
        self.views.retain(|number, _| !forgotten.contains(number));
    }

    /// Stops waiting for a view, unless it has been installed after all.
    pub(super) fn give_up_view(&mut self, view: u64, cause: &Error, effects: &mut Effects) {
        if self.views.get(&view).is_some_and(|state| !state.is_installed) {
            self.views.remove(&view);
            self.refuse_early(view, cause, effects);
        }
    }

    fn refuse_early(&mut self, view: u64, cause: &Error, effects: &mut Effects) {
        for (id, mailbox) in self.early.extract_if(.., |id, _| id.view == view) {
            self.early_bytes -= mailbox.cost();
            let senders = mailbox.senders.into_values();
            effects.abort.extend(senders.map(|sender| (sender.worker, id, cause.clone())));
        }
    }

    /// Has every running operation look again at its view and at whom it waits for.
    pub(super) fn wake_all(&mut self, effects: &mut Effects) {
        effects.wake.extend(self.running.values_mut().filter_map(|mailbox| mailbox.reader.take()));
    }

    pub(super) fn running(&self) -> usize {
        self.running.len()
    }

    pub(super) fn early_bytes(&self) -> usize {
        self.early_bytes
    }
}
