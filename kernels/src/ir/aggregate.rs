//! Aggregate expressions, including multi-pass ones, and the plans that group rows.

use std::sync::Arc;

use super::{Aggregate, Expr, Plan};
use crate::types::{PhysicalType, ValueRange};

/// An aggregate that yields one value per group. NULL inputs are ignored.
#[derive(Debug, Clone)]
pub enum AggregateExpr {
    /// An aggregate that needs only one pass over the rows.
    SinglePass(Aggregate),
    /// The sum of squared deviations of 64-bit floats from their mean, or NULL if there are none.
    /// The caller guarantees that the sum is finite.
    SquaredDeviations(Expr),
    /// The integer at `position` in ascending order, or NULL if there are no values. Aggregates
    /// whose `value`s are clones of one expression share a sort.
    OrderStatistic {
        /// The integer expression to sort by.
        value: Expr,
        /// The zero-based index. Its only input column is the group's value count.
        position: Expr,
    },
}

impl AggregateExpr {
    /// Returns the physical type of the result.
    pub fn physical_type(&self) -> PhysicalType {
        match self {
            Self::SinglePass(aggregate) => aggregate.physical_type(),
            Self::SquaredDeviations(value) | Self::OrderStatistic { value, .. } => {
                value.physical_type()
            }
        }
    }

    /// Appends each distinct argument of `aggregates` to `columns`, and replaces the argument with a
    /// reference to that column.
    pub(crate) fn project_arguments(aggregates: &mut [Self], columns: &mut Vec<Expr>) {
        let first_index = columns.len();
        let mut project_argument = |value: &mut Expr| {
            let existing_index =
                (first_index..columns.len()).find(|index| columns[*index].id() == value.id());
            let index = existing_index.unwrap_or(columns.len());
            columns.extend(existing_index.is_none().then(|| value.clone()));
            *value = value.as_input(index);
        };
        for aggregate in aggregates {
            match aggregate {
                Self::SinglePass(Aggregate {
                    value, distinct, ..
                }) => {
                    [value]
                        .into_iter()
                        .chain(distinct)
                        .for_each(&mut project_argument);
                }
                Self::SquaredDeviations(value) | Self::OrderStatistic { value, .. } => {
                    project_argument(value)
                }
            }
        }
    }
}

impl Expr {
    /// A reference to input column `index`, with the physical type and range of `self`.
    pub fn as_input(&self, index: usize) -> Self {
        Self::input(index, self.physical_type(), self.range())
    }
}

/// One grouping set of [`Plan::new_grouping_sets`].
#[derive(Debug, Clone)]
pub struct GroupingSet {
    /// The keys. Their count and physical types are equal in all sets, and one identifies the set.
    pub keys: Vec<Expr>,
    /// Whether the keys are all literals, and their group exists even if the input is empty.
    pub is_grand_total: bool,
}

impl Plan {
    /// Builds a plan with one row per distinct key: `keys`, then `aggregates`. If `keys` is empty,
    /// it has exactly one row.
    pub fn new_aggregate(
        input: Arc<Self>,
        keys: Vec<Expr>,
        aggregates: Vec<AggregateExpr>,
    ) -> Self {
        let as_single_pass = |aggregate: &AggregateExpr| match aggregate {
            AggregateExpr::SinglePass(aggregate) => Some(aggregate.clone()),
            _ => None,
        };
        if let Some(single_pass_aggregates) = aggregates.iter().map(as_single_pass).collect() {
            return Self::Aggregate {
                input,
                keys,
                aggregates: single_pass_aggregates,
            };
        }
        let (mut columns, mut aggregates) = (keys.clone(), aggregates);
        AggregateExpr::project_arguments(&mut aggregates, &mut columns);
        Self::MultiPassAggregate {
            input: Arc::new(Self::Project(input, columns)),
            key_count: keys.len(),
            aggregates,
        }
    }

    /// Builds a plan for the groups of all `sets` that reads `input` once. `sets` must not be empty.
    pub fn new_grouping_sets(
        input: Arc<Self>,
        sets: &[GroupingSet],
        mut aggregates: Vec<AggregateExpr>,
    ) -> Self {
        let mut columns = sets[0].keys.clone();
        AggregateExpr::project_arguments(&mut aggregates, &mut columns);
        let arguments = columns.split_off(sets[0].keys.len());
        // The range of a key column is the union of its ranges in all sets.
        let keys = columns.iter().enumerate().map(|(index, key)| {
            let keys = sets.iter().map(|set| &set.keys[index]);
            let ranges = keys.filter(|key| !key.is_null_literal()).map(Expr::range);
            let range = ranges.reduce(ValueRange::union).unwrap_or(key.range());
            Expr::input(index, key.physical_type(), range)
        });

        // A row of NULLs, which the aggregates ignore, guarantees that each grand total has a group.
        let empty_input = Arc::new(Self::Limit {
            input: input.clone(),
            skip: 0,
            fetch: Some(0),
        });
        let single_row = Arc::new(Self::new_aggregate(empty_input, Vec::new(), Vec::new()));
        let nulls: Vec<_> = arguments
            .iter()
            .map(|value| Expr::null(value.physical_type()))
            .collect();
        let grand_totals = sets
            .iter()
            .filter(|set| set.is_grand_total)
            .map(|set| [&set.keys[..], &nulls].concat());
        let projections = sets.iter().map(|set| [&set.keys[..], &arguments].concat());
        let union_inputs = [Self::Expand(input, projections.collect())]
            .into_iter()
            .chain(grand_totals.map(|grand_total| Self::Project(single_row.clone(), grand_total)));
        Self::new_aggregate(
            Arc::new(Self::Union(union_inputs.map(Arc::new).collect())),
            keys.collect(),
            aggregates,
        )
    }
}
