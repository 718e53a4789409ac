//! Builds the key table of a join and probes it.
//!
//! If a probe row has at most one match, or only the existence of a match matters, the join adds
//! expressions to the probe batch. Only a one-to-many join materializes pairs of row indices.

use std::iter;
use std::rc::Rc;

use super::runtime_filter::RuntimeFilter;
use crate::column::{
    Array, RowsByKey, allocate_bitmap, compute_offsets, compute_prefix_sum, list_pairs,
};
use crate::error::Result;
use crate::exec::key_table::KeyTable;
use crate::exec::materialize::materialize_unsigned;
use crate::exec::{LazyBatch, LazyBatches, flatten_result, yield_batch, yield_nothing};
use crate::ir::{Expr, Join, JoinSideRole, Op, OverflowMode};
use crate::runtime::ExecutionContext;
use crate::types::{PhysicalType, ValueRange};

/// The maximum number of row index pairs that are materialized at a time.
const MAX_PAIRS_PER_CHUNK: usize = 1 << 27;
/// The minimum probe row count at which a runtime filter before a large table outweighs the kernel
/// that builds it.
const MIN_FILTERED_PROBE_ROWS: usize = 1 << 16;

/// The assumed selectivity of a build side that is inserted into a bitmap without being counted.
const DEFAULT_SELECTIVITY: f64 = 0.5;

/// A join, with its inputs assigned to the build side and the probe side.
pub(super) struct JoinLayout {
    join: Join,
    build_side: usize,
    build_role: JoinSideRole,
    probe_role: JoinSideRole,
    probe_types: Vec<PhysicalType>,
}

impl JoinLayout {
    pub fn new(join: &Join, build_side: usize) -> Self {
        let (build_role, probe_role) = (join.roles[build_side], join.roles[1 - build_side]);
        Self {
            join: join.clone(),
            build_side,
            build_role,
            probe_role,
            probe_types: join.inputs[1 - build_side].get_output_types(),
        }
    }

    fn get_probe_keys(&self) -> &[Expr] {
        &self.join.keys[1 - self.build_side]
    }

    /// Returns the index of the first build column among the inputs of the join's expressions.
    fn get_build_column_offset(&self) -> usize {
        if self.build_side == 0 {
            0
        } else {
            self.probe_types.len()
        }
    }

    fn bind_exprs(
        &self,
        context: &ExecutionContext,
        batch: &LazyBatch,
        build: &[Expr],
        probe: &[Expr],
        mark: &Expr,
        exprs: &[Expr],
    ) -> Result<Vec<Expr>> {
        let sides = if self.build_side == 0 {
            [build, probe]
        } else {
            [probe, build]
        };
        batch
            .with_columns([sides[0], sides[1], std::slice::from_ref(mark)].concat())
            .bind_exprs(context, exprs)
    }
}

fn is_kept_unmatched(role: JoinSideRole) -> bool {
    matches!(
        role,
        JoinSideRole::Outer | JoinSideRole::Anti | JoinSideRole::Mark
    )
}

/// Returns whether a side with `role` needs a per-row match flag in addition to the matching pairs.
fn needs_match_bitmap(role: JoinSideRole) -> bool {
    is_kept_unmatched(role) || role == JoinSideRole::Semi
}

/// Selects the rows of `batch` that a semi, anti, mark or outer join outputs.
fn select_output_rows(batch: &LazyBatch, role: JoinSideRole, is_matched: &Expr) -> LazyBatch {
    match role {
        JoinSideRole::Semi | JoinSideRole::Inner | JoinSideRole::Omitted => {
            batch.with_filter(is_matched.clone())
        }
        JoinSideRole::Anti => batch.with_filter(!is_matched.clone()),
        JoinSideRole::Mark | JoinSideRole::Outer => batch.clone(),
    }
}

/// The result of looking up the keys of a probe row.
struct ProbeResult {
    /// Never NULL.
    has_match: Expr,
    /// The first build row of the key, or NULL if there is no match.
    head_row: Expr,
}

pub(super) struct JoinProber<'a> {
    context: &'a ExecutionContext,
    layout: JoinLayout,
    /// Has no filters, unless `table` is `None`.
    build: LazyBatch,
    /// The fraction of build rows that passed their filters, used as the expected fraction of
    /// matching probe rows.
    selectivity: f64,
    filter: Option<RuntimeFilter>,
    table: Option<KeyTable>,
    /// Set if pairs must be enumerated.
    rows_by_key: Option<Rc<RowsByKey>>,
    /// A bit for each matched build row. Without a residual predicate, only head rows are set.
    match_bitmap: Option<Array>,
}

