//! LSD radix sort. Keys are packed into 64-bit words and sorted one byte per pass. Bytes that the
//! value ranges show to be unused are skipped.

use std::slice;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable, cast_slice};

use super::ranks::rank_if_low_cardinality;
use crate::column::{Array, compute_offsets, compute_prefix_sum};
use crate::device::{Address, BLOCK_THREADS};
use crate::error::Result;
use crate::exec::LazyBatch;
use crate::exec::materialize::materialize_unsigned;
use crate::ir::{Comparison, Expr, OverflowMode, SortKey, function};
use crate::runtime::{Buffer, ExecutionContext, Header, Program};
use crate::types::{PhysicalType, ValueRange, assert_layout};

static KERNELS: LazyLock<Program> = LazyLock::new(|| Program {
    headers: vec![
        Header::Base.get_source(),
        Header::Rows.get_source(),
        include_str!("../../../cuda/radix.cuh"),
    ],
    body: String::new(),
    kernel_names: &["count_digits", "scatter_items"],
});

/// The kernel argument. Mirrors `RadixPass` in `radix.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RadixPass {
    item_count: u64,
    items_per_partition: u64,
    partition_count: u64,
    shift: u64,
    histogram: Address,
    keys_in: Address,
    indices_in: Address,
    keys_out: Address,
    indices_out: Address,
}

assert_layout!(RadixPass, size = 72, {
    item_count: 0, items_per_partition: 8, partition_count: 16, shift: 24, histogram: 32,
    keys_in: 40, indices_in: 48, keys_out: 56, indices_out: 64,
});

const DIGIT_COUNT: usize = 256;
const TILE_ITEMS: usize = 8 * BLOCK_THREADS;
/// Large enough to balance the load across blocks, and small enough that the histogram is cheap.
const MAX_PARTITION_COUNT: usize = 4096;

/// A non-NULL component of the sort key, encoded so that ascending order is the requested order.
struct KeyField {
    value: Expr,
    bit_count: u32,
}

/// Returns the sorted row indices, or `None` if a key is a high-cardinality string.
pub(super) fn radix_sort_indices(
    context: &ExecutionContext,
    row_count: usize,
    keys: &[SortKey],
    values: &[Expr],
) -> Result<Option<Array>> {
    let mut fields = Vec::new();
    for (key, value) in keys.iter().zip(values) {
        let number = match value.physical_type() {
            PhysicalType::String => rank_if_low_cardinality(context, row_count, value)?,
            _ => Some(value.to_numeric()),
        };
        let Some(number) = number else {
            return Ok(None);
        };
        if value.is_nullable() {
            let value = key.get_null_digit(value);
            fields.push(KeyField {
                value,
                bit_count: 1,
            });
        }
        fields.extend(split_into_fields(
            key.get_value_digit(number.clone()),
            number.range().get_span(),
        ));
    }
    // The sort is stable, so a trailing field on which the input is already sorted can be omitted.
    while let Some(last_field) = fields.last()
        && is_ascending(context, row_count, &last_field.value)?
    {
        fields.pop();
    }

    let mut sorted_indices: Option<Array> = None;
    for word in pack_into_words(fields) {
        let batch = LazyBatch::new(row_count, vec![word.value]);
        let batch = sorted_indices
            .as_ref()
            .map_or(batch.clone(), |sorted_indices| {
                batch.take_indices(sorted_indices)
            });
        let [keys] = materialize_unsigned(context, row_count, [(batch.columns[0].clone(), 8)])?;
        let row_indices = sorted_indices
            .map(|sorted_indices| sorted_indices.buffer)
            .unwrap_or_default();
        sorted_indices = Some(wrap_row_indices(
            sort_by_word(context, row_count, keys, row_indices, word.bit_count)?,
            row_count,
        ));
    }
    if sorted_indices.is_none() {
        let [row_indices] =
            materialize_unsigned(context, row_count, [(Expr::row_index(row_count), 4)])?;
        sorted_indices = Some(wrap_row_indices(row_indices, row_count));
    }
    Ok(sorted_indices)
}

