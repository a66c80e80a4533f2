//! A client's `envFile`: an error names an existing line, and a quoted value round-trips.

#[path = "../../../crates/authoring/src/env_file/syntax.rs"]
mod syntax;

use syntax::parse_variables;

pub(crate) fn check_input(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    if let Err(line_number) = parse_variables(text) {
        assert!((1..=text.lines().count()).contains(&line_number), "line {line_number}");
    }

    // A carriage return before a line feed is part of the line break.
    let value = text.replace(['\'', '\r'], "");
    let expected = [("A".to_owned(), value.clone()), ("B".to_owned(), "1".to_owned())];
    assert_eq!(parse_variables(&format!("A='{value}'\nB=1")).unwrap(), expected);
}