impl<'a> JoinProber<'a> {
    /// Joins `build` with an estimated `probe_row_count` rows. `execute_probe_side` is not called
    /// if the output is known to be empty.
    pub fn execute_join(
        context: &'a ExecutionContext,
        layout: JoinLayout,
        build: LazyBatch,
        probe_row_count: usize,
        execute_probe_side: impl FnOnce() -> Result<LazyBatches<'a>>,
    ) -> Result<LazyBatches<'a>> {
        let prober = Rc::new(Self::new(context, layout, build, probe_row_count)?);
        if prober.build.row_count == 0 && !is_kept_unmatched(prober.layout.probe_role) {
            return Ok(yield_nothing());
        }
        let build_row_emitter = prober.clone();
        let probe_output = execute_probe_side()?.flat_map(move |batch| {
            flatten_result(batch.and_then(|batch| prober.probe_batch(batch)))
        });
        Ok(Box::new(probe_output.chain(
            iter::once_with(move || build_row_emitter.emit_build_rows()).flat_map(flatten_result),
        )))
    }

    fn new(
        context: &'a ExecutionContext,
        layout: JoinLayout,
        mut build: LazyBatch,
        probe_row_count: usize,
    ) -> Result<Self> {
        let (join, nulls_equal) = (&layout.join, layout.join.nulls_equal);
        let mut keys = build.bind_exprs(context, &join.keys[layout.build_side])?;
        let row_count = build.row_count.saturating_add(probe_row_count);
        if layout.build_role == JoinSideRole::Omitted
            && join.residual.is_none()
            && RuntimeFilter::try_create_exact_packer(context, &keys, nulls_equal, row_count)
                .is_some()
        {
            let filter = Some(RuntimeFilter::try_new(
                context,
                &mut build,
                &keys,
                nulls_equal,
                probe_row_count,
            )?);
            return Ok(Self {
                context,
                layout,
                build,
                selectivity: DEFAULT_SELECTIVITY,
                filter,
                table: None,
                rows_by_key: None,
                match_bitmap: None,
            });
        }

        // Columns that neither the output nor the residual predicate reads are not materialized.
        let mut columns: Vec<_> = build
            .columns
            .iter()
            .map(|column| Expr::null(column.physical_type()))
            .collect();
        Expr::visit_nodes(join.output.iter().chain(&join.residual), |expr| {
            if let Op::Input { index, .. } = expr.op()
                && let Some(index) = index
                    .checked_sub(layout.get_build_column_offset())
                    .filter(|index| *index < columns.len())
            {
                columns[index] = build.columns[index].clone();
            }
        });
        let unfiltered_row_count = build.row_count.max(1);
        let mut build = build
            .with_columns([columns, keys].concat())
            .materialize_columns(context)?;
        keys = build
            .columns
            .split_off(build.columns.len() - layout.get_probe_keys().len());
        let selectivity = build.row_count as f64 / unfiltered_row_count as f64;
        if build.row_count == 0 {
            return Ok(Self {
                context,
                layout,
                build,
                selectivity,
                filter: None,
                table: None,
                rows_by_key: None,
                match_bitmap: None,
            });
        }

        let table = KeyTable::try_new(context, build.row_count, &keys, nulls_equal)?;
        let outputs_pairs = matches!(layout.build_role, JoinSideRole::Inner | JoinSideRole::Outer);
        let enumerates_pairs = !table.is_unique && (outputs_pairs || join.residual.is_some());
        let rows_by_key = enumerates_pairs
            .then(|| table.group_rows(context).map(Rc::new))
            .transpose()?;
        let is_filtered =
            table.is_large() && !table.is_full() && probe_row_count >= MIN_FILTERED_PROBE_ROWS;
        let filter = is_filtered
            .then(|| {
                RuntimeFilter::try_new(context, &mut build, &keys, nulls_equal, probe_row_count)
            })
            .transpose()?;
        let match_bitmap = needs_match_bitmap(layout.build_role)
            .then(|| allocate_bitmap(context, build.row_count))
            .transpose()?;
        Ok(Self {
            context,
            layout,
            build,
            selectivity,
            filter,
            table: Some(table),
            rows_by_key,
            match_bitmap,
        })
    }

    fn probe_keys(&self, probe: &LazyBatch) -> Result<ProbeResult> {
        let keys = probe.bind_exprs(self.context, self.layout.get_probe_keys())?;
        let head_row = self
            .table
            .as_ref()
            .map_or(Expr::null(PhysicalType::Int), |table| {
                table.find_head_row(&keys)
            });
        let has_match = match &self.filter {
            Some(filter) if filter.is_exact() => filter.may_contain(&keys),
            Some(filter) => Expr::all([filter.may_contain(&keys), !head_row.is_null()]),
            None if self.table.is_some() => !head_row.is_null(),
            None => Expr::boolean(false),
        };
        Ok(ProbeResult {
            has_match,
            head_row,
        })
    }

    /// Returns the build columns at `build_row`.
    fn get_build_columns(&self, build_row: &Expr) -> Vec<Expr> {
        match self.table {
            Some(_) => Expr::substitute_row_index(&self.build.columns, build_row),
            None => self
                .build
                .columns
                .iter()
                .map(|column| Expr::null(column.physical_type()))
                .collect(),
        }
    }

    /// Returns the residual predicate for each row of `probe` and `build_row`, which must not be
    /// NULL.
    fn bind_residual(&self, probe: &LazyBatch, build_row: &Expr) -> Result<Expr> {
        let (build, residual) = (
            self.get_build_columns(build_row),
            self.layout.join.residual.as_slice(),
        );
        Ok(Expr::all(self.layout.bind_exprs(
            self.context,
            probe,
            &build,
            &probe.columns,
            &Expr::boolean(false),
            residual,
        )?))
    }

    fn project_output(
        &self,
        probe: &LazyBatch,
        build_row: &Expr,
        mark: &Expr,
    ) -> Result<LazyBatch> {
        let columns = self.layout.bind_exprs(
            self.context,
            probe,
            &self.get_build_columns(build_row),
            &probe.columns,
            mark,
            &self.layout.join.output,
        )?;
        Ok(probe.with_columns(columns))
    }

    fn mark_build_rows(&self, matches: &LazyBatch, build_row: &Expr) -> Result<()> {
        self.match_bitmap.as_ref().map_or(Ok(()), |match_bitmap| {
            matches.set_bits(self.context, match_bitmap, build_row)
        })
    }

    fn probe_batch(self: &Rc<Self>, probe: LazyBatch) -> Result<LazyBatches<'a>> {
        // A chunk without matches yields an empty batch, so that a union can switch to another
        // input.
        let yield_empty_batch = || yield_batch(LazyBatch::new_empty(&[]));
        if probe.row_count == 0 {
            return Ok(yield_empty_batch());
        }
        if self.rows_by_key.is_some() {
            return Ok(Box::new(
                self.probe_one_to_many(probe)?.chain(yield_empty_batch()),
            ));
        }
        let ProbeResult {
            has_match,
            head_row,
        } = self.probe_keys(&probe)?;
        // Unmatched rows read build row 0: a non-NULL index avoids making the columns nullable.
        let build_row = head_row.if_null(Expr::int(0));
        let residual = self.bind_residual(&probe, &build_row)?;
        let role = self.layout.probe_role;
        let matches = probe
            .with_probe_filter(has_match.clone(), self.selectivity)
            .with_filter(residual.clone());
        self.mark_build_rows(&matches, &build_row)?;
        match role {
            JoinSideRole::Omitted => return Ok(yield_nothing()),
            JoinSideRole::Inner | JoinSideRole::Semi => {
                return Ok(yield_batch(self.project_output(
                    &matches,
                    &build_row,
                    &Expr::boolean(true),
                )?));
            }
            JoinSideRole::Outer | JoinSideRole::Anti | JoinSideRole::Mark => {}
        }
        let is_matched = Expr::all([has_match, residual.is_true()]);
        let build_row = if role == JoinSideRole::Outer {
            build_row.null_unless(&is_matched)
        } else {
            build_row
        };
        Ok(yield_batch(self.project_output(
            &select_output_rows(&probe, role, &is_matched),
            &build_row,
            &is_matched,
        )?))
    }

    fn probe_one_to_many(self: &Rc<Self>, probe: LazyBatch) -> Result<LazyBatches<'a>> {
        let (context, role, prober) = (self.context, self.layout.probe_role, self.clone());
        let probe = match is_kept_unmatched(role) {
            true => probe,
            false => probe.with_probe_filter(self.probe_keys(&probe)?.has_match, self.selectivity),
        }
        .compact_rows(context)?;
        if probe.row_count == 0 {
            return Ok(yield_nothing());
        }

        // With a residual predicate, finding the matched probe rows takes a pass over the pairs.
        let mut is_matched = Expr::boolean(true);
        if self.layout.join.residual.is_some() && role != JoinSideRole::Inner {
            let match_bitmap = needs_match_bitmap(role)
                .then(|| allocate_bitmap(context, probe.row_count))
                .transpose()?;
            for pairs in self.enumerate_pairs(&probe, &is_matched, false)? {
                let (pairs, probe_row, build_row) = pairs?;
                let matches = pairs.with_filter(self.bind_residual(&pairs, &build_row)?);
                match_bitmap.as_ref().map_or(Ok(()), |match_bitmap| {
                    matches.set_bits(context, match_bitmap, &probe_row)
                })?;
                self.mark_build_rows(&matches, &build_row)?;
            }
            let Some(match_bitmap) = match_bitmap else {
                return Ok(yield_nothing());
            };
            is_matched = Expr::load(&match_bitmap, &probe.get_row_index());
            if role != JoinSideRole::Outer {
                return Ok(yield_batch(self.project_output(
                    &select_output_rows(&probe, role, &is_matched),
                    &Expr::int(0),
                    &is_matched,
                )?));
            }
        }

        let pairs = self.enumerate_pairs(&probe, &is_matched, role == JoinSideRole::Outer)?;
        Ok(Box::new(pairs.map(move |pairs| {
            let (pairs, _, build_row) = pairs?;
            let residual = prober.bind_residual(&pairs, &build_row.if_null(Expr::int(0)))?;
            let pairs = if residual.is_boolean_literal(true) {
                pairs
            } else {
                pairs.with_filter(Expr::any([build_row.is_null(), residual]))
            };
            prober.mark_build_rows(&pairs, &build_row)?;
            prober.project_output(&pairs, &build_row, &Expr::boolean(true))
        })))
    }

    /// Pairs each probe row that satisfies `is_selected` with every build row of equal key, in
    /// probe order. Each chunk consists of the probe columns, the probe row index and the build row
    /// index. If `pads_unmatched` is set, every other probe row is paired with a NULL build row.
    fn enumerate_pairs(
        &self,
        probe: &LazyBatch,
        is_selected: &Expr,
        pads_unmatched: bool,
    ) -> Result<impl Iterator<Item = Result<(LazyBatch, Expr, Expr)>> + use<'a>> {
        let (context, build_row_count, probe) = (self.context, self.build.row_count, probe.clone());
        let rows_by_key = self
            .rows_by_key
            .clone()
            .expect("`rows_by_key` is set for a one-to-many join");
        let head_row = self.probe_keys(&probe)?.head_row.null_unless(is_selected);
        let start = Expr::load(&rows_by_key.starts, &head_row);
        let match_count =
            Expr::load(&rows_by_key.starts, &(head_row + Expr::int(1))) - start.clone();
        let counts_and_starts = [
            (match_count.if_null(Expr::int(pads_unmatched)), 4),
            (start.if_null(Expr::from_usize(build_row_count)), 4),
        ];
        let [counts, starts] = materialize_unsigned(context, probe.row_count, counts_and_starts)?;
        let prefix_sum = compute_prefix_sum(context, &counts, probe.row_count)?;
        let (offsets, pair_count) = (compute_offsets(context, &prefix_sum, 8)?, prefix_sum.total);

        let chunk_pair_count = context
            .settings
            .chunk_rows
            .unwrap_or(context.settings.memory_limit / 256)
            .clamp(1, MAX_PAIRS_PER_CHUNK);
        Ok((0..pair_count)
            .step_by(chunk_pair_count)
            .map(move |first_pair| {
                let [probe_indices, mut build_indices] = list_pairs(
                    context,
                    &offsets,
                    &starts,
                    &rows_by_key,
                    first_pair..pair_count.min(first_pair + chunk_pair_count),
                )?;
                if !pads_unmatched {
                    build_indices.range = ValueRange::from_index_count(build_row_count);
                }
                let pair_index = Expr::row_index(build_indices.row_count);
                let probe_row = Expr::load(&probe_indices, &pair_index);
                let build_row = Expr::load(&build_indices, &pair_index).restrict_to_range(
                    ValueRange::from_index_count(build_row_count),
                    OverflowMode::Null,
                );
                Ok((
                    probe.take_rows(build_indices.row_count, &probe_row),
                    probe_row,
                    build_row,
                ))
            }))
    }

    /// Returns the build rows that the join outputs after the probe side is exhausted.
    fn emit_build_rows(&self) -> Result<LazyBatches<'a>> {
        let (Some(match_bitmap), Some(table)) = (&self.match_bitmap, &self.table) else {
            return Ok(yield_nothing());
        };
        let bit_index = if self.rows_by_key.is_some() {
            self.build.get_row_index()
        } else {
            table.head_row.clone()
        };
        let is_matched = Expr::load(match_bitmap, &bit_index).is_true();
        let role = if self.layout.build_role == JoinSideRole::Outer {
            JoinSideRole::Anti
        } else {
            self.layout.build_role
        };
        let output_rows = select_output_rows(&self.build, role, &is_matched);
        let null_probe_columns = LazyBatch::new_empty(&self.layout.probe_types).columns;
        Ok(yield_batch(output_rows.with_columns(
            self.layout.bind_exprs(
                self.context,
                &output_rows,
                &output_rows.columns,
                &null_probe_columns,
                &is_matched,
                &self.layout.join.output,
            )?,
        )))
    }
}
