//! The native module of the Python package.
//!
//! The `datafusion` package, the *foreign library*, links its own copy of DataFusion, whose plan
//! nodes this library cannot downcast. An optimizer rule therefore makes the foreign library
//! serialize its optimized physical plan, applies the GPU rule to the decoded copy, and returns
//! proxy nodes that execute it. A plan that serialization would change runs in the foreign library.

mod array_copy;
mod array_registry;
mod codec;
mod file_scan_check;
mod foreign_library;
mod foreign_reservation;
mod memory_maps;
mod memory_pool;
mod memory_scan;
mod proxy_exec;
mod round_trip_check;
mod rule;
mod runtime;
mod series;
mod session_runtime;
mod settings;
mod table_copy;

use std::ffi::CStr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use datafusion::arrow::array::{Array, RecordBatch, StructArray};
use datafusion::arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi, to_ffi};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_ffi::physical_optimizer::FFI_PhysicalOptimizerRule;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyList};

use foreign_reservation::ForeignTaskContext;
use rule::{ForeignPlanRule, PlanningMode};
use table_copy::TableCopier;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type PlanRef = Arc<dyn ExecutionPlan>;

/// Converts `error` to a plain `Exception`, as the foreign library does.
fn to_py_error(error: impl ToString) -> PyErr {
    PyException::new_err(error.to_string())
}

/// Returns the pointer in `capsule`. Fails unless the capsule is named `name`.
///
/// # Safety
///
/// A capsule named `name` must hold a `T`.
unsafe fn get_capsule_pointer<T>(capsule: &Bound<PyAny>, name: &CStr) -> PyResult<*mut T> {
    let pointer = capsule.cast::<PyCapsule>()?.pointer_checked(Some(name))?;
    Ok(pointer.cast().as_ptr())
}

/// A task context with the current state of `session`, a `datafusion.SessionContext`.
fn create_foreign_context(session: &Bound<PyAny>) -> PyResult<ForeignTaskContext> {
    let context =
        foreign_library::create_task_context(&foreign_library::get_task_context_provider(session)?);
    context.map(ForeignTaskContext).map_err(to_py_error)
}

/// The GPU rule of one session.
#[pyclass(frozen)]
struct SessionRule(Arc<ForeignPlanRule>);

#[pymethods]
impl SessionRule {
    #[new]
    fn new(session: &Bound<PyAny>, initialize: Py<PyAny>) -> PyResult<Self> {
        let rule = ForeignPlanRule::new(initialize, create_foreign_context(session)?);
        Ok(Self(Arc::new(rule)))
    }

    fn __datafusion_physical_optimizer_rule__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let rule = FFI_PhysicalOptimizerRule::new(self.0.clone(), None);
        PyCapsule::new_with_value(py, rule, c"datafusion_physical_optimizer_rule")
    }

    fn apply_runtime_setting(&self, session: &Bound<PyAny>, statement: &str) -> PyResult<()> {
        let context = create_foreign_context(session)?;
        let apply_setting = || self.0.apply_runtime_setting(statement, context);
        session.py().detach(apply_setting).map_err(to_py_error)
    }

    fn record_custom_file_store(&self) {
        self.0.overrides.has_custom_file_store.store(true, Relaxed);
    }

    fn record_custom_terminator(&self) {
        self.0.overrides.has_custom_terminator.store(true, Relaxed);
    }

    fn evaluate_table_function(&self, py: Python, function_name: &str) -> PyResult<ExportedBatch> {
        let batch = py.detach(|| self.0.evaluate_table_function(function_name));
        Ok(ExportedBatch(batch.map_err(to_py_error)?))
    }
}

/// Sets the planning mode of this thread. It takes no planning callback: the foreign library
/// releases the GIL while it plans, and with a call into this library on the stack, this copy of
/// PyO3 would assume that the GIL was still held.
#[pyfunction]
fn set_planning_mode(planning_mode: PlanningMode) {
    rule::PLANNING_MODE.set(planning_mode);
}

/// A record batch that pyarrow imports through Arrow's PyCapsule interface.
#[pyclass(frozen)]
struct ExportedBatch(RecordBatch);

