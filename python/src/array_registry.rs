//! Identifies the immutable arrays that this library has exported, when a query imports them again.
//!
//! A resident column lives as long as the arrays that it came from, but each query imports the
//! `datafusion` package's arrays again. A registry entry keeps one array alive for exactly as long
//! as that package uses its memory, so an equal address implies equal contents.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Weak};

use datafusion::arrow::array::{ArrayData, ArrayRef, RecordBatch, RecordBatchOptions, make_array};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::ffi::{from_ffi, to_ffi};
use datafusion::error::Result;
use parking_lot::Mutex;

use crate::runtime::is_forked;

/// An array's type, and the lengths, offsets and addresses of its buffers.
type ArrayKey = (DataType, Vec<usize>);

static REGISTRY: LazyLock<Mutex<HashMap<ArrayKey, Weak<AssertUnwindSafe<RegistryEntry>>>>> =
    LazyLock::new(Mutex::default);

struct RegistryEntry {
    key: ArrayKey,
    array: ArrayRef,
}

impl Drop for RegistryEntry {
    fn drop(&mut self) {
        if is_forked() {
            return;
        }
        let mut registry = REGISTRY.lock();
        if registry
            .get(&self.key)
            .is_some_and(|entry| entry.strong_count() == 0)
        {
            registry.remove(&self.key);
        }
    }
}

fn compute_key(data: &ArrayData) -> ArrayKey {
    fn append_layout(data: &ArrayData, layout: &mut Vec<usize>) {
        let nulls = data.nulls().filter(|nulls| nulls.null_count() > 0);
        layout.extend([data.len(), data.offset(), data.buffers().len()]);
        layout.push(nulls.map_or(0, |nulls| {
            nulls.buffer().as_ptr().addr() + nulls.offset() / 8
        }));
        layout.push(nulls.map_or(0, |nulls| nulls.offset() % 8));
        // An empty buffer gets another address at each import.
        let get_address = |buffer: &Buffer| buffer.first().map_or(0, |_| buffer.as_ptr().addr());
        layout.extend(data.buffers().iter().map(get_address));
        for child in data.child_data() {
            append_layout(child, layout);
        }
    }
    let mut layout = Vec::new();
    append_layout(data, &mut layout);
    (data.data_type().clone(), layout)
}

fn find_entry(key: &ArrayKey) -> Option<Arc<AssertUnwindSafe<RegistryEntry>>> {
    REGISTRY.lock().get(key)?.upgrade()
}

/// Registers `array`, and returns an array over the same memory that keeps the entry alive.
/// Nothing may be able to write to the buffers of `array`.
pub fn register_array(array: ArrayRef) -> Result<ArrayRef> {
    if is_forked() {
        return Ok(array);
    }
    // The first export may copy a validity bitmap to align it. Later ones do not.
    let (exported, schema) = to_ffi(&array.to_data())?;
    // SAFETY: both were just made from a valid array.
    let array = make_array(unsafe { from_ffi(exported, &schema) }?);
    let data = array.to_data();
    let mut buffers = data.buffers().to_vec();
    let Some(first_buffer) = buffers.first_mut() else {
        return Ok(array);
    };
    let key = compute_key(&data);
    let entry = find_entry(&key).unwrap_or_else(|| {
        let entry = Arc::new(AssertUnwindSafe(RegistryEntry { key, array }));
        let mut registry = REGISTRY.lock();
        registry.insert(entry.key.clone(), Arc::downgrade(&entry));
        entry
    });
    // SAFETY: the entry's array owns this memory, and only the buffer's owner changes.
    unsafe {
        let start = NonNull::from(first_buffer.as_slice()).cast();
        *first_buffer = Buffer::from_custom_allocation(start, first_buffer.len(), entry);
        Ok(make_array(
            data.into_builder().buffers(buffers).build_unchecked(),
        ))
    }
}

/// Returns the imported `batch` with each column replaced by the registered array over the same
/// memory, or `None` if a column has memory that is not registered and may therefore be written.
pub fn find_registered_batch(batch: &RecordBatch) -> Option<RecordBatch> {
    let find_array = |array: &ArrayRef| match find_entry(&compute_key(&array.to_data())) {
        Some(entry) => Some(entry.array.clone()),
        None => (array.is_empty() || array.data_type().is_null()).then(|| array.clone()),
    };
    let columns = batch.columns().iter().map(find_array);
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(batch.schema(), columns.collect::<Option<_>>()?, &options)
        .ok()
}
