//! Segmented inclusive scans: sums, minima and maxima that restart in each segment.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable, cast_slice};

use crate::column::Array;
use crate::device::Address;
use crate::error::Result;
use crate::exec::aggregate::group_state::{get_sum_range, get_sum_type};
use crate::exec::materialize::materialize_unsigned;
use crate::ir::{DeviceType, Expr, Reduction, function};
use crate::lir::AccumulatorType;
use crate::runtime::{Buffer, ExecutionContext, Header, Program};
use crate::types::{PhysicalType, ValueRange, assert_layout};

static KERNELS: LazyLock<Program> = LazyLock::new(|| Program {
    headers: vec![
        Header::Base.get_source(),
        Header::Rows.get_source(),
        Header::Float.get_source(),
        include_str!("../../../cuda/segmented_scan.cuh"),
    ],
    body: String::new(),
    kernel_names: &["scan_tiles", "propagate_carries"],
});

/// The kernel argument. Mirrors `ScanArguments` in `segmented_scan.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ScanArguments {
    operator_code: u64,
    item_count: u64,
    values: Address,
    segments: Address,
    last_values: Address,
    last_segments: Address,
}

assert_layout!(ScanArguments, size = 48, {
    operator_code: 0, item_count: 8, values: 16, segments: 24, last_values: 32, last_segments: 40,
});

const WARP_THREADS: usize = 32;
const SCAN_TILE_ITEMS: usize = 16 * WARP_THREADS;

/// Returns the code by which `dispatch_scan_operator` selects `accumulator`.
fn encode_accumulator(accumulator: AccumulatorType) -> u64 {
    match (accumulator.reduction, accumulator.state_type) {
        (Reduction::Sum, DeviceType::U64) => 0,
        (Reduction::Sum, DeviceType::U128) => 1,
        (_, DeviceType::U64) => 2,
        (_, DeviceType::U128) => 3,
        _ => 4,
    }
}

fn scan_in_place(
    context: &ExecutionContext,
    accumulator: AccumulatorType,
    item_count: usize,
    values: &Buffer,
    segments: &Buffer,
) -> Result<()> {
    let tile_count = item_count.div_ceil(SCAN_TILE_ITEMS);
    let (last_values, last_segments) = (
        context.allocate_uninitialized(tile_count * accumulator.get_word_count() * 8)?,
        context.allocate_uninitialized(tile_count * 4)?,
    );
    let arguments = ScanArguments {
        operator_code: encode_accumulator(accumulator),
        item_count: item_count as u64,
        values: values.address(),
        segments: segments.address(),
        last_values: last_values.address(),
        last_segments: last_segments.address(),
    };
    // SAFETY: the kernels take a `ScanArguments`. Each buffer has an entry per item or per tile.
    let launch_scan_kernel = |kernel_name, thread_count| unsafe {
        context.launch_kernel(
            &KERNELS,
            kernel_name,
            thread_count,
            cast_slice(&[arguments]),
        )
    };
    launch_scan_kernel("scan_tiles", tile_count * WARP_THREADS)?;
    if tile_count > 1 {
        scan_in_place(
            context,
            accumulator,
            tile_count,
            &last_values,
            &last_segments,
        )?;
        launch_scan_kernel("propagate_carries", item_count)?;
    }
    Ok(())
}

/// Reduces a value from the start of each row's segment through that row. NULLs are skipped. The
/// result is undefined before the first non-NULL value of a segment.
pub(super) struct SegmentedScan<'a> {
    pub context: &'a ExecutionContext,
    /// The 4-byte segment index of each row, in ascending order.
    pub segments: &'a Array,
}

impl SegmentedScan<'_> {
    fn scan_values(
        &self,
        accumulator: AccumulatorType,
        value: Expr,
        range: ValueRange,
    ) -> Result<Expr> {
        let (row_count, physical_type) = (self.segments.row_count, value.physical_type());
        let [values] = materialize_unsigned(
            self.context,
            row_count,
            [(value, accumulator.get_word_count() * 8)],
        )?;
        scan_in_place(
            self.context,
            accumulator,
            row_count,
            &values,
            &self.segments.buffer,
        )?;
        let results = Array::new_fixed_width(
            values,
            row_count,
            accumulator.get_word_count() * 8,
            physical_type,
            range,
            0,
        );
        Ok(Expr::load(&results, &Expr::row_index(row_count)))
    }

    /// Scans the sum of 64-bit floats, or of integers with wrapping at 128 bits. The result is 0
    /// before the first non-NULL value.
    pub fn scan_sum(&self, value: &Expr) -> Result<Expr> {
        if value.physical_type() == PhysicalType::F64 {
            // A sum starts from +0, so it is never -0.
            let value = value
                .call_unary(&function::NORMALIZE_ZERO)
                .if_null(Expr::f64(0.0));
            return self.scan_values(
                AccumulatorType::new(Reduction::Sum, DeviceType::F64),
                value,
                ValueRange::ANY,
            );
        }
        let range = get_sum_range(value, self.segments.row_count);
        self.scan_values(
            get_sum_type(value, self.segments.row_count),
            value.if_null(Expr::int(0)),
            range,
        )
    }

    /// Scans the minimum of the integer `value`.
    pub fn scan_min(&self, value: &Expr) -> Result<Expr> {
        let upper_bound = Expr::int(value.range().hi);
        Ok(upper_bound.clone()
            - self.scan_max_offset(upper_bound - value.clone(), value.range())?)
    }

    /// Scans the maximum of the integer `value`.
    pub fn scan_max(&self, value: &Expr) -> Result<Expr> {
        let lower_bound = Expr::int(value.range().lo);
        Ok(self.scan_max_offset(value.clone() - lower_bound.clone(), value.range())? + lower_bound)
    }

    /// Scans the maximum of `offset`, an unsigned offset from one bound of `range`.
    fn scan_max_offset(&self, offset: Expr, range: ValueRange) -> Result<Expr> {
        let state_type = DeviceType::from_byte_count(range.get_byte_width().max(8));
        self.scan_values(
            AccumulatorType::new(Reduction::Max, state_type),
            offset.if_null(Expr::int(0)),
            offset.range(),
        )
    }
}
