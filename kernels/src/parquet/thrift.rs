//! A strict reader for the subset of Thrift's compact protocol that page headers use.
//!
//! The parquet crate reads a known field as its declared type, whatever its wire type is, and lets
//! a repeated field replace the earlier one. This reader rejects both, so that the two readers
//! agree on all input that this one accepts.

const BOOLEAN_TRUE: u8 = 1;
const BOOLEAN_FALSE: u8 = 2;
const I8: u8 = 3;
const I16: u8 = 4;
const I32: u8 = 5;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const STRUCT: u8 = 12;

/// The maximum nesting depth of structs in a skipped field.
const MAX_SKIP_DEPTH: usize = 8;

/// Removes a ULEB128 number from the start of `bytes`.
pub(super) fn read_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 127) << shift;
        if byte < 128 {
            return Some(value);
        }
    }
    None
}

fn read_zigzag(bytes: &mut &[u8]) -> Option<i64> {
    read_varint(bytes).map(|value| (value >> 1) as i64 ^ -((value & 1) as i64))
}

/// Removes a struct from the start of `bytes`, and calls `read_field` with the id and the value of
/// each field. Returns `None` if the struct is truncated, or its ids are not strictly ascending.
pub(super) fn read_struct(
    bytes: &mut &[u8],
    read_field: &mut dyn FnMut(i16, FieldValue) -> Option<()>,
) -> Option<()> {
    let mut id = 0i16;
    loop {
        let byte = *bytes.split_off_first()?;
        id = match byte >> 4 {
            _ if byte == 0 => return Some(()),
            0 => (i16::try_from(read_zigzag(bytes)?).ok()).filter(|next_id| *next_id > id)?,
            delta => id.checked_add(delta.into())?,
        };
        let wire_type = byte & 15;
        read_field(id, FieldValue { wire_type, bytes })?;
    }
}

/// The unread value of a field. Each method returns `None` if the value has another wire type.
pub(super) struct FieldValue<'a, 'b> {
    wire_type: u8,
    bytes: &'a mut &'b [u8],
}

impl FieldValue<'_, '_> {
    pub fn read_bool(self) -> Option<bool> {
        matches!(self.wire_type, BOOLEAN_TRUE | BOOLEAN_FALSE)
            .then_some(self.wire_type == BOOLEAN_TRUE)
    }

    pub fn read_i32(self) -> Option<i32> {
        if self.wire_type != I32 {
            return None;
        }
        read_zigzag(self.bytes)?.try_into().ok()
    }

    /// Reads an `i32` that must not be negative.
    pub fn read_size(self) -> Option<usize> {
        self.read_i32()?.try_into().ok()
    }

    pub fn read_struct(
        self,
        read_field: &mut dyn FnMut(i16, FieldValue) -> Option<()>,
    ) -> Option<()> {
        if self.wire_type != STRUCT {
            return None;
        }
        read_struct(self.bytes, read_field)
    }

    /// Skips a value of any type except a collection.
    pub fn skip_value(self) -> Option<()> {
        self.skip_nested_value(0)
    }

    fn skip_nested_value(self, depth: usize) -> Option<()> {
        let byte_count = match self.wire_type {
            BOOLEAN_TRUE | BOOLEAN_FALSE => 0,
            I8 => 1,
            I16 | I32 | I64 => return read_varint(self.bytes).map(drop),
            DOUBLE => 8,
            BINARY => read_varint(self.bytes)?.try_into().ok()?,
            STRUCT if depth < MAX_SKIP_DEPTH => {
                return self.read_struct(&mut |_, value| value.skip_nested_value(depth + 1));
            }
            _ => return None,
        };
        self.bytes.split_off(..byte_count).map(drop)
    }
}
