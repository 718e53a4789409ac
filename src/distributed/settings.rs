//! Sends a session's settings along with its stages, which `datafusion-distributed` omits.

use std::collections::HashMap;
use std::sync::LazyLock;

use datafusion::common::internal_datafusion_err;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use tonic::codegen::http::{HeaderMap, HeaderValue};
use url::form_urlencoded;

const SETTINGS_HEADER: &str = "x-datafusion-cuda-settings";

/// Whether a setting can affect a running stage, and is not local to each process.
fn is_propagated(key: &str) -> bool {
    let prefixes = ["datafusion.execution.", "datafusion.optimizer.", "gpu."];
    prefixes.iter().any(|prefix| key.starts_with(prefix))
        && !matches!(key, "gpu.device" | "gpu.memory_limit")
}

fn list_settings(options: &ConfigOptions) -> impl Iterator<Item = (String, String)> + use<> {
    let entries = options.entries().into_iter();
    entries.filter_map(|entry| Some((entry.key, entry.value?)))
}

pub(super) fn insert_settings_header(
    options: &ConfigOptions,
    headers: &mut HeaderMap,
) -> Result<()> {
    static DEFAULT_SETTINGS: LazyLock<HashMap<String, String>> =
        LazyLock::new(|| list_settings(&ConfigOptions::new()).collect());
    let changed_settings = list_settings(options)
        .filter(|(key, value)| is_propagated(key) && DEFAULT_SETTINGS.get(key) != Some(value));
    let encoded = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(changed_settings)
        .finish();
    let value =
        HeaderValue::try_from(encoded).map_err(|error| internal_datafusion_err!("{error}"))?;
    headers.insert(SETTINGS_HEADER, value);
    Ok(())
}

pub(super) fn apply_settings_header(
    headers: &HeaderMap,
    options: &mut ConfigOptions,
) -> Result<()> {
    let encoded = headers
        .get(SETTINGS_HEADER)
        .map_or(&[][..], HeaderValue::as_bytes);
    form_urlencoded::parse(encoded)
        .filter(|(key, _)| is_propagated(key))
        .try_for_each(|(key, value)| options.set(&key, &value))
}
