//! candle's tensors on the wire, and its built-in operators.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::thread;

use futures_util::FutureExt;
use gradwire_autograd::candle::candle_core::{DType, Device, Storage, StorageRef, Tensor, Var};
use gradwire_autograd::candle::{self, Candle, OPERATOR, Operator, Parameter, WorkerExt};
use gradwire_autograd::nn::Weight;
use gradwire_autograd::optim::{LocalOptimizer, Sgd};
use gradwire_autograd::tensor::KEY;
use gradwire_autograd::{Engine, Updates};
use gradwire_core::wire::{self, Packed};
use gradwire_core::{
    Buffer, CallInfo, ErrorKind, Extension, Message, RemoteFn, ReplyHook, Result, Worker,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, Serializer};

use crate::harness::{Case, Outcome, Rig, case, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    family(
        "tensors",
        [
            case!(tensors_deep_inside_values, "CALL-7"),
            case!(every_element_type, "CALL-8"),
            case!(views_send_only_their_own_elements, "CALL-8"),
            case!(large_tensors_are_not_copied, "CALL-8").needs_transport(),
            case!(updates_never_wait_for_the_network, "CALL-8"),
            case!(a_step_between_two_views_of_a_weight, "CALL-8").once(),
            case!(a_write_between_two_lent_views, "CALL-8").once(),
            case!(operators_in_every_form, "CALL-10"),
            case!(operators_take_part_in_gradients, "CALL-10", "GRAD-11"),
            case!(remote_scalar_gets_its_own_seed, "GRAD-4").once(),
            case!(operator_mistakes_have_their_own_errors, "CALL-10"),
            case!(shapes_must_fit_their_bytes, "FAULT-17"),
        ],
    )
}

const CPU: &Device = &Device::Cpu;
const ECHO: RemoteFn<Tensor, Tensor> = RemoteFn::new("echo");

/// The address and the size of each buffer of the latest call that had any.
#[derive(Default)]
struct Sent(Mutex<Vec<(usize, usize)>>);

impl Extension for Sent {
    fn on_call(&self, _: &CallInfo<'_>, request: &mut Message) -> Result<Option<ReplyHook>> {
        if !request.buffers.is_empty() {
            *self.0.lock() = request.buffers.iter().map(place).collect();
        }
        Ok(None)
    }
}

/// The same for the latest reply, as it arrived.
#[derive(Default)]
struct Arrived(Arc<Mutex<Vec<(usize, usize)>>>);

impl Extension for Arrived {
    fn on_call(&self, call: &CallInfo<'_>, _: &mut Message) -> Result<Option<ReplyHook>> {
        let places = self.0.clone();
        let hook = move |reply: Result<&mut Message, &_>| {
            *places.lock() = reply.iter().flat_map(|reply| &reply.buffers).map(place).collect();
            Ok(())
        };
        Ok((!call.control).then(|| Box::new(hook) as ReplyHook))
    }
}

fn place(buffer: &Buffer) -> (usize, usize) {
    (buffer.as_bytes().as_ptr().addr(), buffer.as_bytes().len())
}

fn address(tensor: &Tensor) -> Outcome<usize> {
    let (Storage::Cpu(storage), layout) = (&*tensor.storage_and_layout().0, tensor.layout()) else {
        return Err("the tensor is not on the CPU".into());
    };
    Ok(storage.as_slice::<f32>()?[layout.start_offset()..].as_ptr().addr())
}

async fn echoing(rig: &Rig) -> Outcome<(Worker, Arc<Sent>, Arc<Arrived>)> {
    let (sent, arrived) = (Arc::new(Sent::default()), Arc::new(Arrived::default()));
    let [a, _] = (rig.workers(|builder| {
        (candle::install(builder).extension(sent.clone()).extension(arrived.clone()))
            .serve(ECHO, |_, tensor| async { Ok(tensor) })
    }))
    .await?;
    Ok((a, sent, arrived))
}

fn counting(dims: &[usize]) -> Outcome<Tensor> {
    Ok(Tensor::arange(0f32, dims.iter().product::<usize>() as f32, CPU)?.reshape(dims)?)
}

