//! Runs a filter, a regex, a semi-join and an aggregate on the CPU and on the GPU.
//!
//! `cargo run --release --example quick_start [ROWS]`

use std::error::Error;
use std::time::{Duration, Instant};

use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::physical_plan::displayable;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{GpuExt, open_gpu};

const QUERY: &str = "
SELECT region, count(*) AS orders, sum(cents) AS cents
FROM orders
WHERE cents > 2500
  AND note ~* '(late|lost|damaged) (parcel|pallet) [0-9]*7 '
  AND customer IN (SELECT id FROM customers WHERE tier = 'gold')
GROUP BY region
ORDER BY region";

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let row_count: u32 = match std::env::args().nth(1) {
        Some(argument) => argument
            .parse()
            .map_err(|_| format!("`{argument}` is not a valid row count"))?,
        None => 10_000_000,
    };
    let cpu_context = SessionContext::new();
    let gpu_context = SessionContext::new().with_gpu();

    let device = open_gpu(gpu_context.state().config_options());
    match &device {
        Ok(device) => {
            println!("Running on {}.", device.info().name);
            // The default, `auto`, would keep the first runs on the CPU.
            gpu_context.sql("SET gpu.mode = 'force'").await?;
        }
        Err(error) => println!(
            "No GPU, so both sessions run on the CPU: {}",
            error.message()
        ),
    }

    println!("Generating {row_count} orders.");
    create_tables(&cpu_context, row_count).await?;
    for table in ["orders", "customers"] {
        gpu_context.register_table(table, cpu_context.table_provider(table).await?)?;
    }

    let plan = gpu_context.sql(QUERY).await?.create_physical_plan().await?;
    println!("{QUERY}\n\n{}", displayable(plan.as_ref()).indent(false));

    let (expected, cpu_first_time, cpu_second_time) = run_query_twice(&cpu_context).await?;
    let (actual, first_time, second_time) = run_query_twice(&gpu_context).await?;
    println!("{actual}\n");
    assert_eq!(actual, expected, "the GPU result must equal the CPU result");

    let label = if device.is_ok() {
        "GPU"
    } else {
        "plugin, no GPU"
    };
    println!("{:16} {:>10} {:>10}", "", "first run", "repeated");
    println!(
        "{:16} {cpu_first_time:>10.1?} {cpu_second_time:>10.1?}",
        "CPU"
    );
    println!("{label:16} {first_time:>10.1?} {second_time:>10.1?}");
    if device.is_ok() {
        println!("The GPU's first run also compiles its kernels and uploads the columns.");
    }
    Ok(())
}

async fn create_tables(context: &SessionContext, row_count: u32) -> Result<(), Box<dyn Error>> {
    let customers = "
        CREATE TABLE customers AS
        SELECT value AS id, CASE WHEN value % 7 = 0 THEN 'gold' ELSE 'basic' END AS tier
        FROM range(100000)";
    let orders = format!(
        "CREATE TABLE orders AS
         SELECT value * 7919 % 99991 AS customer,
                value * 31 % 10007 AS cents,
                ['east', 'north', 'south', 'west'][value % 4 + 1] AS region,
                concat_ws(' ',
                    ['Late', 'signed', 'lost', 'sealed', 'DAMAGED'][value % 5 + 1],
                    ['parcel', 'letter', 'pallet'][value % 3 + 1],
                    value / 11, 'reported by the carrier') AS note
         FROM range({row_count})"
    );
    context.sql(customers).await?;
    context.sql(&orders).await?;
    Ok(())
}

/// Returns the formatted result, and the durations of a first and a second run.
async fn run_query_twice(
    context: &SessionContext,
) -> Result<(String, Duration, Duration), Box<dyn Error>> {
    let start = Instant::now();
    context.sql(QUERY).await?.collect().await?;
    let first_time = start.elapsed();
    let batches = context.sql(QUERY).await?.collect().await?;
    let second_time = start.elapsed() - first_time;
    Ok((
        pretty_format_batches(&batches)?.to_string(),
        first_time,
        second_time,
    ))
}
