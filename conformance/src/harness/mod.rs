//! What cases are written with.

mod case;
mod counted;
mod faults;
mod firewall;
mod jam;
mod logs;
mod perform;
mod process;
mod rig;
mod seat;
mod tap;
pub(crate) mod usage;
mod waiting;

pub(crate) use case::{Case, Outcome, case, family};
pub(crate) use faults::{Fault, Frames};
pub(crate) use firewall::{Firewall, Policy};
pub(crate) use jam::{Jam, occupy_all_threads};
pub(crate) use perform::perform;
pub(crate) use process::{Orders, Process};
pub(crate) use rig::{REPORTS, Rig};
pub(crate) use seat::Seat;
pub(crate) use waiting::{Counter, DropGuard, Gate, eventually, fails_with, within};
