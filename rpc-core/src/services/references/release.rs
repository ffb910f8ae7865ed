//! Tells owners of the copies that have been dropped. Those dropped together share a task and messages.

use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::id::CopyNumber;
use super::{RELEASE, RefId, References};
use crate::kernel::identity::{Incarnation, WorkerInfo};

/// They fill half of the least `Limits::message_bytes`, which leaves room for headers.
const NOTICES_IN_A_MESSAGE: usize = 16;
const MESSAGES_IN_FLIGHT: usize = 64;

/// The reference, the copy, and whether its claim may still be on its way.
pub(super) type Notice = (RefId, CopyNumber, bool);

/// The notices for each owner that no task has taken yet. A copy leaves one, which bounds them.
#[derive(Default)]
pub(super) struct Unsent(Mutex<FxHashMap<Incarnation, Vec<Notice>>>);

pub(super) fn send(references: &Arc<References>, owner: &WorkerInfo, notice: Notice) {
    let mut unsent = references.unsent.0.lock();
    let notices = unsent.entry(owner.incarnation()).or_default();
    notices.push(notice);
    if notices.len() == 1 {
        // Another thread may add a notice and call `sync` before the task has been spawned.
        let _activity = references.tasks.begin();
        drop(unsent);
        references.tasks.spawn_internal(send_all(references.clone(), owner.clone()));
    }
}

async fn send_all(references: Arc<References>, owner: WorkerInfo) {
    let notices = references.unsent.0.lock().remove(&owner.incarnation());
    let messages = stream::iter(notices.unwrap_or_default()).chunks(NOTICES_IN_A_MESSAGE);
    let send = |notices| async {
        if let Err(error) = references.calls.deliver(&owner, RELEASE, notices).await {
            tracing::debug!(%owner, %error, "could not release references");
        }
    };
    messages.for_each_concurrent(MESSAGES_IN_FLIGHT, send).await;
}
