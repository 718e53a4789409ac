//! Checks that emulated kernels also compile with NVRTC, which needs no GPU.

use crate::device::Nvrtc;
use crate::device::cuda::MIN_ARCHITECTURE;
use crate::error::{Error, Result};

pub(super) struct NvrtcCheck {
    nvrtc: Nvrtc,
    architectures: Vec<u32>,
}

impl NvrtcCheck {
    /// Parses `setting`, the value of `DATAFUSION_CUDA_NVRTC_CHECK`. Returns `None` if it is
    /// disabled.
    pub fn new(setting: &str) -> Result<Option<Self>> {
        let select_all = match setting {
            "" | "0" => return Ok(None),
            "1" => false,
            "all" => true,
            _ => {
                return Err(Error::Unavailable(format!(
                    "DATAFUSION_CUDA_NVRTC_CHECK must be 0, 1 or all, but is {setting:?}"
                )));
            }
        };
        let nvrtc = Nvrtc::load(None)?;
        let architectures = select_architectures(nvrtc.architectures(), select_all);
        log::info!("kernels are checked for the architectures {architectures:?}");
        Ok(Some(Self {
            nvrtc,
            architectures,
        }))
    }

    pub fn get_identity(&self) -> String {
        format!("{} {:?}", self.nvrtc.get_identity(), self.architectures)
    }

    pub fn check_source(&self, source: &str) -> Result<()> {
        self.architectures.iter().try_for_each(|&architecture| {
            match self.nvrtc.compile_source(source, architecture) {
                Err(Error::Rejected(log)) => {
                    Err(Error::Rejected(format!("for sm_{architecture}, {log}")))
                }
                result => result.map(drop),
            }
        })
    }
}

/// Returns the supported architectures in `candidates`: all if `select_all`, else the oldest and
/// newest.
fn select_architectures(mut candidates: Vec<u32>, select_all: bool) -> Vec<u32> {
    candidates.retain(|architecture| *architecture >= MIN_ARCHITECTURE);
    candidates.sort_unstable();
    if !select_all && candidates.len() > 2 {
        candidates.drain(1..candidates.len() - 1);
    }
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selection_spans_supported_architectures() {
        let candidates = [50, 70, 90, 120, 75];
        assert_eq!(select_architectures(candidates.to_vec(), false), [70, 120]);
        assert_eq!(
            select_architectures(candidates.to_vec(), true),
            [70, 75, 90, 120]
        );
    }
}
