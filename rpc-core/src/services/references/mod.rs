//! Remote references.
//!
//! The owner keeps a value for as long as it has a handle itself, or any other worker has a *claim*.
//! Each copy that arrives on another worker makes a claim of its own, and whoever sent the copy keeps
//! theirs until that is confirmed:
//!
//! - In a request, until the call has ended. The callee's claims are confirmed before its handler starts.
//! - In a reply, until the caller answers [`SETTLED`].
//!
//! Neither needs a message from the receiver, so a copy that is lost on the way leaks nothing.

mod cell;
mod claim;
mod handle;
mod release;
mod rref;
mod table;
mod value;

use std::sync::Arc;

pub(crate) use cell::Creation;
pub(crate) use claim::release_all;
pub(crate) use handle::Handle;
pub use rref::RRef;
pub(crate) use rref::{create, wrap};
pub use table::RefId;
pub(crate) use table::References;
pub(crate) use value::Value;

use super::calls::function::{Class, RemoteFn};
use super::calls::handler::{Call, Functions, Handler, Returned};
use super::calls::outgoing::deliver;
use super::node::Node;
use super::wire::coding;
use crate::kernel::error::Result;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::Message;
use crate::kernel::runtime::BoxFuture;
use crate::kernel::scope::guarded;

const FETCH: &str = "gradwire.ref.fetch";
/// Answered once the value exists.
const CREATED: RemoteFn<Handle, ()> = RemoteFn::new("gradwire.ref.created");
/// The reference, and the serial of the caller's copy.
const CLAIM: RemoteFn<(RefId, u64), ()> = RemoteFn::new("gradwire.ref.claim").control();
const RELEASE: RemoteFn<Vec<release::Notice>, ()> = RemoteFn::new("gradwire.ref.release").control();
/// Answered once the callee's call of that serial to the caller has ended, and its claims are confirmed.
const SETTLED: RemoteFn<u64, ()> = RemoteFn::new("gradwire.ref.settled").control();

pub(crate) fn serve(functions: &mut Functions) {
    functions.add_untyped(FETCH, Class::Ordinary, Box::new(Fetch));
    functions.add(CREATED, |_, handle| async move { Ok(handle.value().await.map(drop)?) });
    functions.add(CLAIM, |call, (id, serial)| async move {
        let node = call.node();
        let holder = node.peers.get_to_know(call.caller());
        node.references.claim(&cell::find(node, id), &holder, serial);
        Ok(())
    });
    functions.add(RELEASE, |call, notices| async move {
        for (id, serial, claim_may_follow) in notices {
            let copy = RefId::new(call.caller().incarnation(), serial);
            // A value's destructor that panics must not keep the later ones from being freed.
            drop(guarded(|| call.node().references.release(id, copy, claim_may_follow)));
        }
        Ok(())
    });
    functions.add(SETTLED, |call, serial| async move {
        Ok(call.node().peers.get_to_know(call.caller()).settled(serial).await?)
    });
}

/// The one handler whose result has a type that only the value knows.
struct Fetch;

impl Handler for Fetch {
    fn run(&self, call: Call, request: Message, _: bool) -> BoxFuture<'_, Result<Returned>> {
        Box::pin(async move {
            let node = Some(call.node());
            let (handle, expected): (Handle, String) =
                coding::decode(node, coding::read, request)?.value;
            let value = handle.value().await?;
            value.check_type(&expected)?;
            coding::encode(node, |payload| value.write(payload)).map(Returned::Reply)
        })
    }
}

/// Waits until the owners have answered the claims of references that have just arrived.
pub(crate) async fn all_confirmed(received: Vec<Handle>) {
    for handle in received {
        if let Handle::Claimed(claim) = handle {
            // A claim that failed says so when the reference is used.
            claim.status.wait().await;
        }
    }
}

/// Keeps the references in the reply to `caller`'s call `serial` until it has claimed its own.
pub(crate) fn lend(node: &Arc<Node>, caller: &WorkerInfo, serial: u64, lent: Vec<Handle>) {
    if lent.is_empty() {
        return;
    }
    let (lender, caller) = (node.clone(), caller.clone());
    node.tasks.spawn_chore(async move {
        // If there is no answer the caller is gone, and claims nothing.
        let _ = deliver(&lender, &caller, SETTLED, serial).await;
        drop(lent);
    });
}
