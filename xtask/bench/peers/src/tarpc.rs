//! An echo over tarpc, with bincode.

use anyhow::Result;
use futures_util::StreamExt;
use serde_bytes::ByteBuf;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::tokio_util::codec::{Framed, LengthDelimitedCodec};
use tokio::net::TcpStream;

use crate::rpc::{Client, MAX_MESSAGE_BYTES};

#[tarpc::service]
pub(crate) trait Echo {
    async fn bounce(payload: ByteBuf) -> ByteBuf;
}

#[derive(Clone)]
struct Server;

impl Echo for Server {
    async fn bounce(self, _: tarpc::context::Context, payload: ByteBuf) -> ByteBuf {
        payload
    }
}

impl Client for EchoClient {
    type Payload = ByteBuf;

    async fn echo(&mut self, payload: ByteBuf) -> Result<ByteBuf> {
        Ok(self.bounce(tarpc::context::current(), payload).await?)
    }
}

pub(crate) async fn connect(stream: TcpStream) -> Result<EchoClient> {
    let transport = tarpc::serde_transport::new(framed(stream), Bincode::default());
    Ok(EchoClient::new(Default::default(), transport).spawn())
}

pub(crate) async fn serve(stream: TcpStream) -> Result<()> {
    let transport = tarpc::serde_transport::new(framed(stream), Bincode::default());
    let requests = BaseChannel::with_defaults(transport).execute(Server.serve());
    requests.for_each(|request| async { drop(tokio::spawn(request)) }).await;
    Ok(())
}

fn framed(stream: TcpStream) -> Framed<TcpStream, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().max_frame_length(MAX_MESSAGE_BYTES).new_framed(stream)
}
