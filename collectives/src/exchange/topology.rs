//! Who exchanges with whom in recursive doubling.

/// One member's partners. The greatest power of two of the members form the *core*, which doubles. Each of
/// the others is the *guest* of one of those, and sits the doubling out.
#[derive(Clone, Copy)]
pub(crate) struct Butterfly {
    position: usize,
    size: usize,
    core: usize,
}

impl Butterfly {
    pub(crate) fn new(position: usize, size: usize) -> Self {
        Self { position, size, core: 1 << size.ilog2() }
    }

    /// The member whose guest this one is.
    pub(crate) fn host(self) -> Option<usize> {
        self.position.checked_sub(self.core)
    }

    pub(crate) fn guest(self) -> Option<usize> {
        Some(self.position + self.core).filter(|guest| *guest < self.size)
    }

    /// The partner of each round.
    pub(crate) fn rounds(self) -> impl Iterator<Item = usize> {
        let rounds = if self.host().is_some() { 0 } else { self.core.ilog2() };
        (0..rounds).map(move |round| self.position ^ (1 << round))
    }

    pub(super) fn partners(self) -> impl Iterator<Item = usize> {
        self.host().into_iter().chain(self.guest()).chain(self.rounds())
    }
}
