//! Rate limits and their counter keys.

use std::fmt;
use std::num::NonZeroU128;
use std::time::Duration;

use mcpizer_policy::PolicyDuration;
use serde::ser::SerializeStruct as _;
use serde::{Serialize, Serializer};
use sha2::{Digest as _, Sha256};

use crate::compiled_policy::DeclaredLimit;
use crate::reason::PolicyLocation;

/// The keys under which a counter's calls may have been counted before a policy edit or an upgrade.
pub type PredecessorKeys = [Option<CounterKey>; 2];

/// A limit that applies to a call.
#[derive(Clone, Copy, Debug)]
pub struct Limit<'a> {
    pub calls: u64,
    pub per: PolicyDuration,
    pub key: CounterKey,
    /// A grant's limit has a counter for each principal under its key. An account's has one.
    pub per_principal: bool,
    /// The limited grant or account.
    pub location: &'a PolicyLocation,
    pub(crate) declaration: &'a DeclaredLimit,
}

impl Limit<'_> {
    pub fn get_window(&self) -> Duration {
        self.per.to_duration()
    }

    /// Returns the keys whose count this limit's counter starts from.
    pub fn get_predecessors(&self) -> PredecessorKeys {
        // `combine_with` is its own inverse, so this recovers the capability's part of `key`.
        let capability = self.key.combine_with(self.declaration.key);
        self.declaration
            .predecessors
            .map(|key| Some(CounterKey(key?.get()).combine_with(capability)))
    }

    /// Returns whether the calls that were counted under `previous` still count under this limit.
    pub(crate) fn continues_from(&self, previous: &Limit<'_>) -> bool {
        self.key == previous.key || self.get_predecessors().contains(&Some(previous.key))
    }
}

impl fmt::Display for Limit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.calls == 1 { "" } else { "s" };
        let shared = if self.per_principal { "" } else { " (shared by the account)" };
        write!(f, "{} call{plural} per {}{shared}", self.calls, self.per)
    }
}

impl Serialize for Limit<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut limit = serializer.serialize_struct("Limit", 4)?;
        limit.serialize_field("calls", &self.calls)?;
        limit.serialize_field("per", &format_args!("{}", self.per))?;
        limit.serialize_field("shared", &!self.per_principal)?;
        limit.serialize_field("path", &self.location.path)?;
        limit.end()
    }
}

/// Identifies a counter across processes and reloads. It displays as 32 hex digits.
///
/// It is a digest of the grant or account, the capability and the window. It excludes `calls`, so
/// changing a limit preserves its count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CounterKey(pub u128);

impl CounterKey {
    pub(crate) fn from_parts(parts: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut digest = Sha256::new();
        for part in parts {
            digest.update((part.as_ref().len() as u64).to_be_bytes());
            digest.update(part.as_ref());
        }
        Self(digest.finalize().iter().take(16).fold(0, |key, byte| key << 8 | u128::from(*byte)))
    }

    /// Returns `None` only for a digest of zero, which has a probability of 2^-128.
    pub(crate) fn to_nonzero(self) -> Option<NonZeroU128> {
        NonZeroU128::new(self.0)
    }

    /// Combines two keys by XOR. The digests are independent, so no further hashing is needed.
    pub(crate) fn combine_with(self, other: Self) -> Self {
        Self(self.0 ^ other.0)
    }
}

impl fmt::Display for CounterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}
