//! The TPC-H tables, in key order within and across partitions.

use tpchgen::generators::{
    CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator,
    PartSuppGenerator, RegionGenerator, SupplierGenerator,
};
use tpchgen_arrow::{
    CustomerArrow, LineItemArrow, NationArrow, OrderArrow, PartArrow, PartSuppArrow, RegionArrow,
    SupplierArrow,
};

use super::{BATCH_SIZE, TableGenerator, compute_partition_count};

pub fn create_tables(scale: f64) -> Vec<TableGenerator> {
    // A macro, because the generators have the same methods but no common trait.
    macro_rules! table {
        ($name:literal, $generator:ident, $arrow:ident, $row_count:expr) => {{
            let row_count = $row_count as usize;
            let partition_count = compute_partition_count(row_count);
            TableGenerator {
                name: $name,
                schema: $arrow::schema_ref(),
                row_count,
                partition_count,
                read_partition: Box::new(move |index| {
                    let generator =
                        $generator::new(scale, index as i32 + 1, partition_count as i32);
                    Box::new($arrow::new(generator).with_batch_size(BATCH_SIZE))
                }),
            }
        }};
    }
    vec![
        table!("lineitem", LineItemGenerator, LineItemArrow, 6e6 * scale),
        table!("orders", OrderGenerator, OrderArrow, 1.5e6 * scale),
        table!("partsupp", PartSuppGenerator, PartSuppArrow, 8e5 * scale),
        table!("part", PartGenerator, PartArrow, 2e5 * scale),
        table!("customer", CustomerGenerator, CustomerArrow, 1.5e5 * scale),
        table!("supplier", SupplierGenerator, SupplierArrow, 1e4 * scale),
        table!("nation", NationGenerator, NationArrow, 25),
        table!("region", RegionGenerator, RegionArrow, 5),
    ]
}
