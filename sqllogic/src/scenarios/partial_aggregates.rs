//! The states of a partial aggregate on the GPU, merged by DataFusion's final aggregate.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion_cuda::GpuRule;

use super::fixture::Fixture;
use crate::harness::{TestResult, ensure};
use crate::result_set::ResultSet;

pub async fn groups_without_values_merge_on_the_cpu(fixture: &Fixture) -> TestResult {
    // `v` is NULL in every row of the group k = 0.
    let subquery = "(SELECT k % 3 AS k, id, s, CASE WHEN k % 3 > 0 THEN v END AS v FROM facts)";
    let aggregates = "avg(v), avg(CAST(v + 1 AS DECIMAL(12, 2))), avg(id) FILTER (WHERE k = 1),
        sum(v), count(v), min(v), max(CAST(v AS DOUBLE)), min(s) FILTER (WHERE k = 1), bool_and(v > 0)";
    let state = fixture.gpu_session.state();
    for clause in [
        "GROUP BY k",
        "GROUP BY ROLLUP (k)",
        "WHERE k = 0",
        "WHERE id + k < 0",
    ] {
        let sql = format!("SELECT {aggregates} FROM {subquery} {clause}");
        let place_partial = |node: Arc<dyn ExecutionPlan>| {
            Ok(match node.downcast_ref().map(AggregateExec::mode) {
                Some(AggregateMode::Partial) => {
                    Transformed::yes(GpuRule.optimize(node, state.config_options())?)
                }
                _ => Transformed::no(node),
            })
        };
        let plan = fixture
            .baseline
            .sql(&sql)
            .await?
            .create_physical_plan()
            .await?;
        let result_set =
            ResultSet::from_physical_plan(&state, plan.transform_up(place_partial)?.data).await?;
        let plan_text = result_set.format_plan();
        ensure!(
            plan_text.contains("GpuAggregateExec: mode=Partial")
                && result_set.get_gpu_report().redos == 0,
            "the partial aggregate ran on the CPU:\n{plan_text}"
        );
        fixture
            .assert_result_matches_baseline(&sql, &result_set)
            .await?;
    }
    Ok(())
}
