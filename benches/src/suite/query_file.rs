//! Parses a query file: each query is one line, preceded by a comment with its name.
//!
//! ```sql
//! -- Any other comment.
//!
//! -- late_lines
//! SELECT count(*) FROM lineitem WHERE l_commitdate < l_receiptdate;
//! ```

use super::Query;

pub fn parse_queries(contents: &str) -> Result<Vec<Query>, String> {
    let mut queries: Vec<Query> = Vec::new();
    let mut comment = None;
    for (line, line_number) in contents
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .zip(1..)
    {
        if let Some(comment_body) = line.strip_prefix("--") {
            comment = Some(comment_body.trim());
        } else if !line.is_empty() {
            let is_name = |comment_body: &&str| comment_body.split_whitespace().count() == 1;
            let name = comment.take().filter(is_name).ok_or_else(|| {
                format!(
                    "line {line_number}: expected a single-line query after a one-word \
                     `-- name` comment"
                )
            })?;
            if queries.iter().any(|query| query.name == name) {
                return Err(format!("line {line_number}: duplicate query name `{name}`"));
            }
            queries.push(Query {
                name: name.to_owned(),
                sql: line.trim_end_matches(';').to_owned(),
                reference_result: None,
            });
        }
    }
    if queries.is_empty() {
        return Err("no queries".to_owned());
    }
    Ok(queries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_windows_files_with_blank_lines_and_comments() {
        let contents =
            "\u{feff}-- one\r\nSELECT 1;\r\n\r\n-- A comment.\r\n--two\r\n \r\n SELECT '--;'";
        let queries = parse_queries(contents).unwrap();
        let pairs: Vec<_> = queries
            .iter()
            .map(|query| (&*query.name, &*query.sql))
            .collect();
        assert_eq!(pairs, [("one", "SELECT 1"), ("two", "SELECT '--;'")]);
    }

    #[test]
    fn errors_name_the_line() {
        for (contents, expected) in [
            ("SELECT 1;", "line 1: expected a single-line query"),
            (
                "-- Not a name.\nSELECT 1;",
                "line 2: expected a single-line query",
            ),
            (
                "-- a\nSELECT 1\nFROM t;",
                "line 3: expected a single-line query",
            ),
            (
                "-- a\nSELECT 1;\n-- a\nSELECT 2;",
                "line 4: duplicate query name `a`",
            ),
            ("-- a\n\n", "no queries"),
        ] {
            let error = parse_queries(contents).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
