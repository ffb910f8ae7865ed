//! What an engine keeps for one worker, since its methods have no `self`.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

/// At most one value of each type.
#[derive(Default)]
pub(crate) struct EngineState(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl EngineState {
    pub(super) fn get<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let find = |values: &[Arc<dyn Any + Send + Sync>]| {
            values.iter().find_map(|value| value.clone().downcast().ok())
        };
        if let Some(found) = find(&self.0.lock()) {
            return found;
        }
        // It is the engine's code, so it is made, and dropped if it comes second, outside the lock.
        let fresh = Arc::new(T::default());
        let mut values = self.0.lock();
        find(&values).unwrap_or_else(|| {
            values.push(fresh.clone());
            fresh.clone()
        })
    }
}
