//! Finds this process's place in the group, and starts the other ranks if no launcher has.

use std::env;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gradwire::{Address, Error, ErrorKind, Group, MeetingPoint, Runtime, async_trait};

use crate::Result;

/// Set for the ranks that rank 0 starts. It is listening by then, so they need not wait long for it.
const STARTED_BY_DRIVER: &str = "STARTED_BY_DRIVER";
const OWN_JOIN_TIMEOUT: Duration = Duration::from_secs(15);

/// The ranks that this process has started. They are killed if it has not waited for them.
#[derive(Default)]
pub(crate) struct Children(Arc<Mutex<Vec<Child>>>);

pub(crate) fn group(size: u32) -> Result<(Group, Children)> {
    let children = Children::default();
    let group = match Group::try_from_env()? {
        Some(group) if group.size() != Some(size) => {
            return Err(
                format!("this job needs {size} ranks, not {}", group.size().unwrap_or(0)).into()
            );
        }
        Some(group) if env::var_os(STARTED_BY_DRIVER).is_none() => group,
        Some(group) => group.join_timeout(OWN_JOIN_TIMEOUT),
        None => {
            Group::fixed(Starter(children.0.clone(), size), 0, size).join_timeout(OWN_JOIN_TIMEOUT)
        }
    };
    Ok((group, children))
}

/// Lets rank 0 take any free port, and starts the other ranks of a group of that size once it has one.
struct Starter(Arc<Mutex<Vec<Child>>>, u32);

#[async_trait]
impl MeetingPoint for Starter {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> gradwire::Result<Address> {
        "127.0.0.1:0".parse()
    }

    async fn announce(&self, _: &Arc<dyn Runtime>, address: &Address) -> gradwire::Result<()> {
        let failed = |error| Error::new(ErrorKind::Io, format!("cannot start a worker: {error}"));
        for rank in 1..self.1 {
            let mut command = Command::new(env::current_exe().map_err(failed)?);
            command.args(env::args_os().skip(1)).stdin(Stdio::null()).env(STARTED_BY_DRIVER, "1");
            command.env("GRADWIRE_RANK", rank.to_string()).env("GRADWIRE_SIZE", self.1.to_string());
            let child =
                command.env("GRADWIRE_ADDRESS", address.to_string()).spawn().map_err(failed)?;
            self.0.lock().expect("no holder panics").push(child);
        }
        Ok(())
    }
}

impl Children {
    /// Waits for them to exit. After a failure one may be frozen, so they get only a moment to report.
    pub(crate) fn wait(self, outcome: gradwire::Result<()>) -> Result<()> {
        let mut children = self.0.lock().expect("no holder panics");
        if let Err(error) = outcome {
            for _ in 0..200 {
                children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
                std::thread::sleep(Duration::from_millis(if children.is_empty() { 0 } else { 10 }));
            }
            return Err(error.into());
        }
        for (rank, child) in (1..).zip(children.iter_mut()) {
            let status = child.wait()?;
            if !status.success() {
                return Err(format!("rank {rank} ended with {status}").into());
            }
        }
        Ok(())
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in self.0.lock().iter_mut().flat_map(|children| children.iter_mut()) {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
