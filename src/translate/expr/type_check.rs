//! Checks each translated expression against the Arrow type that DataFusion gives it.

use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema};
use datafusion_cuda_kernels::get_physical_type;

use super::{TypedExpr, TypedExprResult};
use crate::plan_util::{PhysicalExprRef, unsupported};

pub(super) struct TypeChecker {
    /// The types of the last input, which most expressions of an operator share.
    input_schema: Schema,
}

impl Default for TypeChecker {
    fn default() -> Self {
        Self {
            input_schema: Schema::empty(),
        }
    }
}

impl TypeChecker {
    /// Returns `value`, the translation of `expr` over `input`, if it has the type of `expr` and
    /// kernels can compute values of that type. `expr` is not a column.
    pub fn check_type(
        &mut self,
        expr: &PhysicalExprRef,
        input: &[TypedExpr],
        value: TypedExpr,
    ) -> TypedExprResult {
        let expected_type = expr.data_type(self.get_schema(input))?;
        // Integers of any other type would be read as the row indices of a pass-through column.
        let is_representable = match get_physical_type(&expected_type) {
            Some((physical_type, _)) => value.expr.physical_type() == physical_type,
            None => expected_type == DataType::Null || value.expr.is_null_literal(),
        };
        if value.data_type != expected_type || !is_representable {
            unsupported!("{expr} has the result type {expected_type}, which is not supported");
        }
        Ok(value)
    }

    fn get_schema(&mut self, input: &[TypedExpr]) -> &Schema {
        let get_types = || input.iter().map(|column| &column.data_type);
        let cached_fields = self.input_schema.fields().iter();
        if !cached_fields.map(|field| field.data_type()).eq(get_types()) {
            let fields = get_types().map(|data_type| Field::new("", data_type.clone(), true));
            self.input_schema = Schema::new(fields.collect::<Fields>());
        }
        &self.input_schema
    }
}
