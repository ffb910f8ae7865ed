//! A gradwire backend over Unix sockets, written with the public API alone.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use gradwire_core::link::socket2::SockAddr;
use gradwire_core::link::{
    Connection, Listener, SocketConnection, SocketFile, SocketListener, Transport,
};
use gradwire_core::{Endpoint, Runtime, async_trait};

/// Carries frames over Unix sockets, at addresses such as `unix:///run/job.sock`.
pub struct Unix;

#[async_trait]
impl Transport for Unix {
    fn scheme(&self) -> &str {
        "unix"
    }

    fn default_endpoint(&self, _: IpAddr, unique: u64) -> Endpoint {
        let path = std::env::temp_dir().join(format!("gradwire-{unique:x}.sock"));
        Endpoint::Local(path.display().to_string())
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        let (file, socket) = SocketFile::bind(at.local()?)?;
        let listener = SocketListener::new(runtime, socket, at.clone(), move |accepted| {
            let _removed_with_the_listener = &file;
            Ok(Box::new(accepted))
        });
        Ok(Box::new(listener?))
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        let address = SockAddr::unix(to.local()?)?;
        Ok(Box::new(SocketConnection::connect(runtime, &address, |_| Ok(())).await?))
    }
}
