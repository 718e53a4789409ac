//! Groups one batch. Each group has a record of accumulators, and the output is a lazy batch over
//! the records.

use super::group_state::GroupStates;
use crate::column::{HashSlots, MAX_ROWS};
use crate::error::Result;
use crate::exec::LazyBatch;
use crate::exec::keys::{self, KeyPacker, get_grouping_keys};
use crate::exec::sinks;
use crate::ir::{Comparison, DeviceType, Expr, Reduction, function};
use crate::lir::{Accumulation, Accumulator, AccumulatorType, SlotIndex};
use crate::runtime::ExecutionContext;
use crate::types::PhysicalType;

/// Clearing and scanning this many bytes of records costs about as much as hashing one row.
const DIRECT_BYTES_PER_ROW: usize = 200;
/// Up to this row count, the hash table is sized for all keys being distinct. Above it, the group
/// count is estimated.
const MAX_UNESTIMATED_ROWS: usize = 1 << 18;
const SKETCH_BUCKET_COUNT: usize = 1024;

/// Estimates the number of distinct `keys` in `batch`, within a few percent, from the maximum hash
/// of each bucket.
pub(in crate::exec) fn estimate_group_count(
    context: &ExecutionContext,
    batch: &LazyBatch,
    keys: &[Expr],
) -> Result<usize> {
    let hash = keys::hash_keys(keys, true);
    let bucket = Expr::call(
        &function::BIT_AND,
        [hash.clone(), Expr::from_usize(SKETCH_BUCKET_COUNT - 1)],
    );
    let sketch_buffer = context.allocate_zeroed(SKETCH_BUCKET_COUNT * 8)?;
    let max_hash = Accumulator {
        accumulation: Accumulation::Atomic(AccumulatorType::new(Reduction::Max, DeviceType::U64)),
        value: hash,
        word_index: 0,
    };
    sinks::accumulate_rows(
        context,
        batch.get_selection(),
        &SlotIndex::Direct(sketch_buffer.clone(), bucket),
        SKETCH_BUCKET_COUNT,
        1,
        &[max_hash],
    )?;

    let sketch = context.read_ranges(&[(&sketch_buffer, 0, SKETCH_BUCKET_COUNT * 8)])?;
    let (hashes, bucket_count) = (sketch[0].typed_data::<u64>(), SKETCH_BUCKET_COUNT as f64);
    let filled_bucket_count = hashes.iter().filter(|hash| **hash != 0).count() as f64;
    let gap_sum: f64 = hashes
        .iter()
        .map(|hash| (u64::MAX - hash) as f64 / u64::MAX as f64)
        .sum();
    Ok(
        (bucket_count * filled_bucket_count / gap_sum.max(f64::MIN_POSITIVE))
            .ceil()
            .max(1.0) as usize,
    )
}

/// Groups `batch`, whose columns are the keys followed by one value for each of `reductions`.
pub(in crate::exec) fn group_batch(
    context: &ExecutionContext,
    mut batch: LazyBatch,
    reductions: &[Reduction],
) -> Result<LazyBatch> {
    let key_count = batch.columns.len() - reductions.len();
    let get_codes = |batch: &LazyBatch| get_grouping_keys(&batch.columns[..key_count]);
    let record_byte_count = 8 * (1 + reductions.len());
    let fits_direct_index = |packer: &KeyPacker, row_count: usize| {
        let byte_count = packer.domain_size.saturating_mul(record_byte_count);
        packer.domain_size <= MAX_ROWS
            && byte_count
                <= (row_count * DIRECT_BYTES_PER_ROW)
                    .max(1 << 16)
                    .min(context.settings.memory_limit / 4)
    };
    if let Some(packer) = KeyPacker::try_from_keys(&get_codes(&batch), true)
        && (key_count == 0
            || fits_direct_index(&packer, batch.row_count / 256)
            || fits_direct_index(&packer, batch.row_count)
                && fits_direct_index(&packer, batch.count_rows(context)?))
    {
        return group_by_direct_index(context, &batch, reductions, &packer, &get_codes(&batch));
    }

    let mut batch = batch.compact_rows(context)?;
    if batch.row_count == 0 {
        return Ok(
            GroupStates::new(context, &batch, reductions, 0, 1)?.build_output(
                0,
                batch.columns[..key_count].to_vec(),
                Expr::boolean(true),
            ),
        );
    }
    // Materialize the keys, because they are compared repeatedly.
    let mut materialized_keys =
        LazyBatch::new(batch.row_count, batch.columns[..key_count].to_vec())
            .materialize_columns(context)?
            .columns;
    batch.columns[..key_count].swap_with_slice(&mut materialized_keys);
    group_by_hash(context, &batch, reductions, &get_codes(&batch))
}

fn group_by_direct_index(
    context: &ExecutionContext,
    batch: &LazyBatch,
    reductions: &[Reduction],
    packer: &KeyPacker,
    codes: &[Expr],
) -> Result<LazyBatch> {
    let states = GroupStates::new(context, batch, reductions, 0, packer.domain_size)?;
    states.accumulate_batch(
        context,
        batch,
        &SlotIndex::Direct(states.buffer.clone(), packer.pack_keys(codes)),
        packer.domain_size,
    )?;
    let decode_key = |(key, code): (&Expr, Expr)| match key.as_string_reference() {
        Some((dictionary, _)) => Expr::load(dictionary, &code),
        None if key.physical_type() == PhysicalType::Bool => code.equals(&Expr::int(1)),
        None => code,
    };
    let keys = batch
        .columns
        .iter()
        .zip(packer.unpack_keys(&states.slot_index))
        .map(decode_key)
        .collect();
    let is_occupied = if codes.is_empty() {
        Expr::boolean(true)
    } else {
        states
            .group_row_count
            .compare(Comparison::Greater, &Expr::int(0))
    };
    Ok(states.build_output(packer.domain_size, keys, is_occupied))
}

fn group_by_hash(
    context: &ExecutionContext,
    batch: &LazyBatch,
    reductions: &[Reduction],
    codes: &[Expr],
) -> Result<LazyBatch> {
    let group_count = if batch.row_count <= MAX_UNESTIMATED_ROWS {
        batch.row_count
    } else {
        estimate_group_count(context, batch, codes)?.min(batch.row_count)
    };
    let capacity = (2 * group_count + 256).min(MAX_ROWS);
    let states = GroupStates::new(context, batch, reductions, 1, capacity)?;
    let slots = HashSlots {
        buffer: states.buffer.clone(),
        capacity,
        stride: states.record_word_count,
    };
    states.accumulate_batch(
        context,
        batch,
        &SlotIndex::Hashed(
            slots,
            keys::build_key_lookup(codes, codes, batch.row_count, true),
        ),
        group_count,
    )?;
    let head_row = states.load_row_index(0, batch.row_count);
    let keys = Expr::substitute_row_index(
        &batch.columns[..codes.len()],
        &head_row.if_null(Expr::int(0)),
    );
    Ok(states.build_output(capacity, keys, !head_row.is_null()))
}
