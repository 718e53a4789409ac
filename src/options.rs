//! The `gpu.*` settings.

use std::any::Any;
use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::{config_datafusion_err, config_err, exec_datafusion_err};
use datafusion::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_cuda_kernels::{DeviceId, ExecutionSettings, Gpu};

/// Defines an enum that is parsed from, and displayed as, the lower-case name of a variant.
macro_rules! string_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $string:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl FromStr for $name {
            type Err = String;

            fn from_str(string: &str) -> Result<Self, String> {
                match string.to_lowercase().as_str() {
                    $($string => Ok(Self::$variant),)*
                    _ => Err(format!("one of {}", [$($string),*].join(", "))),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str(match self { $(Self::$variant => $string,)* })
            }
        }
    };
}

string_enum! {
    /// Where operators run.
    Mode {
        /// On the GPU where that is faster.
        Auto = "auto",
        /// On the GPU wherever they are supported.
        Force = "force",
        /// On the CPU.
        Off = "off",
    }
}

string_enum! {
    /// The action for an operator that would run on the CPU. Scans and exchanges are exempt.
    Fallback {
        /// The operator runs on the CPU.
        Cpu = "cpu",
        /// The query fails with an error that lists every reason.
        Error = "error",
    }
}

/// The maximum device memory that the process may allocate.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MemoryLimit {
    /// 90% of the memory that was free when the device was opened, or 25% on an integrated GPU.
    Auto,
    /// A percentage, above 0 and up to 100, of the memory that was free when the device was opened.
    Percent(f64),
    /// A size in bytes.
    Bytes(usize),
}

impl MemoryLimit {
    /// [`MemoryLimit::Auto`] on a GPU with dedicated memory.
    const DISCRETE_PERCENT: f64 = 90.0;

    /// [`MemoryLimit::Auto`] on an integrated GPU. The same RAM also holds the host's copy of each
    /// resident column, spilled rows, DataFusion's memory pool and all other processes.
    const INTEGRATED_PERCENT: f64 = 25.0;

    /// Returns this limit in bytes on `gpu`.
    pub fn resolve_bytes(self, gpu: &Gpu) -> usize {
        let percent = match self {
            Self::Auto if gpu.info().is_integrated => Self::INTEGRATED_PERCENT,
            Self::Auto => Self::DISCRETE_PERCENT,
            Self::Percent(percent) => percent,
            Self::Bytes(byte_count) => return byte_count.min(gpu.info().total_memory),
        };
        (gpu.initial_free_memory() as f64 * percent / 100.0) as usize
    }
}

impl FromStr for MemoryLimit {
    type Err = String;

    fn from_str(string: &str) -> Result<Self, String> {
        let string = string.trim().to_uppercase();
        let limit = match string.strip_suffix('%') {
            None if string == "AUTO" => Some(Self::Auto),
            Some(digits) => digits
                .parse()
                .ok()
                .filter(|percent| 0.0 < *percent && *percent <= 100.0)
                .map(Self::Percent),
            None => SessionContext::parse_capacity_limit("", string.trim_end_matches('B'))
                .ok()
                .filter(|byte_count| (1..1 << 50).contains(byte_count))
                .map(Self::Bytes),
        };
        limit.ok_or_else(|| "auto, a percentage such as 90%, or a size such as 512M or 8G".into())
    }
}

impl fmt::Display for MemoryLimit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Auto => formatter.write_str("auto"),
            Self::Percent(percent) => write!(formatter, "{percent}%"),
            Self::Bytes(byte_count) if byte_count % (1 << 30) == 0 => {
                write!(formatter, "{}G", byte_count >> 30)
            }
            Self::Bytes(byte_count) => {
                write!(formatter, "{}M", byte_count as f64 / f64::from(1 << 20))
            }
        }
    }
}

/// The maximum number of rows in a chunk; chosen automatically if `None`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ChunkRows(pub Option<NonZeroUsize>);

impl FromStr for ChunkRows {
    type Err = String;

