//! Tensor operators that can be called by name on any worker with the candle engine.

use candle_core::{DType, Device, Shape, Tensor};
use gradwire_autograd_core::tensor::{Description, ElementType};
use gradwire_core::{Builder, Error, ErrorKind, Limits, RemoteFn, Result};
use serde::{Deserialize, Serialize};

use crate::engine::description::{self, element_type};
use crate::error::error;

/// Runs an [`Operator`]. It takes part in gradients like any other function.
pub const OPERATOR: RemoteFn<Operator, Tensor> = RemoteFn::new("gradwire.operator");

/// Work on more elements than this leaves the executor.
const MOST_ELEMENTS_INLINE: usize = 1 << 14;

/// A built-in operator and its arguments, for [`OPERATOR`].
///
/// | name | arguments |
/// |---|---|
/// | `add`, `sub`, `mul`, `div` | a tensor; a tensor, which is broadcast, or a number |
/// | `matmul` | two tensors |
/// | `sum`, `mean` | a tensor; optionally a dimension |
/// | `relu`, `neg`, `exp`, `log`, `sqrt`, `tanh` | a tensor |
/// | `reshape` | a tensor; a shape |
/// | `cat` | a list of tensors; optionally a dimension |
/// | `ones`, `zeros` | a shape; optionally an element type, by default `f32` |
///
/// `div`, `mean`, `neg`, `exp`, `log`, `sqrt` and `tanh` need floats. Floats of different precision
/// are widened first, and `F8E4M3` is refused.
///
/// An unknown name fails with
/// [`ErrorKind::UnknownFunction`], a wrong number of arguments with [`ErrorKind::Invalid`], and an
/// argument of the wrong type with [`ErrorKind::Decode`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operator(String, Vec<Operand>);

impl Operator {
    /// The operator called `name`, with no arguments yet.
    pub fn new(name: &str) -> Self {
        Self(name.into(), Vec::new())
    }

    /// Adds an argument.
    #[must_use]
    pub fn arg(mut self, operand: impl Into<Operand>) -> Self {
        self.1.push(operand.into());
        self
    }
}

