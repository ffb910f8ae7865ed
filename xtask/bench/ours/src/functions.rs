//! What the callee serves.

use std::sync::{Arc, LazyLock};

use candle_core::{DType, Device, Tensor, Var};
use gradwire::nn::Weight;
use gradwire::{Builder, RRef, RemoteFn, join_all};

use crate::long_link::MESSAGE_ELEMENTS;

pub const NOTHING: RemoteFn<(), ()> = RemoteFn::new("nothing");
pub const ECHO: RemoteFn<Tensor, Tensor> = RemoteFn::new("echo");
pub const ADD: RemoteFn<(Tensor, Tensor), Tensor> = RemoteFn::new("add");
pub const NEW_PARAMETER: RemoteFn<(), Weight> = RemoteFn::opaque("new_parameter");
pub const ADD_PARAMETER: RemoteFn<(RRef<Weight>, Tensor), Tensor> = RemoteFn::new("add_parameter");
/// The least and the greatest element.
pub const RANGE: RemoteFn<Tensor, (f32, f32)> = RemoteFn::new("range");
pub const ELEMENTS: RemoteFn<Tensor, usize> = RemoteFn::new("elements");
/// One large tensor, each time.
pub const SAME_TENSOR: RemoteFn<(), Tensor> = RemoteFn::new("same_tensor");
/// Makes so many empty calls to the next rank, one after another.
pub const CALL_NEXT: RemoteFn<usize, ()> = RemoteFn::new("call_next");
/// Calls every other member, and says how many answered.
pub const CALL_ALL: RemoteFn<(), usize> = RemoteFn::new("call_all");
pub const NEW_TOKEN: RemoteFn<(), Arc<()>> = RemoteFn::opaque("new_token");
/// How many results of [`NEW_TOKEN`] are alive.
pub const LIVE_TOKENS: RemoteFn<(), usize> = RemoteFn::new("live_tokens");

/// A variable of 3 by 3 ones.
pub fn variable() -> candle_core::Result<Tensor> {
    Ok(Var::ones((3, 3), DType::F32, &Device::Cpu)?.into_inner())
}

pub fn serve(builder: Builder) -> Builder {
    let token = Arc::new(());
    let tokens = Arc::downgrade(&token);
    let large = LazyLock::new(|| Tensor::ones(MESSAGE_ELEMENTS, DType::F32, &Device::Cpu).ok());
    builder
        .serve(ELEMENTS, |_, tensor| async move { Ok(tensor.elem_count()) })
        .serve(SAME_TENSOR, move |_, ()| {
            std::future::ready(large.clone().ok_or("no memory".into()))
        })
        .serve(CALL_NEXT, |cx, count| async move {
            let next = (cx.worker().info().rank() + 1) % cx.worker().roster().len() as u32;
            for _ in 0..count {
                cx.worker().call(next, NOTHING, ()).await?;
            }
            Ok(())
        })
        .serve(NOTHING, |_, ()| async { Ok(()) })
        .serve(ECHO, |_, tensor| async { Ok(tensor) })
        .serve(ADD, |_, (a, b)| async { Ok((a + b)?) })
        .serve(NEW_PARAMETER, |_, ()| async { Ok(Weight::new("parameter", &variable()?)?) })
        .serve(ADD_PARAMETER, |_, (parameter, x)| async move {
            Ok((parameter.local().await?.tensor() + x)?)
        })
        .serve_blocking(RANGE, |_, tensor| {
            Ok((tensor.min(0)?.to_scalar()?, tensor.max(0)?.to_scalar()?))
        })
        .serve(CALL_ALL, |cx, ()| async move {
            let worker = cx.worker();
            let others = worker.roster().into_iter().filter(|peer| peer != worker.info());
            Ok(join_all(others.map(|peer| worker.call(&peer, NOTHING, ()))).await?.len())
        })
        .serve(NEW_TOKEN, move |_, ()| std::future::ready(Ok(token.clone())))
        .serve(LIVE_TOKENS, move |_, ()| std::future::ready(Ok(tokens.strong_count() - 1)))
}
