//! The shipped layers.

mod attention;
mod conv;
mod dropout;
mod embedding;
mod linear;
mod norm;
mod pool;
mod rotary;
mod window;

pub use self::attention::Attention;
pub use self::conv::{Conv1d, Conv2d, ConvConfig};
pub use self::dropout::Dropout;
pub use self::embedding::Embedding;
pub use self::linear::Linear;
pub use self::norm::{LayerNorm, RmsNorm};
pub use self::pool::Pool;
pub use self::rotary::Rotary;
pub use self::window::Window;
