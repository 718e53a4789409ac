//! The `gpu.*` settings inside the foreign library's configuration.

use datafusion::config::{ConfigOptions, ExtensionOptions};
use datafusion::error::Result;
use datafusion_cuda::GpuOptions;
use datafusion_ffi::config::extension_options::FFI_ExtensionOptions;
use datafusion_ffi::ffi_option::FFI_Result;
use stabby::str::Str;

/// Returns the default settings, in a map whose `set` rejects an invalid value.
pub fn create_default_options() -> Result<FFI_ExtensionOptions> {
    let mut map = enable_validation(FFI_ExtensionOptions::default());
    for entry in GpuOptions::default().entries() {
        map.set(&entry.key, &entry.value.unwrap_or_default())?;
    }
    Ok(map)
}

/// Copies `foreign_config`, and converts its untyped `gpu.*` entries to the [`GpuOptions`]
/// extension.
pub fn import_config(foreign_config: &ConfigOptions) -> Result<ConfigOptions> {
    let mut config = foreign_config.clone();
    if let Some(map) = foreign_config.extensions.get::<FFI_ExtensionOptions>() {
        config.extensions.insert(map.to_extension::<GpuOptions>()?);
    }
    Ok(config)
}

fn enable_validation(mut map: FFI_ExtensionOptions) -> FFI_ExtensionOptions {
    (map.set, map.cloned) = (set_option, clone_options);
    map
}

unsafe extern "C" fn clone_options(map: &FFI_ExtensionOptions) -> FFI_ExtensionOptions {
    // SAFETY: `map` differs from a default map only in its `set` and `cloned` function pointers.
    enable_validation(unsafe { (FFI_ExtensionOptions::default().cloned)(map) })
}

unsafe extern "C" fn set_option(
    map: &mut FFI_ExtensionOptions,
    key: Str,
    value: Str,
) -> FFI_Result<()> {
    let name = key.strip_prefix("gpu.");
    match name.map(|name| GpuOptions::default().set(name, &value)) {
        Some(Err(error)) => FFI_Result::Err(error.message().as_ref().into()),
        // SAFETY: as in `clone_options`.
        _ => unsafe { (FFI_ExtensionOptions::default().set)(map, key, value) },
    }
}
