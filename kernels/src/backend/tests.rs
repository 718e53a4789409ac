//! Range assertions, and the function table against the device library.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, Int64Array};

use super::cuda_source::get_type_name;
use super::launch_program;
use crate::column::Column;
use crate::error::{Error, Result};
use crate::ir::function::{self, Function, Returns};
use crate::ir::{DeviceType, Expr};
use crate::lir::{LoweringOptions, RowSelection, lower_set_bits};
use crate::runtime::{ExecutionContext, ExecutionSettings, Gpu, Header, Program};
use crate::types::{PhysicalType, ValueRange};

fn create_context() -> ExecutionContext {
    let settings = ExecutionSettings {
        memory_limit: 1 << 20,
        chunk_rows: None,
        compile_timeout: Duration::from_secs(300),
        profile: false,
    };
    ExecutionContext::new(
        Gpu::open(&"emulator".parse().unwrap()).unwrap(),
        settings,
        Arc::default(),
    )
}

/// Sets a bit at the position that `compute_position` derives from a column of 0, 1 and 9000.
fn run_kernel(compute_position: impl FnOnce(Column) -> Expr) -> Result<bool> {
    let context = create_context();
    let values: ArrayRef = Arc::new(Int64Array::from(vec![0, 1, 9000]));
    let position = compute_position(Column::upload_array(&context, &values)?);
    let options = LoweringOptions {
        asserts_ranges: true,
    };
    let selection = RowSelection {
        row_count: 3,
        filters: &[],
    };
    let words = context.allocate_zeroed(2000)?;
    launch_program(
        &context,
        &lower_set_bits(options, selection, &words, &position, None)?,
    )
}

fn assert_internal_error(outcome: Result<bool>, expected_substring: &str) {
    assert!(
        matches!(&outcome, Err(Error::Internal(message)) if message.contains(expected_substring)),
        "{outcome:?}"
    );
}

#[test]
fn a_correct_range_passes() {
    assert!(matches!(
        run_kernel(|column| column.load_at(&Expr::row_index(3))),
        Ok(false)
    ));
}

#[test]
fn a_wrong_range_fails() {
    let outcome = run_kernel(|mut column| {
        column.values.range = ValueRange::new(0, 10);
        column.load_at(&Expr::row_index(3))
    });
    assert_internal_error(outcome, "outside the range 0..=10");
}

#[test]
fn a_load_out_of_bounds_fails() {
    let outcome = run_kernel(|column| column.load_at(&column.load_at(&Expr::row_index(3))));
    assert_internal_error(outcome, "outside the range 0..=2");
}

#[test]
fn a_wrong_declared_range_fails() {
    let input = [Expr::input(0, PhysicalType::Int, ValueRange::new(0, 10))];
    let outcome = run_kernel(|column| {
        Expr::substitute_inputs(&input, &[column.load_at(&Expr::row_index(3))]).remove(0)
    });
    assert_internal_error(outcome, "the range that the plan declares");
}

#[test]
fn a_call_against_its_signature_fails() {
    let outcome = run_kernel(|column| {
        column
            .load_at(&Expr::row_index(3))
            .call_unary(&function::STRING_LENGTH)
    });
    assert_internal_error(outcome, "the device function string_length");
}

/// A statement that compiles only if `function` has its signature for `type_argument`.
fn format_signature_check(function: &Function, type_argument: DeviceType) -> String {
    let (name, signature) = (function.name, &function.signature);
    let result = get_type_name(signature.result.resolve_type(type_argument));
    let parameters = signature.parameters.iter();
    let mut types: Vec<_> = parameters
        .map(|parameter| get_type_name(parameter.resolve_type(type_argument)))
        .collect();
    if function.header == Header::Operators {
        let operands: Vec<_> = types
            .iter()
            .map(|type_name| format!("{type_name}{{}}"))
            .collect();
        return format!(
            "static_assert(IS_SAME<decltype({name}({})), {result}>, \"{name}\");\n",
            operands.join(", ")
        );
    }
    if matches!(function.returns, Returns::BuiltString) {
        types.insert(0, "StringMeasurer&");
    }
    if std::ptr::eq(function, &function::REPLACE_MATCHES) {
        types.push("void (*)(u32)");
    }
    format!(
        "static_assert(sizeof(static_cast<{result} (*)({})>({name})) > 0, \"{name}\");\n",
        types.join(", ")
    )
}

#[test]
fn every_signature_matches_its_device_function() {
    let mut headers = vec![Header::Base, Header::Rows];
    let mut checks = String::new();
    for function in function::ALL_FUNCTIONS {
        headers.push(function.header);
        checks.extend(
            function
                .signature
                .type_arguments
                .iter()
                .map(|type_argument| format_signature_check(function, *type_argument)),
        );
    }
    headers.sort();
    headers.dedup();
    let program = Program {
        headers: headers.into_iter().map(Header::get_source).collect(),
        body: format!(
            "template <class A, class B> constexpr bool IS_SAME = false;\n\
             template <class A> constexpr bool IS_SAME<A, A> = true;\n\
             struct Args {{ u64 at[1]; }};\nKERNEL check_signatures(const Args args) {{\n{checks}}}\n"
        ),
        kernel_names: &["check_signatures"],
    };
    // SAFETY: the kernel has only static assertions, and reads no argument.
    let outcome = unsafe { create_context().launch_kernel(&program, "check_signatures", 1, &[0]) };
    assert!(outcome.is_ok(), "{}", outcome.unwrap_err());
}
