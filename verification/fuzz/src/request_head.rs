//! HTTP/1 request heads: in any chunks, the scanner finds `Content-Length` exactly if hyper's
//! parser does.

#[path = "../../../crates/server/src/listener/head_scanner.rs"]
mod head_scanner;

use httparse::{EMPTY_HEADER, Request, Status};

use crate::split_into_chunks;
use head_scanner::HeadScanner;

pub(crate) fn check_input(input: &[u8]) {
    let (mut unsplit, mut chunked) = (HeadScanner::default(), HeadScanner::default());
    unsplit.scan_bytes(input);
    split_into_chunks(input).for_each(|chunk| chunked.scan_bytes(chunk));
    assert_eq!(
        (chunked.has_content_length, chunked.byte_count),
        (unsplit.has_content_length, input.len())
    );

    let mut headers = [EMPTY_HEADER; 128];
    let mut request = Request::new(&mut headers);
    if let Ok(Status::Complete(_)) = request.parse(input) {
        let mut names = request.headers.iter().map(|header| header.name);
        let expected = names.any(|name| name.eq_ignore_ascii_case("content-length"));
        assert_eq!(chunked.has_content_length, expected);
    }
}
