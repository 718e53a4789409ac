//! The source code of a compilation unit.

use std::hash::{Hash, Hasher};

use crate::error::{Error, Result};

pub(super) const MAX_SOURCE_BYTES: usize = 1 << 20;

/// A compilation unit: `headers` in order, then `body`.
///
/// Headers are compared by address, so that a cache lookup never reads their contents.
#[derive(Debug, Clone)]
pub(crate) struct Program {
    /// The source code of headers of the device library.
    pub headers: Vec<&'static str>,
    /// The generated code.
    pub body: String,
    /// The names of the `extern "C"` kernels to load.
    pub kernel_names: &'static [&'static str],
}

impl Program {
    fn iter_header_addresses(&self) -> impl Iterator<Item = (*const u8, usize)> {
        (self.headers.iter()).map(|header| (header.as_ptr(), header.len()))
    }

    /// Concatenates the headers and the body. Fails if they exceed [`MAX_SOURCE_BYTES`].
    pub(super) fn build_source(&self) -> Result<String> {
        let source = [&self.headers[..], &[&self.body]].concat().join("\n");
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::Unsupported(format!(
                "the kernel's source is {} bytes, over the limit of {MAX_SOURCE_BYTES}",
                source.len()
            )));
        }
        Ok(source)
    }

    pub(super) fn find_kernel_index(&self, kernel_name: &str) -> Result<usize> {
        let index = self
            .kernel_names
            .iter()
            .position(|name| *name == kernel_name);
        index.ok_or_else(|| {
            Error::Internal(format!(
                "the kernel {kernel_name} is not among the program's kernels {:?}",
                self.kernel_names
            ))
        })
    }
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        (self.iter_header_addresses()).eq(other.iter_header_addresses())
            && self.body == other.body
            && self.kernel_names == other.kernel_names
    }
}

impl Eq for Program {}

impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.iter_header_addresses()).for_each(|address| address.hash(state));
        self.body.hash(state);
    }
}
