//! The settings of a replica.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gradwire_core::WorkerInfo;

type Filter = Arc<dyn Fn(&WorkerInfo) -> bool + Send + Sync>;

/// How a replica takes part. All replicas of one model need the same name and members.
#[derive(Clone)]
pub struct Options {
    pub(super) name: String,
    pub(super) is_replica: Filter,
    pub(super) steps: u64,
    pub(super) timeout: Option<Duration>,
}

impl Options {
    /// Every member of the group is a replica, and training begins at step 0.
    pub fn new() -> Self {
        Self {
            name: String::new(),
            is_replica: Arc::new(|_| true),
            steps: 0,
            timeout: Some(Duration::from_secs(30 * 60)),
        }
    }

    /// Keeps this model's replicas apart from those of another in the same group.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Takes only those members for replicas of which `is_replica` says so. It must say the same everywhere.
    #[must_use]
    pub fn among(self, is_replica: impl Fn(&WorkerInfo) -> bool + Send + Sync + 'static) -> Self {
        Self { is_replica: Arc::new(is_replica), ..self }
    }

    /// Says that this replica's state is from a checkpoint, which was saved after so many `steps`.
    ///
    /// The founders of a group all begin from the one that is furthest. Later it makes no difference.
    #[must_use]
    pub fn resuming_after(self, steps: u64) -> Self {
        Self { steps, ..self }
    }

    /// How long to wait for a replica that is alive but does not do its part. The default is half an hour.
    ///
    /// A death is noticed without it. It must cover what a replica does between steps, such as a checkpoint.
    #[must_use]
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Options").field("name", &self.name).field("steps", &self.steps))
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
