//! Detects whether DataFusion's reader verifies the CRC of a page.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use datafusion::parquet::basic::Type as PhysicalType;
use datafusion::parquet::column::page::PageReader;
use datafusion::parquet::errors::Result;
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::file::serialized_reader::SerializedPageReader;
use datafusion::parquet::schema::types::{ColumnDescriptor, Type};

/// True if any crate in the program enables the parquet crate's feature `crc`. The device does not
/// verify checksums, so the parquet crate must then read every page.
pub(super) fn verifies_page_checksums() -> bool {
    static IS_VERIFIED: LazyLock<bool> =
        LazyLock::new(|| read_empty_page(0).is_ok() && read_empty_page(1).is_err());
    *IS_VERIFIED
}

/// Reads an empty dictionary page whose header declares `crc`. The correct value is zero.
fn read_empty_page(crc: u8) -> Result<()> {
    #[rustfmt::skip]
    let page = vec![
        0x15, 4, 0x15, 0, 0x15, 0, // type = DICTIONARY_PAGE, and both sizes
        0x15, crc << 1,
        0x3c, 0x15, 0, 0x15, 0, 0, 0, // num_values = 0, encoding = PLAIN
    ];
    let leaf = Type::primitive_type_builder("leaf", PhysicalType::INT32).build()?;
    let column = ColumnDescriptor::new(Arc::new(leaf), 0, 0, "leaf".into());
    let chunk = ColumnChunkMetaData::builder(Arc::new(column))
        .set_total_compressed_size(page.len() as i64)
        .build()?;
    let mut reader = SerializedPageReader::new(Arc::new(Bytes::from(page)), &chunk, 0, None)?;
    reader.get_next_page().map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_probe_page_is_valid() {
        read_empty_page(0).unwrap();
    }
}
