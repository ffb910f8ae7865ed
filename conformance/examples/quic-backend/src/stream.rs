//! The one stream of a QUIC connection, which closes as a transport must.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use gradwire_core::BoxFuture;
use quinn::{Connection, ConnectionError, RecvStream, SendStream, StoppedError};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Both halves of the stream. Dropping it closes the connection.
pub struct Stream {
    connection: Connection,
    send: SendStream,
    receive: RecvStream,
    closing: Option<BoxFuture<'static, Result<(), StoppedError>>>,
}

impl Stream {
    pub(crate) async fn open(connection: Connection) -> io::Result<Self> {
        let (mut send, receive) = connection.open_bi().await?;
        // The peer hears of a stream only with its first byte.
        send.write_all(&[0]).await?;
        Ok(Self { connection, send, receive, closing: None })
    }

    pub(crate) async fn accept(connection: Connection) -> io::Result<Self> {
        let (send, mut receive) = connection.accept_bi().await?;
        receive.read_exact(&mut [0]).await.map_err(io::Error::other)?;
        Ok(Self { connection, send, receive, closing: None })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.connection.close(0u8.into(), b"");
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        AsyncRead::poll_read(Pin::new(&mut self.receive), cx, into)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        AsyncWrite::poll_write(Pin::new(&mut self.send), cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    // quinn's own ends at once, and closing the connection would then discard what is in flight.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { send, closing, .. } = self.get_mut();
        let acknowledged = closing.get_or_insert_with(|| {
            // It fails only if the stream has been finished before.
            _ = send.finish();
            let stopped = send.stopped();
            Box::pin(async { stopped.await.map(drop) })
        });
        let outcome = ready!(acknowledged.as_mut().poll(cx));
        *closing = None;
        Poll::Ready(match outcome {
            // The peer has read all that it wanted.
            Err(StoppedError::ConnectionLost(ConnectionError::ApplicationClosed(_))) => Ok(()),
            outcome => Ok(outcome?),
        })
    }
}
