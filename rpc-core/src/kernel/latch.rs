//! A value that is set once, and that any number of tasks can wait for.

use std::sync::OnceLock;

use event_listener::Event;

pub(crate) struct Latch<T> {
    value: OnceLock<T>,
    was_set: Event,
}

impl<T> Default for Latch<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), was_set: Event::new() }
    }
}

impl<T> Latch<T> {
    /// Sets the value, unless it has been set. Says whether this call did.
    pub(crate) fn set(&self, value: T) -> bool {
        let first = self.value.set(value).is_ok();
        self.was_set.notify(usize::MAX);
        first
    }

    pub(crate) fn get(&self) -> Option<&T> {
        self.value.get()
    }

    pub(crate) async fn wait(&self) -> &T {
        loop {
            if let Some(value) = self.get() {
                return value;
            }
            let was_set = self.was_set.listen();
            if self.get().is_none() {
                was_set.await;
            }
        }
    }
}
