//! Encodes join and group keys as one dense integer or, if that is impossible, as a hash.

use crate::ir::{Expr, OverflowMode, function};
use crate::lir::KeyLookup;
use crate::types::{PhysicalType, ValueRange};

/// The mixed-radix digit of one key in a packed key.
#[derive(Debug, Clone)]
struct Digit {
    range: ValueRange,
    /// Whether code 0 is reserved for NULL.
    has_null_code: bool,
}

impl Digit {
    fn get_radix(&self) -> Option<i128> {
        i128::try_from(self.range.get_span())
            .ok()?
            .checked_add(1 + i128::from(self.has_null_code))
    }

    fn get_base(&self) -> Expr {
        Expr::int(self.range.lo) - Expr::int(self.has_null_code)
    }
}

/// A mixed-radix encoding of all value combinations of a list of integer keys.
#[derive(Debug, Clone)]
pub(super) struct KeyPacker {
    digits: Vec<(Digit, i128)>,
    /// The number of possible packed keys.
    pub domain_size: usize,
}

impl KeyPacker {
    /// Returns `None` if `keys` are not all integers or booleans, or need more than 63 bits.
    pub fn try_from_keys(keys: &[Expr], nulls_equal: bool) -> Option<Self> {
        let mut packer = Self {
            digits: Vec::new(),
            domain_size: 1,
        };
        for key in keys {
            let digit = Digit {
                range: key.range(),
                has_null_code: nulls_equal && key.is_nullable(),
            };
            let radix = digit.get_radix().filter(|_| {
                matches!(key.physical_type(), PhysicalType::Int | PhysicalType::Bool)
            })?;
            packer.domain_size =
                i64::try_from(radix.checked_mul(packer.domain_size as i128)?).ok()? as usize;
            packer.digits.push((digit, radix));
        }
        Some(packer)
    }

    /// Packs `keys`, the first being the most significant. The result is NULL if a key has no code.
    pub fn pack_keys(&self, keys: &[Expr]) -> Expr {
        let encode_key = |key: &Expr, digit: &Digit| {
            let code = key
                .to_numeric()
                .restrict_to_range(digit.range, OverflowMode::Null)
                - digit.get_base();
            if digit.has_null_code {
                key.is_null().if_else(Expr::int(0), code)
            } else {
                code
            }
        };
        let digit_codes = keys
            .iter()
            .zip(&self.digits)
            .map(|(key, (digit, radix))| (encode_key(key, digit), *radix));
        let packed_key = digit_codes
            .reduce(|(packed_key, _), (code, radix)| (packed_key * Expr::int(radix) + code, radix));
        packed_key.map_or(Expr::int(0), |(packed_key, _)| packed_key)
    }

    /// Decodes `packed_key` into its keys, as integers.
    pub fn unpack_keys(&self, packed_key: &Expr) -> Vec<Expr> {
        let mut weight = self.domain_size as i128;
        let unpack_digit = |(digit, radix): &(Digit, i128)| {
            weight /= radix;
            let code = match self.digits.len() {
                1 => packed_key.clone(),
                _ => packed_key.clone() / Expr::int(weight) % Expr::int(*radix),
            };
            (code + digit.get_base()).restrict_to_range(digit.range, OverflowMode::Null)
        };
        self.digits.iter().map(unpack_digit).collect()
    }
}

/// Returns a 64-bit hash that is independent of the storage layout of `keys`. Unless `nulls_equal`
/// is set, it is NULL if any key is NULL.
pub(super) fn hash_keys(keys: &[Expr], nulls_equal: bool) -> Expr {
    keys.iter().fold(Expr::int(1), |seed, key| {
        let hash = match key.physical_type() {
            PhysicalType::String => Expr::call(&function::HASH_STRING, [seed.clone(), key.clone()]),
            _ => Expr::call(&function::HASH_NUMBER, [seed.clone(), key.to_numeric()]),
        };
        if nulls_equal {
            hash.if_null(seed + Expr::int(1))
                .restrict_to_range(ValueRange::I64, OverflowMode::Wrap)
        } else {
            hash
        }
    })
}

/// Describes a lookup of `probe_keys` among `row_count` rows with `build_keys`.
pub(super) fn build_key_lookup(
    probe_keys: &[Expr],
    build_keys: &[Expr],
    row_count: usize,
    nulls_equal: bool,
) -> KeyLookup {
    let build_keys = Expr::substitute_row_index(build_keys, &Expr::candidate_index(row_count));
    let compare_keys = |(probe_key, build_key): (&Expr, &Expr)| {
        if nulls_equal {
            probe_key.is_not_distinct_from(build_key)
        } else {
            probe_key.equals(build_key)
        }
    };
    KeyLookup {
        is_equal: Expr::all(probe_keys.iter().zip(&build_keys).map(compare_keys)),
        hash: hash_keys(probe_keys, nulls_equal),
        keys: probe_keys.to_vec(),
    }
}

/// Returns the dictionary code of `key` if its dictionary has distinct values, and otherwise `key`.
pub(super) fn get_grouping_key(key: &Expr) -> &Expr {
    key.as_string_reference()
        .filter(|(strings, _)| strings.is_distinct())
        .map_or(key, |(_, code)| code)
}

/// Applies [`get_grouping_key`] to each of `keys`.
pub(super) fn get_grouping_keys<'a>(keys: impl IntoIterator<Item = &'a Expr>) -> Vec<Expr> {
    keys.into_iter().map(get_grouping_key).cloned().collect()
}
