use mcpizer_protocol::Revision::{V2024_11_05, V2025_03_26, V2025_06_18, V2026_07_28};
use mcpizer_protocol::{Method, bridge, meta};

use crate::parse_object;

#[test]
fn adapt_result_converts_unsupported_content_to_text() {
    let result = r#"{"content":[{"type":"resource_link","name":"n","uri":"a:b"},{"type":"audio","mimeType":"audio/wav"}]}"#;
    let kinds = |client| {
        let blocks = bridge::adapt_result(parse_object(result), Method::CallTool, client)
            .get_objects("content")
            .unwrap();
        blocks
            .iter()
            .map(|block| block.get_string("type").unwrap().into_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(kinds(V2025_06_18), ["resource_link", "audio"]);
    assert_eq!(kinds(V2025_03_26), ["text", "audio"]);
    assert_eq!(kinds(V2024_11_05), ["text", "text"]);
}

#[test]
fn adapt_result_wraps_structured_content_for_legacy_client() {
    let content = |client| {
        bridge::adapt_result(parse_object(r#"{"structuredContent":[1]}"#), Method::CallTool, client)
            .get("structuredContent")
            .map(str::to_owned)
    };
    assert_eq!(content(V2025_06_18).unwrap(), r#"{"result":[1]}"#);
    assert_eq!(content(V2026_07_28).unwrap(), "[1]");
}

#[test]
fn adapt_result_sets_private_cache_scope() {
    for client in [V2025_06_18, V2026_07_28] {
        let read = bridge::adapt_result(
            parse_object(r#"{"cacheScope":"public","ttlMs":5}"#),
            Method::ReadResource,
            client,
        );
        assert_eq!((read.get("cacheScope"), read.get("ttlMs")), (Some(r#""private""#), Some("5")));
    }
}

#[test]
fn strip_hop_keys_removes_gateway_keys_from_meta() {
    let mut result = parse_object(
        r#"{"_meta":{"mcpizer/refusal":1},"_meta":{"\u004dcpizer/refusal":1,"traceparent":"t"}}"#,
    );
    meta::strip_hop_keys(&mut result);
    assert_eq!(result.to_json(), r#"{"_meta":{"traceparent":"t"}}"#);
}

#[test]
fn strip_items_removes_gateway_keys_from_content_blocks() {
    let mut result =
        parse_object(r#"{"content":[{"type":"text"},{"_m\u0065ta":{"mcpizer/refusal":1}}]}"#);
    meta::strip_items(&mut result, "content");
    assert_eq!(result.to_json(), r#"{"content":[{"type":"text"},{}]}"#);
}
