//! Changing a weight in place.

use candle_core::Tensor;
use gradwire_autograd_core::{ContextId, Engine, Updates};
use gradwire_core::Result;

use super::weight::Weight;
use crate::engine::Candle;
use crate::error::error;
use crate::float;

/// On whose authority weights change.
#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    /// No worker is involved.
    Local,
    Owner(&'a Updates<Candle>, Option<ContextId>),
}

impl Access<'_> {
    pub(crate) fn change(
        self,
        weight: &Weight,
        change: impl FnOnce(&Tensor) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Local => {
                change(weight.tensor()).map(|()| _ = Candle::stop_lending(weight.tensor()))
            }
            Self::Owner(updates, by) => updates.update(weight.parameter(), by, change)?,
        }
    }

    pub(crate) fn assign(self, weight: &Weight, values: &Tensor) -> Result<()> {
        self.change(weight, |tensor| float::assign(tensor, values).map_err(error))
    }
}