fn contents(tensor: &Tensor) -> Outcome<(DType, Vec<usize>, Vec<f64>)> {
    let values = match tensor.elem_count() {
        0 => Vec::new(),
        // candle's direct conversion from this type never returns.
        _ if tensor.dtype() == DType::F8E4M3 => contents(&tensor.to_dtype(DType::F32)?)?.2,
        _ => tensor.flatten_all()?.to_dtype(DType::F64)?.to_vec1()?,
    };
    Ok((tensor.dtype(), tensor.dims().to_vec(), values))
}

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    label: String,
    #[serde(with = "wire")]
    weight: Tensor,
    #[serde(with = "wire")]
    lists: BTreeMap<String, Vec<(u8, Option<Tensor>)>>,
    #[serde(flatten)]
    more: More,
    children: Vec<Record>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum More {
    Nothing,
    Table {
        #[serde(with = "wire")]
        table: HashMap<String, Tensor>,
    },
}

impl Record {
    fn outline(&self, into: &mut Vec<String>) -> Outcome {
        into.push(format!("{} {:?}", self.label, contents(&self.weight)?));
        for (name, list) in &self.lists {
            for (number, tensor) in list {
                into.push(format!(
                    "{name} {number} {:?}",
                    tensor.as_ref().map(contents).transpose()?
                ));
            }
        }
        if let More::Table { table } = &self.more {
            into.push(format!("table of {} {:?}", table.len(), contents(&table["only"])?));
        }
        self.children.iter().try_for_each(|child| child.outline(into))
    }
}

async fn tensors_deep_inside_values(rig: &Rig) -> Outcome {
    const ECHO_ALL: RemoteFn<(Record, Vec<Tensor>), (Record, Vec<Tensor>)> = RemoteFn::new("echo");
    let sent = Arc::new(Sent::default());
    let serve = |builder: gradwire_core::Builder| {
        builder.extension(sent.clone()).serve(ECHO_ALL, |_, all| async { Ok(all) })
    };
    let [a, _] = rig.workers(serve).await?;
    let (repeated, empty, scalar) =
        (counting(&[2, 3])?, counting(&[4, 0, 2])?, Tensor::new(7i64, CPU)?);
    let list = vec![(1, Some(empty.clone())), (2, None), (3, Some(repeated.clone()))];
    let child = Record {
        label: "child".into(),
        weight: scalar,
        lists: [("list".into(), list), ("none".into(), Vec::new())].into(),
        more: More::Table { table: [("only".into(), counting(&[5])?)].into() },
        children: Vec::new(),
    };
    let (label, lists, children) = ("parent".into(), BTreeMap::new(), vec![child.clone(), child]);
    let record = Record { label, weight: repeated.clone(), lists, more: More::Nothing, children };
    let (back, loose) =
        a.call("b", ECHO_ALL, (record.clone(), vec![repeated.clone(), empty])).await?;
    let (mut before, mut after) = (Vec::new(), Vec::new());
    record.outline(&mut before)?;
    back.outline(&mut after)?;
    assert_eq!((after.len(), &after), (11, &before));
    assert_eq!((contents(&loose[0])?, loose[1].dims()), (contents(&repeated)?, &[4, 0, 2][..]));
    assert_eq!(
        (sent.0.lock().len(), loose[0].id()),
        (4, back.weight.id()),
        "a tensor travels once"
    );
    Ok(())
}

async fn every_element_type(rig: &Rig) -> Outcome {
    use DType::*;
    let (a, sent, _) = echoing(rig).await?;
    for dtype in [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3] {
        // Both a size that is copied and one that is lent.
        for rows in [1, 1000] {
            let tensor = counting(&[1, 15])?.repeat((rows, 1))?.to_dtype(dtype)?;
            assert_eq!(contents(&a.call("b", ECHO, tensor.clone()).await?)?, contents(&tensor)?);
            assert_eq!(sent.0.lock()[0].1, rows * 15 * dtype.size_in_bytes());
        }
    }
    Ok(())
}

async fn views_send_only_their_own_elements(rig: &Rig) -> Outcome {
    let (a, sent, _) = echoing(rig).await?;
    let whole = counting(&[100, 120])?;
    let views = [
        whole.t()?,
        whole.narrow(0, 7, 2)?,
        whole.narrow(0, 30, 50)?,
        whole.narrow(1, 5, 3)?,
        whole.narrow(0, 100, 0)?,
        whole.get(99)?.get(119)?,
        whole.get(3)?.broadcast_as((4, 120))?,
        whole.reshape((10, 10, 120))?.permute((2, 0, 1))?.narrow(0, 1, 60)?,
    ];
    for view in views {
        assert_eq!(contents(&a.call("b", ECHO, view.clone()).await?)?, contents(&view)?);
        assert_eq!(sent.0.lock()[0].1, 4 * view.elem_count());
    }
    Ok(())
}

