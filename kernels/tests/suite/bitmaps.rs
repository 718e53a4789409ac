//! Bitmaps that span thread blocks, start at any bit offset, and have set bits outside their
//! bounds.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::concat;
use arrow::datatypes::DataType::{Boolean, Int64};
use datafusion_cuda_kernels::ir::{Aggregate, Plan, Reduction};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::fixture::{Columns, create_scan, run_plan};

/// Lengths at the boundaries of a word, a warp, a tile, a block and a prefix sum span.
const LENGTHS: [usize; 11] = [1, 7, 31, 32, 33, 255, 257, 2047, 2049, 4097, 65_537];

/// Generates `length` random bits at `offset` in a larger buffer whose other bits are set.
fn generate_bits(rng: &mut StdRng, offset: usize, length: usize) -> BooleanBuffer {
    let slice_range = offset..offset + length;
    BooleanBuffer::collect_bool(offset + length + 70, |bit| {
        !slice_range.contains(&bit) || rng.random()
    })
    .slice(offset, length)
}

/// Generates a nullable boolean column, with one array per `(offset, length)`, and a row index
/// column. Also returns the concatenated booleans.
fn generate_table(slices: impl IntoIterator<Item = (usize, usize)>) -> (Columns, BooleanArray) {
    let mut rng = StdRng::seed_from_u64(1);
    let mut generate_array = |(offset, length)| {
        let validity = NullBuffer::new(generate_bits(&mut rng, (offset * 5 + 3) % 64, length));
        Arc::new(BooleanArray::new(
            generate_bits(&mut rng, offset, length),
            Some(validity),
        )) as ArrayRef
    };
    let flags: Vec<_> = slices.into_iter().map(&mut generate_array).collect();
    let concatenated = concat(&flags.iter().map(AsRef::as_ref).collect::<Vec<_>>()).unwrap();
    let row_indices = Arc::new(Int64Array::from_iter_values(0..concatenated.len() as i64));
    (
        vec![flags, vec![row_indices]],
        concatenated.as_boolean().clone(),
    )
}

fn assert_bitmap_operations(table: &Columns, flags: &BooleanArray) {
    let (input, columns) = create_scan(0, table);
    let negated = run_plan(
        &Plan::Project(input.clone(), vec![!columns[0].clone()]),
        &[table],
        &[Boolean],
    );
    assert_eq!(
        negated.get_booleans(0),
        flags
            .iter()
            .map(|flag| flag.map(|flag| !flag))
            .collect::<Vec<_>>()
    );
    assert_eq!(negated.columns[0].null_count(), flags.null_count());

    // Both predicates would set the bits after the last row if the kernel did not mask them.
    for (predicate, selected_value) in [
        (!columns[0].clone(), Some(false)),
        (columns[0].is_null(), None),
    ] {
        let filtered = run_plan(
            &Plan::Filter(input.clone(), predicate),
            &[table],
            &[Boolean, Int64],
        );
        let expected = flags
            .iter()
            .zip(0..)
            .filter(|(flag, _)| *flag == selected_value)
            .map(|(_, row)| Some(row));
        assert_eq!(filtered.get_integers(1), expected.collect::<Vec<_>>());
    }

    let aggregates = vec![Aggregate::new(Reduction::Count, columns[0].clone())];
    let count = run_plan(
        &Plan::Aggregate {
            input,
            keys: Vec::new(),
            aggregates,
        },
        &[table],
        &[Int64],
    );
    assert_eq!(
        count.get_integers(0),
        [Some((flags.len() - flags.null_count()) as i64)]
    );
}

#[test]
fn trailing_bits_are_masked_at_every_length() {
    for (index, length) in LENGTHS.into_iter().enumerate() {
        let (table, flags) = generate_table([(index * 3, length)]);
        assert_bitmap_operations(&table, &flags);
    }
}

#[test]
fn arrays_concatenate_at_every_bit_offset() {
    let (table, flags) = generate_table(
        (0..64).flat_map(|offset| LENGTHS[..9].iter().map(move |length| (offset, *length))),
    );
    assert_bitmap_operations(&table, &flags);
}
