//! Decides whether a message copies a tensor's elements or borrows them.
//!
//! A borrowed storage is locked against writing until the message has left, so a weight's is never
//! lent. A view does not know its weight, and a `Packed` is made without any worker, so the storage
//! itself has to tell: a weight's vector is *marked* by its spare capacity, which is all that candle
//! leaves free there. Another vector that happens to match costs only a copy.
//!
//! Marking takes the write lock, and the decision is made under the read lock. So a marked storage
//! has no loans, and gets none.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytemuck::{Pod, cast_slice};
use bytes::Bytes;
use candle_core::{
    CpuStorage, CustomOp1, DType, Device, Error, Layout, Result, Shape, Storage, StorageRef, Tensor,
};
use gradwire_autograd_core::engine::StorageId;
use gradwire_core::{Buffer, Width};
use rustc_hash::FxHashMap;

use crate::float::{self, on_cpu};

/// Copying fewer bytes costs less than borrowing them.
const FEWEST_BYTES_TO_LEND: usize = 8 << 10;
/// For how many more elements a marked vector has room.
const MARK: usize = 29;

/// Evaluates `$body` with the vector of a `CpuStorage`, if its elements can be seen as bytes.
macro_rules! with_vector {
    ($storage:expr, $all:ident => $body:expr, else $other:expr) => {
        match $storage {
            CpuStorage::U8($all) => $body,
            CpuStorage::U32($all) => $body,
            CpuStorage::I16($all) => $body,
            CpuStorage::I32($all) => $body,
            CpuStorage::I64($all) => $body,
            CpuStorage::BF16($all) => $body,
            CpuStorage::F16($all) => $body,
            CpuStorage::F32($all) => $body,
            CpuStorage::F64($all) => $body,
            _ => $other,
        }
    };
}

fn may_be_lent(storage: &Storage) -> bool {
    let Storage::Cpu(storage) = storage else { return false };
    with_vector!(storage, all => {
        size_of_val(&all[..]) >= FEWEST_BYTES_TO_LEND && all.capacity() - all.len() != MARK
    }, else false)
}

/// Marks the storage of `tensor`. That fails while anyone has it locked.
pub(super) fn stop_lending(tensor: &Tensor) -> bool {
    let storage = tensor.storage_and_layout().0;
    if !may_be_lent(&storage) {
        return true;
    }
    let lock = StorageRef::rwlock(&storage);
    drop(storage);
    let mut storage = lock.try_write();
    let Some(Storage::Cpu(storage)) = storage.as_deref_mut() else { return false };
    with_vector!(storage, all => {
        all.shrink_to(all.len() + MARK);
        all.try_reserve_exact(MARK).is_ok()
    }, else true)
}

pub(super) fn storage_id(storage: &CpuStorage) -> StorageId {
    StorageId(std::ptr::from_ref(storage).addr())
}

/// The tensor's own `size` bytes, and the storage that they lock if others may share it.
pub(super) fn elements(
    tensor: &Tensor,
    size: usize,
    width: Width,
) -> Result<(Buffer, Option<StorageId>)> {
    let small = size < FEWEST_BYTES_TO_LEND || tensor.dtype() == DType::F8E4M3;
    // Any variable may be written, even one that is no weight.
    let in_place =
        tensor.device().is_cpu() && tensor.is_contiguous() && (small || !tensor.is_variable());
    let source = match in_place {
        true if small => tensor.clone(),
        true => tensor.detach(),
        false => tensor.detach().force_contiguous()?.to_device(&Device::Cpu)?,
    };
    let start = float::span(source.layout())?.start * source.dtype().size_in_bytes();
    let range = start..start + size;
    let locked = match Loans::find(&source)? {
        Some(locked) => locked,
        None if small => return Ok((copy(&source.storage_and_layout().0, range)?, None)),
        None => Arc::new(Locked::new(source, |source| source.storage_and_layout().0)),
    };
    let storage = locked.borrow_dependent();
    if small {
        return Ok((copy(storage, range)?, None));
    }
    if !may_be_lent(storage) {
        // As `Bytes`, so that clones of the message share it.
        return Ok((Buffer::from_bytes(copy(storage, range)?.into_bytes(), width), None));
    }
    bytes_of(storage).get(range.clone()).ok_or_else(overrun)?;
    let lent = in_place.then_some(storage_id(on_cpu(storage)?));
    lent.inspect(|&id| Loans::record(id, &locked));
    Ok((Buffer::from_bytes(Bytes::from_owner(Lent { locked, range }), width), lent))
}

fn copy(storage: &Storage, range: Range<usize>) -> Result<Buffer> {
    let Storage::Cpu(storage) = storage else { return Err(overrun()) };
    let buffer = match storage {
        CpuStorage::F8E4M3(all) => (all.get(range))
            .map(|own| Buffer::from_vec(own.iter().map(|element| element.to_bits()).collect())),
        storage => with_vector!(storage, all => copy_bytes(all, range), else None),
    };
    buffer.ok_or_else(overrun)
}

fn copy_bytes<T: Pod>(all: &[T], Range { start, end }: Range<usize>) -> Option<Buffer> {
    Some(Buffer::from_vec(all.get(start / size_of::<T>()..end / size_of::<T>())?.to_vec()))
}

fn bytes_of(storage: &Storage) -> &[u8] {
    let Storage::Cpu(storage) = storage else { return &[] };
    with_vector!(storage, all => cast_slice(all), else &[])
}

fn overrun() -> Error {
    Error::msg("a tensor has more elements than its storage")
}

self_cell::self_cell!(
    /// A tensor, and the lock that keeps its storage unchanged.
    struct Locked {
        owner: Tensor,
        #[covariant]
        dependent: StorageRef,
    }
);

struct Lent {
    locked: Arc<Locked>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &bytes_of(self.locked.borrow_dependent())[self.range.clone()]
    }
}

thread_local! {
    static LOANS: RefCell<Loans> = RefCell::default();
}

/// The locks that this thread's messages hold. A second view of a storage shares the first one's,
/// since locking again would wait behind a `Var::set` that is waiting for the first.
#[derive(Default)]
struct Loans {
    locks: FxHashMap<StorageId, Weak<Locked>>,
    /// At this many, those that have been released are removed.
    prune_at: usize,
}

impl Loans {
    fn record(storage: StorageId, locked: &Arc<Locked>) {
        // It fails only while the thread is ending.
        let _ = LOANS.try_with(|loans| {
            let Self { locks, prune_at } = &mut *loans.borrow_mut();
            if locks.len() >= *prune_at {
                locks.retain(|_, locked| locked.strong_count() > 0);
                *prune_at = 2 * locks.len() + 16;
            }
            locks.insert(storage, Arc::downgrade(locked));
        });
    }

    fn find(tensor: &Tensor) -> Result<Option<Arc<Locked>>> {
        if LOANS.try_with(|loans| loans.borrow().locks.is_empty()).unwrap_or(true) {
            return Ok(None);
        }
        let finding = Finding::default();
        tensor.apply_op1_no_bwd(&finding)?;
        Ok(finding.0.take())
    }
}

/// An operator, because candle shows those a storage without waiting behind a writer.
#[derive(Default)]
struct Finding(RefCell<Option<Arc<Locked>>>);

impl CustomOp1 for Finding {
    fn name(&self) -> &'static str {
        "gradwire-find-loan"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.0.replace(LOANS.with_borrow(|loans| loans.locks.get(&storage_id(storage))?.upgrade()));
        Ok((CpuStorage::U8(Vec::new()), Shape::from(0)))
    }
}
