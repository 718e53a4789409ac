//! Concatenates columns into the layout that generated kernels read.

use std::collections::HashMap;

use super::fragment::{BitFragment, ValueFragment, concat_bits, concat_values};
use super::{Array, Column, Layout, Packing, check_row_count};
use crate::error::Result;
use crate::runtime::ExecutionContext;
use crate::types::{PhysicalType, ValueRange};

/// Concatenates `inputs`, which is not empty and has a single physical type.
pub(crate) fn concat_columns(
    context: &ExecutionContext,
    inputs: &[&Column],
    packing: Packing,
) -> Result<Column> {
    let row_count = inputs.iter().map(|input| input.get_row_count()).sum();
    check_row_count(row_count)?;
    let validity_fragments = inputs.iter().map(|input| match &input.validity {
        Some(validity) => BitFragment::from_bitmap(validity),
        None => BitFragment::from_ones(input.get_row_count()),
    });
    let is_nullable = inputs.iter().any(|input| input.validity.is_some());
    let validity = is_nullable
        .then(|| concat_bits(context, validity_fragments))
        .transpose()?;

    let arrays: Vec<_> = inputs.iter().map(|input| &input.values).collect();
    let (values, dictionary) = match inputs[0].get_physical_type() {
        PhysicalType::Bool => {
            let fragments = arrays.iter().copied().map(BitFragment::from_bitmap);
            (concat_bits(context, fragments)?, None)
        }
        PhysicalType::String if inputs.iter().any(|input| input.dictionary.is_some()) => {
            let (codes, dictionary) =
                concat_dictionary_columns(context, inputs, row_count, packing)?;
            (codes, Some(dictionary))
        }
        PhysicalType::String => (concat_strings(context, &arrays)?, None),
        physical_type => {
            let range = arrays
                .iter()
                .fold(arrays[0].range, |range, array| range.union(array.range));
            let width = packing.choose_width(physical_type, range);
            let base = Packing::choose_base(physical_type, range);
            let fragments =
                (arrays.iter()).map(|array| create_fragment(array, base.wrapping_neg()));
            let buffer = concat_values(context, fragments, width)?;
            let values =
                Array::new_fixed_width(buffer, row_count, width, physical_type, range, base);
            let has_nan = inputs.iter().any(|input| input.has_nan());
            (values.with_nan(has_nan), None)
        }
    };
    Ok(Column {
        values,
        validity,
        dictionary,
    })
}

/// Returns the values of `array`, or the end offsets of its strings, with `addend` added to each.
fn create_fragment(array: &Array, addend: i128) -> ValueFragment<'_> {
    let (offset, width, addend) = match array.layout {
        Layout::Fixed { width, base, .. } => (array.byte_offset, width, base.wrapping_add(addend)),
        Layout::String { width, .. } => (array.byte_offset + width, width, addend),
        Layout::Bits { .. } => unreachable!("a bitmap is concatenated by `concat_bits`"),
    };
    ValueFragment::from_buffer(&array.buffer, offset, array.row_count, width, addend)
}

fn concat_strings(context: &ExecutionContext, arrays: &[&Array]) -> Result<Array> {
    let (mut offset_fragments, mut data_fragments) =
        (vec![ValueFragment::from_zeros(1)], Vec::new());
    let mut byte_count = 0;
    for array in arrays {
        if let Layout::String {
            data,
            data_offset,
            data_length,
            ..
        } = &array.layout
        {
            offset_fragments.push(create_fragment(array, byte_count as i128));
            data_fragments.push(ValueFragment::from_buffer(
                data,
                *data_offset,
                *data_length,
                1,
                0,
            ));
            byte_count += data_length;
        }
    }
    let offsets = concat_values(
        context,
        offset_fragments,
        Array::choose_offset_width(byte_count),
    )?;
    let data = concat_values(context, data_fragments, 1)?;
    let row_count = arrays.iter().map(|array| array.row_count).sum();
    let max_length = arrays.iter().map(|array| array.range.hi).max().unwrap_or(0);
    let strings = Array::new_string(offsets, data, row_count, byte_count, max_length);
    Ok(if matches!(arrays, [array] if array.is_distinct()) {
        strings.with_distinct_values()
    } else {
        strings
    })
}

/// Returns the codes and the dictionary of the concatenation of `inputs`. Their distinct
/// dictionaries are concatenated, and each code is shifted by its dictionary's start index. An
/// input that is not dictionary-encoded serves as its own dictionary.
fn concat_dictionary_columns(
    context: &ExecutionContext,
    inputs: &[&Column],
    row_count: usize,
    packing: Packing,
) -> Result<(Array, Array)> {
    let (mut start_by_address, mut dictionaries) = (HashMap::new(), Vec::new());
    let (mut code_fragments, mut entry_count) = (Vec::new(), 0);
    for input in inputs {
        let dictionary = input.dictionary.as_ref().unwrap_or(&input.values);
        let start = *start_by_address
            .entry(dictionary.address())
            .or_insert_with(|| {
                dictionaries.push(dictionary);
                entry_count += dictionary.row_count;
                (entry_count - dictionary.row_count) as i128
            });
        code_fragments.push(match input.dictionary {
            Some(_) => create_fragment(&input.values, start),
            None => ValueFragment::from_sequence(start, input.get_row_count()),
        });
    }
    let range = ValueRange::from_index_count(entry_count);
    let width = packing.choose_width(PhysicalType::Int, range);
    let codes = concat_values(context, code_fragments, width)?;
    Ok((
        Array::new_unsigned(codes, row_count, width, range),
        concat_strings(context, &dictionaries)?,
    ))
}
