//! A memory table's resident columns are not used once its values may have changed.

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use datafusion::arrow::buffer::{Buffer, ScalarBuffer};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::datasource::MemTable;

use super::fixture::{Fixture, wait_until};
use super::parquet_fixtures::{MAX_EVEN_NUMBER, assert_max_number};
use crate::harness::{TestResult, ensure};

fn register_numbers(fixture: &Fixture, values: ArrayRef) -> TestResult {
    let batch = RecordBatch::try_from_iter([("x", values)])?;
    fixture.gpu_session.register_batch("numbers", batch)?;
    Ok(())
}

/// A read-only mapping of a file.
struct Mapping {
    address: usize,
    byte_count: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` returned, and no buffer references it any more.
        unsafe { libc::munmap(self.address as *mut _, self.byte_count) };
    }
}

fn map_file(file: &std::fs::File, byte_count: usize, flags: i32) -> TestResult<Buffer> {
    let (protection, descriptor) = (libc::PROT_READ, file.as_raw_fd());
    // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
    let address = unsafe {
        libc::mmap(
            ptr::null_mut(),
            byte_count,
            protection,
            flags,
            descriptor,
            0,
        )
    };
    ensure!(address != libc::MAP_FAILED, "mmap failed");
    let start = NonNull::new(address.cast()).ok_or("mmap returned null")?;
    let owner = Arc::new(Mapping {
        address: address as usize,
        byte_count,
    });
    // SAFETY: `owner` keeps `byte_count` bytes mapped. The file is written only between queries.
    Ok(unsafe { Buffer::from_custom_allocation(start, byte_count, owner) })
}

pub async fn memory_mapped_file_is_not_cached(fixture: &Fixture) -> TestResult {
    const ROW_COUNT: usize = 1000;
    for flags in [libc::MAP_SHARED, libc::MAP_PRIVATE] {
        let (file, byte_count) = (tempfile::tempfile()?, ROW_COUNT * size_of::<i64>());
        file.set_len(byte_count as u64)?;
        let values = ScalarBuffer::new(map_file(&file, byte_count, flags)?, 0, ROW_COUNT);
        register_numbers(fixture, Arc::new(Int64Array::new(values, None)))?;
        for max in [2000_i64, 4000] {
            file.write_all_at(&max.to_ne_bytes(), 0)?;
            assert_max_number(fixture, max).await?;
        }
        fixture.execute_sql("DROP TABLE numbers").await?;
    }
    Ok(())
}

/// The second table has the first one's buffer, at the same address and with other values.
pub async fn buffer_mutated_after_drop_table(fixture: &Fixture) -> TestResult {
    let mut values: ArrayRef = Arc::new(Int64Array::from_iter_values(1000..2001));
    for max in (2000..2012).step_by(2) {
        register_numbers(fixture, values.clone())?;
        let report = assert_max_number(fixture, max).await?;
        ensure!(report.resident_bytes > 0, "the table was not cached");
        fixture.execute_sql("DROP TABLE numbers").await?;
        let array = values.as_primitive::<Int64Type>().clone();
        drop(values);
        let is_unique = wait_until(|| array.values().inner().strong_count() == 1).await;
        ensure!(is_unique, "the dropped table's buffer is still shared");
        let mutated = array.unary_mut(|value| value + 2);
        values = Arc::new(mutated.map_err(|_| "the buffer cannot be mutated in place")?);
    }
    Ok(())
}

/// A table of many batches is read through a snapshot that is kept between queries.
pub async fn snapshot_after_insert_update_delete(fixture: &Fixture) -> TestResult {
    const OTHER_COLUMN: &str = "SELECT max(y) FROM numbers WHERE y % 2 = 0";
    let create_batch = |index: i64| {
        let values: ArrayRef = Arc::new(Int64Array::from_iter_values(index * 50..index * 50 + 50));
        RecordBatch::try_from_iter([("x", values.clone()), ("y", values)])
    };
    let batches = (0..40).map(create_batch).collect::<Result<Vec<_>, _>>()?;
    let table = MemTable::try_new(batches[0].schema(), vec![batches])?;
    fixture
        .gpu_session
        .register_table("numbers", Arc::new(table))?;
    fixture
        .assert_matches_when_resident(MAX_EVEN_NUMBER)
        .await?;
    fixture.assert_matches_when_resident(OTHER_COLUMN).await?;
    for (statement, max_x, max_y) in [
        ("UPDATE numbers SET y = y + 2", 1998, "2000"),
        ("UPDATE numbers SET x = 3000 WHERE x = 7", 3000, "2000"),
        ("INSERT INTO numbers VALUES (4000, 5000)", 4000, "5000"),
        ("DELETE FROM numbers WHERE x >= 1998", 1996, "1998"),
    ] {
        fixture.execute_sql(statement).await?;
        assert_max_number(fixture, max_x).await?;
        fixture.assert_gpu_result(OTHER_COLUMN, &[max_y]).await?;
    }
    Ok(())
}
