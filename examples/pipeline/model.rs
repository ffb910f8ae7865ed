//! A small transformer that predicts the next byte, cut into three stages.

use gradwire::candle_core::{Device, Module, Result, Tensor};
use gradwire::nn::{Attention, Embedding, LayerNorm, Linear, Model, Weights, ops};

/// How many bytes the model sees at once.
pub(crate) const CONTEXT: usize = 16;
pub(crate) const STAGES: u32 = 3;
const BYTES: usize = 256;
const WIDTH: usize = 32;
const HEADS: usize = 2;

/// Each stage has one block. The first also has the embeddings, and the last the output layer.
pub(crate) fn stage((index, seed): (u32, u64)) -> Result<Model> {
    Model::build(&format!("stage{index}"), seed, |weights| {
        let mut layers: Vec<Box<dyn Module + Send + Sync>> = Vec::new();
        if index == 0 {
            layers.push(Box::new(embeddings(weights)?));
        }
        layers.push(Box::new(attention(&weights.pp("attention"))?));
        layers.push(Box::new(feed_forward(&weights.pp("feed_forward"))?));
        if index == STAGES - 1 {
            layers.push(Box::new(LayerNorm::new(&weights.pp("norm"), WIDTH, 1e-5)?));
            layers.push(Box::new(Linear::new(&weights.pp("output"), WIDTH, BYTES)?));
        }
        Ok(move |x: &Tensor| layers.iter().try_fold(x.clone(), |x, layer| layer.forward(&x)))
    })
}

fn embeddings(weights: &Weights) -> Result<impl Module + use<>> {
    let bytes = Embedding::new(&weights.pp("bytes"), BYTES, WIDTH)?;
    let places = Embedding::new(&weights.pp("places"), CONTEXT, WIDTH)?;
    let all_places = Tensor::arange(0, CONTEXT as u32, &Device::Cpu)?;
    Ok(move |text: &Tensor| text.apply(&bytes)?.broadcast_add(&all_places.apply(&places)?))
}

fn attention(weights: &Weights) -> Result<impl Module + use<>> {
    let norm = LayerNorm::new(&weights.pp("norm"), WIDTH, 1e-5)?;
    let projection = |name| Linear::without_bias(&weights.pp(name), WIDTH, WIDTH);
    let (query, key, value) = (projection("query")?, projection("key")?, projection("value")?);
    let output = Linear::new(&weights.pp("output"), WIDTH, WIDTH)?;
    Ok(move |x: &Tensor| {
        let normal = x.apply(&norm)?;
        let [query, key, value] = [&query, &key, &value].map(|layer| normal.apply(layer));
        x + Attention::causal(HEADS).forward(&query?, &key?, &value?)?.apply(&output)?
    })
}

fn feed_forward(weights: &Weights) -> Result<impl Module + use<>> {
    let norm = LayerNorm::new(&weights.pp("norm"), WIDTH, 1e-5)?;
    let up = Linear::new(&weights.pp("up"), WIDTH, 2 * WIDTH)?;
    let down = Linear::new(&weights.pp("down"), 2 * WIDTH, WIDTH)?;
    Ok(move |x: &Tensor| x + ops::silu(&x.apply(&norm)?.apply(&up)?)?.apply(&down)?)
}
