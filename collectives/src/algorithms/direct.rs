//! The operations that only move data, and not round the whole ring.

use std::ops::Range;

use gradwire_core::Result;

use super::{AHEAD, Buffers, SEGMENT_BYTES};
use crate::exchange::Session;

/// Passes each segment down the chain that starts at `root`, so that no member sends more than the buffer.
pub(super) async fn broadcast(session: &mut Session, root: usize, buffer: &mut [u8]) -> Result<()> {
    let (next, previous) = (session.ahead(1), session.behind(1));
    for place in buffer.chunks_mut(SEGMENT_BYTES) {
        let segment = if session.position() == root {
            place.to_vec().into()
        } else {
            let segment = session.receive_data(previous, place.len()).await?;
            place.copy_from_slice(&segment);
            segment
        };
        if next != root {
            session.send_data(next, segment).await?;
        }
    }
    Ok(())
}

/// In step *k* each member sends to the one *k* ahead, so that nobody hears from all at once.
pub(super) async fn all_to_all(session: &mut Session, buffers: Buffers<'_>) -> Result<()> {
    let Buffers { input: Some(input), output } = buffers else { return Ok(()) };
    let part_bytes = input.len() / session.size();
    let place =
        |part: usize, Range { start, end }| part * part_bytes + start..part * part_bytes + end;
    let own = place(session.position(), 0..part_bytes);
    output[own.clone()].copy_from_slice(&input[own]);

    let segments = (1..session.size()).flat_map(|distance| {
        let starts = (0..part_bytes).step_by(SEGMENT_BYTES);
        starts.map(move |start| (distance, start..part_bytes.min(start + SEGMENT_BYTES)))
    });
    let mut outgoing = segments.clone();
    for (received, (distance, range)) in segments.enumerate() {
        for _ in 0..if received == 0 { AHEAD } else { 1 } {
            if let Some((distance, range)) = outgoing.next() {
                let to = session.ahead(distance);
                session.send_data(to, input[place(to, range)].to_vec()).await?;
            }
        }
        let from = session.behind(distance);
        let segment = session.receive_data(from, range.len()).await?;
        output[place(from, range)].copy_from_slice(&segment);
    }
    Ok(())
}
