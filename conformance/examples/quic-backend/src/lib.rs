//! A backend over QUIC, on quinn. Each link is one connection with one stream.
//!
//! It shows what a protocol outside the kernel has to do for itself: shake hands without holding up
//! others, wait for a close to be acknowledged, and notice a death by a timeout.

mod stream;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradwire_core::Endpoint;
use gradwire_io::StreamBackend;
use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::pem::PemObject;
use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use quinn::{ClientConfig, ServerConfig, TransportConfig};
use tokio::task::JoinSet;

pub use self::stream::Stream;

/// How long a connection outlives the process at its other end. It is over gradwire's usual silence
/// limit, so that a peer which pauses for less than that keeps its link.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// How many connections may be in QUIC's handshake. Further ones are ignored, and try again.
const MAX_HANDSHAKES: usize = 1024;

/// How long a closed endpoint may keep its port, to tell its peers of the close.
const DRAINING: Duration = Duration::from_secs(2);

/// Carries frames over QUIC, at addresses such as `quic://10.0.0.1:29500`.
///
/// The listener proves itself with a certificate for its IP address, and the dialler with the group's key.
#[derive(Clone)]
pub struct Quic {
    server: ServerConfig,
    client: ClientConfig,
}

impl Quic {
    /// Takes, in PEM, the authority's certificate, this worker's, and its private key.
    pub fn new(authority: &[u8], certificate: &[u8], key: &[u8]) -> io::Result<Self> {
        let parse = |pem| CertificateDer::from_pem_slice(pem).map_err(io::Error::other);
        // The parser's own errors can quote the key.
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| io::Error::other("the private key is not an unencrypted key in PEM"))?;
        let mut roots = RootCertStore::empty();
        roots.add(parse(authority)?).map_err(io::Error::other)?;

        let mut transport = TransportConfig::default();
        transport.max_idle_timeout(Some(IDLE_TIMEOUT.try_into().map_err(io::Error::other)?));
        transport.keep_alive_interval(Some(IDLE_TIMEOUT / 10));
        transport.max_concurrent_bidi_streams(1u8.into()).max_concurrent_uni_streams(0u8.into());
        // The default of 333 ms would make one lost packet of the handshake cost a second.
        transport.initial_rtt(Duration::from_millis(30));
        let transport = Arc::new(transport);

        let mut server = ServerConfig::with_single_cert(vec![parse(certificate)?], key)
            .map_err(io::Error::other)?;
        server.transport_config(transport.clone());
        let mut client =
            ClientConfig::with_root_certificates(roots.into()).map_err(io::Error::other)?;
        client.transport_config(transport);
        Ok(Self { server, client })
    }
}

/// An endpoint, and the handshakes that are under way at it.
pub struct Listener {
    endpoint: quinn::Endpoint,
    handshakes: JoinSet<io::Result<Stream>>,
}

impl Drop for Listener {
    // Its connections share its socket, and would keep the port.
    fn drop(&mut self) {
        self.endpoint.close(0u8.into(), b"");
    }
}

impl StreamBackend for Quic {
    type Stream = Stream;
    type Listener = Listener;

    fn scheme(&self) -> &str {
        "quic"
    }

    async fn listen(&self, at: &Endpoint) -> io::Result<(Listener, Endpoint)> {
        let deadline = Instant::now() + DRAINING;
        let endpoint = loop {
            match quinn::Endpoint::server(self.server.clone(), at.socket_addr()?) {
                Err(error)
                    if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline =>
                {
                    tokio::time::sleep(DRAINING / 100).await;
                }
                bound => break bound?,
            }
        };
        let bound = Endpoint::Ip(endpoint.local_addr()?);
        Ok((Listener { endpoint, handshakes: JoinSet::new() }, bound))
    }

    async fn accept(&self, Listener { endpoint, handshakes }: &mut Listener) -> io::Result<Stream> {
        loop {
            tokio::select! {
                biased;
                Some(ended) = handshakes.join_next() => {
                    // A handshake that fails is its dialler's business.
                    if let Ok(Ok(stream)) = ended {
                        return Ok(stream);
                    }
                }
                incoming = endpoint.accept() => match incoming.ok_or(io::ErrorKind::NotConnected)? {
                    incoming if handshakes.len() >= MAX_HANDSHAKES => incoming.ignore(),
                    incoming => _ = handshakes.spawn(async { Stream::accept(incoming.await?).await }),
                },
            }
        }
    }

    async fn connect(&self, to: &Endpoint) -> io::Result<Stream> {
        let to = to.socket_addr()?;
        let from: IpAddr = match to.ip() {
            ip if ip.is_loopback() => ip,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let endpoint = quinn::Endpoint::client((from, 0).into())?;
        let connecting = endpoint.connect_with(self.client.clone(), to, &to.ip().to_string());
        Stream::open(connecting.map_err(io::Error::other)?.await?).await
    }
}
