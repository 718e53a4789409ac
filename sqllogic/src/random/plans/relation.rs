//! The properties of an operator's output that the generator tracks.

use std::fmt;

/// The values of a column. Columns of one domain overlap, and so can be joined or compared.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Domain {
    Bucket,
    DenseKey,
    /// Spans Int64, so arithmetic on it overflows.
    SparseKey,
    Integer,
    /// Integers computed from a string. If the string is dictionary-encoded, so are they.
    Length,
    Decimal,
    /// Floats whose sums are exact in any order.
    ExactFloat,
    /// Floats that are deterministic, but whose sums are rounded.
    Quotient,
    StringKey,
    Category,
    Region,
    Date,
    Boolean,
    List,
    Binary,
    IntegerDictionary,
}

impl Domain {
    /// Whether kernels cannot read it. The generator only selects, counts and tests it for NULL.
    pub fn is_pass_through(self) -> bool {
        matches!(self, Self::List | Self::Binary | Self::IntegerDictionary)
    }

    pub fn is_small_integer(self) -> bool {
        matches!(self, Self::Bucket | Self::DenseKey | Self::Integer)
    }

    pub fn has_exact_sum(self) -> bool {
        self.is_small_integer() || matches!(self, Self::Decimal | Self::ExactFloat)
    }

    pub fn is_string(self) -> bool {
        matches!(self, Self::StringKey | Self::Category | Self::Region)
    }

    /// Whether the tables have a column of this domain that can be a key.
    pub fn is_key(self) -> bool {
        !self.is_pass_through() && !matches!(self, Self::Quotient | Self::Length)
    }

    /// SQL literals in the middle of the domain, so that a comparison keeps some of the rows.
    pub fn list_literals(self) -> &'static [&'static str] {
        match self {
            Self::Bucket => &["1", "2", "3", "5"],
            Self::DenseKey => &["3", "20", "55", "90"],
            Self::SparseKey => &["-1", "0", "-4000000000000000000", "2000000000000000000"],
            Self::Integer | Self::Length => &["1", "2", "3", "7"],
            Self::Decimal => &["-1", "0", "1", "2"],
            Self::ExactFloat | Self::Quotient => &["0.25", "0.5", "1.0", "-0.75"],
            Self::StringKey => &["'4'", "'58'", "'8'", "'a key with a long prefix 3'"],
            Self::Category => &["'a6'", "'bb1'", "'bb7'", "'category_number_2'"],
            Self::Region => &["'a3'", "'bb1'"],
            Self::Date => &[
                "DATE '1970-01-01'",
                "DATE '1969-09-23'",
                "DATE '1970-05-31'",
            ],
            Self::Boolean => &["true", "false"],
            Self::List | Self::Binary | Self::IntegerDictionary => &["NULL"],
        }
    }
}

/// A column or a scalar expression.
#[derive(Debug, Clone)]
pub struct Value {
    pub sql: String,
    pub domain: Domain,
    /// An estimate, used to bound the output of joins.
    pub distinct_count: usize,
}

impl Value {
    pub fn new(sql: String, domain: Domain, distinct_count: usize) -> Self {
        Self {
            sql,
            domain,
            distinct_count: distinct_count.max(1),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sql)
    }
}

/// A common table expression. Its first column has the domain that its parent requested.
#[derive(Debug, Clone)]
pub struct Relation {
    pub name: String,
    pub columns: Vec<Value>,
    /// Columns whose values together identify a row, or `None` if no such key is known.
    pub unique_key: Option<Vec<String>>,
    /// The estimated row count.
    pub row_count: usize,
}

impl Relation {
    pub fn get_key(&self) -> &Value {
        &self.columns[0]
    }

    /// The columns that kernels can read. The first column is one.
    pub fn list_readable_columns(&self) -> Vec<Value> {
        let columns = self.columns.iter();
        let readable = columns.filter(|column| !column.domain.is_pass_through());
        readable.cloned().collect()
    }

    /// Sort keys, and the columns that are equal in all rows that tie on those keys.
    pub fn find_total_order(&self) -> (Vec<String>, Vec<Value>) {
        match &self.unique_key {
            Some(key) => (key.clone(), self.columns.clone()),
            None => {
                let columns = self.list_readable_columns();
                (columns.iter().map(Value::to_string).collect(), columns)
            }
        }
    }
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
