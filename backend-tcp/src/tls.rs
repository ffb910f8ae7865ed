//! Mutual TLS over TCP: whom a worker trusts, and how it proves who it is.

use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, fs, io};

use gradwire_core::link::{Connection, Listener, Transport};
use gradwire_core::{Endpoint, Error, ErrorKind, Result, Runtime, async_trait};
use rustls::client::Resumption;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection};

use crate::tls_connection::TlsConnection;
use crate::{Tcp, ip_address};

/// Carries frames over TCP inside TLS 1.3, at addresses such as `tls://10.0.0.1:29500`.
///
/// Each end shows a certificate, and accepts only one that was signed by the given authority: the
/// system's authorities are not trusted. A worker both dials and listens, so its certificate must be
/// good for clients and servers alike. It must be made out to the IP address at which the worker is
/// dialled, unless [`peer_name`](Self::peer_name) says otherwise. Revocation is not checked, and
/// the key exchange is not post-quantum.
///
/// ```no_run
/// let transport = gradwire_tcp::Tls::from_dir("/etc/job/tls")?.peer_name("job.internal")?;
/// # Ok::<(), gradwire_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Tls {
    tcp: Tcp,
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
    peer_name: Option<ServerName<'static>>,
}

impl Tls {
    /// Takes, in PEM, the certificates of one or more authorities, this worker's certificate followed
    /// by any intermediate ones, and its private key.
    pub fn from_pem(authorities: &[u8], certificate: &[u8], key: &[u8]) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for authority in certificates("the authority's certificate", authorities)? {
            roots.add(authority).map_err(|why| unusable("the authority's certificate", why))?;
        }
        let roots = Arc::new(roots);
        let chain = certificates("the worker's certificate", certificate)?;
        // The parser's own errors can quote the key.
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| unusable("the private key", "it is not an unencrypted key in PEM"))?;
        let refused = |why| match why {
            rustls::Error::InconsistentKeys(_) => {
                unusable("the private key", "it does not belong to the worker's certificate")
            }
            why => unusable("the worker's certificate and key", why),
        };

        #[allow(
            deprecated,
            reason = "the provider with post-quantum key exchange builds a large C library"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let versions = &[&rustls::version::TLS13];
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(versions)
            .map_err(refused)?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(chain.clone(), key.clone_key())
            .map_err(refused)?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
            .build()
            .map_err(|why| unusable("the authority's certificate", why))?;
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)
            .map_err(refused)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .map_err(refused)?;
        // Links are few and long, so each can afford to check certificates afresh.
        client.resumption = Resumption::disabled();
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        Ok(Self { tcp: Tcp::new(), client: client.into(), server: server.into(), peer_name: None })
    }

    /// As [`from_pem`](Self::from_pem), from three files.
    pub fn from_files(
        authorities: impl AsRef<Path>,
        certificate: impl AsRef<Path>,
        key: impl AsRef<Path>,
    ) -> Result<Self> {
        let read = |path: &Path| {
            fs::read(path).map_err(|why| {
                Error::new(ErrorKind::Io, format!("cannot read {} for TLS: {why}", path.display()))
            })
        };
        let (authorities, certificate) = (read(authorities.as_ref())?, read(certificate.as_ref())?);
        Self::from_pem(&authorities, &certificate, &read(key.as_ref())?)
    }

    /// Reads `ca.crt`, `tls.crt` and `tls.key` from a directory, such as a mounted Kubernetes secret.
    pub fn from_dir(directory: impl AsRef<Path>) -> Result<Self> {
        let file = |name| directory.as_ref().join(name);
        Self::from_files(file("ca.crt"), file("tls.crt"), file("tls.key"))
    }

    /// Expects the certificate of every worker that it dials to be made out to `name`, whatever that
    /// worker's address. One certificate can then serve a group whose addresses are not known ahead.
    pub fn peer_name(mut self, name: &str) -> Result<Self> {
        let parsed = ServerName::try_from(name.to_owned());
        let why = "it is neither a DNS name nor an IP address";
        self.peer_name = Some(parsed.map_err(|_| unusable(&format!("the name {name:?}"), why))?);
        Ok(self)
    }
}

fn certificates(what: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, pem::Error>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(unusable(what, "it is not a certificate in PEM")),
    }
}

fn unusable(what: &str, why: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, format!("cannot use {what} for TLS: {why}"))
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").field("peer_name", &self.peer_name).finish_non_exhaustive()
    }
}

// The handshake of TLS runs as a connection's first bytes are sent and received. So it falls under
// the link's own limits on how many handshakes there may be, and how long they may take.
#[async_trait]
impl Transport for Tls {
    fn scheme(&self) -> &str {
        "tls"
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        let tcp = self.tcp.listen(runtime, at).await?;
        Ok(Box::new(TlsListener { tcp, config: self.server.clone() }))
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        let ip = ip_address(to)?.ip();
        let name = self.peer_name.clone().unwrap_or_else(|| ip.into());
        let tcp = self.tcp.connect(runtime, to).await?;
        let session = ClientConnection::new(self.client.clone(), name).map_err(io::Error::other)?;
        Ok(Box::new(TlsConnection::new(tcp, session.into())))
    }
}

struct TlsListener {
    tcp: Box<dyn Listener>,
    config: Arc<ServerConfig>,
}

impl Listener for TlsListener {
    fn endpoint(&self) -> Endpoint {
        self.tcp.endpoint()
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        let tcp = ready!(self.tcp.poll_accept(cx))?;
        let session = ServerConnection::new(self.config.clone()).map_err(io::Error::other)?;
        Poll::Ready(Ok(Box::new(TlsConnection::new(tcp, session.into()))))
    }
}
