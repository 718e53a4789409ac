//! Sets up the session as `datafusion-cli` does, with the plugin added.

use std::env;
use std::sync::Arc;

use datafusion::DATAFUSION_VERSION;
use datafusion::config::ConfigOptions;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cli::catalog::DynamicObjectStoreCatalog;
use datafusion_cli::functions::{
    ListFilesCacheFunc, MetadataCacheFunc, ParquetMetadataFunc, StatisticsCacheFunc,
};
use datafusion_cli::object_storage::StdinCarriesCommands;
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreRegistry;
use datafusion_cuda::{GpuExt, open_gpu};

use crate::arguments::Arguments;
use crate::{Result, statement_monitor};

/// The settings whose defaults in the shell differ from DataFusion's.
const SHELL_DEFAULTS: [(&str, &str); 3] = [
    ("datafusion.catalog.information_schema", "true"),
    ("datafusion.explain.format", "tree"),
    ("datafusion.format.null", "NULL"),
];

pub async fn create_session(
    arguments: &Arguments,
    stores: Arc<InstrumentedObjectStoreRegistry>,
) -> Result<SessionContext> {
    let runtime = RuntimeEnvBuilder::new()
        .with_object_store_registry(stores)
        .build_arc()?;
    let context = SessionContext::new_with_config_rt(create_config(arguments)?, runtime).with_gpu();
    #[cfg(feature = "distributed")]
    let context = arguments.cluster.create_coordinator(context)?;
    for (key, value) in arguments.list_settings() {
        let state = context.state_ref();
        let result = state.write().config_mut().options_mut().set(&key, &value);
        result.map_err(|error| format!("cannot set {key} to `{value}`: {error}"))?;
    }
    // This builds the state again, and so lets functions see settings such as the time zone.
    let context = statement_monitor::monitor_statements(context, arguments).enable_url_table();

    context.refresh_catalogs().await?;
    context.register_catalog_list(Arc::new(DynamicObjectStoreCatalog::new(
        Arc::clone(context.state().catalog_list()),
        context.state_weak_ref(),
    )));
    let get_cache_manager = || Arc::clone(&context.runtime_env().cache_manager);
    context.register_udtf("parquet_metadata", Arc::new(ParquetMetadataFunc {}));
    context.register_udtf(
        "metadata_cache",
        Arc::new(MetadataCacheFunc::new(get_cache_manager())),
    );
    context.register_udtf(
        "statistics_cache",
        Arc::new(StatisticsCacheFunc::new(get_cache_manager())),
    );
    context.register_udtf(
        "list_files_cache",
        Arc::new(ListFilesCacheFunc::new(get_cache_manager())),
    );
    Ok(context)
}

fn create_config(arguments: &Arguments) -> Result<SessionConfig> {
    let mut config = SessionConfig::from_env()?;
    for (key, value) in SHELL_DEFAULTS {
        if env::var_os(key.to_uppercase().replace('.', "_")).is_none() {
            config.options_mut().set(key, value)?;
        }
    }
    if arguments.reads_sql_from_stdin() {
        config.set_extension(Arc::new(StdinCarriesCommands));
    }
    Ok(config)
}

/// Opens the device, and returns its description or the reason that it is unavailable.
pub fn describe_device(options: &ConfigOptions) -> String {
    match open_gpu(options) {
        Ok(gpu) => {
            let info = gpu.info();
            let gibibytes = info.total_memory as f64 / f64::from(1 << 30);
            format!("GPU {}: {}, {gibibytes:.1} GiB", info.id, info.name)
        }
        Err(error) => format!(
            "No GPU in use, so queries run on the CPU: {}",
            error.message()
        ),
    }
}

/// Returns the versions, and the description of the device.
pub fn format_banner(context: &SessionContext, arguments: &Arguments) -> String {
    let mode = arguments
        .list_settings()
        .filter(|(key, _)| key == "gpu.mode")
        .last();
    let device = if mode.is_some_and(|(_, mode)| mode.eq_ignore_ascii_case("off")) {
        "No GPU in use: gpu.mode is off".to_owned()
    } else {
        describe_device(context.state().config_options())
    };
    let version = env!("CARGO_PKG_VERSION");
    format!("datafusion-cuda {version} on DataFusion {DATAFUSION_VERSION}\n{device}")
}
