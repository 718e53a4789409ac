//! Checks that each top-level module of both crates imports only the modules below it.

use std::fs;
use std::path::{Path, PathBuf};

/// The top-level modules of `datafusion-cuda`, from the lowest layer to the highest.
const PLUGIN_LAYERS: &[&str] = &[
    "options",
    "metrics",
    "plan_util",
    "serializing",
    "runtime",
    "translate",
    "source",
    "exec",
    "placement",
    "optimizer",
    "report",
    "table_functions",
    "session",
    "internal",
    "distributed",
];

/// The top-level modules of `datafusion-cuda-kernels`, from the lowest layer to the highest.
const KERNEL_LAYERS: &[&str] = &[
    "error", "types", "regex", "device", "runtime", "column", "ir", "lir", "backend", "exec",
    "parquet",
];

fn is_identifier_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Returns the byte length of the comment, string literal or character literal that `source`
/// starts with.
fn measure_comment_or_literal(source: &str) -> Option<usize> {
    let find_end = |start: usize, terminator: &str| {
        let index = source[start..].find(terminator);
        Some(index.map_or(source.len(), |index| start + index + terminator.len()))
    };
    if source.starts_with("//") {
        return find_end(2, "\n");
    }
    if source.starts_with("/*") {
        return find_end(2, "*/");
    }
    if let Some(suffix) = ["r", "br", "cr"]
        .iter()
        .find_map(|prefix| source.strip_prefix(prefix))
    {
        let contents = suffix.trim_start_matches('#').strip_prefix('"')?;
        let hashes = &suffix[..suffix.len() - contents.len() - 1];
        return find_end(source.len() - contents.len(), &format!("\"{hashes}"));
    }
    let mut characters = source.char_indices();
    let (_, quote) = characters.next()?;
    // A lifetime has no closing quote.
    let is_character_literal =
        quote == '\'' && (source[1..].starts_with('\\') || source.chars().nth(2) == Some('\''));
    if quote != '"' && !is_character_literal {
        return None;
    }
    while let Some((index, character)) = characters.next() {
        if character == '\\' {
            characters.next();
        } else if character == quote {
            return Some(index + 1);
        }
    }
    Some(source.len())
}

/// Splits `source` into identifiers, `::` and single characters. Omits comments and literals.
fn tokenize_source(mut source: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(character) = source.chars().next() {
        if let Some(length) = measure_comment_or_literal(source) {
            source = &source[length..];
            continue;
        }
        let length = if is_identifier_character(character) {
            source.len() - source.trim_start_matches(is_identifier_character).len()
        } else if source.starts_with("::") {
            2
        } else {
            character.len_utf8()
        };
        if !character.is_whitespace() {
            tokens.push(&source[..length]);
        }
        source = &source[length..];
    }
    tokens
}

/// Returns the items of the crate root that the path or use tree at the start of `tokens` names.
/// The path is relative to a module that is `depth` levels below the root.
fn resolve_root_items<'a>(tokens: &[&'a str], depth: usize) -> Vec<&'a str> {
    match tokens {
        ["crate", "::", rest @ ..] => resolve_root_items(rest, 0),
        ["super", "::", rest @ ..] => resolve_root_items(rest, depth.saturating_sub(1)),
        ["{", ..] => {
            let (mut items, mut nesting) = (Vec::new(), 0);
            for (index, token) in tokens.iter().enumerate() {
                nesting += i32::from(*token == "{") - i32::from(*token == "}");
                match (nesting, *token) {
                    (0, _) => break,
                    (1, "{" | ",") => items.extend(resolve_root_items(&tokens[index + 1..], depth)),
                    _ => {}
                }
            }
            items
        }
        [item, ..] if depth == 0 && *item != "}" => vec![item],
        _ => Vec::new(),
    }
}

