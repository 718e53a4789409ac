//! Expressions as immutable directed acyclic graphs. A shared node is evaluated once.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::ArrayRef;

use super::DeviceType;
use super::function::Function;
use super::properties::ExprProperties;
use crate::column::{Array, HashSlots};
use crate::regex::Automaton;
use crate::types::{Arithmetic, PhysicalType, ValueRange};

/// A comparison operator for integers, booleans or strings.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variant names are self-explanatory")]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

/// The handling of an integer that is outside a required range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OverflowMode {
    /// The kernel raises a row error.
    RowError,
    /// The kernel reports [`crate::Error::Internal`]: the caller guarantees the range.
    InternalError,
    /// The result is NULL.
    Null,
    /// The value wraps around. The range must be that of an integer type of up to 64 bits.
    Wrap,
}

/// A lookup table that is passed to a device function as an argument.
pub(crate) trait DeviceTable: std::fmt::Debug + Send + Sync {
    /// Returns the device type that wraps the table's address.
    fn device_type(&self) -> DeviceType;
    /// Returns the serialized table.
    fn as_bytes(&self) -> &[u8];
}

/// The operation of a node. Unless stated otherwise, the result is NULL if any argument is NULL.
#[derive(Debug, Clone)]
pub(crate) enum Op {
    /// A column of the operator's input. Replaced when the expression is bound to data.
    Input {
        index: usize,
        physical_type: PhysicalType,
        range: ValueRange,
    },
    /// The index of the current row. The field is the row count.
    RowIndex(usize),
    /// The index of the row that a search or a comparison tests. The field is the row count.
    CandidateIndex(usize),
    Null(PhysicalType),
    /// A boolean, an integer, or the bit pattern of a float.
    NumericLiteral(PhysicalType, i128),
    StringLiteral(Arc<str>),
    /// Valid only as an argument of a call.
    Table(Arc<dyn DeviceTable>),
    /// `(position)`: an element of a host array. Binding converts it to a load.
    LoadFromHost(ArrayRef),
    /// `(position)`: an element of a device array.
    Load(Array),
    /// Three-valued. An operand raises no row error if an earlier one determines the result.
    And,
    Or,
    Not,
    /// Never NULL.
    IsNull,
    /// `(a, b)`: equal, or both NULL. Never NULL.
    IsNotDistinctFrom,
    /// `(condition, value)..., otherwise`. Only the selected value is evaluated.
    Case,
    /// `(value, fallback)`: `fallback` if `value` is NULL, otherwise `value`. Both are evaluated.
    IfNull,
    /// `(condition, value)`: `value` if `condition` is true, otherwise NULL.
    NullUnless,
    /// `(condition, value)`: `value`. Raises a row error if `condition` is false.
    Require,
    /// `(code)`: true. Raises the [`super::RowError`] with `code` if it is nonzero.
    Raise,
    /// `(value, others...)`: `value`. `others` are evaluated only for their row errors.
    EvaluateAfter,
    /// `(value)`: `value`, with the overflow mode applied if it is outside the range.
    RestrictToRange(ValueRange, OverflowMode),
    /// `(a, b)`. On 128-bit overflow, raises a row error if `checked` and wraps otherwise.
    Arithmetic {
        op: Arithmetic,
        checked: bool,
    },
    Compare(Comparison),
    /// A device function call. Binding converts one that builds a string to a load.
    Call(&'static Function),
    /// `(string)`: whether the automaton accepts `string`.
    RegexMatch(Arc<Automaton>),
    /// `(test, key)`: the first candidate that fails `test`. The field is the candidate count.
    BinarySearch(usize),
    /// `(equal, hash, keys...)`: the index of the candidate for which `equal` is true, or NULL if
    /// there is none or `hash` is NULL. The second field is the row count.
    HashLookup(HashSlots, usize),
}

/// The input columns that an expression depends on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum InputDependency {
    None,
    One(usize),
    Many,
}

#[derive(Debug)]
struct Node {
    op: Op,
    args: Vec<Expr>,
    properties: ExprProperties,
}

