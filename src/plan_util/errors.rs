//! Converts DataFusion's and Tokio's errors to the kernel crate's error variants.

use datafusion::error::DataFusionError;
use datafusion_cuda_kernels::Error;
use tokio::task::JoinError;

/// The `context` of an [`Error::Panic`] in code that the CPU plan would run too, such as a UDF.
pub(crate) const CPU_PLAN_PANIC_CONTEXT: &str = "a CPU operator or expression";

const TASK_PANIC_CONTEXT: &str = "a transfer task";

/// Converts the failure of a task that reads, uploads or downloads data.
pub(crate) fn convert_join_error(error: JoinError) -> Error {
    match error.try_into_panic() {
        Ok(payload) => Error::from_panic(TASK_PANIC_CONTEXT, payload),
        Err(_) => Error::Interrupted,
    }
}

/// Returns the panic that caused `error`, if any.
pub(crate) fn find_panic(error: &DataFusionError) -> Option<Error> {
    match error.find_root() {
        DataFusionError::ExecutionJoin(source) if source.is_panic() => Some(Error::Panic {
            context: TASK_PANIC_CONTEXT.into(),
            message: source.to_string(),
        }),
        DataFusionError::External(source) => (source.downcast_ref())
            .filter(|source| matches!(source, Error::Panic { .. }))
            .cloned(),
        _ => None,
    }
}

/// Converts the failure to read or buffer a scan's input.
pub(crate) fn convert_read_error(error: DataFusionError) -> Error {
    find_panic(&error).unwrap_or_else(|| match error.find_root() {
        DataFusionError::ResourcesExhausted(_) => Error::Unsupported(error.to_string()),
        _ => Error::from_io("cannot read the input of a GPU operator", error),
    })
}

/// Converts an error that only a broken invariant can cause.
pub(crate) fn to_internal_error(error: DataFusionError) -> Error {
    Error::Internal(error.strip_backtrace())
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[tokio::test]
    async fn read_errors_are_classified_by_their_root_cause() {
        let convert_error = |error: DataFusionError| convert_read_error(error.context("scan"));
        let io_error = convert_error(io::Error::other("disk failure").into());
        assert!(matches!(io_error, Error::Io { .. }), "{io_error:?}");

        let pool_error = convert_error(DataFusionError::ResourcesExhausted("pool".into()));
        assert!(
            matches!(pool_error, Error::Unsupported(_)),
            "{pool_error:?}"
        );

        let join_error = tokio::spawn(async { panic!("injected") })
            .await
            .unwrap_err();
        let panic_error = convert_error(DataFusionError::ExecutionJoin(Box::new(join_error)));
        assert!(panic_error.is_internal(), "{panic_error:?}");
        assert!(panic_error.to_string().contains("injected"));
    }
}
