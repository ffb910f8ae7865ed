//! An echo over tonic, with a codec that passes bytes through and windows that never fill.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;

use anyhow::Result;
use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, stream};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status};
use tower::service_fn;

use crate::rpc::{Client, MAX_MESSAGE_BYTES};

const WINDOW_BYTES: u32 = 256 << 20;
const FRAME_BYTES: u32 = 1 << 20;

#[derive(Clone, Copy)]
struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, item: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.reserve(item.len());
        buffer.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

impl Client for Grpc<Channel> {
    type Payload = Bytes;

    async fn echo(&mut self, payload: Bytes) -> Result<Bytes> {
        self.ready().await?;
        let path = http::uri::PathAndQuery::from_static("/bench.Echo/Echo");
        Ok(self.unary(Request::new(payload), path, Raw).await?.into_inner())
    }
}

pub(crate) async fn connect(stream: TcpStream) -> Result<Grpc<Channel>> {
    let endpoint = Endpoint::from_shared(format!("http://{}", stream.peer_addr()?))?
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES);
    let mut stream = Some(TokioIo::new(stream));
    let only_once = move |_| ready(stream.take().ok_or(io::Error::other("the connection broke")));
    let channel = endpoint.connect_with_connector(service_fn(only_once)).await?;
    Ok(Grpc::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

pub(crate) async fn serve(stream: TcpStream) -> Result<()> {
    fn echo(request: Request<Bytes>) -> Ready<Result<Response<Bytes>, Status>> {
        ready(Ok(Response::new(request.into_inner())))
    }
    let service = service_fn(|request: http::Request<Body>| async {
        let mut grpc = tonic::server::Grpc::new(Raw).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok::<_, Infallible>(grpc.unary(service_fn(echo), request).await)
    });
    let connections = stream::iter([io::Result::Ok(stream)]).chain(stream::pending());
    let server = Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(1024);
    Ok(server.serve_with_incoming(service, connections).await?)
}
