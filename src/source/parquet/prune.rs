//! Prunes row groups by their statistics, and estimates the selectivity of the page index, with
//! DataFusion's pruning predicate.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, UInt64Array};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};
use datafusion::datasource::physical_plan::parquet::{
    PagePruningAccessPlanFilter, ParquetAccessPlan, ParquetFileMetrics, RowGroupAccess,
    apply_file_schema_type_coercions,
};
use datafusion::error::Result;
use datafusion::parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use datafusion::parquet::file::metadata::RowGroupMetaData;
use datafusion::parquet::schema::types::SchemaDescriptor;
use datafusion::physical_expr::{PhysicalExpr, PhysicalExprSimplifier};
use datafusion::physical_expr_adapter::{
    DefaultPhysicalExprAdapterFactory, PhysicalExprAdapterFactory, replace_columns_with_literals,
};
use datafusion::physical_expr_common::physical_expr::{
    snapshot_generation, snapshot_physical_expr,
};
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;

use super::{FileSource, ParquetFiles, ScanFile};

/// A smaller row group has too few pages for their index to matter.
const MIN_INDEXED_ROWS: usize = 1 << 16;

impl ParquetFiles {
    /// Changes whenever a dynamic filter in the scan's predicate does.
    pub(super) fn get_predicate_generation(&self) -> u64 {
        self.source.filter().as_ref().map_or(0, snapshot_generation)
    }

    /// Returns the entries of `row_groups` that may match the current snapshot of the predicate.
    pub(super) fn prune_row_groups(&self, row_groups: Vec<usize>) -> Vec<usize> {
        let is_enabled = self.source.table_parquet_options().global.pruning;
        let predicate = self.source.filter().filter(|_| is_enabled);
        let Some(Ok(predicate)) = predicate.map(snapshot_physical_expr) else {
            return row_groups;
        };
        let predicate = self.weaken_predicate(&predicate);
        let have_same_schema = |a: &usize, b: &usize| {
            let [a, b] =
                [a, b].map(|row_group| &self.files[self.row_groups[*row_group].file_index]);
            std::ptr::eq(a, b)
                || a.partitioned_file.partition_values == b.partitioned_file.partition_values
                    && a.footer.schema == b.footer.schema
                    && a.footer.get_parquet_schema() == b.footer.get_parquet_schema()
        };
        let mut unpruned = Vec::new();
        for same_schema_groups in row_groups.chunk_by(have_same_schema) {
            match self.may_match(same_schema_groups, predicate.clone()) {
                Ok(match_flags) => unpruned.extend(
                    same_schema_groups
                        .iter()
                        .zip(match_flags)
                        .filter_map(|(index, may_match)| may_match.then_some(index)),
                ),
                Err(_) => unpruned.extend(same_schema_groups),
            }
        }
        unpruned
    }

    /// Rewrites `predicate` for the physical schema of `file`, and returns it with that schema.
    fn adapt_predicate_to_file(
        &self,
        file: &ScanFile,
        predicate: Arc<dyn PhysicalExpr>,
    ) -> Result<(Arc<dyn PhysicalExpr>, SchemaRef)> {
        let logical_schema = self.config.file_schema();
        let physical_schema = apply_file_schema_type_coercions(logical_schema, &file.footer.schema);
        let physical_schema =
            Arc::new(physical_schema.unwrap_or_else(|| file.footer.schema.clone()));
        let names = self
            .config
            .table_partition_cols()
            .iter()
            .map(|field| field.name().as_str());
        let partition_values = names.zip(&file.partitioned_file.partition_values).collect();
        let predicate = DefaultPhysicalExprAdapterFactory
            .create(logical_schema.clone(), physical_schema.clone())?
            .rewrite(replace_columns_with_literals(predicate, &partition_values)?)?;
        let predicate = PhysicalExprSimplifier::new(&physical_schema).simplify(predicate)?;
        Ok((predicate, physical_schema))
    }

