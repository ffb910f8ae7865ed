//! T1 and T8: endpoints, and the connections made at them.

use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::net::Ipv4Addr;
use std::thread;

use futures_util::future::try_join_all;
use gradwire_core::Endpoint;

use super::ends::{A_WHILE, End, Poller, Polling, Port, dial, each_way, together};
use super::{advice, cases, ensure};
use crate::harness::{Case, Outcome, Rig};

pub(super) fn cases() -> Vec<Case> {
    cases![
        T1: each_connect_gives_one_connection,
        T1: the_default_endpoint_works,
        T1: connections_end_one_by_one,
        T1: abandoned_attempts_keep_nobody_out,
        T8: connecting_to_nobody_is_refused,
        T8: an_endpoint_is_not_shared,
        T8: an_endpoint_is_free_at_once,
    ]
}

fn each_connect_gives_one_connection(rig: &Rig) -> Outcome {
    const COUNT: u8 = 16;
    let (mut port, transport, runtime) = (Port::open(rig)?, rig.transport()?, rig.runtime());
    let to = port.listener.endpoint();
    let unbound = matches!(to, Endpoint::Ip(address) if address.port() == 0);
    ensure(!unbound, || "the listener does not say which port it was given".into())?;

    let all = try_join_all((0..COUNT).map(|_| transport.connect(&runtime, &to)));
    let (dialled, mut accepted) = together(
        || Ok(Poller::new(Polling::Forgiving).finish("`connect`", all)??),
        || (0..COUNT).map(|_| port.accept()).collect::<Outcome<Vec<_>>>(),
    )?;
    port.expect_nobody(A_WHILE)?;

    let mut dialled: Vec<_> = dialled.into_iter().map(End::new).collect();
    thread::scope(|scope| {
        for end in &mut accepted {
            // A failure here shows at the other end.
            scope.spawn(|| {
                let mut number = [0];
                end.receive(&mut number).and_then(|_| end.send(&number))
            });
        }
        (0..COUNT).zip(&mut dialled).try_for_each(|(number, end)| {
            end.send(&[number])?;
            end.expect(&[number])
        })
    })
}

fn the_default_endpoint_works(rig: &Rig) -> Outcome {
    let at = rig.transport()?.default_endpoint(Ipv4Addr::LOCALHOST.into(), fastrand::u64(..));
    let port = Port::open_at(rig, rig.runtime(), &at);
    port.map_err(|how| format!("`default_endpoint` is of no use: {how}"))?.connect(rig).map(drop)
}

fn connections_end_one_by_one(rig: &Rig) -> Outcome {
    each_way(rig, |dropped, mut bereft, port| {
        let [mut dialled, mut accepted] = port.connect(rig)?;
        drop(dropped);
        bereft.expect_end()?;
        drop(bereft);
        accepted.pass(&mut dialled, b"still")?;
        dialled.pass(&mut accepted, b"here")
    })
}

fn abandoned_attempts_keep_nobody_out(rig: &Rig) -> Outcome {
    let (mut port, transport, runtime) = (Port::open(rig)?, rig.transport()?, rig.runtime());
    let (to, poller) = (port.listener.endpoint(), Poller::new(Polling::Busy));
    for step in 0..10 {
        let mut attempt = transport.connect(&runtime, &to);
        poller.within(A_WHILE / 1000 * step * step, |cx| attempt.as_mut().poll(cx));
    }
    let real = || {
        let connect = transport.connect(&runtime, &to);
        let mut end = End::new(Poller::new(Polling::Forgiving).finish("`connect`", connect)??);
        end.send(b"!").map(|()| end)
    };
    // An abandoned attempt may be accepted, but then it ends without a byte.
    let find_it = || loop {
        if let Ok(1) = port.accept()?.receive(&mut [0])? {
            return Ok(());
        }
    };
    together(real, find_it).map(drop)
}

fn connecting_to_nobody_is_refused(rig: &Rig) -> Outcome {
    let mut port = Port::open_reserved(rig)?;
    let endpoint = port.listener.endpoint();
    // It keeps the kernel from giving the port to another program meanwhile.
    let _connection = port.connect(rig)?;
    drop(port);
    if rig.death_timeout().is_some() {
        let (transport, runtime) = (rig.transport()?, rig.runtime());
        let mut attempt = transport.connect(&runtime, &endpoint);
        let poller = Poller::new(Polling::Forgiving);
        let outcome = poller.within(20 * A_WHILE, |cx| attempt.as_mut().poll(cx));
        return ensure(!matches!(outcome, Some(Ok(_))), || "`connect` succeeded".into());
    }
    let attempt = dial(rig, &endpoint).map_err(|how| format!("{how}{}", advice(rig)))?;
    let Err(error) = attempt else { return Err("`connect` succeeded".into()) };
    let kind = error.kind();
    let is_refused = matches!(kind, ConnectionRefused | NotFound);
    ensure(is_refused, || format!("got {kind:?}: {error}{}", advice(rig)))
}

fn an_endpoint_is_not_shared(rig: &Rig) -> Outcome {
    let mut port = Port::open(rig)?;
    let endpoint = port.listener.endpoint();
    let second = Port::open_at(rig, rig.runtime(), &endpoint);
    ensure(second.is_err(), || "a second listener was let in".into())?;
    port.connect(rig).map(drop)
}

fn an_endpoint_is_free_at_once(rig: &Rig) -> Outcome {
    let mut port = Port::open_reserved(rig)?;
    let endpoint = port.listener.endpoint();
    for _ in 0..rig.size(10, 200) {
        let [mut dialled, mut accepted] = port.connect(rig)?;
        dialled.pass(&mut accepted, b"hello")?;
        // Outside the kernel, connections share their listener's socket.
        let _kept = rig.death_timeout().is_none().then_some((dialled, accepted));
        drop(port);
        port = Port::open_at(rig, rig.runtime(), &endpoint)?;
    }
    Ok(())
}
