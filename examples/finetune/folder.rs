//! A model's folder: the user's own, or one that the hub's client fills.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::path::{Component, Path, PathBuf};

use gradwire::Failure;
use gradwire::nn::Safetensors;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Tokenizer};

use crate::gpt2::{self, Config, OUTPUT, TOKENS};
use crate::{Result, hub, text};

pub(crate) const CONFIG: &str = "config.json";
const END_OF_TEXT: &str = "<|endoftext|>";
/// What else transformers may want beside the weights. No model has all of them.
pub(crate) const COMPANIONS: [&str; 7] = [
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
];

pub(crate) struct Folder(PathBuf);

pub(crate) fn about(path: &Path, cause: impl Display) -> Failure {
    format!("{}: {cause}", path.display()).into()
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&text::read(path)?).map_err(|cause| about(path, cause))
}

/// It replaces the file whole, and so leaves alone what a link there points to, as in the hub's cache.
fn write(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_extension("partial");
    fs::write(&draft, text).and_then(|()| fs::rename(&draft, path)).map_err(|it| about(path, it))
}

impl Folder {
    pub(crate) fn find(model: &Path) -> Result<Self> {
        if model.is_dir() {
            return Ok(Self(model.into()));
        }
        let mut parts = model.components();
        let is_name =
            parts.clone().count() <= 2 && parts.all(|it| matches!(it, Component::Normal(_)));
        let name = model.to_str().filter(|_| is_name && !model.exists());
        let name = name.ok_or_else(|| about(model, "there is no such folder"))?;
        hub::download(name).map(Self).map_err(|cause| about(model, cause))
    }

    pub(crate) fn config(&self) -> Result<Config> {
        #[derive(Deserialize)]
        struct Kind {
            model_type: Option<String>,
        }
        let path = self.0.join(CONFIG);
        match read_json::<Kind>(&path)?.model_type {
            Some(other) if other != "gpt2" => {
                Err(about(&path, format!("it is a {other:?} model, not GPT-2")))
            }
            _ => read_json(&path),
        }
    }

    pub(crate) fn weights(&self, config: &Config) -> Result<Safetensors> {
        let mut files = gpt2::with_layouts(Safetensors::new(&self.0));
        let names = files.names()?;
        // Of two tied weights, a file may have either.
        if config.tie_word_embeddings && !names.iter().any(|name| name.ends_with("wte.weight")) {
            files = files.rename(TOKENS, OUTPUT);
        }
        // Some were saved from the bare transformer.
        if !names.iter().any(|name| name.starts_with("transformer.")) {
            files = files.rename("transformer", "");
        }
        Ok(files)
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer> {
        let [whole, vocabulary, merges, added, ..] = COMPANIONS.map(|name| self.0.join(name));
        if whole.exists() || !vocabulary.exists() {
            let mut tokenizer: Tokenizer =
                text::read(&whole)?.parse().map_err(|it| about(&whole, it))?;
            tokenizer.with_padding(None).with_truncation(None).map_err(|it| about(&whole, it))?;
            return Ok(tokenizer);
        }
        let lines = text::read(&merges)?;
        let pairs = lines.lines().filter(|line| !line.starts_with("#version"));
        let pairs =
            pairs.filter_map(|line| line.split_once(' ')).map(|(a, b)| (a.into(), b.into()));
        let vocabulary: tokenizers::models::bpe::Vocab = read_json(&vocabulary)?;
        let model = BPE::builder().vocab_and_merges(vocabulary, pairs.collect()).build();
        let mut tokenizer = Tokenizer::new(model.map_err(|cause| about(&merges, cause))?);
        tokenizer.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(false)));
        // They are numbered as they are added, unless the vocabulary has them.
        let added: BTreeMap<String, u32> =
            if added.exists() { read_json(&added)? } else { BTreeMap::new() };
        let mut added = BTreeMap::from_iter(added.into_iter().map(|(token, id)| (id, token)));
        added.extend(tokenizer.token_to_id(END_OF_TEXT).map(|id| (id, END_OF_TEXT.to_owned())));
        let added = added.into_values().map(|token| AddedToken::from(token, true));
        tokenizer.add_special_tokens(added).map_err(|cause| about(&self.0, cause))?;
        Ok(tokenizer)
    }

    /// Puts all but the weights into `export`, which may be this very folder.
    pub(crate) fn copy_companions(&self, export: &Path) -> Result<()> {
        for name in COMPANIONS {
            let (from, to) = (self.0.join(name), export.join(name));
            if from.exists() {
                write(&to, &text::read(&from)?)?;
            } else if to.exists() {
                // It is of an earlier export, and would be taken for this model's.
                fs::remove_file(&to).map_err(|cause| about(&to, cause))?;
            }
        }
        // transformers would round the weights to the original's type.
        let mut config: serde_json::Map<_, _> = read_json(&self.0.join(CONFIG))?;
        for key in ["dtype", "torch_dtype"] {
            config.entry(key).and_modify(|dtype| *dtype = "float32".into());
        }
        write(&export.join(CONFIG), &serde_json::to_string_pretty(&config)?)
    }
}