async fn large_tensors_are_not_copied(rig: &Rig) -> Outcome {
    let (a, sent, arrived) = echoing(rig).await?;
    let rows = Var::from_tensor(&counting(&[300, 256])?)?.affine(2.0, 0.0)?.narrow(0, 44, 256)?;
    let echo = async || {
        let back = a.call("b", ECHO, rows.clone()).await?;
        assert_eq!(*sent.0.lock(), [(address(&rows)?, 1 << 18)]);
        assert_eq!(*arrived.0.lock(), [(address(&back)?, 1 << 18)]);
        Outcome::Ok(back.track_op())
    };
    assert!(!echo().await?);
    assert!(a.autograd(async |_| echo().await).await?);
    Ok(())
}

async fn updates_never_wait_for_the_network(rig: &Rig) -> Outcome {
    let (a, sent, _) = echoing(rig).await?;
    let variable = Var::from_tensor(&counting(&[100, 100])?)?;
    let (parameter, view) = (Parameter::new(variable.as_tensor().clone())?, variable.detach());
    a.call("b", ECHO, variable.as_tensor().clone()).await?;
    assert_ne!(sent.0.lock()[0].0, address(&variable)?, "a variable is always copied");

    // A view cannot be told from any other tensor until its parameter is first updated.
    let (borrowing, updates) = (Packed::new(&view)?, Updates::<Candle>::lock(&a).await?);
    let mut prepared = Box::pin(updates.prepare(&parameter));
    assert!(prepared.as_mut().now_or_never().is_none());
    drop(borrowing);
    prepared.await?;

    let (before, saved) = (contents(&view)?, parameter.save());
    let in_flight = a.call("b", ECHO, view);
    assert!(!Candle::is_lent(&variable));
    updates.update(&parameter, None, |_| variable.set(&variable.zeros_like()?))??;
    assert_eq!(contents(&in_flight.await?)?, before);
    assert_eq!((saved.with(contents)?, parameter.version()), (before, 1));
    Ok(())
}

/// Runs a closure in the middle of encoding.
#[derive(Deserialize)]
struct Meanwhile(#[serde(skip)] Mutex<Option<Box<dyn FnOnce() + Send>>>, ());

impl Serialize for Meanwhile {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.lock().take().into_iter().for_each(|work| work());
        [()].serialize(serializer)
    }
}

/// Packs the two rows of `matrix`, and calls `work` in between.
fn pack_rows(matrix: &Tensor, work: impl FnOnce() + Send + 'static) -> Outcome<Packed> {
    let meanwhile = Meanwhile(Mutex::new(Some(Box::new(work))), ());
    Ok(Packed::new(&(matrix.get(0)?, meanwhile, matrix.get(1)?))?)
}

fn sums_of_rows(packed: Packed) -> Outcome<[f32; 2]> {
    let (first, _, second): (Tensor, Meanwhile, Tensor) = packed.unpack()?;
    Ok([first.sum_all()?.to_scalar()?, second.sum_all()?.to_scalar()?])
}

async fn a_step_between_two_views_of_a_weight(_: &Rig) -> Outcome {
    let weight = Weight::new("w", &Tensor::ones((2, 4096), DType::F32, CPU)?)?;
    let mut optimizer = LocalOptimizer::new([weight.clone()], Sgd::new(0.5))?;
    let (variable, gradients) = (weight.tensor().clone(), weight.tensor().sum_all()?.backward()?);
    let packed = pack_rows(weight.tensor(), move || {
        assert!(!Candle::is_lent(&variable), "the first view has locked the weight");
        optimizer.step(&gradients).expect("the step succeeds");
    })?;
    assert_eq!(sums_of_rows(packed)?, [4096.0, 2048.0]);
    Ok(())
}

/// A bare variable is no weight, so its views are lent and `Var::set` waits for them.
async fn a_write_between_two_lent_views(_: &Rig) -> Outcome {
    let variable = Var::ones((2, 4096), DType::F32, CPU)?;
    let (view, zeros) = (variable.detach(), variable.zeros_like()?);
    let (send_writer, writer) = std::sync::mpsc::channel();
    let packed = pack_rows(&view.clone(), move || {
        let lock = StorageRef::rwlock(&view.storage_and_layout().0);
        assert!(lock.is_locked(), "the first view was copied");
        send_writer.send(thread::spawn(move || variable.set(&zeros))).expect("the case listens");
        while !lock.is_locked_exclusive() {
            thread::yield_now();
        }
    })?;
    assert_eq!(sums_of_rows(packed)?, [4096.0; 2]);
    Ok(writer.recv()?.join().map_err(|_| "the writer panicked")??)
}

