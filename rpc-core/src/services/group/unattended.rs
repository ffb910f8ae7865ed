//! Lets a collective go on when its worker no longer waits for it, since the others do.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;

use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::runtime::BoxFuture;
use crate::kernel::settings::Limits;
use crate::kernel::tasks::Tasks;

/// With this many going on, a further collective is refused.
const MOST_UNATTENDED: usize = 1024;

/// How many go on unattended, and how many bytes their values have.
#[derive(Default)]
pub(super) struct Unattended(Mutex<(usize, usize)>);

impl Unattended {
    pub(super) fn count(&self) -> usize {
        self.0.lock().0
    }

    /// It refuses, since one that waited for room would not count if it were dropped meanwhile.
    pub(super) fn check_room(&self, limits: &Limits) -> Result<()> {
        let (count, bytes) = *self.0.lock();
        if count < MOST_UNATTENDED && bytes < limits.queue_bytes {
            return Ok(());
        }
        let message = format!(
            "{count} collectives whose futures were dropped, with {bytes} bytes, still wait for other \
             members, and the limits are {MOST_UNATTENDED} and `Limits::queue_bytes`: this one does \
             not count as an arrival"
        );
        Err(Error::new(ErrorKind::Overloaded, message))
    }
}

/// Counts one of them until it is dropped.
struct Counted(Arc<Unattended>, usize);

impl Counted {
    fn new(all: &Arc<Unattended>, size: usize) -> Self {
        let (count, bytes) = &mut *all.0.lock();
        (*count, *bytes) = (*count + 1, *bytes + size);
        Self(all.clone(), size)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let (count, bytes) = &mut *self.0.0.lock();
        (*count, *bytes) = (*count - 1, *bytes - self.1);
    }
}

/// Work that its waiter polls, which spares a hop, and that becomes a task if it is dropped early.
/// It must consist of calls, so that stopping ends it.
pub(super) struct Attended<'a, T: 'static> {
    pub(super) tasks: &'a Tasks,
    pub(super) unattended: &'a Arc<Unattended>,
    /// How many bytes the work keeps.
    pub(super) size: usize,
    pub(super) work: Option<BoxFuture<'static, T>>,
}

impl<T> Future for Attended<'_, T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let Some(mut work) = self.work.take() else { return Poll::Pending };
        let polled = work.as_mut().poll(cx);
        self.work = polled.is_pending().then_some(work);
        polled
    }
}

impl<T> Drop for Attended<'_, T> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take().filter(|_| self.tasks.check_running().is_ok()) {
            let counted = Counted::new(self.unattended, self.size);
            self.tasks.runtime.spawn(Box::pin(async move {
                work.await;
                drop(counted);
            }));
        }
    }
}
