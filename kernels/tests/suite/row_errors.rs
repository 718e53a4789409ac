//! Exceeding a GPU limit is reported as `Error::Unsupported`, distinct from a query's row error.

use std::sync::Arc;

use arrow::array::StringArray;
use arrow::datatypes::DataType::Utf8;
use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::ir::{Expr, Plan, function};
use datafusion_cuda_kernels::regex::Pattern;

use crate::fixture::{create_scan, create_table, try_run_plan};

/// Returns the error from evaluating `build_expr` on a column that contains `string`.
fn evaluate_to_error(string: &str, build_expr: impl Fn(&Expr) -> Expr) -> Error {
    let table = create_table([Arc::new(StringArray::from(vec!["a", string]))]);
    let (input, columns) = create_scan(0, &table);
    let plan = Plan::Project(input, vec![build_expr(&columns[0])]);
    try_run_plan(&plan, &[&table], &[Utf8]).err().unwrap()
}

fn is_limit_error(error: &Error, limit: &str) -> bool {
    matches!(error, Error::Unsupported(message) if message.contains(limit))
}

#[test]
fn oversized_built_string_is_unsupported() {
    let error = evaluate_to_error(&"a".repeat(4096), |string| {
        Expr::call(&function::REPEAT, [string.clone(), Expr::int(1 << 20)])
    });
    assert!(is_limit_error(&error, "2 GiB"), "{error}");
}

#[test]
fn long_input_of_restarting_pattern_is_unsupported() {
    let (pattern, long_string) = (Pattern::new("(a[ab]{14})c+").unwrap(), "b".repeat(17 << 10));
    // A replacement records the row error, and raises it when the result string is read.
    for error in [
        evaluate_to_error(&long_string, |string| {
            pattern.extract_group(string, 1).unwrap()
        }),
        evaluate_to_error(&long_string, |string| {
            pattern.replace_matches(string, "x", true).unwrap()
        }),
    ] {
        assert!(is_limit_error(&error, "16 KiB"), "{error}");
    }
}

#[test]
fn failing_argument_of_string_function_raises_row_error() {
    let error = evaluate_to_error("", |string| {
        let repeat_count = Expr::int(1) / string.call_unary(&function::STRING_LENGTH);
        Expr::call(&function::REPEAT, [string.clone(), repeat_count])
    });
    assert!(matches!(error, Error::RowError), "{error}");
}

#[test]
fn capture_with_too_many_classes_is_unsupported() {
    let pattern = Pattern::new(&String::from_iter('\u{4E00}'..'\u{5000}')).unwrap();
    let error = pattern.extract_group(&Expr::string(""), 0).unwrap_err();
    assert!(is_limit_error(&error, "too many classes"), "{error}");
}
