//! Runs each argument as a statement, and prints its result.

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_cuda::GpuExt;

#[tokio::main]
async fn main() -> Result<()> {
    let context = SessionContext::new().with_gpu();
    for statement in std::env::args().skip(1) {
        context.sql(&statement).await?.show().await?;
    }
    Ok(())
}
