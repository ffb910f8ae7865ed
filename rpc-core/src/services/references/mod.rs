//! Remote references.
//!
//! The owner keeps a value for as long as it has a handle itself, or any other worker has a *claim*.
//! Each copy that arrives on another worker makes a claim of its own, and whoever sent the copy keeps
//! theirs until that is confirmed:
//!
//! - In a request, until the call has ended. The callee's claims are confirmed before its handler starts.
//! - In a reply, until the caller says that its call has settled.
//!
//! Neither needs a message from the receiver, so a copy that is lost on the way leaks nothing.

mod cell;
mod claim;
mod handle;
mod id;
mod release;
mod rref;
mod table;

use std::sync::Arc;

pub(crate) use cell::Creation;
pub use id::RefId;
pub use rref::RRef;

use self::handle::Handle;
use self::id::{CopyId, CopyNumber};
use self::release::Unsent;
use self::table::Table;
use super::calls::Calls;
use super::calls::function::{Class, RemoteFn};
use super::calls::handler::{Call, Functions, Handler, Invocation, Returned};
use super::peers::Peers;
use super::wire::{cbor, coding};
use crate::kernel::error::Result;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::Message;
use crate::kernel::runtime::BoxFuture;
use crate::kernel::tasks::Tasks;

const FETCH: &str = "gradwire.ref.fetch";
/// Answered once the value exists.
const CREATED: RemoteFn<Handle, ()> = RemoteFn::new("gradwire.ref.created");
const CLAIM: RemoteFn<(RefId, CopyNumber), ()> = RemoteFn::new("gradwire.ref.claim").control();
const RELEASE: RemoteFn<Vec<release::Notice>, ()> = RemoteFn::new("gradwire.ref.release").control();

/// A worker's references: those to its own values, and its copies of others'.
pub(crate) struct References {
    info: WorkerInfo,
    tasks: Arc<Tasks>,
    peers: Arc<Peers>,
    calls: Arc<Calls>,
    pub(crate) table: Table,
    unsent: Unsent,
}

impl References {
    pub(crate) fn new(
        info: WorkerInfo,
        tasks: Arc<Tasks>,
        peers: Arc<Peers>,
        calls: Arc<Calls>,
    ) -> Self {
        Self { info, tasks, peers, calls, table: Table::default(), unsent: Unsent::default() }
    }

    pub(crate) fn calls(&self) -> &Arc<Calls> {
        &self.calls
    }

    pub(crate) fn tasks(&self) -> &Arc<Tasks> {
        &self.tasks
    }

    pub(crate) fn info(&self) -> &WorkerInfo {
        &self.info
    }
}

pub(crate) fn serve(references: &Arc<References>, functions: &mut Functions) {
    functions.add_untyped(FETCH, Class::Ordinary, Box::new(Fetch));
    functions.add(CREATED, |_, handle| async move { Ok(handle.value().await.map(drop)?) });
    functions.add_with(references, CLAIM, |references, call, (id, number)| async move {
        let holder = references.peers.get_or_insert(call.caller());
        references.table.claim(&cell::find(&references, id), &holder, number);
        Ok(())
    });
    functions.add_with(references, RELEASE, |references, call, notices| async move {
        for (id, number, claim_may_follow) in notices {
            let copy = CopyId { holder: call.caller().incarnation(), number };
            references.table.release(id, copy, claim_may_follow);
        }
        Ok(())
    });
}

/// The one handler whose result has a type that only the value knows.
struct Fetch;

impl Handler for Fetch {
    fn run<'a>(
        &'a self,
        invocation: Invocation<'a>,
        _: Call,
        request: &'a mut Message,
    ) -> BoxFuture<'a, Result<Returned>> {
        Box::pin(async move {
            let registry = Some(invocation.calls.registry());
            let (handle, expected): (Handle, String) =
                coding::decode(registry, cbor::read, request)?.value;
            let value = handle.value().await?;
            value.check_type(&expected)?;
            coding::encode(registry, |payload| value.write(payload)).map(Returned::reply)
        })
    }
}
