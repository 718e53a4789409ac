//! DataFusion's SQL shell, running its queries on NVIDIA GPUs.

mod arguments;
#[cfg(feature = "distributed")]
mod cluster;
mod progress;
mod script;
mod session;
mod statement_monitor;

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use datafusion_cli::exec::{exec_from_commands, exec_from_repl};
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreRegistry;
use futures::FutureExt;

use arguments::Arguments;
use script::Script;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Runs the shell with the command line `args`, whose first item is the program's name.
///
/// The calling binary chooses the allocator, and must not be inside a Tokio runtime.
pub fn main(args: Vec<OsString>) -> ExitCode {
    // The main thread's stack size, since a worker decodes and optimizes plans on runtime threads.
    const THREAD_STACK_SIZE: usize = 8 << 20;

    let arguments = Arguments::parse_from(args);
    // A binary that links several runners may have set a logger already.
    env_logger::try_init().ok();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .thread_stack_size(THREAD_STACK_SIZE)
        .enable_all()
        .build()
        .expect("the system can start threads");
    match runtime.block_on(run_shell(arguments)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("Error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run_shell(arguments: Arguments) -> Result<()> {
    #[cfg(feature = "distributed")]
    if let Some(subcommand) = &arguments.cluster.subcommand {
        return subcommand.run_worker().await;
    }

    // Read first, so that a mistyped path fails before any statement runs.
    let scripts = arguments.file.iter().map(|path| Script::from_file(path));
    let scripts = scripts.collect::<Result<Vec<_>>>()?;

    let stores = Arc::new(InstrumentedObjectStoreRegistry::new());
    let context = session::create_session(&arguments, Arc::clone(&stores)).await?;
    let mut print_options = arguments.create_print_options(stores);
    if !arguments.quiet {
        println!("{}", session::format_banner(&context, &arguments));
    }

    if arguments.has_sql() {
        for script in scripts {
            script.run_statements(&context, &print_options).await?;
        }
        Ok(exec_from_commands(&context, arguments.command, &print_options).await?)
    } else if arguments.is_interactive() {
        // The first poll installs the Ctrl-C handler permanently, before a statement can block it.
        tokio::signal::ctrl_c().now_or_never();
        Ok(exec_from_repl(&context, &mut print_options).await?)
    } else {
        Script::from_stdin()?
            .run_statements(&context, &print_options)
            .await
    }
}
