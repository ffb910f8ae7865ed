use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::task::{Context, Poll};
use std::thread;
use std::time::{Duration, Instant};

use super::*;
use crate::{BoxFuture, ErrorKind, Readiness, block_on};

/// Enough of a runtime for one socket, which it tries again and again.
struct Eager(Instant);

impl Eager {
    fn start() -> Arc<dyn Runtime> {
        Arc::new(Self(Instant::now()))
    }
}

impl Runtime for Eager {
    fn spawn(&self, _: BoxFuture<'static, ()>) {
        unreachable!("a meeting point spawns nothing");
    }

    fn spawn_blocking(&self, _: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        unreachable!("these tests look no name up");
    }

    fn sleep_until(&self, _: Instant) -> BoxFuture<'static, ()> {
        unreachable!("a meeting point never sleeps");
    }

    fn watch(&self, _: Arc<dyn AsFd + Send + Sync>) -> io::Result<Box<dyn Readiness>> {
        Ok(Box::new(Self(self.0)))
    }
}

impl Readiness for Eager {
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        assert!(self.0.elapsed() < Duration::from_secs(60), "the socket never became ready");
        thread::yield_now();
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_readable(cx)
    }
}

fn read(settings: &str) -> Result<Option<Group>> {
    describe_unless_in_shell(&variables(settings))
}

fn variables(settings: &str) -> Variables {
    settings.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect()
}

/// The rank, the size, the meeting point and the name.
fn summary(settings: &str) -> String {
    let group = read(settings).unwrap().unwrap();
    let address = block_on(group.meeting.locate(&Eager::start())).unwrap();
    format!("{}/{} {address} {}", group.rank, group.size().unwrap(), group.name).trim().to_owned()
}

const MASTER: &str = "MASTER_ADDR=master MASTER_PORT=7";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=6";
const TRAIN_JOB: &str = "JOB_COMPLETION_INDEX=1 PET_NODE_RANK=1 PET_NNODES=3 PET_NPROC_PER_NODE=auto \
                         PET_MASTER_ADDR=job-node-0-0.job PET_MASTER_PORT=29500";
const STEP: &str = "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=77 SLURM_STEP_ID=0 \
                    SLURM_STEP_NODELIST=node[001,007-015],b";

#[test]
fn each_launcher_gives_a_place() {
    let cases = [
        (
            "GRADWIRE_RANK=1 GRADWIRE_SIZE=2 GRADWIRE_ADDRESS=zmq://a:1 GRADWIRE_GROUP=g",
            "1/2 zmq://a:1 g",
        ),
        ("RANK=0 WORLD_SIZE=3 MASTER_ADDR=[::1] MASTER_PORT=9", "0/3 [::1]:9"),
        (
            "RANK=0 WORLD_SIZE=3 MASTER_ADDR=::1 MASTER_PORT=9 TORCHELASTIC_USE_AGENT_STORE=False",
            "0/3 [::1]:9",
        ),
        (&format!("{OPEN_MPI} {MASTER}"), "2/6 master:7"),
        (
            &format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=6 PMIX_NAMESPACE=31"),
            "2/6 127.0.0.1:20919 mpi-31",
        ),
        ("PMI_RANK=3 PMI_SIZE=4 GRADWIRE_ADDRESS=a:1", "3/4 a:1"),
        (STEP, "4/8 node001:22988 slurm-77.0"),
        (&format!("{STEP} PMI_RANK=4 PMI_SIZE=8"), "4/8 node001:22988 slurm-77.0"),
        (&format!("{STEP} SLURM_STEP_NUM_NODES=1"), "4/8 127.0.0.1:22988 slurm-77.0"),
        (&format!("{STEP} {MASTER} WORLD_SIZE=8"), "4/8 master:7"),
        (
            "JOB_COMPLETION_INDEX=2 GRADWIRE_SIZE=3 GRADWIRE_ADDRESS=train-0.train:29500",
            "2/3 train-0.train:29500",
        ),
        (TRAIN_JOB, "1/3 job-node-0-0.job:29500"),
        (&format!("{TRAIN_JOB} GRADWIRE_SIZE=2 GRADWIRE_ADDRESS=a:1"), "1/2 a:1"),
        (&format!("{TRAIN_JOB} RANK=5 WORLD_SIZE=6 {MASTER}"), "5/6 master:7"),
        (&format!("{STEP} SLURM_PTY_PORT=9"), "4/8 node001:22988 slurm-77.0"),
    ];
    for (settings, expected) in cases {
        assert_eq!(summary(settings), expected, "{settings}");
    }
    assert_ne!(port_of("slurm-77.0"), port_of("slurm-77.1"));
}

