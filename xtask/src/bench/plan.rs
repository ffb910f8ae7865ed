//! What is measured, on which systems, in which set-ups, and against which targets.

use std::fmt;

use clap::ValueEnum;

use self::System::*;
use self::Unit::*;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum System {
    GradwireTcp,
    GradwireShm,
    GradwireZmq,
    GradwireNng,
    GradwireLocal,
    PythonTcp,
    PythonDefault,
    TorchTcp,
    TorchDefault,
    TorchLocal,
    Gloo,
    MpiTcp,
    MpiShm,
    Tarpc,
    Tonic,
    FloorTcp,
    FloorShm,
}

impl System {
    /// gradwire's backend, if this is gradwire in Rust.
    pub(super) fn backend(self) -> Option<&'static str> {
        match self {
            GradwireTcp => Some("tcp"),
            GradwireShm => Some("shm"),
            GradwireZmq => Some("zmq"),
            GradwireNng => Some("nng"),
            _ => None,
        }
    }

    pub(super) fn is_ours(self) -> bool {
        self.backend().is_some() || self == GradwireLocal || self.is_our_python()
    }

    pub(super) fn is_our_python(self) -> bool {
        matches!(self, PythonTcp | PythonDefault)
    }

    pub(super) fn is_floor(self) -> bool {
        matches!(self, FloorTcp | FloorShm)
    }

    /// The ways to run `case`, of which the best counts. gradwire in Rust has only one.
    pub(super) fn setups(self, case: &Case) -> Vec<Setup> {
        let of = |program, ways: &[(&'static str, &'static str)]| {
            ways.iter().map(|&(label, arguments)| Setup { program, label, arguments }).collect()
        };
        let threads = [("2 threads", "--threads 2"), ("16 threads", "--threads 16")];
        let on_the_drop_in = |torch: Self| {
            let setups = torch.setups(case).into_iter();
            setups.map(|setup| Setup { program: Program::DropIn, ..setup }).collect()
        };
        match self {
            GradwireLocal if case.name.starts_with(LAYER) => of(Program::Layers, &[("", "")]),
            GradwireLocal if case.name == MLP => of(Program::Train, &[("", "--local")]),
            GradwireLocal => of(Program::Gpt2, &[("", "--local")]),
            GradwireShm if case.name.starts_with(GPT2) => of(Program::Gpt2, &[("", "")]),
            TorchLocal => of(Program::TorchModels, &[("", "--local")]),
            MpiTcp => of(Program::Mpi("tcp"), &MPI_SETUPS[..3]),
            MpiShm => of(Program::Mpi("vader"), MPI_SETUPS),
            Gloo => of(Program::TorchModels, &[("", "")]),
            TorchDefault if case.name.starts_with(GPT2) => of(Program::TorchModels, &[("", "")]),
            PythonDefault if case.name == DDP => of(Program::TorchModels, &[("", "--gradwire")]),
            PythonTcp => on_the_drop_in(TorchTcp),
            PythonDefault => on_the_drop_in(TorchDefault),
            TorchTcp if case.unit == Gigabytes => of(
                Program::Torch,
                &[
                    ("2 threads", "--transport tcp --threads 2"),
                    ("2 threads, multiplexed", "--transport tcp-multiplexed --threads 2"),
                ],
            ),
            TorchTcp => of(
                Program::Torch,
                &[
                    ("2 threads", "--transport tcp --threads 2"),
                    ("16 threads", "--transport tcp --threads 16"),
                ],
            ),
            TorchDefault => of(Program::Torch, &threads),
            Tarpc | Tonic => {
                let glibc = [("one thread, glibc", ""), ("all cores, glibc", "--multi-thread")];
                let mimalloc =
                    [("one thread, mimalloc", ""), ("all cores, mimalloc", "--multi-thread")];
                let both: [Vec<Setup>; 2] =
                    [of(Program::Peers, &glibc), of(Program::PeersOnMimalloc, &mimalloc)];
                both.concat()
            }
            FloorTcp if case.unit == Gigabytes => of(
                Program::Peers,
                &[
                    ("spinning", ""),
                    ("spinning, 256 KiB buffer", "--send-buffer 262144"),
                    ("blocking", "--block"),
                ],
            ),
            FloorTcp | FloorShm => of(Program::Peers, &[("spinning", "")]),
            _ if case.name == MLP => of(Program::Train, &[("", "")]),
            _ => of(Program::Ours, &[("", "")]),
        }
    }
}

