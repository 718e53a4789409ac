//! Prefix sums and the operations built on them, using the fixed kernels of `cuda/primitives.cuh`.

use std::sync::LazyLock;

use super::Array;
use crate::device::BLOCK_THREADS;
use crate::error::Result;
use crate::runtime::{Buffer, ExecutionContext, Header, Program};
use crate::types::ValueRange;

pub(crate) static PRIMITIVES: LazyLock<Program> = LazyLock::new(|| Program {
    headers: [
        Header::Base,
        Header::Rows,
        Header::Arguments,
        Header::Primitives,
    ]
    .map(Header::get_source)
    .into(),
    body: String::new(),
    kernel_names: &[
        "concat_values",
        "concat_bits",
        "sum_spans",
        "scan_span_sums",
        "write_offsets",
        "list_set_bits",
        "gather_strings",
        "rank_rows_by_key",
        "scatter_rows_by_key",
        "list_pairs",
    ],
});

/// The number of items that one block of a prefix sum processes.
const SPAN_ITEMS: usize = 8 * BLOCK_THREADS;

/// The prefix sum of 32-bit counts, or of the population counts of a bitmap's words.
#[derive(Debug, Clone)]
pub(crate) struct PrefixSum {
    items: Buffer,
    item_count: usize,
    /// For each span, the 64-bit sum of the preceding spans; then `total`.
    span_starts: Buffer,
    pub total: usize,
}

/// The row indices of a join's build side, grouped by key.
pub(crate) struct RowsByKey {
    /// For the head row of each key, the index in `row_indices` of the key's first row.
    pub starts: Array,
    row_indices: Buffer,
}

/// Launches a kernel of [`PRIMITIVES`].
///
/// # Safety
/// `arguments` must be the words that the kernel's comment lists. Each address must point to a
/// live buffer of the size that the kernel accesses.
pub(super) unsafe fn launch_primitive(
    context: &ExecutionContext,
    kernel_name: &str,
    thread_count: usize,
    arguments: &[u64],
) -> Result<()> {
    // SAFETY: these kernels take `Args`, and the caller guarantees its contents.
    unsafe { context.launch_fixed_kernel(&PRIMITIVES, kernel_name, thread_count, arguments) }
}

/// Panics unless `buffer` holds `item_count` items of `width` bytes.
fn assert_capacity(buffer: &Buffer, item_count: usize, width: usize) {
    assert!(
        item_count * width <= buffer.byte_count(),
        "{item_count} items of {width} bytes exceed {buffer:?}"
    );
}

impl PrefixSum {
    fn try_new(
        context: &ExecutionContext,
        items: &Buffer,
        item_count: usize,
        is_bitmap: bool,
    ) -> Result<Self> {
        assert_capacity(items, item_count, 4);
        let span_count = item_count.div_ceil(SPAN_ITEMS);
        let span_starts = context.allocate_uninitialized((span_count + 1) * 8)?;
        let arguments = [
            items.address(),
            item_count as u64,
            span_starts.address(),
            is_bitmap.into(),
        ];
        // SAFETY: the size of `items` was checked, and `span_starts` has an entry for each span.
        unsafe { launch_primitive(context, "sum_spans", span_count * BLOCK_THREADS, &arguments)? };
        let arguments = [span_starts.address(), span_count as u64];
        // SAFETY: `span_starts` has an entry for each span, and one for the total.
        unsafe { launch_primitive(context, "scan_span_sums", 1, &arguments)? };
        Ok(Self {
            items: items.clone(),
            item_count,
            total: context.read_word(&span_starts, span_count)? as usize,
            span_starts,
        })
    }

    /// Launches `kernel_name` over the items, and returns its padded output.
    ///
    /// # Safety
    /// The kernel must take `(items, item_count, span_starts, output, width)`, and write at most
    /// `value_count` values of `width` bytes.
    unsafe fn write_output(
        &self,
        context: &ExecutionContext,
        kernel_name: &str,
        value_count: usize,
        width: usize,
    ) -> Result<Buffer> {
        let output = context.allocate_padded(value_count * width)?;
        let arguments = [
            self.items.address(),
            self.item_count as u64,
            self.span_starts.address(),
            output.address(),
            width as u64,
        ];
        let thread_count = self.item_count.div_ceil(SPAN_ITEMS) * BLOCK_THREADS;
        // SAFETY: `try_new` sized the inputs, and the caller guarantees the size of the output.
        unsafe { launch_primitive(context, kernel_name, thread_count, &arguments)? };
        Ok(output)
    }
}

/// Allocates a bitmap of `bit_count` zero bits.
pub(crate) fn allocate_bitmap(context: &ExecutionContext, bit_count: usize) -> Result<Array> {
    let buffer = context.allocate_zeroed(bit_count.div_ceil(8))?;
    Ok(Array::new_bitmap(buffer, bit_count))
}

/// Counts the set bits of `bitmap`. This is a separate pass, so that it cannot race with the
/// kernel that sets them.
pub(crate) fn count_set_bits(context: &ExecutionContext, bitmap: &Array) -> Result<PrefixSum> {
    PrefixSum::try_new(context, &bitmap.buffer, bitmap.row_count.div_ceil(32), true)
}

/// Computes the prefix sum of the first `row_count` 32-bit values of `counts`.
pub(crate) fn compute_prefix_sum(
    context: &ExecutionContext,
    counts: &Buffer,
    row_count: usize,
) -> Result<PrefixSum> {
    PrefixSum::try_new(context, counts, row_count, false)
}

