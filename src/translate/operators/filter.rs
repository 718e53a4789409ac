//! Translates `FilterExec`.

use datafusion::physical_expr::utils::split_conjunction;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExec;
use datafusion_cuda_kernels::ir::{Expr, Plan};

use super::GpuOperator;
use crate::plan_util::UnsupportedReason;
use crate::translate::expr::{ExprScope, ExprTranslator};

pub(super) fn translate_filter(
    translator: &mut ExprTranslator,
    filter: &FilterExec,
    needs_order: bool,
) -> Result<GpuOperator, UnsupportedReason> {
    let mut scope = ExprScope::new(translator, filter.input());
    let mut operator = GpuOperator::from_input("GpuFilterExec", filter.input(), needs_order);
    let add_filter = |operator: GpuOperator, predicate: Expr| {
        operator.add_step(move |input| Plan::Filter(input, predicate.clone()))
    };
    scope.may_use_cpu = false;
    if let Ok(predicate) = scope.translate_predicate(filter.predicate()) {
        operator = add_filter(operator, predicate);
    } else {
        // As in DataFusion, a CPU expression is evaluated only for the rows that pass the preceding
        // conjuncts.
        scope.may_use_cpu = true;
        for (index, conjunct) in split_conjunction(filter.predicate())
            .into_iter()
            .enumerate()
        {
            let predicate = scope.translate_predicate(conjunct)?;
            operator.is_unprofitable_alone |= index == 0 && scope.uses_cpu();
            operator = add_filter(operator.add_cpu_columns(&mut scope), predicate);
        }
    }
    let input = scope.get_input_columns();
    if let Some(column_indices) = filter.projection() {
        operator = operator.add_projection(
            column_indices
                .iter()
                .map(|index| input[*index].clone())
                .collect(),
        );
    } else if scope.uses_cpu() {
        operator = operator.add_projection(input);
    }
    Ok(GpuOperator {
        is_row_wise: true,
        ..operator
    }
    .add_limit(filter.fetch()))
}
