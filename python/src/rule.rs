//! The optimizer rule that the foreign library calls.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::common::{exec_datafusion_err, exec_err, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::prelude::SessionContext;
use datafusion_cuda::internal::{
    Placement, enable_profiling, explain_physical_plan, may_rewrite_plan,
};
use datafusion_cuda::{Fallback, GpuExt, GpuOptions, GpuRule, Mode, nodes};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::file_scan_check::{SessionOverrides, check_file_scans, compare_csv_samples};
use crate::foreign_library::ForeignLibrary;
use crate::foreign_reservation::ForeignTaskContext;
use crate::proxy_exec::ProxyExec;
use crate::round_trip_check::check_plan;
use crate::runtime::{check_not_forked, get_runtime, is_forked};
use crate::series::restore_series_ordering;
use crate::session_runtime::SessionRuntime;
use crate::{PlanRef, memory_scan, settings};

/// The kind of statement that a thread is planning.
#[pyclass(eq, from_py_object, rename_all = "UPPERCASE")]
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PlanningMode {
    Query,
    /// For `CREATE TABLE AS`.
    Store,
    /// For `EXPLAIN`.
    Explain,
    /// Records the foreign plan and its settings for a table function, and leaves the plan
    /// unchanged.
    Capture,
}

thread_local! {
    pub static PLANNING_MODE: Cell<PlanningMode> = const { Cell::new(PlanningMode::Query) };
    static CAPTURED_PLAN: Cell<Option<(PlanRef, ConfigOptions)>> = const { Cell::new(None) };
}

pub struct ForeignPlanRule {
    /// A Python callable that returns a `_foreign_library.ForeignLibrary`, and the `SET` statements
    /// for the runtime that the session was created with. It starts the foreign library's threads,
    /// so it is not called until a query is planned: a process that has only created a session can
    /// fork.
    initialize: Py<PyAny>,
    foreign_library: Mutex<Option<Arc<ForeignLibrary>>>,
    runtime: SessionRuntime,
    pub overrides: SessionOverrides,
}

impl std::fmt::Debug for ForeignPlanRule {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

fn has_only_scans(plan: &PlanRef) -> bool {
    let is_scan = |node: &PlanRef| node.children().is_empty() || node.name() == "CooperativeExec";
    nodes(plan).all(is_scan)
}

fn format_fallback_reason(error: &DataFusionError) -> String {
    // Removes the plan or the request for a bug report that the foreign library appends to its
    // errors.
    let message = error.message();
    let first_line = message.lines().next().unwrap_or_default();
    let cause = first_line.split(". Plan: ").next().unwrap_or_default();
    format!("the query stays in the datafusion package: {cause}")
}

impl ForeignPlanRule {
    pub fn new(initialize: Py<PyAny>, foreign_context: ForeignTaskContext) -> Self {
        Self {
            initialize,
            foreign_library: Mutex::default(),
            runtime: SessionRuntime::new(foreign_context),
            overrides: SessionOverrides::default(),
        }
    }

    /// Calls `initialize` on first use. The caller must not be attached to the interpreter.
    fn get_foreign_library(&self) -> Result<Arc<ForeignLibrary>> {
        let mut cached_library = self.foreign_library.lock();
        if let Some(foreign_library) = &*cached_library {
            return Ok(foreign_library.clone());
        }
        let (foreign_library, statements) = Python::attach(|py| {
            let (foreign_library, statements): (Bound<PyAny>, Vec<String>) =
                self.initialize.bind(py).call0()?.extract()?;
            Ok((ForeignLibrary::new(&foreign_library)?, statements))
        })
        .map_err(|error: PyErr| exec_datafusion_err!("{error}"))?;
        for statement in statements {
            self.runtime.apply_setting(&statement)?;
        }
        Ok(cached_library.insert(Arc::new(foreign_library)).clone())
    }

    /// Repeats a `SET` or `RESET` of a `datafusion.runtime` setting. `foreign_context` is a task
    /// context of the session after that statement.
    pub fn apply_runtime_setting(
        &self,
        statement: &str,
        foreign_context: ForeignTaskContext,
    ) -> Result<()> {
        if is_forked() {
            return Ok(());
        }
        // The settings that the session was created with must be applied first.
        self.get_foreign_library()?;
        self.runtime.set_foreign_context(foreign_context);
        self.runtime.apply_setting(statement)
    }

    /// Converts `plan` to this library's nodes, and returns it with its session. Returns `None` if
    /// `should_import` is false for the plan's input row count.
    fn import_plan(
        &self,
        plan: &PlanRef,
        config: &ConfigOptions,
        should_import: impl FnOnce(usize) -> bool,
    ) -> Result<Option<(PlanRef, Arc<SessionState>)>> {
        check_not_forked()?;
        let scans = nodes(plan).filter(|node| node.children().is_empty());
        let scans: Vec<_> = scans
            .map(|scan| Ok((scan, memory_scan::estimate_row_count(scan)?)))
            .collect::<Result<_>>()?;
        let row_counts = scans
            .iter()
            .map(|(_, row_count)| *row_count.get_value().unwrap_or(&usize::MAX));
        if !should_import(row_counts.fold(0, usize::saturating_add)) {
            return Ok(None);
        }
        let _runtime_guard = get_runtime()?.enter();
        let (foreign_library, session) = (
            self.get_foreign_library()?,
            self.runtime.create_session(config),
        );
        let leaves = scans.iter().map(|&(scan, row_count)| {
            memory_scan::import_memory_scan(scan, row_count, &foreign_library)
        });
        let leaves = leaves.collect::<Result<_>>()?;
        // Decoding panics on some plans, which the foreign library can still run.
        let copy = catch_unwind(AssertUnwindSafe(|| {
            foreign_library.copy_plan(plan, leaves, &session)
        }))
        .unwrap_or_else(|_| exec_err!("decoding the plan panicked"))?;
        let copy = restore_series_ordering(copy)?;
        check_plan(plan, &copy)?;
        check_file_scans(&copy, &self.overrides)?;
        Ok(Some((copy, session)))
    }

