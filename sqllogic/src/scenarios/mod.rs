//! Named integration tests of the cache, placement, settings, faults and limits.
//!
//! After each scenario, no device memory may remain allocated, and another query must succeed.

mod baseline_bugs;
mod boundaries;
mod cache;
mod early_termination;
mod faults;
mod file_versions;
mod fixture;
mod functions;
mod limits;
mod memory_versions;
mod mock_store;
mod object_server;
mod parquet;
mod parquet_fixtures;
mod partial_aggregates;
mod placement;
mod results;
mod runtimes;
mod settings;
mod soak;
mod spill;
mod store_identity;
mod streams;

use futures::future::BoxFuture;

use self::fixture::Fixture;
pub use self::soak::Soak;
use crate::harness::{Harness, TestReport, TestResult};
use crate::trials::{DeviceAccess, TrialList};

struct Scenario {
    name: &'static str,
    access: DeviceAccess,
    function: for<'a> fn(&'a Fixture) -> BoxFuture<'a, TestResult>,
}

macro_rules! scenarios {
    ($($access:ident $module:ident::$function:ident,)*) => {
        &[$(Scenario {
            name: concat!(stringify!($module), "::", stringify!($function)),
            access: DeviceAccess::$access,
            function: |fixture| Box::pin($module::$function(fixture)),
        }),*]
    };
}

const SCENARIOS: &[Scenario] = scenarios![
    EmulatorOnly faults::each_allocation_fails_resident,
    EmulatorOnly faults::each_allocation_fails_streamed,
    EmulatorOnly faults::allocation_fails_over_a_stream,
    EmulatorOnly faults::another_process_occupies_device_memory,
    EmulatorOnly faults::compile_fails,
    EmulatorOnly faults::compile_times_out,
    EmulatorOnly faults::context_is_lost,
    Exclusive faults::memory_limit_of_64_mb,
    Shared faults::host_buffers_count_against_the_pool,
    Exclusive spill::joins_run_in_passes,
    Exclusive spill::aggregates_run_in_passes,
    Exclusive spill::wide_results_are_split_into_batches,
    Exclusive spill::sort_falls_back_to_the_cpu,
    Exclusive spill::spilled_rows_count_against_the_pool,
    Shared functions::only_udf_arguments_are_transferred,
    Shared functions::udf_receives_only_the_baseline_rows,
    Shared functions::udf_error_is_propagated,
    Exclusive functions::cancellation_stops_the_calls,
    Shared functions::volatile_udf_keeps_its_operator_on_the_cpu,
    Shared functions::udf_is_reported_as_a_fallback,
    Shared boundaries::cast_of_null_dictionary_entries_matches_baseline,
    Shared boundaries::page_index_prunes_a_large_row_group,
    Shared boundaries::not_in_does_not_prune_nulls,
    Shared boundaries::fallback_preserves_partitioning_and_order,
    Shared boundaries::cpu_join_preserves_build_side_order,
    Shared boundaries::fallback_resumes_between_resident_segments,
    EmulatorOnly results::auto_survives_context_loss_during_a_join_result,
    EmulatorOnly results::filter_survives_context_loss_during_its_result,
    Exclusive results::auto_falls_back_when_a_result_exceeds_its_buffer,
    Shared results::narrow_dictionaries_can_be_concatenated,
    Shared partial_aggregates::groups_without_values_merge_on_the_cpu,
    Shared early_termination::blocking_operators_stay_on_the_cpu,
    Shared early_termination::joins_stream_their_probe_side,
    Shared early_termination::rows_are_emitted_while_the_input_never_yields,
    Exclusive early_termination::repeated_queries_terminate_in_auto_mode,
    Shared limits::regex_with_exponential_dfa,
    Shared limits::case_of_5000_branches,
    Shared limits::in_list_of_100000_items,
    Shared limits::string_of_32_mb,
    Shared limits::large_expressions_run_on_the_gpu,
    Shared limits::names_and_literals_are_not_in_kernel_source,
    Shared cache::insert_update_delete,
    Shared cache::drop_and_create_again,
    Shared cache::file_overwritten_at_the_same_size,
    Shared cache::file_overwritten_immediately,
    Shared cache::files_added_and_removed,
    Shared cache::files_added_and_removed_behind_a_cached_listing,
    Shared cache::same_path_with_two_schemas,
    Shared cache::same_name_in_two_schemas,
    Exclusive cache::second_run_uploads_nothing,
    Exclusive cache::drop_frees_memory,
    Exclusive cache::drop_frees_columns_loaded_by_insert,
    Exclusive cache::pruned_lookup_loads_no_column,
    Exclusive cache::oversized_table_is_partially_resident,
    Exclusive cache::least_recently_used_column_is_evicted,
    Exclusive cache::changed_literals_reuse_kernels,
    Shared file_versions::local_file_replaced_with_equal_size_and_mtime,
    Shared file_versions::footer_replaced_with_equal_size_and_mtime,
    Shared file_versions::file_with_recent_ctime_is_not_cached,
    Shared file_versions::file_replaced_during_load_and_restored,
    Shared file_versions::local_file_behind_a_streaming_wrapper_is_not_cached,
    Shared file_versions::remote_file_without_a_version_is_not_cached,
    Shared file_versions::remote_file_is_cached_by_etag_or_version_id,
    Exclusive store_identity::equivalent_stores_share_columns,
    Exclusive store_identity::resident_query_sends_one_request_per_file,
    Exclusive store_identity::different_stores_under_one_url,
    Exclusive store_identity::store_replaced_at_the_same_address,
    Exclusive store_identity::resident_columns_require_read_access,
    Exclusive store_identity::gpu_cache_omits_url_credentials,
    Exclusive store_identity::last_drop_table_frees_shared_columns,
    Shared memory_versions::memory_mapped_file_is_not_cached,
    Shared memory_versions::buffer_mutated_after_drop_table,
    Shared memory_versions::snapshot_after_insert_update_delete,
    Shared baseline_bugs::nan_under_a_join_filter,
    Shared baseline_bugs::nan_under_a_top_k_filter,
    Shared baseline_bugs::nan_under_a_comparison,
    Shared baseline_bugs::nan_in_an_otherwise_constant_column,
    Shared baseline_bugs::nan_as_a_bound,
    Shared baseline_bugs::nan_in_a_page_that_the_index_prunes,
    Shared baseline_bugs::negative_zero_and_a_bloom_filter,
    Shared baseline_bugs::row_group_without_string_bounds,
    Shared baseline_bugs::deprecated_bounds_of_unsigned_values,
    Shared baseline_bugs::missing_null_count,
    Shared baseline_bugs::decimal_with_a_smaller_scale_in_the_table,
    Shared baseline_bugs::timestamp_with_another_unit_or_zone_in_the_table,
    Shared baseline_bugs::float_with_less_precision_in_the_table,
    Shared baseline_bugs::expression_that_does_not_preserve_order,
    Shared baseline_bugs::date_trunc_of_a_constant_column,
    Shared baseline_bugs::not_in_over_a_null_dictionary_entry,
    Shared baseline_bugs::grouped_min_and_max_of_nan_and_zeros,
    Shared baseline_bugs::reliable_statistics_still_prune,
    Shared parquet::encodings_and_codecs,
    Shared parquet::host_decoded_columns_are_merged_into_the_chunk,
    Shared parquet::thousands_of_small_files,
    Shared parquet::one_huge_row_group,
    Shared parquet::partitions_with_a_missing_column,
    Shared parquet::store_without_local_files,
    Shared parquet::statistics_prune_row_groups,
    Shared parquet::join_prunes_a_scan_that_started_early,
    Shared parquet::fallback_resumes_after_partial_output,
    Shared parquet::corruption_error_names_the_file,
    Shared parquet::mutated_pages,
    Shared placement::tiny_query_stays_on_the_cpu,
    Exclusive placement::repeated_query_is_warmed_up_in_the_background,
    Shared placement::mode_off_produces_the_baseline_plan,
    Exclusive runtimes::runtimes_share_no_history,
    Shared settings::valid_and_invalid_values,
    Shared settings::explain_reports_reasons,
    Shared settings::explain_does_not_modify_tables,
    Shared settings::devices_lists_the_device,
    Shared settings::missing_device_falls_back_to_the_cpu,
    Shared settings::fallback_error_names_every_reason,
    Shared settings::fallback_error_preserves_query_errors,
    Shared settings::explain_analyze_shows_metrics,
    Exclusive streams::dropped_mid_query,
    Exclusive streams::dropped_while_waiting_for_input,
    Exclusive streams::limit_over_huge_input,
    Exclusive streams::limit_over_unbounded_input,
    Exclusive streams::limit_over_infinite_recursion,
    Exclusive streams::failing_child,
    Shared streams::plan_executed_twice,
    Shared streams::recursive_cte,
    Shared streams::prepared_statement,
    Shared streams::cpu_join_below_gpu_operator,
    Shared streams::cpu_join_above_gpu_operator,
    Shared streams::gpu_join_prunes_its_probe_scan,
    Shared streams::merge_above_gpu_operator,
    Shared streams::single_threaded_runtime,
    Exclusive soak::concurrent_clients_match_baseline,
];

