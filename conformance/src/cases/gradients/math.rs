//! The arithmetic that the cases need from an engine: vectors, and a way to watch their backward.

use std::ops::{Add, Mul, Range};

use gradwire_autograd::Engine;
use gradwire_autograd::engine::{Role, Wired};
use serde::{Deserialize, Serialize};

use crate::harness::{Counter, Outcome};
use crate::tiny::{self, Precision, Tiny};

pub(super) type Hook = Box<dyn Fn() -> Result<(), String> + Send + Sync>;

pub(super) trait Math: Engine {
    const NAME: &str;

    fn constant(values: &[f64]) -> Outcome<Self::Tensor>;
    fn parameter(values: &[f64], precision: Precision) -> Outcome<Self::Tensor>;
    fn add(left: &Self::Tensor, right: &Self::Tensor) -> Outcome<Self::Tensor>;
    fn mul(left: &Self::Tensor, right: &Self::Tensor) -> Outcome<Self::Tensor>;
    fn tanh(tensor: &Self::Tensor) -> Outcome<Self::Tensor>;
    fn sum(tensor: &Self::Tensor) -> Outcome<Self::Tensor>;
    fn slice(tensor: &Self::Tensor, range: Range<usize>) -> Outcome<Self::Tensor>;
    fn to_double(tensor: &Self::Tensor) -> Outcome<Self::Tensor>;
    fn on_backward(tensor: &Self::Tensor, hook: Hook) -> Outcome<Self::Tensor>;
    fn read(tensor: &Self::Tensor) -> Outcome<Numbers>;
    fn dense(gradient: &Self::Gradient) -> Outcome<Self::Tensor>;

    /// Where the elements lie.
    fn address(tensor: &Self::Tensor) -> usize;

    /// The gradients of `parameters` by the engine's own backward, which knows nothing of workers.
    fn local(
        loss: &Self::Tensor,
        parameters: &[Self::Tensor],
    ) -> Outcome<Vec<Option<Self::Tensor>>>;
}

/// The contents of a tensor.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Numbers {
    pub(super) values: Vec<f64>,
    pub(super) precision: Precision,
}

/// A tensor whose arithmetic cannot fail, so that a case reads like its formula.
#[derive(Serialize, Deserialize)]
#[serde(bound = "", transparent)]
pub(super) struct Val<E: Math>(Wired<E>);

impl<E: Math> Val<E> {
    #[track_caller]
    pub(super) fn new(made: Outcome<E::Tensor>) -> Self {
        Self(Wired(made.expect("the case's arithmetic is sound")))
    }

    pub(super) fn constant(values: &[f64]) -> Self {
        Self::new(E::constant(values))
    }

    pub(super) fn tensor(&self) -> &E::Tensor {
        &self.0
    }

    pub(super) fn needs_gradient(&self) -> bool {
        E::role(&self.0) != Role::Constant
    }

    pub(super) fn values(&self) -> Vec<f64> {
        E::read(&self.0).expect("a vector can be read").values
    }

    pub(super) fn tanh(&self) -> Self {
        Self::new(E::tanh(&self.0))
    }

    pub(super) fn sum(&self) -> Self {
        Self::new(E::sum(&self.0))
    }

    pub(super) fn slice(&self, range: Range<usize>) -> Self {
        Self::new(E::slice(&self.0, range))
    }

    pub(super) fn to_double(&self) -> Self {
        Self::new(E::to_double(&self.0))
    }

    pub(super) fn on_backward(
        &self,
        hook: impl Fn() -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        Self::new(E::on_backward(&self.0, Box::new(hook)))
    }

    /// The same values. Each time that they are differentiated, `counter` goes up.
    pub(super) fn counted(&self, counter: &Counter) -> Self {
        let counter = counter.clone();
        self.on_backward(move || {
            counter.add();
            Ok(())
        })
    }
}

impl<E: Math> Clone for Val<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident) => {
        operator!($trait, $method: Val<E>, Val<E>; Val<E>, &Val<E>; &Val<E>, Val<E>; &Val<E>, &Val<E>);
    };
    ($trait:ident, $method:ident: $($left:ty, $right:ty);*) => {$(
        impl<E: Math> $trait<$right> for $left {
            type Output = Val<E>;

            fn $method(self, right: $right) -> Val<E> {
                Val::new(E::$method(&self.0, &right.0))
            }
        }
    )*};
}

operator!(Add, add);
operator!(Mul, mul);

impl Math for Tiny {
    const NAME: &str = "tiny";

    fn constant(values: &[f64]) -> Outcome<tiny::Tensor> {
        Ok(tiny::Tensor::constant(values))
    }

    fn parameter(values: &[f64], precision: Precision) -> Outcome<tiny::Tensor> {
        Ok(tiny::Tensor::parameter_of(precision, values))
    }

    fn add(left: &tiny::Tensor, right: &tiny::Tensor) -> Outcome<tiny::Tensor> {
        Ok(left.add(right)?)
    }

