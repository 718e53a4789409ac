//! The logs of a web service, computed by the statements of `logs_tables.sql`.
//!
//! A row depends only on its number, so each partition is a query of its own on one core.

use std::iter;

use datafusion::error::Result as SqlResult;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::executor::{block_on, block_on_stream};

use super::{Batches, Table, partitions_for};
use crate::Result;

const STATEMENTS: &str = include_str!("../../queries/logs_tables.sql");

/// Each table's name, the requests for each of its rows, and the rows that it has besides.
const SIZES: [(&str, usize, usize); 3] = [
    ("requests", 1, 0),
    ("users", 50, 100),
    ("blocklist", 500, 50),
];

pub fn has_table(name: &str) -> bool {
    SIZES.iter().any(|(table, ..)| *table == name)
}

pub fn tables(scale: f64) -> Result<Vec<Table>> {
    let requests = (scale * 1e6).round() as usize;
    let tables = SIZES.map(|(name, share, extra)| table(name, requests / share + extra, requests));
    tables.into_iter().collect()
}

fn table(name: &'static str, rows: usize, requests: usize) -> Result<Table> {
    let start = format!("CREATE TABLE {name} AS ");
    let query = (STATEMENTS
        .lines()
        .find_map(|line| line.strip_prefix(&start)))
    .ok_or_else(|| format!("no statement creates {name}"))?
    .replace("{rows}", &requests.to_string());
    let partitions = partitions_for(rows);
    let run = move |partition: usize| {
        let [before, last] = [partition, partition + 1].map(|index| rows * index / partitions);
        let sql = query
            .replace("{first}", &(before + 1).to_string())
            .replace("{last}", &last.to_string());
        block_on(execute(&sql))
    };
    Ok(Table {
        name,
        schema: run(0)?.schema(),
        rows,
        partitions,
        read: Box::new(move |partition| -> Batches {
            match run(partition) {
                Ok(batches) => Box::new(block_on_stream(batches).map(|batch| Ok(batch?))),
                Err(error) => Box::new(iter::once(Err(error.into()))),
            }
        }),
    })
}

/// With one partition the plan spawns no task, so it runs on the thread that reads it.
async fn execute(sql: &str) -> SqlResult<SendableRecordBatchStream> {
    let context = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
    context.sql(sql).await?.execute_stream().await
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::AsArray;
    use datafusion::arrow::datatypes::Int64Type;

    use super::*;

    #[test]
    fn partitions_hold_every_row_once_and_in_order() {
        for (table, rows) in tables(0.02).unwrap().iter().zip([20_000, 500, 90]) {
            let batches = table.collect().unwrap().concat();
            let ids = batches
                .iter()
                .map(|batch| batch.column(0).as_primitive::<Int64Type>());
            assert!(ids.flatten().flatten().eq(1..=rows), "{}", table.name);
        }
    }
}
