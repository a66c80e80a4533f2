//! The syntax of an `envFile`, as editors read it: unlike in a shell, `$` and spaces are literal.

/// Parses `NAME=value` lines. Fails with the number of the first invalid line.
pub(super) fn parse_variables(text: &str) -> Result<Vec<(String, String)>, usize> {
    let mut variables = Vec::new();
    let mut lines = text.trim_start_matches('\u{feff}').lines().zip(1_usize..);
    while let Some((line, line_number)) = lines.next() {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (name, value) =
            line.strip_prefix("export ").unwrap_or(line).split_once('=').ok_or(line_number)?;
        let value = value.trim_start();
        let value = match value.split_at_checked(1) {
            Some((quote @ ("\"" | "'" | "`"), mut rest)) => {
                let mut value = String::new();
                let last = loop {
                    match find_closing_quote(rest, quote) {
                        Some(last) => break last,
                        None => value.extend([rest, "\n"]),
                    }
                    rest = lines.next().ok_or(line_number)?.0;
                };
                value.push_str(last);
                if quote == "\"" { value.replace("\\n", "\n").replace("\\\"", "\"") } else { value }
            }
            _ => value.split(" #").next().unwrap_or_default().trim_end().to_owned(),
        };
        variables.push((name.trim().to_owned(), value));
    }
    Ok(variables)
}

/// Returns the text before the first unescaped `quote`.
fn find_closing_quote<'a>(text: &'a str, quote: &str) -> Option<&'a str> {
    let mut before = text.match_indices(quote).filter_map(|(index, _)| text.get(..index));
    before.find(|before| quote != "\"" || !before.ends_with('\\'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_variables_handles_quotes_comments_and_line_endings() {
        let text = "\u{feff}# note\r\nA=pa$s word # why\r\nexport B = 'x # y'\n\nC=\"one\ntwo\\n\\\"\" # z\nD=";
        let expected = [("A", "pa$s word"), ("B", "x # y"), ("C", "one\ntwo\n\""), ("D", "")];
        assert_eq!(
            parse_variables(text).unwrap(),
            expected.map(|(name, value)| (name.into(), value.into()))
        );
        assert_eq!(parse_variables("A='x \ny' "), Ok(vec![("A".into(), "x \ny".into())]));
        assert_eq!(parse_variables("A=1\nB"), Err(2));
        assert_eq!(parse_variables("A=\"open\nB=1"), Err(1));
    }
}
