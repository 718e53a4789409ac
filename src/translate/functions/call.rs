//! Access to the arguments of a scalar function call.

use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::scalar::ScalarValue;
use datafusion_cuda_kernels::ir::Expr;
use datafusion_cuda_kernels::ir::function::Function;

use crate::plan_util::{PhysicalExprRef, UnsupportedReason};
use crate::translate::expr::{
    ExprTranslator, StringArgument, TypedExpr, TypedExprResult, get_stored_integer,
};

pub(super) type ExprResult = Result<Expr, UnsupportedReason>;

/// A scalar function call that is being translated. Methods take the `index` of an argument.
pub(super) struct FunctionCall<'a> {
    pub name: &'a str,
    pub translator: &'a mut ExprTranslator,
    pub args: &'a [PhysicalExprRef],
    pub input: &'a [TypedExpr],
    pub return_type: &'a DataType,
}

impl<'a> FunctionCall<'a> {
    pub fn new(
        translator: &'a mut ExprTranslator,
        call: &'a ScalarFunctionExpr,
        input: &'a [TypedExpr],
    ) -> Self {
        Self {
            name: call.name(),
            translator,
            args: call.args(),
            input,
            return_type: call.return_type(),
        }
    }

    pub fn translate_value(&mut self, index: usize) -> TypedExprResult {
        self.translator
            .translate_value(&self.args[index], self.input)
    }

    pub fn translate_values(&mut self) -> Result<Vec<Expr>, UnsupportedReason> {
        (0..self.args.len())
            .map(|index| Ok(self.translate_value(index)?.expr))
            .collect()
    }

    pub fn translate_string(&mut self, index: usize) -> ExprResult {
        self.translator
            .translate_string(&self.args[index], self.input)
    }

    pub fn translate_strings(&mut self) -> Result<Vec<Expr>, UnsupportedReason> {
        (0..self.args.len())
            .map(|index| self.translate_string(index))
            .collect()
    }

    /// Calls the device `function` with all the arguments, which must be strings.
    pub fn apply_to_strings(mut self, function: &'static Function) -> ExprResult {
        Ok(Expr::call(function, self.translate_strings()?))
    }

    /// Returns an argument that must be present, constant and not NULL.
    pub fn get_constant(&mut self, index: usize) -> Result<ScalarValue, UnsupportedReason> {
        match self.translator.get_constant(&self.args[index])? {
            Some(constant) if !constant.is_null() => Ok(constant),
            _ => Err(self.create_argument_reason(index, "a non-NULL constant")),
        }
    }

    pub fn get_constant_string(&mut self, index: usize) -> Result<String, UnsupportedReason> {
        match self
            .translator
            .classify_string_argument(&self.args[index])?
        {
            StringArgument::Constant(string) => Ok(string),
            _ => Err(self.create_argument_reason(index, "a non-NULL constant string")),
        }
    }

    /// Returns the integer representation of a constant, or `default` if the argument is omitted.
    pub fn get_constant_integer(
        &mut self,
        index: usize,
        default: i128,
    ) -> Result<i128, UnsupportedReason> {
        if index >= self.args.len() {
            return Ok(default);
        }
        let integer = get_stored_integer(&self.get_constant(index)?);
        integer.ok_or_else(|| self.create_argument_reason(index, "an integer"))
    }

    /// Returns the reason for an argument that does not match the description `expected`.
    pub fn create_argument_reason(&self, index: usize, expected: &str) -> UnsupportedReason {
        UnsupportedReason(format!(
            "argument {} of {} must be {expected}, but is {}",
            index + 1,
            self.name,
            self.args[index]
        ))
    }
}
