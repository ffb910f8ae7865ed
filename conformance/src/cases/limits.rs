//! Messages at and past the stated limits.

use gradwire_core::{Builder, ErrorKind, Limits, RemoteFn};
use serde::{Deserialize, Serialize};

use super::blob::{Blob, KIB, MIB};
use super::probe::*;
use crate::harness::{Case, Outcome, Rig, Seat, case, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    family(
        "guards",
        [
            case!(sender_keeps_to_its_own_limits, "FAULT-17"),
            case!(receiver_keeps_to_its_own_limits, "FAULT-17").needs_transport(),
            case!(refused_before_memory_is_set_aside, "FAULT-17")
                .with_process(strict)
                .measures_memory()
                .needs_transport(),
            case!(nesting_has_a_limit, "FAULT-17"),
            case!(a_gibibyte_passes_the_defaults, "FAULT-17").full_only(),
        ],
    )
}

const TAKE: RemoteFn<Vec<Blob>, ()> = RemoteFn::new("take");
/// Gives that many blobs of that size.
const GIVE: RemoteFn<(usize, usize), Vec<Blob>> = RemoteFn::new("give");

fn serve(builder: Builder, is_strict: bool) -> Builder {
    let mut limits = Limits::default();
    if is_strict {
        (limits.message_bytes, limits.buffers) = (256 * KIB, 8);
    }
    (Probe::default().serve(builder).limits(limits))
        .serve(TAKE, |_, _| async { Ok(()) })
        .serve(GIVE, |_, (count, size)| async move { Ok(vec![Blob::new(size, 0); count]) })
}

const TOO_MUCH: [(usize, usize, &str); 2] =
    [(1, 257 * KIB, "message_bytes"), (9, 1, "Limits::buffers")];

async fn sender_keeps_to_its_own_limits(rig: &Rig) -> Outcome {
    let workers = rig.group(2, |rank, builder| serve(builder, rank == 0)).await?;
    for (count, size, limit) in TOO_MUCH {
        let request = workers[0].call("b", TAKE, vec![Blob::new(size, 0); count]).await;
        assert!(!fails_with(request, ErrorKind::LimitExceeded, &[limit]).may_have_run());
        let reply = workers[1].call("a", GIVE, (count, size)).await;
        assert!(fails_with(reply, ErrorKind::LimitExceeded, &[limit]).may_have_run());
    }
    Ok(workers[0].call("b", TAKE, vec![Blob::new(31 * KIB, 0); 8]).await?)
}

async fn receiver_keeps_to_its_own_limits(rig: &Rig) -> Outcome {
    let workers = rig.group(2, |rank, builder| serve(builder, rank == 0)).await?;
    let bystander = workers[1].call("a", HOLD, 1);
    for (count, size, limit) in TOO_MUCH {
        let request = workers[1].call("a", TAKE, vec![Blob::new(size, 0); count]).await;
        fails_with(request, ErrorKind::LimitExceeded, &[limit]);
        fails_with(
            workers[0].call("b", GIVE, (count, size)).await,
            ErrorKind::LimitExceeded,
            &[limit],
        );
    }
    workers[1].call("a", TAKE, vec![Blob::new(31 * KIB, 0); 8]).await?;
    assert!(!bystander.is_finished(), "a refusal has broken the link");
    Ok(())
}

async fn strict(rig: &Rig, seat: Seat) -> Outcome {
    rig.join(&seat, |builder| serve(builder, true)).await.map(drop)
}

async fn refused_before_memory_is_set_aside(rig: &Rig) -> Outcome {
    let [a, b] = rig.seats();
    let _b = rig.process(&b)?;
    let a = rig.join(&a, |builder| serve(builder, false)).await?;
    let before = a.call("b", PEAK_MEMORY, ()).await?;
    let request = a.call("b", TAKE, vec![Blob::new(16 * MIB, 0); 8]).await;
    fails_with(request, ErrorKind::LimitExceeded, &["message_bytes"]);
    let growth = a.call("b", PEAK_MEMORY, ()).await? - before;
    assert!(growth < 16 * MIB, "{growth} more bytes were resident");
    Ok(())
}

async fn nesting_has_a_limit(rig: &Rig) -> Outcome {
    #[derive(Serialize, Deserialize)]
    struct Nest(Vec<Nest>);
    const UNWRAP: RemoteFn<Nest, ()> = RemoteFn::new("unwrap");
    let nest = |depth| (0..depth).fold(Nest(Vec::new()), |inner, _| Nest(vec![inner]));
    let [a, _b] = rig.workers(|builder| builder.serve(UNWRAP, |_, _| async { Ok(()) })).await?;
    fails_with(a.call("b", UNWRAP, nest(400)).await, ErrorKind::LimitExceeded, &["nesting"]);
    Ok(a.call("b", UNWRAP, nest(100)).await?)
}

async fn a_gibibyte_passes_the_defaults(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = probed(rig).await?;
    let blob = Blob::new(1024 * MIB, 1);
    assert_eq!(a.call("b", MIRROR, blob.clone()).await?, blob);
    Ok(())
}