/// Returns the exclusive prefix sums of `sum` followed by its total, in `width` (4 or 8) bytes each.
pub(crate) fn compute_offsets(
    context: &ExecutionContext,
    sum: &PrefixSum,
    width: usize,
) -> Result<Array> {
    assert!(matches!(width, 4 | 8), "the offset width is {width}");
    let offset_count = sum.item_count + 1;
    // SAFETY: the kernel writes one more offset than there are items, in 4 or 8 bytes each.
    let offsets = unsafe { sum.write_output(context, "write_offsets", offset_count, width)? };
    let range = ValueRange::from_index_count(sum.total + 1);
    Ok(Array::new_unsigned(offsets, offset_count, width, range))
}

/// Returns the ascending indices of the set bits in a bitmap of `row_count` bits. `sum` is the
/// result of [`count_set_bits`] for that bitmap.
pub(crate) fn list_set_bits(
    context: &ExecutionContext,
    sum: &PrefixSum,
    row_count: usize,
) -> Result<Array> {
    // SAFETY: the kernel writes a 32-bit index for each of the `sum.total` set bits.
    let indices = unsafe { sum.write_output(context, "list_set_bits", sum.total, 4)? };
    Ok(Array::new_unsigned(
        indices,
        sum.total,
        4,
        ValueRange::from_index_count(row_count),
    ))
}

/// Copies `row_count` strings, at least one, into a contiguous array. `addresses` and `lengths`
/// hold their 64-bit addresses, which point into live buffers, and their 32-bit lengths.
pub(crate) fn gather_strings(
    context: &ExecutionContext,
    addresses: &Buffer,
    lengths: &Buffer,
    row_count: usize,
    max_length: i128,
) -> Result<Array> {
    assert_capacity(addresses, row_count, 8);
    let length_sum = compute_prefix_sum(context, lengths, row_count)?;
    let byte_count = length_sum.total;
    let offset_width = Array::choose_offset_width(byte_count);
    let offsets = compute_offsets(context, &length_sum, offset_width)?.buffer;
    let data = context.allocate_padded(byte_count)?;
    let arguments = [
        addresses.address(),
        offsets.address(),
        offset_width as u64,
        row_count as u64,
        data.address(),
    ];
    // SAFETY: the size of `addresses` was checked, and the last of `offsets` is the size of `data`.
    // The kernel that wrote `addresses` took them from buffers that the caller holds.
    unsafe { launch_primitive(context, "gather_strings", row_count * 8, &arguments)? };
    Ok(Array::new_string(
        offsets, data, row_count, byte_count, max_length,
    ))
}

/// Groups `row_count` rows by key. For each row, `head_rows` holds the 32-bit index of the row that
/// represents its key, or `row_count` to exclude the row.
pub(crate) fn group_rows_by_key(
    context: &ExecutionContext,
    head_rows: &Buffer,
    row_count: usize,
) -> Result<RowsByKey> {
    assert_capacity(head_rows, row_count, 4);
    let counts = context.allocate_zeroed(row_count * 4)?;
    let ranks = context.allocate_uninitialized(row_count * 4)?;
    let arguments = [
        head_rows.address(),
        row_count as u64,
        counts.address(),
        ranks.address(),
    ];
    // SAFETY: each buffer has `row_count` entries, and the kernel checks each head row's bounds.
    unsafe { launch_primitive(context, "rank_rows_by_key", row_count, &arguments)? };
    let starts = compute_offsets(
        context,
        &compute_prefix_sum(context, &counts, row_count)?,
        8,
    )?;
    let row_indices = context.allocate_uninitialized((row_count + 1) * 4)?;
    let arguments = [
        head_rows.address(),
        row_count as u64,
        starts.buffer.address(),
        ranks.address(),
        row_indices.address(),
    ];
    // SAFETY: a start plus a rank is below `row_count`, and `row_indices` includes the sentinel.
    unsafe { launch_primitive(context, "scatter_rows_by_key", row_count, &arguments)? };
    Ok(RowsByKey {
        starts,
        row_indices,
    })
}

/// Returns the probe row and the build row of each pair in `pair_range`. Probe row `i` has the
/// pairs `offsets[i]..offsets[i + 1]`, whose build rows begin at index `starts[i]` of `build_rows`.
pub(crate) fn list_pairs(
    context: &ExecutionContext,
    offsets: &Array,
    starts: &Buffer,
    build_rows: &RowsByKey,
    pair_range: std::ops::Range<usize>,
) -> Result<[Array; 2]> {
    let (pair_count, probe_row_count) = (pair_range.len(), offsets.row_count - 1);
    assert_capacity(&offsets.buffer, offsets.row_count, 8);
    assert_capacity(starts, probe_row_count, 4);
    let probe_indices = context.allocate_padded(pair_count * 4)?;
    let build_indices = context.allocate_padded(pair_count * 4)?;
    let arguments = [
        offsets.buffer.address(),
        probe_row_count as u64,
        starts.address(),
        build_rows.row_indices.address(),
        pair_range.start as u64,
        pair_count as u64,
        probe_indices.address(),
        build_indices.address(),
    ];
    // SAFETY: the sizes of `offsets` and `starts` were checked, their values were computed from
    // `build_rows.starts`, and each output has `pair_count` entries.
    unsafe { launch_primitive(context, "list_pairs", pair_count, &arguments)? };
    Ok([
        Array::new_unsigned(
            probe_indices,
            pair_count,
            4,
            ValueRange::from_index_count(probe_row_count),
        ),
        Array::new_unsigned(
            build_indices,
            pair_count,
            4,
            ValueRange::from_index_count(build_rows.starts.row_count),
        ),
    ])
}
