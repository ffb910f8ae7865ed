//! Values arrive as they were sent, and large ones at the cost of a buffer.

use std::collections::BTreeMap;
use std::sync::Arc;

use gradwire_core::wire::{Foreign, Numbers, Packed};
use gradwire_core::{Ambient, CallInfo, Extension, Message, RemoteFn, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::cases::blob::KIB;
use crate::cases::probe::every_form;
use crate::harness::{Case, Outcome, Rig, case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(options_arrive_as_they_were_sent, "CALL-1"),
        case!(options_of_foreign_values_arrive_as_they_were_sent, "CALL-7"),
        case!(numbers_are_neither_encoded_nor_copied, "CALL-1"),
    ]
}

async fn options_arrive_as_they_were_sent(rig: &Rig) -> Outcome {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Change {
        Limit { to: Option<Option<u32>>, done: Option<()>, nothing: () },
    }
    type Both = (Option<Option<()>>, Change);
    const SAME: RemoteFn<Both, Both> = RemoteFn::new("same");

    let [a, _b] = rig.workers(|builder| builder.serve(SAME, |_, x| async { Ok(x) })).await?;
    for option in [None, Some(None), Some(Some(()))] {
        let to = option.map(|inner| inner.map(|()| 7));
        let sent = (option, Change::Limit { to, done: option.flatten(), nothing: () });
        for outcome in every_form(&a, "b", SAME, sent.clone()).await {
            assert_eq!(outcome?, sent);
        }
    }
    Ok(())
}

async fn options_of_foreign_values_arrive_as_they_were_sent(rig: &Rig) -> Outcome {
    /// Lacks serde, as a tensor does.
    #[derive(Clone, Debug, PartialEq)]
    struct Alien(u8);
    impl Foreign<Alien> for Alien {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_u8(self.0)
        }

        fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            <u8 as Deserialize>::deserialize(deserializer).map(Self)
        }
    }
    type Aliens = (Option<()>, BTreeMap<u8, Vec<Option<Option<Alien>>>>);
    const REPACK: RemoteFn<Packed, Aliens> = RemoteFn::new("repack");

    let unpack = |_, packed: Packed| async { Ok(packed.unpack()?) };
    let [a, _b] = rig.workers(|builder| builder.serve(REPACK, unpack)).await?;
    let sent: Aliens = (Some(()), [(0, vec![None, Some(None), Some(Some(Alien(1)))])].into());
    assert_eq!(a.call("b", REPACK, Packed::new(&sent)?).await?, sent);
    Ok(())
}

async fn numbers_are_neither_encoded_nor_copied(rig: &Rig) -> Outcome {
    #[derive(Serialize, Deserialize)]
    struct Batch {
        pixels: Numbers<u8>,
        weights: Numbers<f32>,
    }
    /// The size of the latest request's payload, and where its buffers were received.
    #[derive(Default)]
    struct Arrivals(Mutex<(usize, Vec<usize>)>);
    impl Extension for Arrivals {
        fn on_request(
            &self,
            _: &CallInfo<'_>,
            request: &mut Message,
        ) -> Result<Option<Arc<dyn Ambient>>> {
            let places = request.buffers.iter().map(|buffer| buffer.as_bytes().as_ptr().addr());
            *self.0.lock() = (request.payload.len(), places.collect());
            Ok(None)
        }
    }
    const PLACES: RemoteFn<Batch, (Vec<usize>, Batch)> = RemoteFn::new("places");

    let arrivals = Arc::new(Arrivals::default());
    let places = |_, Batch { pixels, weights }| async {
        let (pixels, weights) = (pixels.into_vec(), weights.into_vec());
        let places = vec![pixels.as_ptr().addr(), weights.as_ptr().addr()];
        Ok((places, Batch { pixels: pixels.into(), weights: weights.into() }))
    };
    let [a, _b] =
        rig.workers(|builder| builder.extension(arrivals.clone()).serve(PLACES, places)).await?;
    let pixels = Numbers::from_iter((0..200 * KIB).map(|n| (n % 251) as u8));
    let weights = Numbers::from_iter((0..100 * KIB).map(|n| n as f32 / 3.0));
    let batch = Batch { pixels: pixels.clone(), weights: weights.clone() };
    let (places, back) = a.call("b", PLACES, batch).await?;
    assert!(back.pixels == pixels && back.weights == weights);
    assert_eq!(*arrivals.0.lock(), (27, places));
    Ok(())
}
