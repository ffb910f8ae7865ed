//! The bundled handwritten digits. `examples/data/README.md` says whose they are.

use std::io;

use flate2::read::GzDecoder;

const PIXELS: usize = 64;
const BRIGHTEST: f32 = 16.0;

/// Images and their labels.
pub(crate) struct Split {
    /// One row for each image, from 0 to 1.
    pub(crate) pixels: Vec<f32>,
    pub(crate) labels: Vec<u32>,
    /// The pixels in one image.
    pub(crate) width: usize,
}

/// The training set and the test set, which is every fifth row.
pub(crate) fn load() -> (Split, Split) {
    let compressed: &[u8] = include_bytes!("../data/digits.csv.gz");
    let text = io::read_to_string(GzDecoder::new(compressed)).expect("the bundled file is sound");
    let mut splits =
        [(); 2].map(|()| Split { pixels: Vec::new(), labels: Vec::new(), width: PIXELS });
    for (row, line) in text.lines().enumerate() {
        let numbers = line.split(',').map(|number| number.parse().expect("it holds only numbers"));
        let numbers: Vec<f32> = numbers.collect();
        let split = &mut splits[usize::from(row % 5 == 4)];
        split.pixels.extend(numbers[..PIXELS].iter().map(|pixel| pixel / BRIGHTEST));
        split.labels.push(numbers[PIXELS] as u32);
    }
    splits.into()
}
