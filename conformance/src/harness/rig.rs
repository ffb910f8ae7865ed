//! What a case gets: workers, processes, and a note of each for the checks at its end.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gradwire_core::link::{LinkAgent, Transport};
use gradwire_core::trace::Recorder;
use gradwire_core::{
    Address, Builder, Endpoint, Group, Result, RpcAgent, Runtime, Worker, join_all,
};
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

use super::counted::Counted;
use super::faults::Faults;
use super::logs::Logs;
use super::process::Line;
use super::seat::Noticeboard;
use super::tap::Tap;
use super::{Case, Counter, Orders, Outcome, Process, Seat};
use crate::subject::{Carrier, Place, Subject};

/// The file in the scratch directory that holds what a case has measured.
pub(crate) const REPORTS: &str = "reports";

pub(crate) struct Rig {
    subject: Subject,
    orders: Orders,
    parent: Line,
    faults: Option<Faults>,
    tap: Option<Tap>,
    labels: Counter,
    reserved_ports: Mutex<Vec<Socket>>,
    pub(super) logs: Logs,
    pub(super) runtime: Arc<Counted>,
    pub(super) workers: Mutex<Vec<Worker>>,
    pub(super) processes: Mutex<Vec<Process>>,
}

impl Rig {
    pub(super) fn new(subject: Subject, case: &Case, orders: Orders) -> Outcome<Self> {
        Ok(Self {
            parent: Line::to_parent()?,
            logs: Logs::install(case.log_level, case.traced),
            runtime: Arc::new(Counted::new(subject.start_runtime()?)),
            faults: case.faults.then(Faults::default),
            tap: case.tap.then(Tap::default),
            subject,
            orders,
            labels: Counter::new(),
            reserved_ports: Mutex::default(),
            workers: Mutex::default(),
            processes: Mutex::default(),
        })
    }

    /// A group in this process, named `a`, `b`, `c` and so on. `configure` sees them in that order.
    pub(crate) async fn workers<const N: usize>(
        &self,
        mut configure: impl FnMut(Builder) -> Builder,
    ) -> Outcome<[Worker; N]> {
        let workers = self.group(N as u32, |_, builder| configure(builder)).await?;
        Ok(workers.try_into().expect("there is one for each rank"))
    }

    /// The same for any `size`. `configure` is also given the rank.
    pub(crate) async fn group(
        &self,
        size: u32,
        mut configure: impl FnMut(u32, Builder) -> Builder,
    ) -> Outcome<Vec<Worker>> {
        let joins = self
            .many_seats(size)
            .into_iter()
            .map(|seat| self.start(configure(seat.rank, self.builder(&seat.name())), seat.group()));
        Ok(join_all(joins).await?)
    }

    /// The seats of a new group, for workers that start in different ways or processes.
    pub(crate) fn seats<const N: usize>(&self) -> [Seat; N] {
        let seats = self.many_seats(N as u32);
        std::array::from_fn(|rank| seats[rank].clone())
    }

    pub(crate) fn many_seats(&self, size: u32) -> Vec<Seat> {
        let host_at = self.subject.address(&self.endpoint());
        let meeting = Noticeboard { host_at, file: self.dir().join(self.label()) };
        let seat = |rank| Seat {
            rank,
            size: Some(size),
            is_elastic: false,
            part: String::new(),
            meeting: meeting.clone(),
        };
        (0..size).map(seat).collect()
    }

    /// Starts a worker in this process, in `seat`.
    pub(crate) async fn join(
        &self,
        seat: &Seat,
        configure: impl FnOnce(Builder) -> Builder,
    ) -> Outcome<Worker> {
        Ok(self.start(configure(self.builder(&seat.name())), seat.group()).await?)
    }

    /// Starts any worker, which is then checked and shut down when the case ends.
    pub(crate) async fn start(&self, builder: Builder, group: Group) -> Result<Worker> {
        let worker = builder.join(group).await?;
        self.workers.lock().push(worker.clone());
        Ok(worker)
    }

    /// A worker on the subject's runtime and backend, yet to be started.
    pub(crate) fn builder(&self, name: &str) -> Builder {
        let builder = Builder::new(name).runtime(self.runtime());
        let builder = self.silence_for_deaths().into_iter().fold(builder, Builder::silence_limit);
        let with_faults = |transport: Arc<dyn Transport>| match &self.faults {
            Some(faults) => Arc::new(faults.wrap(name, transport)),
            None => transport,
        };
        match (&self.subject.carrier, &self.tap) {
            (Carrier::Transport(make), None) => builder.transports([with_faults(make())]),
            (Carrier::Transport(make), Some(tap)) => {
                let agent = LinkAgent::with_transports(vec![with_faults(make())]);
                builder.agent(tap.wrap(Box::new(agent)))
            }
            (Carrier::Agent(make), None) => builder.boxed_agent(make()),
            (Carrier::Agent(make), Some(tap)) => builder.agent(tap.wrap(make())),
        }
    }

