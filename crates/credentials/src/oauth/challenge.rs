//! Parses the `Bearer` challenge in `WWW-Authenticate` (RFC 9110 §11.6.1, RFC 6750 §3).

/// Returns the value of the parameter `name` of the `Bearer` challenge in `header_values`.
pub fn find_bearer_parameter(
    header_values: impl IntoIterator<Item: AsRef<[u8]>>,
    name: &str,
) -> Option<String> {
    header_values.into_iter().find_map(|value| {
        let value = str::from_utf8(value.as_ref()).ok().filter(|value| value.is_ascii())?;
        find_parameter_in_value(value, name)
    })
}

fn find_parameter_in_value(mut rest: &str, expected_name: &str) -> Option<String> {
    let mut is_bearer = false;
    loop {
        rest = rest.trim_start_matches([' ', '\t', ',', '=']);
        let (name, after_name) = split_token(rest, &[' ', '\t', ',', '=']);
        if name.is_empty() {
            return None;
        }
        let Some(value) = after_name.trim_start().strip_prefix('=') else {
            (is_bearer, rest) = (name.eq_ignore_ascii_case("bearer"), after_name);
            continue;
        };
        let (value, after_value) = parse_value(value.trim_start());
        if is_bearer && name.eq_ignore_ascii_case(expected_name) {
            return Some(value).filter(|value| !value.is_empty());
        }
        rest = after_value;
    }
}

/// Returns the token or quoted string at the start of `text`, and the rest of `text`.
fn parse_value(text: &str) -> (String, &str) {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = split_token(text, &[' ', '\t', ',']);
        return (value.to_owned(), rest);
    };
    let (mut value, mut chars) = (String::new(), quoted.chars());
    while let Some(c) = chars.next().filter(|c| *c != '"') {
        value.extend(if c == '\\' { chars.next() } else { Some(c) });
    }
    (value, chars.as_str())
}

fn split_token<'a>(text: &'a str, delimiters: &[char]) -> (&'a str, &'a str) {
    text.split_at(text.find(delimiters).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameter_is_read_only_from_the_bearer_challenge() {
        for (header, expected) in [
            (r#"Bearer scope="a b""#, Some("a b")),
            (r#"bearer error="x",SCOPE = a, realm="r""#, Some("a")),
            (r#"Bearer error_description="no \"scope=b\", sorry", scope="a""#, Some("a")),
            (r#"Basic realm="r", scope="b", Bearer scope="a""#, Some("a")),
            (r#"Negotiate YWJj==, Bearer scope="a""#, Some("a")),
            (r#"Bearer realm="r", DPoP scope="b""#, None),
            (r#"Bearer scope="""#, None),
            ("Bearer", None),
        ] {
            assert_eq!(find_parameter_in_value(header, "scope").as_deref(), expected, "{header}");
        }
    }
}
