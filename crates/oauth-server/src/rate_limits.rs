//! Rate limits of the public routes. They use the policy's rate limiter, so replicas share them.
//!
//! A hosted client or a proxy puts many users behind one address. So an address is charged only for
//! failures and anonymous registrations, and a valid request is charged to its principal.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use mcpizer_gateway::rate_limit::{Counter, CounterKey, RateLimitError};

use crate::{AuthorizationServer, OAuthError};

const MINUTE: Duration = Duration::from_mins(1);
const DAY: Duration = Duration::from_hours(24);

#[derive(Clone, Copy)]
pub(crate) enum RateLimit<'a> {
    Registrations(IpAddr),
    Failures(IpAddr),
    SignIns { principal: &'a str },
    Consents { principal: &'a str },
    Refreshes { connection: &'a str },
    AccountConnections { principal: &'a str },
}

impl AuthorizationServer {
    /// Counts one request against `rate_limit`, and fails if the limit is exhausted.
    pub(crate) async fn charge_rate_limit(
        &self,
        rate_limit: RateLimit<'_>,
    ) -> Result<(), OAuthError> {
        // Each limit is (counter id, calls, window). The ids are stored, and cannot collide with
        // those of a policy's limits, which are digests.
        let (subject, limits): (_, &[_]) = match rate_limit {
            RateLimit::Registrations(address) => {
                (format_subnet(address), &[(1, 100, MINUTE), (2, 5000, DAY)])
            }
            RateLimit::Failures(address) => (format_subnet(address), &[(3, 60, MINUTE)]),
            RateLimit::SignIns { principal } => {
                (principal.into(), &[(4, 120, MINUTE), (5, 2000, DAY)])
            }
            RateLimit::Consents { principal } => {
                (principal.into(), &[(6, 120, MINUTE), (7, 2000, DAY)])
            }
            RateLimit::Refreshes { connection } => {
                (connection.into(), &[(8, 300, MINUTE), (9, 5000, DAY)])
            }
            RateLimit::AccountConnections { principal } => {
                (principal.into(), &[(10, 30, MINUTE), (11, 500, DAY)])
            }
        };
        let counters = limits.iter().map(|&(id, calls, window)| {
            let (limit, principal) =
                (mcpizer_policy_engine::CounterKey(id), Some(subject.as_str().into()));
            Counter { key: CounterKey { limit, principal }, calls, window, predecessors: [None; 2] }
        });
        let counters: Vec<_> = counters.collect();
        match self.rate_limiter.try_acquire(&counters, self.storage.now()).await {
            Ok(_) => Ok(()),
            Err(RateLimitError::Exhausted(limit)) => {
                Err(OAuthError::RateLimited(limit.retry_after.unwrap_or(MINUTE)))
            }
            Err(RateLimitError::Unavailable(error)) => Err(OAuthError::from_outage(error)),
        }
    }

    /// Counts one attempt to connect a personal account, which may register an upstream client.
    pub async fn charge_account_connection(&self, principal: &str) -> Result<(), OAuthError> {
        self.charge_rate_limit(RateLimit::AccountConnections { principal }).await
    }

    /// Logs an outage or counts a rejection against `address`, and returns the error to send.
    ///
    /// That is `error`, unless `address` has exceeded its limit of failures.
    pub async fn record_failure(&self, address: IpAddr, error: OAuthError) -> OAuthError {
        if let OAuthError::Unavailable(cause) = &error {
            self.log_outage(cause);
        }
        if let OAuthError::Rejected(..) = error
            && let Err(rate_limited @ OAuthError::RateLimited(_)) =
                self.charge_rate_limit(RateLimit::Failures(address)).await
        {
            return rate_limited;
        }
        error
    }
}

/// Returns an IPv4 address, or the /64 prefix of an IPv6 address, which one subscriber controls.
fn format_subnet(address: IpAddr) -> String {
    match address.to_canonical() {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).to_string(),
    }
}
