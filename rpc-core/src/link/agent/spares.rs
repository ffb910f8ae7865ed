//! Descriptors that are kept for when there are no others.
//!
//! A worker that cannot accept is silent to whoever dials it, and so would be taken for dead. With
//! these it accepts one connection at a time, and says why it cannot keep it.

use std::io::{self, PipeReader, PipeWriter};

use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct Spares(Mutex<State>);

#[derive(Default)]
enum State {
    /// They have yet to be opened, or something else took them when they were last closed.
    #[default]
    Missing,
    /// Two, as a connection over shared memory needs.
    Kept(PipeReader, #[expect(dead_code, reason = "it is only kept open")] PipeWriter),
    /// They have been closed, for a connection that is being turned away.
    InUse,
    Stopped,
}

/// Opens the spares again when it is dropped.
pub(super) struct Freed<'a>(&'a Spares);

impl Spares {
    /// Fails unless the spares are kept. Nothing else is to take a descriptor then.
    pub(super) fn keep(&self) -> io::Result<()> {
        let mut state = self.0.lock();
        match *state {
            State::Missing => {
                *state = io::pipe().map(|(reader, writer)| State::Kept(reader, writer))?
            }
            State::InUse => return Err(io::Error::from_raw_os_error(libc::EMFILE)),
            State::Kept(..) | State::Stopped => {}
        }
        Ok(())
    }

    /// Fails unless a descriptor is free besides them.
    pub(super) fn check_room(&self) -> io::Result<()> {
        match &*self.0.lock() {
            State::Kept(reader, _) => reader.try_clone().map(drop),
            _ => Ok(()),
        }
    }

    /// Closes them, unless another listener has.
    pub(super) fn free(&self) -> Option<Freed<'_>> {
        let mut state = self.0.lock();
        matches!(*state, State::Kept(..) | State::Missing).then(|| {
            *state = State::InUse;
            Freed(self)
        })
    }

    pub(super) fn close(&self) {
        *self.0.lock() = State::Stopped;
    }
}

impl Drop for Freed<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        if matches!(*state, State::InUse) {
            *state =
                io::pipe().map_or(State::Missing, |(reader, writer)| State::Kept(reader, writer));
        }
    }
}
