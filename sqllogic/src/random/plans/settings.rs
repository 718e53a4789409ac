//! Session settings that change the physical plan or its execution, but not the result.

use super::Mode;
use crate::random::rng::QueryRng;

/// Groups of settings with values other than their defaults, each with the percentage of plans
/// that use it.
type OptionalSettings = [(usize, &'static [(&'static str, &'static str)])];

#[rustfmt::skip]
const COMMON_SETTINGS: &OptionalSettings = &[
    (30, &[
        ("datafusion.optimizer.hash_join_single_partition_threshold", "0"),
        ("datafusion.optimizer.hash_join_single_partition_threshold_rows", "0"),
    ]),
    (15, &[("datafusion.optimizer.prefer_hash_join", "false")]),
    (20, &[("datafusion.optimizer.prefer_existing_sort", "true")]),
    (10, &[("datafusion.optimizer.prefer_existing_union", "true")]),
    (20, &[("datafusion.optimizer.repartition_file_min_size", "1024")]),
    (15, &[("datafusion.optimizer.preserve_file_partitions", "1")]),
    (8, &[("datafusion.optimizer.repartition_aggregations", "false")]),
    (8, &[("datafusion.optimizer.repartition_joins", "false")]),
    (8, &[("datafusion.optimizer.repartition_windows", "false")]),
    (8, &[("datafusion.optimizer.repartition_sorts", "false")]),
    (8, &[("datafusion.optimizer.enable_round_robin_repartition", "false")]),
    (8, &[("datafusion.optimizer.enable_dynamic_filter_pushdown", "false")]),
    (8, &[("datafusion.optimizer.enable_physical_uncorrelated_scalar_subquery", "false")]),
    (8, &[("datafusion.optimizer.filter_null_join_keys", "true")]),
    (8, &[("datafusion.optimizer.join_reordering", "false")]),
    (8, &[("datafusion.execution.split_file_groups_by_statistics", "true")]),
    (8, &[("datafusion.execution.parquet.pushdown_filters", "true")]),
    (5, &[("datafusion.execution.hash_join_buffering_capacity", "65536")]),
    (8, &[
        ("datafusion.execution.skip_partial_aggregation_probe_rows_threshold", "10"),
        ("datafusion.execution.skip_partial_aggregation_probe_ratio_threshold", "0.1"),
    ]),
];

const CLUSTER_SETTINGS: &OptionalSettings = &[
    (25, &[("distributed.broadcast_joins", "false")]),
    (15, &[("distributed.children_isolator_unions", "false")]),
    (15, &[("distributed.partial_reduce", "true")]),
    (15, &[("distributed.max_tasks_per_stage", "2")]),
];

/// `peak_row_count` is the estimated size of the plan's largest intermediate result.
pub fn generate_settings(
    rng: &mut QueryRng,
    mode: Mode,
    peak_row_count: usize,
) -> Vec<(&'static str, String)> {
    let partition_counts: &[usize] = match mode {
        Mode::Local | Mode::Spill => &[1, 2, 3, 4, 4, 7],
        Mode::Cluster => &[2, 2, 3],
    };
    let partition_count = rng.choose_literal(partition_counts).to_string();
    let mut settings = vec![
        ("datafusion.execution.target_partitions", partition_count),
        ("gpu.cache", rng.choose_literal(&[true, false]).to_string()),
    ];
    for (key, percent) in [
        ("gpu.chunk_rows", 40),
        ("datafusion.execution.batch_size", 30),
    ] {
        let row_count = peak_row_count / rng.choose_literal(&[3, 7, 19]) + 3;
        if rng.sample_literal(100) < percent {
            settings.push((key, row_count.to_string()));
        }
    }
    let mut optional = COMMON_SETTINGS.to_vec();
    match mode {
        Mode::Local => {}
        Mode::Spill => settings.push((
            "gpu.memory_limit",
            rng.choose_literal(&["1M", "2M", "3M"]).into(),
        )),
        Mode::Cluster => {
            // A low threshold makes the planner distribute scans of small files.
            let key = "distributed.file_scan_config_bytes_per_partition";
            settings.push((key, "512".into()));
            optional.extend(CLUSTER_SETTINGS);
        }
    }
    for (percent, group) in optional {
        if rng.sample_literal(100) < percent {
            settings.extend(group.iter().map(|(key, value)| (*key, value.to_string())));
        }
    }
    settings
}
