//! Translates `ProjectionExec`.

use datafusion::physical_plan::projection::ProjectionExec;

use super::GpuOperator;
use crate::plan_util::UnsupportedReason;
use crate::translate::expr::{ExprScope, ExprTranslator};

pub(super) fn translate_projection(
    translator: &mut ExprTranslator,
    projection: &ProjectionExec,
    needs_order: bool,
) -> Result<GpuOperator, UnsupportedReason> {
    let mut scope = ExprScope::new(translator, projection.input());
    let outputs = projection
        .expr()
        .iter()
        .map(|output| Ok(scope.translate_pass_through(&output.expr)?.expr));
    let outputs = outputs.collect::<Result<Vec<_>, UnsupportedReason>>()?;
    let operator = GpuOperator::from_input("GpuProjectionExec", projection.input(), needs_order);
    Ok(GpuOperator {
        is_row_wise: true,
        is_unprofitable_alone: scope.uses_cpu(),
        ..operator.add_cpu_columns(&mut scope).add_projection(outputs)
    })
}
