//! The callee's side of a call.

use std::future::{Future, poll_fn};
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::function::Class;
use super::handler::{Call, Returned, Served};
use super::stamp::Stamp;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::yield_once;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::Message;
use crate::kernel::runtime::deadline_after;
use crate::kernel::scope::{Ambients, Frame, Scope, guarded};
use crate::services::extension::{CallForm, CallInfo};
use crate::services::references::{self, Creation};
use crate::services::wire::coding::Coded;
use crate::worker::Worker;

/// A handler whose first poll takes longer gets a task of its own, and does not hold up its link.
const QUICK_POLL: Duration = Duration::from_micros(50);
const QUICK_PAYLOAD_BYTES: usize = 16 << 10;

pub(crate) async fn serve(worker: &Worker, from: &WorkerInfo, request: Message) -> Result<Message> {
    let node = worker.node();
    let served = node.functions.find(&request.kind);
    if let Ok(served @ Served { class: Class::Quiet, .. }) = served {
        let call = Call { worker: worker.clone(), caller: from.clone(), scope: Scope::default() };
        return match served.handler.run(call, request, false).await? {
            Returned::Reply(reply) => Ok(reply.value),
            Returned::Kept(_) => Ok(Message::default()),
        };
    }
    let stamp = Stamp::read(&request)?;
    let ledger = node.peers.get_to_know(from);
    let _activity = ledger.admit(stamp.serial, &node.tasks)?;
    node.group.joined().await?;
    let creation =
        (stamp.form == CallForm::Reference).then(|| Creation::begin(node, &ledger, stamp.serial));
    let function = request.kind.clone();
    let outcome = match served {
        Ok(served) => run(worker, from, served, &stamp, request).await,
        Err(unknown) => Err(unknown),
    };
    if let Err(error) = &outcome {
        tracing::warn!(function = ?function.as_str(), caller = %from, %error, "a request failed");
    }
    match (outcome, creation) {
        (Ok(Returned::Reply(Coded { value, references })), _) => {
            references::lend(node, from, stamp.serial, references);
            Ok(value)
        }
        (Ok(Returned::Kept(value)), creation) => {
            if let Some(creation) = creation {
                creation.finish(Ok(value));
            }
            Ok(Message::default())
        }
        (Err(error), creation) => {
            let error = error.raised_on(&node.info);
            creation.into_iter().for_each(|creation| creation.finish(Err(error.clone())));
            Err(error)
        }
    }
}

async fn run(
    worker: &Worker,
    from: &WorkerInfo,
    served: &Served,
    stamp: &Stamp,
    mut request: Message,
) -> Result<Returned> {
    let node = worker.node();
    if !served.is_quick.load(Relaxed) || request.payload.len() > QUICK_PAYLOAD_BYTES {
        yield_once().await;
    }
    node.tasks.check_running()?;
    let started = node.runtime().now();
    let deadline = deadline_after(started, stamp.remaining);
    let frame = Frame { deadline, nested: true, ..node.tasks.frame() };
    let scope =
        Scope { frame, ambients: consult_extensions(worker, from, served, stamp, &mut request)? };

    let call = Call { worker: worker.clone(), caller: from.clone(), scope: scope.clone() };
    let mut handler = served.handler.run(call, request, stamp.form == CallForm::Reference);
    let (mut handler, mut is_first_poll) = (pin!(scope.surround(handler.as_mut())), true);
    let timed = poll_fn(|cx| {
        let polled = handler.as_mut().poll(cx);
        if std::mem::take(&mut is_first_poll) {
            served.is_quick.store(node.runtime().now() < started + QUICK_POLL, Relaxed);
        }
        polled
    });
    let ran = |error: Error| match error.kind() {
        ErrorKind::Panic => error.with_may_have_run(true),
        _ => error,
    };
    let mut returned = timed.await.map_err(ran)?;

    if let Returned::Reply(Coded { value: reply, .. }) = &mut returned {
        let mut on_reply =
            || scope.ambients.iter().try_for_each(|ambient| ambient.on_reply(from, reply));
        let checked =
            guarded(&mut on_reply).and_then(|seen| seen).and_then(|()| node.limits.check(reply));
        checked.map_err(|error| error.with_may_have_run(true))?;
        reply.buffers.iter_mut().for_each(|buffer| buffer.clear_tag());
    }
    Ok(returned)
}

fn consult_extensions(
    worker: &Worker,
    peer: &WorkerInfo,
    served: &Served,
    stamp: &Stamp,
    request: &mut Message,
) -> Result<Ambients> {
    let (function, control) = (request.kind.clone(), served.class == Class::Control);
    let call = CallInfo { worker, peer, function: function.as_str(), form: stamp.form, control };
    let mut ambients = Ambients::new();
    for extension in worker.node().extensions.iter() {
        ambients.extend(guarded(|| extension.on_request(&call, request))??);
    }
    Ok(ambients)
}
