//! The test oracle: a result set must equal the baseline's wherever SQL determines it.
//!
//! Result sets are first compared exactly. A difference is accepted only if the query is
//! nondeterministic. Where that depends on the data, as for tied keys, the baseline is queried.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, exec_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    Distinct, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, SkipType, SortExpr, lit,
};

use crate::harness::{TestResult, catch_panic, ensure};
use crate::result_set::{ResultSet, Row, describe_difference, diff_row_counts};

/// Aggregates whose value depends on the order of the input rows.
const ORDER_SENSITIVE_AGGREGATES: [&str; 11] = [
    "any_value",
    "approx_median",
    "approx_percentile_cont",
    "approx_percentile_cont_with_weight",
    "array_agg",
    "collect_list",
    "collect_set",
    "first_value",
    "last_value",
    "nth_value",
    "string_agg",
];

/// The reason why a result set is accepted.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// The same rows, in the order that the query requires.
    Equal,
    /// Rows or an order that differ from the baseline's, verified to be a valid choice among ties.
    ValidTieBreak,
    /// A different result of a query that is nondeterministic for this reason.
    Nondeterministic(&'static str),
}

/// Compares the result sets `gpu` and `baseline` of the unoptimized `query`.
pub async fn compare_result_sets(
    state: &SessionState,
    query: &LogicalPlan,
    baseline: &ResultSet,
    gpu: &ResultSet,
) -> TestResult<Verdict> {
    check_schema(baseline, gpu)?;
    let (has_limit, body) = match query {
        LogicalPlan::Limit(limit) => (true, limit.input.as_ref()),
        _ => (false, query),
    };
    let is_sorted = find_output_sort(body).is_some();
    if baseline.rows == gpu.rows
        || (!is_sorted && diff_row_counts(&baseline.rows, &gpu.rows).is_empty())
    {
        return Ok(Verdict::Equal);
    }
    if (is_sorted || has_limit) && baseline.rows.len() == gpu.rows.len() {
        match Ranking::from_query(state, query).await {
            Ok(ranking) if ranking.is_valid_result(&gpu.rows) => return Ok(Verdict::ValidTieBreak),
            Err(_) if has_limit => {
                return Ok(Verdict::Nondeterministic(
                    "a LIMIT whose input the baseline cannot enumerate",
                ));
            }
            _ => {}
        }
    }
    for source in list_nondeterminism_sources(body)? {
        let reason = source.get_reason();
        // A correlated subquery cannot run standalone, so it is assumed to be nondeterministic.
        if source
            .explains_difference(state, baseline, gpu)
            .await
            .unwrap_or(true)
        {
            return Ok(Verdict::Nondeterministic(reason));
        }
    }
    Err(describe_difference(&baseline.rows, &gpu.rows).into())
}

/// Checks that `actual` has the schema of `expected`, and is valid Arrow data if `expected` is.
pub fn check_schema(expected: &ResultSet, actual: &ResultSet) -> TestResult {
    let (expected_schema, actual_schema) = (expected.schema(), actual.schema());
    ensure!(
        expected_schema == actual_schema,
        "the baseline's schema is {expected_schema:?}\nthe GPU's is {actual_schema:?}"
    );
    actual
        .validate_batches()
        .or_else(|error| match expected.validate_batches() {
            Ok(()) => Err(error),
            Err(_) => Ok(()),
        })
}

/// Whether `query`, which has succeeded under `baseline`, fails in any of five more runs.
/// Under a LIMIT, for example, the partitions race to the row that fails.
pub async fn fails_intermittently(baseline: &SessionState, query: &LogicalPlan) -> bool {
    for _ in 0..5 {
        let outcome = catch_panic(ResultSet::from_logical_plan(baseline, query)).await;
        if outcome.is_err() {
            return true;
        }
    }
    false
}

/// Whether `query` may discard a row before or after evaluating expressions on it. Only then may
/// the GPU succeed where the baseline raises a row error.
pub fn may_discard_rows(query: &LogicalPlan) -> Result<bool> {
    Ok(list_plan_nodes(query)?.iter().any(|node| {
        matches!(
            node,
            LogicalPlan::Filter(_) | LogicalPlan::Join(_) | LogicalPlan::Limit(_)
        )
    }))
}

