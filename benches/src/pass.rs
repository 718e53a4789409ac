//! One pass through the suites over one source: in the Rust API, then in the other interfaces.

use crate::data::{PreparedDataset, Storage};
use crate::external::Client;
use crate::options::{Interface, Options, Source};
use crate::record::Record;
use crate::result_table::ResultTable;
use crate::results::Report;
use crate::runner::BenchmarkRunner;
use crate::suite::{Query, Suite};
use crate::{Result, progress};

pub struct Pass<'a> {
    pub source: Source,
    pub storage: Storage,
    /// The `--then` statement, if this pass runs after it.
    pub after_statement: Option<&'a str>,
}

/// A suite's queries, each with its Rust API record.
type SuiteRecords<'a> = (&'a Suite, Vec<(Query, Record)>);

impl Pass<'_> {
    pub fn run_suites(
        &self,
        runner: &mut BenchmarkRunner,
        suites: &[&Suite],
        report: &mut Report,
    ) -> Result<()> {
        let suite_records = self.run_in_rust(runner, suites, report)?;
        if self.source != Source::Cold {
            for &interface in &runner.options.interface {
                self.repeat_in_interface(
                    interface,
                    &suite_records,
                    runner.data,
                    runner.options,
                    report,
                )?;
            }
        }
        Ok(())
    }

    fn run_in_rust<'s>(
        &self,
        runner: &mut BenchmarkRunner,
        suites: &[&'s Suite],
        report: &mut Report,
    ) -> Result<Vec<SuiteRecords<'s>>> {
        let (scale, options) = (runner.data.scale, runner.options);
        let sessions = runner.create_sessions(self.source, self.storage)?;
        if let Some(statement) = self.after_statement {
            println!("\nAfter {statement}:");
            sessions.execute_in_plugin(statement)?;
        }
        if self.source == Source::Cold {
            // Baselines between the plugin's runs would give its background work untimed CPU time.
            let queries: Vec<_> = (suites
                .iter()
                .flat_map(|suite| suite.list_queries(scale, options)))
            .collect();
            for query in progress::track_items("Baselines".into(), &queries, |query| &query.name) {
                runner.measure_baselines(&sessions, query);
            }
        }
        let mut suite_records = Vec::new();
        for &suite in suites {
            let mut table = ResultTable::start_rust_table(suite, scale, self.source, options);
            let (queries, mut records) = (suite.list_queries(scale, options), Vec::new());
            for query in progress::track_items("Running".into(), &queries, |query| &query.name) {
                let record = Record {
                    after_statement: self.after_statement.map(str::to_owned),
                    ..runner.measure_query(&sessions, suite, query)
                };
                table.add_row(&record);
                report.add_record(record.clone())?;
                records.push((query.clone(), record));
            }
            table.print_totals();
            suite_records.push((suite, records));
        }
        sessions.free_gpu();
        Ok(suite_records)
    }

    /// If client setup fails, its queries fail, but subsequent passes still run.
    fn repeat_in_interface(
        &self,
        interface: Interface,
        suite_records: &[SuiteRecords],
        data: &PreparedDataset,
        options: &Options,
        report: &mut Report,
    ) -> Result<()> {
        let mut client = Client::spawn(interface, options)
            .and_then(|client| client.prepare_session(self, data, options));
        for (suite, records) in suite_records {
            let mut table =
                ResultTable::start_interface_table(suite, data.scale, self.source, interface);
            let passed: Vec<_> = records
                .iter()
                .filter(|(_, record)| record.error.is_none())
                .collect();
            for (query, rust_record) in
                progress::track_items("Running".into(), &passed, |item| &item.0.name)
            {
                let mut record = rust_record.to_interface_record(interface);
                let result = match &mut client {
                    Ok(client) => client.time_query(&mut record, query, options),
                    Err(error) => Err(error.to_string().into()),
                };
                if let Err(error) = result {
                    record.error = Some(error.to_string());
                }
                table.add_row(&record);
                report.add_record(record)?;
            }
            table.print_totals();
        }
        Ok(())
    }
}
