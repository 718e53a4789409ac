//! Passes objects that cannot be serialized across the FFI boundary, as indices into a handle
//! table.

use std::any::Any;
use std::collections::HashSet;
use std::ffi::CStr;
use std::fmt;
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{
    TableReference, internal_datafusion_err, internal_err, not_impl_datafusion_err,
};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::{
    AggregateUDF, Expr, Extension, LogicalPlan, ScalarUDF, TableType, WindowUDF,
};
use datafusion_ffi::execution_plan::ForeignExecutionPlan;
use datafusion_ffi::udaf::FFI_AggregateUDF;
use datafusion_ffi::udf::FFI_ScalarUDF;
use datafusion_ffi::udwf::FFI_WindowUDF;
use datafusion_proto::logical_plan::LogicalExtensionCodec;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::PlanRef;

static BUILT_IN_FUNCTIONS: LazyLock<SessionState> =
    LazyLock::new(|| SessionStateBuilder::new_with_default_features().build());

/// A table whose scan is a given plan.
#[derive(Debug)]
pub struct PlanTable(pub PlanRef);

#[async_trait]
impl TableProvider for PlanTable {
    /// Empty, since the plan's column names may have duplicates. The planner does not compare the
    /// two.
    fn schema(&self) -> SchemaRef {
        Arc::new(Schema::empty())
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<PlanRef> {
        Ok(self.0.clone())
    }
}

/// Exports a foreign function that has the name of a built-in one. Returns the capsule's name, the
/// function's name and the capsule.
pub type FunctionExporter =
    Box<dyn FnOnce(Python) -> PyResult<(String, String, Py<PyCapsule>)> + Send>;

/// The error message for a function that shadows the built-in function `name`.
pub fn format_shadowing_message(name: &str) -> String {
    format!("{name} is not DataFusion's standard function of that name")
}

/// The extension codec for one plan.
pub struct Codec {
    /// The table that the logical plan scans, if any.
    table: Option<Arc<PlanTable>>,
    /// The names of the foreign library's built-in functions.
    reserved_names: Arc<HashSet<String>>,
    substituted_functions: Mutex<Vec<FunctionExporter>>,
    handles: Mutex<Vec<Box<dyn Any + Send>>>,
    unsupported_reason: Mutex<Option<String>>,
}

impl fmt::Debug for Codec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Codec")
    }
}

impl Codec {
    pub fn new(table: Option<Arc<PlanTable>>, reserved_names: Arc<HashSet<String>>) -> Self {
        Self {
            table,
            reserved_names,
            substituted_functions: Mutex::default(),
            handles: Mutex::default(),
            unsupported_reason: Mutex::default(),
        }
    }

    /// Returns the foreign functions that the copy replaces with this library's built-in functions
    /// of the same name. The caller must verify that they are equivalent.
    pub fn take_substituted_functions(&self) -> Vec<FunctionExporter> {
        std::mem::take(&mut self.substituted_functions.lock())
    }

    /// Returns the reason why the plan is unsupported, without the context that the foreign library
    /// adds.
    pub fn get_unsupported_error(&self) -> Option<DataFusionError> {
        self.unsupported_reason
            .lock()
            .clone()
            .map(DataFusionError::NotImplemented)
    }

    fn reject_plan<T>(&self, reason: String) -> Result<T> {
        Err(not_impl_datafusion_err!(
            "{}",
            self.unsupported_reason.lock().insert(reason)
        ))
    }

    fn encode_handle(&self, value: impl Any + Send, bytes: &mut Vec<u8>) -> Result<()> {
        let mut handles = self.handles.lock();
        bytes.extend(handles.len().to_le_bytes());
        handles.push(Box::new(value));
        Ok(())
    }

    fn decode_handle<T: Any + Clone>(&self, bytes: &[u8]) -> Result<T> {
        let index = bytes.try_into().map_or(usize::MAX, usize::from_le_bytes);
        let handles = self.handles.lock();
        let value = handles
            .get(index)
            .and_then(|value| value.downcast_ref().cloned());
        value.ok_or_else(|| {
            internal_datafusion_err!("the plan refers to the unknown handle {index}")
        })
    }