#[test]
fn the_innermost_launcher_counts() {
    let outwards = [
        ("GRADWIRE_RANK=0 GRADWIRE_SIZE=4", "0/4"),
        ("RANK=1 WORLD_SIZE=5", "1/5"),
        (OPEN_MPI, "2/6"),
        ("PMI_RANK=3 PMI_SIZE=7", "3/7"),
        (STEP, "4/8"),
    ];
    for (index, (_, place)) in outwards.iter().enumerate() {
        let nested =
            Vec::from_iter(outwards[index..].iter().map(|(settings, _)| *settings)).join(" ");
        assert_eq!(
            summary(&format!("{nested} JOB_COMPLETION_INDEX=5 {MASTER}")),
            format!("{place} master:7")
        );
    }
}

#[test]
fn each_of_the_first_ranks_has_its_own_of_several_addresses() {
    for (rank, own) in [None, Some("b:2"), Some("c:3"), None].into_iter().enumerate() {
        let settings = format!("RANK={rank} WORLD_SIZE=4 GRADWIRE_ADDRESS=a:1,b:2,c:3");
        assert_eq!(summary(&settings), format!("{rank}/4 a:1"));
        let group = read(&settings).unwrap().unwrap();
        assert_eq!(group.through, ["b:2", "c:3"].map(|text| text.parse().unwrap()));
        assert_eq!(group.own_address, own.map(|text| text.parse().unwrap()));
    }
}

#[test]
fn a_shell_or_a_batch_script_is_no_rank() {
    let shell = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_ID=4294967290";
    let pty = format!("{STEP} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=9");
    assert_eq!(describe(&variables(&pty)).unwrap().unwrap().size(), Some(1));
    for settings in [
        "",
        "RANK= WORLD_SIZE=",
        "GRADWIRE_ADDRESS=a:1",
        "PET_NNODES=2",
        "SLURM_PROCID=0 SLURM_NTASKS=3",
        shell,
        &format!("{shell} SLURM_STEP_ID=-6"),
        &pty,
        &format!("{pty} PMI_RANK=0 PMI_SIZE=1"),
    ] {
        assert!(read(settings).unwrap().is_none(), "{settings}");
    }
}

