//! Deep copies of Arrow arrays, which share no buffer with their sources.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{Array, ArrayData, ArrayRef, AsArray, make_array};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use datafusion::arrow::compute::concat;
use datafusion::error::Result;
use parking_lot::Mutex;

/// Calls `visit` for each buffer of `data` and of its children, including validity bitmaps.
pub fn for_each_buffer(data: &ArrayData, visit: &mut impl FnMut(&Buffer)) {
    let validity = data.nulls().map(NullBuffer::buffer);
    data.buffers().iter().chain(validity).for_each(&mut *visit);
    for child in data.child_data() {
        for_each_buffer(child, visit);
    }
}

/// Copies the referenced bytes of a view array into as few buffers as possible, since every query
/// imports each buffer. `None` for other types.
fn compact_views(array: &dyn Array) -> Option<ArrayRef> {
    if let Some(strings) = array.as_string_view_opt() {
        return Some(Arc::new(strings.gc()));
    }
    Some(Arc::new(array.as_binary_view_opt()?.gc()))
}

/// The source is retained so that its address is not reused.
struct BufferCopy {
    _source: Buffer,
    copy: Buffer,
}

/// Copies the arrays of one table. A buffer that several of them share, such as a dictionary's
/// values, is copied once.
#[derive(Default)]
pub struct ArrayCopier {
    /// Keyed by the address and length of the source buffer.
    buffer_copies: Mutex<HashMap<BufferKey, Arc<OnceLock<BufferCopy>>>>,
}

type BufferKey = (usize, usize);

impl ArrayCopier {
    /// Concatenates `arrays`, of which there is at least one, into new memory. Fails if the
    /// result's dictionary keys or offsets would overflow.
    pub fn copy_arrays(&self, arrays: &[&dyn Array]) -> Result<ArrayRef> {
        let compacted = if let [array] = arrays
            && let Some(compacted) = compact_views(*array)
        {
            compacted
        } else {
            // `concat` returns a single input unchanged, so it is given an empty one as well.
            let empty = arrays[0].slice(0, 0);
            let concatenated = concat(&[arrays, &[empty.as_ref()]].concat())?;
            compact_views(&concatenated).unwrap_or(concatenated)
        };
        let mut source_addresses = HashSet::new();
        for array in arrays {
            for_each_buffer(&array.to_data(), &mut |buffer| {
                source_addresses.insert(buffer.data_ptr().addr().get());
            });
        }
        let data = self.copy_shared_buffers(&compacted.to_data(), &source_addresses);
        Ok(make_array(data))
    }

    /// Replaces each buffer of `data` whose allocation starts at one of `source_addresses`.
    /// Arrow's kernels share dictionary values and the data of nested views with their input.
    fn copy_shared_buffers(
        &self,
        data: &ArrayData,
        source_addresses: &HashSet<usize>,
    ) -> ArrayData {
        let copy_if_shared = |buffer: &Buffer| {
            if source_addresses.contains(&buffer.data_ptr().addr().get()) {
                self.copy_buffer(buffer)
            } else {
                buffer.clone()
            }
        };
        let nulls = data.nulls().map(|nulls| {
            let bitmap = copy_if_shared(nulls.buffer());
            NullBuffer::new(BooleanBuffer::new(bitmap, nulls.offset(), nulls.len()))
        });
        let children = data.child_data().iter();
        let children = children.map(|child| self.copy_shared_buffers(child, source_addresses));
        let builder = (data.clone().into_builder())
            .buffers(data.buffers().iter().map(copy_if_shared).collect())
            .child_data(children.collect())
            .nulls(nulls);
        // SAFETY: `data` is valid, and each replacement has the same bytes and maximal alignment.
        unsafe { builder.build_unchecked() }
    }

    fn copy_buffer(&self, source: &Buffer) -> Buffer {
        let key = (source.as_ptr().addr(), source.len());
        let cell = self.buffer_copies.lock().entry(key).or_default().clone();
        let create_copy = || BufferCopy {
            _source: source.clone(),
            copy: Buffer::from_slice_ref(source.as_slice()),
        };
        cell.get_or_init(create_copy).copy.clone()
    }
}
