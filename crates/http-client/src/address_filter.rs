//! Restricts the IP addresses that a client connects to, for URLs from an untrusted source.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::net::lookup_host;
use tokio::time::timeout;
use url::{Host, Url};

use crate::HttpErrorKind;

const DNS_TIMEOUT: Duration = Duration::from_secs(3);

/// A predicate on IP addresses, and a DNS resolver that returns only the allowed ones.
///
/// As a resolver it checks the address that is actually connected to, after a redirect too.
#[derive(Clone, Copy)]
pub(crate) struct AddressFilter(pub(crate) fn(IpAddr) -> bool);

impl AddressFilter {
    /// Checks a host that bypasses the resolver: an IP literal, or a name that a proxy or a browser
    /// resolves. A name that does not resolve locally is allowed, since it may resolve there.
    pub(crate) async fn is_allowed(self, url: &Url) -> bool {
        match url.host() {
            Some(Host::Domain(name)) => match timeout(DNS_TIMEOUT, resolve_host(name)).await {
                Ok(Ok(addresses)) => addresses.iter().all(|address| self.0(address.ip())),
                _ => true,
            },
            Some(Host::Ipv4(address)) => self.0(address.into()),
            Some(Host::Ipv6(address)) => self.0(address.into()),
            None => false,
        }
    }
}

impl Resolve for AddressFilter {
    fn resolve(&self, name: Name) -> Resolving {
        let Self(is_allowed) = *self;
        Box::pin(async move {
            let mut addresses = resolve_host(name.as_str()).await?;
            addresses.retain(|address| is_allowed(address.ip()));
            if addresses.is_empty() {
                return Err(HttpErrorKind::AddressNotAllowed.into());
            }
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

async fn resolve_host(name: &str) -> io::Result<Vec<SocketAddr>> {
    Ok(lookup_host((name, 0)).await?.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn resolver_returns_only_allowed_addresses() {
        let resolve = |filter: AddressFilter| filter.resolve("localhost".parse().unwrap());
        let allowed = resolve(AddressFilter(|address| address.is_ipv4())).await.unwrap();
        assert_eq!(allowed.map(|address| address.is_ipv4()).min(), Some(true));
        let rejected = resolve(AddressFilter(|address| !address.is_loopback())).await;
        assert_eq!(rejected.err().unwrap().downcast_ref(), Some(&HttpErrorKind::AddressNotAllowed));
    }
}
