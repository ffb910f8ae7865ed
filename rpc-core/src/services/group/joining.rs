//! Starting the agent, and coming to the meeting point.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};

use super::agreement::message::Member;
use super::description::{Group, Membership};
use super::host::{self, Application, JOIN};
use super::suspicion::Pauses;
use super::{GroupState, rejoining};
use crate::kernel::address::{Address, Endpoint};
use crate::kernel::agent::{AgentConfig, RequestCallback};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, WorkerInfo};
use crate::kernel::runtime::{Backoff, deadline_after, until};
use crate::services::calls::destination::Destination;
use crate::services::extension::CallForm;

/// How long past its timeout an applicant waits for the host to say who is missing.
const VERDICT_GRACE: Duration = Duration::from_secs(2);

/// Joins the group that is described. `config.interface` is filled in here, from the way to the meeting point.
pub(crate) async fn join(
    group: &Arc<GroupState>,
    description: &Group,
    mut config: AgentConfig,
    callback: Arc<dyn RequestCallback>,
) -> Result<()> {
    let deadline = deadline_after(group.runtime().now(), Some(description.join_timeout));
    let is_elastic = matches!(description.membership, Membership::Elastic { .. });
    if description.rank == 0 || description.is_founder.is_some() || is_elastic {
        group.host.admit();
    }
    if let Membership::Fixed { size } | Membership::Elastic { size } = description.membership {
        // All members may dial one at once, and must not crowd each other out.
        config.limits.handshakes = config.limits.handshakes.max(size as usize);
    }
    let (silence_limit, turn) = (config.silence_limit, AtomicUsize::new(0));
    let joining =
        Joining { group, description, is_elastic, callback, deadline, silence_limit, turn };
    let outcome = if description.is_founder.unwrap_or(description.rank == 0) {
        joining.host(config).await
    } else {
        joining.apply(config).await
    };
    if outcome.is_ok() && is_elastic {
        rejoining::keep_inviting(group, description.meeting.clone());
    }
    if let Err(error) = &outcome {
        group.end_waits(Some(error));
        group.agent.leave(Some(error.clone())).await;
    }
    outcome
}

struct Joining<'a> {
    group: &'a Arc<GroupState>,
    description: &'a Group,
    is_elastic: bool,
    callback: Arc<dyn RequestCallback>,
    deadline: Option<Instant>,
    silence_limit: Duration,
    /// Which of the addresses to try next.
    turn: AtomicUsize,
}

