//! The reason why an operator or an expression stays on the CPU.

/// The reason why an operator or an expression stays on the CPU, as `gpu_explain` shows it.
#[derive(Debug, Clone)]
pub(crate) struct UnsupportedReason(pub String);

impl<E: std::error::Error> From<E> for UnsupportedReason {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

/// Returns from the enclosing function with a formatted reason as its error.
macro_rules! unsupported {
    ($($format:tt)*) => { return Err($crate::plan_util::UnsupportedReason(format!($($format)*))) };
}
pub(crate) use unsupported;
