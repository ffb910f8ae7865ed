//! GPT-2, or any stretch of its layers, with the names that transformers gives their weights.

use std::ops::Range;

use gradwire::candle_core::{Result, Tensor, bail};
use gradwire::nn::{
    Attention, Dropout, Embedding, LayerNorm, Linear, Model, MultiModule, Safetensors, Weights, ops,
};
use serde::{Deserialize, Serialize};

pub(crate) const TOKENS: &str = "transformer.wte";
pub(crate) const OUTPUT: &str = "lm_head";

/// The part of `config.json` that matters here, with transformers' defaults.
#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    pub(crate) vocab_size: usize,
    pub(crate) n_positions: usize,
    n_embd: usize,
    n_layer: usize,
    n_head: usize,
    n_inner: Option<usize>,
    activation_function: String,
    layer_norm_epsilon: f64,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    pub(crate) tie_word_embeddings: bool,
    pub(crate) embd_pdrop: f64,
    pub(crate) attn_pdrop: f64,
    pub(crate) resid_pdrop: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 50257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: "gelu_new".into(),
            layer_norm_epsilon: 1e-5,
            scale_attn_weights: true,
            scale_attn_by_inverse_layer_idx: false,
            tie_word_embeddings: true,
            embd_pdrop: 0.1,
            attn_pdrop: 0.1,
            resid_pdrop: 0.1,
        }
    }
}

/// GPT-2 stores the matrices of its blocks with a row for each input.
pub(crate) fn with_layouts(files: Safetensors) -> Safetensors {
    ["c_attn", "c_proj", "c_fc"].into_iter().fold(files, Safetensors::transpose)
}

/// What one stage has.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Part {
    config: Config,
    files: Safetensors,
    has_input: bool,
    blocks: Range<usize>,
    has_output: bool,
}

/// Deals the layers out so that the stages have about the same work.
pub(crate) fn split(config: &Config, files: &Safetensors, stages: usize) -> Result<Vec<Part>> {
    let blocks = config.n_layer;
    let Some(spare) = blocks.saturating_add(2).checked_sub(stages) else {
        bail!("a model of {blocks} blocks can have at most {} stages", blocks + 2)
    };
    // The output layer is as much work as this many blocks.
    let output = config.vocab_size as f64 / (12.0 * config.n_embd as f64);
    let with_output = ((blocks as f64 + output) / stages as f64 - output).round() as usize;
    let before = blocks - with_output.min(spare).min(blocks);
    let start = |stage: usize| (before * stage).checked_div(stages - 1).unwrap_or(0);
    let part = |stage: usize| Part {
        config: config.clone(),
        files: files.clone(),
        has_input: stage == 0,
        blocks: start(stage)..if stage + 1 == stages { blocks } else { start(stage + 1) },
        has_output: stage + 1 == stages,
    };
    Ok((0..stages).map(part).collect())
}

/// Its inputs are the tokens or the hidden states, and the keys for dropout.
pub(crate) fn build(part: &Part) -> crate::Result<Model> {
    let (config, all) = (&part.config, Weights::seeded(0).pretrained(&part.files)?);
    let block = |index| Block::new(&all.pp("transformer.h").pp(index), config, index);
    let stage = Stage {
        input: part.has_input.then(|| Input::new(&all, config)).transpose()?,
        blocks: part.blocks.clone().map(block).collect::<Result<_>>()?,
        output: part.has_output.then(|| Output::new(&all, config)).transpose()?,
    };
    Ok(Model::new_multi(&all, stage)?)
}

struct Stage {
    input: Option<Input>,
    blocks: Vec<Block>,
    output: Option<Output>,
}

impl MultiModule for Stage {
    fn forward_multi(&self, inputs: &[Tensor], training: bool) -> Result<Vec<Tensor>> {
        let [x, keys] = inputs else { bail!("a stage takes two tensors") };
        let mut x = match &self.input {
            Some(input) => input.forward(x, keys, training)?,
            None => x.clone(),
        };
        for block in &self.blocks {
            x = block.forward(&x, keys, training)?;
        }
        if let Some(Output { norm, logits }) = &self.output {
            x = x.apply(norm)?.apply(logits)?;
        }
        Ok(vec![x])
    }
}

