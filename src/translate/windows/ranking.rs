//! The window functions that return a relative rank.

use datafusion_cuda_kernels::ir::Expr;

use super::WindowBuilder;
use super::frame::{BEFORE_PEERS, THROUGH_PEERS, WHOLE_PARTITION};
use crate::translate::expr::cast::divide_as_floats;

pub(super) fn translate_percent_rank(builder: &mut WindowBuilder) -> Expr {
    let other_row_count = builder.add_row_count(WHOLE_PARTITION) - Expr::int(1);
    let divisor = other_row_count
        .equals(&Expr::int(0))
        .if_else(Expr::int(1), other_row_count);
    divide_as_floats(&builder.add_row_count(BEFORE_PEERS), &divisor)
}

pub(super) fn translate_cume_dist(builder: &mut WindowBuilder) -> Expr {
    let cumulative_row_count = builder.add_row_count(THROUGH_PEERS);
    divide_as_floats(
        &cumulative_row_count,
        &builder.add_row_count(WHOLE_PARTITION),
    )
}
