//! Maps each key to its head row: one representative row with that key.

use super::LazyBatch;
use super::keys::{KeyPacker, build_key_lookup};
use super::materialize::materialize_unsigned;
use super::sinks;
use crate::column::{Array, HashSlots, RowsByKey, group_rows_by_key};
use crate::error::Result;
use crate::ir::{Expr, Op, OverflowMode};
use crate::lir::SlotIndex;
use crate::runtime::ExecutionContext;
use crate::types::{PhysicalType, ValueRange};

/// Clearing this many slots costs about as much as one random write to a hash table.
const DIRECT_SLOTS_PER_ROW: usize = 64;

enum KeyIndex {
    /// The head row of every possible key, or -1.
    Direct(Array),
    /// The hash slots and the keys of the indexed rows.
    Hashed(HashSlots, Vec<Expr>),
}

pub(super) struct KeyTable {
    row_count: usize,
    packer: Option<KeyPacker>,
    index: KeyIndex,
    nulls_equal: bool,
    /// The head row of the current row's key, or NULL if that key matches nothing.
    pub head_row: Expr,
    /// Whether no key occurs in more than one row.
    pub is_unique: bool,
}

impl KeyTable {
    /// Indexes `row_count` rows by `keys`. `row_count` must be at least 1.
    pub fn try_new(
        context: &ExecutionContext,
        row_count: usize,
        keys: &[Expr],
        nulls_equal: bool,
    ) -> Result<Self> {
        let packer = KeyPacker::try_from_keys(keys, nulls_equal);
        let max_slot_count = (row_count * DIRECT_SLOTS_PER_ROW)
            .max(1 << 16)
            .min(context.settings.memory_limit / 32)
            .min(i32::MAX as usize);
        let (index, slots) = match &packer {
            Some(packer) if packer.domain_size <= max_slot_count => {
                let buffer = context.allocate_zeroed(packer.domain_size * 4)?;
                let head_rows = Array::new_fixed_width(
                    buffer.clone(),
                    packer.domain_size,
                    4,
                    PhysicalType::Int,
                    ValueRange::new(-1, row_count as i128 - 1),
                    -1,
                );
                (
                    KeyIndex::Direct(head_rows),
                    SlotIndex::Direct(buffer, packer.pack_keys(keys)),
                )
            }
            _ => {
                let (keys, nulls_equal) = Self::get_lookup_keys(&packer, keys, nulls_equal);
                let build_keys = LazyBatch::new(row_count, keys)
                    .materialize_columns(context)?
                    .columns;
                let capacity = 2 * row_count + 1;
                let slots = HashSlots {
                    buffer: context.allocate_zeroed(capacity * 8)?,
                    capacity,
                    stride: 1,
                };
                (
                    KeyIndex::Hashed(slots.clone(), build_keys.clone()),
                    SlotIndex::Hashed(
                        slots,
                        build_key_lookup(&build_keys, &build_keys, row_count, nulls_equal),
                    ),
                )
            }
        };
        let is_unique = !sinks::insert_keys(
            context,
            LazyBatch::new(row_count, Vec::new()).get_selection(),
            &slots,
        )?;
        let mut table = Self {
            row_count,
            packer,
            index,
            nulls_equal,
            head_row: Expr::row_index(row_count),
            is_unique,
        };
        if let KeyIndex::Direct(head_rows) = &mut table.index
            && is_unique
            && head_rows.row_count == row_count
            && (nulls_equal || !keys.iter().any(Expr::is_nullable))
        {
            head_rows.range.lo = 0;
        }
        if !is_unique {
            table.head_row = table.find_head_row(keys);
        }
        Ok(table)
    }

    /// Packs `keys` into one integer if possible, so that a lookup costs one comparison and one
    /// cache miss.
    fn get_lookup_keys(
        packer: &Option<KeyPacker>,
        keys: &[Expr],
        nulls_equal: bool,
    ) -> (Vec<Expr>, bool) {
        packer.as_ref().map_or_else(
            || (keys.to_vec(), nulls_equal),
            |packer| (vec![packer.pack_keys(keys)], false),
        )
    }

    /// Returns whether a lookup may miss the device's cache, in which case a runtime filter is
    /// beneficial.
    pub fn is_large(&self) -> bool {
        match &self.index {
            KeyIndex::Direct(head_rows) => head_rows.row_count > 1 << 16,
            KeyIndex::Hashed(..) => true,
        }
    }

    /// Returns whether every key of the domain is present, so that a probe within the domain needs
    /// no match test.
    pub fn is_full(&self) -> bool {
        matches!(&self.index, KeyIndex::Direct(head_rows) if head_rows.range.lo == 0)
    }

    /// Returns the head row of `keys`, or NULL if they are absent.
    pub fn find_head_row(&self, keys: &[Expr]) -> Expr {
        let (keys, nulls_equal) = Self::get_lookup_keys(&self.packer, keys, self.nulls_equal);
        match &self.index {
            KeyIndex::Direct(head_rows) => Expr::load(head_rows, &keys[0]).restrict_to_range(
                ValueRange::from_index_count(self.row_count),
                OverflowMode::Null,
            ),
            KeyIndex::Hashed(slots, build_keys) => {
                let lookup = build_key_lookup(&keys, build_keys, self.row_count, nulls_equal);
                Expr::new(
                    Op::HashLookup(slots.clone(), self.row_count),
                    [vec![lookup.is_equal, lookup.hash], lookup.keys].concat(),
                )
            }
        }
    }

    /// Groups the row indices by head row.
    pub fn group_rows(&self, context: &ExecutionContext) -> Result<RowsByKey> {
        let [head_rows] = materialize_unsigned(
            context,
            self.row_count,
            [(self.head_row.if_null(Expr::from_usize(self.row_count)), 4)],
        )?;
        group_rows_by_key(context, &head_rows, self.row_count)
    }
}
