//! Finds what a template can read, erring towards too much.
//!
//! minijinja's `undeclared_variables` overlooks `x[1:]`, `{% set x = x %}` and the arguments of
//! filter blocks. An attribute overlooked here would change without a new version.

use super::{Step, Template};

/// A dotted path such as `nginx.port`, and its byte offset in the source.
pub struct Read<'a> {
    pub path: &'a str,
    pub offset: usize,
}

/// minijinja recurses once for each operator of an expression and each `elif` of a chain, with no
/// limit of its own, and a stack overflow would end the server.
pub const MAX_CHAIN: usize = 100;

#[derive(Default)]
pub struct Scan<'a> {
    pub reads: Vec<Read<'a>>,
    /// The offset at which a chain first grows beyond [`MAX_CHAIN`].
    pub too_long: Option<usize>,
    /// In all tags together.
    pub operators: usize,
}

pub fn of_expression(source: &str) -> Vec<Read<'_>> {
    scan_expression(source).reads
}

pub fn of_template(source: &str) -> Vec<Read<'_>> {
    scan_template(source).reads
}

/// For its `when`, and for each of its templates.
pub fn of_step(step: &Step) -> impl Iterator<Item = (&Template, Vec<Read<'_>>)> {
    let in_when = step.when.iter().map(|when| (&when.0, of_expression(&when.0.source)));
    in_when.chain(step.templates().into_iter().map(|text| (text, of_template(&text.source))))
}

pub fn scan_expression(source: &str) -> Scan<'_> {
    let mut found = Scan::default();
    scan_code(source, 0, &mut found);
    found
}

pub fn scan_template(source: &str) -> Scan<'_> {
    let mut found = Scan::default();
    // The branches of all open `if` blocks, and how many there were before each block.
    let (mut branches, mut outer) = (0, Vec::new());
    let (mut at, mut raw) = (0, false);
    while let Some(distance) = source[at..].find('{') {
        let open = at + distance;
        at = open + 1;
        let rest = &source[at..];
        if raw {
            raw = !is_tag(rest, "endraw");
        } else if is_tag(rest, "raw") {
            raw = true;
        } else if rest.starts_with(['{', '%']) {
            let first = found.reads.len();
            at = scan_code(source, at + 1, &mut found);
            match found.reads.get(first).filter(|_| rest.starts_with('%')).map(|read| read.path) {
                Some("if") => outer.push(branches),
                Some("elif") => branches += 1,
                Some("endif") => branches = outer.pop().unwrap_or(0),
                _ => {}
            }
            if branches > MAX_CHAIN {
                found.too_long.get_or_insert(open);
            }
        } else if rest.starts_with('#') && !source[..open].ends_with('$') {
            at += rest.find("#}").unwrap_or(rest.len());
        }
    }
    found
}

/// Whether `rest`, which follows a `{`, is a block tag with only this word in it.
fn is_tag(rest: &str, word: &str) -> bool {
    let filler = |c: char| c.is_whitespace() || c == '-' || c == '+';
    rest.strip_prefix('%')
        .and_then(|rest| rest.trim_start_matches(filler).strip_prefix(word))
        .is_some_and(|rest| rest.trim_start_matches(filler).starts_with("%}"))
}

/// Collects paths up to the `}` that ends the tag, and returns the offset after it.
fn scan_code<'a>(source: &'a str, mut at: usize, found: &mut Scan<'a>) -> usize {
    let bytes = source.as_bytes();
    let starts_word = |at: usize| bytes.get(at).is_some_and(|b| b.is_ascii_alphabetic() || *b == b'_');
    let (mut depth, mut previous) = (0_usize, b' ');
    let before = found.operators;
    while let Some(&byte) = bytes.get(at) {
        let start = at;
        at += 1;
        match byte {
            b'{' => depth += 1,
            b'}' if depth == 0 => return at,
            b'}' => depth -= 1,
            b'"' | b'\'' => {
                while bytes.get(at).is_some_and(|next| *next != byte) {
                    at += 1 + usize::from(bytes[at] == b'\\');
                }
                at += 1;
            }
            _ if starts_word(start) => {
                while starts_word(at)
                    || bytes.get(at).is_some_and(u8::is_ascii_digit)
                    || (bytes.get(at) == Some(&b'.') && starts_word(at + 1))
                {
                    at += 1;
                }
                let word = &source[start..at];
                found.operators += word.matches('.').count();
                found.operators += usize::from(matches!(word, "and" | "or" | "not" | "if" | "is" | "in"));
                // After these come keys and filters, which are not variables.
                if !matches!(previous, b'.' | b'|') {
                    found.reads.push(Read { path: word, offset: start });
                }
            }
            _ => found.operators += usize::from(b"+-*/%~.|([<>=".contains(&byte)),
        }
        if found.operators - before > MAX_CHAIN {
            found.too_long.get_or_insert(start);
        }
        if !byte.is_ascii_whitespace() {
            previous = byte;
        }
    }
    source.len()
}

#[cfg(test)]
mod tests {
    #[test]
    fn finds_paths_in_code_only() {
        for (source, expected) in [
            ("a {{ b.c | d(e) }} f", "b.c e"),
            ("{{ a[1:] }}{{ b['x'].y }}{{ c.0.z }}", "a b c"),
            ("{% set a = a %}", "set a a"),
            (r#"{{ "}} \" é" ~ {'k': {'l': a}} ~ b }} c"#, "a b"),
            ("{# {{ a }} ' #}${#x} {{ b }} #}", "b"),
            ("{%- raw %}{{ ' a {% endraw -%}{{ b }}", "b"),
        ] {
            let found: Vec<_> = super::of_template(source).iter().map(|read| read.path).collect();
            assert_eq!(found.join(" "), expected, "{source}");
        }
    }
}