async fn operators_in_every_form(rig: &Rig) -> Outcome {
    let [a, _] = rig.workers(candle::install).await?;
    let (x, y) = (counting(&[2, 3])?.affine(1.0, -2.0)?, counting(&[2, 3])?.affine(0.5, 1.0)?);
    let (row, large) = (y.get(0)?, counting(&[200, 200])?);
    let op = |name, first: &Tensor| Operator::new(name).arg(first);
    let table = [
        (op("add", &x).arg(&y), &x + &y),
        (op("add", &x).arg(&row), x.broadcast_add(&row)),
        (op("add", &large).arg(1.0), &large + 1.0),
        (op("sub", &x).arg(&y), &x - &y),
        (op("mul", &x).arg(3.0), &x * 3.0),
        (op("div", &x).arg(&y), &x / &y),
        (op("matmul", &x).arg(y.t()?), x.matmul(&y.t()?)),
        (op("sum", &x), x.sum_all()),
        (op("sum", &x).arg(1), x.sum(1)),
        (op("mean", &x), x.mean_all()),
        (op("mean", &x).arg(0), x.mean(0)),
        (op("relu", &x), x.relu()),
        (op("neg", &x), x.neg()),
        (op("exp", &x), x.exp()),
        (op("log", &y), y.log()),
        (op("sqrt", &y), y.sqrt()),
        (op("tanh", &x), x.tanh()),
        (op("reshape", &x).arg([3, 2]), x.reshape((3, 2))),
        (Operator::new("cat").arg(vec![x.clone(), y.clone()]).arg(1), Tensor::cat(&[&x, &y], 1)),
        (Operator::new("ones").arg([2, 2]), Tensor::ones((2, 2), DType::F32, CPU)),
        (Operator::new("zeros").arg([3]).arg(DType::I64), Tensor::zeros(3, DType::I64, CPU)),
    ];
    for (operator, expected) in table {
        let results = [
            a.call("b", OPERATOR, operator.clone()).await?,
            a.call_blocking("b", OPERATOR, operator.clone())?,
            a.remote("b", OPERATOR, operator.clone())?.fetch().await?,
        ];
        let expected = contents(&expected?)?;
        for result in results {
            assert_eq!(contents(&result)?, expected, "{operator:?}");
        }
    }
    Ok(())
}

async fn operators_take_part_in_gradients(rig: &Rig) -> Outcome {
    let [a, _] = rig.workers(candle::install).await?;
    let x = Var::from_tensor(&counting(&[2, 3])?.affine(1.0, -1.5)?)?;
    let w = Var::from_tensor(&counting(&[3, 2])?.to_dtype(DType::F64)?)?;
    let product = x.to_dtype(DType::F64)?.matmul(&w)?;
    let expected = Tensor::cat(&[&product.relu()?, &product], 0)?.sum_all()?.backward()?;
    let op = |name, first: &Tensor| Operator::new(name).arg(first);
    Ok(a.autograd_blocking(|context| {
        let product = a.call_blocking("b", OPERATOR, op("matmul", &x).arg(w.as_tensor()))?;
        let positive = a.remote("b", OPERATOR, op("relu", &product))?.fetch().wait()?;
        let both =
            a.call("b", OPERATOR, Operator::new("cat").arg(vec![positive, product])).wait()?;
        context.backward_blocking(&a.call_blocking("b", OPERATOR, op("sum", &both))?)?;
        for variable in [&x, &w] {
            let found = context.gradient(variable)?.ok_or("it has a gradient")?.to_dense()?;
            assert_eq!(
                contents(&found)?,
                contents(expected.get(variable).ok_or("it has one locally")?)?
            );
        }
        Ok(())
    })?)
}

