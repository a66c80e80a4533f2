//! Forwarded addresses: nothing that a client puts in the header changes its address.

#[path = "../../../crates/server/src/http/proxies.rs"]
#[expect(dead_code, unreachable_pub, reason = "the server uses the rest")]
mod proxies;

use std::net::{IpAddr, Ipv4Addr};

use http::{HeaderMap, HeaderName, HeaderValue};

use proxies::ProxyConfig;

const HEADER: HeaderName = HeaderName::from_static("x-forwarded-for");
const PROXY_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));
const CLIENT_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

/// Each line is one header that the client has sent.
pub(crate) fn check_input(input: &[u8]) {
    let config = ProxyConfig {
        trusted_networks: vec!["10.0.0.0/8".parse().unwrap()],
        address_header: Some(HEADER),
        ..ProxyConfig::default()
    };
    let get_address = |peer_address, text: &[u8]| {
        let values = text.split(|byte| *byte == b'\n').map(HeaderValue::from_bytes);
        let headers: Result<HeaderMap, _> =
            values.map(|value| value.map(|value| (HEADER, value))).collect();
        Some(config.get_client_address(peer_address, &headers.ok()?))
    };
    let Some(address) = get_address(PROXY_ADDRESS, input) else { return };
    assert_eq!(address, address.to_canonical());
    assert_eq!(get_address(CLIENT_ADDRESS, input), Some(CLIENT_ADDRESS));
    // A proxy appends its peer to the last header, or adds another header.
    for separator in [", ", "\n"] {
        let hops = format!("{separator}{CLIENT_ADDRESS}, 10.0.0.2");
        let forwarded = [input, hops.as_bytes()].concat();
        assert_eq!(get_address(PROXY_ADDRESS, &forwarded), Some(CLIENT_ADDRESS));
    }
}
