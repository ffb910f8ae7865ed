//! A GPT-2 of two blocks whose tokens are bytes, in a folder as transformers saves one.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use gradwire::candle_core::{Device, Tensor, safetensors};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

const WEIGHTS: &str = "model.safetensors";

pub(crate) fn write(folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    let config = serde_json::json!({
        "model_type": "gpt2", "vocab_size": 256, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2,
    });
    let mut letters = Vec::from_iter(ByteLevel::alphabet());
    letters.sort_unstable();
    let vocabulary = serde_json::json!(BTreeMap::from_iter(letters.into_iter().zip(0..256)));
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("vocab.json"), vocabulary.to_string()).unwrap();
    fs::write(folder.join("merges.txt"), "#version: 0.2\n").unwrap();

    let (mut random, mut tensors) = (fastrand::Rng::with_seed(0), HashMap::new());
    let mut add = |name: String, shape: &[usize]| {
        let values = Vec::from_iter((0..shape.iter().product()).map(|_: usize| random.f32() - 0.5));
        let tensor = Tensor::from_vec(values, shape, &Device::Cpu).unwrap();
        tensors.insert(format!("transformer.{name}"), tensor);
    };
    add("wte.weight".into(), &[256, 8]);
    add("wpe.weight".into(), &[16, 8]);
    let block: [(&str, &[usize]); 6] = [
        ("ln_1", &[8]),
        ("attn.c_attn", &[8, 24]),
        ("attn.c_proj", &[8, 8]),
        ("ln_2", &[8]),
        ("mlp.c_fc", &[8, 32]),
        ("mlp.c_proj", &[32, 8]),
    ];
    let blocks = (0..2).flat_map(|at| block.map(|(name, shape)| (format!("h.{at}.{name}"), shape)));
    for (layer, shape) in blocks.chain([("ln_f".into(), &[8][..])]) {
        add(format!("{layer}.weight"), shape);
        add(format!("{layer}.bias"), &shape[shape.len() - 1..]);
    }
    safetensors::save(&tensors, folder.join(WEIGHTS)).unwrap();
}

/// The shape of each tensor in a model's folder.
pub(crate) fn shapes(folder: &Path) -> BTreeMap<String, Vec<usize>> {
    let tensors = safetensors::load(folder.join(WEIGHTS), &Device::Cpu).unwrap();
    tensors.into_iter().map(|(name, tensor)| (name, tensor.dims().to_vec())).collect()
}
