//! The extension: it serves the members' messages, and follows the views that they belong to.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use futures_util::future::{Either, select};
use gradwire_core::{Builder, Call, Error, ErrorKind, Extension, Result, View, Worker, WorkerInfo};
use parking_lot::Mutex;

use super::mailboxes::{Effects, Mailboxes};
use super::protocol::{ABORT, Message, OperationId, POST, Receipt};

/// How long messages wait for a view that this worker has not installed, if it has no default timeout.
const VIEW_TIMEOUT: Duration = Duration::from_secs(60);

/// A worker's part in collective operations. Nothing else is locked while its lock is held.
#[derive(Default)]
pub(crate) struct Service(Mutex<Mailboxes>);

pub(crate) fn install(builder: Builder) -> Builder {
    let service = Arc::new(Service::default());
    let (posting, aborting) = (service.clone(), service.clone());
    builder
        .extension(service)
        .serve(POST, move |call, message| {
            let service = posting.clone();
            async move { Ok(service.post(&call, message).await) }
        })
        .serve(ABORT, move |call, (id, cause)| {
            aborting.update(call.worker(), |mailboxes, effects| {
                mailboxes.abort(call.caller(), id, cause, effects);
            });
            async { Ok(()) }
        })
}

impl Service {
    /// Changes the mailboxes, and then does what follows from that.
    pub(super) fn update<T>(
        self: &Arc<Self>,
        worker: &Worker,
        change: impl FnOnce(&mut Mailboxes, &mut Effects) -> T,
    ) -> T {
        let mut effects = Effects::default();
        let outcome = change(&mut self.0.lock(), &mut effects);
        effects.wake.into_iter().for_each(Waker::wake);
        for (member, id, cause) in effects.abort {
            abort(worker, &member, id, cause);
        }
        if let Some(view) = effects.look_for {
            // Not a task of the worker's, since `sync` would wait for it.
            worker.runtime().spawn(Box::pin(self.clone().look_for(worker.non_owning(), view)));
        }
        outcome
    }

    /// Begins the channel's next operation, unless the view has ended.
    pub(super) fn begin(
        self: &Arc<Self>,
        worker: &Worker,
        view: &View,
        channel: u64,
    ) -> Result<OperationId> {
        let mut mailboxes = self.0.lock();
        // Under the lock, so that none begins after another member has been told that it never will.
        view.check()?;
        let is_news = mailboxes.install(view.number());
        let id = mailboxes.begin(view.number(), channel);
        drop(mailboxes);
        if is_news {
            worker
                .runtime()
                .spawn(Box::pin(self.clone().follow(worker.non_owning(), view.clone())));
        }
        Ok(id)
    }

    async fn post(self: Arc<Self>, call: &Call, message: Message) -> Receipt {
        let (Message(id, index, _), from) = (&message, call.caller());
        let (id, index) = (*id, *index);
        match self.update(call.worker(), |boxes, effects| boxes.post(from, message, effects)) {
            Some(receipt) => receipt,
            None => poll_fn(|cx| self.0.lock().poll_receipt(id, from, index, cx.waker())).await,
        }
    }

    async fn follow(self: Arc<Self>, worker: Worker, view: View) {
        let cause = view.ended().await;
        self.update(&worker, |boxes, effects| boxes.end_view(view.number(), &cause, effects));
    }

    /// Waits for a view that other members have sent messages for, though the program may never use it.
    async fn look_for(self: Arc<Self>, worker: Worker, number: u64) {
        let timeout = worker.default_timeout().unwrap_or(VIEW_TIMEOUT);
        let found = match select(pin!(find(&worker, number)), pin!(worker.sleep(timeout))).await {
            Either::Left((found, _)) => found,
            Either::Right(_) => Err(Error::new(
                ErrorKind::Timeout,
                format!("{} has not learnt of view {number} within {timeout:?}", worker.info()),
            )),
        };
        match found {
            Ok(view) if self.0.lock().install(number) => self.follow(worker, view).await,
            Ok(_) => {}
            Err(cause) => {
                self.update(&worker, |boxes, effects| boxes.give_up_view(number, &cause, effects));
            }
        }
    }

    fn wake_all(&self) {
        let mut effects = Effects::default();
        self.0.lock().wake_all(&mut effects);
        effects.wake.into_iter().for_each(Waker::wake);
    }
}

async fn find(worker: &Worker, number: u64) -> Result<View> {
    loop {
        let view = worker.view().await?;
        if view.number() == number {
            return Ok(view);
        }
        if view.number() > number {
            let (name, later) = (worker.info(), view.number());
            let message = format!("view {number} has ended: {name} is in view {later}");
            return Err(Error::new(ErrorKind::Connection, message));
        }
        let cause = view.ended().await;
        // A fixed group has no other view to give.
        if worker.view().await?.number() == view.number() {
            return Err(cause);
        }
    }
}

/// Tells `member` that the operation has failed here.
pub(super) fn abort(worker: &Worker, member: &WorkerInfo, id: OperationId, cause: Error) {
    if !worker.is_gone(member) {
        worker.deliver(member, ABORT, (id, cause)).detach();
    }
}

impl Extension for Service {
    fn on_peer_gone(&self, _: &Worker, _: &WorkerInfo) {
        self.wake_all();
    }

    fn on_stop(&self) {
        self.wake_all();
    }

    fn counts(&self) -> Vec<(&'static str, u64)> {
        let mailboxes = self.0.lock();
        vec![
            ("collectives.operations", mailboxes.running() as u64),
            ("collectives.early_bytes", mailboxes.early_bytes() as u64),
        ]
    }
}