#[pymethods]
impl ExportedBatch {
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_array__<'py>(
        &self,
        py: Python<'py>,
        #[expect(unused_variables)] requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<(Bound<'py, PyCapsule>, Bound<'py, PyCapsule>)> {
        let (array, _) =
            to_ffi(&StructArray::from(self.0.clone()).into_data()).map_err(to_py_error)?;
        let schema = FFI_ArrowSchema::try_from(&*self.0.schema()).map_err(to_py_error)?;
        Ok((
            PyCapsule::new_with_value(py, schema, c"arrow_schema")?,
            PyCapsule::new_with_value(py, array, c"arrow_array")?,
        ))
    }
}

fn import_batch(batch: &Bound<PyAny>) -> PyResult<RecordBatch> {
    let (schema, array): (Bound<PyAny>, Bound<PyAny>) =
        batch.call_method0("__arrow_c_array__")?.extract()?;
    // SAFETY: Arrow's PyCapsule interface fixes these names and types, and lets the array be moved.
    let (schema, data) = unsafe {
        let schema = &*get_capsule_pointer::<FFI_ArrowSchema>(&schema, c"arrow_schema")?;
        let array = FFI_ArrowArray::from_raw(get_capsule_pointer(&array, c"arrow_array")?);
        (schema, from_ffi(array, schema).map_err(to_py_error)?)
    };
    let schema = Arc::new(schema.try_into().map_err(to_py_error)?);
    RecordBatch::from(StructArray::from(data))
        .with_schema(schema)
        .map_err(to_py_error)
}

#[pyfunction]
fn copy_table(
    py: Python,
    partitions: Vec<Bound<PyList>>,
    private_columns: Vec<usize>,
    copy_memory_maps: bool,
) -> PyResult<Option<Vec<Vec<ExportedBatch>>>> {
    let import_batches = |batches: &Bound<PyList>| {
        let batches = batches.iter().map(|batch| import_batch(&batch));
        batches.collect::<PyResult<Vec<_>>>()
    };
    let imported: Vec<_> = (partitions.iter().map(import_batches)).collect::<PyResult<_>>()?;
    if !copy_memory_maps && py.detach(|| memory_maps::is_memory_mapped(imported.iter().flatten())) {
        return Ok(None);
    }
    for batches in partitions {
        batches.del_slice(0, batches.len())?;
    }
    let copies = py.detach(|| TableCopier::new(private_columns).copy_table(imported));
    let export_batches = |batches: Vec<_>| batches.into_iter().map(ExportedBatch).collect();
    let copies = copies.map_err(to_py_error)?.into_iter().map(export_batches);
    Ok(Some(copies.collect()))
}

#[pyfunction]
fn create_settings_capsule(py: Python<'_>) -> PyResult<Bound<'_, PyCapsule>> {
    let settings = settings::create_default_options().map_err(to_py_error)?;
    PyCapsule::new_with_value(py, settings, c"datafusion_extension_options")
}

#[pyfunction]
fn add_python_site(site_directory: PathBuf) {
    datafusion_cuda::internal::add_python_site(site_directory);
}

#[pyfunction]
fn wait_for_warm_ups(py: Python) -> PyResult<()> {
    let Some(runtime) = runtime::get_started_runtime() else {
        return Ok(());
    };
    let wait_with_timeout = async || {
        tokio::time::timeout(Duration::from_millis(100), datafusion_cuda::warm_ups_done()).await
    };
    while py.detach(|| runtime.block_on(wait_with_timeout())).is_err() {
        py.check_signals()?;
    }
    Ok(())
}

/// Documented in `_native.pyi`.
#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    // Fails only if this library's logger is already set.
    env_logger::try_init().ok();
    module.add_class::<SessionRule>()?;
    module.add_function(wrap_pyfunction!(copy_table, module)?)?;
    module.add_function(wrap_pyfunction!(set_planning_mode, module)?)?;
    module.add_class::<PlanningMode>()?;
    module.add_function(wrap_pyfunction!(create_settings_capsule, module)?)?;
    module.add_function(wrap_pyfunction!(add_python_site, module)?)?;
    module.add_function(wrap_pyfunction!(wait_for_warm_ups, module)?)
}
