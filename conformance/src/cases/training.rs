//! Rows outside the gradients' own that involve tensors or contexts, on the tiny engine.

use std::time::Instant;

use futures_util::future::try_join;
use gradwire_autograd::Context;
use gradwire_core::wire::{self, Packed};
use gradwire_core::{Builder, Destination, RRef, RemoteFn, Result, Worker};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::probe::*;
use crate::harness::{Case, Counter, Fault, Outcome, Rig, Seat, case, eventually, family};
use crate::tiny::{Tensor, Tiny};

pub(super) fn cases() -> Vec<Case> {
    let calls = [
        case!(blocking_call_matches_a_local_run, "CALL-1"),
        case!(values_encoded_inside_others, "CALL-9"),
    ];
    let cleanup = [
        case!(closing_notice_is_sent_again, "FAULT-5").with_faults(),
        case!(killed_opener_frees_reference_and_context, "REF-28", "GRAD-33").with_process(opener),
    ];
    family("calls", calls).into_iter().chain(family("cleanup", cleanup)).collect()
}

pub(super) const CONTEXT_RELEASE: &str = "gradwire.grad.release";
const CONTEXTS: &str = "gradient_contexts";

type Weights = RRef<Tensor>;

const NEW_WEIGHTS: RemoteFn<Vec<f64>, Tensor> = RemoteFn::new("new_weights");
const FORWARD: RemoteFn<(Weights, Tensor), Tensor> = RemoteFn::new("forward");
/// Has the weights' owner run [`FORWARD`].
const FORWARD_THERE: RemoteFn<(Weights, Tensor), Tensor> = RemoteFn::new("forward_there");
/// Gives the weights less their gradient in the caller's context.
const DESCEND: RemoteFn<(Weights, ()), Vec<f64>> = RemoteFn::new("descend");

pub(super) fn serve(builder: Builder) -> Builder {
    gradwire_autograd::install::<Tiny>(builder)
        .serve(NEW_WEIGHTS, |_, values| async { Ok(Tensor::parameter(values)) })
        .serve(
            FORWARD,
            |_, (weights, input)| async move { Ok(weights.local().await?.mul(&input)?) },
        )
        .serve(FORWARD_THERE, |_, (weights, input)| async move {
            Ok(weights.call(FORWARD, input).await?)
        })
        .serve(DESCEND, |cx, (weights, ())| async move {
            let (weights, context) =
                (weights.local().await?, Context::<Tiny>::current(cx.worker()));
            let gradient = context.ok_or("no context")?.gradient(&weights)?.ok_or("no gradient")?;
            Ok(weights
                .values()
                .iter()
                .zip(gradient.values())
                .map(|(weight, slope)| weight - slope)
                .collect())
        })
}

/// Takes one step of training on weights that `owner` keeps, and checks the result.
pub(super) async fn step(worker: &Worker, owner: impl Destination) -> Outcome {
    let weights = worker.remote(owner, NEW_WEIGHTS, vec![5.0, 7.0])?;
    let stepped = Context::<Tiny>::open(worker, async |context| {
        let input = Tensor::parameter([2.0, 3.0]);
        context.backward(&weights.call(FORWARD, input.clone()).await?.sum()).await?;
        assert_eq!(context.gradient(&input)?.ok_or("no gradient")?.values(), [5.0, 7.0]);
        Ok(weights.call(DESCEND, ()).await?)
    });
    assert_eq!(stepped.await?, [3.0, 4.0]);
    Ok(())
}

async fn blocking_call_matches_a_local_run(rig: &Rig) -> Outcome {
    const MIX: RemoteFn<(Tensor, Tensor, usize, String), (Tensor, String)> = RemoteFn::new("mix");
    const RING_BELL: RemoteFn<(), ()> = RemoteFn::new("ring_bell");
    fn mix((x, y, start, label): (Tensor, Tensor, usize, String)) -> Result<(Tensor, String)> {
        Ok((x.mul(&y)?.tanh().slice(start..3)?, label.to_uppercase()))
    }
    let bell = Counter::new();
    let [a, _b] = rig
        .workers(|builder| {
            let bell = bell.clone();
            let ring = move |_, ()| {
                bell.add();
                Ok(())
            };
            (Probe::default().serve(builder))
                .serve_blocking(MIX, |_, arguments| Ok(mix(arguments)?))
                .serve_blocking(RING_BELL, ring)
        })
        .await?;
    let arguments = (
        Tensor::constant([0.1, 0.2, 0.3]),
        Tensor::constant([4.0, -5.0, 6.0]),
        1,
        "héllo".to_owned(),
    );
    let (remote, local) = (a.call_blocking("b", MIX, arguments.clone())?, mix(arguments)?);
    assert_eq!((remote.0.values(), remote.1), (local.0.values(), local.1));
    a.call_blocking("b", RING_BELL, ())?;
    assert_eq!((bell.get(), a.call_blocking("b", WHO, ())?.as_str()), (1, "b"));
    Ok(())
}