    fn apply_gpu_rule(
        &self,
        plan: PlanRef,
        config: &ConfigOptions,
        planning_mode: PlanningMode,
    ) -> Result<PlanRef> {
        let options = GpuOptions::of(config);
        if options.mode == Mode::Off {
            return Ok(plan);
        }
        // The sink runs in the foreign library, which owns the tables and the object stores.
        if let ("DataSinkExec", &[input]) = (plan.name(), &plan.children()[..]) {
            let input = self.apply_gpu_rule(input.clone(), config, PlanningMode::Query)?;
            return replace_children_if_necessary(plan, vec![input]);
        }
        let keep_foreign_plan = |error: DataFusionError| {
            if options.fallback == Fallback::Error && !has_only_scans(&plan) {
                return plan_err!(
                    "gpu.fallback is 'error', and {}",
                    format_fallback_reason(&error)
                );
            }
            log::debug!("{}", format_fallback_reason(&error));
            Ok(plan.clone())
        };
        let should_import = |row_count| may_rewrite_plan(row_count, config);
        let (copy, session) = match self.import_plan(&plan, config, should_import) {
            Ok(Some(imported)) => imported,
            Ok(None) => return Ok(plan),
            Err(error) => return keep_foreign_plan(error),
        };
        let _runtime_guard = get_runtime()?.enter();
        let mut gpu_plan = GpuRule.optimize(copy.clone(), config)?;
        if Arc::ptr_eq(&gpu_plan, &copy) && planning_mode != PlanningMode::Store {
            return Ok(plan);
        }
        // These steps are slower than the import, and only a plan that runs here needs them.
        let foreign_library = self.get_foreign_library()?;
        let context = compare_csv_samples(&plan, &copy, &foreign_library)
            .and_then(|()| self.runtime.create_task_context(&session, &foreign_library));
        if planning_mode == PlanningMode::Explain {
            gpu_plan = enable_profiling(gpu_plan)?;
        }
        context.map_or_else(keep_foreign_plan, |context| {
            Ok(ProxyExec::wrap_plan(&gpu_plan, &context, planning_mode))
        })
    }

    fn explain_placement(&self, plan: &PlanRef, config: &ConfigOptions) -> Result<Vec<Placement>> {
        let copy = self
            .import_plan(plan, config, |_| true)
            .and_then(|imported| {
                let copy = imported.map_or_else(|| plan.clone(), |(copy, _)| copy);
                compare_csv_samples(plan, &copy, &*self.get_foreign_library()?)?;
                Ok(copy)
            });
        match copy {
            Ok(copy) => explain_physical_plan(&copy, config),
            Err(error) => {
                let create_cpu_placement = |node: &PlanRef| Placement {
                    operator: node.name().into(),
                    is_on_gpu: false,
                    reason: Some(format_fallback_reason(&error)),
                };
                Ok(nodes(plan).map(create_cpu_placement).collect())
            }
        }
    }

    /// Evaluates the `gpu_*` table function `function_name` for the plan that this thread has
    /// captured.
    pub fn evaluate_table_function(&self, function_name: &str) -> Result<RecordBatch> {
        let Some((plan, config)) = CAPTURED_PLAN.take() else {
            return plan_err!("the argument of {function_name} must be a query");
        };
        if function_name == "gpu_explain" {
            return Ok(Placement::create_record_batch(
                &self.explain_placement(&plan, &config)?,
            ));
        }
        let context = SessionContext::new_with_config(config.into()).with_gpu();
        get_runtime()?.block_on(async {
            let frame = context
                .sql(&format!("SELECT * FROM {function_name}()"))
                .await?;
            let schema = frame.schema().inner().clone();
            Ok(concat_batches(&schema, &frame.collect().await?)?)
        })
    }
}

impl PhysicalOptimizerRule for ForeignPlanRule {
    fn optimize(&self, plan: PlanRef, config: &ConfigOptions) -> Result<PlanRef> {
        let config = settings::import_config(config)?;
        let planning_mode = PLANNING_MODE.get();
        if planning_mode == PlanningMode::Capture {
            CAPTURED_PLAN.set(Some((plan.clone(), config)));
            return Ok(plan);
        }
        // A panic that unwinds across the FFI boundary aborts the process.
        catch_unwind(AssertUnwindSafe(|| {
            self.apply_gpu_rule(plan, &config, planning_mode)
        }))
        .unwrap_or_else(|_| exec_err!("planning for the GPU panicked"))
    }

    fn name(&self) -> &str {
        GpuRule.name()
    }

    fn schema_check(&self) -> bool {
        true
    }
}
