//! Translates LIKE patterns to regular expressions.

/// `%` matches any string and `_` one code point. A backslash escapes the next character; a
/// trailing backslash is a literal.
pub(super) fn translate_to_regex(pattern: &str, case_insensitive: bool) -> String {
    let mut regex = String::from(if case_insensitive { "(?si)" } else { "(?s)" });
    // A leading or trailing `%` only omits that anchor, which reduces the DFA's state count.
    let trimmed = pattern.trim_start_matches('%');
    if trimmed.len() == pattern.len() {
        regex.push('^');
    }
    let mut has_pending_wildcard = false;
    let mut chars = trimmed.chars();
    while let Some(c) = chars.next() {
        if has_pending_wildcard && c != '%' {
            regex.push_str(".*");
        }
        has_pending_wildcard = c == '%';
        match c {
            '%' => {}
            '_' => regex.push('.'),
            '\\' => push_literal(&mut regex, chars.next().unwrap_or('\\')),
            _ => push_literal(&mut regex, c),
        }
    }
    let matches_any_string = trimmed.is_empty() && !pattern.is_empty();
    if !has_pending_wildcard && !matches_any_string {
        regex.push('$');
    }
    regex
}

fn push_literal(regex: &mut String, c: char) {
    regex_syntax::escape_into(c.encode_utf8(&mut [0; 4]), regex);
}
