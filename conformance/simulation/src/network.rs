//! A transport in memory that delays, splits and loses bytes as it is told.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use gradwire_core::link::{Connection, Listener, Transport};
use gradwire_core::{Endpoint, Runtime, async_trait};
use parking_lot::Mutex;

use crate::executor::{Executor, Host};

/// How many bytes may be on their way in one direction.
const CAPACITY: usize = 96 << 10;

#[derive(Clone)]
pub(crate) struct Network {
    executor: Executor,
    state: Arc<Mutex<State>>,
}

struct State {
    rng: Rng,
    delays: RangeInclusive<Duration>,
    listeners: BTreeMap<String, Backlog>,
    wires: Vec<Weak<Mutex<Wire>>>,
    partitioned_until: BTreeMap<[Host; 2], Duration>,
    refusing_until: BTreeMap<[Host; 2], Duration>,
    /// How many bytes each host has sent and been sent.
    traffic: BTreeMap<Host, usize>,
}

struct Backlog {
    host: Host,
    arrived: VecDeque<End>,
    acceptor: Option<Waker>,
}

struct Wire {
    hosts: [Host; 2],
    /// By the side that receives.
    directions: [Direction; 2],
}

#[derive(Default)]
struct Direction {
    /// Bytes, and when they arrive.
    segments: VecDeque<(Duration, Vec<u8>)>,
    /// When the receiver finds that nothing more will come. Whatever is sent meanwhile is lost.
    ends_at: Option<Duration>,
    receiver: Option<Waker>,
    sender: Option<Waker>,
}

impl Direction {
    fn end(&mut self, time: Duration) {
        self.ends_at.get_or_insert(time);
        self.receiver.take().into_iter().chain(self.sender.take()).for_each(Waker::wake);
    }
}

impl Network {
    pub(crate) fn new(executor: &Executor, delays: RangeInclusive<Duration>) -> Self {
        let (listeners, wires, partitioned_until, refusing_until, traffic) = Default::default();
        let rng = executor.rng();
        let state =
            State { rng, delays, listeners, wires, partitioned_until, refusing_until, traffic };
        Self { executor: executor.clone(), state: Arc::new(Mutex::new(state)) }
    }

    pub(crate) fn transport(&self, host: Host) -> Simulated {
        Simulated(self.clone(), host)
    }

    /// Holds up all that is sent between two hosts for a while, and closes nothing.
    pub(crate) fn partition(&self, mut hosts: [Host; 2], duration: Duration) {
        hosts.sort_unstable();
        tracing::info!(?hosts, ?duration, "partition");
        self.state.lock().partitioned_until.insert(hosts, self.executor.elapsed() + duration);
    }

    /// Resets the connections between two hosts and refuses new ones for a while, as a firewall may.
    pub(crate) fn refuse(&self, mut hosts: [Host; 2], duration: Duration) {
        hosts.sort_unstable();
        let now = self.executor.elapsed();
        tracing::info!(?hosts, ?duration, "refuse");
        self.state.lock().refusing_until.insert(hosts, now + duration);
        for wire in self.wires() {
            let wire = &mut *wire.lock();
            if wire.hosts == hosts || wire.hosts == [hosts[1], hosts[0]] {
                for direction in &mut wire.directions {
                    direction.segments.clear();
                    direction.end(now);
                }
            }
        }
    }

    /// The most bytes that any host has sent and been sent since this was last asked.
    pub(crate) fn take_most_traffic(&self) -> usize {
        std::mem::take(&mut self.state.lock().traffic).into_values().max().unwrap_or(0)
    }

    fn wires(&self) -> Vec<Arc<Mutex<Wire>>> {
        self.state.lock().wires.iter().filter_map(Weak::upgrade).collect()
    }

    /// Breaks one connection. Some of what was on its way still arrives, and each end notices in its own time.
    pub(crate) fn break_any(&self, rng: &mut Rng) {
        let Some(wire) = rng.choice(self.wires()) else { return };
        tracing::info!(hosts = ?wire.lock().hosts, "break");
        for direction in &mut wire.lock().directions {
            direction.segments.truncate(rng.usize(..=direction.segments.len()));
            direction.end(self.executor.elapsed() + Duration::from_micros(rng.u64(..30_000)));
        }
    }

    /// When something that is sent now arrives.
    fn arrival(&self, mut hosts: [Host; 2]) -> Duration {
        hosts.sort_unstable();
        let (now, mut state) = (self.executor.elapsed(), self.state.lock());
        // Most delays are short and a few are long, which is what reorders traffic between links.
        let (shortest, longest) = state.delays.clone().into_inner();
        let delay = shortest + (longest - shortest).mul_f64(state.rng.f64().powi(6));
        state.partitioned_until.get(&hosts).map_or(now, |until| now.max(*until)) + delay
    }

