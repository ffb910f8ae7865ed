//! Keeps foreign code from running under our locks and on the watchdog's thread.
//!
//! A user's destructor or an engine's method may be slow, panic, or need a lock of its own. While a
//! thread holds a [`Deferral`], whatever would run such code puts it off or hands it to a helper thread.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use parking_lot::{Mutex, MutexGuard};

use super::scope::guarded;

pub(crate) type Garbage = Vec<Box<dyn Send>>;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    /// Spares each lock a look at `PUT_OFF`, which has a destructor and so is slower to reach.
    static HAS_PUT_OFF: Cell<bool> = const { Cell::new(false) };
    static PUT_OFF: RefCell<Garbage> = const { RefCell::new(Vec::new()) };
}

/// The [`Deferred`] values that this thread drops meanwhile are freed when its last one of these ends.
pub(crate) struct Deferral(PhantomData<*const ()>);

impl Deferral {
    #[inline]
    pub(crate) fn begin() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self(PhantomData)
    }

    #[inline]
    pub(crate) fn is_active() -> bool {
        DEPTH.get() > 0
    }

    /// Ends it, and leaves it to the caller to [`free`] what has been put off.
    #[inline]
    pub(crate) fn end(self) -> Garbage {
        self.take()
    }

    #[inline]
    fn take(&self) -> Garbage {
        if HAS_PUT_OFF.replace(false) { PUT_OFF.take() } else { Garbage::new() }
    }

    #[cold]
    fn free_put_off(&self) {
        free(self.take());
    }
}

impl Drop for Deferral {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
        if HAS_PUT_OFF.get() && !Self::is_active() {
            self.free_put_off();
        }
    }
}

/// Drops each on its own, so that one that panics does not take the others along.
pub(crate) fn free(garbage: Garbage) {
    garbage.into_iter().for_each(|value| drop(guarded(|| drop(value))));
}

/// A value whose destructor may be foreign code.
#[derive(Clone, Default)]
pub(crate) struct Deferred<T: Default + Send + 'static>(pub(crate) T);

impl<T: Default + Send + 'static> Drop for Deferred<T> {
    fn drop(&mut self) {
        if Deferral::is_active() {
            let value = Box::new(std::mem::take(&mut self.0));
            // It fails only while the thread is ending.
            if PUT_OFF.try_with(|put_off| put_off.borrow_mut().push(value)).is_ok() {
                HAS_PUT_OFF.set(true);
            }
        }
    }
}

/// A mutex that holds a [`Deferral`] for as long as it is locked.
pub(crate) struct DeferringMutex<T>(Mutex<T>);

/// The lock is released first.
pub(crate) struct DeferringGuard<'a, T> {
    guard: MutexGuard<'a, T>,
    _deferral: Deferral,
}

impl<T> DeferringMutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> DeferringGuard<'_, T> {
        DeferringGuard { guard: self.0.lock(), _deferral: Deferral::begin() }
    }

    #[inline]
    pub(crate) fn try_lock(&self) -> Option<DeferringGuard<'_, T>> {
        Some(DeferringGuard { guard: self.0.try_lock()?, _deferral: Deferral::begin() })
    }
}

impl<T> Deref for DeferringGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for DeferringGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn a_value_dropped_under_two_locks_is_freed_after_the_last() {
        let (value, locks) = (Arc::new(()), [(); 2].map(DeferringMutex::new));
        let (outer, inner) = (locks[0].lock(), locks[1].lock());
        drop(Deferred(value.clone()));
        drop(inner);
        assert_eq!(Arc::strong_count(&value), 2);
        drop(outer);
        assert_eq!(Arc::strong_count(&value), 1);
    }
}
