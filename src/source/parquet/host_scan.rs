//! Builds the scans that decode row groups with DataFusion's reader instead of on the device.
//!
//! They return every row that the device would: they use the same footers and the same pruning
//! predicate, and never replace a column by a constant taken from file statistics.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use datafusion::common::Statistics;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::FileScanConfigBuilder;
use datafusion::datasource::physical_plan::parquet::{
    DefaultParquetFileReaderFactory, ParquetAccessPlan,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;

use super::reader_factory::{FooterReaderFactory, ReaderInput};
use super::{FileSource, ParquetFiles, ScanFile, create_unprojected_source};
use crate::plan_util::PlanRef;

impl ParquetFiles {
    /// Each file that contains some of `row_groups`, with a plan that reads only those.
    fn create_access_plans(
        &self,
        row_groups: Range<usize>,
    ) -> impl Iterator<Item = (&ScanFile, ParquetAccessPlan)> {
        self.row_groups[row_groups]
            .chunk_by(|a, b| a.file_index == b.file_index)
            .map(|file_row_groups| {
                let file = &self.files[file_row_groups[0].file_index];
                let mut plan = ParquetAccessPlan::new_none(file.footer.metadata.num_row_groups());
                file_row_groups
                    .iter()
                    .for_each(|row_group| plan.scan(row_group.index));
                (file, plan)
            })
    }

    /// Scans the row groups starting at `first_row_group`, each in the partition that the plan
    /// assigned it to.
    pub fn create_host_scan(&self, first_row_group: usize) -> PlanRef {
        let row_groups = first_row_group..self.row_groups.len();
        let mut source = self.source.clone();
        if let Some(predicate) = source.filter() {
            source = source.with_predicate(self.weaken_predicate(&predicate));
        }
        // Even without a predicate: DataFusion's own scan locates pages by the offset index, which
        // decides its result for a page with a corrupt header.
        let unpruned = self.prune_row_groups(row_groups.clone().collect());
        let indexed_paths: HashSet<_> = unpruned
            .iter()
            .map(|index| self.get_row_group_path(*index))
            .collect();
        let (mut inputs, mut access_plans) = (HashMap::new(), HashMap::new());
        for (file, access_plan) in self.create_access_plans(row_groups) {
            let path = file.partitioned_file.path();
            let input = create_reader_input(file, indexed_paths.contains(path));
            inputs.insert(path.clone(), input);
            access_plans.insert(path, access_plan);
        }
        let factory = FooterReaderFactory {
            inputs,
            unverified_factory: Some(DefaultParquetFileReaderFactory::new(self.store.clone())),
        };
        let mut config = self.config.clone();
        config.file_source = Arc::new(source.with_parquet_file_reader_factory(Arc::new(factory)));
        for partition in &mut config.file_groups {
            let restrict_to_access_plan = |file: &PartitionedFile| {
                Some(restrict_file(file, access_plans.get(file.path())?.clone()))
            };
            *partition = partition
                .iter()
                .filter_map(restrict_to_access_plan)
                .collect();
        }
        DataSourceExec::from_data_source(config)
    }

    /// Scans every row of one column of `row_groups`, in order and in one partition. The scan
    /// fails if a file's version has changed, so its output may be cached.
    pub(super) fn create_column_scan(
        &self,
        row_groups: Range<usize>,
        column: usize,
    ) -> Result<PlanRef> {
        let (mut inputs, mut files) = (HashMap::new(), Vec::new());
        for (file, access_plan) in self.create_access_plans(row_groups) {
            inputs.insert(
                file.partitioned_file.path().clone(),
                create_reader_input(file, false),
            );
            files.push(restrict_file(&file.partitioned_file, access_plan));
        }
        let factory = FooterReaderFactory {
            inputs,
            unverified_factory: None,
        };
        let source = create_unprojected_source(&self.source)
            .with_parquet_file_reader_factory(Arc::new(factory));
        let config =
            FileScanConfigBuilder::new(self.config.object_store_url.clone(), Arc::new(source))
                .with_file_group(files.into_iter().collect())
                .with_preserve_order(true)
                .with_projection_indices(Some(vec![self.columns[column]]))?;
        Ok(DataSourceExec::from_data_source(config.build()))
    }
}

fn create_reader_input(file: &ScanFile, loads_page_index: bool) -> ReaderInput {
    ReaderInput {
        file: file.versioned_file.clone(),
        footer: file.footer.clone(),
        loads_page_index,
    }
}

/// `file` with `access_plan`, and with inexact statistics, from which DataFusion neither prunes
/// the file nor infers constants. They may be of an older version, and they ignore NaN and row
/// groups without bounds. They are not removed, because the scan's ordering is validated by them.
fn restrict_file(file: &PartitionedFile, access_plan: ParquetAccessPlan) -> PartitionedFile {
    let mut file = file.clone().with_extension(access_plan);
    file.statistics = (file.statistics.as_deref())
        .map(|statistics| Arc::new(Statistics::clone(statistics).to_inexact()));
    file
}
