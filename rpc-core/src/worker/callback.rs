//! The worker's face towards its agent: it takes each request through the services.

use async_trait::async_trait;

use super::{WeakWorker, Worker};
use crate::kernel::agent::{Departure, RequestCallback};
use crate::kernel::error::Result;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::Message;
use crate::services::calls::handler::Returned;
use crate::services::calls::incoming::Arrival;
use crate::services::calls::stamp::shown_name;
use crate::services::extension::CallForm;
use crate::services::references::Creation;
use crate::services::wire::coding::Coded;

/// Weak, because the worker owns the agent that holds this.
pub(super) struct Callback(pub(super) WeakWorker);

#[async_trait]
impl RequestCallback for Callback {
    async fn process(&self, from: &WorkerInfo, mut request: Message) -> Result<Message> {
        let worker = self.0.upgrade()?;
        serve(&worker, from, &mut request).await.map_err(|error| error.raised_on(worker.info()))
    }

    fn peer_gone(&self, peer: &WorkerInfo, how: Departure) {
        if let Ok(worker) = self.0.upgrade() {
            worker.node.on_peer_gone(peer, &how);
        }
    }
}

async fn serve(worker: &Worker, from: &WorkerInfo, request: &mut Message) -> Result<Message> {
    let node = &worker.node;
    let admitted = match node.calls.receive(&node.functions, worker, from, request)? {
        Arrival::Admitted(admitted) => admitted,
        Arrival::Quiet(quiet) => {
            return match quiet.run(worker, from, request).await? {
                Returned::Reply(reply) => Ok(reply.value),
                Returned::Kept(_) => Ok(Message::default()),
            };
        }
    };
    node.group.joined().await?;
    let creation = (admitted.form() == CallForm::Reference)
        .then(|| Creation::begin(&node.references, &admitted.caller, admitted.id()));
    match admitted.run(worker, request).await {
        Ok(Returned::Reply(reply)) => {
            let Coded { value, references } = *reply;
            node.calls.lend(from, admitted.id(), references);
            Ok(value)
        }
        Ok(Returned::Kept(value)) => {
            if let Some(creation) = creation {
                creation.finish(Ok(value));
            }
            Ok(Message::default())
        }
        Err(error) => {
            let function = shown_name(request);
            tracing::warn!(function = ?function.as_str(), caller = %from, %error, "a request failed");
            let error = error.raised_on(&node.info);
            if let Some(creation) = creation {
                creation.finish(Err(error.clone()));
            }
            Err(error)
        }
    }
}