/// Encodes its content apart, in the middle of whatever it is being encoded as part of.
struct Sealed(Vec<Tensor>);

impl Serialize for Sealed {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Packed::new(&self.0).map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Sealed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Packed::deserialize(deserializer)?.unpack().map(Self).map_err(de::Error::custom)
    }
}

async fn values_encoded_inside_others(rig: &Rig) -> Outcome {
    #[derive(Serialize, Deserialize)]
    struct Parcel(#[serde(with = "wire")] Vec<Tensor>, Sealed, #[serde(with = "wire")] Vec<Tensor>);
    const RETURN: RemoteFn<Parcel, Parcel> = RemoteFn::new("return");
    let [a, _b] =
        rig.workers(|builder| builder.serve(RETURN, |_, parcel| async { Ok(parcel) })).await?;
    let tensors = [0.0, 1.0, 2.0, 3.0].map(|value| Tensor::constant([value]));
    let pick =
        |places: &[usize]| Vec::from_iter(places.iter().map(|&place| tensors[place].clone()));
    let parcel = Parcel(pick(&[0, 1]), Sealed(pick(&[2, 0, 2])), pick(&[3, 2, 0]));
    let Parcel(before, Sealed(inside), after) = a.call("b", RETURN, parcel).await?;
    let values = [before, inside, after].concat().into_iter().map(|tensor| tensor.values()[0]);
    assert_eq!(Vec::from_iter(values), [0.0, 1.0, 2.0, 0.0, 2.0, 3.0, 2.0, 0.0]);
    Ok(())
}

async fn closing_notice_is_sent_again(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.workers(serve).await?;
    let weights = a.remote("c", NEW_WEIGHTS, vec![1.0])?;
    let lost =
        ["a", "b"].map(|sender| rig.faults().on_request(sender, CONTEXT_RELEASE, Fault::Break, 3));
    Context::<Tiny>::open(&a, async |_| {
        a.call("b", FORWARD_THERE, (weights.clone(), Tensor::parameter([2.0]))).await?;
        assert_eq!([&b, &c].map(|worker| count(worker, CONTEXTS)), [1, 1]);
        Ok(())
    })
    .await?;
    eventually("the context is gone everywhere", || count(&b, CONTEXTS) + count(&c, CONTEXTS) == 0)
        .await?;
    assert_eq!(lost.each_ref().map(|rule| rule.hits().get()), [3, 3]);
    Ok(())
}

async fn opener(rig: &Rig, seat: Seat) -> Outcome {
    let worker = rig.join(&seat, serve).await?;
    let weights = worker.remote("b", NEW_WEIGHTS, vec![1.0])?;
    let until_killed = Context::<Tiny>::open(&worker, async |_| {
        let _output =
            worker.call("c", FORWARD_THERE, (weights.clone(), Tensor::parameter([2.0]))).await?;
        rig.parent().send(&())?;
        std::future::pending().await
    });
    Ok(until_killed.await?)
}

async fn killed_opener_frees_reference_and_context(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.seats();
    let opener = rig.process(&a)?;
    let (b, c) = try_join(rig.join(&b, serve), rig.join(&c, serve)).await?;
    opener.receive::<()>().await?;
    let kept = || [count(&b, OWNED), count(&b, CONTEXTS), count(&c, CONTEXTS)];
    assert_eq!(kept(), [1; 3]);
    let start = Instant::now();
    opener.kill();
    eventually("the survivors have freed both", || kept() == [0; 3]).await?;
    rig.report(format!(
        "a reference and a context were freed {:.1?} after the kill",
        start.elapsed()
    ));
    Ok(())
}
