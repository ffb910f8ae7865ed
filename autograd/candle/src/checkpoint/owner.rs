//! What an owner of weights does for a checkpoint.

use std::sync::Arc;

use gradwire_autograd_core::Updates;
use gradwire_core::{Builder, RRef, RemoteFn};
use parking_lot::Mutex;

use super::cleanup::Cleanup;
use super::folder::Folder;
use super::manifest::Records;
use super::tensors::{self, Loaded};
use crate::calls::blocking;
use crate::engine::Candle;
use crate::optim::share::Share;

pub(super) type Method<A, R> = crate::calls::Method<Share, A, R>;

pub(super) const WRITE: Method<(Folder, usize), Records> =
    RemoteFn::new("gradwire.checkpoint.write");
pub(super) const TIDY: RemoteFn<Cleanup, ()> = RemoteFn::new("gradwire.checkpoint.tidy");
pub(super) const NAMES: Method<(), Vec<String>> = RemoteFn::new("gradwire.checkpoint.names");
pub(super) const READ: Method<(Folder, Records), RRef<Staged>> =
    RemoteFn::new("gradwire.checkpoint.read");
pub(super) const APPLY: RemoteFn<RRef<Staged>, ()> = RemoteFn::new("gradwire.checkpoint.apply");

/// A share's part of a checkpoint, which waits until all other owners have theirs.
pub(super) struct Staged {
    share: Arc<Share>,
    loaded: Mutex<Option<Loaded>>,
}

pub(crate) fn serve(builder: Builder) -> Builder {
    builder
        .serve(WRITE, |call, (share, (folder, index))| async move {
            let share = share.local().await?;
            // With this held, steps wait as tasks, and not on the share's mutex.
            let updates = Updates::<Candle>::lock(call.worker()).await?;
            let write = move || {
                let _updates = updates;
                tensors::write(&share, &folder, index)
            };
            Ok(blocking(call.worker(), write).await?)
        })
        .serve_blocking(TIDY, |_, mut cleanup| {
            cleanup.run();
            Ok(())
        })
        .serve(NAMES, |_, (share, ())| async move { Ok(tensors::names(&*share.local().await?)) })
        .serve(READ, |call, (share, (folder, records))| async move {
            let share = share.local().await?;
            let read = move || {
                let loaded = Mutex::new(Some(tensors::read(&share, &folder, &records)?));
                Ok(Staged { share, loaded })
            };
            Ok(call.worker().keep(blocking(call.worker(), read).await?))
        })
        .serve(APPLY, |call, staged| async move {
            let staged = staged.local().await?;
            let updates = Updates::lock(call.worker()).await?;
            let loaded = staged.loaded.lock().take().ok_or("a checkpoint was applied twice")?;
            let apply = move || {
                staged
                    .share
                    .change_all_copies(updates, None, |access| loaded.apply(&staged.share, access))
            };
            Ok(blocking(call.worker(), apply).await?)
        })
}
