//! File systems that refuse operations or fail them. A seccomp filter has the kernel play the part.

use std::fs::{self, File};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use gradwire_candle::checkpoint::Checkpoints;
use gradwire_core::ErrorKind;
use libc::{EINVAL, EIO, ENOLCK, ENOSPC, ENOSYS, EOPNOTSUPP, EPERM};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::{Outcome, Run, STATE, listing, resumes_like_an_unbroken_run, saved};

/// System calls that do the same thing. Only x86-64 has those after the semicolon.
macro_rules! calls {
    ($($everywhere:ident)*; $($old:ident)*) => {
        &[$(libc::$everywhere,)* $(#[cfg(target_arch = "x86_64")] libc::$old,)*]
    };
}

const CHMOD: &[i64] = calls!(SYS_fchmod SYS_fchmodat; SYS_chmod);
const LINK: &[i64] = calls!(SYS_linkat SYS_symlinkat; SYS_link SYS_symlink);
const LOCK: &[i64] = calls!(SYS_flock;);
const MKDIR: &[i64] = calls!(SYS_mkdirat; SYS_mkdir);
const RENAME: &[i64] = calls!(SYS_renameat SYS_renameat2; SYS_rename);
const RESIZE: &[i64] = calls!(SYS_ftruncate SYS_fallocate;);
const SYNC: &[i64] = calls!(SYS_fsync SYS_fdatasync;);
const WRITE: &[i64] = calls!(SYS_write;);

/// Runs `work` on a thread on which `calls` fail with `errno`, as they do on the threads that it starts.
fn failing<T: Send>(calls: &[i64], errno: i32, work: impl FnOnce() -> T + Send) -> T {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let (failure, arch) = (SeccompAction::Errno(errno as u32), std::env::consts::ARCH.try_into());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, failure, arch.unwrap()).unwrap();
    let filtered = || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}

fn trained() -> Outcome<Run> {
    let mut run = Run::usual()?;
    run.train(0..3)?;
    Ok(run)
}

#[test]
fn no_refusal_of_an_optional_operation_fails_a_save() -> Outcome {
    let all = [CHMOD, LINK, LOCK, RENAME, RESIZE, SYNC];
    for calls in all.into_iter().chain([&all.concat()[..]]) {
        for errno in [EPERM, EINVAL, ENOSYS, EOPNOTSUPP] {
            let (directory, run) = (tempfile::tempdir()?, trained()?);
            let path = &directory.path().join("runs/first");
            failing(calls, errno, || {
                (0..3).try_for_each(|_| run.save(path, 2))?;
                resumes_like_an_unbroken_run(path, 0.0)
            })?;
            assert_eq!(listing(path), "CURRENT LOCK 000002 000003");
        }
    }
    Ok(())
}

#[test]
fn saves_to_a_failing_disk_lose_nothing_and_take_no_room() -> Outcome {
    for calls in [MKDIR, WRITE, SYNC, RENAME] {
        for errno in [ENOSPC, EIO] {
            let (directory, untrained) = (saved()?, Run::usual()?);
            let path = directory.path();
            trained()?.save(path, 2)?;
            for _ in 0..3 {
                let failure = failing(calls, errno, || untrained.save(path, 1)).unwrap_err();
                assert_eq!(failure.kind(), ErrorKind::Io, "{failure}");
            }
            if calls != MKDIR {
                assert_eq!(listing(&path.join("checkpoint-000005")), "");
            }
            assert_eq!(listing(path).trim_end_matches(" 000005"), "CURRENT LOCK 000001 000002");
            resumes_like_an_unbroken_run(path, 0.0)?;
            untrained.save(path, 2)?;
        }
    }
    Ok(())
}

#[test]
fn savers_and_a_loader_share_a_directory_with_or_without_locks() -> Outcome {
    let share = |path: &Path| {
        thread::scope(|scope| {
            let save = || {
                let run = trained()?;
                Outcome::Ok((0..10).try_for_each(|_| run.save(path, 1))?)
            };
            let savers = [(); 4].map(|()| scope.spawn(save));
            let mut loader = Run::usual()?;
            while !savers.iter().all(|saver| saver.is_finished()) {
                assert_eq!(loader.load(path)?, Some(STATE));
            }
            savers.into_iter().try_for_each(|saver| saver.join().unwrap())
        })
    };
    for calls in [&[], LOCK, &[LOCK, RENAME].concat()] {
        let directory = saved()?;
        failing(calls, ENOLCK, || share(directory.path()))?;
        trained()?.save(directory.path(), 1)?;
        assert_eq!(listing(directory.path()), "CURRENT LOCK 000042");
    }
    Ok(())
}

#[test]
fn without_locks_a_save_waits_for_a_live_saver_but_not_for_a_dead_one() -> Outcome {
    let (directory, run) = (saved()?, Run::usual()?);
    let checkpoints = Checkpoints::new(directory.path()).timeout(Duration::ZERO);
    let save = || failing(LOCK, ENOLCK, || checkpoints.save_local(&run.optimizers, &STATE));
    let lease = File::create(directory.path().join("LOCK.lease-of-another"))?;
    assert_eq!(save().unwrap_err().kind(), ErrorKind::Timeout);
    lease.set_modified(SystemTime::now() - Duration::from_secs(20))?;
    save()?;
    assert_eq!(listing(directory.path()), "CURRENT LOCK 000001 000002");
    Ok(())
}

#[test]
fn without_locks_a_long_save_renews_its_lease() -> Outcome {
    let (directory, run) = (saved()?, Run::usual()?);
    let checkpoints = Checkpoints::new(directory.path()).timeout(Duration::ZERO);
    let outlast_the_lease = |_: &_| {
        let names = listing(directory.path());
        let name = names.split(' ').find(|name| name.starts_with("LOCK.lease-")).unwrap();
        let (lease, started) = (File::open(directory.path().join(name)).unwrap(), Instant::now());
        lease.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        while lease.metadata().unwrap().modified().unwrap() == SystemTime::UNIX_EPOCH {
            assert!(started.elapsed() < Duration::from_secs(60), "the lease is not renewed");
            thread::sleep(Duration::from_millis(10));
        }
        let meanwhile = checkpoints.save_local(&run.optimizers, &STATE);
        assert_eq!(meanwhile.unwrap_err().kind(), ErrorKind::Timeout);
    };
    let slowly = run.optimizers[..1].iter().inspect(outlast_the_lease);
    Ok(failing(LOCK, ENOLCK, || checkpoints.save_local(slowly, &STATE))?)
}

#[test]
fn without_renames_a_saver_may_die_while_it_replaces_current() -> Outcome {
    let (directory, run) = (saved()?, Run::usual()?);
    let path = directory.path();
    fs::rename(path.join("CURRENT"), path.join("CURRENT.partial"))?;
    resumes_like_an_unbroken_run(path, 0.0)?;
    File::create(path.join("CURRENT"))?;
    resumes_like_an_unbroken_run(path, 0.0)?;
    failing(RENAME, EIO, || run.save(path, 1)).unwrap_err();
    resumes_like_an_unbroken_run(path, 0.0)
}
