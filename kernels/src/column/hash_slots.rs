//! The storage of a hash table.

use crate::runtime::Buffer;

/// The `capacity` slots of a hash table, `stride` words apart.
#[derive(Debug, Clone)]
pub(crate) struct HashSlots {
    pub buffer: Buffer,
    pub capacity: usize,
    pub stride: usize,
}
