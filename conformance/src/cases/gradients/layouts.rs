//! Strided and sparse tensors, which other engines than candle send.

use gradwire_autograd::candle::candle_core::Tensor;
use gradwire_autograd::tensor::{self, Buffers, Description, ElementType, Layout};
use gradwire_core::{Buffer, ErrorKind, RemoteFn};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::harness::{Case, Outcome, Rig, case, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(strided_and_sparse_tensors_go_there_and_back, "CALL-42"),
        case!(candle_refuses_other_layouts, "CALL-42"),
    ];
    family("tensors", cases)
}

/// A tensor of `i64` in any layout.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Array {
    shape: Vec<usize>,
    layout: Layout,
    values: Vec<i64>,
    indices: Option<Vec<i64>>,
}

impl Array {
    /// The transpose of `[[1, 2], [3, 4]]`.
    pub(super) fn strided() -> Self {
        let layout = Layout::Strided(vec![1, 2]);
        Self { shape: vec![2, 2], layout, values: vec![1, 2, 3, 4], indices: None }
    }

    /// Of `count` elements in a matrix of 4 by 300: 5 at (1, 299), 6 at (2, 298), and so on.
    pub(super) fn sparse(count: usize) -> Self {
        let numbers = 0..count as i64;
        let rows = numbers.clone().map(|n| (n + 1) % 4);
        let indices = rows.chain(numbers.clone().map(|n| 299 - n % 300)).collect();
        Self {
            shape: vec![4, 300],
            layout: Layout::Sparse { dimensions: 2, count, is_coalesced: count <= 3 },
            values: numbers.map(|n| n + 5).collect(),
            indices: Some(indices),
        }
    }
}

impl Serialize for Array {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let describe = || {
            Description::contiguous(ElementType::I64, &self.shape)?.with_layout(self.layout.clone())
        };
        let export = |_: &_| {
            let mut buffers = Buffers::new(Buffer::from_vec(self.values.clone()));
            buffers.indices = self.indices.clone().map(Buffer::from_vec);
            Ok(buffers)
        };
        tensor::serialize(
            serializer,
            Some(std::ptr::from_ref(self).addr() as u64),
            describe,
            export,
        )
    }
}

impl<'de> Deserialize<'de> for Array {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        tensor::deserialize(deserializer, |description, buffers| {
            Ok(Self {
                shape: description.shape().into(),
                layout: description.layout().clone(),
                values: buffers.values.into_vec()?,
                indices: buffers.indices.map(Buffer::into_vec).transpose()?,
            })
        })
    }
}

/// It is written as one array that appears twice.
#[derive(Deserialize)]
struct Twice(Array, Array);

impl Serialize for Twice {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.0, &self.0).serialize(serializer)
    }
}

async fn strided_and_sparse_tensors_go_there_and_back(rig: &Rig) -> Outcome {
    const ECHO: RemoteFn<Twice, (Array, Array)> = RemoteFn::new("echo");
    let serve = |builder: gradwire_core::Builder| {
        builder.serve(ECHO, |_, Twice(first, second)| async move { Ok((first, second)) })
    };
    let [a, _b] = rig.workers(serve).await?;
    let echo = |array: &Array| a.call("b", ECHO, Twice(array.clone(), array.clone()));
    let expanded = Layout::Strided(vec![0, 0]);
    let expanded = Array { layout: expanded, values: vec![9], ..Array::strided() };
    for array in [Array::strided(), expanded].into_iter().chain([0, 2, 50_000].map(Array::sparse)) {
        assert!(echo(&array).await? == (array.clone(), array.clone()), "{:?}", array.layout);
    }
    let outside = Array { shape: vec![4, 299], ..Array::sparse(2) };
    fails_with(echo(&outside).await, ErrorKind::Encode, &["index outside its shape"]);
    let short = Array { values: vec![1, 2, 3], ..Array::strided() };
    fails_with(echo(&short).await, ErrorKind::Encode, &["takes 32 bytes"]);
    Ok(())
}

async fn candle_refuses_other_layouts(rig: &Rig) -> Outcome {
    const SERVED: RemoteFn<Tensor, Vec<Vec<i64>>> = RemoteFn::new("rows");
    const CALLED: RemoteFn<Array, Vec<Vec<i64>>> = RemoteFn::new("rows");
    let [a, _b] = rig
        .workers(|builder| builder.serve(SERVED, |_, tensor| async move { Ok(tensor.to_vec2()?) }))
        .await?;
    for (array, layout) in [(Array::strided(), "Strided"), (Array::sparse(2), "Sparse")] {
        let words = ["candle receives only contiguous tensors", layout];
        fails_with(a.call("b", CALLED, array).await, ErrorKind::Decode, &words);
    }
    let contiguous = Array { layout: Layout::Contiguous, ..Array::strided() };
    assert_eq!(a.call("b", CALLED, contiguous).await?, [[1, 2], [3, 4]]);
    Ok(())
}
