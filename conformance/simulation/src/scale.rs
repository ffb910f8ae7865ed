//! What the group's own operations cost as it grows, on a network where every message takes equally long.

use std::sync::Arc;
use std::time::Duration;

use gradwire_core::{Builder, Group, Result, Worker, join_all};
use parking_lot::Mutex;

use crate::executor::{Executor, Host};
use crate::network::Network;

const DELAY: Duration = Duration::from_millis(1);

/// The cost of one operation.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// How many one-way delays it took until the last worker was done, those of handshakes included.
    pub rounds: u32,
    /// How many bytes the busiest worker sent and received.
    pub bytes: usize,
}

/// Founds an elastic group of `size`, and measures each operation once, by name.
pub fn measure(size: u32) -> Result<Vec<(&'static str, Cost)>, String> {
    let executor = Executor::new(size.into());
    let network = Network::new(&executor, DELAY..=DELAY);
    let meter = Meter { executor: executor.clone(), network, size, costs: Mutex::default() };
    let meter = Arc::new(meter);
    let outcome = executor.run(Duration::from_secs(60), meter.clone().script());
    executor.drop_tasks();
    outcome?.map_err(|error| error.to_string())?;
    Ok(meter.costs.lock().clone())
}

struct Meter {
    executor: Executor,
    network: Network,
    size: u32,
    costs: Mutex<Vec<(&'static str, Cost)>>,
}

impl Meter {
    async fn script(self: Arc<Self>) -> Result<()> {
        let joins = Vec::from_iter((0..self.size).map(|rank| self.join(rank)));
        let mut workers = self.time("founding", join_all(joins)).await?;
        self.time("barrier", join_all(Vec::from_iter(workers.iter().map(|it| it.barrier(None)))))
            .await?;
        self.time("sync", join_all(Vec::from_iter(workers.iter().map(|it| it.sync(None))))).await?;
        workers.push(self.time("newcomer", self.join(self.size)).await?);

        let views = join_all(Vec::from_iter(workers.iter().map(Worker::view))).await?;
        drop(workers.remove(0));
        let next = workers.iter().zip(&views[1..]).map(async |(worker, view)| {
            view.ended().await;
            worker.view().await
        });
        self.time("death of rank 0", join_all(Vec::from_iter(next))).await.map(drop)
    }

    async fn join(&self, rank: u32) -> Result<Worker> {
        let builder = Builder::new(format!("w{rank}"))
            .runtime(self.executor.runtime(rank as Host))
            .transport(self.network.transport(rank as Host))
            // No heartbeat falls into a run.
            .silence_limit(Duration::from_secs(3600))
            .polling(Duration::ZERO);
        builder.join(Group::elastic("sim://meeting", rank, self.size)).await
    }

    async fn time<T>(
        &self,
        what: &'static str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let start = self.executor.elapsed();
        let output = work.await?;
        let rounds = (self.executor.elapsed() - start).div_duration_f32(DELAY).round() as u32;
        // The last answers are still on their way.
        self.executor.sleep(100 * DELAY).await;
        self.costs.lock().push((what, Cost { rounds, bytes: self.network.take_most_traffic() }));
        Ok(output)
    }
}
