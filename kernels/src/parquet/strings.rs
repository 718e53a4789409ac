//! References to strings inside pages, and the merging of the dictionaries of several row groups.

use super::DECODE_PROGRAM;
use crate::column::{Array, compute_offsets, compute_prefix_sum, gather_strings};
use crate::error::Result;
use crate::runtime::{Buffer, ExecutionContext};

/// The device address and the length of each string in a list.
#[derive(Default)]
pub(super) struct StringRefs {
    pub addresses: Buffer,
    pub lengths: Buffer,
    pub string_count: usize,
}

impl StringRefs {
    pub fn allocate(context: &ExecutionContext, string_count: usize) -> Result<Self> {
        Ok(Self {
            addresses: context.allocate_uninitialized(string_count * 8)?,
            lengths: context.allocate_uninitialized(string_count * 4)?,
            string_count,
        })
    }

    /// Copies the strings out of their pages. The list must not be empty.
    pub fn gather_array(&self, context: &ExecutionContext, max_length: u32) -> Result<Array> {
        gather_strings(
            context,
            &self.addresses,
            &self.lengths,
            self.string_count,
            max_length.into(),
        )
    }

    /// Returns the distinct strings, and for each string of this list its 32-bit index among them.
    pub fn deduplicate_strings(&self, context: &ExecutionContext) -> Result<(Self, Buffer)> {
        let (string_count, slot_count) = (self.string_count, 2 * self.string_count + 1);
        let list_arguments = [
            self.addresses.address(),
            self.lengths.address(),
            string_count as u64,
        ];
        let slots = context.allocate_zeroed(slot_count * 4)?;
        let (codes, representative_flags) = (
            context.allocate_padded(string_count * 4)?,
            context.allocate_uninitialized(string_count * 4)?,
        );
        let other_arguments = [
            slots.address(),
            slot_count as u64,
            codes.address(),
            representative_flags.address(),
        ];
        // SAFETY: `list_arguments`, `codes` and `representative_flags` have `string_count` entries,
        // and `slots` has `slot_count`. The strings are in pages that the caller holds.
        unsafe {
            context.launch_fixed_kernel(
                &DECODE_PROGRAM,
                "find_representative_entries",
                string_count,
                &[&list_arguments[..], &other_arguments].concat(),
            )?
        };

        let prefix_sum = compute_prefix_sum(context, &representative_flags, string_count)?;
        let (representative_indices, distinct) = (
            compute_offsets(context, &prefix_sum, 4)?,
            Self::allocate(context, prefix_sum.total)?,
        );
        let other_arguments = [
            codes.address(),
            representative_indices.address(),
            distinct.addresses.address(),
            distinct.lengths.address(),
        ];
        // SAFETY: `list_arguments`, `codes` and `representative_indices` have at least
        // `string_count` entries, and `distinct` has one per distinct string.
        unsafe {
            context.launch_fixed_kernel(
                &DECODE_PROGRAM,
                "assign_dictionary_codes",
                string_count,
                &[&list_arguments[..], &other_arguments].concat(),
            )?
        };
        Ok((distinct, codes))
    }
}
