//! Splits out of a file scan the projection that DataFusion has pushed into it.

use std::sync::Arc;

use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_expr::utils::reassign_expr_columns;
use datafusion::physical_plan::projection::ProjectionExec;

use crate::plan_util::{
    PlanRef, UnsupportedReason, get_computed_projection, project_parquet_scan, unsupported,
};

/// Rewrites a scan with computed columns as a projection over a scan that only reads columns. Also
/// splits a scan below `node` that computes its list inputs.
pub(crate) fn split_scan(node: &PlanRef) -> Result<PlanRef, UnsupportedReason> {
    let Some(projection) = get_computed_projection(node) else {
        return super::match_lists::split_list_scan(node);
    };
    let Some(plain_scan) = project_parquet_scan(node, &projection.column_indices())? else {
        unsupported!(
            "{} has computed columns, and its file source does not support removing them",
            node.name()
        );
    };
    let rebind_output = |output: &ProjectionExpr| {
        Ok(ProjectionExpr::new(
            reassign_expr_columns(output.expr.clone(), &plain_scan.schema())?,
            &output.alias,
        ))
    };
    let outputs = projection
        .iter()
        .map(rebind_output)
        .collect::<Result<Vec<_>, UnsupportedReason>>()?;
    let split: PlanRef = Arc::new(ProjectionExec::try_new(outputs, plain_scan)?);
    if split.schema().fields() != node.schema().fields() {
        unsupported!(
            "moving the computed columns of {} into a ProjectionExec would change its schema",
            node.name()
        );
    }
    Ok(split)
}
