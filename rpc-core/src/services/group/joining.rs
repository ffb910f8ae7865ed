//! Starting the agent, and coming to the meeting point.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};

use super::agreement::message::Member;
use super::description::{Group, Membership};
use super::host::{self, Application, JOIN};
use super::listening::{Resolved, take_address};
use super::progress::{Obstacle, Progress};
use super::suspicion::Pauses;
use super::{GroupState, rejoining};
use crate::kernel::address::Address;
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
    let progress = Progress::default();
    let joining = Joining {
        group,
        description,
        is_elastic,
        callback,
        deadline,
        silence_limit,
        turn,
        progress: &progress,
    };
    let steps = pin!(async {
        if description.is_host() { joining.host(config).await } else { joining.apply(config).await }
    });
    let Either::Left((outcome, _)) = select(steps, pin!(progress.report(group))).await;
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
    progress: &'a Progress,
}

impl Joining<'_> {
    async fn host(&self, mut config: AgentConfig) -> Result<()> {
        let (meeting, runtime) = (&self.description.meeting, &self.group.tasks.runtime);
        self.listen_at(self.persist(|| meeting.host_at(runtime)).await?, &mut config).await?;
        let own = self.start_agent(config).await?;
        if let Some(bound) = own.contact.addresses.first() {
            self.persist(|| meeting.announce(runtime, bound)).await?;
        }
        self.progress.note(Obstacle::Gathering(self.group.info.clone()));
        if self.is_elastic {
            let through = &self.description.through;
            return rejoining::found_or_rejoin(self.group, own, through, self.deadline).await;
        }
        host::found(self.group, own, self.deadline).await
    }

    /// Has the worker listen where others look for it.
    async fn listen_at(&self, known_as: Address, config: &mut AgentConfig) -> Result<()> {
        let (address, runtime) = (take_address(known_as, config), self.group.runtime());
        let mut own = self.persist_alone(|| Resolved::own(address.clone(), runtime)).await?;
        self.widen(&mut own, config);
        config.interface = own.interface().unwrap_or(config.interface);
        config.listen.insert(0, own.into_address());
        Ok(())
    }

    /// Has the worker listen on the way to the meeting point, or where it has been told to.
    async fn listen_nearby(&self, config: &mut AgentConfig) -> Result<()> {
        let runtime = self.group.runtime();
        let locate = || async {
            let meeting = Resolved::new(self.locate().await?, runtime).await?;
            Ok((meeting.interface_towards()?, meeting))
        };
        let (interface, mut meeting) = self.persist(locate).await?;
        config.interface = interface;
        let mut is_everywhere = true;
        if let Some(told) = config.listen.iter().position(|it| it.host_and_port().is_some()) {
            let address = config.listen[told].clone();
            let mut own = self.persist_alone(|| Resolved::own(address.clone(), runtime)).await?;
            is_everywhere = own.interface().is_some_and(|ip| ip.is_unspecified());
            self.widen(&mut own, config);
            config.listen[told] = own.into_address();
        }
        if is_everywhere && self.widen(&mut meeting, config) {
            config.interface = meeting.interface().unwrap_or(interface);
        }
        Ok(())
    }

    /// Says whether it has. A job without a key is taken to have one machine, unless it is known not to.
    fn widen(&self, address: &mut Resolved, config: &mut AgentConfig) -> bool {
        let Some(name) = address.name_for_loopback() else { return false };
        let may = config.key.is_some() || config.allow_strangers || self.description.spans_hosts;
        if may {
            address.widen(config);
        } else {
            *self.progress.hint.lock() = Some(format!(
                "`{name}` means loopback here, and other machines are let in only if `GRADWIRE_KEY` is set"
            ));
        }
        may
    }

    async fn apply(&self, mut config: AgentConfig) -> Result<()> {
        let (meeting, runtime) = (&self.description.meeting, &self.group.tasks.runtime);
        match self.description.own_address.clone().filter(|_| self.is_elastic) {
            _ if config.dial_only => {}
            Some(own) => self.listen_at(own, &mut config).await?,
            None => self.listen_nearby(&mut config).await?,
        }
        let own = self.start_agent(config).await?;
        self.turn.store(0, Ordering::Relaxed);
        let cut_off = self.deadline.map(|deadline| deadline + VERDICT_GRACE);
        let attempts = pin!(self.persist_until(cut_off, true, || self.attempt(&own)));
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
        self.progress.note(Obstacle::Gathering(host.clone()));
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
        let dial_only = config.dial_only;
        let addresses = group.agent.start(config, self.callback.clone()).await?;
        let process = self.is_elastic.then(|| runtime.process()).flatten();
        let dial_only = dial_only && addresses.is_empty();
        let contact = Contact { dial_only, ..Contact::new(group.info.clone(), addresses) };
        Ok(Member { contact, process })
    }

    async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        self.persist_until(self.deadline, !self.description.is_host(), attempt).await
    }

    /// The same for a step in which the host has no part.
    async fn persist_alone<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        self.persist_until(self.deadline, false, attempt).await
    }

    /// Tries until something other than a connection fails, or the join timeout ends. An attempt
    /// that is under way is abandoned at `cut_off`.
    async fn persist_until<T, F: Future<Output = Result<T>>>(
        &self,
        cut_off: Option<Instant>,
        needs_host: bool,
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
            let host = self.description.is_founder.map_or("rank 0, its host", |_| "its host");
            let obstacle = match needs_host {
                true => format!("missing is {host}: {cause}"),
                false => cause.clone(),
            };
            self.progress.note(Obstacle::Described(obstacle.clone()));
            until(runtime, self.deadline, backoff.pause(runtime)).await;
            if self.deadline.is_some_and(|deadline| runtime.now() >= deadline) {
                let earlier = shortage.filter(|earlier| *earlier != cause);
                let earlier = earlier.map(|text| format!("; earlier, {text}")).unwrap_or_default();
                let message = format!("timed out waiting for the group: {obstacle}{earlier}");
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