#[test]
fn an_error_names_the_variable() {
    let cases = [
        ("RANK=0", "`WORLD_SIZE` is not set, though `RANK` is"),
        ("WORLD_SIZE=2", "`RANK` is not set, though `WORLD_SIZE` is"),
        ("JOB_COMPLETION_INDEX=0", "`GRADWIRE_SIZE` is not set"),
        (&format!("{TRAIN_JOB} PET_NNODES=2:4"), "`PET_NNODES` cannot be \"2:4\""),
        (&TRAIN_JOB.replace("29500", ""), "`PET_MASTER_PORT` is not set"),
        ("RANK=-1 WORLD_SIZE=2", "`RANK` cannot be \"-1\""),
        ("RANK=2 WORLD_SIZE=2", "`RANK` is 2, but `WORLD_SIZE` is 2"),
        ("PMI_RANK=0 PMI_SIZE=2 GRADWIRE_SIZE=3", "`GRADWIRE_SIZE` is 3, but `PMI_SIZE` is 2"),
        ("PMI_RANK=0 PMI_SIZE=2", "set `GRADWIRE_ADDRESS`"),
        (&format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=3 {STEP}"), "set `GRADWIRE_ADDRESS`"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "`MASTER_PORT` is not set"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "`MASTER_PORT` cannot be"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=0", "`MASTER_PORT` gives port 0"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a:1 MASTER_PORT=1", "`MASTER_ADDR` cannot be \"a:1\""),
        ("RANK=0 WORLD_SIZE=2 GRADWIRE_ADDRESS=a", "`GRADWIRE_ADDRESS` cannot be \"a\""),
        ("RANK=0 WORLD_SIZE=2 GRADWIRE_ADDRESS=a:1,", "`GRADWIRE_ADDRESS` cannot be"),
        ("RANK=0 WORLD_SIZE=2 GRADWIRE_ADDRESS=a:1,b:0", "`GRADWIRE_ADDRESS` lists port 0"),
        (
            &format!("RANK=0 WORLD_SIZE=2 {MASTER} TORCHELASTIC_USE_AGENT_STORE=True"),
            "`TORCHELASTIC_RUN_ID`",
        ),
        (&format!("{STEP} SLURM_STEP_NODELIST=a["), "`SLURM_STEP_NODELIST` cannot be"),
    ];
    for (settings, expected) in cases {
        let error = read(settings).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Invalid && error.message().contains(expected),
            "{error}"
        );
    }
}

/// Runs `ask` against a store that sends `answer`, and gives all that the store was sent.
fn with_store<T>(answer: &[u8], ask: impl FnOnce(&dyn MeetingPoint) -> T) -> (T, Vec<u8>) {
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    let settings = format!(
        "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={} \
         TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RUN_ID=r TORCHELASTIC_RESTART_COUNT=4",
        store.local_addr().unwrap().port()
    );
    let answer = answer.to_vec();
    let serving = thread::spawn(move || {
        let (mut socket, mut heard) = (store.accept().unwrap().0, Vec::new());
        socket.write_all(&answer).unwrap();
        // A client that gives up halfway resets the connection, before or after either of these.
        let _ = socket.shutdown(std::net::Shutdown::Write);
        let _ = socket.read_to_end(&mut heard);
        heard
    });
    (ask(&*read(&settings).unwrap().unwrap().meeting), serving.join().unwrap())
}

#[test]
fn rank_0_publishes_its_address_under_the_run_and_the_restart() {
    let (runtime, address) = (Eager::start(), "a:1".parse().unwrap());
    let (key, value) = (&b"\x0d\0\0\0\0\0\0\0/gradwire/r/4"[..], &b"\x03\0\0\0\0\0\0\0a:1"[..]);
    let (opening, answer) = (&b"\0\xce\xf7\x85\x3c"[..], [b"\0", value].concat());
    let reading = [b"\x06\x01\0\0\0\0\0\0\0", key, b"\x03", key].concat();

    let (_, heard) = with_store(&answer, |meeting| {
        assert_eq!(block_on(meeting.host_at(&runtime)).unwrap().to_string(), "127.0.0.1:0");
        block_on(meeting.announce(&runtime, &address)).unwrap();
    });
    assert_eq!(heard, [opening, b"\x01", key, value, &reading].concat());
    let (found, heard) = with_store(&answer, |meeting| block_on(meeting.locate(&runtime)).unwrap());
    assert_eq!((found, heard), (address, [opening, &reading].concat()));
}

#[test]
fn a_store_that_hangs_up_is_tried_again_and_something_else_is_not() {
    let answers: [(&[u8], _); 4] = [
        (b"", ErrorKind::Connection),
        (b"HTTP/1.1 400", ErrorKind::Invalid),
        (b"\0\xff\xff\xff\xff\xff\xff\xff\xff", ErrorKind::Invalid),
        (b"\0\x01\0\0\0\0\0\0\0?", ErrorKind::Invalid),
    ];
    for (answer, kind) in answers {
        let (error, _) =
            with_store(answer, |meeting| block_on(meeting.locate(&Eager::start())).unwrap_err());
        assert!(error.kind() == kind && error.message().contains("`MASTER_PORT`"), "{error}");
    }
}
