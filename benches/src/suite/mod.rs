//! Named lists of queries.

mod parameters;
mod query_file;
mod reference_result;
pub mod tpch;

use std::fs;
use std::path::Path;

use datafusion::sql::parser::DFParser;
use datafusion::sql::resolve::resolve_table_references;

use crate::Result;
use crate::data::Dataset;
use crate::options::Options;
use reference_result::ReferenceResult;

const BUNDLED_SUITES: [(&str, Dataset, &str); 5] = [
    (
        "predicates",
        Dataset::Tpch,
        include_str!("../../queries/predicates.sql"),
    ),
    (
        "untuned",
        Dataset::Tpch,
        include_str!("../../queries/untuned.sql"),
    ),
    (
        "text",
        Dataset::Text,
        include_str!("../../queries/text.sql"),
    ),
    (
        "logs",
        Dataset::Logs,
        include_str!("../../queries/logs.sql"),
    ),
    (
        "logs_untuned",
        Dataset::Logs,
        include_str!("../../queries/logs_untuned.sql"),
    ),
];

#[derive(Debug, Clone)]
pub struct Query {
    pub name: String,
    pub sql: String,
    pub reference_result: Option<ReferenceResult>,
}

impl Query {
    /// Returns the data set of the first table that the query references.
    fn infer_dataset(&self) -> Option<Dataset> {
        let statement = DFParser::parse_sql(&self.sql).ok()?.pop_front()?;
        let (tables, _) = resolve_table_references(&statement, true).ok()?;
        Some(Dataset::from_table_name(tables.first()?.table()))
    }
}

pub struct Suite {
    pub name: String,
    pub dataset: Dataset,
    /// `None` for TPC-H, whose SQL depends on the scale and the seed.
    file_queries: Option<Vec<Query>>,
}

impl Suite {
    /// Loads the suites of `--suite` that have at least one query matching `--query`.
    pub fn load_selected(options: &Options) -> Result<Vec<Self>> {
        let suites = options.suite.iter().map(|name| Self::load_by_name(name));
        let mut suites = suites.collect::<Result<Vec<_>>>()?;
        let queries: Vec<_> = suites
            .iter()
            .flat_map(|suite| suite.list_queries(1.0, options))
            .collect();
        for name in &options.query {
            if !queries.iter().any(|query| query.name == *name) {
                return Err(format!("no query `{name}` in {}", options.suite.join(", ")).into());
            }
        }
        suites.retain(|suite| !suite.list_queries(1.0, options).is_empty());
        Ok(suites)
    }

    fn load_by_name(name: &str) -> Result<Self> {
        let (dataset, contents) = match BUNDLED_SUITES.iter().find(|(stem, ..)| *stem == name) {
            Some(&(_, dataset, contents)) => (Some(dataset), Some(contents.to_owned())),
            None if name == "tpch" => (None, None),
            None => {
                let contents = fs::read_to_string(name).map_err(|error| {
                    let bundled = BUNDLED_SUITES.map(|(stem, ..)| stem).join(", ");
                    format!("`{name}` is not tpch, {bundled} or a readable file: {error}")
                })?;
                (None, Some(contents))
            }
        };
        let queries = contents
            .as_deref()
            .map(query_file::parse_queries)
            .transpose();
        let file_queries = queries.map_err(|error| format!("{name}: {error}"))?;
        let infer_dataset = || file_queries.iter().flatten().find_map(Query::infer_dataset);
        Ok(Self {
            name: Path::new(name)
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            dataset: dataset.or_else(infer_dataset).unwrap_or(Dataset::Tpch),
            file_queries,
        })
    }

    /// Returns the queries that match `--query`.
    pub fn list_queries(&self, scale: f64, options: &Options) -> Vec<Query> {
        let mut queries = (self.file_queries.clone())
            .unwrap_or_else(|| tpch::generate_queries(scale, options.seed, options.scatter));
        queries.retain(|query| options.query.is_empty() || options.query.contains(&query.name));
        queries
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use clap::Parser;
    use datafusion::datasource::empty::EmptyTable;
    use datafusion::prelude::SessionContext;

    use super::*;

    fn parse_options(arguments: &str) -> Options {
        Options::parse_from(format!("bench {arguments}").split_whitespace())
    }

    #[tokio::test]
    async fn every_bundled_query_plans() {
        for arguments in [
            "--suite tpch,predicates,untuned,text,logs,logs_untuned",
            "--suite tpch --seed 7",
        ] {
            let options = parse_options(arguments);
            for suite in Suite::load_selected(&options).unwrap() {
                let context = SessionContext::new();
                for table in suite.dataset.create_tables(1.0).unwrap() {
                    let empty = Arc::new(EmptyTable::new(table.schema));
                    context.register_table(table.name, empty).unwrap();
                }
                for query in suite.list_queries(1.0, &options) {
                    let error = context.sql(&query.sql).await.err();
                    assert!(error.is_none(), "{}: {error:?}", query.name);
                }
            }
        }
    }

    #[test]
    fn dataset_is_inferred_from_table_references() {
        for (file, dataset) in [("logs", Dataset::Logs), ("untuned", Dataset::Tpch)] {
            let path = format!("{}/queries/{file}.sql", env!("CARGO_MANIFEST_DIR"));
            assert_eq!(Suite::load_by_name(&path).unwrap().dataset, dataset);
        }
    }

    #[test]
    fn query_filter_matches_exact_names_and_rejects_unknown_names() {
        let options = parse_options("--suite tpch,text --query q1");
        let suites = Suite::load_selected(&options).unwrap();
        assert_eq!(suites.len(), 1);
        assert_eq!(suites[0].list_queries(1.0, &options).len(), 1);
        let error = Suite::load_selected(&parse_options("--query q23"))
            .err()
            .unwrap();
        assert_eq!(error.to_string(), "no query `q23` in tpch");
    }
}
