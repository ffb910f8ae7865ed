//! T9: wakers are woken, and polling alone is enough.

use std::task::{Context, Waker};
use std::thread;

use gradwire_core::link::MAX_SEND_BYTES;

use super::delivery::exchange;
use super::ends::{A_WHILE, End, Polling, Port, each_way, noise, together};
use super::{OWN_REACTOR, cases, ensure};
use crate::harness::{Case, Jam, Outcome, Rig, occupy_all_threads};

pub(super) fn cases() -> Vec<Case> {
    cases![
        T9: no_wake_up_is_lost,
        T9: the_latest_waker_hears_of_the_end,
        T9: polling_works_while_the_runtime_is_busy,
    ]
}

/// Small turns, then more than fits in both directions at once, then a close.
fn converse(rig: &Rig, [mut one, mut other]: [End; 2]) -> Outcome {
    let (turns, bulk) = (rig.size(300, 50_000), noise(16 << 20));
    let talk = |end: &mut End, starts: bool| {
        for turn in 0..turns {
            if turn % 3 == 0 {
                end.connection.stop_watching();
            }
            if (turn % 2 == 0) == starts { end.send(b"turn") } else { end.expect(b"turn") }?;
        }
        exchange(end, &bulk)?;
        end.close()?;
        end.expect_end()
    };
    together(|| talk(&mut one, true), || talk(&mut other, false)).map(drop)
}

fn no_wake_up_is_lost(rig: &Rig) -> Outcome {
    let mut port = Port::open(rig)?;
    port.poller.polling = Polling::Strict;
    converse(rig, port.connect(rig)?.map(|end| end.polled(Polling::Strict)))
}

fn the_latest_waker_hears_of_the_end(rig: &Rig) -> Outcome {
    each_way(rig, |dropped, waiting, _| {
        let mut waiting = waiting.polled(Polling::Strict);
        let stale = waiting.connection.poll_recv(&mut Context::from_waker(Waker::noop()), &mut [0]);
        ensure(stale.is_pending(), || "`poll_recv` was ready with nothing sent".into())?;
        let vanish = || {
            // Without the pause the case would still pass, but the wait might not have begun.
            thread::sleep(A_WHILE / 5);
            drop(dropped);
            Ok(())
        };
        together(vanish, || waiting.expect_end()).map(drop)
    })
}

fn polling_works_while_the_runtime_is_busy(rig: &Rig) -> Outcome {
    let jam = Jam::default();
    let runtime = jam.wrap(rig.runtime());
    let mut port = Port::open_at(rig, runtime, &rig.endpoint())?;
    let connect = |port: &mut Port| -> Outcome<_> {
        Ok(port.connect(rig)?.map(|end| end.polled(Polling::Busy)))
    };
    let ([mut one, mut other], [dropped, mut bereft]) = (connect(&mut port)?, connect(&mut port)?);
    jam.begin();
    let _busy = occupy_all_threads(&*rig.runtime());

    let steps = || {
        let bulk = noise(12 * MAX_SEND_BYTES);
        one.pass(&mut other, &bulk)?;
        other.pass(&mut one, &bulk)?;
        drop(dropped);
        bereft.expect_end()?;
        let [mut dialled, mut accepted] = connect(&mut port)?;
        dialled.pass(&mut accepted, b"a busy worker must still make and take connections")
    };
    let outcome = steps();
    jam.end();
    Ok(outcome.map_err(|how| {
        format!(
            "while every thread of the runtime was busy, {how}. So the transport depends on that \
             runtime's tasks or on its reactor, and a worker that computes would be taken for dead. \
             {OWN_REACTOR}"
        )
    })?)
}
