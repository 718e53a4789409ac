//! Loads the driver, and queries its devices without a context.

use std::ffi::{CStr, c_int};
use std::sync::LazyLock;
use std::{mem, ptr};

use libloading::Library;

use super::api::{self, Api, DeviceAttribute, DeviceHandle, Status};
use crate::device::describe_load_error;
use crate::error::{Error, Result};

const INSTALL_DRIVER_HINT: &str = "Install NVIDIA driver 525 or newer from \
    https://www.nvidia.com/drivers; a container also needs `--gpus all`";

/// The versioned name is first, because the other may be the CUDA toolkit's link-time stub.
const LIBRARY_NAMES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];

/// The initialized driver. It is never unloaded.
pub(super) struct Driver {
    pub(super) api: Api,
    /// The major and minor number of the newest CUDA version that it supports.
    pub(super) version: (u32, u32),
}

impl Driver {
    /// Loads and initializes the driver on the first call.
    pub(super) fn get_or_load() -> Result<&'static Self> {
        static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(Driver::load_library);
        DRIVER.as_ref().map_err(Error::clone)
    }

    fn load_library() -> Result<Self> {
        let create_error =
            |problem: &str| Error::Unavailable(format!("{problem}. {INSTALL_DRIVER_HINT}"));
        // SAFETY: the library is the driver, whose initializers are sound.
        let open_library = |name| unsafe { Library::new(name) }.ok();
        let library = (LIBRARY_NAMES.into_iter().find_map(open_library))
            .ok_or_else(|| create_error("the NVIDIA driver (libcuda) was not found"))?;
        // SAFETY: the library is the driver, and stays loaded.
        let api = unsafe { Api::bind_symbols(&library) };
        mem::forget(library);
        let api = api.map_err(|error| {
            let cause = describe_load_error(error);
            create_error(&format!("the NVIDIA driver is too old: {cause}"))
        })?;

        // SAFETY: zero is the only valid value of `flags`.
        match unsafe { (api.cuInit)(0) } {
            api::SUCCESS => {}
            api::ERROR_NO_DEVICE => {
                return Err(Error::Unavailable(
                    "the NVIDIA driver found no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
                        .into(),
                ));
            }
            status => {
                let cause = api.describe_status(status);
                return Err(create_error(&format!(
                    "the NVIDIA driver failed to initialize: {cause}"
                )));
            }
        }
        let mut version = 0;
        // SAFETY: the driver only writes `version`.
        api.check_status(unsafe { (api.cuDriverGetVersion)(&mut version) })?;
        let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
        if major < 12 {
            return Err(create_error(&format!(
                "the NVIDIA driver supports CUDA {major}.{minor}, but CUDA 12 or newer is required"
            )));
        }
        let version = (major, minor);
        Ok(Self { api, version })
    }

    pub(super) fn count_devices(&self) -> Result<usize> {
        let (api, mut device_count) = (&self.api, 0);
        // SAFETY: the driver only writes `device_count`.
        api.check_status(unsafe { (api.cuDeviceGetCount)(&mut device_count) })?;
        Ok(device_count as usize)
    }

    pub(super) fn get_device(&'static self, ordinal: usize) -> Result<PhysicalDevice> {
        let device_count = self.count_devices()?;
        if ordinal >= device_count {
            return Err(Error::Unavailable(format!(
                "GPU ordinal {ordinal} is out of range: the driver reports {device_count} devices"
            )));
        }
        let (api, ordinal, mut handle) = (&self.api, ordinal as c_int, 0);
        // SAFETY: the driver only writes `handle`.
        api.check_status(unsafe { (api.cuDeviceGet)(&mut handle, ordinal) })?;
        Ok(PhysicalDevice {
            api,
            ordinal,
            handle,
        })
    }
}

impl Api {
    pub(super) fn check_status(&self, status: Status) -> Result<()> {
        match status {
            api::SUCCESS => Ok(()),
            _ => Err(Error::Driver(self.describe_status(status))),
        }
    }

    fn describe_status(&self, status: Status) -> String {
        let mut message = ptr::null();
        // SAFETY: the driver only writes `message`.
        unsafe { (self.cuGetErrorString)(status, &mut message) };
        if message.is_null() {
            return format!("CUDA error {status}");
        }
        // SAFETY: a non-null `message` points to a static, NUL-terminated string.
        let message = unsafe { CStr::from_ptr(message) };
        format!("{} (CUDA error {status})", message.to_string_lossy())
    }
}

/// A device that the driver has enumerated.
#[derive(Clone, Copy)]
pub(super) struct PhysicalDevice {
    pub(super) api: &'static Api,
    pub(super) ordinal: c_int,
    pub(super) handle: DeviceHandle,
}

impl PhysicalDevice {
    pub(super) fn get_name(self) -> Result<String> {
        let mut name = [0; 256];
        let capacity = name.len() as c_int - 1;
        // SAFETY: the driver writes at most `capacity` bytes.
        let status =
            unsafe { (self.api.cuDeviceGetName)(name.as_mut_ptr(), capacity, self.handle) };
        self.api.check_status(status)?;
        // SAFETY: the last element of `name` is still NUL.
        let name = unsafe { CStr::from_ptr(name.as_ptr()) };
        Ok(name.to_string_lossy().into())
    }

    pub(super) fn get_attribute(self, attribute: DeviceAttribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the driver only writes `value`.
        let status = unsafe { (self.api.cuDeviceGetAttribute)(&mut value, attribute, self.handle) };
        self.api.check_status(status).map(|()| value as u32)
    }

    pub(super) fn get_total_memory(self) -> Result<usize> {
        let mut byte_count = 0;
        // SAFETY: the driver only writes `byte_count`.
        let status = unsafe { (self.api.cuDeviceTotalMem_v2)(&mut byte_count, self.handle) };
        self.api.check_status(status).map(|()| byte_count)
    }
}
