//! What runs under the locks of an update.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;

use gradwire_core::wire::Foreign;
use serde::{Deserializer, Serializer, de, ser};

use super::*;
use crate::engine::{Role, Sweep};
use crate::parameter::versioned::Versioned;

/// An engine whose methods count the locks that they find held.
struct Watchful;

#[derive(Default)]
struct Number {
    value: AtomicU64,
    owners: OnceLock<(Weak<UpdateLog>, Weak<Versioned<Watchful>>)>,
    locks_seen: AtomicUsize,
}

impl Number {
    fn look(&self) {
        let Some((log, parameter)) = self.owners.get() else { return };
        let held = [
            log.upgrade().unwrap().tracked.is_locked(),
            parameter.upgrade().unwrap().saved_copy.is_locked(),
        ];
        self.locks_seen.fetch_add(held.into_iter().filter(|held| *held).count(), SeqCst);
    }
}

impl Foreign<Watchful> for Arc<Number> {
    fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(ser::Error::custom("it does not travel"))
    }

    fn deserialize<'de, D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(de::Error::custom("it does not travel"))
    }
}

impl Engine for Watchful {
    type Tensor = Arc<Number>;
    type Gradient = ();

    fn id(tensor: &Arc<Number>) -> TensorId {
        tensor.look();
        TensorId(Arc::as_ptr(tensor).addr() as u64)
    }

    fn role(_: &Arc<Number>) -> Role {
        Role::Parameter
    }

    fn unit(_: &Arc<Number>) -> Result<Option<Arc<Number>>> {
        Ok(None)
    }

    fn trace(_: &[Arc<Number>], _: impl FnMut(usize, TensorId)) -> Result<()> {
        Ok(())
    }

    async fn backward(_: Sweep<Self>) -> Result<()> {
        Ok(())
    }

    fn accumulate((): &(), (): &()) -> Result<()> {
        Ok(())
    }

    fn copy(tensor: &Arc<Number>) -> Result<Arc<Number>> {
        tensor.look();
        Ok(Arc::new(Number { value: tensor.value.load(SeqCst).into(), ..Number::default() }))
    }

    fn storage(tensor: &Arc<Number>) -> Option<StorageId> {
        tensor.look();
        None
    }
}

#[test]
fn an_update_runs_none_of_the_engines_methods_under_a_lock() -> Result<()> {
    let (log, number) = (Arc::new(UpdateLog::default()), Arc::new(Number::default()));
    let parameter = Parameter::<Watchful>::new(number.clone())?;
    number.owners.get_or_init(|| (Arc::downgrade(&log), Arc::downgrade(&parameter.0)));
    let saved = parameter.save();
    log.update(&parameter, None, |number| number.value.store(1, SeqCst))?;
    let values = [saved, parameter.save()].map(|saved| saved.with(|it| it.value.load(SeqCst)));
    assert_eq!((values, number.locks_seen.load(SeqCst)), ([0, 1], 0));
    Ok(())
}
