//! Reads a query's large memory tables through snapshots, which are cached between queries.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::{MemTable, TableType, provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan};
use parking_lot::Mutex;

use crate::plan_util::PlanRef;
use crate::plan_util::snapshot::Snapshot;
use crate::plan_util::snapshot_source::SnapshotSource;
use crate::runtime::GpuRuntime;

/// Below this batch count, DataFusion's own scan is planned as fast.
const MIN_BATCH_COUNT: usize = 32;
/// The idle time after which a snapshot is evicted, since it retains rows that the table may have
/// deleted.
const SNAPSHOT_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

/// The latest snapshot of each memory table, and when it was last used.
#[derive(Default)]
struct SnapshotCache {
    entries: Mutex<Vec<(Arc<Snapshot>, Instant)>>,
    /// Whether the thread that sweeps `entries` is running. Changed only under their lock.
    is_sweeping: AtomicBool,
}

fn sweep_snapshots(cache: &SnapshotCache) {
    let is_live = |snapshot: &Snapshot, last_used: &Instant| {
        snapshot
            .table
            .as_ref()
            .is_some_and(|table| table.strong_count() > 0)
            && last_used.elapsed() < SNAPSHOT_IDLE_TIMEOUT
    };
    // Dropped after the lock is released, since deallocation can be slow.
    let _evicted: Vec<_> = cache
        .entries
        .lock()
        .extract_if(.., |(snapshot, last_used)| !is_live(snapshot, last_used))
        .collect();
}

fn sweep_until_empty(cache: &SnapshotCache) {
    loop {
        thread::sleep(SWEEP_INTERVAL);
        sweep_snapshots(cache);
        let snapshots = cache.entries.lock();
        if snapshots.is_empty() {
            return cache.is_sweeping.store(false, Relaxed);
        }
    }
}

/// Rewrites `plan` to read its large memory tables through snapshots; `None` if it has none.
pub(crate) fn rewrite_with_snapshots(
    plan: &LogicalPlan,
    runtime: &GpuRuntime,
) -> Result<Option<LogicalPlan>> {
    sweep_snapshots(&runtime.get_state());
    let mut has_large_table = false;
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Ok(table) = source_as_provider(&scan.source)
        {
            has_large_table |= is_large_memory_table(&table);
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let rewrite_node = |node| match node {
        LogicalPlan::TableScan(mut scan) => {
            let table = source_as_provider(&scan.source)
                .ok()
                .filter(is_large_memory_table);
            let is_changed = table
                .map(|table| scan.source = provider_as_source(Arc::new(SnapshotTable(table))))
                .is_some();
            Ok(Transformed::new_transformed(
                LogicalPlan::TableScan(scan),
                is_changed,
            ))
        }
        other => Ok(Transformed::no(other)),
    };
    has_large_table
        .then(|| {
            Ok(plan
                .clone()
                .transform_up_with_subqueries(rewrite_node)?
                .data)
        })
        .transpose()
}

fn is_large_memory_table(table: &Arc<dyn TableProvider>) -> bool {
    table.downcast_ref::<MemTable>().is_some_and(|table| {
        let batch_count: usize = table
            .batches
            .iter()
            .filter_map(|partition| Some(partition.try_read().ok()?.len()))
            .sum();
        batch_count >= MIN_BATCH_COUNT && table.sort_order.lock().is_empty()
    })
}

/// A memory table, scanned through its snapshot.
#[derive(Debug)]
struct SnapshotTable(Arc<dyn TableProvider>);

impl SnapshotTable {
    fn get_or_create_snapshot(
        &self,
        cache: &Arc<SnapshotCache>,
        partitions: &[&[RecordBatch]],
        columns: &[usize],
    ) -> Arc<Snapshot> {
        let table = Arc::downgrade(&self.0);
        let belongs_to_table = |snapshot: &Snapshot| {
            snapshot
                .table
                .as_ref()
                .is_some_and(|snapshot_table| snapshot_table.ptr_eq(&table))
        };
        let latest = cache
            .entries
            .lock()
            .iter()
            .map(|(snapshot, _)| snapshot)
            .find(|snapshot| belongs_to_table(snapshot))
            .cloned();
        let current = latest.filter(|snapshot| snapshot.is_current(partitions, columns));
        let snapshot = current.unwrap_or_else(|| {
            Arc::new(Snapshot::new(
                self.schema(),
                partitions,
                Some(table.clone()),
            ))
        });
        let mut snapshots = cache.entries.lock();
        snapshots.retain(|(snapshot, _)| !belongs_to_table(snapshot));
        snapshots.push((snapshot.clone(), Instant::now()));
        if !cache.is_sweeping.swap(true, Relaxed) {
            let cache = cache.clone();
            // Without the thread, snapshots are still swept whenever a query is planned.
            let _ = thread::Builder::new()
                .name("gpu-snapshots".into())
                .spawn(move || sweep_until_empty(&cache));
        }
        snapshot
    }
}

#[async_trait]
impl TableProvider for SnapshotTable {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn table_type(&self) -> TableType {
        self.0.table_type()
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<PlanRef> {
        let mut partition_guards = Vec::new();
        for partition in self
            .0
            .downcast_ref::<MemTable>()
            .into_iter()
            .flat_map(|table| &table.batches)
        {
            partition_guards.push(partition.read().await);
        }
        let columns = projection
            .cloned()
            .unwrap_or_else(|| (0..self.schema().fields().len()).collect());
        let snapshot = self.get_or_create_snapshot(
            &GpuRuntime::from_config(session.config_options()).get_state(),
            &partition_guards
                .iter()
                .map(|batches| &batches[..])
                .collect::<Vec<_>>(),
            &columns,
        );
        Ok(DataSourceExec::from_data_source(SnapshotSource::new(
            snapshot, columns,
        )?))
    }
}
