//! Copying a replica's state, and answering for one that has finished.

use gradwire_core::{Error, ErrorKind, Result, View, Worker, wire};
use twox_hash::XxHash3_64;

use super::options::Options;
use super::plan::{Action, Status};
use super::session::{Session, Stop};
use super::totals::State;
use crate::communicator::Communicator;

/// What precedes a state: whether it is one and not an error, its length, its checksum, and its digest.
type Header = [u64; 4];

/// The `donor` with those that copy from it, and its position among them.
fn party(session: &Session, actions: &[Action], donor: usize) -> Result<(Communicator, usize)> {
    let is_in = |at: &usize| *at == donor || actions[*at] == Action::Copy { donor };
    let positions = Vec::from_iter((0..actions.len()).filter(is_in));
    let members = Vec::from_iter(positions.iter().map(|&at| session.members()[at].clone()));
    Ok((session.for_copy(&members)?, positions.partition_point(|&at| at < donor)))
}

/// Sends `state` to those that are to copy it. If it cannot be saved they fail, and this replica goes on.
pub(super) async fn donate(
    session: &Session,
    actions: &[Action],
    state: &mut impl State,
) -> Result<(), Stop> {
    let donor = session.all.position();
    if !actions.contains(&Action::Copy { donor }) {
        return Ok(());
    }
    let (party, root) = party(session, actions, donor)?;
    let saved: Result<_> = async { Ok((state.save().await?, state.digest().await?)) }.await;
    let (is_state, bytes, digest) = match saved {
        Ok((bytes, digest)) => (true, bytes, digest),
        Err(cause) => (false, wire::to_bytes(&cause)?, 0),
    };
    let mut header: Header =
        [is_state.into(), bytes.len() as u64, XxHash3_64::oneshot(&bytes), digest];
    session.run(party.broadcast(&mut header, root)).await?;
    session.run(party.broadcast(bytes, root)).await.map(drop)
}

pub(super) async fn copy(
    session: &Session,
    (actions, donor): (&[Action], usize),
    state: &mut impl State,
) -> Result<(), Stop> {
    let (party, root) = party(session, actions, donor)?;
    let mut header = Header::default();
    session.run(party.broadcast(&mut header, root)).await?;
    let [is_state, length, checksum, digest] = header;
    let about = |cause: Error| {
        cause.context(format_args!("copying the state of {}", session.members()[donor]))
    };
    let mut bytes = zeros(length).map_err(about)?;
    session.run(party.broadcast(&mut bytes, root)).await?;
    let load = async {
        if XxHash3_64::oneshot(&bytes) != checksum {
            return Err(Error::new(ErrorKind::Decode, "it was damaged on its way"));
        }
        if is_state == 0 {
            return Err(wire::from_bytes::<Error>(&bytes)?.context("it could not be saved"));
        }
        state.load(bytes).await?;
        match state.digest().await? {
            own if own == digest => Ok(()),
            own => Err(Error::new(
                ErrorKind::Invalid,
                format!("its digest is {digest:016x}, but that of the copy is {own:016x}"),
            )),
        }
    };
    Ok(load.await.map_err(about)?)
}

fn zeros(length: u64) -> Result<Vec<u8>> {
    let (mut bytes, length) = (Vec::new(), usize::try_from(length).unwrap_or(usize::MAX));
    bytes.try_reserve_exact(length).map_err(|_| {
        Error::new(ErrorKind::LimitExceeded, format!("there is no memory for {length} bytes"))
    })?;
    bytes.resize(length, 0);
    Ok(bytes)
}

/// Says `status` in each view after `last`, so that no replica waits for this one.
pub(super) async fn answer(worker: Worker, options: Options, mut last: View, status: Status) {
    loop {
        last.ended().await;
        let Ok(session) = Session::open(&worker, &options, Some(last.number())).await else {
            return;
        };
        // Those who need the answer report what goes wrong.
        let _ = session.run(session.gather(&status)).await;
        last = session.view;
    }
}