    fn mul(left: &tiny::Tensor, right: &tiny::Tensor) -> Outcome<tiny::Tensor> {
        Ok(left.mul(right)?)
    }

    fn tanh(tensor: &tiny::Tensor) -> Outcome<tiny::Tensor> {
        Ok(tensor.tanh())
    }

    fn sum(tensor: &tiny::Tensor) -> Outcome<tiny::Tensor> {
        Ok(tensor.sum())
    }

    fn slice(tensor: &tiny::Tensor, range: Range<usize>) -> Outcome<tiny::Tensor> {
        Ok(tensor.slice(range)?)
    }

    fn to_double(tensor: &tiny::Tensor) -> Outcome<tiny::Tensor> {
        Ok(tensor.to_precision(Precision::Double))
    }

    fn on_backward(tensor: &tiny::Tensor, hook: Hook) -> Outcome<tiny::Tensor> {
        Ok(tensor.on_backward(hook))
    }

    fn read(tensor: &tiny::Tensor) -> Outcome<Numbers> {
        Ok(Numbers { values: tensor.values().to_vec(), precision: tensor.precision() })
    }

    fn dense(gradient: &tiny::Tensor) -> Outcome<tiny::Tensor> {
        Ok(gradient.clone())
    }

    fn address(tensor: &tiny::Tensor) -> usize {
        tensor.values().as_ptr().addr()
    }

    fn local(
        loss: &tiny::Tensor,
        parameters: &[tiny::Tensor],
    ) -> Outcome<Vec<Option<tiny::Tensor>>> {
        let mut gradients = tiny::local_gradients(loss)?;
        Ok(parameters.iter().map(|parameter| gradients.remove(&parameter.id())).collect())
    }
}

#[cfg(feature = "candle")]
mod candle {
    use gradwire_autograd::candle::candle_core::{
        CpuStorage, CustomOp1, DType, Device, Layout, Shape, Tensor, Var,
    };
    use gradwire_autograd::candle::{Candle, Gradient, candle_core};

    use super::{Hook, Math, Numbers, Outcome, Precision, Range};

    impl Math for Candle {
        const NAME: &str = "candle";

        fn constant(values: &[f64]) -> Outcome<Tensor> {
            Ok(Tensor::new(values, &Device::Cpu)?)
        }

        fn parameter(values: &[f64], precision: Precision) -> Outcome<Tensor> {
            let dtype = if precision == Precision::Single { DType::F32 } else { DType::F64 };
            Ok(Var::from_tensor(&Self::constant(values)?.to_dtype(dtype)?)?.into_inner())
        }

        fn add(left: &Tensor, right: &Tensor) -> Outcome<Tensor> {
            Ok(left.add(right)?)
        }

        fn mul(left: &Tensor, right: &Tensor) -> Outcome<Tensor> {
            Ok(left.mul(right)?)
        }

        fn tanh(tensor: &Tensor) -> Outcome<Tensor> {
            Ok(tensor.tanh()?)
        }

        fn sum(tensor: &Tensor) -> Outcome<Tensor> {
            Ok(tensor.sum_keepdim(0)?)
        }

        fn slice(tensor: &Tensor, range: Range<usize>) -> Outcome<Tensor> {
            Ok(tensor.narrow(0, range.start, range.len())?)
        }

        fn to_double(tensor: &Tensor) -> Outcome<Tensor> {
            Ok(tensor.to_dtype(DType::F64)?)
        }

        fn on_backward(tensor: &Tensor, hook: Hook) -> Outcome<Tensor> {
            Ok(tensor.apply_op1(Watched(tensor.to_vec1()?, hook))?)
        }

        fn read(tensor: &Tensor) -> Outcome<Numbers> {
            let precision =
                if tensor.dtype() == DType::F32 { Precision::Single } else { Precision::Double };
            Ok(Numbers { values: Self::to_double(tensor)?.to_vec1()?, precision })
        }

        fn dense(gradient: &Gradient) -> Outcome<Tensor> {
            Ok(gradient.to_dense()?)
        }

        fn address(tensor: &Tensor) -> usize {
            std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
        }

        fn local(loss: &Tensor, parameters: &[Tensor]) -> Outcome<Vec<Option<Tensor>>> {
            let mut gradients = loss.backward()?;
            Ok(parameters.iter().map(|parameter| gradients.remove(parameter)).collect())
        }
    }

    struct Watched(Vec<f64>, Hook);

    impl CustomOp1 for Watched {
        fn name(&self) -> &'static str {
            "watched"
        }

        fn cpu_fwd(
            &self,
            _: &CpuStorage,
            layout: &Layout,
        ) -> candle_core::Result<(CpuStorage, Shape)> {
            Ok((CpuStorage::F64(self.0.clone()), layout.shape().clone()))
        }

        fn bwd(
            &self,
            _: &Tensor,
            _: &Tensor,
            gradient: &Tensor,
        ) -> candle_core::Result<Option<Tensor>> {
            self.1().map(|()| Some(gradient.clone())).map_err(candle_core::Error::msg)
        }
    }
}
