//! Finds a worker's place in its group in the variables that a launcher has set.

mod hostlist;
mod store;
#[cfg(test)]
mod tests;
mod variables;

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use self::store::AgentStore;
use self::variables::Variables;
use super::description::Group;
use super::meeting_point::MeetingPoint;
use crate::kernel::address::Address;
use crate::kernel::error::{Error, Result};
use crate::kernel::runtime::{Runtime, deadline_after, until};

const LOOPBACK: &str = "127.0.0.1";

/// Where a job's port is chosen: under those that Linux and Kubernetes give out.
const JOB_PORTS: std::ops::Range<u16> = 20_000..30_000;

/// SLURM numbers a batch script and an interactive shell as steps too: from here up, or below zero.
const FIRST_SPECIAL_STEP: i64 = 0xffff_fff0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Launcher {
    Explicit,
    Torchrun,
    OpenMpi,
    Mpich,
    Slurm,
    Kubernetes,
    Kubeflow,
}

/// Each with its variables for rank and size. Launchers nest, and the innermost comes first.
const LAUNCHERS: [(Launcher, &str, &str); 7] = [
    (Launcher::Explicit, "GRADWIRE_RANK", "GRADWIRE_SIZE"),
    (Launcher::Torchrun, "RANK", "WORLD_SIZE"),
    (Launcher::OpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    (Launcher::Mpich, "PMI_RANK", "PMI_SIZE"),
    (Launcher::Slurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    (Launcher::Kubernetes, "JOB_COMPLETION_INDEX", "GRADWIRE_SIZE"),
    (Launcher::Kubeflow, "PET_NODE_RANK", "PET_NNODES"),
];

impl Group {
    /// The fixed group that this process's launcher describes. The first of these that is there counts:
    ///
    /// | launcher | rank | size | meets at |
    /// |---|---|---|---|
    /// | `gradwire run`, or you | `GRADWIRE_RANK` | `GRADWIRE_SIZE` | `GRADWIRE_ADDRESS` |
    /// | `torchrun --no-python` | `RANK` | `WORLD_SIZE` | a free port, published in torchrun's store |
    /// | Open MPI | `OMPI_COMM_WORLD_RANK` | `OMPI_COMM_WORLD_SIZE` | a port made from the job's id, if it has one host |
    /// | MPICH | `PMI_RANK` | `PMI_SIZE` | `GRADWIRE_ADDRESS` |
    /// | `srun` | `SLURM_PROCID` | `SLURM_STEP_NUM_TASKS` | the step's first host, at a port made from its id |
    /// | a Kubernetes indexed Job | `JOB_COMPLETION_INDEX` | `GRADWIRE_SIZE` | `GRADWIRE_ADDRESS` |
    /// | a Kubeflow TrainJob | `PET_NODE_RANK` | `PET_NNODES` | `PET_MASTER_ADDR`, `PET_MASTER_PORT` |
    ///
    /// Under any of them `GRADWIRE_ADDRESS`, or else `MASTER_ADDR` with `MASTER_PORT`, chooses the
    /// meeting point, and `GRADWIRE_GROUP` [names](Self::named) the group. The error names a
    /// variable that is missing, malformed or at odds with another.
    ///
    /// `GRADWIRE_ADDRESS` may list more addresses after commas. If the group is [made
    /// elastic](Self::into_elastic), ranks 1, 2 and so on listen at those, and all join [through](Self::seeds) them.
    pub fn from_env() -> Result<Self> {
        describe(&std::env::vars_os().collect())?.ok_or_else(|| {
            let ranks = LAUNCHERS.map(|(_, rank, _)| format!("`{rank}`")).join(", ");
            Error::invalid(format!(
                "no launcher started this process, since none of {ranks} gives it a rank: \
                 start it with `gradwire run`, `torchrun --no-python`, `mpirun` or `srun`"
            ))
        })
    }

    /// As [`from_env`](Self::from_env), but gives `None` if no launcher started this process as a
    /// rank, so that it can start its own workers. The only task of `srun --pty` is taken for a shell.
    pub fn try_from_env() -> Result<Option<Self>> {
        describe_unless_in_shell(&std::env::vars_os().collect())
    }
}

impl Group {
    /// Where the Python package says that a group meets, if `store` is the address of a store of torch's.
    #[doc(hidden)]
    pub async fn published_by_python(
        runtime: &Arc<dyn Runtime>,
        store: &Address,
    ) -> Option<Address> {
        // With this key the query is longer than a greeting, so a worker turns it away at once.
        let (key, host_at) = ("/gradwire/address-of-the-group".into(), store.clone());
        let store = AgentStore { store: store.clone(), key, host_at };
        let deadline = deadline_after(runtime.now(), Some(Duration::from_secs(1)));
        until(&**runtime, deadline, store.locate(runtime)).await?.ok()
    }
}

fn launcher(variables: &Variables) -> Option<(Launcher, &'static str, &'static str)> {
    LAUNCHERS.into_iter().find(|(launcher, rank, size)| {
        variables.has(rank)
            && match launcher {
                Launcher::Slurm => is_in_slurm_step(variables),
                // A TrainJob is an indexed Job too.
                Launcher::Kubernetes => variables.has(size) || !variables.has("PET_NODE_RANK"),
                _ => true,
            }
    })
}

fn describe_unless_in_shell(variables: &Variables) -> Result<Option<Group>> {
    let is_shell = |(launcher, _, size)| {
        matches!(launcher, Launcher::Slurm | Launcher::Mpich)
            && variables.has("SLURM_PTY_PORT")
            && matches!(variables.get(size), Ok(Some(1)))
    };
    if launcher(variables).is_some_and(is_shell) { Ok(None) } else { describe(variables) }
}

fn describe(variables: &Variables) -> Result<Option<Group>> {
    let Some((launcher, rank_name, size_name)) = launcher(variables) else {
        // A size without a rank is a launch that went wrong, and not a program run by itself.
        // torchrun's defaults, which Kubeflow sets, may be in anyone's environment.
        let half = LAUNCHERS.iter().find(|(launcher, rank, size)| {
            variables.has(size) && !variables.has(rank) && *launcher != Launcher::Kubeflow
        });
        return half.map_or(Ok(None), |(_, rank, size)| Err(variables::missing(rank, size)));
    };
    let rank: u32 = variables.required(rank_name, rank_name)?;
    let size: u32 = variables.required(size_name, rank_name)?;
    if let Some(stated) = variables.get::<u32>("GRADWIRE_SIZE")?.filter(|stated| *stated != size) {
        return Err(Error::invalid(format!(
            "`GRADWIRE_SIZE` is {stated}, but `{size_name}` is {size}"
        )));
    }
    if rank >= size {
        return Err(Error::invalid(format!(
            "`{rank_name}` is {rank}, but `{size_name}` is {size}: ranks count from 0"
        )));
    }
    let group = Place { variables, launcher, rank_name, rank, size }.group()?;
    Ok(Some(variables.get::<String>("GRADWIRE_GROUP")?.into_iter().fold(group, Group::named)))
}

fn is_in_slurm_step(variables: &Variables) -> bool {
    let step = variables.get::<i64>("SLURM_STEP_ID");
    let is_special = matches!(step, Ok(Some(..0 | FIRST_SPECIAL_STEP..)));
    variables.has("SLURM_STEP_NUM_TASKS") && !is_special
}

/// Where rank 0 listens, and in an elastic group the ranks after it.
struct Addresses(Address, Vec<Address>);

impl FromStr for Addresses {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (first, others) = text.split_once(',').map_or((text, None), |(a, b)| (a, Some(b)));
        let others = others.into_iter().flat_map(|others| others.split(','));
        let others = others.map(|other| other.trim().parse()).collect::<Result<_>>()?;
        Ok(Self(first.trim_end().parse()?, others))
    }
}

/// A rank and a size, for which the meeting point is yet to be found.
struct Place<'a> {
    variables: &'a Variables,
    launcher: Launcher,
    rank_name: &'a str,
    rank: u32,
    size: u32,
}

