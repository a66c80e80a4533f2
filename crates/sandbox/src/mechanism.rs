//! The kernel features that confinement is built on, and what each can enforce.

use std::fmt;

use mcpizer_policy::{HostMatcher, NetworkAccess, SandboxRules};
use serde::{Deserialize, Serialize};

use crate::SandboxError;

/// The first Landlock ABI that can restrict signals (Linux 6.12).
#[cfg(target_os = "linux")]
pub(crate) const SIGNAL_SCOPE_ABI: i32 = 6;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mechanism {
    /// Linux mount and PID namespaces, and a network namespace where `sandbox` needs one.
    Namespaces,
    /// Landlock with a seccomp filter, because creating namespaces fails with `namespace_error`.
    Landlock { abi: i32, namespace_error: String },
    /// `sandbox-exec` on macOS.
    Seatbelt,
}

impl Mechanism {
    /// Fails if any of `rules` cannot be enforced.
    pub(crate) fn check_support(&self, rules: &SandboxRules) -> Result<(), SandboxError> {
        let hosts = match &rules.network {
            NetworkAccess::Hosts(hosts) => hosts.as_slice(),
            NetworkAccess::Any => &[],
        };
        let is_loopback =
            |host: &HostMatcher| matches!(host, HostMatcher::Address(ip) if ip.is_loopback());
        let (key, feature, remedy) = match self {
            Self::Landlock { namespace_error, .. } if !hosts.is_empty() => (
                "sandbox.network",
                format!("a network namespace for its host list, but {namespace_error}"),
                "allow unprivileged user namespaces, or set `network` to `none` or `any`",
            ),
            Self::Seatbelt if !hosts.iter().all(|pattern| is_loopback(&pattern.host)) => (
                "sandbox.network",
                "a filter by host, which macOS has only for loopback addresses".to_owned(),
                "set `network` to `none` or `any`, or run the gateway on Linux",
            ),
            Self::Seatbelt if rules.memory.is_some() => (
                "sandbox.memory",
                "a memory limit, which macOS does not enforce".to_owned(),
                "remove `memory`, or run the gateway on Linux",
            ),
            _ => return Ok(()),
        };
        Err(SandboxError::Unsupported { key: key.into(), feature, remedy: remedy.into() })
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Namespaces => f.write_str("Linux namespaces"),
            Self::Landlock { abi, namespace_error } => {
                write!(f, "Landlock ABI {abi} and seccomp, because {namespace_error}")
            }
            Self::Seatbelt => f.write_str("Seatbelt"),
        }
    }
}

#[cfg(test)]
mod tests {
    use mcpizer_policy::{ByteSize, HostPattern};

    use super::*;

    #[test]
    fn seatbelt_rejects_remote_hosts_and_memory_limits() {
        let check = |host: &str, memory| {
            let network = NetworkAccess::Hosts(vec![HostPattern::parse(host).unwrap()]);
            let rules = SandboxRules { network, memory, ..SandboxRules::default() };
            Mechanism::Seatbelt.check_support(&rules).map_err(|error| error.to_string())
        };
        assert_eq!(check("127.0.0.1:5432", None), Ok(()));
        assert!(check("example.com", None).unwrap_err().starts_with("`sandbox.network` needs"));
        let error = check("127.0.0.1", Some(ByteSize(1 << 30))).unwrap_err();
        assert!(error.starts_with("`sandbox.memory` needs"));
    }
}
