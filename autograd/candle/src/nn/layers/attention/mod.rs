//! Scaled dot-product attention as one operation.

mod heads;

use candle_core::{DType, Result, Tensor, bail};

use self::heads::{Heads, Part};
use super::dropout::Dropout;
use crate::float::{widen, with_float};

/// Mixes values by how well queries match their keys, in several heads. It has no weights.
///
/// Tensors have the shape `(batch, length, heads * head_width)`, as projections give and take them.
/// The scores are never stored whole, so memory grows with the length and not with its square. A query
/// that may see no key gives zeros.
///
/// ```
/// use gradwire::candle_core::{Device, Tensor};
/// use gradwire::nn::Attention;
///
/// let x = Tensor::new(&[[[1f32, 2.0], [3.0, 4.0], [5.0, 6.0]]], &Device::Cpu)?;
/// let is_text = Tensor::new(&[[0u8, 1, 1]], &Device::Cpu)?;
/// let y = Attention::causal(1).key_mask(&is_text).forward(&x, &x, &x)?;
/// assert_eq!(y.to_vec3::<f32>()?[0][..2], [[0.0, 0.0], [3.0, 4.0]]);
/// # Ok::<(), gradwire::Failure>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention {
    heads: usize,
    is_causal: bool,
    scale: Option<f64>,
    key_mask: Option<Tensor>,
    dropout: Option<(Dropout, Tensor)>,
}

impl Attention {
    /// Each query sees every key.
    pub fn full(heads: usize) -> Self {
        Self { heads, is_causal: false, scale: None, key_mask: None, dropout: None }
    }

    /// Each query sees the keys up to its own position. If there are more keys, as with a cache, the
    /// queries are those of the last positions.
    pub fn causal(heads: usize) -> Self {
        Self { is_causal: true, ..Self::full(heads) }
    }

    /// Multiplies the scores by `scale`, in place of one over the root of a head's width.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides the keys at which `mask`, of shape `(batch, keys)`, is zero, as for padding.
    pub fn key_mask(self, mask: &Tensor) -> Self {
        Self { key_mask: Some(mask.detach()), ..self }
    }

    /// Applies `dropout` to the attention's probabilities, as [`Dropout::forward`] would.
    pub fn dropout(self, dropout: &Dropout, keys: &Tensor, training: bool) -> Self {
        Self { dropout: training.then(|| (*dropout, keys.clone())), ..self }
    }

    /// The result has the shape of `query`. `key` and `value` may have fewer heads, each of which then
    /// serves a group of the query's.
    pub fn forward(&self, query: &Tensor, key: &Tensor, value: &Tensor) -> Result<Tensor> {
        let ((batch, _, width), (key_batch, _, key_width)) = (query.dims3()?, key.dims3()?);
        let is_alike = |x: &Tensor| (x.dtype(), x.shape()) == (query.dtype(), key.shape());
        if batch != key_batch || !is_alike(key) || !is_alike(value) {
            let [query, key, value] = [query, key, value].map(|x| (x.dtype(), x.dims()));
            bail!("a query of {query:?} does not fit a key of {key:?} and a value of {value:?}")
        }
        let part = |input, stride| Part { input, offset: 0, stride };
        let parts = [part(0, width), part(1, key_width), part(2, key_width)];
        self.run(&[query, key, value], parts, (width, key_width))
    }

    /// The same for queries, keys and values that lie side by side in the last dimension, as one
    /// projection gives them. That saves taking them apart, and joining their gradients.
    pub fn forward_packed(&self, packed: &Tensor) -> Result<Tensor> {
        let stride = packed.dims3()?.2;
        if !stride.is_multiple_of(3) {
            bail!("a tensor of shape {:?} does not divide into three", packed.shape())
        }
        let parts = [0, 1, 2].map(|third| Part { input: 0, offset: third * stride / 3, stride });
        self.run(&[packed], parts, (stride / 3, stride / 3))
    }

    fn run(&self, inputs: &[&Tensor], parts: [Part; 3], widths: (usize, usize)) -> Result<Tensor> {
        let (query, key, count) = (inputs[0], inputs[parts[1].input], self.heads);
        let ((batch, queries, _), keys) = (query.dims3()?, key.dim(1)?);
        let width = widths.0.checked_div(count).unwrap_or(0);
        let divides = |whole: usize, part| whole > 0 && whole.is_multiple_of(part);
        if !(divides(widths.0, count) && divides(widths.1, width) && divides(widths.0, widths.1)) {
            let (query, key) = widths;
            bail!(
                "queries of width {query} and keys of width {key} do not divide into {count} heads"
            )
        }
        if self.is_causal && keys < queries {
            bail!("causal attention needs a key for each query, and has {keys} for {queries}")
        }
        let key_mask = self.key_mask.as_ref().map(|mask| {
            if mask.dims() != [batch, keys] {
                bail!("a mask of shape {:?} does not fit {batch} rows of {keys} keys", mask.shape())
            }
            mask.to_dtype(DType::F32)?.ne(0.0)?.flatten_all()?.to_vec1()
        });
        let dropout = self.dropout.as_ref().map(|(dropout, keys)| dropout.masks(query, keys, true));
        let heads = Heads {
            parts,
            batch,
            queries,
            keys,
            count,
            group: widths.0 / widths.1,
            width,
            is_causal: self.is_causal,
            scale: self.scale.unwrap_or((width as f64).sqrt().recip()),
            key_mask: key_mask.transpose()?,
            dropout: dropout.transpose()?.flatten(),
        };
        let inputs = inputs.iter().copied().map(widen).collect::<Result<Vec<_>>>()?;
        with_float!(query.dtype(), F => heads.forward::<F>(&inputs))?.to_dtype(query.dtype())
    }
}