    fn from_str(string: &str) -> Result<Self, String> {
        if string.eq_ignore_ascii_case("auto") {
            return Ok(Self(None));
        }
        string
            .parse()
            .map(|row_count| Self(Some(row_count)))
            .map_err(|_| "auto, or a number above 0".into())
    }
}

impl fmt::Display for ChunkRows {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Some(row_count) => row_count.fmt(formatter),
            None => formatter.write_str("auto"),
        }
    }
}

macro_rules! define_options {
    ($(#[doc = $doc:literal] $name:ident: $type:ty = $default:expr,)*) => {
        /// The `gpu.*` settings. Change one with `SET gpu.mode = 'force'`, or put them in the
        /// session's configuration before calling `with_gpu`.
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        pub struct GpuOptions { $(#[doc = $doc] pub $name: $type,)* }

        impl Default for GpuOptions {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl ExtensionOptions for GpuOptions {
            fn as_any(&self) -> &dyn Any {
                self
            }

            fn as_any_mut(&mut self) -> &mut dyn Any {
                self
            }

            fn cloned(&self) -> Box<dyn ExtensionOptions> {
                Box::new(self.clone())
            }

            fn set(&mut self, key: &str, value: &str) -> Result<()> {
                match key {
                    $(stringify!($name) => self.$name = parse_setting(key, value)?,)*
                    _ => return config_err!("there is no setting gpu.{key}; there are {}", [$(stringify!($name)),*].join(", ")),
                }
                Ok(())
            }

            fn entries(&self) -> Vec<ConfigEntry> {
                vec![$(ConfigEntry {
                    key: concat!("gpu.", stringify!($name)).into(),
                    value: Some(self.$name.to_string()),
                    description: $doc.trim(),
                },)*]
            }
        }
    };
}

define_options! {
    /// Where operators run: on the GPU where it is faster (auto), wherever it is supported (force), or never (off).
    mode: Mode = Mode::Auto,
    /// Whether an operator may fall back to the CPU (cpu), or the query fails and lists every reason (error).
    fallback: Fallback = Fallback::Cpu,
    /// The ordinal of the device to use.
    device: DeviceId = DeviceId::Ordinal(0),
    /// Whether columns stay cached on the device for later queries.
    cache: bool = true,
    /// The maximum device memory to allocate: a percentage of the free memory, a size, or auto (90%, or 25% on an integrated GPU).
    memory_limit: MemoryLimit = MemoryLimit::Auto,
    /// The maximum number of rows that a kernel processes at a time.
    chunk_rows: ChunkRows = ChunkRows(None),
    /// The time that a query waits for one kernel to compile before it falls back to the CPU.
    compile_timeout_ms: u64 = 30_000,
}

fn parse_setting<T: FromStr<Err: fmt::Display>>(key: &str, value: &str) -> Result<T> {
    value
        .parse()
        .map_err(|expected| config_datafusion_err!("gpu.{key} cannot be '{value}' ({expected})"))
}

impl ConfigExtension for GpuOptions {
    const PREFIX: &'static str = "gpu";
}

impl GpuOptions {
    /// Returns the settings in `config`, or the defaults if it has none.
    pub fn of(config: &ConfigOptions) -> Self {
        config.extensions.get::<Self>().cloned().unwrap_or_default()
    }

    pub(crate) fn to_kernel_settings(&self, gpu: &Gpu, is_profiled: bool) -> ExecutionSettings {
        ExecutionSettings {
            memory_limit: self.memory_limit.resolve_bytes(gpu),
            chunk_rows: self.chunk_rows.0.map(usize::from),
            compile_timeout: Duration::from_millis(self.compile_timeout_ms),
            profile: is_profiled,
        }
    }
}

/// Opens the device that `gpu.device` names. Each device is opened once per process.
///
/// # Errors
///
/// If the driver, NVRTC or the device is missing. The message says how to install it.
pub fn open_gpu(config: &ConfigOptions) -> Result<Arc<Gpu>> {
    Gpu::open(&GpuOptions::of(config).device).map_err(|error| exec_datafusion_err!("{error}"))
}