/// An expression that yields one value per row.
#[derive(Debug, Clone)]
pub struct Expr(Arc<Node>);

impl Expr {
    pub(crate) fn new(op: Op, mut args: Vec<Expr>) -> Self {
        match &op {
            Op::RestrictToRange(range, _) if range.contains_range(args[0].range()) => {
                args.swap_remove(0)
            }
            Op::IsNull if !args[0].is_nullable() => Self::boolean(false).evaluate_after(&args),
            Op::EvaluateAfter if !args[1..].iter().any(|other| other.properties().is_fallible) => {
                args.swap_remove(0)
            }
            Op::IfNull if !args[0].is_nullable() => args.swap_remove(0),
            Op::Not if matches!(args[0].op(), Op::NumericLiteral(..)) => {
                Self::boolean(args[0].is_boolean_literal(false))
            }
            Op::Case if args.len() == 1 => args.swap_remove(0),
            Op::Case | Op::NullUnless | Op::Require if args[0].is_boolean_literal(true) => {
                args.swap_remove(1)
            }
            Op::Case if args[0].is_boolean_literal(false) => Self::new(op, args.split_off(2)),
            _ => {
                let properties = ExprProperties::infer(&op, &args);
                Self(Arc::new(Node {
                    op,
                    args,
                    properties,
                }))
            }
        }
    }

    /// Returns the physical type of the result.
    pub fn physical_type(&self) -> PhysicalType {
        self.0.properties.physical_type
    }

    /// Returns the range of an integer's values, or of a string's lengths in bytes.
    pub fn range(&self) -> ValueRange {
        self.0.properties.range
    }

    /// Whether the result can be NULL. If not, no validity bitmap or NULL handling is generated.
    pub fn is_nullable(&self) -> bool {
        self.0.properties.is_nullable
    }

    pub(crate) fn properties(&self) -> &ExprProperties {
        &self.0.properties
    }

    pub(crate) fn op(&self) -> &Op {
        &self.0.op
    }

    pub(crate) fn args(&self) -> &[Expr] {
        &self.0.args
    }

    /// Returns the node's identity: equal for clones, and unique among live nodes.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }

    /// Whether this is the literal `value`.
    pub fn is_boolean_literal(&self, value: bool) -> bool {
        matches!(self.op(), Op::NumericLiteral(PhysicalType::Bool, bit) if *bit == i128::from(value))
    }

    /// Whether this is the literal NULL.
    pub fn is_null_literal(&self) -> bool {
        matches!(self.op(), Op::Null(_))
    }

    /// Returns the element of `columns` that `self` refers to, if it is an input column.
    ///
    /// The consumers of an input have eliminated the checks that its declared range makes
    /// redundant, bounds checks included. A column that may exceed that range is therefore checked.
    pub(crate) fn resolve_input(&self, columns: &[Expr]) -> Option<Expr> {
        let Op::Input { index, range, .. } = self.op() else {
            return None;
        };
        let column = &columns[*index];
        Some(
            if column.physical_type() == PhysicalType::Int && !column.is_null_literal() {
                column.restrict_to_range(*range, OverflowMode::InternalError)
            } else {
                column.clone()
            },
        )
    }

    /// Returns the arguments, if this is a call of `function`.
    pub fn as_call(&self, function: &Function) -> Option<&[Expr]> {
        matches!(self.op(), Op::Call(callee) if std::ptr::eq(*callee, function))
            .then(|| self.args())
    }

    /// Whether the inferred ranges prove that this predicate is true for no row.
    pub(crate) fn is_never_true(&self) -> bool {
        let (Op::Compare(comparison), [a, b]) = (self.op(), self.args()) else {
            return self.is_boolean_literal(false);
        };
        let (physical_type, a, b) = (a.physical_type(), a.range(), b.range());
        physical_type == PhysicalType::Int
            && !self.properties().is_fallible
            && match comparison {
                Comparison::Equal => a.hi < b.lo || b.hi < a.lo,
                Comparison::NotEqual => false,
                Comparison::Less => a.lo >= b.hi,
                Comparison::LessOrEqual => a.lo > b.hi,
                Comparison::Greater => a.hi <= b.lo,
                Comparison::GreaterOrEqual => a.hi < b.lo,
            }
    }

