//! The operations that pass segments round a ring.
//!
//! The buffer has a *part* for each member. A part's partial result starts just after its owner, and grows
//! on its way round, so the owner alone computes the result. That then goes round once more. A *lap* takes one
//! segment of every part through all this, and a few laps overlap.

use std::collections::VecDeque;
use std::ops::Range;

use gradwire_core::Result;

use super::{AHEAD, Buffers, SEGMENT_BYTES};
use crate::exchange::{Segment, Session};
use crate::reduction::Reducer;

/// Where the segments lie in a buffer.
#[derive(Clone, Copy)]
struct Layout {
    bytes: usize,
    part_bytes: usize,
    segment_bytes: usize,
    laps: usize,
}

impl Layout {
    fn new(session: &Session, bytes: usize, reducer: Option<&Reducer>) -> Self {
        let width = session.signature.1.bytes();
        let part = (bytes / width).div_ceil(session.size());
        let widest = reducer.map_or(width, |reducer| reducer.partial_bytes(width));
        let laps = part.div_ceil(SEGMENT_BYTES / widest);
        let segment = part.div_ceil(laps.max(1));
        Self { bytes, part_bytes: part * width, segment_bytes: segment * width, laps }
    }

    /// Where that lap's segment lies in any part that is whole.
    fn within_part(self, lap: usize) -> Range<usize> {
        let offset = |lap| self.part_bytes.min(lap * self.segment_bytes);
        offset(lap)..offset(lap + 1)
    }

    /// Where it lies in the buffer, whose last parts may be short or empty.
    fn range(self, part: usize, lap: usize) -> Range<usize> {
        let place = |offset| self.bytes.min(part * self.part_bytes + offset);
        let Range { start, end } = self.within_part(lap);
        place(start)..place(end)
    }
}

struct Ring<'a> {
    layout: Layout,
    buffers: Buffers<'a>,
    /// Without one, the laps only gather.
    reducer: Option<Reducer>,
    gathers: bool,
}

pub(super) async fn all_reduce(
    session: &mut Session,
    reducer: Reducer,
    buffers: Buffers<'_>,
) -> Result<()> {
    let layout = Layout::new(session, buffers.output.len(), Some(&reducer));
    Ring { layout, buffers, reducer: Some(reducer), gathers: true }.turn(session).await
}

pub(super) async fn reduce_scatter(
    session: &mut Session,
    reducer: Reducer,
    buffers: Buffers<'_>,
) -> Result<()> {
    let layout = Layout::new(session, buffers.input().len(), Some(&reducer));
    Ring { layout, buffers, reducer: Some(reducer), gathers: false }.turn(session).await
}

pub(super) async fn all_gather(session: &mut Session, buffers: Buffers<'_>) -> Result<()> {
    let layout = Layout::new(session, buffers.output.len(), None);
    Ring { layout, buffers, reducer: None, gathers: true }.turn(session).await
}

impl Ring<'_> {
    /// All members take the steps of all laps in the same order, so a segment needs no label.
    async fn turn(mut self, session: &mut Session) -> Result<()> {
        let (next, previous, hops) = (session.ahead(1), session.behind(1), session.size() - 1);
        // The first `hops` steps reduce, and the next `hops` gather.
        let first_step = if self.reducer.is_some() { 0 } else { hops };
        let last_step = if self.gathers { 2 * hops - 1 } else { hops - 1 };
        let (mut laps, mut due) = (0..self.layout.laps, VecDeque::with_capacity(AHEAD));
        loop {
            while due.len() < AHEAD
                && let Some(lap) = laps.next()
            {
                let segment = self.start(session, lap);
                session.send_data(next, segment).await?;
                due.push_back((lap, first_step));
            }
            let Some((lap, step)) = due.pop_front() else { return Ok(()) };
            let range = self.layout.range(session.behind(step + 2), lap);
            let segment = match self.reducer.filter(|_| step < hops) {
                Some(reducer) => {
                    let bytes = reducer.partial_bytes(range.len());
                    let mut partial = session.receive_data(previous, bytes).await?.into_vec();
                    reducer.add(&mut partial, &self.buffers.input()[range.clone()]);
                    if step + 1 == hops {
                        partial = reducer.finish(partial, session.size());
                        let place = if self.gathers { range } else { self.layout.within_part(lap) };
                        self.buffers.output[place].copy_from_slice(&partial);
                    }
                    partial.into()
                }
                None => {
                    let result = session.receive_data(previous, range.len()).await?;
                    self.buffers.output[range].copy_from_slice(&result);
                    result
                }
            };
            if step < last_step {
                session.send_data(next, segment).await?;
                due.push_back((lap, step + 1));
            }
        }
    }

    /// The segment with which this member opens a lap.
    fn start(&mut self, session: &Session, lap: usize) -> Segment {
        let (layout, input) = (self.layout, self.buffers.input());
        if let Some(reducer) = &self.reducer {
            return reducer.begin(&input[layout.range(session.behind(1), lap)]).into();
        }
        let own = input[layout.within_part(lap)].to_vec();
        self.buffers.output[layout.range(session.position(), lap)].copy_from_slice(&own);
        own.into()
    }
}
