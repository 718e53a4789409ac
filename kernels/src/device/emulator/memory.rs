//! Allocations with guard pages, which turn a buffer overrun into a segmentation fault.

use std::ffi::c_void;
use std::ptr;

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};

use crate::error::{Error, Result};

/// A mapping between two guard pages. The requested bytes end exactly at the second guard page.
pub(super) struct GuardedMemory {
    mapping: usize,
    mapped_byte_count: usize,
    end: usize,
    byte_count: usize,
}

impl GuardedMemory {
    pub(super) fn new(byte_count: usize) -> Result<Self> {
        // SAFETY: this only reads a system constant.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let usable_byte_count = byte_count.next_multiple_of(page_size);
        let mapped_byte_count = usable_byte_count + 2 * page_size;
        let flags = MAP_PRIVATE | MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let mapping =
            unsafe { libc::mmap(ptr::null_mut(), mapped_byte_count, PROT_NONE, flags, -1, 0) };
        if mapping == MAP_FAILED {
            return Err(Error::OutOfMemory { byte_count });
        }
        let memory = Self {
            mapping: mapping as usize,
            mapped_byte_count,
            end: mapping as usize + page_size + usable_byte_count,
            byte_count,
        };
        // SAFETY: the range lies in the new mapping.
        match unsafe {
            libc::mprotect(
                mapping.add(page_size),
                usable_byte_count,
                PROT_READ | PROT_WRITE,
            )
        } {
            0 => Ok(memory),
            _ => Err(Error::OutOfMemory { byte_count }),
        }
    }

    pub(super) fn start(&self) -> *mut u8 {
        (self.end - self.byte_count) as *mut u8
    }

    pub(super) fn end(&self) -> usize {
        self.end
    }
}

impl Drop for GuardedMemory {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping.
        unsafe { libc::munmap(self.mapping as *mut c_void, self.mapped_byte_count) };
    }
}
