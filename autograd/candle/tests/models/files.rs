//! Weights from safetensors files as transformers saves them, and back.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use gradwire::Failure;
use gradwire_candle::candle_core::{self, DType, Device, Tensor, safetensors};
use gradwire_candle::nn::{Linear, Model, Safetensors, Weights};

use crate::{assert_close, assert_fails, flat, varied};

type Outcome<T = ()> = Result<T, Failure>;

fn stored() -> candle_core::Result<[(&'static str, Tensor); 3]> {
    Ok([
        ("h.0.fc.weight", varied((3, 2), 0)?),
        ("h.0.fc.bias", varied(2, 1)?.to_dtype(DType::BF16)?),
        ("h.0.mask", Tensor::new(&[1u8], &Device::Cpu)?),
    ])
}

fn save(tensors: &[(&str, Tensor)], path: &Path) -> candle_core::Result<()> {
    safetensors::save(&HashMap::<_, _>::from_iter(tensors.iter().cloned()), path)
}

fn rules(path: &Path) -> Safetensors {
    Safetensors::new(path).rename("model", "").rename("up", "fc").transpose("up.weight")
}

fn build(weights: &Weights) -> candle_core::Result<Model> {
    Model::new(weights, Linear::new(&weights.pp("model.h.0.up"), 3, 2)?)
}

fn pretrained(files: &Safetensors) -> Outcome<Model> {
    Ok(build(&Weights::seeded(0).pretrained(files)?)?)
}

fn assert_has_stored(model: &Model) -> Outcome {
    let ([(_, weight), (_, bias), _], own) = (stored()?, model.parameters());
    assert_close(own[0].tensor(), &bias, 0.0);
    assert_close(own[1].tensor(), &weight.t()?, 0.0);
    assert_eq!((own.len(), own[0].tensor().dtype()), (2, DType::F32));
    Ok(())
}

#[test]
fn a_model_takes_its_own_part_of_one_file_or_of_shards() -> Outcome {
    let (single, sharded, all) = (tempfile::tempdir()?, tempfile::tempdir()?, stored()?);
    let (single, sharded) = (single.path(), sharded.path());
    save(&all, &single.join("model.safetensors"))?;
    save(&all[..1], &sharded.join("a.safetensors"))?;
    save(&all[1..], &sharded.join("b.safetensors"))?;
    // As an editor on Windows leaves it.
    let index = "\u{feff}{\"metadata\": {},\r\n\"weight_map\": {\"h.0.fc.weight\": \"a.safetensors\",\r\n\
                 \"h.0.fc.bias\": \"b.safetensors\", \"h.0.mask\": \"b.safetensors\"}}\r\n";
    fs::write(sharded.join("model.safetensors.index.json"), index)?;
    for path in [single, &single.join("model.safetensors"), sharded] {
        let model = pretrained(&rules(path))?;
        assert_has_stored(&model)?;
        let report = model.load_report().ok_or("no report")?;
        assert_eq!(report.loaded, ["model.h.0.up.bias", "model.h.0.up.weight"]);
        assert_eq!((report.missing.len(), &report.unused[..]), (0, &["h.0.mask".to_owned()][..]));
    }
    fs::remove_file(sharded.join("b.safetensors"))?;
    assert_fails(pretrained(&rules(sharded)), "b.safetensors");
    Ok(())
}

#[test]
fn what_is_missing_or_misshapen_is_named_and_changes_nothing() -> Outcome {
    let folder = tempfile::tempdir()?;
    let (path, live) = (folder.path().join("w.safetensors"), build(&Weights::seeded(0))?);
    let bias = || flat(live.parameters()[0].tensor());
    let before = bias()?;
    save(&stored()?[1..], &path)?;
    assert_fails(
        pretrained(&rules(&path)),
        r#"missing are ["h.0.fc.weight"]; unused are ["h.0.mask"]"#,
    );
    assert_fails(rules(&path).load_local([&live]), "missing are");
    let headless = pretrained(&rules(&path).allow_missing())?;
    assert_eq!(headless.load_report().ok_or("no report")?.missing, ["model.h.0.up.weight"]);

    save(&stored()?, &path)?;
    let unturned = Safetensors::new(&path).rename("model.h.0.up", "h.0.fc");
    assert_fails(unturned.load_local([&live]), "`h.0.fc.weight` is F32 [3, 2] and not transposed");
    assert_eq!(bias()?, before);
    rules(&path).load_local([&live])?;
    assert_has_stored(&live)
}

#[test]
fn the_report_is_of_the_weights_that_were_looked_for_through_any_clone() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("w.safetensors");
    let with_a_new_head = || -> Outcome<Model> {
        let all = Weights::seeded(0);
        let body = Linear::new(&all.pretrained(&rules(&path))?.pp("model.h.0.up"), 3, 2)?;
        let head = Linear::new(&all.pp("head"), 2, 1)?;
        Ok(Model::new(&all, move |x: &Tensor| x.apply(&body)?.apply(&head))?)
    };
    save(&stored()?[1..], &path)?;
    assert_fails(with_a_new_head(), r#"missing are ["h.0.fc.weight"]"#);
    save(&stored()?, &path)?;
    let model = with_a_new_head()?;
    let report = model.load_report().ok_or("no report")?;
    assert_eq!((report.loaded.len(), report.missing.len()), (2, 0));
    Ok(())
}

#[test]
fn a_file_that_is_not_whole_is_refused_with_its_name() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    assert_fails(pretrained(&rules(folder.path())), "it has no model.safetensors");
    save(&stored()?, &path)?;
    let whole = fs::read(&path)?;
    for length in 0..whole.len() {
        fs::write(&path, &whole[..length])?;
        assert_fails(pretrained(&rules(&path)), "model.safetensors");
    }
    fs::write(&path, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 352824413\n")?;
    assert_fails(pretrained(&rules(&path)), "LFS");
    Ok(())
}

#[test]
fn an_export_has_the_stored_names_and_layouts() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    save(&stored()?, &path)?;
    let model = pretrained(&rules(&path))?;
    rules(folder.path()).export_local([&model])?;
    let exported = safetensors::load(&path, &Device::Cpu)?;
    assert_eq!((exported.len(), fs::read_dir(folder.path())?.count()), (2, 1));
    stored()?[..2].iter().for_each(|(name, values)| assert_close(&exported[*name], values, 0.0));
    assert!(String::from_utf8_lossy(&fs::read(&path)?).contains(r#""format":"pt""#));

    let twin = pretrained(&rules(&path))?;
    assert_fails(rules(&path).export_local([&model, &twin]), "not tied would be stored as");
    assert_has_stored(&pretrained(&rules(&path))?)
}
