//! Recursive doubling, after which every member knows that all have begun, and whether they agree.

use gradwire_core::{Error, ErrorKind, Result};

use crate::exchange::{Body, Butterfly, Claim, Segment, Session};
use crate::reduction::Reducer;

/// The data of a small operation, as far as this member has heard.
pub(super) enum Cargo {
    Partial(Reducer, Segment),
    Broadcast { bytes: usize, data: Option<Segment> },
}

impl Cargo {
    fn data(&self) -> Option<&Segment> {
        match self {
            Self::Partial(_, partial) => Some(partial),
            Self::Broadcast { data, .. } => data.as_ref(),
        }
    }

    /// Takes in what another member has heard. `None` means that it does not fit.
    fn absorb(&mut self, theirs: Option<Segment>, scope: Scope) -> Option<()> {
        match self {
            Self::Partial(reducer, ours) => {
                let mut theirs = theirs.filter(|theirs| theirs.len() == ours.len())?.into_vec();
                if scope == Scope::Others {
                    reducer.merge(&mut theirs, ours);
                }
                *ours = theirs.into();
            }
            Self::Broadcast { bytes, .. }
                if theirs.as_ref().is_some_and(|it| it.len() != *bytes) =>
            {
                return None;
            }
            Self::Broadcast { data, .. } => *data = theirs.or(data.take()),
        }
        Some(())
    }

    /// Writes the result, once all members have been heard.
    pub(super) fn unload(self, session: &Session, output: &mut [u8]) -> Result<()> {
        match self {
            Self::Partial(reducer, partial) => {
                output.copy_from_slice(&reducer.finish(partial.into_vec(), session.size()));
                reducer.unify_nans(output);
            }
            Self::Broadcast { data, .. } => {
                let lost = || Error::new(ErrorKind::Decode, "the root's data has not arrived");
                output.copy_from_slice(&data.ok_or_else(lost)?);
            }
        }
        Ok(())
    }
}

/// Whom a message speaks for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// Members that this one has not heard of yet.
    Others,
    Everyone,
}

struct Heard {
    claim: Claim,
    cargo: Option<Cargo>,
}

impl Heard {
    fn body(&self) -> Body {
        let data = self.cargo.as_ref().filter(|_| self.claim.is_ok()).and_then(Cargo::data);
        Body(Some(self.claim.clone()), data.cloned())
    }

    async fn hear(&mut self, session: &mut Session, from: usize, scope: Scope) -> Result<()> {
        let Body(claim, data) = session.receive(from).await?;
        match (&self.claim, claim.ok_or_else(|| session.malformed(from))?) {
            (Ok(ours), Ok(theirs)) => {
                if let Some(what) = ours.difference(&theirs) {
                    let mut sides = [(session.position(), *ours), (from, theirs)];
                    sides.sort_by_key(|(position, _)| *position);
                    let [first, second] =
                        sides.map(|(at, does)| format!("{} began {does}", session.member(at)));
                    let message =
                        format!("the members disagree on the {what}: {first}, but {second}");
                    self.claim = Err(Error::new(ErrorKind::Invalid, message));
                } else if let Some(cargo) = &mut self.cargo {
                    cargo.absorb(data, scope).ok_or_else(|| session.malformed(from))?;
                }
            }
            // The lower member's finding prevails, so that all report the same.
            (Err(_), Err(_)) if from > session.position() => {}
            (_, Err(disagreement)) => self.claim = Err(disagreement),
            (Err(_), Ok(_)) => {}
        }
        Ok(())
    }
}

/// Gives everyone's cargo combined, or else how the members disagree.
pub(super) async fn agree(
    session: &mut Session,
    cargo: Option<Cargo>,
) -> Result<Result<Option<Cargo>>> {
    let butterfly = Butterfly::new(session.position(), session.size());
    let mut heard = Heard { claim: Ok(session.signature), cargo };
    if let Some(host) = butterfly.host() {
        session.send(host, heard.body()).await?;
        session.receive(host).await?;
        heard.hear(session, host, Scope::Everyone).await?;
    }
    if let Some(guest) = butterfly.guest() {
        // A guest that will never begin can say so only to those that it has heard from.
        session.send(guest, Body::default()).await?;
        heard.hear(session, guest, Scope::Others).await?;
    }
    for partner in butterfly.rounds() {
        session.send(partner, heard.body()).await?;
        heard.hear(session, partner, Scope::Others).await?;
    }
    if let Some(guest) = butterfly.guest() {
        session.send(guest, heard.body()).await?;
    }
    Ok(heard.claim.map(|_| heard.cargo))
}
