//! The framing rules and size limits of HTTP/1 requests.

use std::io::{Read, Write};

use crate::harness::*;

const FINAL_REQUEST: &str = "GET /health HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n";

/// Sends `input` on a new connection, and returns all that the gateway writes before it closes.
fn exchange_bytes(gateway: &Gateway, input: &str) -> String {
    let (mut stream, mut output) = (gateway.open_socket(), String::new());
    stream.write_all(input.as_bytes()).unwrap();
    stream.read_to_string(&mut output).unwrap();
    output
}

/// Posts a call whose head ends with `rest`, then [`FINAL_REQUEST`]. Returns the statuses.
fn post_and_list_statuses(gateway: &Gateway, key: &str, rest: &str) -> Vec<String> {
    let head = format!("POST /mcp HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n");
    let output = exchange_bytes(gateway, &format!("{head}{rest}{FINAL_REQUEST}"));
    output.split("HTTP/1.1 ").filter_map(|response| response.get(..3)).map(Into::into).collect()
}

/// Returns a valid notification as one chunk, followed by the size line of the last chunk.
fn build_chunks(extension: &str) -> String {
    let body = r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#;
    format!("{:x}{extension}\r\n{body}\r\n0\r\n", body.len())
}

#[test]
fn ambiguous_framing_gets_400_and_closes_connection() {
    let gateway = Deployment::from_upstream(&Upstream::start_default()).serve();
    let chunks = build_chunks("");
    let valid = format!("transfer-encoding: chunked\r\n\r\n{chunks}\r\n");
    assert_eq!(post_and_list_statuses(&gateway, ANA.key, &valid), ["202", "200"]);
    for framing in [
        &format!("content-length: 5\r\n{valid}"),
        &format!("transfer-encoding: chunked\r\nContent-Length: 5\r\n\r\n{chunks}\r\n"),
        &format!("transfer-encoding: gzip, chunked\r\n\r\n{chunks}\r\n"),
        &format!("transfer-encoding: chunked\r\n{valid}"),
        "content-length: 0\r\ncontent-length: 5\r\n\r\n",
        "content-length: +0\r\n\r\n",
        "content-length: 0, 0\r\n\r\n",
        "content-length : 0\r\n\r\n",
        "content-length: 18446744073709551616\r\n\r\n",
        "a: b\r\n content-length: 5\r\n\r\n",
        "transfer-encoding: chunked\r\n\r\n0\n\r\n",
        "transfer-encoding: chunked\r\n\r\n1;\na\r\n0\r\n\r\n",
        "transfer-encoding: chunked\r\n\r\n1\r\nab\r\n0\r\n\r\n",
        "transfer-encoding: chunked\r\n\r\n10000000000000000\r\n\r\n",
    ] {
        assert_eq!(post_and_list_statuses(&gateway, ANA.key, framing), ["400"], "{framing:?}");
    }
}

#[test]
fn chunk_extensions_and_trailers_are_limited() {
    let gateway = Deployment::from_upstream(&Upstream::start_default()).serve();
    let long_text = "a".repeat(16 << 10);
    for (extension, trailers, expected) in [
        (";a=b", "a: b\r\n".repeat(100), &["202", "200"][..]),
        ("", "a: b\r\n".repeat(101), &["400"]),
        ("", format!("a: {long_text}\r\n"), &["400"]),
        (&format!(";{long_text}"), String::new(), &["400"]),
    ] {
        let chunks = build_chunks(extension);
        let rest = format!("transfer-encoding: chunked\r\n\r\n{chunks}{trailers}\r\n");
        assert_eq!(post_and_list_statuses(&gateway, ANA.key, &rest), expected);
    }
}

#[test]
fn head_is_limited_to_128_kib_and_100_fields() {
    let gateway = Deployment::from_upstream(&Upstream::start_default()).serve();
    let insert_fields = |fields: &str| FINAL_REQUEST.replace("host:", &format!("{fields}host:"));
    let pad_to = |size: usize| {
        insert_fields(&format!("a: {}\r\n", "b".repeat(size - FINAL_REQUEST.len() - 5)))
    };
    for (request, expected) in [
        (pad_to(128 << 10), "200"),
        (pad_to((128 << 10) + 1), "431"),
        (insert_fields(&"a: b\r\n".repeat(98)), "200"),
        (insert_fields(&"a: b\r\n".repeat(99)), "431"),
    ] {
        assert_eq!(exchange_bytes(&gateway, &request).get(9..12), Some(expected));
    }
    for (field_size, expected) in [(20 << 10, &["401", "200"][..]), (40 << 10, &["401"])] {
        let rest = format!("a: {}\r\n\r\n", "b".repeat(field_size));
        assert_eq!(post_and_list_statuses(&gateway, "wrong", &rest), expected);
    }
}

#[test]
fn unread_body_is_never_parsed_as_request() {
    let gateway = Deployment::from_upstream(&Upstream::start_default()).serve();
    for (length, expected) in [(FINAL_REQUEST.len(), &["401", "200"][..]), (1000, &["401"])] {
        let rest = format!("content-length: {length}\r\n\r\n{FINAL_REQUEST}");
        assert_eq!(post_and_list_statuses(&gateway, "wrong", &rest), expected);
    }
}

#[test]
fn continue_is_sent_only_after_authentication() {
    let gateway = Deployment::from_upstream(&Upstream::start_default()).serve();
    for (caller, expected) in [(ANA, b"HTTP/1.1 100"), (KEYLESS, b"HTTP/1.1 401")] {
        let (mut stream, mut status_line) = (gateway.open_socket(), [0; 12]);
        stream
            .write_all(&build_raw_post(caller, "Expect: 100-Continue\r\ncontent-length: 1"))
            .unwrap();
        stream.read_exact(&mut status_line).unwrap();
        assert_eq!(&status_line, expected);
    }
}

#[test]
fn http_1_0_connection_closes_after_one_response() {
    let gateway = Deployment::from_upstream(&Upstream::start_default()).serve();
    let request = "GET /health HTTP/1.0\r\nhost: localhost\r\nconnection: keep-alive\r\n\r\n";
    assert_eq!(exchange_bytes(&gateway, &request.repeat(2)).matches(" 200 OK").count(), 1);
}

#[test]
fn host_of_absolute_target_is_checked() {
    let gateway = Deployment::from_upstream(&Upstream::start_default()).serve();
    for (host, expected) in [("localhost", "200"), ("other.example", "403")] {
        let request = FINAL_REQUEST.replace("/health", &format!("http://{host}/health"));
        assert_eq!(exchange_bytes(&gateway, &request).get(9..12), Some(expected));
    }
}