    /// Encodes a handle to `built_in` if there is one, or else to the foreign `function`.
    fn encode_function<F: Any + Send + Sync, Handle: From<Arc<F>> + Send + 'static>(
        &self,
        (name, function): (&str, Arc<F>),
        built_in: Option<Arc<F>>,
        capsule_name: &'static CStr,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        let Some(built_in) = built_in else {
            // Unlike a UDF, a foreign built-in function may require scalar arguments to stay
            // scalars.
            return match self.reserved_names.contains(name) {
                true => self.reject_plan(format_shadowing_message(name)),
                false => self.encode_handle(function, bytes),
            };
        };
        let (capsule_type, name) = (capsule_name.to_string_lossy().into_owned(), name.to_owned());
        self.substituted_functions.lock().push(Box::new(move |py| {
            let capsule = PyCapsule::new_with_value(py, Handle::from(function), capsule_name)?;
            Ok((capsule_type, name, capsule.unbind()))
        }));
        self.encode_handle(built_in, bytes)
    }
}

impl LogicalExtensionCodec for Codec {
    fn try_decode(&self, _: &[u8], _: &[LogicalPlan], _: &TaskContext) -> Result<Extension> {
        internal_err!("expected a logical plan without extension nodes")
    }

    fn try_encode(&self, _: &Extension, _: &mut Vec<u8>) -> Result<()> {
        internal_err!("expected a logical plan without extension nodes")
    }

    fn try_decode_table_provider(
        &self,
        _: &[u8],
        _: &TableReference,
        _: SchemaRef,
        _: &TaskContext,
    ) -> Result<Arc<dyn TableProvider>> {
        match &self.table {
            Some(table) => Ok(table.clone()),
            None => internal_err!("expected a logical plan without table scans"),
        }
    }

    fn try_encode_table_provider(
        &self,
        _: &TableReference,
        _: Arc<dyn TableProvider>,
        _: &mut Vec<u8>,
    ) -> Result<()> {
        Ok(())
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[PlanRef],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<PlanRef> {
        self.decode_handle(bytes)
    }

    fn try_encode(
        &self,
        node: PlanRef,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        if node.is::<ForeignExecutionPlan>() {
            return self.reject_plan(format!(
                "{} runs only inside the datafusion package",
                node.name()
            ));
        }
        self.encode_handle(node, bytes)
    }

    fn try_decode_udf(&self, _: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        self.decode_handle(bytes)
    }

    fn try_encode_udf(&self, udf: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
        let (function, built_in) = (
            (udf.name(), Arc::new(udf.clone())),
            BUILT_IN_FUNCTIONS.udf(udf.name()).ok(),
        );
        self.encode_function::<_, FFI_ScalarUDF>(
            function,
            built_in,
            c"datafusion_scalar_udf",
            bytes,
        )
    }

    fn try_decode_udaf(&self, _: &str, bytes: &[u8]) -> Result<Arc<AggregateUDF>> {
        self.decode_handle(bytes)
    }

    fn try_encode_udaf(&self, udf: &AggregateUDF, bytes: &mut Vec<u8>) -> Result<()> {
        let (function, built_in) = (
            (udf.name(), Arc::new(udf.clone())),
            BUILT_IN_FUNCTIONS.udaf(udf.name()).ok(),
        );
        self.encode_function::<_, FFI_AggregateUDF>(
            function,
            built_in,
            c"datafusion_aggregate_udf",
            bytes,
        )
    }

    fn try_decode_udwf(&self, _: &str, bytes: &[u8]) -> Result<Arc<WindowUDF>> {
        self.decode_handle(bytes)
    }

    fn try_encode_udwf(&self, udf: &WindowUDF, bytes: &mut Vec<u8>) -> Result<()> {
        let (function, built_in) = (
            (udf.name(), Arc::new(udf.clone())),
            BUILT_IN_FUNCTIONS.udwf(udf.name()).ok(),
        );
        self.encode_function::<_, FFI_WindowUDF>(
            function,
            built_in,
            c"datafusion_window_udf",
            bytes,
        )
    }
}