/// The arguments of `scenarios`.
#[derive(Debug, Default, clap::Args)]
pub struct Scenarios {
    /// Run only the scenarios whose names contain one of these substrings
    filters: Vec<String>,
}

impl Scenarios {
    pub async fn run_scenarios(&self, harness: &Harness, test_report: &TestReport) -> TestResult {
        let mut trials = TrialList::new(harness);
        self.add_trials(&mut trials, harness);
        trials.run_all(test_report).await
    }

    /// Adds the trial `MODULE::FUNCTION` for each scenario that matches `filters`.
    pub fn add_trials(&self, trials: &mut TrialList, harness: &Harness) {
        for scenario in SCENARIOS {
            if self.matches_filters(scenario.name) {
                let check = scenario.run_with_timeout(harness.clone());
                trials.add_trial(scenario.name, scenario.access, check);
            }
        }
    }

    fn matches_filters(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }
}

impl Scenario {
    /// Runs the scenario on a new fixture. On the emulator, each scenario has a private device.
    async fn run_with_timeout(&'static self, harness: Harness) -> TestResult {
        let mut device = harness.device.clone();
        if harness.is_emulated() {
            device = format!("emulator:{}", self.name.replace("::", "_"));
        }
        let is_exclusive = harness.is_emulated() || self.access == DeviceAccess::Exclusive;
        let task = harness.spawn_with_timeout(async move {
            let fixture = Fixture::new(&device).await?;
            if is_exclusive {
                fixture.gpu.clear_cache();
            }
            (self.function)(&fixture).await?;
            fixture.check_postconditions(is_exclusive).await
        });
        task.await
    }
}
