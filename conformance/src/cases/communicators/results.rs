//! What each operation computes.

use std::fmt::Debug;

use gradwire_collectives::Reduction::{Max, Mean, Min, Sum};
use gradwire_collectives::{Communicator, Element, Reduction, bf16, f16};
use gradwire_core::join_all;

use super::{LARGE, SMALL, first, ramp, sum_of_ramps, team};
use crate::harness::{Case, Outcome, Rig, case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(all_reduce_on_any_number_of_members, "COLL-1"),
        case!(every_type_and_reduction, "COLL-2"),
        case!(all_get_the_same_bits, "COLL-3"),
        case!(broadcast_from_every_root, "COLL-4"),
        case!(parts_are_scattered_gathered_and_exchanged, "COLL-5"),
    ]
}

/// So many `f32` take several segments.
const LONG: usize = 280_001;

async fn all_reduce_on_any_number_of_members(rig: &Rig) -> Outcome {
    let (_workers, all) = team::<6>(rig).await?;
    let shapes = (1..=6).flat_map(|size| [0, 1, SMALL, LARGE].map(|count| (size, count)));
    for (size, count) in shapes.chain([(3, rig.size(3 * LONG + 1, 1 << 24))]) {
        let expected = sum_of_ramps(size, count);
        join_all(first(size, &all)?.iter().map(async |one| {
            let mut own = ramp(one.position(), count);
            let apart = one.all_reduce_into(&own, vec![0.0; count], Sum).await?;
            one.all_reduce(&mut own, Sum).await?;
            assert!(own == expected && apart == expected, "{count} elements on {size} members");
            Ok(())
        }))
        .await?;
    }
    Ok(())
}

/// Checks the reduction of one value from each member, both with the agreement and round the ring.
async fn check<T: Element + Debug>(
    all: &[Communicator; 3],
    reduction: Reduction,
    values: [T; 3],
    expected: T,
) -> Outcome {
    for count in [1, 4 * LARGE / size_of::<T>()] {
        let reduce =
            |one: &Communicator| one.all_reduce(vec![values[one.position()]; count], reduction);
        for result in join_all(all.iter().map(reduce)).await? {
            // As text, NaN equals itself and the two zeros differ.
            let [found, expected] =
                [[result[0], result[count - 1]], [expected; 2]].map(|pair| format!("{pair:?}"));
            assert_eq!(found, expected, "the {reduction} of {count} × {values:?}");
        }
    }
    Ok(())
}

async fn every_type_and_reduction(rig: &Rig) -> Outcome {
    let (_workers, all) = team::<3>(rig).await?;
    macro_rules! floats {
        ($($from:expr),*) => {$(
            for (reduction, values, expected) in [
                (Sum, [1.5, -4.0, 7.0], 4.5),
                (Mean, [1.5, -4.0, 7.0], 1.5),
                (Min, [1.5, -4.0, 7.0], -4.0),
                (Max, [1.5, -4.0, 7.0], 7.0),
                (Min, [0.0, -0.0, 0.0], -0.0),
                (Max, [-0.0, 0.0, -0.0], 0.0),
                (Min, [1.0, f32::NAN, 0.0], f32::NAN),
                (Max, [f32::NAN, 1.0, 0.0], f32::NAN),
            ] {
                check(&all, reduction, values.map($from), $from(expected)).await?;
            }
        )*};
    }
    floats!(f32::from, f64::from, bf16::from_f32, f16::from_f32);
    check(&all, Mean, [f16::MAX; 3], f16::MAX).await?;
    macro_rules! integers {
        ($($type:ident),*) => {$(
            let (least, most) = ($type::MIN, $type::MAX);
            check(&all, Sum, [most, 2, 3], least + 4).await?;
            check(&all, Mean, [most, most, most - 4], most - 2).await?;
            check(&all, Min, [5, least, most], least).await?;
            check(&all, Max, [5, least, most], most).await?;
        )*};
    }
    integers!(i8, i16, i32, i64, u8, u16, u32, u64);
    check(&all, Mean, [-3i32, -4, 0], -2).await
}

async fn all_get_the_same_bits(rig: &Rig) -> Outcome {
    let (_workers, all) = team::<5>(rig).await?;
    for count in [100, LARGE] {
        let inputs = Vec::from_iter((0..5).map(|seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut number = || (random.f32() - 0.5) * 10f32.powi(random.i32(-6..6));
            let mut numbers = Vec::from_iter((0..count).map(|_| number()));
            numbers[0] = f32::from_bits(f32::NAN.to_bits() + seed as u32);
            numbers
        }));
        let mut results = Vec::new();
        for order in [[0, 1, 2, 3, 4], [4, 2, 0, 3, 1]] {
            let in_place = order.map(|at| all[at].all_reduce(inputs[at].clone(), Sum));
            results.extend(join_all(in_place).await?);
            let apart = order.map(|at| all[at].all_reduce_into(&inputs[at], vec![0.0; count], Sum));
            results.extend(join_all(apart).await?);
        }
        let bits =
            |numbers: &Vec<f32>| Vec::from_iter(numbers.iter().map(|number| number.to_bits()));
        assert!(results.iter().all(|result| bits(result) == bits(&results[0])));
        let in_order = |index: usize| inputs.iter().map(|input| input[index]).sum::<f32>();
        assert!((1..count).all(|index| (results[0][index] - in_order(index)).abs() < 0.1));
        assert!(
            (1..count).any(|index| results[0][index] != in_order(index)),
            "order never mattered"
        );
    }
    Ok(())
}

async fn broadcast_from_every_root(rig: &Rig) -> Outcome {
    let (_workers, all) = team::<5>(rig).await?;
    let shapes = (0..5).flat_map(|root| [0, SMALL, LARGE].map(|count| (root, count)));
    for (root, count) in shapes.chain([(3, LONG)]) {
        let copies = all.iter().map(|one| one.broadcast(ramp(one.position(), count), root));
        assert!(join_all(copies).await? == vec![ramp(root, count); 5], "{count} from {root}");
    }
    Ok(())
}

async fn parts_are_scattered_gathered_and_exchanged(rig: &Rig) -> Outcome {
    let (_workers, all) = team::<4>(rig).await?;
    for (size, part) in [(1, SMALL), (2, 0), (2, SMALL), (4, 1), (4, LARGE), (3, LONG)] {
        let inputs = Vec::from_iter((0..size).map(|position| ramp(position, size * part)));
        let sum = sum_of_ramps(size, size * part);
        join_all(first(size, &all)?.iter().map(async |one| {
            let (input, own) = (&inputs[one.position()], one.position() * part..);
            let own_part = |whole: &Vec<f32>| whole[own.clone()][..part].to_vec();
            let scattered = one.reduce_scatter(input, vec![0.0; part], Sum).await?;
            assert!(scattered == own_part(&sum), "{size} parts of {part} were scattered");
            let gathered = one.all_gather(scattered, vec![0.0; size * part]).await?;
            assert!(gathered == sum, "{size} parts of {part} were gathered");
            let exchanged = one.all_to_all(input, vec![0.0; size * part]).await?;
            let expected = Vec::from_iter(inputs.iter().map(own_part)).concat();
            assert!(exchanged == expected, "{size} parts of {part} were exchanged");
            Ok(())
        }))
        .await?;
    }
    Ok(())
}
