//! `x-mcp-header`: the headers that the gateway sends for a call pass its own check, and omitting
//! one fails it.

use http::HeaderMap;
use mcpizer_protocol::Object;
use mcpizer_protocol::headers::{MirroredArguments, RequestHeaders};

use crate::split_first_line;

/// The first line is a tool's definition, and the remainder is the `params` of a call.
pub(crate) fn check_input(input: &[u8]) {
    let Some((definition, params)) = split_first_line(input) else { return };
    let Some(Ok(mirrored)) = Object::parse(definition).as_ref().map(MirroredArguments::from_tool)
    else {
        return;
    };
    let params = Object::parse(params).unwrap_or_default();
    let mut request_headers = RequestHeaders::default();
    mirrored.add_headers(&mut request_headers, &params);
    let mut headers: HeaderMap = request_headers.as_slice().iter().cloned().collect();
    assert!(mirrored.check_headers(&headers, &params).is_ok(), "{headers:?}");
    if let Some((name, _)) = request_headers.as_slice().first() {
        assert!(name.as_str().starts_with("mcp-param-"));
        headers.remove(name);
        assert!(mirrored.check_headers(&headers, &params).is_err(), "{name} is not required");
    }
}
