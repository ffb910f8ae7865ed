//! The engine's name, and the core's types under it.

/// The [`Engine`](gradwire_autograd_core::Engine) for candle. Its parameters are `Var`s, and tensors
/// arrive on the CPU.
#[derive(Clone, Copy, Debug)]
pub enum Candle {}

/// A gradient context of candle tensors.
///
/// ```
/// use gradwire::candle::{Context, OPERATOR, Operator};
/// use gradwire::candle_core::{Device, Var};
///
/// # gradwire::block_on(async {
/// # let worker = gradwire::worker("solo")
/// #     .join(gradwire::Group::fixed(gradwire::LocalMeeting::new(), 0, 1)).await?;
/// let x = Var::new(&[1f32, 2.0], &Device::Cpu)?;
/// let gradient = Context::open(&worker, async |context| {
///     let triple = Operator::new("mul").arg(x.as_tensor()).arg(3.0);
///     context.backward(&worker.call("solo", OPERATOR, triple).await?.sum_all()?).await?;
///     Ok(context.gradient(&x)?.ok_or("x has no gradient")?.to_dense()?)
/// });
/// assert_eq!(gradient.await?.to_vec1::<f32>()?, [3.0, 3.0]);
/// # worker.shutdown().await?;
/// # Ok::<(), gradwire::Failure>(()) }).unwrap();
/// ```
pub type Context = gradwire_autograd_core::Context<Candle>;

/// A candle variable with a version.
///
/// ```
/// use gradwire::autograd::Updates;
/// use gradwire::candle::Parameter;
/// use gradwire::candle_core::{Device, Var};
///
/// # gradwire::block_on(async {
/// # let worker = gradwire::worker("solo")
/// #     .join(gradwire::Group::fixed(gradwire::LocalMeeting::new(), 0, 1)).await?;
/// let variable = Var::new(1f32, &Device::Cpu)?;
/// let parameter = Parameter::new(variable.as_tensor().clone())?;
/// let (saved, zero) = (parameter.save(), variable.zeros_like()?);
///
/// Updates::lock(&worker).await?.update(&parameter, None, |_| variable.set(&zero))??;
/// assert_eq!((variable.to_scalar::<f32>()?, parameter.version()), (0.0, 1));
/// assert_eq!(saved.with(|weights| weights.to_scalar::<f32>())?, 1.0);
/// # worker.shutdown().await?;
/// # Ok::<(), gradwire::Failure>(()) }).unwrap();
/// ```
pub type Parameter = gradwire_autograd_core::Parameter<Candle>;
