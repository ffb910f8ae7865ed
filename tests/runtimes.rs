//! Workers on different runtimes in one group, driven by a program that has no runtime of its own.

#![cfg(all(feature = "tcp", any(feature = "tokio", feature = "async-std", feature = "smol")))]

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use gradwire::{
    Builder, Failure, Group, LocalMeeting, RRef, RemoteFn, Runtime, Worker, block_on, join_all,
};
use gradwire_tcp::Tcp;

/// Passes the text round the ranks that many times, and each adds its name.
const SIGN: RemoteFn<(String, u32), String> = RemoteFn::new("sign");
const LENGTH: RemoteFn<RRef<String>, usize> = RemoteFn::new("length");

fn worker(name: &str, runtime: Arc<dyn Runtime>) -> Builder {
    (Builder::new(name).runtime(runtime).transport(Tcp::new()))
        .serve(SIGN, |cx, (text, hops)| async move {
            let (me, size) = (cx.worker().info(), cx.worker().roster().len() as u32);
            let text = format!("{text} {}", me.name());
            match hops {
                0 => Ok(text),
                _ => Ok(cx.worker().call((me.rank() + 1) % size, SIGN, (text, hops - 1)).await?),
            }
        })
        .serve_blocking(LENGTH, |_, text| Ok(text.fetch().wait()?.len()))
}

async fn form(builders: Vec<Builder>) -> gradwire::Result<Vec<Worker>> {
    let (meeting, size) = (LocalMeeting::new(), builders.len() as u32);
    let seats = builders.into_iter().zip(0..);
    join_all(seats.map(|(builder, rank)| builder.join(Group::fixed(meeting.clone(), rank, size))))
        .await
}

fn in_time(test: fn() -> Result<(), Failure>) -> Result<(), Failure> {
    let (done, outcome) = mpsc::channel();
    thread::spawn(move || done.send(test()));
    outcome.recv_timeout(Duration::from_secs(60))?
}

#[test]
fn plain_threads_make_blocking_calls_across_all_runtimes() -> Result<(), Failure> {
    in_time(|| {
        let two_of_each = ["1", "2"].into_iter().flat_map(|n| {
            [
                #[cfg(feature = "tokio")]
                worker(&format!("tokio{n}"), Arc::new(gradwire::runtime::Tokio::new().unwrap())),
                #[cfg(feature = "async-std")]
                worker(&format!("async-std{n}"), Arc::new(gradwire::runtime::AsyncStd::new())),
                #[cfg(feature = "smol")]
                worker(&format!("smol{n}"), Arc::new(gradwire::runtime::Smol::new())),
            ]
        });
        let workers = block_on(form(two_of_each.collect()))?;
        let everyone: String =
            workers.iter().map(|one| format!(" {}", one.info().name())).collect();
        let lap = (String::new(), workers.len() as u32 - 1);
        for caller in &workers {
            assert_eq!(caller.call_blocking(0, SIGN, lap.clone())?, everyone);
            let signed = caller.remote(0, SIGN, lap.clone())?;
            for reader in &workers {
                assert_eq!(
                    caller.call_blocking(reader.info(), LENGTH, signed.clone())?,
                    everyone.len()
                );
            }
        }
        Ok(block_on(join_all(workers.iter().map(Worker::shutdown))).map(drop)?)
    })
}

#[cfg(feature = "tokio")]
#[test]
fn workers_share_a_programs_own_single_thread() -> Result<(), Failure> {
    in_time(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let runtime = Arc::new(gradwire::runtime::Tokio::new()?);
            let workers = form(vec![worker("a", runtime.clone()), worker("b", runtime)]).await?;
            let signed = workers[0].remote("b", SIGN, (String::new(), 2))?;
            assert_eq!(workers[0].call("a", LENGTH, signed.clone()).await?, 6);
            assert_eq!(signed.fetch().await?, " b a b");
            Ok(join_all(workers.iter().map(Worker::shutdown)).await.map(drop)?)
        })
    })
}

#[cfg(feature = "tokio")]
#[test]
fn a_program_makes_the_threads_for_blocking_work() -> Result<(), Failure> {
    const THREAD: RemoteFn<(), Option<String>> = RemoteFn::new("thread");
    in_time(|| {
        let named = |work| thread::Builder::new().name("own".into()).spawn(work).map(drop);
        let refused = |_| Err(std::io::Error::other("no thread today"));
        let runtimes = [
            gradwire::runtime::Tokio::new()?.with_threads(named),
            gradwire::runtime::Tokio::new()?.with_threads(refused),
        ];
        let builders = ["a", "b"].into_iter().zip(runtimes).map(|(name, runtime)| {
            worker(name, Arc::new(runtime))
                .serve_blocking(THREAD, |_, ()| Ok(thread::current().name().map(String::from)))
        });
        let workers = block_on(form(builders.collect()))?;
        assert_eq!(workers[1].call_blocking("a", THREAD, ())?.as_deref(), Some("own"));
        let error = workers[0].call_blocking("b", THREAD, ()).expect_err("it has no thread");
        assert!(error.to_string().contains("no thread today"), "{error}");
        Ok(block_on(join_all(workers.iter().map(Worker::shutdown))).map(drop)?)
    })
}