/// Returns every node of `plan` and of its subqueries.
pub fn list_plan_nodes(plan: &LogicalPlan) -> Result<Vec<LogicalPlan>> {
    let mut nodes = Vec::new();
    plan.apply_with_subqueries(|node| {
        nodes.push(node.clone());
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(nodes)
}

/// Returns the sort that determines the output order of `plan`, and its keys.
fn find_output_sort(plan: &LogicalPlan) -> Option<(&LogicalPlan, Vec<Expr>)> {
    match plan {
        LogicalPlan::Sort(sort) => Some((plan, list_sort_keys(&sort.expr).collect())),
        LogicalPlan::Projection(projection) => find_output_sort(&projection.input),
        _ => None,
    }
}

fn list_sort_keys(order: &[SortExpr]) -> impl Iterator<Item = Expr> {
    order.iter().map(|key| key.expr.clone())
}

/// Returns all rows of `plan`, or an error if there are `MAX_ROW_COUNT` or more.
async fn collect_rows(state: &SessionState, plan: LogicalPlanBuilder) -> Result<Vec<Row>> {
    const MAX_ROW_COUNT: usize = 1_000_000;
    let plan = plan.limit(0, Some(MAX_ROW_COUNT))?.build()?;
    let rows = ResultSet::from_logical_plan(state, &plan).await?.rows;
    if rows.len() == MAX_ROW_COUNT {
        return exec_err!("the plan returned at least {MAX_ROW_COUNT} rows");
    }
    Ok(rows)
}

async fn evaluate_keys(
    state: &SessionState,
    input: &LogicalPlan,
    keys: &[Expr],
) -> Result<Vec<Row>> {
    // The literal keeps the projection non-empty if `keys` is empty.
    let keys = keys.iter().cloned().chain([lit(0)]).enumerate();
    let keys = keys.map(|(index, key)| key.unalias().alias(format!("key {index}")));
    collect_rows(state, LogicalPlanBuilder::new(input.clone()).project(keys)?).await
}

/// The baseline's rows for a query without its outermost LIMIT, each with its dense rank under
/// ORDER BY. Without ORDER BY, all ranks are equal.
struct Ranking {
    rows: Vec<(usize, Row)>,
    offset: usize,
}

impl Ranking {
    async fn from_query(state: &SessionState, query: &LogicalPlan) -> Result<Self> {
        let (offset, body) = match query {
            LogicalPlan::Limit(limit) => match limit.get_skip_type()? {
                SkipType::Literal(offset) => (offset, limit.input.as_ref()),
                SkipType::UnsupportedExpr => return exec_err!("the offset is not a literal"),
            },
            _ => (0, query),
        };
        let rows = collect_rows(state, LogicalPlanBuilder::new(body.clone())).await?;
        let mut ranks = vec![0; rows.len()];
        if let Some((sort, keys)) = find_output_sort(body) {
            let keys = evaluate_keys(state, sort, &keys).await?;
            let ties = keys.chunk_by(PartialEq::eq).enumerate();
            ranks = ties.flat_map(|(rank, tie)| vec![rank; tie.len()]).collect();
        }
        let rows = ranks.into_iter().zip(rows).collect();
        Ok(Self { rows, offset })
    }

    /// Whether each of `actual_rows` has the rank of its position, and none occurs too often.
    fn is_valid_result(&self, actual_rows: &[Row]) -> bool {
        let mut remaining_counts = HashMap::<_, isize>::new();
        for (rank, row) in &self.rows {
            *remaining_counts.entry((*rank, row)).or_default() += 1;
        }
        actual_rows.iter().enumerate().all(|(position, row)| {
            let Some((rank, _)) = self.rows.get(self.offset + position) else {
                return false;
            };
            let remaining_count = remaining_counts.entry((*rank, row)).or_default();
            *remaining_count -= 1;
            *remaining_count >= 0
        })
    }

    /// Whether a LIMIT or OFFSET boundary at `position` separates distinct rows of equal rank.
    fn splits_tie_at(&self, position: usize) -> bool {
        let (Some(previous_position), Some((rank, row))) =
            (position.checked_sub(1), self.rows.get(position))
        else {
            return false;
        };
        let mut tied_rows = self.rows.iter().filter(|(other, _)| other == rank);
        self.rows[previous_position].0 == *rank && tied_rows.any(|(_, other)| other != row)
    }
}

/// An operator or expression that may have more than one correct result.
enum NondeterminismSource {
    /// A function such as `random()`. `now()` is excluded: both sessions get the same start time.
    Volatile,
    /// An aggregate that adds floats.
    Rounding,
    /// A LIMIT inside the query.
    InnerLimit(LogicalPlan),
    /// An aggregate, a window or DISTINCT ON that depends on the order of rows with equal keys.
    TiedKeys(Arc<LogicalPlan>, Vec<Expr>),
    /// The baseline's grouped `min` and `max` depend on the position of a NaN or a negative zero.
    FloatMinMax(Arc<LogicalPlan>, Vec<Expr>),
}

impl NondeterminismSource {
    fn get_reason(&self) -> &'static str {
        match self {
            Self::Volatile => "a volatile function",
            Self::Rounding => "the rounding of a float sum",
            Self::InnerLimit(_) => "an inner LIMIT among tied rows",
            Self::TiedKeys(..) => "an order-sensitive function over tied rows",
            Self::FloatMinMax(..) => "a grouped min or max over NaN or negative zero",
        }
    }

    async fn explains_difference(
        self,
        state: &SessionState,
        baseline: &ResultSet,
        gpu: &ResultSet,
    ) -> Result<bool> {
        Ok(match self {
            Self::Volatile => true,
            Self::Rounding => is_rounding_difference(baseline, gpu),
            Self::InnerLimit(limit) => {
                let row_count = ResultSet::from_logical_plan(state, &limit)
                    .await?
                    .rows
                    .len();
                let ranking = Ranking::from_query(state, &limit).await?;
                ranking.splits_tie_at(ranking.offset)
                    || ranking.splits_tie_at(ranking.offset + row_count)
            }
            Self::TiedKeys(input, keys) => {
                let keys = evaluate_keys(state, &input, &keys).await?;
                keys.iter().collect::<HashSet<_>>().len() < keys.len()
            }
            Self::FloatMinMax(input, arguments) => {
                let values = evaluate_keys(state, &input, &arguments).await?.concat();
                let mut values = values.iter().flatten();
                values.any(|value| value == "NaN" || value == "-0.0")
            }
        })
    }
}

fn list_nondeterminism_sources(query: &LogicalPlan) -> Result<Vec<NondeterminismSource>> {
    let mut sources = Vec::new();
    for node in list_plan_nodes(query)? {
        match &node {
            LogicalPlan::Limit(_) => sources.push(NondeterminismSource::InnerLimit(node.clone())),
            LogicalPlan::Distinct(Distinct::On(on)) => {
                let order = list_sort_keys(on.sort_expr.as_deref().unwrap_or_default());
                let keys = on.on_expr.iter().cloned().chain(order).collect();
                sources.push(NondeterminismSource::TiedKeys(Arc::clone(&on.input), keys));
            }
            _ => {}
        }
        for expression in node.expressions() {
            expression.apply(|subexpression| {
                sources.extend(list_expression_sources(&node, subexpression));
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
    }
    Ok(sources)
}

fn list_expression_sources(node: &LogicalPlan, expression: &Expr) -> Vec<NondeterminismSource> {
    let is_float = |schema: &DFSchema| {
        expression
            .get_type(schema)
            .is_ok_and(|data_type| data_type.is_floating())
    };
    let mut sources = Vec::new();
    match (node, expression) {
        (LogicalPlan::Aggregate(aggregate), Expr::AggregateFunction(call)) => {
            let (name, input) = (call.func.name(), Arc::clone(&aggregate.input));
            if ORDER_SENSITIVE_AGGREGATES.contains(&name) {
                let groups = aggregate.group_expr.iter().cloned();
                let keys = groups
                    .chain(list_sort_keys(&call.params.order_by))
                    .collect();
                sources.push(NondeterminismSource::TiedKeys(input, keys));
            } else if is_float(input.schema()) {
                if !matches!(name, "min" | "max") {
                    sources.push(NondeterminismSource::Rounding);
                } else if !aggregate.group_expr.is_empty() {
                    sources.push(NondeterminismSource::FloatMinMax(
                        input,
                        call.params.args.clone(),
                    ));
                }
            }
        }
        (LogicalPlan::Window(window), Expr::WindowFunction(call)) => {
            let partitions = call.params.partition_by.iter().cloned();
            let keys = partitions
                .chain(list_sort_keys(&call.params.order_by))
                .collect();
            if is_float(window.input.schema()) {
                sources.push(NondeterminismSource::Rounding);
            }
            sources.push(NondeterminismSource::TiedKeys(
                Arc::clone(&window.input),
                keys,
            ));
        }
        _ if expression.is_volatile_node() => sources.push(NondeterminismSource::Volatile),
        _ => {}
    }
    sources
}

/// Whether `baseline` and `gpu` have the same rows, except that floats differ within `TOLERANCE`.
fn is_rounding_difference(baseline: &ResultSet, gpu: &ResultSet) -> bool {
    const TOLERANCE: f64 = 1e-9;
    let schema = baseline.schema();
    let split_float_values = |result_set: &ResultSet| {
        let rows = result_set.rows.iter().map(|row| {
            let (mut exact_values, mut floats) = (Row::new(), Vec::new());
            for (value, field) in row.iter().zip(schema.fields()) {
                let float = value.as_ref().filter(|_| field.data_type().is_floating());
                match float.and_then(|string| string.parse::<f64>().ok()) {
                    Some(float) if float.is_finite() => floats.push(float),
                    _ => exact_values.push(value.clone()),
                }
            }
            (exact_values, floats)
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by(|left, right| left.partial_cmp(right).expect("the floats are finite"));
        rows
    };
    let is_within_tolerance = |(x, y): (&f64, &f64)| (x - y).abs() <= TOLERANCE * x.abs().max(1.0);
    let (expected, actual) = (split_float_values(baseline), split_float_values(gpu));
    // If the sorted rows are equal, only the order differs, which rounding cannot cause.
    expected != actual
        && expected.len() == actual.len()
        && (expected.iter().zip(&actual)).all(|(left, right)| {
            left.0 == right.0 && left.1.iter().zip(&right.1).all(is_within_tolerance)
        })
}
