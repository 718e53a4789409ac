//! Collects the kernel functions of one window operator.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::window::WindowExpr;
use datafusion_cuda_kernels::ir::{
    Expr, Frame, FrameBound, OverflowMode, Plan, Window, WindowFunction,
};
use datafusion_cuda_kernels::types::{PhysicalType, ValueRange};

use super::frame::{get_safe_key_range, translate_frame_bounds};
use crate::plan_util::{PhysicalExprRef, PlanRef, UnsupportedReason, unsupported};
use crate::translate::expr::{ExprScope, ExprTranslator};

pub(in crate::translate) struct WindowBuilder<'a> {
    pub scope: ExprScope<'a>,
    functions: Vec<WindowFunction>,
    /// The output column index of the first function.
    first_index: usize,
    /// The sort keys to which every RANGE offset can be added without overflow. DataFusion handles
    /// overflow specially, so any other key is a row error.
    key_range: Option<ValueRange>,
}

impl<'a> WindowBuilder<'a> {
    pub fn new(translator: &'a mut ExprTranslator, input: &PlanRef) -> Self {
        let mut scope = ExprScope::new(translator, input);
        scope.may_use_cpu = false;
        Self {
            scope,
            functions: Vec::new(),
            first_index: input.schema().fields().len(),
            key_range: None,
        }
    }

    /// Returns a function that builds the window plan over an input that is sorted by
    /// `partition_by` and `order_by`.
    pub fn into_step(
        mut self,
        partition_by: &[PhysicalExprRef],
        order_by: &[PhysicalSortExpr],
    ) -> Result<impl Fn(Arc<Plan>) -> Plan + use<>, UnsupportedReason> {
        let partition = partition_by
            .iter()
            .map(|key| Ok(self.scope.translate_value(key)?.to_total_order_key()));
        let partition = partition.collect::<Result<Vec<_>, UnsupportedReason>>()?;
        let mut order = self.scope.translate_sort_keys(order_by)?;
        if let (Some(range), Some(key)) = (self.key_range, order.first_mut()) {
            key.value = key.value.restrict_to_range(range, OverflowMode::RowError);
        }
        let functions = self.functions;
        Ok(move |input| {
            Plan::Window(Box::new(Window {
                input,
                partition_keys: partition.clone(),
                order_keys: order.clone(),
                functions: functions.clone(),
            }))
        })
    }

    /// Returns the output column index of the next function that is added.
    pub(super) fn get_next_index(&self) -> usize {
        self.first_index + self.functions.len()
    }

    /// Adds `function`, and returns its output column index.
    pub(super) fn add_function(&mut self, function: WindowFunction) -> usize {
        let index = self.get_next_index();
        self.functions.push(function);
        index
    }

    /// Adds `function`, whose result is at most the partition's row count, and returns its result.
    pub(super) fn add_counter(&mut self, function: WindowFunction) -> Expr {
        Expr::input(
            self.add_function(function),
            PhysicalType::Int,
            ValueRange::from_unsigned_bits(31),
        )
    }

    /// Returns the number of rows in `frame`.
    pub fn add_row_count(&mut self, frame: Frame) -> Expr {
        self.add_counter(WindowFunction::RowCount(frame))
    }

    /// Translates the frame of `window`, and narrows `key_range` by its RANGE offsets.
    pub(super) fn translate_frame(
        &mut self,
        window: &dyn WindowExpr,
    ) -> Result<Frame, UnsupportedReason> {
        let key_type = match window.order_by() {
            [key] => self.scope.translate_value(&key.expr)?.data_type,
            _ => DataType::Null,
        };
        let frame = translate_frame_bounds(window.get_window_frame(), &key_type)?;
        for bound in frame {
            if let FrameBound::RangeStart(distance) | FrameBound::RangeEnd(distance) = bound {
                let safe_range = get_safe_key_range(&key_type);
                let current_range = self.key_range.unwrap_or(ValueRange::ANY);
                let range = ValueRange::new(
                    current_range.lo.max(safe_range.lo + distance.abs()),
                    current_range.hi.min(safe_range.hi - distance.abs()),
                );
                if range.lo > range.hi {
                    unsupported!(
                        "the window frame {} spans the whole range of its sort key type {key_type}",
                        window.get_window_frame()
                    );
                }
                self.key_range = Some(range);
            }
        }
        Ok(frame)
    }
}