/// By default Open MPI pins two ranks to cores. The last is for shared memory alone.
const MPI_SETUPS: &[(&str, &str)] = &[
    ("default", ""),
    ("not pinned", "--bind-to none"),
    (
        "segmented ring",
        "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 5 \
         --mca coll_tuned_allreduce_algorithm_segmentsize 262144",
    ),
    ("two copies", "--mca btl_vader_single_copy_mechanism none"),
];

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Setup {
    pub(super) program: Program,
    pub(super) label: &'static str,
    pub(super) arguments: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Program {
    Ours,
    /// The `train` example.
    Train,
    Layers,
    /// It watches the `finetune` example.
    Gpt2,
    Peers,
    PeersOnMimalloc,
    Torch,
    TorchModels,
    /// torch's script, under `python -m gradwire`.
    DropIn,
    /// Under `mpirun`, on this byte transport.
    Mpi(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Micros,
    Millis,
    PerSecond,
    Gigabytes,
    Mebibytes,
    Gibibytes,
    Percent,
    Times,
}

impl Unit {
    /// Its name in JSON, and as it is printed.
    pub(super) fn names(self) -> (&'static str, &'static str) {
        match self {
            Micros => ("us", "µs"),
            Millis => ("ms", "ms"),
            PerSecond => ("per_s", "/s"),
            Gigabytes => ("gb_s", "GB/s"),
            Mebibytes => ("mib", "MiB"),
            Gibibytes => ("gib", "GiB"),
            Percent => ("percent", "%"),
            Times => ("times", "×"),
        }
    }

    pub(super) fn more_is_better(self) -> bool {
        matches!(self, PerSecond | Gigabytes)
    }

    /// How many times better `this` is than `other`.
    pub(super) fn advantage(self, this: f64, other: f64) -> f64 {
        if self.more_is_better() { this / other } else { other / this }
    }
}

pub(super) struct Case {
    pub(super) name: &'static str,
    pub(super) unit: Unit,
    pub(super) systems: &'static [System],
}

/// What a case of all-reduce times.
#[derive(Clone, Copy)]
pub(super) struct AllReduce {
    pub(super) bytes: usize,
    pub(super) ranks: usize,
}

impl Case {
    pub(super) fn all_reduce(&self) -> Option<AllReduce> {
        let (size, ranks) = self.name.strip_prefix("allreduce-")?.split_once('-')?;
        let (count, shift) =
            size.strip_suffix('k').zip(Some(10)).or(size.strip_suffix('m').zip(Some(20)))?;
        Some(AllReduce { bytes: count.parse::<usize>().ok()? << shift, ranks: ranks.parse().ok()? })
    }

    /// Whether other systems than gradwire run it.
    pub(super) fn is_compared(&self) -> bool {
        self.systems.iter().any(|system| !system.is_ours())
    }

    /// How many launches every set-up of a system gets, before only the best goes on.
    pub(super) fn trial_launches(&self) -> usize {
        let takes_seconds = self.name == MLP || self.name.contains("-64m");
        if takes_seconds { 1 } else { 2 }
    }

    /// Memory does not depend on how a launch happens to be scheduled. It and GPT-2 take long to measure.
    pub(super) fn most_launches(&self) -> u16 {
        match self.unit {
            Mebibytes | Gibibytes => 1,
            _ if self.name.starts_with(GPT2) => 3,
            _ => u16::MAX,
        }
    }

    /// Whether each process computes on one thread, as torch's are told to.
    pub(super) fn has_one_compute_thread(&self) -> bool {
        [PIPELINE, DDP, LAYER, GPT2].iter().any(|start| self.name.starts_with(start))
    }
}

pub(super) const MLP: &str = "mlp";
const PIPELINE: &str = "pipeline-1f1b";
const DDP: &str = "ddp-mlp";
/// How the names of two families of cases begin.
pub(super) const LAYER: &str = "layer-";
pub(super) const GPT2: &str = "gpt2-";

const ALL: &[System] = &[
    GradwireTcp,
    GradwireShm,
    GradwireZmq,
    GradwireNng,
    PythonTcp,
    PythonDefault,
    TorchTcp,
    TorchDefault,
    Tarpc,
    Tonic,
    FloorTcp,
    FloorShm,
];
const TENSOR_SYSTEMS: &[System] = ALL.split_at(8).0;
const OURS: &[System] = &[GradwireTcp, GradwireShm];
const COLLECTIVES: &[System] = &[GradwireTcp, GradwireShm, Gloo, MpiTcp, MpiShm];
const LOCAL: &[System] = &[GradwireLocal, TorchLocal];

const fn case(name: &'static str, unit: Unit, systems: &'static [System]) -> Case {
    Case { name, unit, systems }
}

pub(super) const CASES: &[Case] = &[
    case("latency", Micros, ALL),
    case("latency-multi-thread", Micros, OURS),
    case("latency-blocking", Micros, OURS),
    case("latency-no-polling", Micros, OURS),
    case("inflight-256", PerSecond, ALL),
    case("echo-4k", Micros, ALL),
    case("echo-1m", Gigabytes, ALL),
    case("echo-64m", Gigabytes, ALL),
    case("rref", Micros, TENSOR_SYSTEMS),
    case("autograd", Micros, TENSOR_SYSTEMS),
    case("optim", Micros, TENSOR_SYSTEMS),
    case(
        MLP,
        PerSecond,
        &[
            GradwireTcp,
            GradwireShm,
            GradwireZmq,
            GradwireNng,
            GradwireLocal,
            PythonTcp,
            PythonDefault,
            TorchTcp,
            TorchDefault,
        ],
    ),
    case("lifecycle-8", Millis, TENSOR_SYSTEMS),
    case(PIPELINE, PerSecond, &[GradwireTcp, GradwireShm, Gloo]),
    case(DDP, PerSecond, &[GradwireTcp, GradwireShm, PythonDefault, Gloo]),
    case("allreduce-4k-2", Micros, COLLECTIVES),
    case("allreduce-1m-2", Micros, COLLECTIVES),
    case("allreduce-64m-2", Micros, COLLECTIVES),
    case("allreduce-1m-4", Micros, COLLECTIVES),
    case("allreduce-64m-4", Micros, COLLECTIVES),
    case("gpt2-step", Millis, &[GradwireShm, GradwireLocal, TorchDefault, TorchLocal]),
    case("gpt2-memory", Mebibytes, &[GradwireShm, GradwireLocal]),
    case("layer-linear", Millis, LOCAL),
    case("layer-gelu", Millis, LOCAL),
    case("layer-gelu-tanh", Millis, LOCAL),
    case("layer-silu", Millis, LOCAL),
    case("layer-softmax", Millis, LOCAL),
    case("layer-norm", Millis, LOCAL),
    case("layer-rms-norm", Millis, LOCAL),
    case("layer-rotary", Millis, LOCAL),
    case("layer-attention", Millis, LOCAL),
    case("layer-dropout", Millis, LOCAL),
    case("layer-cross-entropy", Millis, LOCAL),
    case("crowd-8", PerSecond, OURS),
    case("crowd-8-no-polling", PerSecond, OURS),
    case("long-link-requests", Gigabytes, &[GradwireTcp]),
    case("long-link-replies", Gigabytes, &[GradwireTcp]),
    case("idle-cpu", Percent, OURS),
    case("idle-memory", Mebibytes, OURS),
    case("all-to-all-64", Mebibytes, OURS),
    case("send-1g", Gibibytes, OURS),
    case("receive-1g", Gibibytes, OURS),
    case("allreduce-memory", Mebibytes, OURS),
    case("recovery-kill-0", Millis, OURS),
    case("recovery-kill-2", Millis, OURS),
    case("recovery-freeze-0", Millis, OURS),
    case("recovery-freeze-2", Millis, OURS),
    case("scale-calls", Times, OURS),
    case("scale-references", Times, OURS),
    case("scale-edges", Times, OURS),
];

#[derive(Clone, Copy)]
pub(super) enum Target {
    /// At least so many times better than another system.
    Beats(System, f64),
    /// At most so many times worse than another system.
    Within(System, f64),
    /// At most so many times worse than the same system in another case.
    WithinCase(&'static str, f64),
    /// At most this, in the case's unit.
    AtMost(f64),
}

/// What `system` is meant to reach in `case`.
pub(super) fn targets(case: &Case, system: System) -> &'static [Target] {
    use Target::{AtMost, Beats, Within, WithinCase};
    match (case.name, system) {
        ("latency", GradwireTcp) => {
            &[Beats(TorchTcp, 15.0), Beats(Tarpc, 2.0), Within(FloorTcp, 1.35)]
        }
        ("latency", GradwireShm) => &[Beats(TorchDefault, 40.0), Beats(FloorTcp, 3.0)],
        ("latency-multi-thread" | "latency-blocking", _) => &[WithinCase("latency", 1.5)],
        ("inflight-256", GradwireTcp) => &[Beats(TorchTcp, 100.0), Beats(Tarpc, 4.0)],
        ("inflight-256", GradwireShm) => &[Beats(GradwireTcp, 1.0)],
        ("echo-1m", GradwireTcp) => {
            &[Beats(TorchTcp, 3.0), Beats(Tonic, 1.4), Beats(FloorTcp, 0.9)]
        }
        ("echo-64m", GradwireTcp) => {
            &[Beats(TorchTcp, 2.0), Beats(Tonic, 1.3), Beats(FloorTcp, 0.85)]
        }
        ("echo-1m", GradwireShm) => &[Beats(TorchDefault, 3.0), Beats(FloorShm, 0.7)],
        ("echo-64m", GradwireShm) => &[Beats(TorchDefault, 3.0), Beats(FloorShm, 0.8)],
        ("latency" | "inflight-256" | "echo-1m", GradwireZmq | GradwireNng) => {
            &[Beats(TorchTcp, 1.0)]
        }
        ("rref" | "optim", GradwireTcp) => &[Beats(TorchTcp, 10.0)],
        ("rref" | "optim", GradwireShm) => &[Beats(TorchDefault, 15.0)],
        ("autograd", GradwireTcp) => &[Beats(TorchTcp, 35.0)],
        ("autograd", GradwireShm) => &[Beats(TorchDefault, 40.0)],
        (MLP, GradwireTcp) => &[Beats(TorchTcp, 4.0)],
        (MLP, GradwireShm) => &[Beats(TorchDefault, 4.0), Beats(GradwireLocal, 0.8)],
        ("crowd-8", _) => &[WithinCase("crowd-8-no-polling", 1.1)],
        ("long-link-requests", _) => &[WithinCase("long-link-replies", 1.25)],
        ("lifecycle-8", GradwireTcp) => &[Beats(TorchTcp, 5.0)],
        ("lifecycle-8", GradwireShm) => &[Beats(TorchDefault, 5.0)],
        ("latency" | "inflight-256", PythonDefault) => &[Beats(TorchDefault, 5.0)],
        ("rref", PythonDefault) => &[Beats(TorchDefault, 4.0)],
        ("echo-1m" | "autograd" | "optim", PythonDefault) => &[Beats(TorchDefault, 1.5)],
        (MLP, PythonDefault) => &[Beats(TorchDefault, 1.3)],
        ("latency", PythonTcp) => &[Beats(TorchTcp, 8.0)],
        ("echo-1m" | "autograd", PythonTcp) => &[Beats(TorchTcp, 2.0)],
        (MLP, PythonTcp) => &[Beats(TorchTcp, 1.5)],
        (PIPELINE, GradwireShm) => &[Beats(Gloo, 1.2)],
        (DDP, GradwireShm) => &[Beats(Gloo, 2.0)],
        (DDP, PythonDefault) => &[Beats(Gloo, 1.2)],
        ("allreduce-4k-2", GradwireTcp) => &[Within(MpiTcp, 1.5)],
        ("allreduce-4k-2", GradwireShm) => &[Within(MpiShm, 2.0)],
        (_, GradwireTcp) if case.all_reduce().is_some() => &[Beats(MpiTcp, 1.0)],
        (_, GradwireShm) if case.all_reduce().is_some() => &[Beats(MpiShm, 1.3)],
        ("gpt2-step", GradwireShm) => &[Beats(TorchDefault, 1.0)],
        ("gpt2-step", GradwireLocal) => &[Beats(TorchLocal, 1.0)],
        ("gpt2-memory", GradwireShm) => &[Beats(GradwireLocal, 1.25)],
        (name, GradwireLocal) if name.starts_with(LAYER) => &[Beats(TorchLocal, 0.5)],
        ("idle-cpu", _) => &[AtMost(1.0)],
        ("idle-memory", _) => &[AtMost(20.0)],
        ("send-1g" | "receive-1g", _) => &[AtMost(1.1)],
        ("allreduce-memory", _) => &[AtMost(1.25 * 64.0)],
        ("recovery-kill-0" | "recovery-kill-2", _) => &[AtMost(1000.0)],
        // Their silence limit is one second.
        ("recovery-freeze-0" | "recovery-freeze-2", _) => &[AtMost(2000.0)],
        ("scale-calls" | "scale-references" | "scale-edges", _) => &[AtMost(12.0)],
        _ => &[],
    }
}
