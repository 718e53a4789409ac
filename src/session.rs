//! Installs the plugin in a session.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::SessionContext;

use crate::exec::enable_profiling;
use crate::optimizer::GpuRule;
use crate::options::{GpuOptions, Mode};
use crate::plan_util::PlanRef;
use crate::runtime::GpuRuntime;
use crate::source::{register_file_tables, rewrite_with_snapshots};
use crate::table_functions::create_table_functions;

/// Adds GPU execution to a session.
pub trait GpuExt {
    /// Adds the `gpu.*` settings, the `gpu_*` table functions, and the optimizer rule that moves
    /// operators to the GPU. The device is not initialized until a query needs it.
    ///
    /// On a builder, call this after replacing its configuration, rules or query planner.
    /// On a context, call it before any `PREPARE`: DataFusion discards prepared statements when a
    /// session's rules change.
    #[must_use]
    fn with_gpu(self) -> Self;

    /// Like [`with_gpu`](Self::with_gpu), but the session uses `runtime` instead of
    /// [`GpuRuntime::shared`] or a runtime that was set earlier.
    #[must_use]
    fn with_gpu_runtime(self, runtime: Arc<GpuRuntime>) -> Self;
}

impl GpuExt for SessionStateBuilder {
    fn with_gpu(mut self) -> Self {
        let rules = &mut self.physical_optimizers().get_or_insert_default().rules;
        if rules.iter().any(|rule| rule.name() == GpuRule.name()) {
            return self;
        }
        // The rule runs after all pushdown rules, but before the final sanity check.
        let sanity_check_index = rules
            .iter()
            .rposition(|rule| rule.name() == "SanityCheckPlan");
        rules.insert(sanity_check_index.unwrap_or(rules.len()), Arc::new(GpuRule));

        let extensions = &mut self
            .config()
            .get_or_insert_default()
            .options_mut()
            .extensions;
        if extensions.get::<GpuOptions>().is_none() {
            extensions.insert(GpuOptions::default());
        }
        self.table_functions()
            .get_or_insert_default()
            .extend(create_table_functions());
        let planner = GpuQueryPlanner(self.query_planner().take());
        self.with_query_planner(Arc::new(planner))
    }

    fn with_gpu_runtime(mut self, runtime: Arc<GpuRuntime>) -> Self {
        runtime.attach_to(self.config().get_or_insert_default().options_mut());
        self.with_gpu()
    }
}

impl GpuExt for SessionContext {
    fn with_gpu(self) -> Self {
        rebuild_session(self, GpuExt::with_gpu)
    }

    fn with_gpu_runtime(self, runtime: Arc<GpuRuntime>) -> Self {
        rebuild_session(self, |builder| builder.with_gpu_runtime(runtime))
    }
}

/// Replaces the state of `context` with a copy that `configure_builder` has modified.
pub(crate) fn rebuild_session(
    context: SessionContext,
    configure_builder: impl FnOnce(SessionStateBuilder) -> SessionStateBuilder,
) -> SessionContext {
    let state = context.state_ref();
    let mut state = state.write();
    let builder = SessionStateBuilder::new_from_existing(state.clone());
    // The builder disables this setting, to avoid replacing the existing catalog.
    let creates_catalog = state.config().create_default_catalog_and_schema();
    *state = configure_builder(builder.with_session_id(context.session_id())).build();
    state
        .config_mut()
        .options_mut()
        .catalog
        .create_default_catalog_and_schema = creates_catalog;
    context
}

/// Wraps the session's planner to access what a physical optimizer rule cannot: the tables that a
/// query reads, and whether it is an `EXPLAIN ANALYZE`.
#[derive(Debug)]
struct GpuQueryPlanner(Option<Arc<dyn QueryPlanner + Send + Sync>>);

#[async_trait]
impl QueryPlanner for GpuQueryPlanner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<PlanRef> {
        let config = session.config_options();
        let mut rewritten_plan = None;
        if GpuOptions::of(config).mode != Mode::Off {
            register_file_tables(plan, session)?;
            if !matches!(plan, LogicalPlan::Dml(_)) {
                rewritten_plan = rewrite_with_snapshots(plan, &GpuRuntime::from_config(config))?;
            }
        }
        let plan = rewritten_plan.as_ref().unwrap_or(plan);
        let physical_plan = match &self.0 {
            Some(planner) => planner.create_physical_plan(plan, session).await?,
            None => {
                DefaultPhysicalPlanner::default()
                    .create_physical_plan(plan, session)
                    .await?
            }
        };
        if matches!(plan, LogicalPlan::Analyze(_)) {
            enable_profiling(physical_plan)
        } else {
            Ok(physical_plan)
        }
    }
}
