//! Differential tests of pattern matching against the `regex` crate and Arrow's LIKE.

use std::sync::Arc;

use arrow::array::{Int64Array, StringArray};
use arrow::compute::{ilike, like};
use arrow::datatypes::DataType::{Boolean, Int64, Utf8};
use datafusion_cuda_kernels::ir::{Comparison, Expr, Plan};
use datafusion_cuda_kernels::regex::Automaton;
use rand::SeedableRng;
use rand::rngs::StdRng;
use regex::Regex;

use crate::fixture::{create_scan, create_table, run_plan};
use crate::pattern_generator::{generate_like_pattern, generate_regex, generate_string};

/// Returns the number of random patterns to test: `DATAFUSION_CUDA_TEST_PATTERNS`, or 100.
fn get_pattern_count() -> usize {
    std::env::var("DATAFUSION_CUDA_TEST_PATTERNS").map_or(100, |count| count.parse().unwrap())
}

fn evaluate_matches(strings: &StringArray, automaton: Arc<Automaton>) -> Vec<Option<bool>> {
    let table = create_table([Arc::new(strings.clone())]);
    let (input, columns) = create_scan(0, &table);
    run_plan(
        &Plan::Project(input, vec![columns[0].matches(automaton)]),
        &[&table],
        &[Boolean],
    )
    .get_booleans(0)
}

fn generate_strings(rng: &mut StdRng) -> StringArray {
    (0..97)
        .map(|row| (row != 5).then(|| generate_string(rng)))
        .collect()
}

#[test]
fn random_regexes_agree_with_regex_crate() {
    let (mut rng, mut compared_count, mut unsupported_count) = (StdRng::seed_from_u64(2), 0, 0);
    while compared_count < get_pattern_count() {
        let (pattern, strings) = (generate_regex(&mut rng), generate_strings(&mut rng));
        let Ok(automaton) = Automaton::compile_regex(&pattern) else {
            unsupported_count += 1;
            continue;
        };
        let regex = Regex::new(&pattern).unwrap();
        let expected: Vec<_> = strings
            .iter()
            .map(|string| Some(regex.is_match(string?)))
            .collect();
        assert_eq!(evaluate_matches(&strings, automaton), expected, "{pattern}");
        compared_count += 1;
    }
    println!("{compared_count} patterns compared, {unsupported_count} unsupported");
    assert!(unsupported_count < compared_count / 10);
}

#[test]
fn random_like_patterns_agree_with_arrow() {
    let mut rng = StdRng::seed_from_u64(3);
    for ignore_case in [false, true].into_iter().cycle().take(get_pattern_count()) {
        let (pattern, strings) = (generate_like_pattern(&mut rng), generate_strings(&mut rng));
        let expected =
            if ignore_case { ilike } else { like }(&strings, &StringArray::new_scalar(&pattern))
                .unwrap();
        assert_eq!(
            evaluate_matches(
                &strings,
                Automaton::compile_like(&pattern, ignore_case).unwrap()
            ),
            Vec::from_iter(&expected),
            "{pattern}"
        );
    }
}

/// The last block has idle threads, and each allocation ends directly after its array's padding.
#[test]
fn matches_large_inputs_with_partial_last_block() {
    let (pattern, is_emulated) = (
        r"\b1\d*7é?$",
        std::env::var_os("DATAFUSION_CUDA_TEST_DEVICE").is_none(),
    );
    let (regex, base_row_count) = (
        Regex::new(pattern).unwrap(),
        if is_emulated { 24 << 10 } else { 1 << 20 },
    );
    for row_count in [
        base_row_count - 1,
        base_row_count + 1,
        base_row_count + 33,
        base_row_count + 257,
    ] {
        // A few strings exceed the length above which they are matched separately.
        let format_string = |row: usize| {
            format!(
                "{} {row}{}",
                "x".repeat(if row.is_multiple_of(5003) {
                    9000
                } else {
                    row % 13
                }),
                ["", "é"][row % 2]
            )
        };
        let strings: StringArray = (0..row_count).map(|row| Some(format_string(row))).collect();
        let expected: Vec<_> = strings
            .iter()
            .map(|string| Some(regex.is_match(string?)))
            .collect();
        assert_eq!(
            evaluate_matches(&strings, Automaton::compile_regex(pattern).unwrap()),
            expected
        );

        let table = create_table([
            Arc::new(strings),
            Arc::new(Int64Array::from_iter_values(0..row_count as i64)),
        ]);
        let (input, columns) = create_scan(0, &table);
        let is_match = columns[0].matches(Automaton::compile_regex(pattern).unwrap());
        let remainder_is_not_one =
            (columns[1].clone() % Expr::int(3)).compare(Comparison::NotEqual, &Expr::int(1));
        for (predicate, excluded_remainder) in [
            (is_match.clone(), None),
            (Expr::all([remainder_is_not_one, is_match]), Some(1)),
        ] {
            let filtered = run_plan(
                &Plan::Filter(input.clone(), predicate),
                &[&table],
                &[Utf8, Int64],
            );
            let expected_rows = expected.iter().zip(0..).filter(|(matched, row)| {
                **matched == Some(true) && Some(row % 3) != excluded_remainder
            });
            assert_eq!(
                filtered.get_integers(1),
                expected_rows.map(|(_, row)| Some(row)).collect::<Vec<_>>()
            );
        }
    }
}
