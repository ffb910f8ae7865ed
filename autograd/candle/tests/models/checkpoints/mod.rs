//! What is on the disk: the format, and damage to it.

mod cleanup;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod file_systems;

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gradwire_candle::candle_core::{self, DType, Device};
use gradwire_candle::checkpoint::Checkpoints;
use gradwire_candle::nn::{Weight, Weights};
use gradwire_candle::optim::{Adam, LocalOptimizer, Rule, Schedule, Sgd};
use gradwire_core::Failure;
use gradwire_core::wire::Numbers;
use serde::{Deserialize, Serialize};

use crate::{are_close, flat, varied};

type Outcome<T = ()> = Result<T, Failure>;
type State = (u32, f64);

const STATE: State = (3, 0.1 + 0.2);

/// A matrix of `f32` under one rule, and a vector of `f64` under descent with momentum.
struct Run {
    weights: Vec<Weight>,
    optimizers: [LocalOptimizer; 2],
}

impl Run {
    fn usual() -> Outcome<Self> {
        Self::new("matrix", (2, 3), Adam::new(0.1), 0.9)
    }

    fn new(name: &str, shape: (usize, usize), rule: impl Rule, momentum: f64) -> Outcome<Self> {
        let weights = Weights::seeded(0);
        let matrix = weights.insert(name, &varied(shape, 0)?)?;
        let vector = weights.insert("vector", &varied(2, 1)?.to_dtype(DType::F64)?)?;
        let optimizers = [
            LocalOptimizer::new([matrix], rule)?.schedule(Schedule::linear(8, 0.0)),
            LocalOptimizer::new([vector], Sgd::new(0.1).momentum(momentum))?,
        ];
        Ok(Self { weights: weights.all(), optimizers })
    }

    fn train(&mut self, steps: Range<usize>) -> Outcome {
        for step in steps {
            for (weight, optimizer) in self.weights.iter().zip(&mut self.optimizers) {
                let target = varied(weight.tensor().shape(), step + 2)?;
                let error = (weight.tensor() - target.to_dtype(weight.tensor().dtype())?)?;
                optimizer.step(&error.sqr()?.sum_all()?.backward()?)?;
            }
        }
        Ok(())
    }

    fn values(&self) -> Vec<f64> {
        self.weights.iter().flat_map(|weight| flat(weight.tensor()).unwrap()).collect()
    }

    fn save(&self, directory: &Path, keep: usize) -> gradwire_core::Result<()> {
        let checkpoints = Checkpoints::new(directory).keep(keep).timeout(Duration::from_secs(60));
        checkpoints.save_local(&self.optimizers, &STATE)
    }

    fn load(&mut self, directory: &Path) -> gradwire_core::Result<Option<State>> {
        Checkpoints::new(directory).load_local(&mut self.optimizers)
    }

    /// The text of the error that loading gives, which must change no weight.
    fn refusal(&mut self, directory: &Path) -> String {
        let before = self.values();
        let refusal = self.load(directory).unwrap_err().to_string();
        assert_eq!(self.values(), before, "{refusal}");
        refusal
    }
}

/// A directory with the checkpoint of three steps.
fn saved() -> Outcome<tempfile::TempDir> {
    let (directory, mut run) = (tempfile::tempdir()?, Run::usual()?);
    run.train(0..3)?;
    Checkpoints::new(directory.path()).save_local(&run.optimizers, &STATE)?;
    Ok(directory)
}

/// The names in `directory`, with checkpoints as their numbers alone.
fn listing(directory: &Path) -> String {
    let entries = fs::read_dir(directory).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()));
    names.sort();
    names.join(" ".as_ref()).into_string().unwrap().replace("checkpoint-", "")
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/models").join(name)
}

fn resumes_like_an_unbroken_run(directory: &Path, tolerance: f64) -> Outcome {
    let (mut unbroken, mut resumed) = (Run::usual()?, Run::usual()?);
    unbroken.train(0..6)?;
    assert_eq!(resumed.load(directory)?, Some(STATE));
    resumed.train(3..6)?;
    assert!(are_close(&resumed.values(), &unbroken.values(), tolerance));
    Ok(())
}

#[test]
fn a_run_resumes_bit_for_bit() -> Outcome {
    resumes_like_an_unbroken_run(saved()?.path(), 0.0)
}

/// Never write this fixture again: users have such files. A new format gets a fixture of its own.
#[test]
fn a_checkpoint_of_format_1_still_opens() -> Outcome {
    resumes_like_an_unbroken_run(&fixture("format-1"), 1e-6)
}

/// A state with all that format 1 could not hold.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Progress {
    Running { best: [Option<Option<u8>>; 3], warmed_up: Option<()>, order: Numbers<u16>, unit: () },
}

fn progress() -> Progress {
    let (best, order) = ([None, Some(None), Some(Some(1))], (0..600).rev().collect());
    Progress::Running { best, warmed_up: Some(()), order, unit: () }
}

/// Never write this fixture again either.
#[test]
fn a_checkpoint_of_format_2_still_opens() -> Outcome {
    let (mut unbroken, mut resumed) = (Run::usual()?, Run::usual()?);
    unbroken.train(0..6)?;
    let state = Checkpoints::new(fixture("format-2")).load_local(&mut resumed.optimizers)?;
    resumed.train(3..6)?;
    assert_eq!(state, Some(progress()));
    assert!(are_close(&resumed.values(), &unbroken.values(), 1e-6));
    Ok(())
}

