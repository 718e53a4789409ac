//! Runtime filters: key sets that are small enough to stay in the device's cache during a probe.

use crate::column::{Array, allocate_bitmap};
use crate::error::Result;
use crate::exec::LazyBatch;
use crate::exec::keys::{KeyPacker, hash_keys};
use crate::exec::sinks;
use crate::ir::{Expr, function};
use crate::runtime::ExecutionContext;
use crate::types::ValueRange;

/// The maximum bitmap size per row of both sides. Up to this size, clearing the bitmap costs no
/// more than reading the rows.
const BITS_PER_ROW: usize = 64;
const BLOOM_KEYS_PER_WORD: usize = 2;

pub(super) enum RuntimeFilter {
    /// One bit for each possible key.
    Exact(KeyPacker, Array),
    /// Three bits of one word for each key. The false positive rate is about 1%.
    Bloom { words: Array, nulls_equal: bool },
}

impl RuntimeFilter {
    /// Returns the key packer for an exact filter of `keys`, if its bitmap is small enough relative
    /// to `row_count`.
    pub fn try_create_exact_packer(
        context: &ExecutionContext,
        keys: &[Expr],
        nulls_equal: bool,
        row_count: usize,
    ) -> Option<KeyPacker> {
        let max_bit_count = row_count
            .saturating_mul(BITS_PER_ROW)
            .max(1 << 16)
            .min(context.settings.memory_limit);
        KeyPacker::try_from_keys(keys, nulls_equal)
            .filter(|packer| packer.domain_size <= max_bit_count)
    }

    /// Builds a filter of `keys` over the selected rows of `batch`, for an estimated
    /// `probe_row_count` probes.
    pub fn try_new(
        context: &ExecutionContext,
        batch: &mut LazyBatch,
        keys: &[Expr],
        nulls_equal: bool,
        probe_row_count: usize,
    ) -> Result<Self> {
        if let Some(packer) = Self::try_create_exact_packer(
            context,
            keys,
            nulls_equal,
            batch.row_count.saturating_add(probe_row_count),
        ) {
            let bitmap = allocate_bitmap(context, packer.domain_size)?;
            batch.set_bits(context, &bitmap, &packer.pack_keys(keys))?;
            return Ok(Self::Exact(packer, bitmap));
        }
        let word_count = batch
            .count_rows(context)?
            .div_ceil(BLOOM_KEYS_PER_WORD)
            .next_power_of_two();
        let words = Array::new_unsigned(
            context.allocate_zeroed(word_count * 4)?,
            word_count,
            4,
            ValueRange::from_unsigned_bits(32),
        );
        if batch.row_count > 0 {
            let (word_index, mask) = get_bloom_bits(&words, keys, nulls_equal);
            sinks::set_bits(
                context,
                batch.get_selection(),
                &words.buffer,
                &word_index,
                Some(&mask),
            )?;
        }
        Ok(Self::Bloom { words, nulls_equal })
    }

    pub fn is_exact(&self) -> bool {
        matches!(self, Self::Exact(..))
    }

    /// Returns a predicate that is true if the set may contain `keys`. It is never NULL.
    pub fn may_contain(&self, keys: &[Expr]) -> Expr {
        match self {
            Self::Exact(packer, bitmap) => Expr::load(bitmap, &packer.pack_keys(keys)),
            Self::Bloom { words, nulls_equal } => {
                let (word_index, mask) = get_bloom_bits(words, keys, *nulls_equal);
                Expr::call(
                    &function::BIT_AND,
                    [Expr::load(words, &word_index), mask.clone()],
                )
                .equals(&mask)
            }
        }
        .is_true()
    }
}

fn get_bloom_bits(words: &Array, keys: &[Expr], nulls_equal: bool) -> (Expr, Expr) {
    let hash = hash_keys(keys, nulls_equal);
    (
        Expr::call(
            &function::BIT_AND,
            [hash.clone(), Expr::from_usize(words.row_count - 1)],
        ),
        hash.call_unary(&function::BLOOM_MASK),
    )
}
