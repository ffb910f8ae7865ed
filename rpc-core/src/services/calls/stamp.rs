//! The header that every request carries, quiet ones aside, and that of a label.

use std::time::Duration;

use smol_str::SmolStr;

use crate::kernel::activity::ActivityId;
use crate::kernel::agent::Priority;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::message::{HeaderId, Message, MessageKind};
use crate::services::extension::CallForm;

const STAMP: HeaderId = HeaderId(0);
const LABEL: HeaderId = HeaderId(1);
const NO_DEADLINE: u64 = u64::MAX;

pub(super) struct Stamp {
    pub(super) call: ActivityId,
    /// Time left, not a time of day, so that hosts need not agree on the clock.
    pub(super) remaining: Option<Duration>,
    pub(super) form: CallForm,
    /// As the request's own, but nested also if a blocking job of the program's makes it.
    pub(super) priority: Priority,
}

impl Stamp {
    pub(super) fn write(&self, request: &mut Message) {
        let micros = self.remaining.and_then(|remaining| remaining.as_micros().try_into().ok());
        let mut bytes = [0; 18];
        bytes[..8].copy_from_slice(&self.call.0.to_le_bytes());
        bytes[8..16].copy_from_slice(&micros.unwrap_or(NO_DEADLINE).to_le_bytes());
        bytes[16..].copy_from_slice(&[self.form as u8, self.priority as u8]);
        request.headers.insert(STAMP, &bytes);
    }

    pub(super) fn read(request: &Message) -> Result<Self> {
        let parse = |bytes: &[u8]| {
            let (call, rest) = bytes.split_first_chunk()?;
            let (micros, rest) = rest.split_first_chunk()?;
            let forms = [CallForm::Future, CallForm::Blocking, CallForm::Reference];
            let priorities = [Priority::TopLevel, Priority::Nested, Priority::Control];
            let micros = Some(u64::from_le_bytes(*micros)).filter(|micros| *micros != NO_DEADLINE);
            Some(Self {
                call: ActivityId(u64::from_le_bytes(*call)),
                remaining: micros.map(Duration::from_micros),
                form: *forms.get(usize::from(*rest.first()?))?,
                priority: *priorities.get(usize::from(*rest.get(1)?))?,
            })
        };
        let stamp = request.headers.get(STAMP).and_then(parse);
        stamp.ok_or_else(|| Error::new(ErrorKind::Decode, "the request's own header is malformed"))
    }
}

pub(super) fn write_label(request: &mut Message, label: &str) {
    request.headers.insert(LABEL, label.as_bytes());
}

/// What `request` is shown as: its label, or else its function's name.
pub(crate) fn shown_name(request: &Message) -> SmolStr {
    let label = request.headers.get(LABEL).filter(|label| label.len() <= MessageKind::MAX_BYTES);
    label.map_or_else(|| request.kind.0.clone(), |label| String::from_utf8_lossy(label).into())
}