#[test]
fn a_state_loads_as_it_was_saved() -> Outcome {
    let (directory, mut run) = (tempfile::tempdir()?, Run::usual()?);
    let checkpoints = Checkpoints::new(directory.path());
    checkpoints.save_local(&run.optimizers, &progress())?;
    assert_eq!(checkpoints.load_local(&mut run.optimizers)?, Some(progress()));
    let stored = fs::metadata(directory.path().join("checkpoint-000001/state.cbor"))?.len();
    assert!(stored < 600 * 2 + 100, "{stored}");

    let too_deep = (0..300).fold(serde_json::Value::Null, |inner, _| vec![inner].into());
    let refusal = checkpoints.save_local(&run.optimizers, &too_deep).unwrap_err();
    assert!(refusal.to_string().contains("nesting limit"), "{refusal}");
    Ok(())
}

#[test]
fn files_that_an_editor_has_saved_are_read() -> Outcome {
    let directory = saved()?;
    let (current, manifest) = (
        directory.path().join("CURRENT"),
        directory.path().join("checkpoint-000001/manifest.json"),
    );
    fs::write(
        &manifest,
        format!("\u{feff}{}", fs::read_to_string(&manifest)?.replace('\n', "\r\n")),
    )?;
    for text in ["\u{feff}checkpoint-000001\r\n", "\n checkpoint-000001 ", "./checkpoint-000001/\n"]
    {
        fs::write(&current, text)?;
        resumes_like_an_unbroken_run(directory.path(), 0.0)?;
    }
    for (text, cause) in
        [("", "it is empty"), ("1", r#""1", not a name such as "checkpoint-000007""#)]
    {
        fs::write(&current, text)?;
        assert!(Run::usual()?.refusal(directory.path()).contains(cause));
    }
    Ok(())
}

#[test]
fn any_reader_of_safetensors_finds_the_weights() -> Outcome {
    let (directory, mut run) = (saved()?, Run::usual()?);
    run.train(0..3)?;
    let path = directory.path().join("checkpoint-000001/share-0.safetensors");
    let tensors = candle_core::safetensors::load(path, &Device::Cpu)?;
    assert_eq!(flat(&tensors["matrix"])?, flat(run.weights[0].tensor())?);
    assert_eq!(tensors["matrix#exp_avg_sq"].dims(), [2, 3]);
    assert_eq!(tensors["matrix#"].to_vec1::<i64>()?, [3, 3]);
    Ok(())
}

#[test]
fn a_mismatch_names_the_file_and_the_tensor() -> Outcome {
    let (directory, adam) = (saved()?, Adam::new(0.1));
    for (mut run, cause) in [
        (Run::new("other", (2, 3), adam, 0.9)?, "manifest.json: it has no tensor `other`"),
        (
            Run::new("matrix", (3, 2), adam, 0.9)?,
            "0.safetensors: tensor `matrix` is F32 [2, 3], not",
        ),
        (
            Run::new("matrix", (2, 3), Sgd::new(0.1), 0.9)?,
            "0.safetensors: tensor `matrix` was trained",
        ),
        (Run::new("matrix", (2, 3), adam, 0.0)?, "1.safetensors: tensor `vector#momentum_buffer`"),
    ] {
        let refusal = run.refusal(directory.path());
        assert!(refusal.contains(cause), "{refusal}");
    }
    let (checkpoints, mut run) = (Checkpoints::new(directory.path()), Run::usual()?);
    let too_few = checkpoints.load_local::<State>(&mut run.optimizers[..1]).unwrap_err();
    assert!(too_few.to_string().contains("for its tensor `vector`"), "{too_few}");
    let other_state = checkpoints.load_local::<String>(&mut run.optimizers).unwrap_err();
    assert!(other_state.to_string().contains("state.cbor"), "{other_state}");
    assert_eq!(run.values(), Run::usual()?.values());
    Ok(())
}

#[test]
fn damage_to_any_byte_is_refused_or_harmless() -> Outcome {
    let (directory, mut whole) = (saved()?, Run::usual()?);
    whole.train(0..4)?;
    let files = ["manifest.json", "state.cbor", "share-0.safetensors", "share-1.safetensors"];
    let paths = files.map(|file| Path::new("checkpoint-000001").join(file));
    for path in paths.into_iter().chain([PathBuf::from("CURRENT")]) {
        let (path, mut run) = (directory.path().join(path), Run::usual()?);
        let (bytes, name) = (fs::read(&path)?, path.file_name().unwrap().to_str().unwrap());
        for index in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[index] ^= 1;
            fs::write(&path, damaged)?;
            let before = run.values();
            match run.load(directory.path()) {
                Err(refusal) => {
                    assert_eq!(run.values(), before, "{refusal}");
                    assert!(refusal.to_string().contains(directory.path().to_str().unwrap()));
                }
                Ok(state) => {
                    run.train(3..4)?;
                    assert_eq!(
                        (state, run.values()),
                        (Some(STATE), whole.values()),
                        "{name} {index}"
                    );
                }
            }
        }
        fs::write(&path, &bytes[..bytes.len() / 2])?;
        assert!(run.refusal(directory.path()).contains(name));
        if name != "CURRENT" {
            fs::remove_file(&path)?;
            assert!(run.refusal(directory.path()).contains(name));
        }
        fs::write(&path, bytes)?;
    }
    Ok(())
}

#[test]
fn a_later_format_is_refused_as_such() -> Outcome {
    let directory = saved()?;
    fs::write(directory.path().join("checkpoint-000001/manifest.json"), r#"{"format": 3}"#)?;
    let refusal = Run::usual()?.refusal(directory.path());
    assert!(
        refusal.contains("its format is 3") && refusal.contains("a newer gradwire"),
        "{refusal}"
    );
    Ok(())
}
