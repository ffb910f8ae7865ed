//! Groups of weights, gradients that a program handles itself, and weights from files.

use gradwire_autograd::candle::{Gradient, WorkerExt};
use gradwire_autograd::nn::Safetensors;
use gradwire_autograd::optim::{Schedule, Sgd};
use gradwire_core::ErrorKind;

use super::team::{Placed, Team, assert_close, flat, references, scaling, vector};
use crate::harness::{Case, Outcome, Rig, case, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(groups_have_their_own_rules_and_one_norm, "OPT-21"),
        case!(a_late_group_joins_the_schedule_where_it_is, "OPT-21").once(),
        case!(gradients_are_read_set_and_added_to, "OPT-22"),
        case!(a_step_follows_several_contexts, "OPT-22"),
        case!(owners_load_files_into_live_modules, "OPT-23"),
    ]
}

/// `a` and `b`, each with one element of 1, on two owners.
async fn pair(rig: &Rig) -> Outcome<(Team, Placed, Placed)> {
    let team = Team::new(rig, 3).await?;
    let a = team.place(1, scaling("a", &vector(&[1.0]))?).await?;
    let b = team.place(2, scaling("b", &vector(&[1.0]))?).await?;
    Ok((team, a, b))
}

async fn groups_have_their_own_rules_and_one_norm(rig: &Rig) -> Outcome {
    let (team, a, b) = pair(rig).await?;
    let c = team.place(2, scaling("c", &vector(&[1.0]))?).await?;
    let (first, rule) = (team.optimizer(&[&a, &c], Sgd::new(1.0)).await?, Sgd::new(0.1));
    let optimizer =
        first.add_group(team.driver(), references(&[&b]).await?, rule.weight_decay(1.0));
    let optimizer = optimizer.await?.clip_norm(1.0);
    // The gradients are 2, 1 and 2, with a norm of 3.
    team.step(&optimizer, &[&a, &a, &b, &c, &c], &vector(&[1.0])).await?;
    let expected = [1.0 / 3.0, 1.0 - 0.1 * (1.0 / 3.0 + 1.0), 1.0 / 3.0];
    assert_close("the weights", &[a.values(), b.values(), c.values()].concat(), &expected, 1e-6);
    let again = optimizer.add_group(team.driver(), references(&[&c]).await?, rule).await;
    fails_with(again, ErrorKind::Invalid, &["`c.weight` is in another group"]);
    Ok(())
}

async fn a_late_group_joins_the_schedule_where_it_is(rig: &Rig) -> Outcome {
    let ((team, a, b), x) = (pair(rig).await?, vector(&[1.0]));
    let first = team.optimizer(&[&a], Sgd::new(1.0)).await?.schedule(Schedule::cosine(2, 0.0));
    team.step(&first, &[&a], &x).await?;
    let both = first.add_group(team.driver(), references(&[&b]).await?, Sgd::new(1.0)).await?;
    team.step(&both, &[&a, &b], &x).await?;
    assert_close("the weights", &[a.values(), b.values()].concat(), &[-0.5, 0.5], 1e-6);
    Ok(())
}

async fn gradients_are_read_set_and_added_to(rig: &Rig) -> Outcome {
    let (team, a, b) = pair(rig).await?;
    let optimizer = team.optimizer(&[&a, &b], Sgd::new(1.0)).await?;
    let named = |name: &str, all: &[f32]| (format!("{name}.weight"), Gradient::Dense(vector(all)));
    let step = team.driver().autograd(async |context| {
        context.backward(&a.module.forward(&vector(&[3.0])).await?.sum_all()?).await?;
        assert_eq!(flat(&a.module.gradients(&context).await?["a.weight"].to_dense()?), [3.0]);
        a.module.add_gradients(&context, [named("a", &[0.5])]).await?;
        // The context has not been to this owner yet.
        b.module.add_gradients(&context, [named("b", &[7.0])]).await?;
        b.module.set_gradients(&context, [named("b", &[2.0])]).await?;

        let stranger = a.module.set_gradients(&context, [named("a", &[9.0]), named("b", &[9.0])]);
        fails_with(stranger.await, ErrorKind::Invalid, &["no weight `b.weight`"]);
        let misfit = a.module.add_gradients(&context, [named("a", &[9.0, 9.0])]);
        fails_with(misfit.await, ErrorKind::Invalid, &["does not fit"]);
        Ok(optimizer.step(context).await?)
    });
    step.await?;
    assert_eq!([a.values(), b.values()], [[-2.5], [-1.0]]);
    Ok(())
}

async fn a_step_follows_several_contexts(rig: &Rig) -> Outcome {
    let (team, a, b) = pair(rig).await?;
    let optimizer = team.optimizer(&[&a, &b], Sgd::new(1.0)).await?.clip_norm(100.0);
    let accumulate = async |model: &Placed, x: f32, factor| {
        let pass = team.driver().autograd(async |context| {
            context.backward(&model.module.forward(&vector(&[x])).await?.sum_all()?).await?;
            Ok(optimizer.accumulate(context, factor).await?)
        });
        pass.await
    };
    accumulate(&a, 100.0, 1.0).await?;
    optimizer.discard_accumulated().await?;
    accumulate(&a, 4.0, 0.25).await?;
    accumulate(&a, 4.0, 0.5).await?;
    accumulate(&b, 4.0, 0.5).await?;
    assert_eq!([a.values(), b.values()], [[1.0]; 2]);
    team.step(&optimizer, &[&b], &vector(&[8.0])).await?;
    assert_eq!([a.values(), b.values()], [[-2.0], [-9.0]]);

    accumulate(&a, f32::NAN, 1.0).await?;
    fails_with(optimizer.step_accumulated().await, ErrorKind::Failed, &["NaN"]);
    accumulate(&a, 1.0, 1.0).await?;
    optimizer.step_accumulated().await?;
    assert_eq!([a.values(), b.values()], [[-3.0], [-9.0]]);
    Ok(())
}

async fn owners_load_files_into_live_modules(rig: &Rig) -> Outcome {
    let (team, a, b) = pair(rig).await?;
    let (optimizer, modules) =
        (team.optimizer(&[&a, &b], Sgd::new(1.0)).await?, [&a.module, &b.module]);
    let files = Safetensors::new(rig.dir().join("model"));
    let store = |models: [(&str, &[f32]); 3]| {
        files.export_local(&models.map(|(name, all)| scaling(name, &vector(all)).unwrap()))
    };
    store([("a", &[5.0]), ("b", &[6.0, 6.0]), ("spare", &[0.0])])?;
    fails_with(files.load(modules).await, ErrorKind::Invalid, &["`b.weight` is F32 [2]"]);
    store([("a", &[5.0]), ("old", &[6.0]), ("spare", &[0.0])])?;
    fails_with(files.load(modules).await, ErrorKind::Invalid, &[r#"missing are ["b.weight"]"#]);
    assert_eq!([a.values(), b.values()], [[1.0]; 2]);

    let files = files.clone().rename("b", "old");
    let report = files.load(modules).await?;
    assert_eq!(report.loaded, ["a.weight", "b.weight"]);
    assert_eq!(report.unused, ["spare.weight"]);
    team.step(&optimizer, &[&a, &b], &vector(&[1.0])).await?;
    assert_eq!([a.values(), b.values()], [[4.0], [5.0]]);

    files.export(team.driver(), modules).await?;
    let copy = scaling("b", &vector(&[0.0]))?;
    assert_eq!(files.load_local([&copy])?.unused, ["a.weight"]);
    assert_eq!(flat(copy.parameters()[0].tensor()), [5.0]);
    Ok(())
}
