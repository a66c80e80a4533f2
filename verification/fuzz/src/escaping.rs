//! Untrusted text: its escaped forms contain no control character, and JSON and YAML keep their
//! value.

use mcpizer_policy::{convert_yaml_to_json, quote_yaml};
use mcpizer_text::{Printable, PrintableJson};
use serde_json::{Value, json};

pub(crate) fn check_input(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let json = PrintableJson(&json!(text).to_string()).to_string();
    assert_eq!(json.parse::<Value>().unwrap(), text);
    let yaml = quote_yaml(text);
    let document = convert_yaml_to_json(&format!("text: {yaml}\n")).unwrap();
    assert_eq!(document.parse::<Value>().unwrap()["text"], text);

    let is_unsafe = |character: char| {
        character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    for output in [Printable(text).to_string(), json, yaml] {
        assert!(!output.contains(is_unsafe), "{output:?}");
    }
}
