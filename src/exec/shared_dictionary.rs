//! One dictionary for all batches of a result column that has 8-bit or 16-bit keys.
//!
//! Arrow concatenates batches with the same dictionary exactly. It merges different ones with
//! duplicates, which overflows narrow keys although the distinct values would fit.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringArray, UInt32Array, make_array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{HashMap, HashSet};
use datafusion::error::Result;

use crate::source::{SourceDictionary, get_narrow_key_capacity};

pub(super) struct SharedDictionary {
    values: ArrayRef,
    keys_by_value: HashMap<String, u32>,
}

/// The distinct non-NULL values of a string array.
pub(super) fn collect_distinct_values(strings: &ArrayRef) -> Result<HashSet<String>> {
    let views = cast(strings, &DataType::Utf8View)?;
    let distinct_values: HashSet<_> = views.as_string_view().iter().flatten().collect();
    Ok(distinct_values.into_iter().map(String::from).collect())
}

impl SharedDictionary {
    fn try_new(values: ArrayRef) -> Result<Self> {
        let views = cast(&values, &DataType::Utf8View)?;
        let entries = views.as_string_view().iter().zip(0..);
        let entries = entries.filter_map(|(value, key)| Some((value?.to_string(), key)));
        Ok(Self {
            keys_by_value: entries.collect(),
            values,
        })
    }

    fn contains_all(&self, values: &HashSet<String>) -> bool {
        values
            .iter()
            .all(|value| self.keys_by_value.contains_key(value))
    }

    /// A dictionary for `field` that has `required_values`, or `None` if its keys cannot index that
    /// many. In order of preference: `current`, an input's, and `current` with the missing values.
    pub fn select_dictionary(
        field: &Field,
        mut required_values: HashSet<String>,
        current: Option<Arc<Self>>,
        source_dictionaries: &[SourceDictionary],
    ) -> Result<Option<Arc<Self>>> {
        let (DataType::Dictionary(_, value_type), Some(key_capacity)) = (
            field.data_type(),
            get_narrow_key_capacity(field.data_type()),
        ) else {
            return Ok(None);
        };
        if current
            .as_ref()
            .is_some_and(|current| current.contains_all(&required_values))
        {
            return Ok(current);
        }

        let mut candidates: Vec<_> = source_dictionaries.iter().collect();
        candidates.retain(|source| {
            source.field.data_type() == field.data_type() && source.values.len() <= key_capacity
        });
        candidates.sort_by_key(|source| source.field.name() != field.name());
        for source in candidates {
            let candidate = Self::try_new(source.values.clone())?;
            if candidate.contains_all(&required_values) {
                return Ok(Some(Arc::new(candidate)));
            }
        }

        if let Some(current) = current {
            required_values.extend(current.keys_by_value.keys().cloned());
        }
        if required_values.len() > key_capacity {
            return Ok(None);
        }
        let mut values = Vec::from_iter(required_values);
        values.sort_unstable();
        let values = cast(&StringArray::from(values), value_type)?;
        Ok(Some(Arc::new(Self::try_new(values)?)))
    }

    /// Encodes `strings`, all of which are in this dictionary, as the dictionary type `data_type`.
    pub fn encode_column(&self, strings: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
        let DataType::Dictionary(key_type, _) = data_type else {
            return Ok(cast(strings, data_type)?);
        };
        let views = cast(strings, &DataType::Utf8View)?;
        let values = views.as_string_view().iter();
        let keys: UInt32Array = values
            .map(|value| Some(self.keys_by_value[value?]))
            .collect();
        let builder = cast(&keys, key_type)?.into_data().into_builder();
        let builder = builder
            .data_type(data_type.clone())
            .add_child_data(self.values.to_data());
        Ok(make_array(builder.build()?))
    }
}
