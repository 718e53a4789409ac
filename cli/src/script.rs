//! Runs SQL from a file or a pipe, and stops at the first statement that fails.
//!
//! `datafusion-cli`'s reader prints an error and continues, which leaves the exit status at zero.

use std::path::Path;
use std::{fs, io};

use datafusion::prelude::SessionContext;
use datafusion::sql::sqlparser::dialect::{Dialect, dialect_from_str};
use datafusion::sql::sqlparser::tokenizer::{Location, Token, Tokenizer, TokenizerError};
use datafusion_cli::exec::exec_from_commands;
use datafusion_cli::print_options::PrintOptions;

use crate::Result;

pub struct Script {
    name: String,
    source: String,
}

impl Script {
    pub fn from_file(path: &Path) -> Result<Self> {
        Self::new(path.display().to_string(), fs::read_to_string(path))
    }

    pub fn from_stdin() -> Result<Self> {
        Self::new("standard input".to_owned(), io::read_to_string(io::stdin()))
    }

    fn new(name: String, source: io::Result<String>) -> Result<Self> {
        let source = source.map_err(|error| format!("cannot read {name}: {error}"))?;
        let mut source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        if source.starts_with("#!") {
            source.replace_range(..2, "--");
        }
        Ok(Self { name, source })
    }

    pub async fn run_statements(
        &self,
        context: &SessionContext,
        print_options: &PrintOptions,
    ) -> Result<()> {
        let name = &self.name;
        let dialect = context.copied_config().options().sql_parser.dialect;
        let dialect = dialect_from_str(dialect).ok_or("unknown SQL dialect")?;
        let statements = split_statements(&self.source, &*dialect)
            .map_err(|error| format!("{name}: {error}"))?;
        for (line, sql) in statements {
            exec_from_commands(context, vec![sql.to_owned()], print_options)
                .await
                .map_err(|error| format!("{name}, statement at line {line}: {error}"))?;
        }
        Ok(())
    }
}

/// Returns each statement with its first line number. Semicolons in strings and comments are ignored.
fn split_statements<'a>(
    source: &'a str,
    dialect: &dyn Dialect,
) -> std::result::Result<Vec<(u64, &'a str)>, TokenizerError> {
    let tokens = Tokenizer::new(dialect, source).tokenize_with_location()?;
    let mut cursor = Cursor {
        remaining: source,
        location: Location::new(1, 1),
    };
    let mut statements = Vec::new();
    for statement in tokens.split(|token| token.token == Token::SemiColon) {
        let mut significant_tokens = statement
            .iter()
            .filter(|token| !matches!(token.token, Token::Whitespace(_)));
        if let Some(first) = significant_tokens.next() {
            let last = significant_tokens.next_back().unwrap_or(first);
            cursor.advance_to(first.span.start);
            statements.push((first.span.start.line, cursor.advance_to(last.span.end)));
        }
    }
    Ok(statements)
}

/// Maps the tokenizer's locations, whose columns count characters, to slices of the source.
struct Cursor<'a> {
    remaining: &'a str,
    location: Location,
}

impl<'a> Cursor<'a> {
    /// Returns the source between the current location and `target`.
    fn advance_to(&mut self, target: Location) -> &'a str {
        let mut characters = self.remaining.chars();
        while self.location < target {
            self.location = match characters.next() {
                Some('\n') => Location::new(self.location.line + 1, 1),
                Some(_) => Location::new(self.location.line, self.location.column + 1),
                None => break,
            };
        }
        let consumed;
        (consumed, self.remaining) = self
            .remaining
            .split_at(self.remaining.len() - characters.as_str().len());
        consumed
    }
}
