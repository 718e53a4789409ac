//! Early termination: a limit stops reading its sources once it has enough rows.

use std::cell::Cell;
use std::sync::Arc;

use arrow::array::Int64Array;
use datafusion_cuda_kernels::ir::{Expr, Plan};
use datafusion_cuda_kernels::{DeviceBatch, ExecutionContext, Result, Source, execute_plan};

use crate::fixture::{Columns, create_context, create_scan, create_table, upload_table};

fn create_number_table() -> Columns {
    create_table([Arc::new(Int64Array::from(vec![1, 3, 5]))])
}

fn create_limit(input: Arc<Plan>, skip: usize, fetch: Option<usize>) -> Arc<Plan> {
    Arc::new(Plan::Limit { input, skip, fetch })
}

/// A source that returns the same chunk indefinitely and counts the reads.
struct UnboundedSource<'a> {
    context: &'a ExecutionContext,
    read_count: Cell<usize>,
}

impl Source for UnboundedSource<'_> {
    fn estimate_row_count(&self) -> usize {
        usize::MAX
    }

    fn read_next_chunk(&self) -> Result<Option<DeviceBatch>> {
        let read_count = self.read_count.replace(self.read_count.get() + 1);
        assert!(
            read_count < 10,
            "the limit did not stop the source after {read_count} chunks"
        );
        Ok(Some(upload_table(self.context, &create_number_table())))
    }
}

#[test]
fn union_does_not_block_on_input_that_emits_no_rows() {
    let context = create_context(Arc::default());
    // Excluding 2 requires a kernel launch, whereas the value range alone excludes 9.
    for absent_value in [2, 9] {
        let (first, columns) = create_scan(0, &create_number_table());
        let empty_input = Plan::Filter(first, columns[0].equals(&Expr::int(absent_value)));
        let empty_input = Plan::Project(create_limit(empty_input.into(), 0, Some(4)), columns);
        let union = Plan::Union(vec![
            empty_input.into(),
            create_scan(1, &create_number_table()).0,
        ]);
        let plan = create_limit(union.into(), 0, Some(4));

        let [first, second] = [0, 1].map(|_| UnboundedSource {
            context: &context,
            read_count: Cell::new(0),
        });
        let sources: [&dyn Source; 2] = [&first, &second];
        let tables = execute_plan(&context, &plan, &sources, false).unwrap();
        assert_eq!(
            tables.map(|table| table.unwrap().row_count).sum::<usize>(),
            4
        );
    }
}

#[test]
fn has_limit_detects_early_termination() {
    let scan = create_scan(0, &create_number_table()).0;
    let create_aggregate = |input| {
        Arc::new(Plan::MultiPassAggregate {
            input,
            key_count: 1,
            aggregates: Vec::new(),
        })
    };
    let limited = create_limit(scan.clone(), 0, Some(2));
    assert!(limited.has_limit());
    assert!(create_limit(limited.clone(), 1, None).has_limit());
    assert!(create_aggregate(limited).has_limit());
    assert!(!create_limit(scan.clone(), 1, None).has_limit());
    assert!(!create_limit(create_aggregate(scan), 0, Some(2)).has_limit());
}