impl Place<'_> {
    fn group(&self) -> Result<Group> {
        let variables = self.variables;
        if let Some(Addresses(first, others)) = variables.get("GRADWIRE_ADDRESS")? {
            if others.iter().any(|other| matches!(other.host_and_port(), Some((_, 0)))) {
                let message = "`GRADWIRE_ADDRESS` lists port 0, where nobody could find a member";
                return Err(Error::invalid(message));
            }
            let own = self.rank.checked_sub(1).and_then(|place| others.get(place as usize));
            let (group, own_address) = (self.at_given(first, "GRADWIRE_ADDRESS")?, own.cloned());
            return Ok(Group { own_address, ..group.seeds(others) });
        }
        match self.launcher {
            Launcher::Torchrun if variables.is_true("TORCHELASTIC_USE_AGENT_STORE") => {
                self.by_agent_store()
            }
            _ if variables.has("MASTER_ADDR") => self.at_given(self.master()?, "MASTER_PORT"),
            Launcher::OpenMpi if self.equals("OMPI_COMM_WORLD_LOCAL_SIZE", self.size)? => {
                let job: String = variables.required("PMIX_NAMESPACE", self.rank_name)?;
                let name = format!("mpi-{job}");
                Ok(self.at(address(LOOPBACK, port_of(&name), "PMIX_NAMESPACE")?).named(name))
            }
            Launcher::Slurm => self.in_slurm_step(),
            Launcher::Kubernetes | Launcher::Kubeflow if variables.has("PET_MASTER_ADDR") => {
                let master = self.host_and_port("PET_MASTER_ADDR", "PET_MASTER_PORT")?;
                self.at_given(master, "PET_MASTER_PORT")
            }
            // `srun --mpi=pmi2` sets MPICH's variables too.
            Launcher::Mpich
                if self.equals("SLURM_PROCID", self.rank)?
                    && self.equals("SLURM_STEP_NUM_TASKS", self.size)? =>
            {
                self.in_slurm_step()
            }
            _ => Err(Error::invalid(format!(
                "`{}` is set, but not where to meet: set `GRADWIRE_ADDRESS` to rank 0's host and a free \
                 port, such as `node1:29500`, or set `MASTER_ADDR` and `MASTER_PORT`",
                self.rank_name
            ))),
        }
    }

    fn by_agent_store(&self) -> Result<Group> {
        let store = self.master()?;
        let run: String =
            self.variables.required("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE")?;
        // The store outlives restarts. Agents on several hosts each count those for themselves, so
        // there the key stays the same, and an address that is out of date is tried until it is replaced.
        let spans_hosts = !self.equals("LOCAL_WORLD_SIZE", self.size)?;
        let (host, key) = if !spans_hosts {
            let restarts: u32 = self.variables.get("TORCHELASTIC_RESTART_COUNT")?.unwrap_or(0);
            (LOOPBACK.to_owned(), format!("/gradwire/{run}/{restarts}"))
        } else {
            (self.variables.required("MASTER_ADDR", self.rank_name)?, format!("/gradwire/{run}"))
        };
        let host_at = address(&host, 0, "MASTER_ADDR")?;
        Ok(Group { spans_hosts, ..self.at(AgentStore { store, key, host_at }) })
    }

    fn in_slurm_step(&self) -> Result<Group> {
        let required = |name| self.variables.required::<String>(name, "SLURM_STEP_NUM_TASKS");
        let name = format!("slurm-{}.{}", required("SLURM_JOB_ID")?, required("SLURM_STEP_ID")?);
        let hosts = required("SLURM_STEP_NODELIST")?;
        let first = hostlist::first(&hosts).ok_or_else(|| {
            variables::malformed("SLURM_STEP_NODELIST", &hosts, "it lists no host")
        })?;
        let spans_hosts = !self.equals("SLURM_STEP_NUM_NODES", 1)?;
        let host = if spans_hosts { &first } else { LOOPBACK };
        let group = self.at(address(host, port_of(&name), "SLURM_STEP_NODELIST")?);
        Ok(Group { spans_hosts, ..group.named(name) })
    }

    fn master(&self) -> Result<Address> {
        self.host_and_port("MASTER_ADDR", "MASTER_PORT")
    }

    fn host_and_port(&self, host_name: &str, port_name: &str) -> Result<Address> {
        let host: String = self.variables.required(host_name, self.rank_name)?;
        address(&host, self.variables.required(port_name, host_name)?, host_name)
    }

    fn equals(&self, name: &str, number: u32) -> Result<bool> {
        Ok(self.variables.get(name)? == Some(number))
    }

    fn at_given(&self, address: Address, name: &str) -> Result<Group> {
        if self.size > 1 && matches!(address.host_and_port(), Some((_, 0))) {
            return Err(Error::invalid(format!(
                "`{name}` gives port 0, where nobody could find rank 0"
            )));
        }
        Ok(self.at(address))
    }

    fn at(&self, meeting: impl MeetingPoint) -> Group {
        Group::fixed(meeting, self.rank, self.size)
    }
}

/// `host`, which is from the variable `name`, may be an IPv6 address with or without its brackets.
fn address(host: &str, port: u16, name: &str) -> Result<Address> {
    let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
    let text = if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    text.parse().map_err(|_| variables::malformed(name, host, "it must be a host, with no port"))
}

/// The same on every machine and in every version, so it does not use the standard library's hash.
fn port_of(job: &str) -> u16 {
    let hash =
        job.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(257).wrapping_add(byte.into()));
    JOB_PORTS.start + (hash % JOB_PORTS.len() as u32) as u16
}
