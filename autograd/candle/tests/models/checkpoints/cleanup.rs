//! Which checkpoints a save leaves.

use std::fs;
use std::path::Path;
use std::time::Duration;

use gradwire_candle::checkpoint::Checkpoints;

use super::{Outcome, Run, STATE, fixture, listing, resumes_like_an_unbroken_run, saved};

fn damage(path: &Path) -> Outcome {
    let mut bytes = fs::read(path)?;
    *bytes.last_mut().ok_or("the file is empty")? ^= 1;
    Ok(fs::write(path, bytes)?)
}

#[test]
fn old_and_unfinished_checkpoints_go_and_nothing_else_does() -> Outcome {
    let (directory, run) = (saved()?, Run::usual()?);
    let save =
        |keep| Checkpoints::new(directory.path()).keep(keep).save_local(&run.optimizers, &STATE);
    let listing = || listing(directory.path());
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

#[test]
fn the_checkpoint_that_a_user_went_back_to_outlives_those_after_it() -> Outcome {
    for (keep, listings) in [
        (2, ["000001 000003", "000003 000004", "000004 000005"]),
        (3, ["000001 000002 000003", "000001 000003 000004", "000003 000004 000005"]),
    ] {
        let (directory, mut run) = (saved()?, Run::usual()?);
        let path = directory.path();
        run.save(path, keep)?;
        damage(&path.join("checkpoint-000002/share-0.safetensors"))?;
        fs::write(path.join("CURRENT"), "checkpoint-000001")?;
        run.load(path)?;
        for kept in listings {
            run.save(path, keep)?;
            assert_eq!(listing(path), format!("CURRENT LOCK {kept}"));
        }
    }
    Ok(())
}

#[test]
fn a_damaged_checkpoint_goes_before_a_sound_one_unless_it_is_mended() -> Outcome {
    for file in ["manifest.json", "state.cbor", "share-1.safetensors"] {
        for (is_mended, kept) in [(false, "000001 000003"), (true, "000002 000003")] {
            let (directory, mut run) = (saved()?, Run::usual()?);
            let (path, damaged) =
                (directory.path(), directory.path().join("checkpoint-000002").join(file));
            run.save(path, 2)?;
            damage(&damaged)?;
            run.refusal(path);
            if is_mended {
                damage(&damaged)?;
                run.load(path)?;
            }
            run.save(path, 2)?;
            assert_eq!(listing(path), format!("CURRENT LOCK {kept}"), "{file}");
        }
    }
    Ok(())
}

#[test]
fn a_failed_save_frees_what_was_unfinished_and_nothing_that_was_saved() -> Outcome {
    let (directory, mut run) = (saved()?, Run::usual()?);
    let path = directory.path();
    run.train(0..3)?;
    run.save(path, 2)?;
    fs::create_dir(path.join("checkpoint-000003"))?;
    fs::write(path.join("checkpoint-000003/share-0.safetensors"), "of a saver that was killed")?;
    Checkpoints::new(path).keep(1).save_local([&run.optimizers[0]; 2], &STATE).unwrap_err();
    assert_eq!(listing(path), "CURRENT LOCK 000001 000002 000004");
    assert_eq!(listing(&path.join("checkpoint-000004")), "");
    resumes_like_an_unbroken_run(path, 0.0)
}

#[test]
fn a_checkpoint_that_is_being_read_goes_before_the_next_save_writes() -> Outcome {
    let (directory, run) = (saved()?, Run::usual()?);
    let path = directory.path();
    let reader = fs::File::open(path.join("checkpoint-000001/manifest.json"))?;
    reader.lock_shared()?;
    run.save(path, 1)?;
    assert_eq!(listing(path), "CURRENT LOCK 000001 000002");
    reader.unlock()?;
    Checkpoints::new(path).save_local([&run.optimizers[0]; 2], &STATE).unwrap_err();
    assert_eq!(listing(path), "CURRENT LOCK 000002 000003");
    Ok(())
}

#[test]
fn a_save_that_another_has_overtaken_does_not_become_current() -> Outcome {
    let (directory, run) = (saved()?, Run::usual()?);
    let path = directory.path();
    // Removing the lock's file lets a second save in, as a lock that reaches only one host would.
    let overtake = |_: &_| {
        if path.join("checkpoint-000002/share-0.safetensors").exists() {
            fs::remove_file(path.join("LOCK")).unwrap();
            let mut other = Run::usual().unwrap();
            other.train(0..3).unwrap();
            other.save(path, 2).unwrap();
        }
    };
    let overtaken =
        Checkpoints::new(path).save_local(run.optimizers.iter().inspect(overtake), &STATE);
    assert!(overtaken.unwrap_err().to_string().contains("began during this one"));
    resumes_like_an_unbroken_run(path, 0.0)
}

#[test]
fn a_checkpoint_of_format_1_that_is_linked_in_is_kept_and_then_only_unlinked() -> Outcome {
    let (directory, archive, run) = (tempfile::tempdir()?, tempfile::tempdir()?, Run::usual()?);
    let path = directory.path();
    for file in fs::read_dir(fixture("format-1/checkpoint-000001"))? {
        let file = file?;
        fs::copy(file.path(), archive.path().join(file.file_name()))?;
    }
    let archived = listing(archive.path());
    std::os::unix::fs::symlink(archive.path(), path.join("checkpoint-000001"))?;
    fs::write(path.join("CURRENT"), "checkpoint-000001")?;
    for kept in ["000001 000002", "000002 000003"] {
        run.save(path, 2)?;
        assert_eq!(listing(path), format!("CURRENT LOCK {kept}"));
    }
    assert_eq!(listing(archive.path()), archived);
    Ok(())
}
