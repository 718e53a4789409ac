//! This library's Tokio runtime. The `datafusion` package's belongs to another copy of Tokio.

use std::process;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use datafusion::common::{exec_datafusion_err, not_impl_err};
use datafusion::error::Result;
use futures::executor::block_on;
use tokio::runtime::Runtime;

/// The process that started [`RUNTIME`], or 0. No GPU is opened before the runtime starts.
static OWNER_PROCESS_ID: AtomicU32 = AtomicU32::new(0);

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Runtime::new().expect("cannot start the threads of the Tokio runtime"));

/// Whether this process was forked after the runtime started. It then has none of the runtime's
/// threads, no usable CUDA context, and locks that those threads may have held at the fork.
pub fn is_forked() -> bool {
    let owner_id = OWNER_PROCESS_ID.load(SeqCst);
    owner_id != 0 && owner_id != process::id()
}

/// Fails if [`is_forked`].
pub fn check_not_forked() -> Result<()> {
    if is_forked() {
        return not_impl_err!(
            "this process was forked after its parent had prepared a query for the GPU; \
             use the multiprocessing start method 'spawn' or 'forkserver'"
        );
    }
    Ok(())
}

/// Returns the runtime, starting it on first use. Fails if [`is_forked`].
pub fn get_runtime() -> Result<&'static Runtime> {
    check_not_forked()?;
    OWNER_PROCESS_ID.store(process::id(), SeqCst);
    Ok(&RUNTIME)
}

/// Returns the runtime if this process has started it.
pub fn get_started_runtime() -> Option<&'static Runtime> {
    (OWNER_PROCESS_ID.load(SeqCst) == process::id()).then(|| &*RUNTIME)
}

/// Runs `future` on the runtime, and blocks until it is done. On the calling thread, a stream of
/// the `datafusion` package would wait for that package's runtime, which the caller is blocking.
pub fn run_blocking<T: Send + 'static>(
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    block_on(get_runtime()?.spawn(future)).map_err(|error| exec_datafusion_err!("{error}"))?
}
