//! Drives one TLS session over a TCP connection.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::ops::Range;
use std::task::{Context, Poll, Waker, ready};

use gradwire_core::link::Connection;
use rustls::{AlertDescription, CertificateError};

/// rustls would read 4 KiB with each system call.
const READ_BYTES: usize = 64 << 10;

pub(crate) struct TlsConnection {
    tcp: Box<dyn Connection>,
    session: rustls::Connection,
    ciphertext: Box<[u8]>,
    /// The part of `ciphertext` that the session has yet to take.
    unread: Range<usize>,
    /// The task's waker, until the handshake has ended.
    handshaking: Option<Waker>,
}

impl TlsConnection {
    pub(crate) fn new(tcp: Box<dyn Connection>, session: rustls::Connection) -> Self {
        let ciphertext = vec![0; READ_BYTES].into();
        Self { tcp, session, ciphertext, unread: 0..0, handshaking: Some(Waker::noop().clone()) }
    }

    /// Until it has ended, `task` is the one to wake, or else the last that was given.
    fn poll_handshake(&mut self, task: Option<&Waker>) -> Poll<io::Result<()>> {
        let Some(waiting) = self.handshaking.clone() else { return Poll::Ready(Ok(())) };
        let cx = &mut Context::from_waker(task.unwrap_or(&waiting));
        let ended = self.poll_negotiate(cx);
        if ended.is_pending() {
            self.handshaking = Some(cx.waker().clone());
            return Poll::Pending;
        }
        // Whatever else was waiting for the handshake will get no event, now that its bytes are read.
        waiting.wake_by_ref();
        ready!(ended)?;
        self.handshaking = None;
        Poll::Ready(Ok(()))
    }

    fn poll_negotiate(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.poll_drain(cx))?;
            if !self.session.is_handshaking() {
                return Poll::Ready(Ok(()));
            }
            if !ready!(self.poll_decrypt(Some(cx)))? {
                let why =
                    "the peer closed the connection during the TLS handshake: does it use TLS?";
                return Poll::Ready(Err(io::Error::new(ErrorKind::UnexpectedEof, why)));
            }
        }
    }

    /// Sends all that the session has encrypted.
    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.session.wants_write() {
            match self.session.write_tls(&mut Sender { tcp: &mut *self.tcp, cx }) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Poll::Pending,
                written => written?,
            };
        }
        Poll::Ready(Ok(()))
    }

    /// Gives the session more of what has arrived. False means that no more will.
    fn poll_decrypt(&mut self, cx: Option<&mut Context<'_>>) -> Poll<io::Result<bool>> {
        if self.unread.is_empty() {
            let received = match cx {
                Some(cx) => self.tcp.poll_recv(cx, &mut self.ciphertext),
                None => self.tcp.try_recv(&mut self.ciphertext),
            };
            self.unread = 0..ready!(received)?;
        }
        let taken = self.session.read_tls(&mut &self.ciphertext[self.unread.clone()])?;
        self.unread.start += taken;
        if let Err(error) = self.session.process_new_packets() {
            // One try at telling the peer why.
            let _ = self.poll_drain(&mut Context::from_waker(Waker::noop()));
            return Poll::Ready(Err(explain(&error)));
        }
        Poll::Ready(Ok(taken > 0))
    }

    fn poll_plaintext(
        &mut self,
        mut cx: Option<&mut Context<'_>>,
        into: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_handshake(cx.as_ref().map(|cx| cx.waker())))?;
        let mut filled = 0;
        while filled < into.len() {
            match self.session.reader().read(&mut into[filled..]) {
                Ok(0) => break,
                Ok(more) => filled += more,
                // The link's frames show whether anything was cut off, as they do over plain TCP.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error).into(),
                Err(_) if filled > 0 && self.unread.is_empty() => break,
                Err(_) => _ = ready!(self.poll_decrypt(cx.as_deref_mut()))?,
            }
        }
        Poll::Ready(Ok(filled))
    }
}

impl Connection for TlsConnection {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_handshake(Some(cx.waker())))?;
        ready!(self.poll_drain(cx))?;
        Poll::Ready(self.session.writer().write_vectored(bytes))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_drain(cx)
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.poll_plaintext(Some(cx), into)
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.poll_plaintext(None, into)
    }

    fn stop_watching(&mut self) {
        self.tcp.stop_watching();
    }

    // No `close_notify`: left unread, it would make the peer's own close a reset, which loses data.
    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_handshake(Some(cx.waker())))?;
        ready!(self.poll_drain(cx))?;
        self.tcp.poll_close(cx)
    }
}

/// A connection as rustls writes to it.
struct Sender<'a, 'b> {
    tcp: &'a mut dyn Connection,
    cx: &'a mut Context<'b>,
}

impl Write for Sender<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.tcp.poll_send(self.cx, bytes) {
            Poll::Ready(sent) => sent,
            Poll::Pending => Err(ErrorKind::WouldBlock.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn explain(error: &rustls::Error) -> io::Error {
    use rustls::Error::{AlertReceived, InvalidCertificate, NoCertificatesPresented};
    let refusal = match error {
        InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "the peer's TLS certificate was not signed by an authority that we trust".to_owned()
        }
        InvalidCertificate(why @ CertificateError::NotValidForNameContext { .. }) => {
            format!("the peer's TLS certificate has another name (see `Tls::peer_name`): {why}")
        }
        InvalidCertificate(why) => format!("the peer's TLS certificate is not valid: {why}"),
        NoCertificatesPresented => "the peer showed no TLS certificate".to_owned(),
        AlertReceived(
            alert @ (AlertDescription::BadCertificate
            | AlertDescription::CertificateExpired
            | AlertDescription::CertificateRequired
            | AlertDescription::CertificateUnknown
            | AlertDescription::DecryptError
            | AlertDescription::UnknownCA
            | AlertDescription::UnsupportedCertificate),
        ) => format!("the peer refused our TLS certificate ({alert:?})"),
        rustls::Error::InvalidMessage(why) => {
            let why = format!("the peer sent something that is not TLS ({why:?})");
            return io::Error::new(ErrorKind::InvalidData, why);
        }
        other => return io::Error::new(ErrorKind::InvalidData, format!("TLS failed: {other}")),
    };
    io::Error::new(ErrorKind::PermissionDenied, refusal)
}
