//! Queries over three worker processes on loopback, compared with the baseline.

mod checks;
mod fidelity;
mod fixture;
mod forwarder;
mod in_process;
mod lifetime;
mod loopback;
mod metrics;
mod process;
mod security;

use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;

use crate::harness::{Harness, TestReport, TestResult, ensure};
use fixture::{Dataset, WORKER_COUNT, start_cluster};
pub(crate) use loopback::{LoopbackCluster, is_distributed};
pub(crate) use metrics::WorkerMetrics;

#[derive(Debug, clap::Args)]
pub struct Cluster {
    /// The datafusion-cuda program that the workers run [default: the one beside this program]
    #[arg(long)]
    shell: Option<PathBuf>,
    /// The scale factor of the TPC-H tables
    #[arg(long, default_value_t = 0.01)]
    scale: f64,
    /// Run only the checks and TPC-H queries with these names, such as q3
    names: Vec<String>,
}

fn report_outcome<T>(test_report: &TestReport, name: &str, outcome: TestResult<T>) {
    if outcome.is_ok() {
        println!("ok {name}");
    }
    test_report.record_outcome(name, outcome);
}

impl Cluster {
    pub async fn run_checks(&self, harness: &Harness, test_report: &TestReport) -> TestResult {
        ensure!(
            (0.01..=10.0).contains(&self.scale),
            "--scale must be from 0.01 to 10"
        );
        let shell = self.shell.clone().map_or_else(process::find_shell, Ok)?;
        let dataset = Arc::new(Dataset::generate_tpch(shell, &harness.device, self.scale).await?);
        self.run_tpch_queries(&dataset, harness, test_report)
            .await?;

        macro_rules! list_checks {
            ($($module:ident::$name:ident,)*) => {
                [$((stringify!($name), $module::$name(Arc::clone(&dataset)).boxed()),)*]
            };
        }
        let checks = list_checks![
            checks::row_groups_stay_resident,
            checks::auto_mode_selects_the_gpu,
            checks::worker_without_gpu_runs_on_cpu,
            checks::query_variants_match_baseline,
            checks::settings_reach_the_workers,
            checks::killed_worker_fails_the_query,
            checks::dropped_query_stops_the_workers,
            checks::shell_runs_as_coordinator,
            fidelity::csv_values_are_not_split,
            fidelity::declared_partitioning_is_kept,
            fidelity::lossy_plans_run_locally,
            fidelity::unions_of_mixed_nullability_run_on_workers,
            fidelity::deep_plans_run_on_workers,
            fidelity::customized_scans_run_locally,
            fidelity::user_functions_are_not_replaced_by_built_ins,
            fidelity::workers_read_only_registered_stores,
            lifetime::waiting_tasks_are_refreshed,
            lifetime::replaced_file_is_read_again,
            security::workers_require_the_token,
            security::credentials_are_not_sent_to_another_listener,
            security::wildcard_workers_run_behind_port_forwarding,
            security::tls_verifies_the_workers,
            security::shell_uses_tls,
        ];
        for (name, check) in checks
            .into_iter()
            .filter(|(name, _)| self.is_selected(name))
        {
            report_outcome(test_report, name, harness.spawn_with_timeout(check).await);
        }
        Ok(())
    }

    fn is_selected(&self, name: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|selected| selected == name)
    }

    async fn run_tpch_queries(
        &self,
        dataset: &Dataset,
        harness: &Harness,
        test_report: &TestReport,
    ) -> TestResult {
        let (_cluster, sessions) = start_cluster(dataset, WORKER_COUNT).await?;
        let sessions = Arc::new(sessions);
        for (name, sql) in dataset
            .queries
            .iter()
            .filter(|(name, _)| self.is_selected(name))
        {
            let (sessions, sql) = (Arc::clone(&sessions), sql.clone());
            let check = async move {
                let metrics = sessions.verify_query(&sql).await?;
                let (kernel_counts, fallback_counts) = (
                    metrics.get_worker_counts("kernels_launched"),
                    metrics.get_worker_counts("redos"),
                );
                let has_run_on_gpu = metrics.is_nonzero_on(WORKER_COUNT, "kernels_launched");
                ensure!(has_run_on_gpu, "the workers ran {kernel_counts:?} kernels");
                ensure!(
                    fallback_counts == [0; WORKER_COUNT],
                    "the workers had {fallback_counts:?} runtime fallbacks"
                );
                Ok(metrics)
            };
            let outcome = harness.spawn_with_timeout(check).await;
            for operator in outcome.iter().flat_map(WorkerMetrics::list_gpu_operators) {
                test_report.increment_counter(format!("TPC-H queries with {operator} on workers"));
            }
            report_outcome(test_report, name, outcome);
        }
        Ok(())
    }
}