struct Input {
    tokens: Embedding,
    positions: Embedding,
    dropout: Dropout,
}

impl Input {
    fn new(all: &Weights, config: &Config) -> Result<Self> {
        Ok(Self {
            tokens: Embedding::new(&all.pp(TOKENS), config.vocab_size, config.n_embd)?,
            positions: Embedding::new(
                &all.pp("transformer.wpe"),
                config.n_positions,
                config.n_embd,
            )?,
            dropout: Dropout::new(&all.pp("transformer.drop"), config.embd_pdrop)?,
        })
    }

    fn forward(&self, tokens: &Tensor, keys: &Tensor, training: bool) -> Result<Tensor> {
        let positions = Tensor::arange(0, tokens.dim(1)? as u32, tokens.device())?;
        let x = tokens.apply(&self.tokens)?.broadcast_add(&positions.apply(&self.positions)?)?;
        self.dropout.forward(&x, keys, training)
    }
}

struct Output {
    norm: LayerNorm,
    logits: Linear,
}

impl Output {
    fn new(all: &Weights, config: &Config) -> Result<Self> {
        // In one process the same name gives the same weight. On another stage it gives a copy, to be tied.
        let name = if config.tie_word_embeddings { TOKENS } else { OUTPUT };
        Ok(Self {
            norm: LayerNorm::new(
                &all.pp("transformer.ln_f"),
                config.n_embd,
                config.layer_norm_epsilon,
            )?,
            logits: Linear::without_bias(&all.pp(name), config.n_embd, config.vocab_size)?,
        })
    }
}

struct Block {
    norms: [LayerNorm; 2],
    project: Linear,
    attention: Attention,
    merge: Linear,
    up: Linear,
    activation: fn(&Tensor) -> Result<Tensor>,
    down: Linear,
    /// Within attention, after it, and after the feed-forward layers.
    dropouts: [Dropout; 3],
}

impl Block {
    fn new(own: &Weights, config: &Config, index: usize) -> Result<Self> {
        let (width, inner) = (config.n_embd, config.n_inner.unwrap_or(4 * config.n_embd));
        let norm = |name| LayerNorm::new(&own.pp(name), width, config.layer_norm_epsilon);
        let mut scale = 1.0;
        if config.scale_attn_weights {
            scale /= (width as f64 / config.n_head as f64).sqrt();
        }
        if config.scale_attn_by_inverse_layer_idx {
            scale /= (index + 1) as f64;
        }
        Ok(Self {
            norms: [norm("ln_1")?, norm("ln_2")?],
            project: Linear::new(&own.pp("attn.c_attn"), width, 3 * width)?,
            attention: Attention::causal(config.n_head).scale(scale),
            merge: Linear::new(&own.pp("attn.c_proj"), width, width)?,
            up: Linear::new(&own.pp("mlp.c_fc"), width, inner)?,
            activation: match config.activation_function.as_str() {
                "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => ops::gelu_tanh,
                "gelu" => ops::gelu,
                "silu" | "swish" => ops::silu,
                "relu" => Tensor::relu,
                other => bail!("the activation {other:?} is not one that this example knows"),
            },
            down: Linear::new(&own.pp("mlp.c_proj"), inner, width)?,
            dropouts: [
                Dropout::new(&own.pp("attn.attn_dropout"), config.attn_pdrop)?,
                Dropout::new(&own.pp("attn.resid_dropout"), config.resid_pdrop)?,
                Dropout::new(&own.pp("mlp.dropout"), config.resid_pdrop)?,
            ],
        })
    }

    fn forward(&self, x: &Tensor, keys: &Tensor, training: bool) -> Result<Tensor> {
        let attention = self.attention.clone().dropout(&self.dropouts[0], keys, training);
        let mixed = attention.forward_packed(&x.apply(&self.norms[0])?.apply(&self.project)?)?;
        let x = (x + self.dropouts[1].forward(&mixed.apply(&self.merge)?, keys, training)?)?;
        let inner = (self.activation)(&x.apply(&self.norms[1])?.apply(&self.up)?)?;
        x + self.dropouts[2].forward(&inner.apply(&self.down)?, keys, training)?
    }
}
