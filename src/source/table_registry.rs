//! Tracks which registered tables own which files, since a physical scan does not identify its
//! table.

use std::sync::{Arc, Weak};

use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::listing::{ListingTable, ListingTableUrl};
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::object_store::path::Path;
use parking_lot::Mutex;

use crate::runtime::GpuRuntime;

type WeakTable = Weak<dyn TableProvider>;

/// The registered file tables that queries have read, and their locations.
#[derive(Default)]
pub(super) struct TableRegistry(Mutex<Vec<(WeakTable, ListingTableUrl)>>);

/// The registered tables that contain a file. Dropping them all frees its resident columns.
pub(super) struct FileOwners {
    registry: Arc<TableRegistry>,
    store_url: ObjectStoreUrl,
    path: Path,
    /// The owners at the time of `find`.
    initial_tables: Vec<WeakTable>,
}

impl FileOwners {
    pub fn find(registry: &Arc<TableRegistry>, store_url: &ObjectStoreUrl, path: &Path) -> Self {
        Self {
            registry: registry.clone(),
            store_url: store_url.clone(),
            path: path.clone(),
            initial_tables: find_live_tables(registry, store_url, path),
        }
    }

    /// False for a file that never had an owner. Tables that any session has read since `find`
    /// count too.
    pub fn are_all_dropped(&self) -> bool {
        !self.initial_tables.is_empty()
            && (self.initial_tables.iter()).all(|table| table.strong_count() == 0)
            && find_live_tables(&self.registry, &self.store_url, &self.path).is_empty()
    }
}

fn find_live_tables(
    registry: &TableRegistry,
    store_url: &ObjectStoreUrl,
    path: &Path,
) -> Vec<WeakTable> {
    let tables = registry.0.lock();
    let owners = tables.iter().filter(|(table, url)| {
        table.strong_count() > 0
            && path.prefix_matches(url.prefix())
            && url.object_store() == *store_url
    });
    owners.map(|(table, _)| table.clone()).collect()
}

/// Records the registered file tables that `plan` reads.
pub(crate) fn register_file_tables(plan: &LogicalPlan, session: &dyn Session) -> Result<()> {
    let visit_node = |node: &LogicalPlan| {
        if let LogicalPlan::TableScan(scan) = node
            && let Ok(table) = source_as_provider(&scan.source)
        {
            register_file_table(scan, &table, session);
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(visit_node).map(drop)
}

fn register_file_table(scan: &TableScan, table: &Arc<dyn TableProvider>, session: &dyn Session) {
    let (Some(listing), Some(state)) = (
        table.downcast_ref::<ListingTable>(),
        session.as_any().downcast_ref::<SessionState>(),
    ) else {
        return;
    };
    // A table that is created for one query, as for `FROM 'file.parquet'`, does not own its files.
    if state
        .schema_for_ref(scan.table_name.clone())
        .is_ok_and(|schema| schema.table_exist(scan.table_name.table()))
    {
        let registry =
            GpuRuntime::from_config(session.config_options()).get_state::<TableRegistry>();
        let (mut tables, table) = (registry.0.lock(), Arc::downgrade(table));
        tables
            .retain(|(registered, _)| registered.strong_count() > 0 && !registered.ptr_eq(&table));
        tables.extend(
            listing
                .table_paths()
                .iter()
                .map(|url| (table.clone(), url.clone())),
        );
    }
}
