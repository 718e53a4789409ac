//! Checks the options of file scans that neither serialization nor the FFI exposes: the object
//! store, and a CSV file's compression and line terminator.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::common::not_impl_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionConfig;
use datafusion_cuda::nodes;
use futures::TryStreamExt;

use crate::PlanRef;
use crate::foreign_library::ForeignLibrary;
use crate::runtime::{get_runtime, run_blocking};

/// The magic numbers of gzip, bzip2, xz and Zstandard.
const COMPRESSION_MAGIC_NUMBERS: [&[u8]; 4] =
    [b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"];

/// The session state that affects file scans but is not visible in their plans.
#[derive(Debug, Default)]
pub struct SessionOverrides {
    /// `file://` is served by a store other than the default one.
    pub has_custom_file_store: AtomicBool,
    /// Some CSV table has a custom line terminator.
    pub has_custom_terminator: AtomicBool,
}

fn get_file_scan(node: &PlanRef) -> Option<&FileScanConfig> {
    let source = node.downcast_ref::<DataSourceExec>()?.data_source();
    source.downcast_ref()
}

fn is_csv(files: &FileScanConfig) -> bool {
    files.file_source.file_type() == "csv"
}

/// Fails unless every file scan of `copy` reads local, uncompressed files with default terminators,
/// as far as `overrides` and the files' first bytes show.
pub fn check_file_scans(copy: &PlanRef, overrides: &SessionOverrides) -> Result<()> {
    for files in nodes(copy).filter_map(get_file_scan) {
        let url = &files.object_store_url;
        if *url != ObjectStoreUrl::local_filesystem()
            || overrides.has_custom_file_store.load(Relaxed)
        {
            return not_impl_err!("DataSourceExec reads from the unsupported object store {url}");
        }
        if is_csv(files) && overrides.has_custom_terminator.load(Relaxed) {
            return not_impl_err!("a CSV table of the session has a custom line terminator");
        }
        if is_csv(files) && is_compressed(files)? {
            return not_impl_err!("DataSourceExec reads compressed CSV files");
        }
    }
    Ok(())
}

fn is_compressed(files: &FileScanConfig) -> Result<bool> {
    let mut all_files = files.file_groups.iter().flat_map(|group| group.iter());
    let mut prefix = Vec::new();
    if let Some(file) = all_files.find(|file| file.object_meta.size > 0) {
        let path = Path::new("/").join(file.path().as_ref());
        File::open(path)?.take(8).read_to_end(&mut prefix)?;
    }
    Ok((COMPRESSION_MAGIC_NUMBERS.iter()).any(|magic| prefix.starts_with(magic)))
}

/// Fails unless each CSV scan of `copy` starts with the same rows as that of `original`. This
/// covers tables that were defined in another session, which [`SessionOverrides`] does not record.
pub fn compare_csv_samples(
    original: &PlanRef,
    copy: &PlanRef,
    foreign_library: &ForeignLibrary,
) -> Result<()> {
    let is_leaf = |node: &&PlanRef| node.children().is_empty();
    let leaves = nodes(original)
        .filter(is_leaf)
        .zip(nodes(copy).filter(is_leaf));
    for (original, copy) in leaves {
        let Some(files) = get_file_scan(copy).filter(|files| is_csv(files)) else {
            continue;
        };
        copy.apply_expressions(&mut |expr| {
            if is_volatile(expr) {
                return not_impl_err!("a CSV scan computes the volatile expression {expr}");
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        let config = SessionConfig::new().with_batch_size(foreign_library.sample_row_count);
        let context = Arc::new(TaskContext::default().with_session_config(config));
        let _runtime_guard = get_runtime()?.enter();
        // A separate node, because executing one consumes its queue of files.
        let mut actual = DataSourceExec::from_data_source(files.clone()).execute(0, context)?;
        let mut expected = foreign_library.execute_for_sample(original)?;
        let is_same =
            run_blocking(async move { Ok(expected.try_next().await? == actual.try_next().await?) });
        if !is_same.unwrap_or(false) {
            return not_impl_err!(
                "serialization changes the first {} rows of a CSV scan",
                foreign_library.sample_row_count
            );
        }
    }
    Ok(())
}
