//! The window that a convolution or a pooling slides over its input.

use std::ops::Range;

use candle_core::{Result, Tensor, ToUsize2, bail};

/// A window's size, and how it moves. Each setting is one number, or a pair for height and width.
///
/// An input with one spatial dimension has only a width.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Window {
    pub(super) size: (usize, usize),
    stride: Option<(usize, usize)>,
    pub(super) padding: (usize, usize),
    dilation: (usize, usize),
}

impl Window {
    /// A window of `size`, with no padding and no gaps.
    pub fn new(size: impl ToUsize2) -> Self {
        Self { size: size.to_usize2(), stride: None, padding: (0, 0), dilation: (1, 1) }
    }

    /// How far it moves. The default is 1 for a convolution, and its size for a pooling.
    pub fn stride(self, stride: impl ToUsize2) -> Self {
        Self { stride: Some(stride.to_usize2()), ..self }
    }

    /// How far it may reach beyond each edge.
    pub fn padding(self, padding: impl ToUsize2) -> Self {
        Self { padding: padding.to_usize2(), ..self }
    }

    /// How far apart its elements are. The default is 1.
    pub fn dilation(self, dilation: impl ToUsize2) -> Self {
        Self { dilation: dilation.to_usize2(), ..self }
    }

    /// Its places on `x`, of shape `(batch, channels, width)` or `(batch, channels, height, width)`.
    pub(super) fn slide(&self, x: &Tensor, usual_stride: (usize, usize)) -> Result<Sliding> {
        let Self { size, padding, dilation, .. } = *self;
        let stride = self.stride.unwrap_or(usual_stride);
        let across = |length| Axis::new(length, size.1, stride.1, padding.1, dilation.1);
        let axes = match *x.dims() {
            [_, _, width] => Axis::new(1, 1, 1, 0, 1).zip(across(width)),
            [_, _, height, width] => {
                Axis::new(height, size.0, stride.0, padding.0, dilation.0).zip(across(width))
            }
            _ => None,
        };
        let Some((down, across)) = axes else {
            bail!("an input of shape {:?} does not fit {self:?}", x.shape())
        };
        let mut runs = Vec::new();
        for tap in 0..down.size * across.size {
            let ((rows, top), (columns, left)) =
                (down.inside(tap / across.size), across.inside(tap % across.size));
            runs.extend(rows.enumerate().filter(|_| !columns.is_empty()).map(|(nth, row)| Run {
                tap,
                outputs: row * across.places + columns.start..row * across.places + columns.end,
                input: (top + nth * down.stride) * across.length + left,
            }));
        }
        Ok(Sliding {
            runs,
            stride: across.stride,
            taps: down.size * across.size,
            inputs: down.length * across.length,
            outputs: down.places * across.places,
            dims: [down.places, across.places][4 - x.rank()..].to_vec(),
        })
    }
}

struct Axis {
    length: usize,
    size: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    places: usize,
}

impl Axis {
    fn new(
        length: usize,
        size: usize,
        stride: usize,
        padding: usize,
        dilation: usize,
    ) -> Option<Self> {
        let reach = size.checked_sub(1)?.checked_mul(dilation)?.checked_add(1)?;
        let room = padding.checked_mul(2)?.checked_add(length)?.checked_sub(reach)?;
        let places = room.checked_div(stride)? + 1;
        (length > 0 && dilation > 0 && u32::try_from(places).is_ok()).then_some(Self {
            length,
            size,
            stride,
            padding,
            dilation,
            places,
        })
    }

    /// The places at which the window's element `tap` is not on padding, and where it is at the first.
    fn inside(&self, tap: usize) -> (Range<usize>, usize) {
        let offset = tap * self.dilation;
        let start = self.padding.saturating_sub(offset).div_ceil(self.stride);
        let end = (self.length + self.padding).saturating_sub(offset).div_ceil(self.stride);
        (
            start..end.min(self.places),
            start.saturating_mul(self.stride).saturating_add(offset) - self.padding,
        )
    }
}

/// Which element of one channel's plane each element of a window, or *tap*, meets at each place.
pub(super) struct Sliding {
    /// In order of their taps.
    pub(super) runs: Vec<Run>,
    stride: usize,
    pub(super) taps: usize,
    /// How many elements a plane has before and after.
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// The output's spatial dimensions.
    pub(super) dims: Vec<usize>,
}

/// Places side by side, at which one tap is inside the plane.
pub(super) struct Run {
    pub(super) tap: usize,
    pub(super) outputs: Range<usize>,
    input: usize,
}

impl Sliding {
    /// Where in the plane the run's elements are.
    #[inline(always)]
    pub(super) fn sources(&self, run: &Run) -> impl Iterator<Item = usize> {
        (run.input..).step_by(self.stride).take(run.outputs.len())
    }

    /// Calls `visit` with each of the run's places in `outputs`, and the element of `plane` that it meets.
    #[inline(always)]
    pub(super) fn gather<F: Copy>(
        &self,
        run: &Run,
        plane: &[F],
        outputs: &mut [F],
        visit: impl Fn(&mut F, F),
    ) {
        let (outputs, inputs) = (outputs[run.outputs.clone()].iter_mut(), &plane[run.input..]);
        match self.stride {
            1 => outputs.zip(inputs).for_each(|(output, &x)| visit(output, x)),
            stride => {
                outputs.zip(inputs.chunks(stride)).for_each(|(output, x)| visit(output, x[0]))
            }
        }
    }

    /// The other way: calls `visit` with each element of `plane`, and the place that meets it.
    #[inline(always)]
    pub(super) fn scatter<F: Copy>(
        &self,
        run: &Run,
        plane: &mut [F],
        outputs: &[F],
        visit: impl Fn(&mut F, F),
    ) {
        let (outputs, inputs) = (outputs[run.outputs.clone()].iter(), &mut plane[run.input..]);
        match self.stride {
            1 => outputs.zip(inputs).for_each(|(&output, x)| visit(x, output)),
            stride => outputs
                .zip(inputs.chunks_mut(stride))
                .for_each(|(&output, x)| visit(&mut x[0], output)),
        }
    }
}
