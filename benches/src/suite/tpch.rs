//! The 22 TPC-H queries, from the specification's templates.

use rand::SeedableRng;
use rand::rngs::StdRng;
use tpchgen::q_and_a::queries;

use super::{Query, ReferenceResult, parameters};

/// Returns the queries with parameters generated from `seed`, or else the validation parameters.
pub fn generate_queries(scale: f64, seed: Option<u64>, is_scattered: bool) -> Vec<Query> {
    let has_reference_results = scale == 1.0 && seed.is_none() && !is_scattered;
    let mut rng = seed.map(StdRng::seed_from_u64);
    (1..=22)
        .map(|query_number| {
            let mut values = match &mut rng {
                Some(rng) => parameters::generate_parameters(query_number, rng),
                None => parameters::get_validation_parameters(query_number),
            };
            if query_number == 11 {
                values.push(format!("{:.10}", 0.0001 / scale));
            }
            Query {
                name: format!("q{query_number}"),
                sql: substitute_parameters(get_template(query_number), &values),
                reference_result: has_reference_results.then_some(ReferenceResult(query_number)),
            }
        })
        .collect()
}

/// Returns the query as one statement, with the placeholders `:1`, `:2` and so on.
fn get_template(query_number: i32) -> String {
    let sql = queries::query(query_number).expect("TPC-H has 22 queries");
    let sql = sql.trim().trim_end_matches(';');
    match query_number {
        // DataFusion does not support a precision on an interval.
        1 => sql.replace("day (3)", "day"),
        // The specification gives the row limits in prose.
        2 | 18 | 21 => format!("{sql}\nlimit 100"),
        3 => format!("{sql}\nlimit 10"),
        10 => format!("{sql}\nlimit 20"),
        // The view becomes a WITH clause.
        15 => {
            let statements: Vec<_> = sql.split(';').collect();
            let view = statements[0]
                .replace("create view", "with")
                .replace(") as", ") as (");
            format!("{view}){}", statements[1]).replace(":s", "0")
        }
        _ => sql.to_owned(),
    }
}

fn substitute_parameters(template: String, values: &[String]) -> String {
    // In reverse order, since `:1` is a prefix of `:10`.
    values
        .iter()
        .enumerate()
        .rfold(template, |sql, (index, value)| {
            sql.replace(&format!(":{}", index + 1), value)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generate_sql(scale: f64, seed: Option<u64>) -> Vec<String> {
        generate_queries(scale, seed, false)
            .into_iter()
            .map(|query| query.sql)
            .collect()
    }

    #[test]
    fn every_placeholder_is_substituted() {
        for sql in [generate_sql(1.0, None), generate_sql(1.0, Some(1))].concat() {
            assert!(!sql.contains([':', ';']), "{sql}");
        }
        assert!(generate_sql(1.0, None)[15].contains("(49, 14, 23, 45, 19, 3, 36, 9)"));
    }

    #[test]
    fn seed_determines_the_parameters() {
        assert_eq!(generate_sql(1.0, Some(1)), generate_sql(1.0, Some(1)));
        assert_ne!(generate_sql(1.0, Some(1)), generate_sql(1.0, Some(2)));
    }

    #[test]
    fn the_fraction_of_q11_shrinks_with_the_scale() {
        assert!(generate_sql(100.0, None)[10].contains("* 0.0000010000"));
    }

    #[test]
    fn reference_results_apply_only_to_the_validation_run() {
        let has_reference_result = |scale, seed, is_scattered| {
            generate_queries(scale, seed, is_scattered)[0]
                .reference_result
                .is_some()
        };
        assert!(has_reference_result(1.0, None, false));
        assert!(!has_reference_result(10.0, None, false));
        assert!(!has_reference_result(1.0, Some(1), false));
        assert!(!has_reference_result(1.0, None, true));
    }
}
