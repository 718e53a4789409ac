//! Calls the foreign library's planner and operators through the FFI.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::{Arc, OnceLock};

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{exec_datafusion_err, internal_datafusion_err, not_impl_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::physical_plan::{FileSource, ParquetSource};
use datafusion::datasource::provider_as_source;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContextProvider};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion_ffi::execution::{FFI_TaskContext, FFI_TaskContextProvider};
use datafusion_ffi::execution_plan::FFI_ExecutionPlan;
use datafusion_ffi::ffi_option::FFI_Result;
use datafusion_ffi::query_planner::FFI_QueryPlanner;
use datafusion_ffi::record_batch_stream::FFI_RecordBatchStream;
use futures::FutureExt;
use pyo3::prelude::*;

use crate::codec::{Codec, FunctionExporter, PlanTable, format_shadowing_message};
use crate::{PlanRef, get_capsule_pointer};

fn convert_ffi_result<T>(result: FFI_Result<T>) -> Result<T> {
    result
        .into_result()
        .map_err(|error| exec_datafusion_err!("{error}"))
}

/// The task context provider of `session`, a `datafusion.SessionContext`.
pub fn get_task_context_provider(session: &Bound<PyAny>) -> PyResult<FFI_TaskContextProvider> {
    let capsule = session.call_method0("__datafusion_task_context_provider__")?;
    let provider = c"datafusion_task_context_provider";
    // SAFETY: the capsule protocol specifies this name and type, and the capsule is alive.
    Ok(unsafe { &*get_capsule_pointer::<FFI_TaskContextProvider>(&capsule, provider)? }.clone())
}

/// A task context with the current state of the session of `provider`.
pub fn create_task_context(provider: &FFI_TaskContextProvider) -> Result<FFI_TaskContext> {
    // SAFETY: the function pointer belongs to `provider`.
    convert_ffi_result(unsafe { (provider.task_ctx)(provider) })
}

/// Executes one partition of the foreign library's `plan` in the foreign library's `context`.
pub fn execute_foreign_plan(
    plan: &PlanRef,
    partition: usize,
    context: FFI_TaskContext,
) -> Result<FFI_RecordBatchStream> {
    let plan = FFI_ExecutionPlan::new(plan.clone(), None);
    // SAFETY: the function pointer belongs to `plan`.
    convert_ffi_result(unsafe { (plan.execute)(&plan, partition, context) })
}

/// Records the first plan that it is applied to.
#[derive(Debug, Default)]
struct CaptureRule(OnceLock<PlanRef>);

impl PhysicalOptimizerRule for CaptureRule {
    fn optimize(&self, plan: PlanRef, _: &ConfigOptions) -> Result<PlanRef> {
        Ok(self.0.get_or_init(|| plan).clone())
    }

    fn name(&self) -> &str {
        "CaptureRule"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// The FFI handles of a `_foreign_library.ForeignLibrary`.
pub struct ForeignLibrary {
    object: Py<PyAny>,
    /// The names of all of the foreign library's built-in functions, including the Spark ones.
    reserved_names: Arc<HashSet<String>>,
    planner: FFI_QueryPlanner,
    scan_context_provider: FFI_TaskContextProvider,
    sample_context_provider: FFI_TaskContextProvider,
    /// The batch size of [`ForeignLibrary::execute_for_sample`].
    pub sample_row_count: usize,
}

impl fmt::Debug for ForeignLibrary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("ForeignLibrary")
    }
}

impl ForeignLibrary {
    pub fn new(object: &Bound<PyAny>) -> PyResult<Self> {
        let context = object.getattr("scan_context")?;
        let planner = context.call_method0("__datafusion_query_planner__")?;
        // SAFETY: the capsule protocol specifies this name and type, and the capsule is alive.
        let planner: &FFI_QueryPlanner =
            unsafe { &*get_capsule_pointer(&planner, c"datafusion_query_planner")? };
        Ok(Self {
            object: object.clone().unbind(),
            reserved_names: Arc::new(object.getattr("reserved_names")?.extract()?),
            planner: planner.clone(),
            scan_context_provider: get_task_context_provider(&context)?,
            sample_context_provider: get_task_context_provider(&object.getattr("sample_context")?)?,
            sample_row_count: object.getattr("sample_row_count")?.extract()?,
        })
    }

    /// Executes one partition of `scan`. A memory scan yields its batches unsliced, and a file scan
    /// can be executed again.
    pub fn execute_scan(&self, scan: &PlanRef, partition: usize) -> Result<FFI_RecordBatchStream> {
        execute_foreign_plan(
            scan,
            partition,
            create_task_context(&self.scan_context_provider)?,
        )
    }

    /// Executes the first partition of `scan`, in batches of `sample_row_count` rows. A file scan
    /// can be executed again.
    pub fn execute_for_sample(&self, scan: &PlanRef) -> Result<FFI_RecordBatchStream> {
        execute_foreign_plan(scan, 0, create_task_context(&self.sample_context_provider)?)
    }

    /// Returns a `CrossJoinExec` of the foreign library, over two inputs of one row.
    pub fn plan_cross_join(&self) -> Result<PlanRef> {
        let row = LogicalPlanBuilder::empty(true);
        let join = row.clone().cross_join(row.build()?)?.build()?;
        let rule = Arc::new(CaptureRule::default());
        let session = SessionStateBuilder::new().with_physical_optimizer_rules(vec![rule.clone()]);
        let codec = Arc::new(Codec::new(None, self.reserved_names.clone()));
        self.create_physical_plan(&join, &codec, &Arc::new(session.build()))?;
        let captured = rule.0.get().filter(|plan| plan.name() == "CrossJoinExec");
        (captured.cloned()).ok_or_else(|| internal_datafusion_err!("expected a CrossJoinExec"))
    }

