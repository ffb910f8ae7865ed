//! The text, as tokens, dealt out in passages.

use std::path::Path;
use std::{fs, mem};

use gradwire::candle_core::{Device, Tensor};
use tokenizers::Tokenizer;

use crate::Result;
use crate::folder::about;

/// Reads UTF-8, or what a byte-order mark says, with the line ends of Unix.
pub(crate) fn read(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|cause| about(path, cause))?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(about(path, format!("it is not {} text: save it as UTF-8", encoding.name())));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Cuts where a word ends, which no token of GPT-2's spans. A tokenizer needs many times its input's memory.
fn pieces(text: &str) -> impl Iterator<Item = &str> {
    const BYTES: usize = 4096;
    let (mut start, mut in_word) = (0, false);
    text.char_indices().chain([(text.len(), ' ')]).filter_map(move |(at, letter)| {
        let ends_word = mem::replace(&mut in_word, !letter.is_whitespace()) && !in_word;
        let is_cut = at == text.len() || ends_word && at - start >= BYTES;
        is_cut.then(|| &text[mem::replace(&mut start, at)..at])
    })
}

/// A row for each passage.
pub(crate) struct Passages {
    pub(crate) tokens: Tensor,
    /// The same, one token on.
    pub(crate) next: Tensor,
}

pub(crate) struct Text {
    tokens: Vec<u32>,
    length: usize,
}

impl Text {
    /// It has at least one passage of `length`, and the token after that.
    pub(crate) fn load(path: Option<&Path>, tokenizer: &Tokenizer, length: usize) -> Result<Self> {
        let text = path.map_or_else(|| Ok(include_str!("../../LICENSE-APACHE").into()), read)?;
        let mut tokens = Vec::new();
        for piece in pieces(&text) {
            let encoded = tokenizer.encode_fast(piece, false).map_err(|cause| cause.to_string())?;
            tokens.extend(encoded.get_ids());
        }
        if tokens.len() <= length {
            let (has, needs) = (tokens.len(), length + 1);
            let cause = format!(
                "it is too short: it has {has} tokens, and --length {length} needs {needs}"
            );
            return Err(about(path.unwrap_or("the text".as_ref()), cause));
        }
        Ok(Self { tokens, length })
    }

    /// FNV-1a of the tokens, by which a checkpoint knows its text.
    pub(crate) fn digest(&self) -> u64 {
        let mix = |hash: u64, &token| (hash ^ u64::from(token)).wrapping_mul(0x100_0000_01b3);
        self.tokens.iter().fold(0xcbf2_9ce4_8422_2325, mix)
    }

    /// The passages of a step follow each other, and go round at the end.
    pub(crate) fn batch(&self, step: usize, rows: usize) -> Result<Passages> {
        self.passages(rows, |row| (step * rows + row) * self.length % self.starts())
    }

    /// Passages from all over the text.
    pub(crate) fn sample(&self, rows: usize) -> Result<Passages> {
        self.passages(rows, |row| (2 * row + 1) * self.starts() / (2 * rows))
    }

    /// At how many tokens a passage can start.
    fn starts(&self) -> usize {
        self.tokens.len() - self.length
    }

    fn passages(&self, rows: usize, start: impl Fn(usize) -> usize) -> Result<Passages> {
        let shifted = |shift: usize| {
            let all = (0..rows).flat_map(|row| &self.tokens[start(row) + shift..][..self.length]);
            Tensor::from_iter(all.copied(), &Device::Cpu)?.reshape((rows, self.length))
        };
        Ok(Passages { tokens: shifted(0)?, next: shifted(1)? })
    }
}