fn wrap_row_indices(row_indices: Buffer, row_count: usize) -> Array {
    Array::new_unsigned(
        row_indices,
        row_count,
        4,
        ValueRange::from_index_count(row_count),
    )
}

/// Splits `value`, in `0..=span`, into fields of at most 64 bits, the most significant first.
fn split_into_fields(value: Expr, span: u128) -> Vec<KeyField> {
    let create_field = |value: Expr, bit_count| KeyField {
        value: value.restrict_to_range(ValueRange::from_unsigned_bits(64), OverflowMode::Wrap),
        bit_count,
    };
    match 128 - span.leading_zeros() {
        0 => Vec::new(),
        bit_count @ ..=64 => vec![create_field(value, bit_count)],
        bit_count => {
            let high = Expr::call(&function::SHIFT_RIGHT, [value.clone(), Expr::int(64)]);
            vec![create_field(high, bit_count - 64), create_field(value, 64)]
        }
    }
}

fn is_ascending(context: &ExecutionContext, row_count: usize, value: &Expr) -> Result<bool> {
    let row = Expr::row_index(row_count - 1);
    let [current, next] = [row.clone(), row + Expr::int(1)]
        .map(|row| Expr::substitute_row_index(slice::from_ref(value), &row));
    let is_descending = current[0].compare(Comparison::Greater, &next[0]);
    Ok(LazyBatch::new(row_count - 1, Vec::new())
        .with_filter(is_descending)
        .count_rows(context)?
        == 0)
}

/// Packs adjacent `fields` into 64-bit words, the least significant first.
fn pack_into_words(fields: Vec<KeyField>) -> Vec<KeyField> {
    let mut words: Vec<KeyField> = Vec::new();
    for field in fields.into_iter().rev() {
        match words.last_mut() {
            Some(word) if word.bit_count + field.bit_count <= 64 => {
                word.value = field.value * Expr::int(1i128 << word.bit_count) + word.value.clone();
                word.bit_count += field.bit_count;
            }
            _ => words.push(field),
        }
    }
    words
}

/// Sorts `row_indices` by the low `bit_count` bits of `keys`. An empty buffer stands for
/// `0..item_count`.
fn sort_by_word(
    context: &ExecutionContext,
    item_count: usize,
    mut keys: Buffer,
    mut row_indices: Buffer,
    bit_count: u32,
) -> Result<Buffer> {
    let items_per_partition = item_count
        .div_ceil(MAX_PARTITION_COUNT)
        .next_multiple_of(TILE_ITEMS);
    let partition_count = item_count.div_ceil(items_per_partition);
    for shift in (0..bit_count).step_by(8) {
        let keys_out = if shift + 8 < bit_count {
            context.allocate_uninitialized(item_count * 8)?
        } else {
            Buffer::default()
        };
        let indices_out = context.allocate_padded(item_count * 4)?;
        let launch_pass = |kernel_name, histogram: &Buffer| {
            let pass = RadixPass {
                item_count: item_count as u64,
                items_per_partition: items_per_partition as u64,
                partition_count: partition_count as u64,
                shift: shift.into(),
                histogram: histogram.address(),
                keys_in: keys.address(),
                indices_in: row_indices.address(),
                keys_out: keys_out.address(),
                indices_out: indices_out.address(),
            };
            // SAFETY: the kernels take a `RadixPass`. `histogram` has an entry per digit and
            // partition, and the other buffers have one per item.
            unsafe {
                context.launch_kernel(
                    &KERNELS,
                    kernel_name,
                    partition_count * BLOCK_THREADS,
                    cast_slice(&[pass]),
                )
            }
        };
        let counts = context.allocate_uninitialized(DIGIT_COUNT * partition_count * 4)?;
        launch_pass("count_digits", &counts)?;
        let starts = compute_offsets(
            context,
            &compute_prefix_sum(context, &counts, DIGIT_COUNT * partition_count)?,
            4,
        )?;
        launch_pass("scatter_items", &starts.buffer)?;
        (keys, row_indices) = (keys_out, indices_out);
    }
    Ok(row_indices)
}