async fn operator_mistakes_have_their_own_errors(rig: &Rig) -> Outcome {
    let [a, _] = rig.workers(candle::install).await?;
    let (x, op) = (counting(&[2, 3])?, Operator::new);
    let table = [
        (
            op("frobnicate").arg(&x),
            ErrorKind::UnknownFunction,
            "no built-in operator \"frobnicate\"",
        ),
        (op("add").arg(&x), ErrorKind::Invalid, "`add` takes 2 arguments, but got 1"),
        (op("sum"), ErrorKind::Invalid, "`sum` takes 1 or 2 arguments, but got 0"),
        (
            op("relu").arg(1.0),
            ErrorKind::Decode,
            "argument 0 of `relu` must be a tensor, but is a number",
        ),
        (op("exp").arg(x.to_dtype(DType::I64)?), ErrorKind::Decode, "must be a tensor of floats"),
        (
            op("div").arg(x.to_dtype(DType::U8)?).arg(0.0),
            ErrorKind::Decode,
            "must be a tensor of floats",
        ),
        (
            op("add").arg(x.to_dtype(DType::F64)?).arg(x.to_dtype(DType::F8E4M3)?),
            ErrorKind::Decode,
            "a wider type",
        ),
        (op("matmul").arg(&x).arg(&x), ErrorKind::Failed, "shape mismatch"),
        (op("ones").arg([1 << 20, 1 << 20]), ErrorKind::LimitExceeded, "message_bytes"),
        (op("zeros").arg([usize::MAX, 2]), ErrorKind::LimitExceeded, "address space"),
    ];
    for (operator, kind, words) in table {
        fails_with(a.call("b", OPERATOR, operator).await, kind, &[words]);
    }
    Ok(())
}

/// Is encoded as a tensor is: the element type's code, the shape, and a buffer of that many bytes.
#[derive(Deserialize)]
struct Forged(u8, Vec<usize>, usize);

impl Serialize for Forged {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let index = wire::attach(Some(0), || Ok(Buffer::from_vec(vec![0u8; self.2])));
        serializer
            .collect_map([(KEY, (self.0, &self.1, index.map_err(serde::ser::Error::custom)?, ()))])
    }
}

async fn shapes_must_fit_their_bytes(rig: &Rig) -> Outcome {
    const COUNT: RemoteFn<Vec<Tensor>, usize> = RemoteFn::new("count");
    const FORGE: RemoteFn<Vec<Forged>, usize> = RemoteFn::new("count");
    const F32: u8 = 7;
    let count =
        |_, tensors: Vec<Tensor>| async move { Ok(tensors.iter().map(Tensor::elem_count).sum()) };
    let [a, _] = rig.workers(|builder| builder.serve(COUNT, count)).await?;
    let table = [
        (vec![Forged(F32, vec![2, 3], 20)], ErrorKind::Decode, "takes 24 bytes, but came with 20"),
        (vec![Forged(F32, vec![1 << 40], 4)], ErrorKind::Decode, "but came with 4"),
        (vec![Forged(F32, vec![], 0)], ErrorKind::Decode, "takes 4 bytes"),
        (vec![Forged(F32, vec![1 << 32, 1 << 32], 0)], ErrorKind::LimitExceeded, "address space"),
        (
            vec![Forged(F32, vec![0, 1 << 40, 1 << 40], 0)],
            ErrorKind::LimitExceeded,
            "address space",
        ),
        (vec![Forged(F32, vec![1; 65], 4)], ErrorKind::LimitExceeded, "limit of 64"),
        (vec![Forged(200, vec![1], 4)], ErrorKind::Decode, "no element type"),
        (
            vec![Forged(F32, vec![1], 4), Forged(F32, vec![9], 4)],
            ErrorKind::Decode,
            "share a buffer",
        ),
    ];
    for (forged, kind, words) in table {
        fails_with(a.call("b", FORGE, forged).await, kind, &[words]);
    }
    assert_eq!(a.call("b", FORGE, vec![Forged(F32, vec![2, 3], 24)]).await?, 6);
    Ok(())
}

/// The engine has a shorter way for a sweep from one `f32` scalar, and a shorter still if its seed is 1.
async fn remote_scalar_gets_its_own_seed(rig: &Rig) -> Outcome {
    const SQUARES: RemoteFn<Tensor, Tensor> = RemoteFn::new("squares");
    let serve = |builder| {
        candle::install(builder).serve(SQUARES, |_, x| async move { Ok(x.sqr()?.sum_all()?) })
    };
    let ([a, _b], x) = (rig.workers(serve).await?, Var::new(&[1f32, 2.0], CPU)?.into_inner());
    for factor in [1f32, -3.0] {
        let gradient = a.autograd(async |context| {
            context
                .backward(&(a.call("b", SQUARES, x.clone()).await? * f64::from(factor))?)
                .await?;
            Ok(context.gradient(&x)?.ok_or("it has a gradient")?.to_dense()?.to_vec1::<f32>()?)
        });
        assert_eq!(gradient.await?, [2.0 * factor, 4.0 * factor]);
    }
    Ok(())
}