    /// Whether each of `row_groups` may match. Their files must have the same schema and partition
    /// values.
    fn may_match(
        &self,
        row_groups: &[usize],
        predicate: Arc<dyn PhysicalExpr>,
    ) -> Result<Vec<bool>> {
        let file = &self.files[self.row_groups[row_groups[0]].file_index];
        let (predicate, physical_schema) = self.adapt_predicate_to_file(file, predicate)?;
        let get_metadata =
            |row_group: &usize| self.get_row_group_metadata(&self.row_groups[*row_group]);
        let pruner = PruningPredicateBuilder::new().with_file_schema(physical_schema.clone());
        pruner.try_build(predicate)?.prune(&RowGroupStatistics {
            schema: &physical_schema,
            parquet_schema: file.footer.get_parquet_schema(),
            row_groups: row_groups.iter().map(get_metadata).collect(),
        })
    }

    /// Whether the page index prunes most rows of the unpruned row groups, estimated from the
    /// middle one. The device reads whole row groups, so DataFusion's scan is then faster.
    pub async fn is_page_index_selective(&self) -> Result<bool> {
        let is_enabled = self.source.table_parquet_options().global.enable_page_index;
        let Some(predicate) = self.source.filter().filter(|_| is_enabled) else {
            return Ok(false);
        };
        let unpruned = self.prune_row_groups((0..self.row_groups.len()).collect());
        let middle_row_group = unpruned
            .get(unpruned.len() / 2)
            .map(|row_group| &self.row_groups[*row_group]);
        let Some(row_group) =
            middle_row_group.filter(|row_group| row_group.row_count >= MIN_INDEXED_ROWS)
        else {
            return Ok(false);
        };
        let file = &self.files[row_group.file_index];
        let predicate = self.weaken_predicate(&snapshot_physical_expr(predicate)?);
        let (predicate, schema) = self.adapt_predicate_to_file(file, predicate)?;
        let pruner = PagePruningAccessPlanFilter::new(&predicate, schema.clone());
        if pruner.filter_number() == 0 {
            return Ok(false);
        }
        let indexed_metadata = file
            .footer
            .load_row_group_page_index(&file.versioned_file, row_group.index)
            .await?;
        let metrics = ParquetFileMetrics::new(0, "", &ExecutionPlanMetricsSet::new());
        let plan = pruner.prune_plan_with_page_index(
            ParquetAccessPlan::new_all(1),
            &schema,
            file.footer.get_parquet_schema(),
            &indexed_metadata,
            &metrics,
        );
        Ok(match &plan.inner()[0] {
            RowGroupAccess::Skip => true,
            RowGroupAccess::Scan => false,
            RowGroupAccess::Selection(pages) => pages.row_count() <= row_group.row_count / 4,
        })
    }

    /// Whether statistics prune most of the rows, so that loading whole columns would be wasteful.
    pub fn is_mostly_pruned(&self) -> bool {
        let unpruned = self
            .prune_row_groups((0..self.row_groups.len()).collect())
            .into_iter();
        unpruned
            .map(|row_group| self.row_groups[row_group].row_count)
            .sum::<usize>()
            <= self.count_rows() / 4
    }
}

/// DataFusion's equivalent handles one file at a time, and builds a second predicate for each.
struct RowGroupStatistics<'a> {
    schema: &'a Schema,
    parquet_schema: &'a SchemaDescriptor,
    row_groups: Vec<&'a RowGroupMetaData>,
}

impl RowGroupStatistics<'_> {
    fn create_converter(&self, column: &Column) -> Option<StatisticsConverter<'_>> {
        StatisticsConverter::try_new(&column.name, self.schema, self.parquet_schema).ok()
    }

    fn iter_row_groups(&self) -> impl Iterator<Item = &RowGroupMetaData> {
        self.row_groups.iter().copied()
    }
}

impl PruningStatistics for RowGroupStatistics<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.create_converter(column)?
            .row_group_mins(self.iter_row_groups())
            .ok()
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.create_converter(column)?
            .row_group_maxes(self.iter_row_groups())
            .ok()
    }

    fn num_containers(&self) -> usize {
        self.row_groups.len()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        let counts = self
            .create_converter(column)?
            .row_group_null_counts(self.iter_row_groups());
        Some(Arc::new(counts.ok()?))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        let counts = self
            .iter_row_groups()
            .map(|row_group| row_group.num_rows() as u64);
        Some(Arc::new(UInt64Array::from_iter_values(counts)))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
