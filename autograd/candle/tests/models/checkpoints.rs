//! What is on the disk: the format, damage to it, and clearing up.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gradwire_candle::candle_core::{self, DType, Device};
use gradwire_candle::checkpoint::Checkpoints;
use gradwire_candle::nn::{Weight, Weights};
use gradwire_candle::optim::{Adam, LocalOptimizer, Rule, Schedule, Sgd};
use gradwire_core::Failure;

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
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/models/format-1");
    resumes_like_an_unbroken_run(&fixture, 1e-6)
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
    fs::write(directory.path().join("checkpoint-000001/manifest.json"), r#"{"format": 2}"#)?;
    assert!(Run::usual()?.refusal(directory.path()).contains("its format is 2"));
    Ok(())
}

#[test]
fn old_and_unfinished_checkpoints_go_and_nothing_else_does() -> Outcome {
    let (directory, run) = (saved()?, Run::usual()?);
    let save =
        |keep| Checkpoints::new(directory.path()).keep(keep).save_local(&run.optimizers, &STATE);
    let listing = || {
        let entries = fs::read_dir(directory.path()).unwrap();
        let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()));
        names.sort();
        names.join(" ".as_ref()).into_string().unwrap().replace("checkpoint-", "")
    };
    for folder in ["checkpoint-000002", "checkpoint-1", "checkpoint-best"] {
        fs::create_dir(directory.path().join(folder))?;
    }
    save(2)?;
    assert_eq!(listing(), "CURRENT LOCK 000001 000003 1 best");
    save(2)?;
    assert_eq!(listing(), "CURRENT LOCK 000003 000004 1 best");
    save(1)?;
    assert_eq!(listing(), "CURRENT LOCK 000005 1 best");
    assert!(save(0).unwrap_err().to_string().contains("at least one"));
    Ok(())
}

#[test]
fn a_save_that_is_refused_leaves_the_previous() -> Outcome {
    let (directory, run) = (saved()?, Run::usual()?);
    let checkpoints = Checkpoints::new(directory.path()).timeout(Duration::from_millis(20));
    let twice = checkpoints.save_local([&run.optimizers[0]; 2], &STATE).unwrap_err();
    assert!(twice.to_string().contains("`matrix` comes twice"), "{twice}");
    let other_save = fs::File::open(directory.path().join("LOCK"))?;
    other_save.lock()?;
    let meanwhile = checkpoints.save_local(&run.optimizers, &STATE).unwrap_err();
    assert!(meanwhile.to_string().contains("another save"), "{meanwhile}");
    resumes_like_an_unbroken_run(directory.path(), 0.0)
}