    /// The silence limit for a subject whose workers find a death in no other way.
    pub(crate) fn silence_for_deaths(&self) -> Option<Duration> {
        self.death_timeout().map(|_| Duration::from_secs(self.size(3, 10)))
    }

    pub(crate) fn death_timeout(&self) -> Option<Duration> {
        self.subject.death_timeout
    }

    pub(crate) fn place(&self) -> Place {
        self.subject.place
    }

    /// Runs the case's [process body](Case::with_process) in a new process. Call it from the case's own thread.
    pub(crate) fn process(&self, seat: &Seat) -> Outcome<Process> {
        let process =
            Process::start(&Orders { seat: Some(seat.clone()), ..self.orders.clone() }, |_| ())?;
        self.processes.lock().push(process.clone());
        Ok(process)
    }

    /// In such a process, the line to the case.
    pub(crate) fn parent(&self) -> &Line {
        &self.parent
    }

    pub(crate) fn runtime(&self) -> Arc<dyn Runtime> {
        self.runtime.clone()
    }

    pub(crate) fn transport(&self) -> Outcome<Arc<dyn Transport>> {
        match &self.subject.carrier {
            Carrier::Transport(make) => Ok(make()),
            Carrier::Agent(_) => Err("the case must say that it `needs_transport`".into()),
        }
    }

    pub(crate) fn agent(&self) -> Box<dyn RpcAgent> {
        match &self.subject.carrier {
            Carrier::Transport(make) => Box::new(LinkAgent::with_transports(vec![make()])),
            Carrier::Agent(make) => make(),
        }
    }

    pub(crate) fn faults(&self) -> &Faults {
        self.faults.as_ref().expect("the case must be declared `with_faults`")
    }

    pub(crate) fn tap(&self) -> &Tap {
        self.tap.as_ref().expect("the case must be declared `with_tap`")
    }

    /// A new place to listen: a path, a name, or port 0.
    pub(crate) fn endpoint(&self) -> Endpoint {
        self.subject.endpoint(self.dir(), &self.label())
    }

    /// An address that is known before anyone listens there, and that nothing else will be given.
    pub(crate) fn reserved_address(&self) -> Outcome<Address> {
        Ok(self.subject.address(&self.reserved_endpoint()?))
    }

    pub(crate) fn reserved_endpoint(&self) -> Outcome<Endpoint> {
        let mut endpoint = self.endpoint();
        if let Endpoint::Ip(address) = &mut endpoint {
            let socket = Socket::new(Domain::for_address(*address), Type::STREAM, None)?;
            if self.place() == Place::UdpPort {
                // A UDP port cannot be both held and used. So it is one that the kernel does not give
                // out, and holding the TCP port of that number keeps other cases off it.
                let port = |_| SocketAddr::new(address.ip(), fastrand::u16(10_000..20_000));
                let held = (0..1000).map(port).find(|it| socket.bind(&(*it).into()).is_ok());
                held.ok_or("no port is free")?;
            } else {
                // It does not listen, so a backend that also reuses addresses can.
                socket.set_reuse_address(true)?;
                socket.bind(&(*address).into())?;
            }
            *address = socket.local_addr()?.as_socket().ok_or("the socket has no port")?;
            self.reserved_ports.lock().push(socket);
        }
        Ok(endpoint)
    }

    fn label(&self) -> String {
        format!("{}-{}", std::process::id(), self.labels.add())
    }

    /// A scratch directory, which all the case's processes share.
    pub(crate) fn dir(&self) -> &Path {
        &self.orders.dir
    }

    /// `full` under `--full`, and otherwise `small`.
    pub(crate) fn size<T>(&self, small: T, full: T) -> T {
        if self.orders.full { full } else { small }
    }

    /// What this process has logged so far.
    pub(crate) fn logs(&self) -> String {
        self.logs.text()
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        self.logs.recorder.as_ref().expect("the case must be declared `traced`")
    }

    /// Has a measurement printed after the run. It is for people: cases do not assert times.
    pub(crate) fn report(&self, measured: impl Display) {
        let file = File::options().create(true).append(true).open(self.dir().join(REPORTS));
        (file.and_then(|mut file| file.write_all(format!("{measured}\n").as_bytes())))
            .expect("the scratch directory can be written");
    }
}
