//! Publishes rank 0's address in the key-value store of torchrun's agent, which holds `MASTER_PORT`.
//!
//! A query is a one-byte opcode and its arguments. Integers are little-endian, and a string is a
//! `u64` length and that many bytes.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::sync::Arc;

use async_trait::async_trait;

use crate::kernel::address::{Address, Endpoint};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::runtime::Runtime;
use crate::link::{Connection, SocketConnection};
use crate::services::group::meeting_point::MeetingPoint;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;
const MAGIC: u32 = 0x3C85_F7CE;
const MAX_VALUE_BYTES: u64 = 4096;

pub(super) struct AgentStore {
    pub(super) store: Address,
    pub(super) key: String,
    pub(super) host_at: Address,
}

#[async_trait]
impl MeetingPoint for AgentStore {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        Ok(self.host_at.clone())
    }

    async fn announce(&self, runtime: &Arc<dyn Runtime>, address: &Address) -> Result<()> {
        tracing::info!(%address, "the group meets here");
        self.exchange(runtime, Some(address)).await.map(drop)
    }

    async fn locate(&self, runtime: &Arc<dyn Runtime>) -> Result<Address> {
        self.exchange(runtime, None).await
    }
}

impl AgentStore {
    /// Sets the key if there is an `address`, waits until it is set, and reads it.
    async fn exchange(
        &self,
        runtime: &Arc<dyn Runtime>,
        address: Option<&Address>,
    ) -> Result<Address> {
        let Endpoint::Ip(store) = self.store.resolve(&**runtime).await? else {
            return Err(Error::invalid("`MASTER_ADDR` must be a host"));
        };
        let key = string(&self.key);
        let set = address.map(|address| [&[SET], &key[..], &string(&address.to_string())].concat());
        let opening = [&[VALIDATE][..], &MAGIC.to_le_bytes(), &set.unwrap_or_default()].concat();
        let talk = async {
            let mut socket = SocketConnection::connect(runtime, &store.into(), |_| Ok(())).await?;
            send(&mut socket, &[&opening[..], &[WAIT], &1u64.to_le_bytes(), &key].concat()).await?;
            let mut status = [0];
            receive(&mut socket, &mut status).await?;
            if status != [0] {
                return Err(foreign("its answer is not a store's"));
            }
            send(&mut socket, &[&[GET], &key[..]].concat()).await?;
            let mut length = [0; 8];
            receive(&mut socket, &mut length).await?;
            let length @ ..=MAX_VALUE_BYTES = u64::from_le_bytes(length) else {
                return Err(foreign("its answer is too long"));
            };
            let mut value = vec![0; length as usize];
            receive(&mut socket, &mut value).await?;
            String::from_utf8_lossy(&value).parse().map_err(|error: Error| foreign(error.message()))
        };
        talk.await.map_err(|cause| {
            let is_final = cause.kind() == io::ErrorKind::InvalidData;
            let kind = if is_final { ErrorKind::Invalid } else { ErrorKind::Connection };
            let store = &self.store;
            Error::new(
                kind,
                format!("torchrun's store at {store} (`MASTER_ADDR`, `MASTER_PORT`): {cause}"),
            )
        })
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn foreign(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

async fn send(socket: &mut SocketConnection, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[poll_fn(|cx| socket.poll_send(cx, &[IoSlice::new(bytes)])).await?..];
    }
    Ok(())
}

async fn receive(socket: &mut SocketConnection, into: &mut [u8]) -> io::Result<()> {
    let mut filled = 0;
    while filled < into.len() {
        match poll_fn(|cx| socket.poll_recv(cx, &mut into[filled..])).await? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(())
}
