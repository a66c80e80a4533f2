//! Semantic validation of a policy: ids, references and unusable configurations.
//!
//! Checks skip invalid values, so that each error produces one diagnostic.

mod accounts;
mod audit;
mod conditions;
mod delegation;
mod drafts;
mod filters;
mod flows;
mod grants;
mod literal_secret;
mod login;
mod personal;
mod principals;
mod providers;
mod registry;
mod tests;
mod tokens;
mod transport;
mod upstreams;
mod webhooks;

use foldhash::HashMap;

pub use literal_secret::is_likely_secret;
use registry::IdRegistry;
pub use upstreams::MAX_PORTABLE_NAME_LENGTH;

use crate::document::{Account, Capability, Grant, Group, Issuer, Policy, Upstream};
use crate::location::SourceLocation;
use crate::report::DiagnosticCollector;

/// The estimated memory of the checks' indexes for an entry with an id or a name.
const BYTES_PER_ENTRY: usize = 160;
/// The estimated memory of the sorted map that records the capabilities of an account.
const BYTES_PER_ACCOUNT: usize = 512;

pub(crate) fn check_policy(policy: &Policy, report: &mut DiagnosticCollector) {
    if report.budget.reserve_temporary(estimate_index_bytes(policy)).is_err() {
        return;
    }
    let principals = &policy.principals;
    let mut checker = PolicyChecker {
        policy,
        capabilities: IdRegistry::new("capability", &policy.capabilities, report),
        upstreams: IdRegistry::new("upstream", &policy.upstreams, report),
        accounts: IdRegistry::new("account", &policy.accounts, report),
        issuers: IdRegistry::new("issuer", &principals.issuers, report),
        groups: IdRegistry::new("group", &principals.groups, report),
        grants: IdRegistry::new("grant", &policy.grants, report),
        capability_mappings: HashMap::default(),
        group_issuers: HashMap::default(),
        report,
    };
    checker.check_upstreams();
    checker.check_principals();
    checker.check_grants();
    checker.check_flows();
    checker.check_role_members();
    checker.check_accounts();
    checker.check_delegation();
    checker.check_audit();
    checker.check_filters();
    checker.check_tests();
    webhooks::check_webhooks(&policy.webhooks, checker.report);
}

fn estimate_index_bytes(policy: &Policy) -> usize {
    let Policy { capabilities, upstreams, accounts, principals, grants, flows, .. } = policy;
    let mapping_counts = (upstreams.iter()).map(|upstream| {
        1 + upstream.tools.len() + upstream.prompts.len() + upstream.resources.len()
    });
    let entry_count = capabilities.len()
        + principals.issuers.len()
        + principals.groups.len()
        + grants.len()
        + flows.len()
        + mapping_counts.sum::<usize>();
    BYTES_PER_ENTRY * entry_count + BYTES_PER_ACCOUNT * accounts.len()
}

struct PolicyChecker<'p, 'r> {
    policy: &'p Policy,
    report: &'r mut DiagnosticCollector,
    capabilities: IdRegistry<'p, Capability>,
    upstreams: IdRegistry<'p, Upstream>,
    accounts: IdRegistry<'p, Account>,
    issuers: IdRegistry<'p, Issuer>,
    groups: IdRegistry<'p, Group>,
    grants: IdRegistry<'p, Box<Grant>>,
    /// The mappings of each capability id. Populated by `check_upstreams`.
    capability_mappings: HashMap<&'p str, CapabilityMappings<'p>>,
    /// The issuers of each group's members. Populated by `check_principals`.
    group_issuers: HashMap<&'p str, Vec<&'p Issuer>>,
}

/// The mappings of one capability.
#[derive(Default)]
struct CapabilityMappings<'p> {
    /// Unique indices into the policy's upstreams.
    upstreams: Vec<usize>,
    /// The location of the first prompt or resource mapping, if any.
    first_non_tool: Option<&'p SourceLocation>,
}