    /// Mostly all of `length`, and sometimes less.
    fn some_of(&self, length: usize) -> usize {
        let rng = &mut self.state.lock().rng;
        if rng.u8(..8) == 0 { rng.usize(1..=length) } else { length }
    }
}

pub(crate) struct Simulated(Network, Host);

fn name_of(endpoint: &Endpoint) -> io::Result<&String> {
    match endpoint {
        Endpoint::Local(name) => Ok(name),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}

#[async_trait]
impl Transport for Simulated {
    fn scheme(&self) -> &str {
        "sim"
    }

    fn default_endpoint(&self, _: IpAddr, unique: u64) -> Endpoint {
        Endpoint::Local(format!("{unique:016x}"))
    }

    async fn listen(&self, _: &Arc<dyn Runtime>, at: &Endpoint) -> io::Result<Box<dyn Listener>> {
        let (name, listeners) = (name_of(at)?, &mut self.0.state.lock().listeners);
        if listeners.contains_key(name) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        listeners.insert(
            name.clone(),
            Backlog { host: self.1, arrived: VecDeque::new(), acceptor: None },
        );
        Ok(Box::new(Listening(self.0.clone(), name.clone())))
    }

    async fn connect(
        &self,
        _: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        let (network, name) = (&self.0, name_of(to)?);
        let (now, state) = (network.executor.elapsed(), &mut *network.state.lock());
        let backlog = state.listeners.get_mut(name).ok_or(io::ErrorKind::ConnectionRefused)?;
        let hosts = [self.1, backlog.host];
        let pair = [self.1.min(backlog.host), self.1.max(backlog.host)];
        if state.refusing_until.get(&pair).is_some_and(|until| *until > now) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let wire = Arc::new(Mutex::new(Wire { hosts, directions: Default::default() }));
        let [near, far] =
            [0, 1].map(|side| End { network: network.clone(), wire: wire.clone(), side });
        backlog.arrived.push_back(far);
        backlog.acceptor.take().into_iter().for_each(Waker::wake);
        state.wires.push(Arc::downgrade(&wire));
        Ok(Box::new(near))
    }
}

struct Listening(Network, String);

impl Listener for Listening {
    fn endpoint(&self) -> Endpoint {
        Endpoint::Local(self.1.clone())
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        let mut state = self.0.state.lock();
        let backlog = state.listeners.get_mut(&self.1).ok_or(io::ErrorKind::NotConnected)?;
        backlog.acceptor = Some(cx.waker().clone());
        backlog.arrived.pop_front().map_or(Poll::Pending, |end| Poll::Ready(Ok(Box::new(end))))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let backlog = self.0.state.lock().listeners.remove(&self.1);
        drop(backlog);
    }
}

struct End {
    network: Network,
    wire: Arc<Mutex<Wire>>,
    side: usize,
}

impl Connection for End {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut wire = self.wire.lock();
        let (hosts, outgoing) = (wire.hosts, &mut wire.directions[1 - self.side]);
        let offered: usize = bytes.iter().map(|slice| slice.len()).sum();
        if outgoing.ends_at.is_some() {
            return Poll::Ready(Ok(offered));
        }
        let room = CAPACITY - outgoing.segments.iter().map(|(_, bytes)| bytes.len()).sum::<usize>();
        if room == 0 {
            outgoing.sender = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let (taken, mut segment) = (self.network.some_of(offered.min(room)), Vec::new());
        for slice in bytes {
            segment.extend_from_slice(&slice[..slice.len().min(taken - segment.len())]);
        }
        for host in hosts {
            *self.network.state.lock().traffic.entry(host).or_default() += taken;
        }
        outgoing.segments.push_back((self.network.arrival(hosts), segment));
        outgoing.receiver.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(taken))
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let (executor, incoming) =
            (&self.network.executor, &mut self.wire.lock().directions[self.side]);
        let next = incoming.segments.front().map(|(arrival, _)| *arrival).or(incoming.ends_at);
        if next.is_none_or(|time| time > executor.elapsed()) {
            incoming.receiver = Some(cx.waker().clone());
            next.inspect(|time| executor.wake_at(*time, cx.waker()));
            return Poll::Pending;
        }
        let Some((_, segment)) = incoming.segments.front_mut() else { return Poll::Ready(Ok(0)) };
        let taken = self.network.some_of(segment.len().min(into.len()));
        into[..taken].copy_from_slice(&segment[..taken]);
        segment.drain(..taken);
        incoming.segments.pop_front_if(|(_, segment)| segment.is_empty());
        incoming.sender.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(taken))
    }

    fn poll_close(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut wire = self.wire.lock();
        let arrival = self.network.arrival(wire.hosts);
        wire.directions[1 - self.side].end(arrival);
        Poll::Ready(Ok(()))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let mut wire = self.wire.lock();
        let arrival = self.network.arrival(wire.hosts);
        wire.directions.iter_mut().for_each(|direction| direction.end(arrival));
    }
}