impl Joining<'_> {
    async fn host(&self, mut config: AgentConfig) -> Result<()> {
        let (meeting, runtime) = (&self.description.meeting, &self.group.tasks.runtime);
        self.listen_at(self.persist(|| meeting.host_at(runtime)).await?, &mut config).await?;
        let own = self.start_agent(config).await?;
        if let Some(bound) = own.contact.addresses.first() {
            self.persist(|| meeting.announce(runtime, bound)).await?;
        }
        if self.is_elastic {
            let through = &self.description.through;
            return rejoining::found_or_rejoin(self.group, own, through, self.deadline).await;
        }
        host::found(self.group, own, self.deadline).await
    }

    async fn listen_at(&self, mut address: Address, config: &mut AgentConfig) -> Result<()> {
        // An address that the user gave for the same transport chooses the interface, not the port.
        let same_transport = |other: &mut Address| {
            let schemes = other.scheme().zip(address.scheme());
            other.host_and_port().is_some()
                && address.host_and_port().is_some()
                && schemes.is_none_or(|(a, b)| a == b)
        };
        let chosen = config.listen.extract_if(.., same_transport).next();
        if let Some((host, _)) = chosen.as_ref().and_then(Address::host_and_port) {
            address = address.on_host(host);
        }
        if let Endpoint::Ip(bound) = self.persist(|| address.resolve(self.group.runtime())).await? {
            config.interface = bound.ip();
        }
        config.listen.insert(0, address);
        Ok(())
    }

    async fn apply(&self, mut config: AgentConfig) -> Result<()> {
        let (meeting, runtime) = (&self.description.meeting, &self.group.tasks.runtime);
        if let Some(own) = self.description.own_address.clone().filter(|_| self.is_elastic) {
            self.listen_at(own, &mut config).await?;
        } else {
            let locate =
                || async { interface_towards(&self.locate().await?.resolve(&**runtime).await?) };
            config.interface = self.persist(locate).await?;
        }
        let own = self.start_agent(config).await?;
        self.turn.store(0, Ordering::Relaxed);
        let cut_off = self.deadline.map(|deadline| deadline + VERDICT_GRACE);
        let attempts = pin!(self.persist_until(cut_off, || self.attempt(&own)));
        // The welcome need not come from the one that was asked.
        select(pin!(self.group.joined()), attempts).await.factor_first().0?;
        // An address with a port serves newcomers on other hosts too.
        let own = own.contact.addresses.iter().min_by_key(|own| own.host_and_port().is_none());
        if let Some(own) = own.filter(|_| self.description.is_founder.is_some()) {
            self.persist(|| meeting.announce(runtime, own)).await?;
        }
        Ok(())
    }

    /// The meeting point, and in an elastic group each of the other addresses in turn.
    async fn locate(&self) -> Result<Address> {
        let others = if self.is_elastic { &self.description.through[..] } else { &[] };
        match (self.turn.fetch_add(1, Ordering::Relaxed) % (others.len() + 1)).checked_sub(1) {
            Some(other) => Ok(others[other].clone()),
            None => self.description.meeting.locate(&self.group.tasks.runtime).await,
        }
    }

    async fn attempt(&self, own: &Member) -> Result<()> {
        let group = self.group;
        let introduction = async { group.agent.introduce(&self.locate().await?).await };
        let unanswered =
            || Err(Error::new(ErrorKind::Connection, "the meeting point does not answer"));
        let introduced = until(group.runtime(), self.deadline, introduction).await;
        let host = introduced.unwrap_or_else(unanswered)?.worker;
        apply_to(group, &host, own, self.deadline).await?;
        // In a changing group, the member that was to send the welcome may have died.
        let patience = group.membership.changes().then_some(self.silence_limit);
        let host = [group.peers.get_or_insert(&host)];
        let deadline = deadline_after(group.runtime().now(), patience);
        let gone = pin!(until(group.runtime(), deadline, group.peers.first_gone(&host)));
        match select(pin!(group.joined()), gone).await {
            Either::Left((joined, _)) => joined,
            Either::Right((Some(error), _)) => Err(error),
            Either::Right((None, _)) => Err(Error::new(ErrorKind::Connection, "no welcome came")),
        }
    }

    async fn start_agent(&self, config: AgentConfig) -> Result<Member> {
        let (group, runtime) = (self.group, &self.group.tasks.runtime);
        if self.is_elastic {
            *group.changes.pauses.lock() = Some(Pauses::start(runtime, self.silence_limit)?);
        }
        let addresses = group.agent.start(config, self.callback.clone()).await?;
        let process = self.is_elastic.then(|| runtime.process()).flatten();
        Ok(Member { contact: Contact::new(group.info.clone(), addresses), process })
    }

    async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        self.persist_until(self.deadline, attempt).await
    }

    /// Tries until something other than a connection fails, or the join timeout ends. An attempt
    /// that is under way is abandoned at `cut_off`.
    async fn persist_until<T, F: Future<Output = Result<T>>>(
        &self,
        cut_off: Option<Instant>,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let runtime = self.group.runtime();
        let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(200));
        // It is kept, since a host that gives up over it then only refuses connections.
        let mut shortage = None;
        loop {
            let cause = match until(runtime, cut_off, attempt()).await {
                Some(Err(error)) if error.kind() == ErrorKind::Connection => error.to_string(),
                Some(Err(error)) if error.kind() == ErrorKind::Overloaded => {
                    shortage.insert(error.to_string()).clone()
                }
                Some(outcome) => return outcome,
                None => "there is no answer".to_owned(),
            };
            until(runtime, self.deadline, backoff.pause(runtime)).await;
            if self.deadline.is_some_and(|deadline| runtime.now() >= deadline) {
                let earlier = shortage.filter(|earlier| *earlier != cause);
                let earlier = earlier.map(|text| format!("; earlier, {text}")).unwrap_or_default();
                let host = self.description.is_founder.map_or("rank 0, its host", |_| "its host");
                let message =
                    format!("timed out waiting for the group: missing is {host}: {cause}{earlier}");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
        }
    }
}

/// Asks `host` to let this worker in. The welcome may come before the answer or after it.
pub(super) async fn apply_to(
    group: &Arc<GroupState>,
    host: &WorkerInfo,
    own: &Member,
    deadline: Option<Instant>,
) -> Result<()> {
    if *host == group.info {
        return Err(Error::new(ErrorKind::Connection, "no other member answers"));
    }
    group.peers.get_or_insert(host);
    let now = group.runtime().now();
    let time_left = deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(now));
    let application = Application { member: own.clone(), membership: group.membership, time_left };
    let verdict = group.calls.call(host.without_timeout(), JOIN, &application, CallForm::Future);
    match verdict.await {
        // A host that is stopping may be about to give its address to the next group's.
        Err(error) if error.kind() == ErrorKind::NotRunning => {
            Err(Error::new(ErrorKind::Connection, error.to_string()))
        }
        verdict => verdict,
    }
}

/// This machine's address on the route to `meeting`, which peers can reach whatever its name resolves to.
fn interface_towards(meeting: &Endpoint) -> Result<IpAddr> {
    let Endpoint::Ip(meeting) = meeting else { return Ok(Ipv4Addr::LOCALHOST.into()) };
    let (loopback, any): (IpAddr, IpAddr) = match meeting {
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST.into(), Ipv4Addr::UNSPECIFIED.into()),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST.into(), Ipv6Addr::UNSPECIFIED.into()),
    };
    if meeting.ip().is_loopback() || meeting.ip().is_unspecified() {
        return Ok(loopback);
    }
    // Connecting a UDP socket only consults the routing table. Nothing is sent.
    let route = UdpSocket::bind((any, 0))
        .and_then(|socket| socket.connect(meeting).and(socket.local_addr()));
    let no_route =
        |error| Error::new(ErrorKind::Connection, format!("no route to {meeting}: {error}"));
    route.map(|local| local.ip()).map_err(no_route)
}
