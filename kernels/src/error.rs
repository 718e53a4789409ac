//! The error type of the crate.

use std::any::Any;
use std::sync::Arc;

/// A result whose default error type is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The reason why an operation on a device failed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// There is no usable device. The message names what is missing and how to install it.
    #[error("{0}")]
    Unavailable(String),
    /// An allocation exceeds the free device memory or the memory limit.
    #[error("out of GPU memory allocating {byte_count} bytes")]
    OutOfMemory {
        /// The requested size.
        byte_count: usize,
    },
    /// A compilation failed for a transient reason, or timed out. A retry may succeed.
    #[error("a GPU kernel did not compile: {0}")]
    Compile(String),
    /// The compiler reported an error in a kernel's source. A retry would fail too.
    #[error("a GPU kernel did not compile: {0}")]
    Rejected(String),
    /// A driver call returned an error status.
    #[error("the GPU driver failed: {0}")]
    Driver(String),
    /// An invariant does not hold. This is a bug.
    #[error("{0}")]
    Internal(String),
    /// A thread panicked. This is a bug.
    #[error("{context} panicked: {message}")]
    Panic {
        /// The component that panicked.
        context: String,
        /// The panic message.
        message: String,
    },
    /// An operation on a file, object store, process or thread failed.
    #[error("{context}: {source}")]
    Io {
        /// The operation that failed.
        context: String,
        /// The underlying error.
        source: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// An expression overflowed, divided by zero or failed a cast in at least one row.
    #[error("an expression overflowed, divided by zero or failed a cast")]
    RowError,
    /// The operation exceeds a documented limit, or has no kernel.
    #[error("{0}")]
    Unsupported(String),
    /// A Parquet page contradicts its header or the format specification.
    #[error("a Parquet page is corrupt, or uses a feature that the GPU decoder does not support")]
    CorruptPage {
        /// The index of the page's row group among those that were decoded together.
        row_group_index: usize,
    },
    /// A source failed, or the query was cancelled.
    #[error("the query was interrupted")]
    Interrupted,
}

impl Error {
    /// Returns an [`Error::Io`] for the failed operation `context`.
    pub fn from_io(
        context: impl Into<String>,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Self::Io {
            context: context.into(),
            source: source.into().into(),
        }
    }

    /// Returns an [`Error::Panic`] for the `payload` of a panic in the component `context`.
    pub fn from_panic(context: impl Into<String>, payload: Box<dyn Any + Send>) -> Self {
        let message = (payload.downcast_ref::<&str>().copied())
            .or_else(|| payload.downcast_ref::<String>().map(String::as_str))
            .unwrap_or("the panic payload is not a string");
        Self::Panic {
            context: context.into(),
            message: message.into(),
        }
    }

    /// Whether this is [`Error::Internal`] or [`Error::Panic`], which indicate a bug.
    pub fn is_internal(&self) -> bool {
        matches!(self, Self::Internal(_) | Self::Panic { .. })
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;

    use super::*;

    #[test]
    fn panic_error_is_internal_and_includes_the_panic_message() {
        let payloads: [(Box<dyn Any + Send>, _); 3] = [
            (Box::new("static"), "static"),
            (Box::new(String::from("formatted")), "formatted"),
            (Box::new(1), "the panic payload is not a string"),
        ];
        for (payload, expected_message) in payloads {
            let error = Error::from_panic("the compiler", payload);
            assert!(error.is_internal());
            assert_eq!(
                error.to_string(),
                format!("the compiler panicked: {expected_message}")
            );
        }
    }

    #[test]
    fn io_error_has_a_source_and_is_not_internal() {
        let error = Error::from_io("cannot write image.so", io::Error::other("disk full"));
        assert!(!error.is_internal());
        assert_eq!(error.to_string(), "cannot write image.so: disk full");
        assert_eq!(error.source().unwrap().to_string(), "disk full");
    }
}
