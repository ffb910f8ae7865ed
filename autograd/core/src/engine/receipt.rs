//! How a context learns that a received tensor is gone.

use std::fmt;
use std::sync::Weak;

use super::interface::TensorId;

/// Stands for the edge of a received tensor. Dropping it says that no gradient will take that edge
/// any more, so that the sender can free its graph. See [`Engine::on_received`](super::Engine::on_received).
#[must_use = "dropping it cuts the edge"]
pub struct Receipt {
    pub(crate) issuer: Weak<dyn ReceiptIssuer>,
    pub(crate) tensor: TensorId,
}

pub(crate) trait ReceiptIssuer: Send + Sync {
    fn forget_received(&self, tensor: TensorId);
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some(issuer) = self.issuer.upgrade() {
            issuer.forget_received(self.tensor);
        }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt").field("tensor", &self.tensor).finish_non_exhaustive()
    }
}
