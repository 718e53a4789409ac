//! Builds the case mapping tables, in the layout that `cuda/casing.cuh` documents.
//!
//! They are derived from the standard library's case conversions, so they have the same Unicode
//! version as the rest of the program.

use std::sync::{Arc, LazyLock};

use super::{DeviceTable, DeviceType, Expr, function};

const PAGE_SIZE: usize = 64;
const PAGE_COUNT: usize = 2048;
/// The code point ranges that contain cased or case-ignorable characters.
const CASED_RANGES: [std::ops::Range<u32>; 2] =
    [0..(PAGE_SIZE * PAGE_COUNT) as u32, 0xE_0000..0xE_0200];

#[derive(Debug)]
enum CaseMapping {
    Lower,
    Upper,
}

impl DeviceTable for CaseMapping {
    fn device_type(&self) -> DeviceType {
        DeviceType::CaseTable
    }

    fn as_bytes(&self) -> &[u8] {
        static LOWER: LazyLock<Vec<u8>> =
            LazyLock::new(|| build_case_table(char::to_lowercase, &build_property_runs()));
        static UPPER: LazyLock<Vec<u8>> =
            LazyLock::new(|| build_case_table(char::to_uppercase, &[]));
        match self {
            Self::Lower => &LOWER,
            Self::Upper => &UPPER,
        }
    }
}

impl Expr {
    /// Converts this string to lower case, as [`str::to_lowercase`] does.
    pub fn to_lowercase(&self) -> Self {
        let table = Self::table(Arc::new(CaseMapping::Lower));
        Self::call(&function::LOWER, [self.clone(), table])
    }

    /// Converts this string to upper case, as [`str::to_uppercase`] does.
    pub fn to_uppercase(&self) -> Self {
        let table = Self::table(Arc::new(CaseMapping::Upper));
        Self::call(&function::UPPER, [self.clone(), table])
    }
}

fn build_case_table<I: Iterator<Item = char>>(convert: fn(char) -> I, runs: &[u32]) -> Vec<u8> {
    let build_entry = |code: usize| {
        let mut entry = [0; 8];
        if let Some(c) = char::from_u32(code as u32).filter(|&c| !convert(c).eq([c])) {
            let mapped: String = convert(c).collect();
            entry[..7][..mapped.len()].copy_from_slice(mapped.as_bytes());
            entry[7] = mapped.len() as u8;
        }
        entry
    };
    let (mut page_indices, mut pages) = (Vec::new(), vec![[[0; 8]; PAGE_SIZE]]);
    for first_code_point in (0..PAGE_SIZE * PAGE_COUNT).step_by(PAGE_SIZE) {
        let page = std::array::from_fn(|offset| build_entry(first_code_point + offset));
        if page == pages[0] {
            page_indices.push(0);
        } else {
            page_indices
                .push(u8::try_from(pages.len()).expect("fewer than 256 pages have case mappings"));
            pages.push(page);
        }
    }
    let pages = pages.as_flattened().as_flattened();
    let header = [runs.len() as u32, (PAGE_COUNT + 8 + pages.len()) as u32];
    let [header, runs] = [&header[..], runs].map(bytemuck::cast_slice::<u32, u8>);
    [&page_indices, header, pages, runs].concat()
}

/// Returns the `CaseTable::Property` of `c`. The standard library exposes it only through whether a
/// sigma after `c` is lowercased as a final sigma.
fn get_case_property(c: char) -> u32 {
    let is_final_sigma = |prefix: &str| format!("{prefix}{c}Σ").to_lowercase().ends_with('ς');
    match is_final_sigma("a") {
        false => 0,
        true if is_final_sigma("") => 1,
        true => 2,
    }
}

fn build_property_runs() -> Vec<u32> {
    let (mut runs, mut current_property) = (Vec::new(), 0);
    for c in CASED_RANGES
        .into_iter()
        .flatten()
        .filter_map(char::from_u32)
    {
        let property = get_case_property(c);
        if property != current_property {
            runs.push((u32::from(c) - 1) * 4 + current_property);
            current_property = property;
        }
    }
    runs.push(u32::from(char::MAX) * 4 + current_property);
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_outside_cased_ranges_have_no_case_properties() {
        let is_in_cased_range = |c: &char| {
            let code = u32::from(*c);
            CASED_RANGES
                .iter()
                .any(|range| range.contains(&code) && range.contains(&(code + 1)))
        };
        for c in (char::MIN..=char::MAX).filter(|c| !is_in_cased_range(c)) {
            assert!(
                get_case_property(c) == 0 && c.to_lowercase().eq([c]) && c.to_uppercase().eq([c])
            );
        }
    }
}
