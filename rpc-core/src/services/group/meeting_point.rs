//! Where the members of a group find each other.

use std::sync::Arc;

use async_trait::async_trait;

use crate::kernel::address::Address;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::runtime::Runtime;

/// How the members of a group find rank 0.
///
/// An [`Address`] is one, and so is the text of one. Implement this to let rank 0 take any free port
/// and publish it elsewhere. An error of kind [`Connection`](ErrorKind::Connection) means "not
/// yet", and is tried again. The futures are dropped when the join timeout ends.
#[async_trait]
pub trait MeetingPoint: Send + Sync + 'static {
    /// Where rank 0 is to listen. Port 0 asks for any free one.
    async fn host_at(&self, runtime: &Arc<dyn Runtime>) -> Result<Address>;

    /// Publishes where rank 0 listens, now that it does.
    async fn announce(&self, runtime: &Arc<dyn Runtime>, address: &Address) -> Result<()> {
        let _ = (runtime, address);
        Ok(())
    }

    /// Where another member is to look for rank 0. It is asked before each attempt.
    async fn locate(&self, runtime: &Arc<dyn Runtime>) -> Result<Address> {
        self.host_at(runtime).await
    }

    /// The transport that its addresses ask for, if any. A worker that was given none uses that.
    fn scheme(&self) -> Option<String> {
        None
    }
}

#[async_trait]
impl MeetingPoint for Address {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        Ok(self.clone())
    }

    fn scheme(&self) -> Option<String> {
        Address::scheme(self).map(str::to_owned)
    }
}

#[async_trait]
impl MeetingPoint for String {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        self.parse()
    }

    fn scheme(&self) -> Option<String> {
        MeetingPoint::scheme(&self.parse::<Address>().ok()?)
    }
}

#[async_trait]
impl MeetingPoint for &'static str {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        self.parse()
    }

    fn scheme(&self) -> Option<String> {
        MeetingPoint::scheme(&self.parse::<Address>().ok()?)
    }
}

/// A meeting point for workers of one process, on any free port. Give each of them a clone.
#[derive(Clone, Debug)]
pub struct LocalMeeting {
    host_at: Address,
    announced: Arc<parking_lot::Mutex<Option<Address>>>,
}

impl LocalMeeting {
    /// Meets on loopback, over the first of rank 0's transports that has ports.
    ///
    /// If none has, use [`at`](Self::at) with an address such as `shm://job`.
    pub fn new() -> Self {
        Self::at(Address::any_loopback_port())
    }

    /// Meets at `address`, whose port may be 0.
    pub fn at(address: Address) -> Self {
        Self { host_at: address, announced: Arc::default() }
    }

    /// Where rank 0 listens, once it does. Other processes can join there.
    pub fn address(&self) -> Option<Address> {
        self.announced.lock().clone()
    }
}

impl Default for LocalMeeting {
    fn default() -> Self {
        Self::new()
    }
}

#[async_trait]
impl MeetingPoint for LocalMeeting {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        Ok(self.host_at.clone())
    }

    async fn announce(&self, _: &Arc<dyn Runtime>, address: &Address) -> Result<()> {
        *self.announced.lock() = Some(address.clone());
        Ok(())
    }

    async fn locate(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        self.address().ok_or_else(|| Error::new(ErrorKind::Connection, "rank 0 has not started"))
    }

    fn scheme(&self) -> Option<String> {
        MeetingPoint::scheme(&self.host_at)
    }
}
