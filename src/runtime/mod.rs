//! The async runtimes that a worker can run on. Each is behind the feature of its name.

#[cfg(feature = "async-std")]
mod async_std;
#[cfg(any(feature = "async-std", feature = "smol"))]
mod reactor;
#[cfg(feature = "smol")]
mod smol;
#[cfg(any(feature = "async-std", feature = "smol", feature = "tokio"))]
mod threads;
#[cfg(feature = "tokio")]
mod tokio;

#[cfg(feature = "async-std")]
pub use self::async_std::AsyncStd;
#[cfg(feature = "smol")]
pub use self::smol::Smol;
#[cfg(feature = "tokio")]
pub use self::tokio::Tokio;