/// An argument of an [`Operator`]: a tensor, a list of tensors, a number (`f64`), a dimension
/// (`usize`), a shape (an array of `usize`, or a `Shape`) or an element type.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operand(Value);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Value {
    Tensor(#[serde(with = "gradwire_core::wire")] Tensor),
    Tensors(#[serde(with = "gradwire_core::wire")] Vec<Tensor>),
    Number(f64),
    Dimension(usize),
    Shape(Vec<usize>),
    Type(u8),
}

macro_rules! operand_from {
    ($($source:ty => $convert:expr,)*) => {$(
        impl From<$source> for Operand {
            fn from(source: $source) -> Self {
                Self($convert(source))
            }
        }
    )*};
}

operand_from! {
    Tensor => Value::Tensor,
    &Tensor => |tensor: &Tensor| Value::Tensor(tensor.clone()),
    Vec<Tensor> => Value::Tensors,
    f64 => Value::Number,
    usize => Value::Dimension,
    Shape => |shape: Shape| Value::Shape(shape.into_dims()),
    DType => |dtype| Value::Type(element_type(dtype).map_or(u8::MAX, ElementType::code)),
}

impl<const RANK: usize> From<[usize; RANK]> for Operand {
    fn from(dims: [usize; RANK]) -> Self {
        Self(Value::Shape(dims.into()))
    }
}

pub(crate) fn serve(builder: Builder) -> Builder {
    builder.serve(OPERATOR, |cx, operator| async move {
        if operator.is_small() {
            return Ok(operator.run()?);
        }
        Ok(cx.worker().spawn_blocking(move || Ok(operator.run()?)).await?)
    })
}

type Unary = fn(&Tensor) -> candle_core::Result<Tensor>;
type Binary = fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>;

impl Operator {
    fn is_small(&self) -> bool {
        let elements = self.1.iter().map(|Operand(value)| match value {
            Value::Tensor(tensor) => tensor.elem_count(),
            Value::Tensors(tensors) => tensors.iter().map(Tensor::elem_count).sum(),
            Value::Shape(dims) => {
                dims.iter().fold(1, |count: usize, &dim| count.saturating_mul(dim))
            }
            _ => 0,
        });
        elements.fold(0, usize::saturating_add) <= MOST_ELEMENTS_INLINE
    }

    fn run(&self) -> Result<Tensor> {
        match self.0.as_str() {
            "add" => self.elementwise(Tensor::broadcast_add),
            "sub" => self.elementwise(Tensor::broadcast_sub),
            "mul" => self.elementwise(Tensor::broadcast_mul),
            "div" => self.needs_floats().and_then(|()| self.elementwise(Tensor::broadcast_div)),
            "matmul" => self.matmul(),
            "sum" => self.reduce(Tensor::sum_all, |tensor, dim| tensor.sum(dim)),
            "mean" => self
                .needs_floats()
                .and_then(|()| self.reduce(Tensor::mean_all, |tensor, dim| tensor.mean(dim))),
            "relu" => self.unary(Tensor::relu),
            "neg" => self.of_floats(Tensor::neg),
            "exp" => self.of_floats(Tensor::exp),
            "log" => self.of_floats(Tensor::log),
            "sqrt" => self.of_floats(Tensor::sqrt),
            "tanh" => self.of_floats(Tensor::tanh),
            "reshape" => self.reshape(),
            "cat" => self.cat(),
            "ones" => self.fill(|dims, dtype| Tensor::ones(dims, dtype, &Device::Cpu)),
            "zeros" => self.fill(|dims, dtype| Tensor::zeros(dims, dtype, &Device::Cpu)),
            name => {
                let message = format!("there is no built-in operator {name:?}");
                Err(Error::new(ErrorKind::UnknownFunction, message))
            }
        }
    }

    fn unary(&self, apply: Unary) -> Result<Tensor> {
        self.takes(1, 1)?;
        apply(self.tensor(0)?).map_err(error)
    }

    fn of_floats(&self, apply: Unary) -> Result<Tensor> {
        self.needs_floats()?;
        self.unary(apply)
    }

    /// On integers candle would panic, or give nonsense.
    fn needs_floats(&self) -> Result<()> {
        let is_int = |operand: &Operand| matches!(&operand.0, Value::Tensor(tensor) if tensor.dtype().is_int());
        self.1
            .iter()
            .position(is_int)
            .map_or(Ok(()), |index| Err(self.wrong_type(index, "a tensor of floats")))
    }

    fn elementwise(&self, apply: Binary) -> Result<Tensor> {
        self.takes(2, 2)?;
        let left = self.tensor(0)?;
        let right = match &self.1[1].0 {
            Value::Tensor(_) => Ok(self.tensor(1)?.clone()),
            Value::Number(number) => {
                Tensor::new(*number, &Device::Cpu).and_then(|n| n.to_dtype(left.dtype()))
            }
            _ => return Err(self.wrong_type(1, "a tensor or a number")),
        };
        let (left, right) = right.and_then(|right| widen(left, &right)).map_err(error)?;
        let shape =
            left.shape().broadcast_shape_binary_op(right.shape(), "broadcast").map_err(error)?;
        check_size(left.dtype(), shape.dims())?;
        apply(&left, &right).map_err(error)
    }

    fn matmul(&self) -> Result<Tensor> {
        self.takes(2, 2)?;
        let (left, right) = widen(self.tensor(0)?, self.tensor(1)?).map_err(error)?;
        if let (Some((_, rows)), Some(&columns)) = (left.dims().split_last(), right.dims().last()) {
            check_size(left.dtype(), &[rows, &[columns]].concat())?;
        }
        left.matmul(&right).map_err(error)
    }

    fn reduce(
        &self,
        all: Unary,
        along: fn(&Tensor, usize) -> candle_core::Result<Tensor>,
    ) -> Result<Tensor> {
        self.takes(1, 2)?;
        let tensor = self.tensor(0)?;
        let Some(dim) = self.dimension(1)? else { return all(tensor).map_err(error) };
        // Reducing an empty dimension gives more elements than there were.
        let kept = tensor.dims().iter().enumerate().filter(|(index, _)| *index != dim);
        check_size(tensor.dtype(), &kept.map(|(_, &size)| size).collect::<Vec<_>>())?;
        along(tensor, dim).map_err(error)
    }

    fn reshape(&self) -> Result<Tensor> {
        self.takes(2, 2)?;
        let (tensor, dims) = (self.tensor(0)?, self.shape(1)?);
        check_size(tensor.dtype(), dims)?;
        tensor.reshape(dims).map_err(error)
    }

    fn cat(&self) -> Result<Tensor> {
        self.takes(1, 2)?;
        let Value::Tensors(tensors) = &self.1[0].0 else {
            return Err(self.wrong_type(0, "a list of tensors"));
        };
        // A tensor may be listed many times although it came once.
        let elements = tensors.iter().map(Tensor::elem_count).fold(0, usize::saturating_add);
        check_size(tensors.first().map_or(DType::U8, Tensor::dtype), &[elements])?;
        Tensor::cat(tensors, self.dimension(1)?.unwrap_or(0)).map_err(error)
    }

    fn fill(&self, make: fn(&[usize], DType) -> candle_core::Result<Tensor>) -> Result<Tensor> {
        self.takes(1, 2)?;
        let dims = self.shape(0)?;
        let dtype = match self.1.get(1) {
            None => DType::F32,
            Some(Operand(Value::Type(code))) => description::dtype(ElementType::from_code(*code)?)?,
            Some(_) => return Err(self.wrong_type(1, "an element type")),
        };
        check_size(dtype, dims)?;
        make(dims, dtype).map_err(error)
    }

    fn takes(&self, fewest: usize, most: usize) -> Result<()> {
        let (name, given) = (&self.0, self.1.len());
        if (fewest..=most).contains(&given) {
            return Ok(());
        }
        let wanted = match (fewest, most) {
            (1, 1) => "1 argument".into(),
            _ if fewest == most => format!("{most} arguments"),
            _ => format!("{fewest} or {most} arguments"),
        };
        Err(Error::new(ErrorKind::Invalid, format!("`{name}` takes {wanted}, but got {given}")))
    }

    fn tensor(&self, index: usize) -> Result<&Tensor> {
        match &self.1[index].0 {
            // candle's conversion of this type to `f64` never returns.
            Value::Tensor(tensor) if tensor.dtype() == DType::F8E4M3 => {
                Err(self.wrong_type(index, "a tensor of a wider type"))
            }
            Value::Tensor(tensor) => Ok(tensor),
            _ => Err(self.wrong_type(index, "a tensor")),
        }
    }

    fn shape(&self, index: usize) -> Result<&[usize]> {
        match &self.1[index].0 {
            Value::Shape(dims) => Ok(dims),
            _ => Err(self.wrong_type(index, "a shape")),
        }
    }

    fn dimension(&self, index: usize) -> Result<Option<usize>> {
        match self.1.get(index) {
            None => Ok(None),
            Some(Operand(Value::Dimension(dim))) => Ok(Some(*dim)),
            Some(_) => Err(self.wrong_type(index, "a dimension")),
        }
    }

    fn wrong_type(&self, index: usize, wanted: &str) -> Error {
        let given = match &self.1[index].0 {
            Value::Tensor(tensor) => &format!("a tensor of {:?}", tensor.dtype()),
            Value::Tensors(_) => "a list of tensors",
            Value::Number(_) => "a number",
            Value::Dimension(_) => "a dimension",
            Value::Shape(_) => "a shape",
            Value::Type(_) => "an element type",
        };
        let message = format!("argument {index} of `{}` must be {wanted}, but is {given}", self.0);
        Error::new(ErrorKind::Decode, message)
    }
}

/// Brings two float tensors to a type that holds both.
fn widen(left: &Tensor, right: &Tensor) -> candle_core::Result<(Tensor, Tensor)> {
    let dtype = match (left.dtype(), right.dtype()) {
        (left_type, right_type)
            if left_type == right_type || left_type.is_int() || right_type.is_int() =>
        {
            return Ok((left.clone(), right.clone()));
        }
        (DType::F64, _) | (_, DType::F64) => DType::F64,
        _ => DType::F32,
    };
    Ok((left.to_dtype(dtype)?, right.to_dtype(dtype)?))
}

/// A few bytes of request can ask for any amount of memory, and candle aborts if it cannot get it.
fn check_size(dtype: DType, dims: &[usize]) -> Result<()> {
    let bytes = Description::contiguous(element_type(dtype)?, dims)?.values_bytes();
    Limits::default()
        .check_sizes(bytes, 1)
        .map_err(|error| error.context("an operator's result"))?;
    Vec::<u8>::new().try_reserve_exact(bytes).map_err(|_| {
        Error::new(
            ErrorKind::LimitExceeded,
            format!("there is no memory for a result of {bytes} bytes"),
        )
    })
}
