//! Fuzzes the target after which the directory in `CORPUS` is named.

#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use gradwire_simulation::fuzz::Target;

static CORPUS: LazyLock<PathBuf> =
    LazyLock::new(|| env::var_os("CORPUS").expect("it is set").into());
static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let is_named = |target: &Target| CORPUS.ends_with(format!("{target:?}").to_lowercase());
    Target::ALL.into_iter().find(is_named).expect("the corpus is named after a target")
});

libfuzzer_sys::fuzz_target!(
    init: for (number, sample) in TARGET.samples().iter().enumerate() {
        fs::write(CORPUS.join(format!("sample-{number}")), sample).expect("the corpus can be written");
    },
    |bytes: &[u8]| TARGET.feed(bytes).unwrap()
);