    /// Plans `plan` in the foreign library with the optimizer rules of `session`, and decodes the
    /// result.
    fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        codec: &Arc<Codec>,
        session: &Arc<SessionState>,
    ) -> Result<PlanRef> {
        let context_provider: Arc<dyn TaskContextProvider> = session.clone();
        let planner = FFI_QueryPlanner::new(
            (&self.planner).into(),
            None,
            &context_provider,
            codec.clone(),
            codec.clone(),
        );
        planner
            .create_physical_plan_with_session_runtime(plan, &**session, None)
            .now_or_never()
            .ok_or_else(|| {
                internal_datafusion_err!(
                    "the foreign library's create_physical_plan is pending, but no I/O was expected"
                )
            })?
            .map_err(|error| codec.get_unsupported_error().unwrap_or(error))
    }

    /// Converts `plan` to this library's nodes. Each of its leaves, from left to right, is replaced
    /// if `leaves` has a node for it. `session` must have no optimizer rules.
    pub fn copy_plan(
        &self,
        plan: &PlanRef,
        leaves: Vec<Option<PlanRef>>,
        session: &Arc<SessionState>,
    ) -> Result<PlanRef> {
        let original = FFI_ExecutionPlan::new(plan.clone(), None);
        let source = match replace_leaves(&original, &mut leaves.into_iter())? {
            Some(replaced) => (&replaced).try_into()?,
            None => plan.clone(),
        };
        // The foreign planner serializes its result, so planning a scan of `source` serializes
        // `source`.
        let table = Arc::new(PlanTable(source));
        let scan = LogicalPlanBuilder::scan("plan", provider_as_source(table.clone()), None)?;
        let codec = Arc::new(Codec::new(Some(table), self.reserved_names.clone()));
        let copy = self.create_physical_plan(&scan.build()?, &codec, session)?;
        self.check_built_in_functions(codec.take_substituted_functions())?;
        reconnect_dynamic_filters(copy)
    }

    /// Fails if one of `substituted_functions` differs from the foreign library's built-in function
    /// of the same name.
    fn check_built_in_functions(&self, substituted_functions: Vec<FunctionExporter>) -> Result<()> {
        if substituted_functions.is_empty() {
            return Ok(());
        }
        let shadowing_name: Option<String> = Python::attach(|py| {
            let capsules = substituted_functions
                .into_iter()
                .map(|export_function| export_function(py));
            let capsules = capsules.collect::<PyResult<Vec<_>>>()?;
            self.object
                .call_method1(py, "find_shadowing_function", (capsules,))?
                .extract(py)
        })
        .map_err(|error| exec_datafusion_err!("{error}"))?;
        shadowing_name.map_or(Ok(()), |name| {
            not_impl_err!("{}", format_shadowing_message(&name))
        })
    }
}

/// Reconnects each Parquet scan's dynamic filters to the operators that update them, since
/// serialization duplicates the filters.
fn reconnect_dynamic_filters(plan: PlanRef) -> Result<PlanRef> {
    let mut filters_by_id = HashMap::new();
    plan.apply(|node| {
        let filters = node.dynamic_expressions_produced().into_iter();
        filters_by_id.extend(filters.filter_map(|filter| Some((filter.expression_id()?, filter))));
        Ok(TreeNodeRecursion::Continue)
    })?;
    let connect_filter = |expr: Arc<dyn PhysicalExpr>| {
        let Some(filter) = expr.expression_id().and_then(|id| filters_by_id.get(&id)) else {
            return Ok(Transformed::no(expr));
        };
        let columns = expr.children().into_iter().cloned().collect();
        filter
            .clone()
            .with_new_children(columns)
            .map(Transformed::yes)
    };
    let connect_scan = |node: PlanRef| {
        let scan = node.downcast_ref::<DataSourceExec>();
        if let Some((files, source)) =
            scan.and_then(|scan| scan.downcast_to_file_source::<ParquetSource>())
            && let Some(predicate) = source.filter()
            && let Transformed {
                data,
                transformed: true,
                ..
            } = predicate.transform_up(connect_filter)?
        {
            let mut files = files.clone();
            files.file_source = Arc::new(source.with_predicate(data));
            return Ok(Transformed::yes(
                DataSourceExec::from_data_source(files) as PlanRef
            ));
        }
        Ok(Transformed::no(node))
    };
    Ok(plan.transform_up(connect_scan)?.data)
}

/// Replaces the leaves of `node` with the `Some` items of `leaves`. Returns `None` if none changed.
/// It uses raw FFI handles, since wrapping a handle wraps all of its descendants again.
fn replace_leaves(
    node: &FFI_ExecutionPlan,
    leaves: &mut impl Iterator<Item = Option<PlanRef>>,
) -> Result<Option<FFI_ExecutionPlan>> {
    // SAFETY: the function pointer belongs to `node`.
    let mut children = unsafe { (node.children)(node) };
    if children.is_empty() {
        return Ok(leaves
            .next()
            .flatten()
            .map(|leaf| FFI_ExecutionPlan::new(leaf, None)));
    }
    let mut has_changed = false;
    for child in children.iter_mut() {
        if let Some(replaced) = replace_leaves(child, leaves)? {
            (*child, has_changed) = (replaced, true);
        }
    }
    // SAFETY: as above.
    let replace_children =
        || convert_ffi_result(unsafe { (node.with_new_children)(node, children) });
    has_changed.then(replace_children).transpose()
}
