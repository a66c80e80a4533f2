//! SSRF protection: the metadata of a public upstream cannot point the gateway at a private address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

/// The /32 prefix of EC2's IPv6 instance metadata service, which is not link-local.
const EC2_METADATA_PREFIX: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NetworkZone {
    Public,
    /// Every address that is not globally routable, including loopback.
    Private,
}

impl NetworkZone {
    pub fn from_address(address: IpAddr) -> Self {
        let is_public = match extract_embedded_ipv4(address) {
            IpAddr::V4(address) => !matches!(
                address.octets(),
                [0 | 10 | 127 | 224.., ..]
                    | [100, 64..128, ..]
                    | [169, 254, ..]
                    | [172, 16..32, ..]
                    | [192, 168, ..]
                    | [192, 0, 0, _]
                    | [198, 18 | 19, ..]
            ),
            IpAddr::V6(address) => matches!(address.segments(), [0x2000..0x4000, ..]),
        };
        if is_public { Self::Public } else { Self::Private }
    }

    /// Returns whether the metadata of an upstream in this zone may point at `address`.
    ///
    /// A link-local address is never allowed, because clouds serve credentials there.
    pub(super) fn allows_address(self, address: IpAddr) -> bool {
        let is_link_local = match extract_embedded_ipv4(address) {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => {
                address.is_unicast_link_local()
                    || address.to_bits() >> 96 == EC2_METADATA_PREFIX.to_bits() >> 96
            }
        };
        !is_link_local && (self == Self::Private || Self::from_address(address) == Self::Public)
    }
}

/// Returns the IPv4 address inside an IPv4-mapped, NAT64 or 6to4 address, or else `address`.
fn extract_embedded_ipv4(address: IpAddr) -> IpAddr {
    let IpAddr::V6(ipv6_address) = address else { return address };
    match ipv6_address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into(),
        _ => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns whether `address` is allowed for a public upstream, and for a private one.
    fn check_both_zones(address: &str) -> [bool; 2] {
        [NetworkZone::Public, NetworkZone::Private]
            .map(|zone| zone.allows_address(address.parse().unwrap()))
    }

    #[test]
    fn public_address_is_allowed_for_both_zones() {
        for address in
            ["203.0.113.7", "172.32.0.1", "100.128.0.1", "2001:db8::1", "64:ff9b::cb00:7107"]
        {
            assert_eq!(check_both_zones(address), [true, true], "{address}");
        }
    }

    #[test]
    fn private_address_is_allowed_only_for_the_private_zone() {
        let v4 = ["10.1.2.3", "127.0.0.1", "0.0.0.0", "172.31.0.1", "192.168.0.1", "100.64.0.1"];
        let v6 = ["::1", "::", "fc00::1", "::ffff:10.0.0.1", "64:ff9b::7f00:1", "2002:a00:1::"];
        for address in v4.into_iter().chain(v6) {
            assert_eq!(check_both_zones(address), [false, true], "{address}");
        }
    }

    #[test]
    fn link_local_address_is_denied_for_both_zones() {
        for address in ["169.254.0.1", "::ffff:169.254.0.1", "fe80::1", "fd00:ec2::1"] {
            assert_eq!(check_both_zones(address), [false, false], "{address}");
        }
    }
}
