//! Searches Parquet logs with a regex, keeping only the hosts on a CSV watch list.
//!
//! `cargo run --release --example search_logs [PATTERN]`

use std::error::Error;

use datafusion::common::ScalarValue;
use datafusion::prelude::{CsvReadOptions, ParquetReadOptions, SessionContext};
use datafusion_cuda::{GpuExt, open_gpu};

const DEFAULT_PATTERN: &str = r"(?i)failed password for (root|admin) from 10\.\d+\.7\.\d+";

const SEARCH_QUERY: &str = "
    SELECT host, count(*) AS hits, min(message) AS example
    FROM logs
    WHERE message ~ $1 AND host IN (SELECT host FROM watched)
    GROUP BY host
    ORDER BY hits DESC, host";

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let pattern = std::env::args()
        .nth(1)
        .unwrap_or(DEFAULT_PATTERN.to_owned());

    let directory = tempfile::tempdir()?;
    let logs_path = directory.path().join("logs.parquet").display().to_string();
    let watch_list_path = directory.path().join("watched.csv").display().to_string();
    write_logs(&logs_path).await?;
    std::fs::write(&watch_list_path, "host\nweb-3\nweb-14\nweb-15\nweb-92\n")?;

    let context = SessionContext::new().with_gpu();
    // The default, `auto`, would keep a query that runs once on the CPU.
    context.sql("SET gpu.mode = 'force'").await?;
    if let Err(error) = open_gpu(context.state().config_options()) {
        println!("No GPU, so the search runs on the CPU: {}", error.message());
    }
    context
        .register_parquet("logs", &logs_path, ParquetReadOptions::default())
        .await?;
    context
        .register_csv("watched", &watch_list_path, CsvReadOptions::default())
        .await?;

    let search = context.sql(SEARCH_QUERY).await?;
    search
        .with_param_values(vec![ScalarValue::from(pattern)])?
        .show()
        .await?;
    Ok(())
}

/// Writes one million synthetic SSH server log lines to `path`.
async fn write_logs(path: &str) -> Result<(), Box<dyn Error>> {
    let lines = "
        SELECT concat('web-', value % 101) AS host,
               concat(
                   ['Accepted', 'Failed', 'Accepted'][value % 3 + 1], ' password for ',
                   ['root', 'deploy', 'admin', 'ana', 'li'][value % 5 + 1],
                   ' from 10.', value % 251, '.', value % 17, '.', value % 241) AS message
        FROM range(1000000)";
    let lines = SessionContext::new().sql(lines).await?;
    lines.write_parquet(path, Default::default(), None).await?;
    Ok(())
}