    /// Returns the array and the position, if this is a load from a string array.
    pub(crate) fn as_string_reference(&self) -> Option<(&Array, &Expr)> {
        match self.op() {
            Op::Load(array) if self.physical_type() == PhysicalType::String => {
                Some((array, &self.args()[0]))
            }
            _ => None,
        }
    }

    /// Calls `visit` once for each distinct node under `roots`.
    pub(crate) fn visit_nodes<'a>(
        roots: impl IntoIterator<Item = &'a Expr>,
        mut visit: impl FnMut(&Expr),
    ) {
        let mut pending: Vec<_> = roots.into_iter().collect();
        let mut visited = HashSet::new();
        while let Some(expr) = pending.pop() {
            if visited.insert(expr.id()) {
                visit(expr);
                pending.extend(expr.args());
            }
        }
    }

    /// Copies `roots`, substituting each node for which `replace` returns an expression. Sharing is
    /// preserved, and ranges and nullability are inferred again. Every other node is passed to
    /// `postprocess` in post-order.
    pub(crate) fn rewrite_nodes<E>(
        roots: &[Expr],
        replace: &mut dyn FnMut(&Expr) -> Result<Option<Expr>, E>,
        postprocess: &mut dyn FnMut(Expr) -> Result<Expr, E>,
    ) -> Result<Vec<Expr>, E> {
        let mut rewritten: HashMap<usize, Expr> = HashMap::new();
        let mut pending: Vec<_> = roots.iter().rev().map(|root| (root, false)).collect();
        while let Some((expr, are_args_rewritten)) = pending.pop() {
            if are_args_rewritten {
                let args: Vec<_> = expr
                    .args()
                    .iter()
                    .map(|arg| rewritten[&arg.id()].clone())
                    .collect();
                let is_unchanged = args
                    .iter()
                    .map(Expr::id)
                    .eq(expr.args().iter().map(Expr::id));
                let copy = if is_unchanged {
                    expr.clone()
                } else {
                    Expr::new(expr.op().clone(), args)
                };
                rewritten.insert(expr.id(), postprocess(copy)?);
            } else if let Entry::Vacant(entry) = rewritten.entry(expr.id()) {
                if let Some(replacement) = replace(expr)? {
                    entry.insert(replacement);
                } else {
                    pending.push((expr, true));
                    pending.extend(expr.args().iter().rev().map(|arg| (arg, false)));
                }
            }
        }
        Ok(roots
            .iter()
            .map(|root| rewritten[&root.id()].clone())
            .collect())
    }

    fn substitute_nodes(roots: &[Expr], replace: impl Fn(&Expr) -> Option<Expr>) -> Vec<Expr> {
        let Ok(copies) = Self::rewrite_nodes::<std::convert::Infallible>(
            roots,
            &mut |expr| Ok(replace(expr)),
            &mut Ok,
        );
        copies
    }

    /// Returns `roots` with each input column replaced by its element of `columns`.
    pub(crate) fn substitute_inputs(roots: &[Expr], columns: &[Expr]) -> Vec<Expr> {
        Self::substitute_nodes(roots, |expr| expr.resolve_input(columns))
    }

    /// Returns `roots` with the current row index replaced by `row_index`.
    pub(crate) fn substitute_row_index(roots: &[Expr], row_index: &Expr) -> Vec<Expr> {
        Self::substitute_nodes(roots, |expr| {
            matches!(expr.op(), Op::RowIndex(_)).then(|| row_index.clone())
        })
    }

    /// Returns `self` evaluated at `position`, or at row 0 if that is NULL or not in
    /// `0..row_count`.
    pub(crate) fn evaluate_at_position(&self, position: &Expr, row_count: usize) -> Expr {
        let row_index = position
            .restrict_to_range(ValueRange::from_index_count(row_count), OverflowMode::Null)
            .if_null(Expr::int(0));
        Self::substitute_row_index(std::slice::from_ref(self), &row_index).swap_remove(0)
    }
}