/// Returns the items of the crate root that `source` names. `file_depth` is the number of segments
/// in the file's module path.
fn find_root_items(source: &str, file_depth: usize) -> Vec<&str> {
    let tokens = tokenize_source(source);
    let mut items = Vec::new();
    // For each open brace, whether it starts an inline module.
    let mut open_braces = Vec::new();
    for index in 0..tokens.len() {
        match (&tokens[..index], &tokens[index..]) {
            (previous, ["{", ..]) => open_braces.push(matches!(previous, [.., "mod", _])),
            (_, ["}", ..]) => drop(open_braces.pop()),
            ([.., "::"], _) => {}
            (_, path @ ["crate" | "super", "::", ..]) => {
                let inline_depth = open_braces.iter().filter(|is_module| **is_module).count();
                items.extend(resolve_root_items(path, file_depth + inline_depth));
            }
            _ => {}
        }
    }
    items
}

/// Describes each violation of `layers` in `source`, the contents of `relative_path` under `src`.
fn find_violations(layers: &[&str], relative_path: &Path, source: &str) -> Vec<String> {
    let module_path = relative_path.with_extension("");
    let segments: Vec<_> = module_path
        .iter()
        .filter(|segment| *segment != "mod")
        .collect();
    let path = relative_path.display();
    let Some(layer_index) = layers.iter().position(|layer| segments[0] == *layer) else {
        return vec![format!("{path} is not in any layer")];
    };
    let allowed_layers = &layers[..=layer_index];
    (find_root_items(source, segments.len()).into_iter())
        .filter(|item| !allowed_layers.contains(item))
        .map(|item| format!("{path} uses crate::{item}, which is not a lower layer"))
        .collect()
}

fn list_rust_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(list_rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

fn assert_layered(source_directory: &str, layers: &[&str]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(source_directory);
    let mut violations = Vec::new();
    for path in list_rust_files(&root) {
        let relative_path = path.strip_prefix(&root).unwrap();
        if relative_path != Path::new("lib.rs") {
            let source = fs::read_to_string(&path).unwrap();
            violations.extend(find_violations(layers, relative_path, &source));
        }
    }
    assert!(
        violations.is_empty(),
        "the layers of {source_directory} are {layers:?}, but:\n{}",
        violations.join("\n")
    );
}

#[test]
fn plugin_modules_import_only_lower_layers() {
    assert_layered("src", PLUGIN_LAYERS);
}

#[test]
fn kernel_modules_import_only_lower_layers() {
    assert_layered("kernels/src", KERNEL_LAYERS);
}

#[test]
fn violations_are_found_in_every_form_of_path() {
    let cases = [
        ("low.rs", "use crate::high::Item;", 1),
        (
            "low.rs",
            "use crate::{low::{a, b}, high::{c, d}, high,};",
            2,
        ),
        ("low.rs", "use crate::ReExport; use crate::*;", 2),
        (
            "low.rs",
            "fn f<'a>(_: &'a u8) { g('\"'); crate::high::h() }",
            1,
        ),
        (
            "low.rs",
            "macro_rules! m { () => { $crate::high::f() } }",
            1,
        ),
        ("low/mod.rs", "use super::high;", 1),
        ("low/a.rs", "use super::high;", 0),
        ("low/a.rs", "use super::super::high;", 1),
        ("low/a.rs", "use super::{b, super::high};", 1),
        ("low.rs", "mod tests { use super::*; }", 0),
        (
            "low.rs",
            "mod tests { use super::super::high; } use super::high;",
            2,
        ),
        (
            "low.rs",
            "// crate::high\n/* crate::high */ pub(crate) fn f() {}",
            0,
        ),
        ("low.rs", r##"f("\"crate::high", r#""crate::high"#)"##, 0),
        ("high/a.rs", "use crate::{high, low::Item};", 0),
        ("unlisted.rs", "", 1),
    ];
    for (path, source, expected_count) in cases {
        let violations = find_violations(&["low", "high"], Path::new(path), source);
        assert_eq!(
            violations.len(),
            expected_count,
            "{path}: {source}: {violations:?}"
        );
    }
}
