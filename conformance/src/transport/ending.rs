//! T6 and T7: closing in good order, and vanishing.

use std::io::IoSlice;
use std::sync::mpsc;

use gradwire_core::link::MAX_SEND_BYTES;
use gradwire_core::{Address, block_on};

use super::ends::{A_WHILE, End, Port, compare, dial, each_way, noise, together};
use super::{T7, advice, cases};
use crate::harness::{Case, Outcome, Rig, Seat};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = cases![
        T6: a_close_delivers_what_is_in_flight,
        T6: a_close_delivers_to_a_late_reader,
        T6: receiving_goes_on_after_a_close,
        T7: a_drop_ends_receiving,
        T7: a_drop_ends_a_waiting_send,
        T7: a_connection_is_not_made_again,
    ];
    cases.push(T7.case("a_death_ends_connections", a_death_ends_connections).with_process(doomed));
    cases
}

/// Sends `bytes`, closes and drops at once.
fn last_words(mut sender: End, bytes: &[u8]) -> Outcome {
    sender.send(bytes)?;
    sender.close()
}

fn a_close_delivers_what_is_in_flight(rig: &Rig) -> Outcome {
    let bytes = noise(16 << 20);
    each_way(rig, |sender, mut receiver, _| {
        compare(&bytes, &together(|| last_words(sender, &bytes), || receiver.receive_all())?.1)
    })
}

fn a_close_delivers_to_a_late_reader(rig: &Rig) -> Outcome {
    let bytes = noise(20_000);
    each_way(rig, |sender, mut receiver, _| {
        let (alive, gone) = mpsc::channel::<()>();
        let send = || last_words(sender, &bytes).map(|()| drop(alive));
        let receive = || {
            // A transport may make the close wait for the reader, so this wait has to end.
            let _ = gone.recv_timeout(4 * A_WHILE);
            receiver.receive_all()
        };
        compare(&bytes, &together(send, receive)?.1)
    })
}

fn receiving_goes_on_after_a_close(rig: &Rig) -> Outcome {
    each_way(rig, |mut first, mut second, _| {
        let question = || first.send(b"last question").and_then(|()| first.close());
        compare(b"last question", &together(question, || second.receive_all())?.1)?;
        compare(b"answer", &together(|| last_words(second, b"answer"), || first.receive_all())?.1)
    })
}

fn a_drop_ends_receiving(rig: &Rig) -> Outcome {
    each_way(rig, |dropped, mut bereft, _| {
        drop(dropped);
        bereft.expect_end()
    })
}

fn a_drop_ends_a_waiting_send(rig: &Rig) -> Outcome {
    each_way(rig, |mut dropped, mut sender, _| {
        sender.pass(&mut dropped, b"a transport may shake hands first")?;
        sender.fill(MAX_SEND_BYTES, usize::MAX)?;
        drop(dropped);
        expect_sending_to_fail(&mut sender)
    })
}

fn expect_sending_to_fail(End { connection, poller }: &mut End) -> Outcome {
    let bytes = noise(MAX_SEND_BYTES);
    for _ in 0..1000 {
        let sent =
            poller.wait("`poll_send`", |cx| connection.poll_send(cx, &[IoSlice::new(&bytes)]))?;
        if sent.is_err() || poller.wait("`poll_flush`", |cx| connection.poll_flush(cx))?.is_err() {
            return Ok(());
        }
    }
    Err("sends go on succeeding with nobody at the other end".into())
}

fn a_connection_is_not_made_again(rig: &Rig) -> Outcome {
    let mut port = Port::open_reserved(rig)?;
    let endpoint = port.listener.endpoint();
    let [mut cut_off, accepted] = port.connect(rig)?;
    let [mut orphan, last] = port.connect(rig)?;
    drop(accepted);
    cut_off.expect_end()?;
    drop((port, last));
    orphan.expect_end()?;
    // Messaging libraries redial within 100 ms to 1 s unless they are told not to.
    Port::open_at(rig, rig.runtime(), &endpoint)?.expect_nobody(rig.size(6, 40) * A_WHILE)?;
    [cut_off, orphan].iter_mut().try_for_each(expect_sending_to_fail)
}

fn a_death_ends_connections(rig: &Rig) -> Outcome {
    let ([_, seat], mut port) = (rig.seats(), Port::open(rig)?);
    let process = rig.process(&seat)?;
    process.send(&address(rig, &port)?)?;
    let theirs: Address = block_on(process.receive())?;
    let mut accepted = port.accept()?;
    let mut dialled = dial(rig, &block_on(theirs.resolve(&*rig.runtime()))?)??;
    block_on(process.receive::<()>())?;

    dialled.fill(MAX_SEND_BYTES, usize::MAX)?;
    for end in [&mut accepted, &mut dialled] {
        end.poller.patience += rig.death_timeout().unwrap_or_default();
    }
    process.kill();
    let ended = expect_sending_to_fail(&mut dialled).and_then(|()| accepted.expect_end());
    ended.and_then(|()| dialled.expect_end()).map_err(|how| format!("{how}{}", advice(rig)).into())
}

/// Dials its parent, is dialled in turn, and reads nothing.
async fn doomed(rig: &Rig, _: Seat) -> Outcome {
    let mut port = Port::open(rig)?;
    let theirs: Address = rig.parent().receive().await?;
    rig.parent().send(&address(rig, &port)?)?;
    let _ends = (dial(rig, &theirs.resolve(&*rig.runtime()).await?)??, port.accept()?);
    rig.parent().send(&())?;
    rig.parent().receive().await
}

fn address(rig: &Rig, port: &Port) -> Outcome<Address> {
    Ok(Address::new(rig.transport()?.scheme(), &port.listener.endpoint()))
}
